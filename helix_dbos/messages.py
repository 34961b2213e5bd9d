"""A conversation's messages and their parts."""

import base64
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal, TypeAlias

from helix_dbos.errors import InvalidInputError
from helix_dbos.values.json import Json, JsonObject, clean_text, dumps

__all__ = ["File", "Message", "Opaque", "Part", "Reasoning", "Text", "ToolCall", "ToolResult"]

Role: TypeAlias = Literal["user", "assistant", "tool"]

TOOL_FAILED = "helixToolFailed"
"""Metadata: this tool message reports a failure."""
SYNTHETIC = "helixSynthetic"
"""Metadata: the runtime wrote this tool message. An object whose `kind` says why."""
APPROVAL = "helixApproval"
"""Metadata: the decision on this tool message's call, as `{approved, by, at, reason}`.

After an edit it also has the model's `proposedArguments`, and the `arguments` that were approved.
"""
CLIENT_TOOL = "helixClientTool"
"""Metadata: this tool message's call was put to the client."""
OUTPUT = "helixOutput"
"""Metadata: this tool message's result is the turn's output."""
HANDOFF = "helixHandoff"
"""Metadata: this tool message gave the session to the agent of that name."""
HIDDEN = "helixHidden"
"""Metadata: the runtime wrote this user message for the model; a chat page leaves it out."""
COMPANION = "helixCompanion"
"""Metadata: this hidden message is a notice from the companion of that name."""
COMPANION_FAILED = "helixCompanionFailed"
"""Metadata: this notice reports a failure, so its text is scrubbed before it leaves the server."""
DEPTH = "helixDepth"
"""A session's metadata: how many parents it has in other services."""
FINISH_REASON = "finishReason"
"""Metadata: why this assistant message ended early. It is `length` if the token limit cut it short."""
AUTHOR = "helixAuthor"
"""Metadata: who wrote this message."""
APPENDED = "helixAppended"
"""Metadata: the app added this message with `append`. It asked for no reply, and no model wrote it."""
LARGE_RESULT = "helixLargeResult"
"""Metadata: this tool message has only its result's beginning. The whole is stored apart, as `{digest, size, json}`."""
FILES_LEFT_OUT = "helixFilesLeftOut"
"""Metadata: the model gave this reply only once the files of the messages with these ids were left out."""
REVISIONS = "helixRevisions"
"""Metadata: how many replies a guard sent back before it passed this one."""
REWRITTEN = "helixRewritten"
"""Metadata: a guard changed this reply, or this tool message's output."""
ASKED_WITH = "helixAskedWith"
"""Metadata: digests of the request's `instructions` and `tools`. A reply without it had the same as the one before."""
GUARDED_REQUEST = "helixGuardedRequest"
"""Metadata: a digest of what request guards changed in the request for this reply."""
SIGNAL = "helixSignal"
"""Metadata: this tool message's result is a signal that arrived before its call. The value is a digest of the key."""
INTERRUPTED = "helixInterrupted"
"""Metadata: this assistant message is the text that had arrived when the run was interrupted."""


@dataclass(frozen=True, slots=True)
class Text:
    """Plain text. In any part that has it, `provider` holds data that the provider needs to be sent back."""

    text: str
    provider: JsonObject | None = None
    type: Literal["text"] = field(default="text", init=False, repr=False)


