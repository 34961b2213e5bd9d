"""The live events of a run, as `stream()` yields them. Match on the class or on `type`."""

from typing import Any, Literal, TypeAlias, get_args

from pydantic import BaseModel, ConfigDict, field_validator
from pydantic.alias_generators import to_camel

from helix_dbos.limits import Usage
from helix_dbos.values.json import Json, JsonObject

__all__ = [
    "Chunk",
    "ClientToolRequest",
    "Compacted",
    "Custom",
    "MessageAdded",
    "ReplyCommitted",
    "Rewound",
    "RunEnded",
    "SignalRequest",
    "StatePatch",
    "StepCommitted",
    "SubagentEnd",
    "SubagentStart",
    "TextDelta",
    "Thinking",
    "ToolApprovalRequest",
    "ToolEnd",
    "ToolStart",
    "UnknownChunk",
]


class _Chunk(BaseModel):
    model_config = ConfigDict(
        frozen=True, alias_generator=to_camel, validate_by_name=True, defer_build=True, extra="allow"
    )

    sequence: int
    """The chunk's number in its session's stream. Pass it as `from_sequence` to read on from the next chunk."""
    agent_id: str = ""
    """The id of the session that produced the chunk. For a sub-agent's chunk, that is the child session."""
    agent_type: str = ""
    """The name of the agent that produced the chunk."""
    parent_tool_call_id: str | None = None
    """For a sub-agent's chunk: the id of this session's call that led to the sub-agent."""
    step: int = 0
    timestamp: int = 0
    """Milliseconds since the epoch."""


class TextDelta(_Chunk):
    """More of the reply's text."""

    type: Literal["text_delta"] = "text_delta"
    delta: str


class Thinking(_Chunk):
    """More of the model's reasoning."""

    type: Literal["thinking"] = "thinking"
    delta: str


class _BilledChunk(_Chunk):
    usage: Usage

    @field_validator("usage", mode="before")
    @classmethod
    def _read_usage(cls, value: Any) -> Any:
        return Usage.from_json(value) if isinstance(value, dict) else value


class ReplyCommitted(_BilledChunk):
    """The model's reply is stored, so its text can no longer be rewound by a failed attempt."""

    type: Literal["reply_committed"] = "reply_committed"
    message_id: str
    finish_reason: str = "stop"
    """It is `length` if the model's token limit cut the reply short."""


class Compacted(_BilledChunk):
    """The history was compacted.

    The model now gets a summary in place of the first `summarised` messages. It no longer gets the long tool
    results that come before position `cleared`.
    """

    type: Literal["compacted"] = "compacted"
    summarised: int
    cleared: int


class _CallChunk(_Chunk):
    tool_call_id: str
    tool_name: str = ""


class ToolStart(_CallChunk):
    """The model called a tool. The call may still have to wait for an answer."""

    type: Literal["tool_start"] = "tool_start"
    arguments: JsonObject


class ToolApprovalRequest(_CallChunk):
    """A call waits for `approve` or `deny`."""

    type: Literal["tool_approval_request"] = "tool_approval_request"
    arguments: JsonObject
    editable: list[str] = []


class ClientToolRequest(_CallChunk):
    """A call waits for `submit_tool_result`."""

    type: Literal["client_tool_request"] = "client_tool_request"
    arguments: JsonObject


class SignalRequest(_CallChunk):
    """A call waits for `signal`."""

    type: Literal["signal_request"] = "signal_request"
    arguments: JsonObject


class ToolEnd(_CallChunk):
    """A call has its result. If the runtime wrote a failure for the call, `reason` is its `helixSynthetic` kind."""

    type: Literal["tool_end"] = "tool_end"
    success: bool
    result: Json = None
    error: str | None = None
    reason: str | None = None
    from_client: bool = False
    """Whether `error` is what the client reported for its own tool."""
    truncated: bool = False
    """Whether `result` is only the beginning of a large one. The history has all of it."""


class StatePatch(_Chunk):
    """The state changed, by these RFC 6902 operations."""

    type: Literal["state_patch"] = "state_patch"
    patches: list[JsonObject]


class SubagentStart(_CallChunk):
    """A child began work for this call. Its chunks carry `sub_session_id` as their `agent_id`."""

    type: Literal["subagent_start"] = "subagent_start"
    sub_session_id: str
    sub_agent_type: str


class SubagentEnd(_CallChunk):
    """A child's work for this call ended."""

    type: Literal["subagent_end"] = "subagent_end"
    sub_session_id: str
    sub_agent_type: str
    success: bool


class Custom(_Chunk):
    """What a tool passed to `ctx.emit`."""

    type: Literal["custom"] = "custom"
    name: str
    data: Json = None


class MessageAdded(_Chunk):
    """A message has moved from the mailbox into the history. The chunk has its text, but not its files."""

    type: Literal["message_added"] = "message_added"
    message_id: str
    role: str
    text: str
    author: str | None = None


class RunEnded(_Chunk):
    """A run has ended. Only `stream(follow=True)` yields it, with the `sequence` of the chunk before it."""

    type: Literal["run_ended"] = "run_ended"
    run_id: str
    status: str


class StepCommitted(_Chunk):
    """A reply and all of its tools' results are stored."""

    type: Literal["step_committed"] = "step_committed"


class Rewound(_Chunk):
    """Some chunks are taken back: discard those of `agent_id` that came after `at_sequence`.

    If `agent_id` is the session that is being read, discard its children's chunks after that point too.
    """

    type: Literal["rewound"] = "rewound"
    at_step: int
    at_sequence: int | None = None


class UnknownChunk(_Chunk):
    """A chunk from a newer release. Its fields are in `model_extra`."""

    type: Literal["unknown"] = "unknown"


Chunk: TypeAlias = (
    TextDelta
    | Thinking
    | ReplyCommitted
    | ToolStart
    | ToolApprovalRequest
    | ClientToolRequest
    | SignalRequest
    | ToolEnd
    | StatePatch
    | SubagentStart
    | SubagentEnd
    | Custom
    | MessageAdded
    | Compacted
    | RunEnded
    | StepCommitted
    | Rewound
    | UnknownChunk
)
_BY_TYPE: dict[str, type[Chunk]] = {kind.model_fields["type"].default: kind for kind in get_args(Chunk)}


def parse_chunk(sequence: int, body: JsonObject) -> Chunk:
    """Build a typed chunk from its JSON on the wire."""
    if (kind := _BY_TYPE.get(body.get("type", ""))) is None:
        return UnknownChunk.model_validate(
            {**body, "sequence": sequence, "type": "unknown", "wireType": body.get("type")}
        )
    return kind.model_validate({**body, "sequence": sequence})
