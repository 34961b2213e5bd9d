"""Each kind of write that the store makes, and a session that is ready for it."""

from helix_dbos import Message, StoreLimits
from helix_dbos.messages import Text, ToolCall, ToolResult
from helix_dbos.session import commits
from helix_dbos.session.commits import Ending, Opening, Rewind
from helix_dbos.session.model import Session, Staged, new_id
from helix_dbos.store.sending import send
from helix_dbos.store.stream_log import line
from helix_dbos.store.writes import bind_commit, bind_stage
from helix_dbos.values.patches import diff

FIVE_COMMITS = (
    "append_messages",
    "truncate_messages",
    "promote_staging",
    "save_state_and_promote_staging",
    "commit_state",
)
ENTRIES = ("create", "next_turn")
"""These open a run, so there is no owner to fence them on."""
KINDS = (*FIVE_COMMITS, *ENTRIES, "end_run", "stage")

_LIMITS = StoreLimits()
_NEW_STATE = {"count": 1}


def bind(kind, session, mark=""):
    """A write of this kind. It carries `mark` in a chunk, so that its landing can be seen from outside."""
    lines = [line("custom", 0, name=mark)]
    if kind == "stage":
        return bind_stage(session, "call", Staged(1, _result(), diff({}, _NEW_STATE)), _LIMITS, lines)
    return bind_commit(session, _commit(kind, session, lines), _LIMITS)


def _commit(kind, session, lines):
    staged = [each.result for each in session.staged.values() if each.result]
    match kind:
        case "create" | "next_turn":
            opening = Opening(entry="start", owner=new_id())
            return commits.append_messages("start", [_said()], opening=opening, lines=lines)
        case "append_messages":
            reply = Message("assistant", (ToolCall("call", "tool", {}),))
            return commits.append_messages("reply", [reply], lines=lines)
        case "truncate_messages":
            rewind = Rewind(1, 1, 1, {})
            return commits.truncate_messages("retry", rewind, _NEW_STATE, [_said()], lines=lines)
        case "promote_staging":
            return commits.promote_staging("step", staged, list(session.staged), lines=lines)
        case "save_state_and_promote_staging":
            changes = diff(session.state, _NEW_STATE)
            return commits.save_state_and_promote_staging(
                "step", _NEW_STATE, changes, staged, list(session.staged), lines=lines
            )
        case "commit_state":
            return commits.commit_state("state", session, {"count": session.version}, lines=lines)
        case "end_run":
            return commits.commit_state("completed", session, ending=Ending("completed"), lines=lines)


async def session_before(kind, db):
    """A new session, brought to the point at which a run would make this write."""
    earlier = {
        "create": [],
        "next_turn": ["create", "end_run"],
        "truncate_messages": ["create", "append_messages"],
        "stage": ["create", "append_messages"],
        "promote_staging": ["create", "append_messages", "stage"],
        "save_state_and_promote_staging": ["create", "append_messages", "stage"],
    }
    session = Session(id=new_id(), agent="agent")
    for step in earlier.get(kind, ["create"]):
        await send(db, bind(step, session))
    return session


def _said():
    return Message("user", (Text("Hello"),))


def _result():
    return Message("tool", (ToolResult("call", "tool", "done"),))
