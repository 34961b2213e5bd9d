"""What the runtime asks of a model. Implement `Model` to bring a provider of your own."""

from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias

from helix_dbos.limits import ModelCapabilities as ModelCapabilities
from helix_dbos.limits import Usage
from helix_dbos.messages import Message, Part
from helix_dbos.values.json import JsonObject

ANSWERED_BY = "answered_by"
"""In a reply's `provider`: the `provider:name` of the model that gave it, which may be a fallback."""
ORIGINAL_ID = "original_id"
"""In a stored call's `provider`: the id that the model gave it, if other providers would refuse that id."""


@dataclass(frozen=True, slots=True)
class ToolSpec:
    """A tool as the model sees it. `parameters` is the JSON Schema of an object."""

    name: str
    description: str
    parameters: JsonObject


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelRequest:
    """One request. Within a session the same `Message` objects come again, so conversions can be cached.

    To force completion, `force_tool` names the tool that the model must call, or `output_schema`
    is the JSON Schema that its text must follow. At most one of them is set.
    """

    instructions: str
    messages: Sequence[Message]
    tools: Sequence[ToolSpec] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    force_tool: str | None = None
    output_schema: JsonObject | None = None
    omitted_replies: int = 0
    """How many of the session's assistant messages were left out of `messages`."""


@dataclass(frozen=True, slots=True)
class Delta:
    """The next piece of a reply's text, or of its reasoning."""

    text: str
    reasoning: bool = False


@dataclass(frozen=True, slots=True)
class CallDelta:
    """The next piece of a tool call. Readers do not see it, but it counts towards the size of the reply."""

    text: str


@dataclass(frozen=True, slots=True)
class ModelReply:
    """A finished reply. `provider` is stored in the message's metadata, under that name."""

    parts: Sequence[Part]
    usage: Usage = field(default_factory=Usage)
    finish_reason: Literal["stop", "length", "content_filter"] = "stop"
    provider: JsonObject | None = None


ModelEvent: TypeAlias = Delta | CallDelta | Usage | ModelReply


class Model(Protocol):
    """A source of replies. It may also have a `name`, `capabilities`, and a `context_window` in tokens."""

    def stream(self, request: ModelRequest) -> AsyncIterator[ModelEvent]:
        """Yield any deltas and then the reply. Raise `ProviderError` on failure.

        A stream that ends without a `ModelReply` counts as cut, and is tried again. If a request fails
        after the provider has billed it, yield its `Usage` before raising.
        """
        ...
