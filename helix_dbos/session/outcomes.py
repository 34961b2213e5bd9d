"""The ways in which a call can end, and what each tells the model."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from helix_dbos.answers import Answer
from helix_dbos.errors import HelixError, StateSizeExceededError, describe, printable
from helix_dbos.messages import (
    APPROVAL,
    CLIENT_TOOL,
    SYNTHETIC,
    TOOL_FAILED,
    File,
    Message,
    Text,
    ToolCall,
    ToolResult,
)
from helix_dbos.session.effects.base import LooseEffect
from helix_dbos.session.model import Question, Wait
from helix_dbos.session.sizes import excess, name_keys
from helix_dbos.values.json import Json, JsonObject, dumps
from helix_dbos.values.patches import Patch

_AWAITED = {"approval": "approval", "client": "the client's result", "signal": "its signal"}


@dataclass(frozen=True, slots=True)
class Outcome:
    """How a call ended: its message, the state writes that go with it, and the error for the hooks."""

    message: Message
    writes: Patch = field(default_factory=list)
    error: BaseException | None = None
    effects: Sequence[LooseEffect] = ()
    """What else is stored with it, such as the tool's mail."""
    wait: Wait | None = None
    """If set, the tool has run, but `message` only stands in for the signal's payload."""

    @property
    def failed(self) -> bool:
        return self.message.tool_result.failed

    def noting(self, question: Question | None) -> "Outcome":
        """Record in the message's metadata that a client gave the result, or what the approver decided."""
        if question is None or question.kind == "signal":
            return self
        if question.answer and question.edit:
            return replace(self, message=_with_edit(self.message, question, question.answer))
        note: JsonObject = {CLIENT_TOOL: True}
        if question.kind == "approval":
            answer = question.answer
            decided = answer is not None and answer.kind != "timeout"
            note = {APPROVAL: _decision(answer)} if answer and decided else {}
        return replace(self, message=replace(self.message, metadata=self.message.metadata | note))


def _with_edit(message: Message, question: Question, answer: Answer) -> Message:
    """Add a note with the edited arguments to a result. The history keeps the call as the model wrote it."""
    if APPROVAL in message.metadata:
        return message
    approved = question.arguments | question.edit
    note = Text(
        f"\n[The approver edited this call. Its arguments were not yours, but: {dumps(approved).decode()}]"
    )
    record = _decision(answer) | {"proposedArguments": question.arguments, "arguments": approved}
    return replace(message, parts=(*message.parts, note), metadata=message.metadata | {APPROVAL: record})


def _decision(answer: Answer) -> JsonObject:
    return {
        "approved": answer.kind == "approved",
        "by": answer.by,
        "at": answer.at.isoformat(),
        "reason": answer.value,
    }


def succeeded(
    call: ToolCall,
    result: Json,
    writes: Patch | None = None,
    metadata: JsonObject | None = None,
    *,
    files: Sequence[File] = (),
) -> Outcome:
    return Outcome(
        Message("tool", (ToolResult(call.tool_call_id, call.tool_name, result), *files), metadata or {}),
        writes or [],
    )


def failed(call: ToolCall, text: str, error: BaseException | None = None, **metadata: Json) -> Outcome:
    result = ToolResult(call.tool_call_id, call.tool_name, {"error": printable(text)}, failed=True)
    return Outcome(
        Message("tool", (result,), {TOOL_FAILED: True, **metadata}),
        error=error or HelixError(text, code="tool_failed"),
    )


def synthetic(
    call: ToolCall, kind: str, text: str, error: BaseException | None = None, **facts: Json
) -> Outcome:
    return failed(call, text, error, **{SYNTHETIC: {"kind": kind, **facts}})


def raised(call: ToolCall, error: BaseException) -> Outcome:
    """The tool, or something that guards it, raised. A typed error keeps its detail."""
    detail = (
        {"errorDetail": getattr(error, "remote_detail", error.detail)}
        if isinstance(error, HelixError)
        else {}
    )
    return failed(call, describe(error), error, **detail)


def invalid(call: ToolCall, problem: str) -> Outcome:
    return synthetic(call, "invalid_call", f"Tool '{call.tool_name}' was not run. {problem}")


def timed_out(call: ToolCall, seconds: float) -> Outcome:
    text = f"Tool '{call.tool_name}' timed out after {seconds:g} seconds. It may have had effects."
    return synthetic(call, "timeout", text, TimeoutError(text))


