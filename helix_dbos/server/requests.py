"""What the routes in `routes.py`, `mail.py` and `files.py` read of a request."""

from datetime import datetime, timedelta
from typing import Annotated, TypeAlias

from pydantic import ConfigDict, Field, SkipValidation, model_validator

from helix_dbos.answers import UNSET, Answer
from helix_dbos.errors import InvalidInputError
from helix_dbos.mail import SendMode
from helix_dbos.results import MAX_PAGE
from helix_dbos.server.inputs import Input
from helix_dbos.server.parsing import (
    HEADER,
    CountText,
    FileForm,
    FlagText,
    Id,
    Object,
    RequestModel,
    TimeText,
    checked_by,
    refused_as,
)
from helix_dbos.values.json import Json, JsonObject, check_id
from helix_dbos.wire.headers import IDEMPOTENCY_KEY, from_header

_ANSWERS: JsonObject = {
    "oneOf": [
        {"required": ["result"]},
        {"required": ["error"]},
        {"anyOf": [{"required": ["approved"]}, {"required": ["arguments"]}]},
    ]
}
_LAST_EVENT_ID = "Last-Event-ID"
_MAX_SECONDS = timedelta.max.days * 86_400

_AgentName: TypeAlias = Annotated[str, refused_as("agentType must be the name of an agent.")]
_Key: TypeAlias = Annotated[
    Id | None,
    HEADER,
    checked_by(lambda key, _: check_id(from_header(key), "The idempotency key")),
    Field(alias=IDEMPOTENCY_KEY, description="A repeat of the key on a session returns what the first did."),
]


class SessionRequest(RequestModel):
    session_id: Id = Field(description="The session.")

    @classmethod
    def session_in(cls, values: JsonObject) -> str | None:
        return check_id(values.get("sessionId", ""), "sessionId")


class OpeningRequest(RequestModel):
    session_id: Id | None = Field(
        default=None, description="The session. By default, the server names a new one."
    )

    @classmethod
    def session_in(cls, values: JsonObject) -> str | None:
        return None if values.get("sessionId") is None else SessionRequest.session_in(values)


class StartRequest(OpeningRequest):
    agent_type: _AgentName
    message: Input
    state: Object | None = None
    metadata: Object | None = None
    idempotency_key: _Key = None


class RetryRequest(SessionRequest):
    idempotency_key: _Key = None


class ResumeRequest(RetryRequest):
    agent_type: _AgentName | None = None
    message: Input | None = None


class SendRequest(SessionRequest):
    agent_type: _AgentName
    message: Input
    mode: SendMode = "steer"
    at: TimeText | None = Field(default=None, description="When the message arrives, if not now.")
    after_seconds: Annotated[float, Field(ge=0, le=_MAX_SECONDS)] | None = Field(
        default=None, description="In place of at: how long from now, by the server's clock."
    )
    key: Id | None = Field(default=None, description="It replaces a message that waits under the same key.")
    unless_message: bool = Field(
        default=False, description="Withdraw this timer if another message arrives first."
    )
    metadata: Object | None = Field(default=None, description="For the session, if this creates it.")
    idempotency_key: _Key = None

    def when(self) -> datetime | timedelta | None:
        if self.after_seconds is None:
            return self.at
        if self.at is not None:
            raise InvalidInputError("Give at most one of at and afterSeconds.")
        return timedelta(seconds=self.after_seconds)


class SentRequest(SessionRequest):
    message_id: Id
    wait: FlagText = Field(default=False, description="Wait a few seconds for a run to read the message.")


class WithdrawRequest(SessionRequest):
    model_config = ConfigDict(
        json_schema_extra={"oneOf": [{"required": ["messageId"]}, {"required": ["key"]}]}
    )

    message_id: Id | None = None
    key: Id | None = None


class AnswerRequest(SessionRequest):
    model_config = ConfigDict(json_schema_extra=_ANSWERS)

    tool_call_id: Id
    result: Json = None
    error: str | None = None
    approved: bool | None = None
    reason: SkipValidation[str | None] = None  # Only a decision reads it, and checks it.
    arguments: Object | None = Field(
        default=None, description="Approve the call with these in place of its editable arguments."
    )

    def answer(self) -> Answer:
        has_result = "result" in self.model_fields_set  # Null is a result too.
        decided = self.approved is not None or self.arguments is not None
        if has_result + (self.error is not None) + decided != 1:
            raise InvalidInputError(
                "Give exactly one of result, error and a decision. A decision is approved, arguments, or both."
            )
        if not decided:
            return Answer.outcome(result=self.result if has_result else UNSET, error=self.error)
        return Answer.decision(self.approved is not False, reason=self.reason, arguments=self.arguments)


class StopRequest(SessionRequest):
    reason: str | None = None


class _FullRequest(SessionRequest):
    full: FlagText = Field(default=False, description="Include the optional keys.")


class _RunRequest(SessionRequest):
    run_id: str | None = Field(
        default=None, description="One of the session's runs. By default, the current one."
    )


class StatusRequest(_FullRequest, _RunRequest):
    pass


class SnapshotRequest(_FullRequest):
    files: FileForm = "inline"


class PageRequest(SessionRequest):
    cursor: str | None = Field(default=None, description="The nextCursor of the page before.")
    limit: CountText = Field(default=100, json_schema_extra={"minimum": 1, "maximum": MAX_PAGE})


class MessagesRequest(PageRequest):
    files: FileForm = "inline"


class FileRequest(SessionRequest):
    name: Id | None = Field(default=None, description="A file that a tool has put.")
    digest: Id | None = Field(default=None, description="In place of name: as in a link from files=link.")


class StreamRequest(_RunRequest):
    from_sequence: CountText | None = Field(
        default=None, description="Send what follows this. By default, the run's start."
    )
    last_event_id: Annotated[CountText | None, HEADER, Field(alias=_LAST_EVENT_ID)] = Field(
        default=None, description="As fromSequence, and wins over it."
    )
    follow: FlagText = Field(default=False, description="Go on into each later run of the session.")

    @model_validator(mode="before")
    @classmethod
    def _one_cursor(cls, given: JsonObject) -> JsonObject:
        """The header wins over `fromSequence`, which is then not even checked. An empty cursor counts as none."""
        header, query = given.get(_LAST_EVENT_ID) or None, given.get("fromSequence") or None
        return given | {_LAST_EVENT_ID: header, "fromSequence": None if header else query}

    @property
    def cursor(self) -> int | None:
        return self.from_sequence if self.last_event_id is None else self.last_event_id
