"""What the inspector's page asks of the server. These routes are private to the page."""

import json
from contextlib import suppress

from helix_dbos.answers import Answer
from helix_dbos.errors import InvalidInputError, NotFoundError
from helix_dbos.server.gate import Caller
from helix_dbos.server.inspector.records import record
from helix_dbos.server.inspector.timeline import read_session
from helix_dbos.server.parsing import CountText, Id, RequestModel
from helix_dbos.server.requests import OpeningRequest, SessionRequest
from helix_dbos.server.routes import interrupt, retry, sse
from helix_dbos.server.routing import Route
from helix_dbos.session.entry import Entry
from helix_dbos.values.json import Json, JsonObject
from helix_dbos.wire.bodies import SessionBody

_PAGE = 50
_MAIL_IN_INBOX = 5


class ListRequest(RequestModel):
    agent: str = ""
    tenant_id: str = ""
    user_id: str = ""
    cursor: str = ""
    metadata: str = ""

    def filters(self) -> JsonObject:
        """The arguments of the list. An empty field filters nothing."""
        try:
            metadata = json.loads(self.metadata or "null")
        except (ValueError, RecursionError):
            raise InvalidInputError(
                'The metadata filter must be a JSON object, such as {"plan": "pro"}.'
            ) from None
        return {name: value or None for name, value in self} | {"metadata": metadata, "limit": _PAGE}


class SessionsRequest(ListRequest):
    status: str = ""


class InboxRequest(ListRequest):
    kind: str = ""


class TimelineRequest(SessionRequest):
    last: CountText | None = None


class MailboxRequest(SessionRequest):
    limit: CountText = _PAGE


class DecisionRequest(SessionRequest):
    approved: bool
    reason: str | None = None
    tool_call_id: Id


class ForkRequest(SessionRequest):
    checkpoint_id: Id


class SendRequest(OpeningRequest):
    message: Json = ""  # The entry checks it.


async def overview(caller: Caller, request: RequestModel) -> Json:
    waiting = await caller.service.lists.pending(kind="approval", limit=_PAGE)
    tally = {"waiting": len(waiting.items), "more": waiting.next_cursor is not None}
    return {"operator": caller.user_id, "chatAgent": caller.gate.chat_agent, **tally}


async def sessions(caller: Caller, request: SessionsRequest) -> Json:
    return record(await caller.service.lists.sessions(**request.filters()))


async def inbox(caller: Caller, request: InboxRequest) -> Json:
    """The calls that wait, and the first of the mail behind each session's approvals."""
    calls = await caller.service.lists.pending(**request.filters())
    mail = []
    for session_id in {call.session_id for call in calls if call.kind == "approval"}:
        with suppress(NotFoundError):  # It was deleted meanwhile.
            mail.append(await _mail_of(caller, session_id, _MAIL_IN_INBOX))
    return {**record(calls), "mail": mail}


async def mailbox(caller: Caller, request: MailboxRequest) -> Json:
    return await _mail_of(caller, request.session_id, request.limit)


async def _mail_of(caller: Caller, session_id: str, limit: int) -> JsonObject:
    page = await caller.service.lists.mailbox(session_id, limit=limit)
    return {"sessionId": session_id, "mail": record(page.items), "more": page.next_cursor is not None}


async def summary(caller: Caller, request: SessionRequest) -> Json:
    return record(await caller.service.lists.session(request.session_id))


async def session(caller: Caller, request: TimelineRequest) -> Json:
    return await read_session(caller.service, request.session_id, last=request.last)


async def answer(caller: Caller, request: DecisionRequest) -> Json:
    decision = Answer.decision(request.approved, reason=request.reason)
    return record(await caller.answer(await caller.admit("answer"), request.tool_call_id, decision))


async def resume(caller: Caller, request: SessionRequest) -> Json:
    """Unlike the public route, this one takes no message: an operator does not speak for the user."""
    return record(await caller.enter("resume", await caller.admit("resume")))


async def fork(caller: Caller, request: ForkRequest) -> SessionBody:
    return SessionBody(
        session_id=await caller.service.sessions.fork(request.session_id, request.checkpoint_id, None)
    )


async def send(caller: Caller, request: SendRequest) -> SessionBody:
    if request.session_id is None:
        entry = Entry.of("start", None, agent=caller.gate.chat_agent, message=request.message)
    else:
        entry = Entry.of("resume", request.session_id, message=request.message or "")
    return SessionBody(session_id=(await caller.service.entries.enter(entry)).session_id)


ROUTES = [
    Route("GET", "/api/stream", sse),
    Route("GET", "/api/overview", overview),
    Route("GET", "/api/sessions", sessions),
    Route("GET", "/api/inbox", inbox),
    Route("GET", "/api/summary", summary),
    Route("GET", "/api/session", session),
    Route("GET", "/api/mailbox", mailbox),
    Route("POST", "/api/answer", answer),
    Route("POST", "/api/stop", interrupt),
    Route("POST", "/api/retry", retry),
    Route("POST", "/api/resume", resume),
    Route("POST", "/api/fork", fork),
]
SEND = Route("POST", "/api/send", send)
"""Served only where the page may chat with an agent."""
