"""Bringing an open step into the history, whether it finished or was cut short. Needs no agent."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Unpack

from helix_dbos.errors import CorruptRowError, HelixError
from helix_dbos.messages import INTERRUPTED, Message, Text, ToolCall
from helix_dbos.session import outcomes as rows
from helix_dbos.session.commits import (
    Commit,
    Effects,
    Ending,
    promote_staging,
    save_state_and_promote_staging,
)
from helix_dbos.session.model import Session, Stop
from helix_dbos.store.stream_log import Line, line
from helix_dbos.values.json import JsonObject, dumps
from helix_dbos.values.patches import Patch, diff, fold
from helix_dbos.values.state import normalize


def call_secret(session: Session, call_id: str, purpose: str) -> str:
    """An unguessable id for a call of the open step. It follows from the stored reply, so it never changes."""
    return hashlib.sha256(dumps([purpose, session.id, session.messages[-1].id, call_id])).hexdigest()[:32]


def child_id(session: Session, call_id: str) -> str:
    """The id of the session that a call of the open step starts."""
    return f"sub_{call_secret(session, call_id, 'child')}"


def folded_state(
    session: Session, *, before_wave: int | None = None, conflicts: list[str] | None = None
) -> JsonObject:
    """The state with the open step's writes: wave by wave, and within a wave in call order."""
    state = session.state
    for wave, writes in _writes_by_wave(session, session.open_calls()):
        if before_wave is not None and wave >= before_wave:
            break
        patches = list(writes.values())
        try:
            state = fold(state, patches, [] if conflicts is None else conflicts)
        except (LookupError, TypeError) as error:
            message = (
                "A tool's stored write no longer fits the state. Send a new message to go on without it."
            )
            raise CorruptRowError(message) from error
        # Each write was valid when it was made, but may not be beside another, or after a deploy.
        if session.shape is not None and (len(patches) > 1 or session.inherited_writes):
            state = normalize(session.shape, state)
    return state


def rebased_writes(
    session: Session, calls: Sequence[ToolCall], before: JsonObject, after: JsonObject
) -> dict[str, Patch]:
    """The calls' staged writes, restated for a state that a hook or an entry has changed beneath them."""
    rebased: dict[str, Patch] = {}
    with suppress(LookupError, TypeError):  # `folded_state` reports a write that does not fit.
        for _, writes in _writes_by_wave(session, calls):
            if not (change := diff(before, after)):
                break
            restated = {
                call: diff(after, fold(before, [change, patch], [])) for call, patch in writes.items()
            }
            before, after = fold(before, [*writes.values()], []), fold(after, [*restated.values()], [])
            rebased |= restated
    return rebased


def _writes_by_wave(session: Session, calls: Sequence[ToolCall]) -> list[tuple[int, dict[str, Patch]]]:
    waves: dict[int, dict[str, Patch]] = {}
    for call in calls:
        if (staged := session.staged.get(call.tool_call_id)) and staged.writes:
            waves.setdefault(staged.wave, {})[call.tool_call_id] = staged.writes
    return sorted(waves.items())


@dataclass(frozen=True, slots=True)
class Closing:
    """A message for each open call, the state that goes with them, and the chunks that say so."""

    messages: list[Message]
    state: JsonObject
    changes: Patch
    lines: list[Line]

    def commit(
        self, kind: str, unstage: Sequence[str], extra: Sequence[Message] = (), **effects: Unpack[Effects]
    ) -> Commit:
        messages = [*self.messages, *extra]
        effects["lines"] = [*self.lines, *effects.get("lines", ())]
        if self.changes:
            return save_state_and_promote_staging(
                kind, self.state, self.changes, messages, unstage, **effects
            )
        return promote_staging(kind, messages, unstage, **effects)


def close_step(
    session: Session,
    cause: str = "",
    *,
    refusal: HelixError | None = None,
    conflicts: list[str] | None = None,
) -> Closing:
    """Give every open call a result: its own, its answer, or that it was not executed because of `cause`.

    After a `refusal` of the folded state, the stored state stays, and calls that wrote to it are failed.
    """
    state = session.state if refusal else folded_state(session, conflicts=conflicts)
    step = session.progress.step
    messages, lines = [], []
    for call in session.open_calls():
        row, announced = _final_row(session, call, cause, refusal)
        messages.append(row)
        lines += [] if announced else [rows.end_line(row, step)]
    changes = [] if state is session.state else diff(session.state, state)
    lines += [line("state_patch", step, patches=changes)] if changes else []
    lines += [line("step_committed", step)] if messages else []
    return Closing(messages, state, changes, lines)


def _final_row(
    session: Session, call: ToolCall, cause: str, refusal: HelixError | None
) -> tuple[Message, bool]:
    staged = session.staged.get(call.tool_call_id)
    question = session.questions.get(call.tool_call_id)
    if staged is not None and staged.result is not None:
        if refusal is None or not staged.writes:
            return staged.result, staged.stored
        outcome = rows.write_lost(call, refusal, committed=staged.final)
    else:
        settled = question and rows.answered(call, question)
        outcome = settled or rows.not_executed(call, cause, started=bool(staged and staged.starts))
    return outcome.noting(question).row, False


def rewind_line(session: Session) -> Line:
    """Takes back the deltas of a reply that will not be stored."""
    step = session.progress.step + 1
    return line("rewound", step, atStep=step)


def stop_commit(
    session: Session, stop: Stop, refusal: HelixError | None, *, replying: bool, text_so_far: str = ""
) -> Commit:
    """End a run because it was asked to. If it was `replying`, an interrupt keeps the text that had arrived."""
    if stop.kind == "abort":
        why = f": {stop.reason}" if stop.reason else "."
        error = HelixError(f"The run was aborted{why}", code="framework_cancelled")
        return failure_commit(session, error, refusal, replying=replying)
    closing = close_step(session, "the run was interrupted", refusal=refusal)
    kept, lines, step = [], [rewind_line(session)] if replying else [], session.progress.step
    if text_so_far.strip():
        step += 1
        kept = [Message("assistant", (Text(text_so_far),), {INTERRUPTED: True})]
        lines = [line("reply_committed", step, messageId=kept[0].id, usage={}, interrupted=True)]
    return closing.commit(
        "interrupted",
        list(session.staged),
        kept,
        lines=lines,
        counters={"step": step, "cursors": {}, "unfinished": {}},
        settle=list(session.questions),
        ending=Ending("interrupted"),
        stopping=True,
    )


def failure_commit(
    session: Session,
    error: HelixError,
    refusal: HelixError | None,
    *,
    replying: bool,
    rerun: str | None = None,
) -> Commit:
    """End a run as failed, keeping the staging and answers that `retry` will go on from.

    Results whose writes were refused are dropped so that a retry runs them again, unless they are final.
    With `rerun`, that call's start mark is cleared and the step is left open for a later entry.
    """
    effects = Effects(
        ending=Ending("failed", error=error),
        lines=[rewind_line(session)] if replying else [],
        settle=[question.call_id for question in session.unanswered()],
        stopping=True,
    )
    if rerun is not None:
        return promote_staging("failed", [], [rerun], **effects)
    cause = "the run was aborted" if error.code == "framework_cancelled" else "the run failed"
    again = [
        call_id
        for call_id, staged in session.staged.items()
        if refusal and staged.result and not staged.final
    ]
    return close_step(session, cause, refusal=refusal).commit("failed", again, **effects)
