"""Continuing a reply that a page already shows: after the page answers its calls, or after a stop or a failure."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from helix_dbos.errors import HelixError, NotFoundError, StaleStateError
from helix_dbos.results import SessionInfo, Snapshot
from helix_dbos.server.chat.feeding import write_steps
from helix_dbos.server.chat.requests import Continue
from helix_dbos.server.chat.streams import following, rest_of, writer_for, written
from helix_dbos.server.chat.writer import Writer
from helix_dbos.server.gate import Caller
from helix_dbos.server.responses import EventStream, log
from helix_dbos.session.turns import Turn, is_reply_id, turns_of

_REASONS = {
    "already_completed": "This call was answered already, or closed without an answer.",
    "unknown_tool_call": "This chat has no such call.",
    "internal_error": "The server failed unexpectedly. Its log has the cause.",
}


@dataclass(frozen=True, slots=True)
class _Standing:
    """A session as it was read. `turn` is the one that the page shows, or `None` if an edit has removed it."""

    snapshot: Snapshot
    turn: Turn | None
    current: bool
    """Whether `turn` is the session's latest."""

    @property
    def stalled(self) -> bool:
        """Every answer is stored, but the run that the last one should have begun was refused."""
        return self.turn is not None and self.turn.status == "paused" and not self.turn.pending

    def due(self, request: Continue) -> list[str]:
        """The ids of the calls that the request answers, and that are still pending."""
        waiting = {call.tool_call_id for call in self.turn.pending} if self.turn else set()
        return [call_id for call_id in request.answers if call_id in waiting]


@dataclass(slots=True)
class _Outcome:
    rejected: dict[str, str] = field(default_factory=dict)
    run_id: str | None = None


async def continue_reply(caller: Caller, request: Continue) -> EventStream:
    session = await caller.session()
    if not request.answers:
        return await _resume_or_retry(caller, session, request)
    await _admit_answers(caller, session, request)
    before = await _read(caller, request)
    outcome = await _submit(caller, session, request, before)
    writer = writer_for(caller, request.message_id, request.calls)
    for call_id, reason in outcome.rejected.items():
        writer.data("resume-rejected", {"toolCallId": call_id, "reason": reason, "error": _REASONS[reason]})
    if not await _may_read(caller, session):
        writer.finish("active" if outcome.run_id else "paused")
        return written(caller, writer)
    if outcome.run_id is not None and before.turn is not None:
        _catch_up(writer, request, before.turn)
        writer.go_on()
        return following(
            caller, writer, before.turn.opening.id, outcome.run_id, before.snapshot.stream_sequence
        )
    return _as_it_stands(caller, writer, request, await _read(caller, request))


async def _read(caller: Caller, request: Continue) -> _Standing:
    """Nearly always the page's turn is the latest, and no more of the history need be read."""
    read = partial(caller.service.reads.stored_snapshot, caller.session_id)
    standing = _standing(await read("turn"), request)
    return standing if standing.turn else _standing(await read("all"), request)


def _standing(snapshot: Snapshot, request: Continue) -> _Standing:
    turns = turns_of(snapshot)
    turn = next((turn for turn in reversed(turns) if turn.has_reply and _is_on_page(turn, request)), None)
    return _Standing(snapshot, turn, turn is not None and turn is turns[-1])


def _is_on_page(turn: Turn, request: Continue) -> bool:
    """Whether this is the turn that the page shows. If the page has its own ids for replies, its answers tell."""
    if is_reply_id(request.message_id):
        return turn.reply_id == request.message_id
    return not request.answers or any(turn.step_of(call_id) is not None for call_id in request.answers)


async def _admit_answers(caller: Caller, session: SessionInfo, request: Continue) -> None:
    """Each answer is put to `authorize` before any is stored, so that a refusal leaves nothing behind."""
    pending = await caller.service.reads.questions(caller.session_id)
    for call_id in request.answers:
        await caller.check("answer", session.agent, session, pending.get(call_id))


async def _may_read(caller: Caller, session: SessionInfo) -> bool:
    with suppress(NotFoundError):
        await caller.check("read", session.agent, session)
        return True
    return False


async def _submit(caller: Caller, session: SessionInfo, request: Continue, before: _Standing) -> _Outcome:
    """Store the answers in order. A typed failure is raised, and so replaces the rejections."""
    outcome = _Outcome(_stale(request, before))
    for call_id in before.due(request):
        try:
            result = await caller.answer(session, call_id, request.answers[call_id])
        except HelixError:
            raise
        except Exception:
            log.exception("An answer to call %r failed unexpectedly.", call_id)
            outcome.rejected[call_id] = "internal_error"
            continue
        outcome.run_id = outcome.run_id or result.run_id
        if result.status != "accepted":
            outcome.rejected[call_id] = result.status
    if before.stalled:
        await _wake(caller, session, request, outcome)
    return outcome


def _stale(request: Continue, before: _Standing) -> dict[str, str]:
    """The answers that come too late, and why. A page repeats its answers to the open step, and that is no error."""
    turn, stale = before.turn, {}
    open_step = len(turn.steps) - 1 if turn and (before.stalled or before.due(request)) else None
    for call_id in request.answers:
        if turn is None or (step := turn.step_of(call_id)) is None:
            stale[call_id] = "unknown_tool_call"
        elif step != open_step:
            stale[call_id] = "already_completed"
    return stale


async def _wake(caller: Caller, session: SessionInfo, request: Continue, outcome: _Outcome) -> None:
    try:
        outcome.run_id = (await caller.enter("resume", session)).run_id
    except Exception as error:
        with suppress(HelixError):
            if (await caller.session()).run_id != session.run_id:
                return  # It woke all the same, and the response is that run's.
        if isinstance(error, HelixError):
            raise
        log.exception("Resuming session %r failed unexpectedly.", caller.session_id)
        outcome.rejected |= dict.fromkeys(request.answers, "internal_error")


def _catch_up(writer: Writer, request: Continue, turn: Turn) -> None:
    """Another tab, or a manager, may have moved the turn on since this page last heard of it."""
    held = [at for call in request.calls if (at := turn.step_of(call.id)) is not None]
    write_steps(writer, turn, first=max(held, default=len(turn.steps)) + 1)


def _as_it_stands(caller: Caller, writer: Writer, request: Continue, now: _Standing) -> EventStream:
    if now.turn is None:
        writer.close_calls()
        writer.finish("interrupted")
        return written(caller, writer)
    _catch_up(writer, request, now.turn)
    if now.turn.running:
        writer.go_on()
    return rest_of(caller, writer, now.snapshot, now.turn)


async def _resume_or_retry(caller: Caller, session: SessionInfo, request: Continue) -> EventStream:
    """With no answers, a request asks for a stopped turn to be resumed, or a failed one retried."""
    kind: Literal["retry", "resume"] = "retry" if session.status == "failed" else "resume"
    await caller.check(kind, session.agent, session)
    await caller.check("read", session.agent, session)
    before = await _read(caller, request)
    if before.turn is None or not before.current:
        raise StaleStateError("Only a chat's latest reply can be continued. Reload the chat.")
    started = await caller.enter(kind, session, last_seen=before.turn.reply_id)
    writer = writer_for(caller, request.message_id, request.calls)
    write_steps(writer, before.turn, first=len(before.turn.steps))
    return following(caller, writer, before.turn.opening.id, started.run_id, started.start_sequence)
