"""What the chat routes read of a request, and the UI messages that they answer with."""

from typing import Annotated, ClassVar, Literal, TypeAlias

from pydantic import ConfigDict, Field, SkipValidation, model_validator

from helix_dbos.results import Status
from helix_dbos.server.parsing import (
    FIELD,
    HEADER,
    CountText,
    FileForm,
    Id,
    Received,
    RequestModel,
    refused_as,
)
from helix_dbos.values.json import Json, JsonObject, check_id, clean_text
from helix_dbos.wire.bodies import FileInfoBody
from helix_dbos.wire.headers import RUN_ID
from helix_dbos.wire.model import Body, Omittable

CLIENT_VERSION = "X-AI-SDK-Version"
"""A request header: the client's major version, which nothing else in a request tells."""
MAX_TURNS = 200

_Trigger: TypeAlias = Annotated[
    Literal["submit-message", "regenerate-message"],
    refused_as(f"{FIELD} must be 'submit-message' or 'regenerate-message'."),
]


class UIPart(Received):
    """A part of a message. Its other keys depend on its type."""

    model_config = ConfigDict(extra="allow")

    type: str

    @model_validator(mode="before")
    @classmethod
    def _clean_keys(cls, given: object) -> object:
        """Pydantic cannot keep a key that holds half a surrogate pair."""
        return {clean_text(key): given[key] for key in given} if isinstance(given, dict) else given

    @property
    def rest(self) -> JsonObject:
        return self.model_extra or {}


class UIMessage(Received):
    """A message as the AI SDK holds it."""

    id: Id
    role: SkipValidation[Literal["system", "user", "assistant"]]  # Which is allowed depends on the trigger.
    metadata: Omittable[Json] = None
    parts: Annotated[list[UIPart], Field(fail_fast=True)]


class ChatRequest(RequestModel):
    id: Id = Field(description="The chat, which is a session.")

    @classmethod
    def session_in(cls, values: JsonObject) -> str | None:
        return check_id(values.get("id"), "The chat's id")


class HistoryRequest(ChatRequest):
    files: FileForm = "inline"


class ViewRequest(ChatRequest):
    turns: CountText = Field(default=20, json_schema_extra={"minimum": 1, "maximum": MAX_TURNS})
    before: CountText | None = Field(default=None, description="The `earlier` of the page after this one.")
    unless: str | None = Field(
        default=None, description="A revision. If it is still current, the answer is 204."
    )


class ChatStopRequest(ChatRequest):
    run_id: Annotated[Id | None, HEADER, Field(alias=RUN_ID)] = Field(
        default=None, description="The run that the page saw. If the chat has moved on from it, 409."
    )


class _ReplyRequest(ChatRequest):
    client_version: Annotated[str | None, HEADER, Field(alias=CLIENT_VERSION)] = Field(
        default=None, description="The client's major version. From 7, text is taken back."
    )


class PostRequest(_ReplyRequest):
    # A page sends its whole history back, with each stored value a few levels deeper than it was stored.
    storable: ClassVar[bool] = False

    trigger: _Trigger = "submit-message"
    message_id: Id | None = None
    last_message_id: Id | None = Field(
        default=None,
        description="The page's last message before an edit or a regeneration. If the chat ends otherwise, 409.",
    )
    # Only the message that the request is about is checked, once it has been found.
    messages: SkipValidation[list[UIMessage] | None] = None
    message: SkipValidation[UIMessage | None] = None


class ReplayRequest(_ReplyRequest):
    replay: str | None = Field(
        default=None, description="A message, whose turn's reply is sent even if it has ended."
    )


class ChatMailBody(Body):
    """A message that waits to join the history. `files` are its attachments' names, and `held` is a stop's doing."""

    id: str
    text: str
    files: list[str]
    author: str | None
    held: bool


class ChatFileBody(FileInfoBody):
    """A file that a tool has put, and where to download it."""

    url: str


class ChatViewBody(Body):
    """Some turns of a chat, and how it stands. `earlier` is null if they are its first. A new chat has no status."""

    revision: str
    status: SkipValidation[Status] | None = None
    run_id: str | None = None
    stopping: bool = False
    messages: list[UIMessage] = Field(default_factory=list)
    earlier: str | None = None
    waiting: list[ChatMailBody] = Field(default_factory=list)
    files: list[ChatFileBody] = Field(default_factory=list)
