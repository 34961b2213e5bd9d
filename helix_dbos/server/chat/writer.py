"""Writing one reply as UI message chunks, in the vocabulary that every client from `ai` 6.0.0 accepts."""

from collections.abc import Iterable
from dataclasses import dataclass

from helix_dbos.results import PendingKind
from helix_dbos.server.chat.requests import WAITING, HeldCall, Stage
from helix_dbos.session.turns import own_call
from helix_dbos.tools import FINISH
from helix_dbos.values.json import Json, JsonObject, dumps
from helix_dbos.wire.failures import public_chunk

_NOT_WAITED_FOR = "This call is no longer waited for."


@dataclass(slots=True)
class _Call:
    name: str
    input: Json
    stage: Stage
    in_last_step: bool = True
    """Newer clients look an input up in the last step only, and would add an earlier call a second time."""
    approval: bool = False


class Writer:
    """Tracks what the page holds, so that it is never sent a chunk which it would refuse.

    Methods add to a buffer, which `take` empties. With `can_reset`, the client is `ai` 7 or later.
    """

    def __init__(self, message_id: str, held: Iterable[HeldCall] = (), *, can_reset: bool = False) -> None:
        self._can_reset = can_reset
        self._calls = {
            call.id: _Call(call.name, call.input, call.stage, call.in_last_step, call.approval)
            for call in held
        }
        self._in_step = self._replying = False
        self._open: tuple[str, str] | None = None
        self._parts = 0
        self._finish_reason = "stop"
        self._out: list[JsonObject] = []
        self._add("start", messageId=message_id, messageMetadata={"status": "active", "error": None})

    def take(self) -> list[JsonObject]:
        taken, self._out = self._out, []
        return taken

    def _add(self, kind: str, **fields: Json) -> None:
        self._out.append({"type": kind, **fields})

    def data(self, name: str, data: Json, *, transient: bool = False) -> None:
        """A part of our own or, if `transient`, an event for `onData`."""
        self._add(f"data-{name}", data=data, **({"transient": True} if transient else {}))

    def delta(self, kind: str, text: str) -> None:
        """More `text` or `reasoning` of the model's current message."""
        self._begin_reply()
        if self._open is None or self._open[0] != kind:
            self._close_part()
            self._parts += 1
            self._open = kind, f"{kind}-{self._parts}"
            self._add(f"{kind}-start", id=self._open[1])
        self._add(f"{kind}-delta", id=self._open[1], delta=text)

    def commit_reply(self, finish_reason: str) -> None:
        """The model's message is whole. Its step stays open for its calls."""
        self._begin_reply()
        self._close_part()
        self._replying = False
        self._finish_reason = finish_reason

    def discard_reply(self) -> None:
        """Take back what has been sent of the model's current message or, where that cannot be, mark it."""
        if not self._replying:
            return
        self._close_part()
        if self._can_reset:
            self._add("reset-step")
        else:
            self.data("discarded", None)
            self._replying = False

    def _begin_reply(self) -> None:
        if not self._replying:
            self._begin_step()
            self._replying = True

    def _begin_step(self) -> None:
        self._close_step()
        self._add("start-step")
        self._in_step = True
        for call in self._calls.values():
            call.in_last_step = False

    def _close_part(self) -> None:
        if self._open is not None:
            self._add(f"{self._open[0]}-end", id=self._open[1])
            self._open = None

    def _close_step(self) -> None:
        self._close_part()
        if self._in_step:
            self._add("finish-step")
            self._in_step = False

    def call(self, call_id: str, name: str, arguments: Json) -> None:
        """Show a call as the server's. It becomes the page's only when `ask` is called."""
        if name != FINISH:
            self._calls[call_id] = _Call(name, arguments, "running")
            self._input(call_id, "running")

    def ask(self, call_id: str, name: str, arguments: Json, kind: PendingKind) -> None:
        """Put a call to the page, unless the page has it already."""
        if (held := self._calls.get(call_id)) is not None and held.stage in ("asked", "answered"):
            return
        self._calls[call_id] = _Call(name, arguments, "asked", approval=kind == "approval")
        self._input(call_id, "asked")
        if kind == "approval":
            self._add("tool-approval-request", approvalId=call_id, toolCallId=call_id)

    def _input(self, call_id: str, stage: Stage) -> None:
        call = self._calls[call_id]
        call.stage = stage
        named = {"toolCallId": call_id, "toolName": call.name, "input": call.input}
        self._add("tool-input-available", **named, providerExecuted=stage == "running")

    def go_on(self) -> None:
        """The run has woken, so the calls that were held up are under way again."""
        for call_id, call in self._calls.items():
            if call.stage == "waiting" and call.in_last_step:
                self._input(call_id, "running")

    def wait_for_signal(self, question_id: str) -> None:
        """To a page, a call that waits for a signal is still running. If it was approved first, it has a second id."""
        call_id = question_id.removesuffix(".signal")
        call = self._calls.get(call_id)
        if call and call.in_last_step and call.stage not in ("running", "settled"):
            self._input(call_id, "running")

    def end_call(self, end: JsonObject) -> None:
        """Show what a `tool_end` chunk says, if the page has that call. A client's own error stays whole."""
        call_id = end["toolCallId"]
        if (call := self._calls.get(call_id)) is None:
            return
        if end.get("reason") == "denied":
            self._deny(call_id, call)
        elif end["success"]:
            self._output(call_id, end.get("result"), "settled")
        else:
            self._fail(call_id, public_chunk(end).get("error") or "")
        self.close_calls(under=call_id)

    def close_calls(self, *, under: str | None = None) -> None:
        """End the calls that will get no result of their own: all of them, or one sub-agent's."""
        for call_id, call in self._calls.items():
            if call.stage != "settled" and under in (None, own_call(call_id)):
                self._fail(call_id, _NOT_WAITED_FOR)

    def open_calls(self) -> set[str]:
        """The ids of the calls that the page holds without a result."""
        return {call_id for call_id, call in self._calls.items() if call.stage != "settled"}

    def _deny(self, call_id: str, call: _Call) -> None:
        # A denial's chunk cannot carry `providerExecuted`, so the input is sent again with it. Without that mark,
        # the AI SDK's `sendAutomaticallyWhen` helpers would take the call for one that the page has yet to answer.
        if call.in_last_step and call.stage != "running":
            self._input(call_id, "running")
        if not call.approval:
            self._add("tool-approval-request", approvalId=call_id, toolCallId=call_id)
        self._add("tool-output-denied", toolCallId=call_id)
        call.stage = "settled"

    def _output(self, call_id: str, output: Json, stage: Stage) -> None:
        self._add("tool-output-available", toolCallId=call_id, output=output, providerExecuted=True)
        self._calls[call_id].stage = stage

    def _fail(self, call_id: str, text: str) -> None:
        self._add("tool-output-error", toolCallId=call_id, errorText=text, providerExecuted=True)
        self._calls[call_id].stage = "settled"

    def finish(self, status: str, output: Json = None) -> None:
        """End the response of a run that completed, paused or was interrupted."""
        self._close_part()
        if status == "paused":
            self._pause()
        if status == "completed" and output is not None:
            self._add("data-output", id="output", data=output)
        stages = {call.stage for call in self._calls.values()}
        if "answered" in stages and "asked" not in stages:
            # The `sendAutomaticallyWhen` helpers read the last step, and would post its answers for ever.
            self._begin_step()
        self._close_step()
        reason = {"completed": self._finish_reason, "paused": "tool-calls"}.get(status, "other")
        self._add("finish", finishReason=reason, messageMetadata={"status": status})

    def _pause(self) -> None:
        """Newer clients send an approval only once every other call of its step has a final output."""
        if any(call.approval and call.stage == "asked" for call in self._calls.values()):
            for call_id, call in self._calls.items():
                if call.stage == "running":
                    self._output(call_id, WAITING, "waiting")

    def fail(self, failure: JsonObject, *, run_failed: bool) -> None:
        """End the response with `{error, code}`. A client stops at the error, so the metadata goes first."""
        if run_failed:
            self._close_step()
            self._add("message-metadata", messageMetadata={"status": "failed", "error": failure})
        self._out += error_chunks(failure)


def error_chunks(failure: JsonObject) -> list[JsonObject]:
    """The text is the JSON that a refused request gets as its body, so that a page needs one parser."""
    return [
        {"type": "error", "errorText": dumps(failure).decode()},
        {"type": "finish", "finishReason": "error"},
    ]
