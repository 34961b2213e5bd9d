"""The public names are frozen. A name may be added here and to docs/reference/api.md; none may leave."""

import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import helix_dbos

PUBLIC = {
    "helix_dbos": """
        Access Agent AgentAlreadyRunningError AnswerResult Approval BlockingHelix BlockingRun BlockingSent
        Budget CallContext Checkpoint Chunk CommitNotAppliedError CommitOutcomeUnknownError CommitStoppedError
        Compaction CompletionUnsupportedError CorruptRowError File FileInfo
        Guard Health Helix HelixError HistoryIncompleteError Hooks
        InvalidInputError MailboxFullError Message ModelCapabilities NotFoundError OwedResult
        POSTGRES_MAX_JSONB_BYTES Page PendingCall Price Principal ProviderError QueueLimits Refuse
        RemoteAgentFailedError RemoteEntryOutcomeUnknownError ResultContext ResultTimeoutError
        Revise Run RunContext RunInfo RunResult
        RunStartRejectedError RunSupersededError Schedule Sent SessionInfo SetupError Snapshot Spend StaleStateError
        StateSizeExceededError StoreLimits StreamDropError StreamTruncatedError Tool ToolContext TransportError
        Usage UsageLimits WaitFor WaitingMessage client_tool mcp_tools migrate remote_agent tables tool
        trim_history
    """,
    "helix_dbos.client": "HelixClient SessionStatus",
    "helix_dbos.testing": "Call CuttingProxy Difference Reply ScriptedModel replay",
    "helix_dbos.models": "CallDelta Delta Model ModelCapabilities ModelEvent ModelReply ModelRequest ToolSpec",
    "helix_dbos.messages": "File Message Opaque Part Reasoning Text ToolCall ToolResult",
    "helix_dbos.hooks": """
        AfterModel AfterSubAgent AfterTool AgentComplete AgentFail AgentPause BeforeModel BeforeSubAgent Hooks
        MessageStored StateChange
    """,
    "helix_dbos.chunks": """
        Chunk ClientToolRequest Compacted Custom MessageAdded ReplyCommitted Rewound RunEnded SignalRequest StatePatch
        StepCommitted SubagentEnd SubagentStart TextDelta Thinking ToolApprovalRequest ToolEnd ToolStart
        UnknownChunk
    """,
}
VERBS = """
    abort append approve asgi blocking checkpoints compact counts delete deny erase export
    file files fork health inspector interrupt mailbox messages
    owed_results pending redeliver result resume retry run runs schedule schedules send session sessions signal
    snapshot spend start stream submit_tool_result unschedule withdraw
"""
DOCS = Path(__file__).parents[2] / "docs" / "reference"


@pytest.mark.parametrize("module_name", PUBLIC)
def test_a_module_exports_its_pinned_names_and_each_is_documented(module_name):
    module = importlib.import_module(module_name)
    assert sorted(module.__all__) == PUBLIC[module_name].split()
    listed = (DOCS / "api.md").read_text() + (DOCS / "errors.md").read_text()
    for name in module.__all__:
        exported = getattr(module, name)
        assert f"`{name}`" in listed
        if inspect.isclass(exported) or inspect.isfunction(exported):
            assert exported.__doc__ and not exported.__doc__.startswith(f"{name}("), name


def test_helix_has_its_pinned_verbs_and_each_is_documented():
    verbs = {name: verb for name, verb in vars(helix_dbos.Helix).items() if not name.startswith("_")}
    assert sorted(verbs) == VERBS.split()
    assert all(verb.__doc__ for verb in verbs.values())


@pytest.mark.parametrize(("name", "members"), [("Tool", ["parameters"]), ("WaitFor", [])])
def test_a_definition_has_no_public_members_beside_its_fields_and_the_pinned_ones(name, members):
    kind = getattr(helix_dbos, name)
    public = {member for member in vars(kind) if not member.startswith("_")}
    assert sorted(public - kind.__dataclass_fields__.keys()) == members


def test_defining_agents_or_calling_a_server_loads_no_runtime():
    program = "import sys, helix_dbos, helix_dbos.client; print({'dbos', 'sqlalchemy', 'pydantic_ai'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
