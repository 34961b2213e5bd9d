"""Feeding a `Writer` with frames: a live run's, or those that a stored turn is replayed as."""

from collections.abc import Iterable

from helix_dbos.errors import HelixError
from helix_dbos.server.chat.writer import Writer
from helix_dbos.session.turns import Turn
from helix_dbos.values.json import JsonObject
from helix_dbos.wire.failures import failure_of, public_chunk
from helix_dbos.wire.frames import CaughtUp, ChunkFrame, End, Fail, Frame, Truncated
from helix_dbos.wire.replay import replay_ending, replay_steps

_DELTAS = {"text_delta": "text", "thinking": "reasoning"}


def write_steps(writer: Writer, turn: Turn, *, first: int = 0) -> None:
    """Bring a page that holds the steps before `first` up to what is stored."""
    Follower(writer, turn.session_id).take(replay_steps(turn, first=first, open_calls=writer.open_calls()))


def write_ending(writer: Writer, turn: Turn) -> None:
    """End the response of a turn that has no run going."""
    Follower(writer, turn.session_id).take(replay_ending(turn))


def _write_failure(writer: Writer, error: HelixError, *, run_failed: bool) -> None:
    body = failure_of(error).body
    writer.fail({"error": body["error"], "code": body["code"]}, run_failed=run_failed)


class Follower:
    """Turns one session's frames into a reply. In the backlog, a model attempt that died is left out.

    It stops at a message that joins the history, and keeps that message's id as `added`.
    """

    def __init__(self, writer: Writer, session_id: str) -> None:
        self._writer = writer
        self._session_id = session_id
        self._live = False
        self._deltas: list[JsonObject] = []
        self.added: str | None = None

    def take(self, frames: Iterable[Frame]) -> None:
        for frame in frames:
            if self.added is None:
                self._frame(frame)

    def _frame(self, frame: Frame) -> None:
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
                writer.commit_reply(chunk.get("finishReason", "stop"))
            case "tool_start":
                writer.call(chunk["toolCallId"], chunk["toolName"], chunk["arguments"])
            case "tool_approval_request":
                writer.ask(chunk["toolCallId"], chunk["toolName"], chunk["arguments"], "approval")
            case "client_tool_request":
                writer.ask(chunk["toolCallId"], chunk["toolName"], chunk["arguments"], "client")
            case "signal_request":
                writer.wait_for_signal(chunk["toolCallId"])
            case "tool_end":
                writer.end_call(chunk)
            case "message_added":
                self.added = chunk["messageId"]
                writer.data("message-added", {"messageId": self.added}, transient=True)
            case "state_patch":
                writer.data("state-patch", chunk["patches"], transient=True)
            case "custom":
                writer.data(chunk["name"], chunk.get("data"), transient=True)

    def _child_chunk(self, chunk: JsonObject) -> None:
        """Send a sub-agent's chunk as a transient event. Only the calls that it put to the page are in the message."""
        self._writer.data("subagent", public_chunk(chunk), transient=True)
        if chunk["type"] == "tool_end":
            self._writer.end_call(chunk)
