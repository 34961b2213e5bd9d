"""A history as a chat page shows it: turns, each with one opening message and at most one reply.

A *reply* here is all that the agent did in the turn, however many steps and runs that took.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import dropwhile

from helix_dbos.errors import HelixError
from helix_dbos.messages import APPENDED, HIDDEN, INTERRUPTED, OUTPUT, SYNTHETIC, Message
from helix_dbos.results import RUNNING, PendingCall, Snapshot, Status
from helix_dbos.values.json import Json, dumps

CHANGED = "The chat has changed since this page read it, so nothing was done. Read it again."

_REPLY = "reply-"


@dataclass(frozen=True, kw_only=True)
class Turn:
    """`opening` is a user's message, or one of either role that the app appended.

    `steps` are the model's messages after it, and `results` their calls' tool messages by call id.
    """

    session_id: str
    opening: Message
    steps: list[Message]
    results: dict[str, Message]
    status: Status
    pending: list[PendingCall] = field(default_factory=list)
    output: Json = None
    error: HelixError | None = None
    has_reply: bool = True
    """False if the message asked for no reply, or shares the reply of a later one."""

    @property
    def reply_id(self) -> str:
        return reply_id(self.opening.id, self.opening.run_id)

    @property
    def running(self) -> bool:
        return self.status in RUNNING

    def step_of(self, call_id: str) -> int | None:
        """Which step made a call, or the call of the sub-agent that made it."""
        return self._steps_by_call.get(own_call(call_id))

    @cached_property
    def _steps_by_call(self) -> dict[str, int]:
        return {call.tool_call_id: at for at, step in enumerate(self.steps) for call in step.calls}


@dataclass(frozen=True, slots=True)
class RunEnding:
    """All that a turn needs to know of a run."""

    run_id: str
    status: Status
    output: Json
    error: HelixError | None


def reply_id(user_message_id: str, first_run_id: str | None) -> str:
    """A reply's id. It lasts through pauses and retries; an edit or a regeneration makes a new one."""
    return _REPLY + hashlib.sha256(dumps([user_message_id, first_run_id])).hexdigest()[:24]


def is_reply_id(message_id: str) -> bool:
    return message_id.startswith(_REPLY)


def own_call(call_id: str) -> str:
    """The session's own call behind an id, which for a sub-agent's call is `parent.child`."""
    return call_id.partition(".")[0]


def turns_of(snapshot: Snapshot, runs: Sequence[RunEnding] = ()) -> list[Turn]:
    """Split a history into turns. `runs` supply what messages do not say of how the earlier ones ended."""
    groups = _grouped([*snapshot.messages, *snapshot.staged])
    by_id = {run.run_id: run for run in runs}
    turns: list[Turn] = []
    later: Message | None = None  # What opened the nearest later turn that a run has worked on.
    for group in reversed(groups):
        turn = _turn(snapshot.session_id, group)
        if _only_appended(group) and (turns or snapshot.status not in RUNNING):
            turns.append(replace(turn, has_reply=False))
            continue
        ended = _as_it_ended(turn, group[-1], later, by_id)
        turns.append(_as_it_stands(ended, snapshot) if later is None else ended)
        later = turn.opening
    return turns[::-1]


def turn_answering(turns: Sequence[Turn], message_id: str) -> Turn | None:
    """The turn whose reply a message got. For one with no reply of its own, that is the next which has one."""
    since = dropwhile(lambda turn: message_id not in (turn.opening.id, turn.reply_id), turns)
    return next((turn for turn in since if turn.has_reply), None)


def last_shown_id(messages: Sequence[Message]) -> str | None:
    """The id of what a chat page shows last of an idle session: a reply, or an appended message that has none."""
    if not (groups := _grouped(messages)):
        return None
    opening = groups[-1][0]
    return opening.id if _only_appended(groups[-1]) else reply_id(opening.id, opening.run_id)


def _grouped(messages: Sequence[Message]) -> list[list[Message]]:
    groups: list[list[Message]] = []
    for message in messages:
        if (message.role == "user" and not message.metadata.get(HIDDEN)) or message.metadata.get(APPENDED):
            groups.append([message])
        elif groups:
            groups[-1].append(message)
    return groups


def _turn(session_id: str, messages: list[Message]) -> Turn:
    opening, *rest = messages
    steps = [message for message in rest if message.role == "assistant"]
    results = {message.tool_result.tool_call_id: message for message in rest if message.role == "tool"}
    return Turn(session_id=session_id, opening=opening, steps=steps, results=results, status="completed")


def _only_appended(messages: list[Message]) -> bool:
    return APPENDED in messages[0].metadata and all(message.role == "user" for message in messages[1:])


def _as_it_stands(turn: Turn, snapshot: Snapshot) -> Turn:
    return replace(
        turn,
        has_reply=True,
        status=snapshot.status,
        pending=snapshot.pending,
        output=turn.output if snapshot.output is None else snapshot.output,
        error=snapshot.error,
    )


def _as_it_ended(turn: Turn, last: Message, later: Message | None, runs: Mapping[str, RunEnding]) -> Turn:
    steps = turn.steps
    if finished := next((row for row in turn.results.values() if row.metadata.get(OUTPUT)), None):
        return replace(turn, output=finished.tool_result.result)
    uncut = not _was_cut_short(turn, last)
    overtaken = replace(turn, has_reply=bool(steps))
    if uncut and later is not None and last.run_id is not None and later.run_id == last.run_id:
        return overtaken
    run = runs.get((steps[-1] if steps else last).run_id or "")
    if steps and not steps[-1].calls and not steps[-1].metadata.get(INTERRUPTED):
        return replace(turn, output=run and run.output)
    if uncut and (went_on := runs.get(last.run_id or "")) and went_on.status in ("completed", "paused"):
        return overtaken  # By a message that an edit or a regeneration has since replaced.
    if run is not None and run.error is not None:
        return replace(turn, status="failed", error=run.error)
    return replace(turn, status="interrupted")


def _was_cut_short(turn: Turn, last: Message) -> bool:
    """Whether a stop, or a message that would not wait for a pause, closed the turn's last step."""
    rows = (turn.results.get(call.tool_call_id) for step in turn.steps[-1:] for call in step.calls)
    kinds = {row.metadata.get(SYNTHETIC, {}).get("kind") for row in rows if row}
    return INTERRUPTED in last.metadata or "not_executed" in kinds
