"""A stored turn as the frames that a live stream would have given, so that a reader needs one input path.

These frames have no place in the session's stream. Their sequence is 0, and their chunks leave out what a history
does not keep: `agentType`, `step`, `timestamp` and a reply's `usage`.
"""

from collections.abc import Container, Iterator

from helix_dbos.messages import Message, Reasoning, Text, ToolCall
from helix_dbos.results import PendingCall
from helix_dbos.session.stream import REQUESTS, reply_fields, tool_end
from helix_dbos.session.turns import Turn
from helix_dbos.values.json import JsonObject
from helix_dbos.wire.frames import ChunkFrame, End, Fail, Frame

_DELTAS = {"text": "text_delta", "reasoning": "thinking"}


def replay_steps(turn: Turn, *, first: int = 0, open_calls: Container[str] = ()) -> Iterator[Frame]:
    """Yield the turn's steps, from the one numbered `first`.

    The reader holds the earlier steps already. Of those it gets only the results of its `open_calls`.
    """
    for step in turn.steps[:first]:
        yield from _results(turn, [call for call in step.calls if call.tool_call_id in open_calls])
    for step in turn.steps[first:]:
        yield from (_frame(turn, chunk) for chunk in _reply_chunks(step))
        yield from _results(turn, step.calls)


def replay_ending(turn: Turn) -> Iterator[Frame]:
    """Yield the calls that wait, and then the terminal frame. The turn must have no run going."""
    for call in turn.pending:
        yield _frame(turn, _call_chunk(REQUESTS[call.kind], call))
    yield End(turn.status, turn.output) if turn.error is None else Fail(turn.error)


def _reply_chunks(step: Message) -> Iterator[JsonObject]:
    for part in step.parts:
        if isinstance(part, Text | Reasoning) and part.text:
            yield {"type": _DELTAS[part.type], "delta": part.text}
    yield {"type": "reply_committed", **reply_fields(step)}
    for call in step.calls:
        yield _call_chunk("tool_start", call)


def _call_chunk(kind: str, call: ToolCall | PendingCall) -> JsonObject:
    return {
        "type": kind,
        "toolCallId": call.tool_call_id,
        "toolName": call.tool_name,
        "arguments": call.arguments,
    }


def _results(turn: Turn, calls: list[ToolCall]) -> Iterator[Frame]:
    for call in calls:
        if (row := turn.results.get(call.tool_call_id)) is not None:
            chunk = tool_end(0, row).body
            yield _frame(turn, {key: chunk[key] for key in chunk if key not in ("step", "timestamp")})


def _frame(turn: Turn, chunk: JsonObject) -> Frame:
    return ChunkFrame(0, {"agentId": turn.session_id, **chunk})
