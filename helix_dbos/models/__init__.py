"""The `Model` protocol, for providers of your own."""

from helix_dbos.models.protocol import (
    CallDelta,
    Delta,
    Model,
    ModelCapabilities,
    ModelEvent,
    ModelReply,
    ModelRequest,
    ToolSpec,
)

__all__ = [
    "CallDelta",
    "Delta",
    "Model",
    "ModelCapabilities",
    "ModelEvent",
    "ModelReply",
    "ModelRequest",
    "ToolSpec",
]
