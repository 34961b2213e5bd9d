"""A history as turns. Each is a user's message and one reply, however many runs that reply took."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from helix_dbos.errors import HelixError
from helix_dbos.messages import HIDDEN, INTERRUPTED, OUTPUT, Message
from helix_dbos.results import RUNNING, PendingCall, RunInfo, Snapshot, Status
from helix_dbos.values.json import Json, dumps

_REPLY = "reply-"


@dataclass(frozen=True, kw_only=True)
class Turn:
    """`steps` are the model's messages, and `results` their calls' tool messages by call id."""

    session_id: str
    user: Message
    steps: list[Message]
    results: dict[str, Message]
    status: Status
    pending: list[PendingCall] = field(default_factory=list)
    output: Json = None
    error: HelixError | None = None

    @property
    def reply_id(self) -> str:
        return reply_id(self.user.id, self.user.run_id)

    @property
    def running(self) -> bool:
        return self.status in RUNNING

    def step_of(self, call_id: str) -> int | None:
        """Which step made a call, or the call of the sub-agent that made it."""
        return self._steps_by_call.get(own_call(call_id))

    @cached_property
    def _steps_by_call(self) -> dict[str, int]:
        return {call.tool_call_id: at for at, step in enumerate(self.steps) for call in step.calls}


def reply_id(user_message_id: str, first_run_id: str | None) -> str:
    """A reply's id. It lasts through pauses and retries; an edit or a regeneration makes a new one."""
    return _REPLY + hashlib.sha256(dumps([user_message_id, first_run_id])).hexdigest()[:24]


def is_reply_id(message_id: str) -> bool:
    return message_id.startswith(_REPLY)


def own_call(call_id: str) -> str:
    """The session's own call behind an id, which for a sub-agent's call is `parent.child`."""
    return call_id.partition(".")[0]


def turns_of(snapshot: Snapshot, runs: Sequence[RunInfo] = ()) -> list[Turn]:
    """Split a history into turns. `runs` supply what messages do not say of how the earlier ones ended."""
    groups: list[list[Message]] = []
    for message in [*snapshot.messages, *snapshot.staged]:
        if message.role == "user" and not message.metadata.get(HIDDEN):
            groups.append([message])
        elif groups:
            groups[-1].append(message)
    by_id = {run.run_id: run for run in runs}
    turns = [_turn(snapshot.session_id, group, by_id) for group in groups]
    if turns:
        turns[-1] = replace(
            turns[-1],
            status=snapshot.status,
            pending=snapshot.pending,
            output=turns[-1].output if snapshot.output is None else snapshot.output,
            error=snapshot.error,
        )
    return turns


def _turn(session_id: str, messages: list[Message], runs: Mapping[str, RunInfo]) -> Turn:
    steps = [message for message in messages if message.role == "assistant"]
    results = {message.tool_result.tool_call_id: message for message in messages if message.role == "tool"}
    turn = Turn(session_id=session_id, user=messages[0], steps=steps, results=results, status="completed")
    if finished := next((row for row in results.values() if row.metadata.get(OUTPUT)), None):
        return replace(turn, output=finished.tool_result.result)
    run = runs.get((steps or messages)[-1].run_id or "")
    if steps and not steps[-1].calls and not steps[-1].metadata.get(INTERRUPTED):
        return replace(turn, output=run and run.output)
    if run is not None and run.error is not None:
        return replace(turn, status="failed", error=run.error)
    return replace(turn, status="interrupted")
