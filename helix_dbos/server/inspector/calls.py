"""The calls that wait for someone: the inbox, what became of a call, and deciding one."""

from contextlib import suppress

from helix_dbos.answers import Answer
from helix_dbos.errors import HelixError, NotFoundError
from helix_dbos.messages import HIDDEN, Message, Text, ToolResult
from helix_dbos.runtime.service.inspection import Asked, Background
from helix_dbos.server.gate import Caller
from helix_dbos.server.inspector.lists import ListRequest
from helix_dbos.server.inspector.records import record
from helix_dbos.server.parsing import Id, Object, TimeText
from helix_dbos.server.requests import SessionRequest
from helix_dbos.session.model import Question
from helix_dbos.session.planners.answering import WITHDRAWN
from helix_dbos.values.json import Json, JsonObject, dumps

_MAIL_IN_INBOX = 5
_EXCERPT_CHARS = 400


class InboxRequest(ListRequest):
    kind: str = ""


class CallRequest(SessionRequest):
    tool_call_id: Id


class DecisionRequest(CallRequest):
    approved: bool
    reason: str | None = None
    arguments: Object | None = None
    asked_at: TimeText | None = None
    """The `createdAt` of the call that the operator saw, since a call can be asked again under the same id."""


async def inbox(caller: Caller, request: InboxRequest) -> Json:
    """The calls that wait, with enough of each one's session to decide by."""
    calls = await caller.service.lists.pending(**request.filters())
    backgrounds = await caller.service.inspection.backgrounds({call.session_id for call in calls})
    return {**record(calls), "backgrounds": [await _background(caller, one) for one in backgrounds]}


async def _background(caller: Caller, background: Background) -> JsonObject:
    mailbox = None
    if background.has_mail:
        with suppress(NotFoundError):  # It was deleted meanwhile.
            mailbox = record(await caller.service.lists.mailbox(background.session_id, limit=_MAIL_IN_INBOX))
    return {
        "sessionId": background.session_id,
        "agent": background.agent,
        "tenantId": background.tenant_id,
        "userId": background.user_id,
        "recent": [_excerpt(message) for message in background.messages if HIDDEN not in message.metadata],
        "mailbox": mailbox,
    }


def _excerpt(message: Message) -> JsonObject:
    pieces = [part.text for part in message.parts if isinstance(part, Text | ToolResult)]
    pieces += [f"[{file.filename or file.media_type}]" for file in message.files]
    pieces += [f"[calls {call.tool_name} {dumps(call.arguments).decode()}]" for call in message.calls]
    text = " ".join(pieces)
    shown = text if len(text) <= _EXCERPT_CHARS else f"{text[:_EXCERPT_CHARS]}…"
    name = message.tool_result.tool_name if message.role == "tool" else message.author
    return {"role": message.role, "name": name, "text": shown}


async def call(caller: Caller, request: CallRequest) -> Json:
    """What has become of a call."""
    asked = await _find(caller, request)
    return {"call": asked and asked_record(request.session_id, asked)}


async def answer(caller: Caller, request: DecisionRequest) -> Json:
    """Approve or deny a call. The response has the call as it then stands, which shows whose answer came first."""
    decision = Answer.decision(request.approved, reason=request.reason, arguments=request.arguments)
    session, asked = await caller.admit("answer"), await _find(caller, request)
    if asked and request.asked_at not in (None, asked.question.created_at):
        return {"status": "asked_again", "call": asked_record(request.session_id, asked)}
    result = record(await caller.answer(session, request.tool_call_id, decision))
    with suppress(HelixError):  # The decision is stored, so a read that fails must not hide that.
        asked = await _find(caller, request)
    return {**result, "call": asked and asked_record(request.session_id, asked)}


async def _find(caller: Caller, request: CallRequest) -> Asked | None:
    found = await caller.service.inspection.questions(request.session_id, [request.tool_call_id])
    return next((asked for asked in found if asked.question.call_id == request.tool_call_id), None)


def asked_record(session_id: str, asked: Asked) -> JsonObject:
    """A pending call with its `outcome`, which is `None` while it waits."""
    question = asked.question
    outcome = _outcome(question) or ({"kind": "closed"} if asked.settled else None)
    return {**record(question.public(session_id)), "outcome": outcome}


def _outcome(question: Question) -> JsonObject | None:
    if (given := question.answer) is None:
        return None
    return {
        "kind": WITHDRAWN if (given.kind, given.value) == ("timeout", WITHDRAWN) else given.kind,
        "by": given.by,
        "at": record(given.at),
        "reason": given.value if given.kind in ("approved", "denied") else None,
        "edit": given.arguments,
    }
