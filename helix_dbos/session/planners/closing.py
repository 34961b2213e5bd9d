"""Bringing an open step into the history, whether it finished or was cut short. Needs no agent."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Unpack

from helix_dbos.errors import ABANDONED, HelixError
from helix_dbos.messages import INTERRUPTED, SYNTHETIC, Message, Text, ToolCall
from helix_dbos.session import outcomes, stream
from helix_dbos.session.commits import Commit, Options, promote_staging, save_state_and_promote_staging
from helix_dbos.session.effects.base import Effect
from helix_dbos.session.effects.children import StopChildren
from helix_dbos.session.effects.files import UndoFileWrites
from helix_dbos.session.effects.mail import UnsendMail
from helix_dbos.session.effects.questions import CloseQuestions
from helix_dbos.session.effects.runs import EndRun
from helix_dbos.session.ids import lifted_id
from helix_dbos.session.model import Session, StagedCall, Stop
from helix_dbos.session.planners.writes import changes_between, folded_state
from helix_dbos.session.stream import NewChunk
from helix_dbos.values.json import JsonObject
from helix_dbos.values.patches import Patch


@dataclass(frozen=True, slots=True)
class ClosedStep:
    """A message for each open call, the state that goes with them, and the chunks that say so."""

    messages: list[Message]
    state: JsonObject
    changes: Patch
    chunks: list[NewChunk]
    effects: list[Effect]

    def commit(
        self,
        kind: str,
        unstage: Sequence[str],
        *effects: Effect,
        then: Sequence[Message] = (),
        **options: Unpack[Options],
    ) -> Commit:
        """The commit that stores the step. The messages in `then`, and any chunks given, come after the step's own."""
        messages = [*self.messages, *then]
        options["chunks"] = [*self.chunks, *options.get("chunks", ())]
        effects = (*effects, *self.effects)
        if self.changes:
            return save_state_and_promote_staging(
                kind, self.state, self.changes, messages, unstage, *effects, **options
            )
        return promote_staging(kind, messages, unstage, *effects, **options)


def close_step(
    session: Session,
    cause: str = "",
    *,
    refusal: HelixError | None = None,
    conflicts: list[str] | None = None,
    abort_children: bool = False,
) -> ClosedStep:
    """Give every open call a result: its own, its answer, or that it was not executed because of `cause`.

    `refusal` is the error that made us discard the step's state writes, if any. The calls that made them then fail.
    The paths that parallel calls both wrote are added to `conflicts`.
    """
    state = session.state if refusal else folded_state(session, conflicts=conflicts)
    step = session.progress.step
    messages, chunks = [], []
    for call in session.open_calls():
        message, announced = _final_message(session, call, cause, refusal)
        messages.append(message)
        chunks += [] if announced else [stream.tool_end(step, message)]
    changes = changes_between(session.state, state)
    chunks += stream.state_patches(step, changes)
    chunks += [stream.step_committed(step)] if messages else []
    effects = [_stop_children(session, abort=abort_children), *(_undo(session) if refusal else ())]
    return ClosedStep(messages, state, changes, chunks, list(filter(None, effects)))


def _undo(session: Session) -> list[Effect]:
    """A call whose writes are refused has failed, so it leaves no timer or file, unless its transaction committed."""
    lost = [call_id for call_id, staged in session.staged.items() if staged.writes and not staged.final]
    return [UnsendMail(lost), UndoFileWrites(lost)]


def _final_message(
    session: Session, call: ToolCall, cause: str, refusal: HelixError | None
) -> tuple[Message, bool]:
    """A call's tool message, and whether the stream has announced it."""
    staged = session.staged.get(call.tool_call_id)
    question = session.questions.get(call.tool_call_id)
    if staged is not None and staged.result is not None:
        if refusal is None or not staged.writes:
            return staged.result, staged.stored
        outcome = outcomes.write_lost(call, refusal, committed=staged.final)
    else:
        awaited = session.question_of(call)
        settled = awaited and outcomes.answered(call, awaited)
        outcome = settled or outcomes.not_executed(call, cause, started=session.starts_of(call) > 0)
    return outcome.noting(question).message, False


def has_child(session: Session, call_id: str) -> bool:
    """Whether a call of the open step has handed its work to a sub-agent."""
    return not session.progress.cursors.keys().isdisjoint((call_id, lifted_id(call_id, "start")))


def _stop_children(session: Session, *, abort: bool) -> StopChildren | None:
    if not any(map(_was_cut_short, session.staged.values())):
        return None
    waited_for = [
        call
        for call in session.open_calls()
        if has_child(session, call.tool_call_id) and session.result_of(call) is None
    ]
    return StopChildren(Stop("abort" if abort else "interrupt", ABANDONED), waited_for)


def _was_cut_short(staged: StagedCall) -> bool:
    """Whether a call may have left a child behind: it has no result, or a deploy took its tool away."""
    return staged.result is None or staged.result.metadata.get(SYNTHETIC, {}).get("kind") == "outcome_unknown"


def stop_commit(
    session: Session, stop: Stop, refusal: HelixError | None, *, replying: bool, text_so_far: str = ""
) -> Commit:
    """End a run because it was asked to. If it was `replying`, an interrupt keeps the text that had arrived."""
    if stop.kind == "abort":
        why = f": {stop.reason}" if stop.reason else "."
        error = HelixError(f"The run was aborted{why}", code="framework_cancelled")
        return failure_commit(session, error, refusal, replying=replying)
    kept, chunks, step = [], [stream.reply_rewound(session)] if replying else [], session.progress.step
    if text_so_far.strip():
        step += 1
        kept = [Message("assistant", (Text(text_so_far),), {INTERRUPTED: True})]
        chunks = [stream.reply_interrupted(step, kept[0])]
    return close_step(session, "the run was interrupted", refusal=refusal).commit(
        "interrupted",
        list(session.staged),
        CloseQuestions(list(session.questions)),
        EndRun("interrupted"),
        then=kept,
        chunks=chunks,
        counters={"step": step, "cursors": {}, "unfinished": {}},
        despite_stop=True,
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
    effects = CloseQuestions([asked.call_id for asked in session.unanswered()]), EndRun("failed", error=error)
    options = Options(chunks=[stream.reply_rewound(session)] if replying else [], despite_stop=True)
    if rerun is not None:
        return promote_staging("failed", [], [rerun], *effects, **options)
    cause = "the run was aborted" if error.code == "framework_cancelled" else "the run failed"
    dropped = [
        call_id
        for call_id, staged in session.staged.items()
        if refusal and (staged.result or staged.wait) and not staged.final
    ]
    closed = close_step(session, cause, refusal=refusal, abort_children=True)
    return closed.commit("failed", dropped, *effects, **options)
