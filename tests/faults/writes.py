"""Each kind of write that the store makes, and a session that is ready for it."""

from dataclasses import replace

from helix_dbos import Message, StoreLimits
from helix_dbos.messages import Text, ToolCall, ToolResult
from helix_dbos.session import commits, stream
from helix_dbos.session.checkpoints import Point
from helix_dbos.session.effects.history import AppendMessages
from helix_dbos.session.effects.mail import PostMail, ReadMail
from helix_dbos.session.effects.runs import EndRun, OpenRun
from helix_dbos.session.effects.state import SaveState
from helix_dbos.session.ids import new_id
from helix_dbos.session.mail import Mail
from helix_dbos.session.model import Session, StagedCall, Wait
from helix_dbos.store.mail import encode_post
from helix_dbos.store.sending import send
from helix_dbos.store.writes import encode_commit, encode_staging
from helix_dbos.values.patches import diff

FIVE_COMMITS = (
    "append_messages",
    "truncate_messages",
    "promote_staging",
    "save_state_and_promote_staging",
    "commit_state",
)
ENTRIES = ("create", "next_turn", "create_for_mail", "turn_for_mail")
"""These open a run, so there is no owner to fence them on."""
POSTS = ("post_to_idle", "post_to_busy")
"""These are pinned to nothing, so no rival stands in their way."""
STAGES = ("stage", "stage_with_mail", "stage_wait")
KINDS = (*FIVE_COMMITS, *ENTRIES, *POSTS, *STAGES, "end_run", "read_mail")
MAIL_ADDED = {**dict.fromkeys([*POSTS, "stage_with_mail"], 1), "read_mail": -1, "turn_for_mail": -1}
"""What each kind does to the number of messages that wait."""

_LIMITS = StoreLimits()
_NEW_STATE = {"count": 1}
_MAIL = Mail.to_send("Hello").named("mail")


def bind(kind, session, mark=""):
    """A write of this kind. It carries `mark` in a chunk or in mail, so that its landing can be seen from outside."""
    chunks = [stream.custom(0, "call", mark, None)]
    if kind in POSTS:
        return encode_post(session, Mail.to_send(mark) if mark else _MAIL, _LIMITS)
    if kind in STAGES:
        staged = StagedCall(1, _result(), diff({}, _NEW_STATE))
        if kind == "stage_wait":
            staged = replace(staged, result=None, wait=Wait("key", None, "call"))
        effects = [PostMail(_MAIL, "tool")] if kind == "stage_with_mail" else []
        return encode_staging(session, "call", staged, _LIMITS, chunks, effects)
    return encode_commit(session, _commit(kind, session, chunks), _LIMITS)


def _commit(kind, session, chunks):
    staged = [each.result for each in session.staged.values() if each.result]
    match kind:
        case "create" | "next_turn":
            opening = OpenRun(entry="start", owner=new_id())
            return commits.append_messages("start", [_said()], opening, chunks=chunks)
        case "create_for_mail" | "turn_for_mail":
            posted = [] if session.key else [PostMail(_MAIL, "caller")]
            effects = OpenRun(entry="start", owner=new_id()), *posted, ReadMail([_MAIL])
            return commits.append_messages("start", [_MAIL.message], *effects, chunks=chunks)
        case "read_mail":
            return commits.append_messages("mail", [_MAIL.message], ReadMail([_MAIL]), chunks=chunks)
        case "append_messages":
            reply = Message("assistant", (ToolCall("call", "tool", {}),))
            return commits.append_messages("reply", [reply], chunks=chunks)
        case "truncate_messages":
            point, said = Point(1, 1, {}), AppendMessages([_said()])
            return commits.truncate_messages("retry", point, _NEW_STATE, said, chunks=chunks)
        case "promote_staging":
            return commits.promote_staging("step", staged, list(session.staged), chunks=chunks)
        case "save_state_and_promote_staging":
            changes = diff(session.state, _NEW_STATE)
            return commits.save_state_and_promote_staging(
                "step", _NEW_STATE, changes, staged, list(session.staged), chunks=chunks
            )
        case "commit_state":
            state = {"count": session.version}
            return commits.commit_state("state", SaveState(state, diff(session.state, state)), chunks=chunks)
        case "end_run":
            return commits.commit_state("completed", EndRun("completed"), chunks=chunks)


async def session_before(kind, db):
    """A new session, brought to the point at which a run would make this write."""
    earlier = {
        "create": [],
        "next_turn": ["create", "end_run"],
        "truncate_messages": ["create", "append_messages"],
        "create_for_mail": [],
        "post_to_idle": ["create", "end_run"],
        "turn_for_mail": ["create", "end_run", "post_to_idle"],
        "read_mail": ["create", "post_to_busy"],
        **{stage: ["create", "append_messages"] for stage in STAGES},
        "promote_staging": ["create", "append_messages", "stage"],
        "save_state_and_promote_staging": ["create", "append_messages", "stage"],
    }
    session = Session.new(new_id(), "agent")
    for step in earlier.get(kind, ["create"]):
        await send(db, bind(step, session))
    return session


def _said():
    return Message("user", (Text("Hello"),))


def _result():
    return Message("tool", (ToolResult("call", "tool", "done"),))