def outcome_unknown(call: ToolCall) -> Outcome:
    return synthetic(
        call,
        "outcome_unknown",
        f"Tool '{call.tool_name}' was started, but its process stopped before a result was stored, so its "
        "outcome is unknown. Check whether it took effect before calling it again.",
    )


def never_committed(call: ToolCall, starts: int) -> Outcome:
    text = (
        f"Tool '{call.tool_name}' was cut short {starts} times. None of its database writes were committed."
    )
    return synthetic(call, "not_executed", text, started=True)


def not_executed(call: ToolCall, cause: str, *, started: bool = False) -> Outcome:
    text = f"Tool '{call.tool_name}' was not executed: {cause}."
    if started:
        text = f"Tool '{call.tool_name}' was not executed to its end: {cause}. It had begun, and may have had effects."
    return synthetic(call, "not_executed", text, started=started)


def answered(call: ToolCall, question: Question) -> Outcome | None:
    """The outcome that an answer settles by itself. An approval, or no answer, settles none."""
    match question.answer:
        case Answer(kind="result", value=result):
            return succeeded(call, result)
        case Answer(kind="error", value=text):
            return failed(call, text or "The client reported a failure.")
        case Answer(kind="denied", value=reason):
            why = f" Reason: {reason}" if reason else ""
            return synthetic(call, "denied", f"Tool '{call.tool_name}' was denied, and was not run.{why}")
        case Answer(kind="timeout"):
            what = _AWAITED[question.kind]
            return synthetic(call, "timeout", f"Tool '{call.tool_name}' timed out waiting for {what}.")
    return None


def too_large(call: ToolCall, refusal: StateSizeExceededError) -> Outcome:
    """The failure that replaces a result, or a state write, which is over its limit."""
    return (_result_too_large if refusal.operation == "step" else _write_rejected)(call, refusal)


def _result_too_large(call: ToolCall, refusal: StateSizeExceededError) -> Outcome:
    text = (
        f"Tool '{call.tool_name}' ran, but its result was too large to record: it is "
        f"{excess(refusal.size_bytes, refusal.limit_bytes)} on a message. Return large data by reference."
    )
    return failed(call, text, _reworded(refusal, call, text))


def _write_rejected(call: ToolCall, refusal: StateSizeExceededError, note: str = "") -> Outcome:
    size = excess(refusal.size_bytes, refusal.limit_bytes)
    fact = (
        f"its state write is {size}"
        if refusal.operation == "stage"
        else f"the state with its write would be {size}"
    )
    text = (
        f"Tool '{call.tool_name}' ran, but {fact} (keys: {name_keys(refusal.changed_keys)}), so the write was "
        f"discarded.{note} Store large values outside the agent's state and keep a reference."
    )
    return synthetic(
        call,
        "state_write_rejected",
        text,
        _reworded(refusal, call, text),
        code=refusal.code,
        operation=refusal.operation,
        sizeBytes=refusal.size_bytes,
        limitBytes=refusal.limit_bytes,
        changedKeys=refusal.changed_keys,
    )


def write_lost(call: ToolCall, refusal: HelixError, *, committed: bool = False) -> Outcome:
    """The call succeeded, but the step's writes could not be stored. Its own transaction may have `committed`."""
    note = " Its database writes were committed, so do not repeat the call." if committed else ""
    if isinstance(refusal, StateSizeExceededError):
        return _write_rejected(call, refusal, note)
    text = f"Tool '{call.tool_name}' ran, but what it did could not be stored.{note} {refusal.message}"
    return failed(call, text, refusal)


def withheld(call: ToolCall) -> Outcome:
    return failed(
        call, f"Tool '{call.tool_name}' ran, but its result did not pass a check, and so was withheld."
    )


def left_in_source(call: ToolCall) -> Outcome:
    """A call that was open at the checkpoint from which its session was forked."""
    text = (
        f"Tool '{call.tool_name}' has no result here: this conversation was forked from another, in which it may "
        "have run. Check whether it took effect before calling it again."
    )
    return synthetic(call, "outcome_unknown", text)


def _reworded(refusal: StateSizeExceededError, call: ToolCall, text: str) -> HelixError:
    record = refusal.to_json()
    return HelixError.from_json(
        {**record, "message": text, "fields": record["fields"] | {"tool_call_id": call.tool_call_id}}
    )
