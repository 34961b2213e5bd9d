"""Feeding a `Writer`: from what is stored of a turn, and from a run's frames. Both come out the same."""

from helix_dbos.errors import HelixError
from helix_dbos.messages import Message, Reasoning, Text
from helix_dbos.server.chat.writer import Writer
from helix_dbos.session.outcomes import end_line
from helix_dbos.session.turns import Turn
from helix_dbos.values.json import JsonObject
from helix_dbos.wire.failures import failure_of, public_chunk
from helix_dbos.wire.frames import CaughtUp, ChunkFrame, End, Fail, Frame, Truncated

_DELTAS = {"text_delta": "text", "thinking": "reasoning"}


def write_steps(writer: Writer, turn: Turn, *, first: int = 0) -> None:
    """Bring a page that holds the steps before `first` up to what is stored."""
    for step in turn.steps[:first]:
        _write_results(writer, turn, step)
    for step in turn.steps[first:]:
        for part in step.parts:
            if isinstance(part, Text | Reasoning) and part.text:
                writer.delta(part.type, part.text)
        writer.commit_reply()
        for call in step.calls:
            writer.call(call.tool_call_id, call.tool_name, call.arguments)
        _write_results(writer, turn, step)


def _write_results(writer: Writer, turn: Turn, step: Message) -> None:
    for call in step.calls:
        if (row := turn.results.get(call.tool_call_id)) and writer.is_open(call.tool_call_id):
            writer.end_call(end_line(row, 0).body)


def write_ending(writer: Writer, turn: Turn) -> None:
    """End the response of a turn that has no run going."""
    for call in turn.pending:
        writer.ask(call.tool_call_id, call.tool_name, call.arguments, call.kind)
    if turn.error is not None:
        _write_failure(writer, turn.error, run_failed=True)
    else:
        writer.finish(turn.status, turn.output)


def _write_failure(writer: Writer, error: HelixError, *, run_failed: bool) -> None:
    body = failure_of(error).body
    writer.fail({"error": body["error"], "code": body["code"]}, run_failed=run_failed)


class Follower:
    """Turns one session's frames into a reply. In the backlog, a model attempt that died is left out."""

    def __init__(self, writer: Writer, session_id: str) -> None:
        self._writer = writer
        self._session_id = session_id
        self._live = False
        self._deltas: list[JsonObject] = []

    def take(self, frame: Frame) -> None:
        match frame:
            case ChunkFrame(chunk=chunk) if chunk["agentId"] != self._session_id:
                self._child_chunk(chunk)
            case ChunkFrame(chunk=chunk):
                self._own_chunk(chunk)
            case CaughtUp():
                self._live = True
                self._write_deltas()
            case End():
                if frame.state:
                    self._writer.data("state", frame.state, transient=True)
                self._writer.finish(frame.status, frame.output)
            case Fail():
                _write_failure(self._writer, frame.error, run_failed=not frame.recoverable)
            case Truncated():
                _write_failure(self._writer, HelixError.from_json(frame.detail), run_failed=False)

    def _write_deltas(self) -> None:
        for chunk in self._deltas:
            self._writer.delta(_DELTAS[chunk["type"]], chunk["delta"])
        self._deltas.clear()

    def _own_chunk(self, chunk: JsonObject) -> None:
        writer = self._writer
        match chunk["type"]:
            case "text_delta" | "thinking":
                self._deltas.append(chunk)
                if self._live:
                    self._write_deltas()
            case "rewound":
                self._deltas.clear()
                writer.discard_reply()
            case "reply_committed":
                self._write_deltas()
                writer.commit_reply()
            case "tool_start":
                writer.call(chunk["toolCallId"], chunk["toolName"], chunk["arguments"])
            case "tool_approval_request":
                writer.ask(chunk["toolCallId"], chunk["toolName"], chunk["arguments"], "approval")
            case "client_tool_request":
                writer.ask(chunk["toolCallId"], chunk["toolName"], chunk["arguments"], "client")
            case "tool_end":
                writer.end_call(chunk)
            case "state_patch":
                writer.data("state-patch", chunk["patches"], transient=True)
            case "custom":
                writer.data(chunk["name"], chunk.get("data"), transient=True)

    def _child_chunk(self, chunk: JsonObject) -> None:
        """A sub-agent's work is not in this history, so it is no part of the message, but for what it asked."""
        self._writer.data("subagent", public_chunk(chunk), transient=True)
        if chunk["type"] == "tool_end":
            self._writer.end_call(chunk)
