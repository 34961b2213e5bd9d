"""The bodies that the routes answer with. `of` makes one from a result, and `read` gives that result back.

A status, a role or a kind is not checked when it is read, since a newer server may know more of them.
"""

from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any, Self, TypeAlias

from pydantic import PlainSerializer, SkipValidation

from helix_dbos.errors import ErrorDetail
from helix_dbos.files import FileInfo
from helix_dbos.limits import Usage
from helix_dbos.mail import MailMode, WaitingMessage
from helix_dbos.messages import (
    COMPANION_FAILED,
    Message,
    Part,
    Role,
    Text,
    ToolResult,
    is_from_client,
    part_from_json,
    part_to_json,
)
from helix_dbos.paging import Page
from helix_dbos.results import (
    AnswerStatus,
    FinishReason,
    PendingCall,
    PendingKind,
    RunResult,
    Snapshot,
    Status,
)
from helix_dbos.values.json import Json, JsonObject
from helix_dbos.wire.failures import (
    run_error_from_json,
    run_error_to_json,
    with_public_detail,
    with_public_error,
)
from helix_dbos.wire.model import Body, Count, Omittable, Time
from helix_dbos.wire.scrubbing import scrub

_Detail: TypeAlias = Annotated[JsonObject, PlainSerializer(dict, return_type=ErrorDetail)]
"""Written whole, but read with whichever of its keys another service has sent."""


@dataclass(frozen=True, slots=True)
class SessionStatus:
    """How one run of a session stands. It has a `result` once it is neither queued nor active."""

    session_id: str
    run_id: str
    status: Status
    result: RunResult | None

    @property
    def pending(self) -> list[PendingCall]:
        """The calls that wait for an answer."""
        return self.result.pending if self.result else []


class SessionBody(Body):
    """The session that was acted on."""

    session_id: str


class StartedBody(SessionBody):
    """A run that has begun. Its chunks are those after `startSequence`."""

    stream_id: str
    run_id: str
    start_sequence: Count


class AnswerBody(Body):
    """What became of an answer. `runId` is there when it was the last one due, and woke the session."""

    status: SkipValidation[AnswerStatus]
    run_id: Omittable[str] = None


class MessageBody(Body):
    """One message of a history."""

    id: str
    role: SkipValidation[Role]
    parts: list[JsonObject]
    metadata: JsonObject
    run_id: str | None
    created_at: Time

    @classmethod
    def of(cls, message: Message) -> Self:
        return cls(
            id=message.id,
            role=message.role,
            parts=[_public_part(part, message) for part in message.parts],
            metadata=with_public_detail(message.metadata, "errorDetail"),
            run_id=message.run_id,
            created_at=message.created_at,
        )

    def read(self) -> Message:
        parts = tuple(part_from_json(part) for part in self.parts)
        return Message(self.role, parts, self.metadata, self.id, self.run_id, self.created_at)


def _public_part(part: Part, message: Message) -> JsonObject:
    if isinstance(part, ToolResult) and part.failed and not is_from_client(message):
        part = replace(part, result=with_public_error(part.result))
    elif isinstance(part, Text) and message.metadata.get(COMPANION_FAILED):
        part = replace(part, text=scrub(part.text))
    return part_to_json(part)


class MessagePageBody(Body):
    """Some messages of a history. `nextCursor` is null on the last page."""

    items: list[MessageBody]
    next_cursor: str | None

    @classmethod
    def of(cls, page: Page[Message]) -> Self:
        return cls(items=[MessageBody.of(message) for message in page], next_cursor=page.next_cursor)

    def read(self) -> Page[Message]:
        return Page([item.read() for item in self.items], self.next_cursor)


class FileInfoBody(Body):
    """A file that a tool has put. Its size is in bytes."""

    name: str
    size: Count
    media_type: str


class FilePageBody(Body):
    """Some of a session's files. `nextCursor` is null on the last page."""

    items: list[FileInfoBody]
    next_cursor: str | None

    @classmethod
    def of(cls, page: Page[FileInfo]) -> Self:
        return cls(items=[FileInfoBody(**asdict(file)) for file in page], next_cursor=page.next_cursor)

    def read(self) -> Page[FileInfo]:
        return Page([FileInfo(**dict(item)) for item in self.items], self.next_cursor)


class SentBody(SessionBody):
    """A message that is durable. `/sent` adds `runId` once a run has read it."""

    message_id: str
    run_id: Omittable[str] = None


class WithdrawalBody(SessionBody):
    """Whether the message was still waiting."""

    withdrawn: bool


class WaitingMessageBody(Body):
    """A message that is not in the history yet. `at` is a timer's time, and `held` says that a stop holds it."""

    message: MessageBody
    mode: SkipValidation[MailMode]
    sent_at: Time
    at: Omittable[Time] = None
    key: Omittable[str] = None
    unless_message: bool
    held: bool

    @classmethod
    def of(cls, mail: WaitingMessage) -> Self:
        return cls(
            message=MessageBody.of(mail.message),
            mode=mail.mode,
            sent_at=mail.sent_at,
            at=mail.at,
            key=mail.key,
            unless_message=mail.unless_message,
            held=mail.held,
        )

    def read(self, session_id: str) -> WaitingMessage:
        fields: JsonObject = dict(self, message=self.message.read())
        return WaitingMessage(session_id=session_id, **fields)


