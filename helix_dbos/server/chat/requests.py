"""What a `POST /chat` body asks for. Only its new message or its answers are read; the rest is the client's."""

import base64
import re
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar
from urllib.parse import unquote_to_bytes

from helix_dbos.answers import Answer
from helix_dbos.errors import InvalidInputError
from helix_dbos.messages import File, Part, user_parts
from helix_dbos.values.json import Json, JsonObject, check_id, to_json_value

Stage: TypeAlias = Literal["running", "waiting", "asked", "answered", "settled"]
"""Where a tool part stands on the page. It is `answered` there until the server has said how it ended."""

WAITING = "Waiting for an approval."
"""The output that a call is given while another call's approval holds it up."""
MAX_ANSWERS = 1000
"""Each answer costs a call of the app's `authorize`."""

_Kind = TypeVar("_Kind")
_KINDS: dict[type, str] = {str: "text", bool: "true or false", list: "a list", dict: "an object"}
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


def read_request(body: JsonObject) -> Send | Continue:
    """Understand a body as it was parsed, or raise `InvalidInputError` naming the field at fault."""
    trigger = body.get("trigger", "submit-message")
    if trigger not in ("submit-message", "regenerate-message"):
        raise InvalidInputError("trigger must be 'submit-message' or 'regenerate-message'.")
    regenerate = trigger == "regenerate-message"
    target = None if body.get("messageId") is None else check_id(body["messageId"], "messageId")
    if regenerate and body.get("messages") is None and body.get("message") is None:
        return Send(said=None, target=target, regenerate=True)
    path, message = _subject(body, None if regenerate else target)
    message_id = check_id(message.get("id"), f"{path}.id")
    role = message.get("role")
    if role != "user" and (regenerate or role != "assistant"):
        raise InvalidInputError(f"{path}.role must be 'user'" + ("." if regenerate else " or 'assistant'."))
    parts = _parts(message, path)
    if role == "assistant":
        calls = _held_calls(parts)
        answers = {call.id: call.answer for call in calls if call.answer}
        if len(answers) > MAX_ANSWERS:
            raise InvalidInputError(f"{path}.parts holds {len(answers)} answers; the most is {MAX_ANSWERS}.")
        return Continue(message_id, calls, answers)
    said = Said(message_id, _content(parts, path))
    return Send(said=said, target=message_id if regenerate else target, regenerate=regenerate)


def _typed(value: object, kind: type[_Kind], path: str) -> _Kind:
    if not isinstance(value, kind):
        raise InvalidInputError(f"{path} must be {_KINDS[kind]}.")
    return value


def _subject(body: JsonObject, target: str | None) -> tuple[str, JsonObject]:
    """The message that the request is about: the one it names, or else the last."""
    if body.get("messages") is None and "message" in body:
        return "message", _typed(body["message"], dict, "message")
    messages: list[Any] = _typed(body.get("messages"), list, "messages")
    if not messages:
        raise InvalidInputError("messages must not be empty.")
    named = (
        at
        for at, message in enumerate(messages)
        if target and isinstance(message, dict) and message.get("id") == target
    )
    at = next(named, len(messages) - 1)
    return f"messages[{at}]", _typed(messages[at], dict, f"messages[{at}]")


def _parts(message: JsonObject, path: str) -> list[tuple[str, JsonObject]]:
    listed: list[Any] = _typed(message.get("parts"), list, f"{path}.parts")
    parts = [(f"{path}.parts[{at}]", part) for at, part in enumerate(listed)]
    for place, part in parts:
        _typed(_typed(part, dict, place).get("type"), str, f"{place}.type")
    return parts


def _content(parts: list[tuple[str, JsonObject]], path: str) -> tuple[Part, ...]:
    items: list[str | File] = []
    for place, part in parts:
        if part["type"] == "text":
            items.append(_typed(part.get("text"), str, f"{place}.text"))
        elif part["type"] == "file":
            items.append(_file(part, place))
        elif not part["type"].startswith("data-"):  # An app's own parts are for its page, not the model.
            raise InvalidInputError(f"{place}.type must be 'text' or 'file' in a user's message.")
    if not any(isinstance(item, File) or item.strip() for item in items):
        raise InvalidInputError(f"{path}.parts must hold some text or a file.")
    return user_parts(items)


def _file(part: JsonObject, path: str) -> File:
    url = _typed(part.get("url"), str, f"{path}.url")
    filename = None if part.get("filename") is None else _typed(part["filename"], str, f"{path}.filename")
    inline = _DATA_URL.match(url)
    # A browser gives an empty type for a file that it does not know.
    media_type = _typed(part.get("mediaType"), str, f"{path}.mediaType") or "application/octet-stream"
    if "/" not in media_type:
        raise InvalidInputError(f"{path}.mediaType must be a media type, such as 'image/png'.")
    if inline is None:
        return File(media_type=media_type, url=url, filename=filename)
    try:
        data = unquote_to_bytes(url[inline.end() :])
        if inline[1].lower().endswith(";base64"):
            data = base64.b64decode(data, validate=True)
    except ValueError:
        raise InvalidInputError(f"{path}.url is a data: URL whose content cannot be decoded.") from None
    return File(media_type=media_type, data=data, filename=filename)


def _held_calls(parts: list[tuple[str, JsonObject]]) -> list[HeldCall]:
    steps: list[list[tuple[str, JsonObject]]] = [[]]
    for place, part in parts:
        if part["type"] == "step-start":
            steps.append([])
        elif part["type"].startswith("tool-") or part["type"] == "dynamic-tool":
            steps[-1].append((place, part))
    latest = next(filter(None, reversed(steps)), None)
    return [
        _held_call(part, place, open_step=step is latest, in_last_step=step is steps[-1])
        for step in steps
        for place, part in step
    ]


def _held_call(part: JsonObject, path: str, *, open_step: bool, in_last_step: bool) -> HeldCall:
    stage = _stage(part, path, open_step=open_step)
    name = part.get("toolName") if part["type"] == "dynamic-tool" else part["type"].removeprefix("tool-")
    return HeldCall(
        id=check_id(part.get("toolCallId"), f"{path}.toolCallId"),
        name=check_id(name, f"The tool's name in {path}"),
        input=to_json_value(part.get("input"), f"{path}.input"),
        stage=stage,
        in_last_step=in_last_step,
        approval=part.get("approval") is not None,
        answer=_answer(part, path) if stage == "answered" else None,
    )


def _stage(part: JsonObject, path: str, *, open_step: bool) -> Stage:
    """Every result that the server sends is marked `providerExecuted`, so an unmarked one is an answer."""
    ours = part.get("providerExecuted") is True
    match _typed(part.get("state"), str, f"{path}.state"):
        case "approval-responded":
            return "answered"
        case "approval-requested":
            return "asked"
        case "input-streaming" | "input-available":
            return "running" if ours else "asked"
        case "output-available" if ours and part.get("output") == WAITING:
            return "waiting"
        case "output-available" | "output-error" if open_step and not ours:
            return "answered"
    return "settled"


def _answer(part: JsonObject, path: str) -> Answer:
    if part["state"] == "output-available":
        return Answer("result", to_json_value(part.get("output"), f"{path}.output"))
    if part["state"] == "output-error":
        return Answer.outcome(error=_typed(part.get("errorText"), str, f"{path}.errorText"))
    approval: JsonObject = _typed(part.get("approval"), dict, f"{path}.approval")
    if (reason := approval.get("reason")) is not None:
        _typed(reason, str, f"{path}.approval.reason")
    return Answer.decision(_typed(approval.get("approved"), bool, f"{path}.approval.approved"), reason=reason)
