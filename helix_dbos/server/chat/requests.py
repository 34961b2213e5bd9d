"""What a `POST /chat` body asks for. Only its new message or its answers are read; the rest is the client's."""

import base64
import re
from dataclasses import dataclass
from typing import Literal, TypeAlias
from urllib.parse import unquote_to_bytes

from helix_dbos.answers import Answer
from helix_dbos.errors import InvalidInputError
from helix_dbos.messages import File, Part, user_parts
from helix_dbos.server.chat.bodies import PostRequest, UIMessage, UIPart
from helix_dbos.server.parsing import Id, Received, parse
from helix_dbos.values.json import Json, check_id, to_json_value

Stage: TypeAlias = Literal["running", "waiting", "asked", "answered", "settled"]
"""Where a tool part stands on the page. It is `answered` there until the server has said how it ended."""

WAITING = "Waiting for an approval."
"""The output that a call is given while another call's approval holds it up."""
MAX_ANSWERS = 1000
"""Each answer costs a call of the app's `authorize`."""

_DATA_URL = re.compile(r"data:([^,]*),", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Said:
    """A user's message, under the id that the client gave it."""

    id: str
    parts: tuple[Part, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Send:
    """A new message, an edit of the message `target`, or a request for another reply to it."""

    said: Said | None
    target: str | None
    regenerate: bool
    last_seen: str | None = None
    """The message that the page took for the chat's last, if it says."""


@dataclass(frozen=True, slots=True, kw_only=True)
class HeldCall:
    """A tool part as the page holds it. Its name and input are only ever sent back to that page."""

    id: str
    name: str
    input: Json
    stage: Stage
    in_last_step: bool
    approval: bool
    answer: Answer | None


@dataclass(frozen=True, slots=True)
class Continue:
    """More of a reply that the page holds: after its answers or, with none, from where it stopped."""

    message_id: str
    calls: list[HeldCall]
    answers: dict[str, Answer]


class _TextPart(Received):
    text: str


class _FilePart(Received):
    url: str
    filename: str | None = None
    media_type: str


class _ToolPart(Received):
    state: str
    tool_call_id: Id
    tool_name: Json = None
    input: Json = None
    output: Json = None
    approval: Json = None
    provider_executed: Json = None


class _FailedPart(Received):
    error_text: str


class _Approval(Received):
    reason: str | None = None
    approved: bool


_Parts: TypeAlias = list[tuple[str, UIPart]]
"""A message's parts, each with its path in the body."""


def read_request(request: PostRequest) -> Send | Continue:
    """Understand a request, or raise `InvalidInputError` naming the field at fault."""
    regenerate, target = request.trigger == "regenerate-message", request.message_id
    if regenerate and request.messages is None and request.message is None:
        return Send(said=None, target=target, regenerate=True, last_seen=request.last_message_id)
    path, subject = _subject(request, None if regenerate else target)
    message = parse(UIMessage, subject, path)
    if message.role != "user" and (regenerate or message.role != "assistant"):
        raise InvalidInputError(f"{path}.role must be 'user'" + ("." if regenerate else " or 'assistant'."))
    parts = [(f"{path}.parts[{at}]", part) for at, part in enumerate(message.parts)]
    if message.role == "assistant":
        calls = _held_calls(parts)
        answers = {call.id: call.answer for call in calls if call.answer}
        if len(answers) > MAX_ANSWERS:
            raise InvalidInputError(f"{path}.parts holds {len(answers)} answers; the most is {MAX_ANSWERS}.")
        return Continue(message.id, calls, answers)
    said = Said(message.id, _content(parts, path))
    return Send(
        said=said,
        target=message.id if regenerate else target,
        regenerate=regenerate,
        last_seen=request.last_message_id,
    )


def _subject(request: PostRequest, target: str | None) -> tuple[str, object]:
    """The message that the request is about, as yet unchecked: the one it names, or else the last."""
    messages: object = request.messages
    if messages is None and "message" in request.model_fields_set:
        return "message", request.message
    if not isinstance(messages, list):
        raise InvalidInputError("messages must be a list.")
    if not messages:
        raise InvalidInputError("messages must not be empty.")
    named = (
        at
        for at, message in enumerate(messages)
        if target and isinstance(message, dict) and message.get("id") == target
    )
    at = next(named, len(messages) - 1)
    return f"messages[{at}]", messages[at]


def _content(parts: _Parts, path: str) -> tuple[Part, ...]:
    items: list[str | File] = []
    for place, part in parts:
        if part.type == "text":
            items.append(parse(_TextPart, part.rest, place).text)
        elif part.type == "file":
            items.append(_file(parse(_FilePart, part.rest, place), place))
        elif not part.type.startswith("data-"):  # An app's own parts are for its page, not the model.
            raise InvalidInputError(f"{place}.type must be 'text' or 'file' in a user's message.")
    if not any(isinstance(item, File) or item.strip() for item in items):
        raise InvalidInputError(f"{path}.parts must hold some text or a file.")
    return user_parts(items)


def _file(part: _FilePart, path: str) -> File:
    # A browser gives an empty type for a file that it does not know.
    media_type = part.media_type or "application/octet-stream"
    if "/" not in media_type:
        raise InvalidInputError(f"{path}.mediaType must be a media type, such as 'image/png'.")
    if (inline := _DATA_URL.match(part.url)) is None:
        return File(media_type=media_type, url=part.url, filename=part.filename)
    try:
        data = unquote_to_bytes(part.url[inline.end() :])
        if inline[1].lower().endswith(";base64"):
            data = base64.b64decode(data, validate=True)
    except ValueError:
        raise InvalidInputError(f"{path}.url is a data: URL whose content cannot be decoded.") from None
    return File(media_type=media_type, data=data, filename=part.filename)


def _held_calls(parts: _Parts) -> list[HeldCall]:
    steps: list[_Parts] = [[]]
    for place, part in parts:
        if part.type == "step-start":
            steps.append([])
        elif part.type.startswith("tool-") or part.type == "dynamic-tool":
            steps[-1].append((place, part))
    latest = next(filter(None, reversed(steps)), None)
    return [
        _held_call(part, place, open_step=step is latest, in_last_step=step is steps[-1])
        for step in steps
        for place, part in step
    ]


def _held_call(part: UIPart, path: str, *, open_step: bool, in_last_step: bool) -> HeldCall:
    call = parse(_ToolPart, part.rest, path)
    stage = _stage(call, open_step=open_step)
    name = call.tool_name if part.type == "dynamic-tool" else part.type.removeprefix("tool-")
    return HeldCall(
        id=call.tool_call_id,
        name=check_id(name, f"The tool's name in {path}"),
        input=to_json_value(call.input, f"{path}.input"),
        stage=stage,
        in_last_step=in_last_step,
        approval=call.approval is not None,
        answer=_answer(call, part, path) if stage == "answered" else None,
    )


def _stage(call: _ToolPart, *, open_step: bool) -> Stage:
    """Every result that the server sends is marked `providerExecuted`, so an unmarked one is an answer."""
    ours = call.provider_executed is True
    match call.state:
        case "approval-responded":
            return "answered"
        case "approval-requested":
            return "asked"
        case "input-streaming" | "input-available":
            return "running" if ours else "asked"
        case "output-available" if ours and call.output == WAITING:
            return "waiting"
        case "output-available" | "output-error" if open_step and not ours:
            return "answered"
    return "settled"


def _answer(call: _ToolPart, part: UIPart, path: str) -> Answer:
    if call.state == "output-available":
        return Answer("result", to_json_value(call.output, f"{path}.output"))
    if call.state == "output-error":
        return Answer.outcome(error=parse(_FailedPart, part.rest, path).error_text)
    approval = parse(_Approval, call.approval, f"{path}.approval")
    return Answer.decision(approval.approved, reason=approval.reason)
