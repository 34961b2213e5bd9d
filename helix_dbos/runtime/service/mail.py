"""Sending to a session whatever it is doing, and starting a turn for mail that finds it idle."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from helix_dbos.errors import (
    HelixError,
    InvalidInputError,
    NotFoundError,
    ResultTimeoutError,
    RunStartRejectedError,
    StaleStateError,
    no_session,
)
from helix_dbos.limits import check_seconds
from helix_dbos.results import RunResult
from helix_dbos.runtime.engine import functions
from helix_dbos.runtime.service.committer import MAX_CONFLICTS, Committer, before_any_write
from helix_dbos.runtime.service.entries import Entries, check_not_in_workflow
from helix_dbos.runtime.service.reads import Reads
from helix_dbos.runtime.streams.waiters import Waiters
from helix_dbos.runtime.tasks import Background, logged
from helix_dbos.session.effects.runs import OpenRun
from helix_dbos.session.entry import Entry
from helix_dbos.session.mail import Mail, check_withdrawal
from helix_dbos.session.planners.mail import append_commit
from helix_dbos.session.planners.opening import (
    EntryPlanner,
    first_mail_commit,
    new_session,
    ownership_refusal,
)
from helix_dbos.store import loading
from helix_dbos.store import mail as mailboxes
from helix_dbos.store.app_transaction import AppTransaction
from helix_dbos.store.database import Database
from helix_dbos.store.mail import Addressee, Awaited, Fate
from helix_dbos.store.sending import send_for_caller, send_in_transaction
from helix_dbos.values.json import JsonObject, check_id, check_session_id, optional_id

_SESSIONS_PER_TAKE = 16


@dataclass
class Mailboxes:
    """Mail is durable once it is posted. Its sender then tries to deliver it, and any worker does if that fails."""

    db: Database
    committer: Committer
    entries: Entries
    reads: Reads
    background: Background
    fates: Waiters[Awaited, Fate]

    async def post(
        self,
        session_id: str,
        mail: Mail,
        *,
        agent: str | None = None,
        tenant_id: str | None = None,
        user_id: str | None = None,
        must_be_new: bool = False,
        transaction: AppTransaction | None = None,
    ) -> str:
        """Returns the message's id. With an `agent`, a session that does not exist is created."""
        address = Entry(
            kind="start",
            session_id=check_session_id(session_id),
            agent=agent,
            tenant_id=optional_id(tenant_id, "The tenant id"),
            user_id=optional_id(user_id, "The user id"),
            must_be_new=must_be_new,
        )
        if transaction is not None:
            check_not_in_workflow()
            transaction.check_not_of_tool_in(session_id)
        mail = replace(mail, idempotency_key=mail.idempotency_key or functions.next_step_key())

        async def post() -> JsonObject:
            if transaction is None:
                return {"message": await self.background.shielded(self._post(address, mail, None))}
            async with transaction.savepoint():
                return {"message": await self._post(address, mail, transaction)}

        return str((await functions.entry(post))["message"])

    async def _post(self, address: Entry, mail: Mail, transaction: AppTransaction | None) -> str:
        session_id = address.session_id or ""
        for _ in range(MAX_CONFLICTS):
            with before_any_write():
                found = await mailboxes.find_addressee(transaction or self.db, session_id, mail)
            if found is not None and (first := _checked_repeat(address, found, mail)):
                return first
            with suppress(StaleStateError):
                if found is None:
                    await self._create(address, mail, transaction)
                    return mail.message.id
                write = mailboxes.encode_post(found.session, mail, self.committer.limits)
                if transaction is not None:
                    await send_in_transaction(transaction, write)
                else:
                    await send_for_caller(self.db, write)
                    if write.session.mail_due:
                        await logged("deliver mail", self.deliver(session_id))
                return mail.message.id
        raise StaleStateError(f"Session '{session_id}' kept changing. Send the message again.")

    async def _create(self, address: Entry, mail: Mail, transaction: AppTransaction | None) -> None:
        session = new_session(address, address.session_id or "")
        if address.agent is None:
            raise no_session(session.id)
        agent = await self.committer.prepared(session.agent)
        session.shape = agent.state if agent else None
        plan = partial(first_mail_commit, address, session, mail)
        if mail.at is None:
            await self.committer.open_run(session, "start", plan, transaction)
        else:
            await self.committer.commit(session, plan(OpenRun(entry="create")), transaction)

    async def deliver(self, session_id: str) -> None:
        """If the session is idle, put its due mail in the history, with a turn if any of it wants a reply.

        The agent is not asked whether it can take that turn. If it cannot, the run fails and says why.
        """
        for _ in range(MAX_CONFLICTS):
            loaded = await loading.load(self.db, session_id, loading.FOR_A_RUN)
            if loaded is None or (session := loaded.session).running or session.status == "paused":
                return
            mail = await mailboxes.due_mail(self.db, session.key)
            with suppress(StaleStateError):
                if any(one.mode != "append" for one in mail):
                    planner = EntryPlanner(Entry(kind="start", session_id=session_id), session, mail=mail)
                    await functions.entry(partial(self._open_turn, planner))
                elif mail and not session.open_calls():
                    await self.committer.commit(session, append_commit(session, mail))
                return

    async def _open_turn(self, planner: EntryPlanner) -> JsonObject:
        return {"run": (await self.entries.open_planned(planner, None)).run_id}

    async def deliver_due(self, *, again: float) -> bool:
        """A worker's chore: deliver the due mail of some idle sessions. Returns whether there may be more.

        The sessions that it takes are due again after `again` seconds, in case this process dies.
        """
        agents = list(self.committer.agents)
        taken = await mailboxes.take_sessions(self.db, agents, again=again, limit=_SESSIONS_PER_TAKE)
        if deliveries := [self.background.spawn(logged("deliver mail", self.deliver(one))) for one in taken]:
            await asyncio.wait(deliveries, timeout=0.5)  # One that waits for a lock goes on by itself.
        return len(taken) == _SESSIONS_PER_TAKE

    async def withdraw(self, session_id: str, message_id: str | None, key: str | None) -> bool:
        named = check_session_id(session_id), *check_withdrawal(message_id, key)

        async def withdraw() -> JsonObject:
            return {"withdrawn": await mailboxes.withdraw(self.db, *named)}

        return bool((await functions.entry(withdraw))["withdrawn"])

    async def was_posted(self, session_id: str, message_id: str) -> bool:
        """Whether a message with this id has been in the mailbox, whatever has become of it."""
        return await mailboxes.was_posted(self.db, session_id, message_id)

    async def run_that_read(
        self, session_id: str, message_id: str, timeout: float | None = None, *, unless_held: bool = False
    ) -> str:
        """Wait until a message has joined the history, and return the id of the run that took it."""
        check_seconds(timeout, "timeout", zero=True)
        message = Awaited(check_session_id(session_id), check_id(message_id, "The message id"), unless_held)
        try:
            async with asyncio.timeout(timeout or None):
                run_id, held = await self.fates.wait(message, block=timeout != 0)
        except TimeoutError:
            raise ResultTimeoutError(
                f"The message is still in the mailbox of session '{session_id}' after {timeout} s. It waits on."
            ) from None
        if held:
            raise RunStartRejectedError(
                "The run was stopped before it read this message. The message is kept, and goes in with the next one."
            )
        if run_id is None:
            raise NotFoundError(
                f"No run will read message '{message_id}': it was withdrawn or replaced, its session is gone, "
                "or the transaction that sent it has not committed."
            )
        return run_id

    async def result(self, session_id: str, message_id: str, timeout: float | None) -> RunResult:
        """Wait for the result of the run that reads a message."""
        loop = asyncio.get_running_loop()
        began = loop.time()
        run_id = await self.run_that_read(session_id, message_id, timeout)
        try:
            return await self.reads.result(
                session_id, run_id, timeout and max(timeout - loop.time() + began, 0)
            )
        except ResultTimeoutError:
            raise ResultTimeoutError(
                f"The run of session '{session_id}' has not ended after {timeout} s. It goes on."
            ) from None


def _checked_repeat(address: Entry, found: Addressee, mail: Mail) -> str | None:
    """Refuse mail that this session cannot be sent. If it was sent before, return the id that it got."""
    session = found.session
    if address.must_be_new and not (found.earlier and found.earlier[0] == mail.message.id):
        raise RunStartRejectedError(f"Session '{session.id}' already exists. Send the message again.")
    refusal: HelixError | None = ownership_refusal(address, session)
    if refusal is None and session.delegated:
        refusal = RunStartRejectedError(
            f"Session '{session.id}' is a sub-agent's, and only its parent drives it. Send to its root session."
        )
    if refusal is not None:
        raise refusal
    if found.earlier is None:
        return None
    message_id, fingerprint = found.earlier
    if fingerprint != mail.fingerprint:
        raise InvalidInputError(
            f"The idempotency key {mail.idempotency_key!r} was already used on session '{session.id}' "
            "with a different message. Use a new key for a new message."
        )
    return message_id