@dataclass(frozen=True, slots=True)
class Reasoning:
    """A model's reasoning block. Its signature, or its redacted content, is in `provider`."""

    text: str
    provider: JsonObject | None = None
    type: Literal["reasoning"] = field(default="reasoning", init=False, repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class File:
    """An attachment: either its bytes, or a URL for the provider to read."""

    media_type: str
    data: bytes | None = field(default=None, repr=False)
    url: str | None = None
    filename: str | None = None
    type: Literal["file"] = field(default="file", init=False, repr=False)

    def __post_init__(self) -> None:
        if (self.data is None) == (self.url is None):
            raise InvalidInputError("A File takes exactly one of data= and url=.")
        if not isinstance(self.data, bytes | None) or not isinstance(self.url, str | None):
            raise InvalidInputError("A File's data must be bytes, and its url text.")
        if not isinstance(self.filename, str | None):
            raise InvalidInputError("A File's filename must be text.")
        if not isinstance(self.media_type, str) or "/" not in self.media_type:
            raise InvalidInputError("A File needs a media_type such as 'image/png'.")


@dataclass(frozen=True, slots=True, kw_only=True)
class StoredFile(File):
    """A file whose bytes are in the database. It becomes a plain `File` again before any user's code sees it."""

    digest: str
    size: int

    def __post_init__(self) -> None:
        pass  # `File` would demand `data` or `url`, and this has neither.


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A model's request to run a tool.

    A model may give `arguments` as JSON text, but a stored call always has an object. If the model's arguments were
    no object, `arguments` is empty, `problem` says why, and the call never runs.
    """

    tool_call_id: str
    tool_name: str
    arguments: Json
    problem: str | None = None
    provider: JsonObject | None = None
    type: Literal["tool_call"] = field(default="tool_call", init=False, repr=False)


@dataclass(frozen=True, slots=True)
class ToolResult:
    """What a call returned. A failure's `result` is `{"error": text}`."""

    tool_call_id: str
    tool_name: str
    result: Json
    failed: bool = False
    type: Literal["tool_result"] = field(default="tool_result", init=False, repr=False)

    @property
    def text(self) -> str:
        """The result as the model reads it: text as it is, anything else as JSON."""
        return self.result if isinstance(self.result, str) else dumps(self.result).decode()


@dataclass(frozen=True, slots=True)
class Opaque:
    """A kind of part that this release does not know. It is stored, and sent back, as it came."""

    data: JsonObject
    type: Literal["opaque"] = field(default="opaque", init=False, repr=False)


Part: TypeAlias = Text | Reasoning | File | ToolCall | ToolResult | Opaque
UserInput: TypeAlias = str | Sequence[str | File]


def new_message_id() -> str:
    """Return a random id that cannot be guessed."""
    return os.urandom(12).hex()


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Message:
    """One message of a history. A `tool` message answers exactly one call."""

    role: Role
    parts: tuple[Part, ...]
    metadata: JsonObject = field(default_factory=dict)
    id: str = field(default_factory=new_message_id)
    run_id: str | None = None
    created_at: datetime = field(default_factory=lambda: datetime.now(UTC))

    @property
    def text(self) -> str:
        """The message's text, or a tool message's result as the model reads it."""
        return "".join(part.text for part in self.parts if isinstance(part, Text | ToolResult))

    @property
    def author(self) -> str | None:
        """Who wrote it, if its sender said."""
        return self.metadata.get(AUTHOR)

    @property
    def calls(self) -> list[ToolCall]:
        """The tool calls that an assistant message makes, in order."""
        return [part for part in self.parts if isinstance(part, ToolCall)]

    @property
    def files(self) -> list[File]:
        """What a user attached, or a tool returned."""
        return [part for part in self.parts if isinstance(part, File)]

    @property
    def tool_result(self) -> ToolResult:
        """A tool message's result, which is its first part. Later parts are the tool's files, or a note of an edit."""
        if self.role != "tool" or not isinstance(self.parts[0], ToolResult):
            raise InvalidInputError(f"A {self.role} message has no tool result.")
        return self.parts[0]


def is_from_client(row: Message) -> bool:
    """Whether a tool message holds a client's own answer. That has no secrets of the server's to scrub."""
    return CLIENT_TOOL in row.metadata and not row.metadata.keys() & {SYNTHETIC, "errorDetail"}


def user_parts(content: UserInput) -> tuple[Part, ...]:
    """Check a caller's message and return its parts."""
    items = content if isinstance(content, list | tuple) else [content]
    parts: list[Part] = []
    for item in items:
        if isinstance(item, File):
            parts.append(clean_file(item))
        elif not isinstance(item, str):
            raise InvalidInputError(
                f"A message is text or a list of text and File, not {type(item).__name__}."
            )
        elif item.strip():
            parts.append(Text(clean_text(item)))
    if not parts:
        raise InvalidInputError("The message is empty.")
    return tuple(parts)


def clean_file(file: File) -> File:
    """A copy of a file whose texts are valid Unicode."""
    return File(
        media_type=clean_text(file.media_type),
        data=file.data,
        url=file.url and clean_text(file.url),
        filename=file.filename and clean_text(file.filename),
    )


def part_to_json(part: Part) -> JsonObject:
    """The form in which a part is stored and sent. Unset fields are left out."""
    body: JsonObject
    optional: JsonObject
    match part:
        case Text() | Reasoning():
            body, optional = {"type": part.type, "text": part.text}, {"provider": part.provider}
        case StoredFile():
            body = {"type": part.type, "mediaType": part.media_type, "digest": part.digest, "size": part.size}
            optional = {"filename": part.filename}
        case File():
            data = None if part.data is None else base64.b64encode(part.data).decode()
            body = {"type": part.type, "mediaType": part.media_type}
            optional = {"data": data, "url": part.url, "filename": part.filename}
        case ToolCall():
            body = {"type": part.type, "toolCallId": part.tool_call_id, "toolName": part.tool_name}
            body["arguments"] = part.arguments
            optional = {"problem": part.problem, "provider": part.provider}
        case ToolResult():
            body = {"type": part.type, "toolCallId": part.tool_call_id, "toolName": part.tool_name}
            body["result"] = part.result
            optional = {"failed": part.failed or None}
        case Opaque():
            return part.data
    return body | {name: value for name, value in optional.items() if value is not None}


def part_from_json(body: JsonObject) -> Part:
    """Read what `part_to_json` wrote. Raises `KeyError` or `ValueError` for a damaged part."""
    match body.get("type"):
        case "text":
            return Text(body["text"], body.get("provider"))
        case "reasoning":
            return Reasoning(body["text"], body.get("provider"))
        case "file" if "digest" in body:
            named = {"media_type": body["mediaType"], "filename": body.get("filename")}
            return StoredFile(**named, digest=body["digest"], size=body["size"])
        case "file":
            data = base64.b64decode(body["data"], validate=True) if "data" in body else None
            return File(
                media_type=body["mediaType"], data=data, url=body.get("url"), filename=body.get("filename")
            )
        case "tool_call":
            return ToolCall(
                body["toolCallId"],
                body["toolName"],
                body["arguments"],
                body.get("problem"),
                body.get("provider"),
            )
        case "tool_result":
            return ToolResult(body["toolCallId"], body["toolName"], body["result"], body.get("failed", False))
    return Opaque(body)
