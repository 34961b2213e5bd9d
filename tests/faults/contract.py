"""Puts one write through one fault, and sets its answer against what the database ends up holding."""

import asyncio
from dataclasses import dataclass
from functools import partial

import psycopg

from helix_dbos import CommitOutcomeUnknownError, HelixError
from helix_dbos.session.ids import new_id
from helix_dbos.session.model import Session
from helix_dbos.store import ownership
from helix_dbos.store.loading import load
from helix_dbos.store.sending import send
from tests.faults import writes

READ_BACK = b"agent_read_back_v1"
APPLIED = "applied"
DELIVERIES = {
    "cut": "never reaches the server",
    "reply_lost": "lands, and its reply is lost",
    "held": "reaches the server after the first answer",
    "overtaken": "reaches the server after the last answer",
    "racing": "reaches the server about when its read-back does",
}
READ_BACKS = (None, "cut", "drop_reply", "hold")
RIVALS = (None, "writer", "successor")

_LANDINGS = """
SELECT count(*) FROM {schema}.agent_sessions s, LATERAL (
    SELECT body FROM {schema}.agent_chunks WHERE session = s.key
    UNION ALL SELECT body::text FROM {schema}.agent_mail WHERE session = s.key) written
WHERE s.id = %(id)s AND strpos(body, %(mark)s) > 0
"""
_WAITING_MAIL = """
SELECT count(*) FROM {schema}.agent_mail m JOIN {schema}.agent_sessions s ON s.key = m.session
WHERE s.id = %(id)s AND body IS NOT NULL
"""


class WrongAnswer(AssertionError):
    """A write said something that is not true."""


@dataclass(frozen=True)
class Case:
    """The `rival` acts between the failure and the read-back: a `successor` takes the run and makes the same write."""

    kind: str
    delivery: str
    read_back: str | None = None
    rival: str | None = None
    lag: float = 0

    def allowed(self):
        """The last answers that would be right. An unknown outcome is followed by sending again."""
        fenced = self.rival == "successor" and self.kind not in writes.ENTRIES
        refusal = "RunSupersededError" if fenced else "StaleStateError"
        if self.delivery == "reply_lost":
            return {refusal if self.is_overwritten else APPLIED}
        if self.rival and self.kind not in writes.POSTS:
            return {refusal}
        if self.read_back:
            return {APPLIED}
        return {"CommitNotAppliedError", APPLIED} if self.delivery == "racing" else {"CommitNotAppliedError"}

    @property
    def is_overwritten(self):
        """A staged row is not history: a successor replaces it, and its first writer must only stand down.

        Mail that went with the row stays, and still shows that it landed.
        """
        replaced = (self.delivery, self.rival) == ("reply_lost", "successor")
        return replaced and self.kind in ("stage", "stage_wait")


class Bench:
    """`faulty` reaches the database through `proxy`, and `direct` does not."""

    def __init__(self, proxy, faulty, direct):
        self.proxy = proxy
        self.faulty = faulty
        self.direct = direct

    async def prepare(self, kind):
        """A write that is ready to send, and the text by which it is known."""
        mark = f"mark-{new_id()}"
        return writes.bind(kind, await writes.session_before(kind, self.direct), mark), mark

    async def answer(self, write):
        try:
            await send(self.faulty, write)
        except HelixError as error:
            if error.code == "transport_error" and not isinstance(error.__cause__, psycopg.Error):
                raise WrongAnswer(f"{error!r} does not have the failure as its cause") from error
            return type(error).__name__
        return APPLIED

    async def landings(self, write, mark):
        [(count,)] = await self.direct.execute(_LANDINGS, {"id": write.session.id, "mark": mark})
        return count

    async def waiting_mail(self, write):
        [(count,)] = await self.direct.execute(_WAITING_MAIL, {"id": write.session.id})
        return count

    async def check(self, case):
        """Returns the write's answers, or raises `WrongAnswer`."""
        write, mark = await self.prepare(case.kind)
        waited = await self.waiting_mail(write)
        answers = await self._answers(case, write, mark)
        landings = await self.landings(write, mark)
        if landings != (answers[-1] == APPLIED or case.is_overwritten):
            raise WrongAnswer(f"{case} answered {answers}, but it landed {landings} time(s)")
        unknown = [CommitOutcomeUnknownError.__name__] if case.read_back else []
        if answers[:-1] != unknown or answers[-1] not in case.allowed():
            raise WrongAnswer(f"{case} answered {answers}, not {unknown} and then one of {case.allowed()}")
        if not case.rival:
            await self.check_memory(write.session)
            added = await self.waiting_mail(write) - waited
            if added != landings * writes.MAIL_ADDED.get(case.kind, 0):
                raise WrongAnswer(f"{case} landed {landings} time(s), and added {added} to the mailbox")
        return answers

    async def check_memory(self, session):
        """The write is stored whole or not at all, and the session in memory says which."""
        loaded = await load(self.direct, session.id, "all")
        stored = loaded.session if loaded else Session.new(session.id, session.agent)
        if _facts(stored) != _facts(session):
            raise WrongAnswer(
                f"The database holds {_facts(stored)}, and the writer believes {_facts(session)}"
            )

    async def _answers(self, case, write, mark):
        loop = asyncio.get_running_loop()

        def rival_acts():
            asyncio.run_coroutine_threadsafe(self._rival(case, write.session.id), loop).result()

        arm = {"cut": self.proxy.cut, "reply_lost": self.proxy.drop_reply}.get(case.delivery, self.proxy.hold)
        fault = arm(mark.encode(), on_fire=rival_acts if case.rival else None)
        read_back = case.read_back and getattr(self.proxy, case.read_back)(READ_BACK)
        racing = [_release_after(fault, case.lag)] if case.delivery == "racing" else []
        answers = (await asyncio.gather(self.answer(write), *racing))[:1]
        if case.delivery == "held":
            await fault.release_async()
        if answers == [CommitOutcomeUnknownError.__name__]:
            answers.append(await self.answer(write))
        for each in filter(None, (fault, read_back)):
            assert each.fired == 1
            await each.release_async()
        return answers

    async def _rival(self, case, session_id):
        loaded = await load(self.direct, session_id, "all")
        session = loaded.session if loaded else Session.new(session_id, "agent")
        kind = case.kind
        if not session.running:
            kind = "next_turn"
        elif case.rival == "writer" or kind in (*writes.ENTRIES, "read_mail"):
            kind = "commit_state"
        if session.running and case.rival == "successor":
            session = await self.take_over(session)
        await send(self.direct, writes.bind(kind, session, "the rival's"))

    async def take_over(self, session):
        """Give the run to a new owner, as a failover does, and return that owner's session."""
        lease = partial(ownership.Lease, session.id, session.run_id)
        await ownership.release(self.direct, lease(session.epoch), session.owner)
        await ownership.beat(self.direct, successor := new_id(), 60, "version", [session.agent])
        assert await ownership.claim(self.direct, lease(session.epoch + 1), successor)
        return (await load(self.direct, session.id, "all")).session


async def _release_after(fault, seconds):
    await fault.wait_async()
    await asyncio.sleep(seconds)
    await fault.release_async()


def _facts(session):
    messages = [message.id for message in session.history.messages]
    staged = {call: (each.starts, each.wait or each.result.id) for call, each in session.staged.items()}
    run = session.status, session.run_id, session.owner
    return session.key, session.version, session.head, run, session.state, messages, staged
