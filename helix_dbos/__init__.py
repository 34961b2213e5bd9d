"""Durable LLM agents inside an app that already has Postgres."""

from importlib import import_module
from typing import TYPE_CHECKING

from helix_dbos.access import Access, Principal
from helix_dbos.agent import Agent
from helix_dbos.chunks import Chunk
from helix_dbos.compaction import Compaction
from helix_dbos.context import Approval, CallContext, ResultContext, RunContext, ToolContext
from helix_dbos.errors import (
    AgentAlreadyRunningError,
    CommitNotAppliedError,
    CommitOutcomeUnknownError,
    CommitStoppedError,
    CompletionUnsupportedError,
    CorruptRowError,
    HelixError,
    HistoryIncompleteError,
    InvalidInputError,
    MailboxFullError,
    NotFoundError,
    ProviderError,
    RemoteAgentFailedError,
    RemoteEntryOutcomeUnknownError,
    ResultTimeoutError,
    RunStartRejectedError,
    RunSupersededError,
    SetupError,
    StaleStateError,
    StateSizeExceededError,
    StreamDropError,
    StreamTruncatedError,
    TransportError,
)
from helix_dbos.files import FileInfo
from helix_dbos.guards import Guard, Refuse, Revise
from helix_dbos.history import trim_history
from helix_dbos.hooks import Hooks
from helix_dbos.limits import (
    POSTGRES_MAX_JSONB_BYTES,
    ModelCapabilities,
    QueueLimits,
    StoreLimits,
    Usage,
    UsageLimits,
)
from helix_dbos.mail import Sent, WaitingMessage
from helix_dbos.messages import File, Message
from helix_dbos.money import Budget, Price, Spend
from helix_dbos.paging import Page
from helix_dbos.results import (
    AnswerResult,
    Checkpoint,
    OwedResult,
    PendingCall,
    Run,
    RunInfo,
    RunResult,
    Schedule,
    SessionInfo,
    Snapshot,
)
from helix_dbos.store.migrator import migrate
from helix_dbos.tools import Tool, client_tool, tool
from helix_dbos.waits import WaitFor

if TYPE_CHECKING:
    from helix_dbos.blocking import BlockingHelix, BlockingRun, BlockingSent
    from helix_dbos.client.remote import remote_agent
    from helix_dbos.helix import Helix
    from helix_dbos.mcp.tools import mcp_tools
    from helix_dbos.runtime.cluster.health import Health
    from helix_dbos.store.tables import tables
else:
    # These bring DBOS or httpx with them, which a program that only defines agents need not load.
    _LAZY = {
        "BlockingHelix": "blocking",
        "BlockingRun": "blocking",
        "BlockingSent": "blocking",
        "Health": "runtime.cluster.health",
        "Helix": "helix",
        "tables": "store.tables",
        "mcp_tools": "mcp.tools",
        "remote_agent": "client.remote",
    }

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'helix_dbos' has no attribute {name!r}")
        return getattr(import_module(f"helix_dbos.{_LAZY[name]}"), name)


__all__ = [
    "POSTGRES_MAX_JSONB_BYTES",
    "Access",
    "Agent",
    "AgentAlreadyRunningError",
    "AnswerResult",
    "Approval",
    "BlockingHelix",
    "BlockingRun",
    "BlockingSent",
    "Budget",
    "CallContext",
    "Checkpoint",
    "Chunk",
    "CommitNotAppliedError",
    "CommitOutcomeUnknownError",
    "CommitStoppedError",
    "Compaction",
    "CompletionUnsupportedError",
    "CorruptRowError",
    "File",
    "FileInfo",
    "Guard",
    "Health",
    "Helix",
    "HelixError",
    "HistoryIncompleteError",
    "Hooks",
    "InvalidInputError",
    "MailboxFullError",
    "Message",
    "ModelCapabilities",
    "NotFoundError",
    "OwedResult",
    "Page",
    "PendingCall",
    "Price",
    "Principal",
    "ProviderError",
    "QueueLimits",
    "Refuse",
    "RemoteAgentFailedError",
    "RemoteEntryOutcomeUnknownError",
    "ResultContext",
    "ResultTimeoutError",
    "Revise",
    "Run",
    "RunContext",
    "RunInfo",
    "RunResult",
    "RunStartRejectedError",
    "RunSupersededError",
    "Schedule",
    "Sent",
    "SessionInfo",
    "SetupError",
    "Snapshot",
    "Spend",
    "StaleStateError",
    "StateSizeExceededError",
    "StoreLimits",
    "StreamDropError",
    "StreamTruncatedError",
    "Tool",
    "ToolContext",
    "TransportError",
    "Usage",
    "UsageLimits",
    "WaitFor",
    "WaitingMessage",
    "client_tool",
    "mcp_tools",
    "migrate",
    "remote_agent",
    "tables",
    "tool",
    "trim_history",
]