class MailboxBody(Body):
    """Some of the messages that wait, in the order sent. `nextCursor` is null on the last page."""

    items: list[WaitingMessageBody]
    next_cursor: str | None

    @classmethod
    def of(cls, page: Page[WaitingMessage]) -> Self:
        return cls(items=[WaitingMessageBody.of(mail) for mail in page], next_cursor=page.next_cursor)

    def read(self, session_id: str) -> Page[WaitingMessage]:
        return Page([item.read(session_id) for item in self.items], self.next_cursor)


class PendingCallBody(Body):
    """A call that waits for an answer or a signal. Its times and its schemas come with `full`."""

    tool_call_id: str
    tool_name: str
    arguments: JsonObject
    kind: SkipValidation[PendingKind]
    created_at: Omittable[Time] = None
    expires_at: Omittable[Time] = None
    result_schema: Omittable[JsonObject] = None
    editable: Omittable[list[str]] = None
    edit_schema: Omittable[JsonObject] = None
    edit_error: Omittable[str] = None

    @classmethod
    def of(cls, call: PendingCall, *, full: bool) -> Self:
        return cls(
            tool_call_id=call.tool_call_id,
            tool_name=call.tool_name,
            arguments=call.arguments,
            kind=call.kind,
            created_at=call.created_at if full else None,
            expires_at=call.expires_at if full else None,
            result_schema=call.result_schema if full else None,
            editable=call.editable or None,
            edit_schema=call.edit_schema if full else None,
            edit_error=call.edit_error and scrub(call.edit_error),
        )

    def read(self, session_id: str) -> PendingCall:
        if self.created_at is None:
            raise ValueError("Only a full body can be read.")
        fields: dict[str, Any] = {**dict(self), "editable": self.editable or []}
        return PendingCall(session_id=session_id, **fields)


class _OutcomeBody(SessionBody):
    """What a status and a snapshot have in common."""

    status: SkipValidation[Status]
    run_id: str
    pending: list[PendingCallBody]
    output: Omittable[Json] = None
    error_detail: Omittable[_Detail] = None
    error_fields: Omittable[JsonObject] = None

    @classmethod
    def _of(cls, source: RunResult | Snapshot, full: bool, **rest: Any) -> Self:
        return cls(
            session_id=source.session_id,
            status=source.status,
            run_id=source.run_id,
            pending=[PendingCallBody.of(call, full=full) for call in source.pending],
            output=source.output,
            **(run_error_to_json(source.error, full=full) if source.error else {}),
            **rest,
        )

    def _outcome(self) -> dict[str, Any]:
        error = {"errorDetail": self.error_detail, "errorFields": self.error_fields or {}}
        return {
            "session_id": self.session_id,
            "run_id": self.run_id,
            "status": self.status,
            "pending": [call.read(self.session_id) for call in self.pending],
            "output": self.output,
            "error": run_error_from_json(error),
        }


class StatusBody(_OutcomeBody):
    """How a run stands. With `full`, a run that has ended comes with the rest of its result."""

    text: Omittable[str] = None
    state: Omittable[JsonObject] = None
    usage: Omittable[JsonObject] = None
    finish_reason: Omittable[str] = None

    @classmethod
    def of(cls, run: SessionStatus, *, full: bool) -> Self:
        if (result := run.result) is None:
            return cls(session_id=run.session_id, status=run.status, run_id=run.run_id, pending=[])
        rest = {"text": result.text, "state": result.state, "usage": result.usage.to_json()} if full else {}
        cut = result.finish_reason if full and result.finish_reason != "stop" else None
        return cls._of(result, full, finish_reason=cut, **rest)

    def read(self) -> SessionStatus:
        result: RunResult | None = None
        if self.usage is not None:
            if self.text is None or self.state is None:
                raise ValueError("A run's result lacks its text or its state.")
            usage = Usage.from_json(self.usage)
            reason: FinishReason = "length" if self.finish_reason == "length" else "stop"
            result = RunResult(
                **self._outcome(), text=self.text, state=self.state, usage=usage, finish_reason=reason
            )
        return SessionStatus(self.session_id, self.run_id, self.status, result)


class SnapshotBody(_OutcomeBody):
    """A session at one instant. With `full`, `staged` has the results that have arrived for an open step."""

    messages: list[MessageBody]
    state: JsonObject
    stream_sequence: Count
    staged: Omittable[list[MessageBody]] = None

    @classmethod
    def of(cls, snapshot: Snapshot, *, full: bool) -> Self:
        return cls._of(
            snapshot,
            full,
            messages=[MessageBody.of(message) for message in snapshot.messages],
            state=snapshot.state,
            stream_sequence=snapshot.stream_sequence,
            staged=[MessageBody.of(message) for message in snapshot.staged] if full else None,
        )

    def read(self) -> Snapshot:
        return Snapshot(
            **self._outcome(),
            messages=[message.read() for message in self.messages],
            state=self.state,
            stream_sequence=self.stream_sequence,
            staged=[message.read() for message in self.staged or ()],
        )
