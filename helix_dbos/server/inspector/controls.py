"""What an operator can do to a session."""

from typing import Literal

from helix_dbos.access import Action
from helix_dbos.errors import StaleStateError
from helix_dbos.results import SessionInfo
from helix_dbos.server.gate import Caller
from helix_dbos.server.inspector.records import record
from helix_dbos.server.parsing import Id, RequestModel
from helix_dbos.server.requests import SessionRequest
from helix_dbos.session.entry import Entry
from helix_dbos.session.mail import Mail
from helix_dbos.session.model import Stop
from helix_dbos.values.json import Json
from helix_dbos.wire.bodies import SessionBody


class RunRequest(SessionRequest):
    run_id: Id | None = None
    """The run that the operator was looking at."""


class ForkRequest(SessionRequest):
    checkpoint_id: Id


class WithdrawRequest(SessionRequest):
    message_id: Id


class StartRequest(RequestModel):
    message: str
    key: Id | None = None
    """The same for each try at sending one draft, so that the message goes once."""


class SendRequest(RunRequest):
    message: str
    key: Id | None = None
    mode: Literal["steer", "queue", "cancel_calls"] = "steer"


async def _admit_to_run(caller: Caller, action: Action, request: RunRequest) -> SessionInfo:
    session = await caller.admit(action)
    if request.run_id not in (None, session.run_id):
        raise StaleStateError(
            "Nothing was done, because the session has moved on to another run. Look again."
        )
    return session


async def stop(caller: Caller, request: RunRequest) -> SessionBody:
    await _admit_to_run(caller, "stop", request)
    await caller.service.stops.request(request.session_id, Stop("interrupt"))
    return SessionBody(session_id=request.session_id)


async def resume(caller: Caller, request: RunRequest) -> Json:
    """Unlike the public route, this one takes no message: an operator does not speak for the user."""
    return record(await caller.enter("resume", await _admit_to_run(caller, "resume", request)))


async def retry(caller: Caller, request: RunRequest) -> Json:
    return record(await caller.enter("retry", await _admit_to_run(caller, "retry", request)))


async def fork(caller: Caller, request: ForkRequest) -> SessionBody:
    return SessionBody(
        session_id=await caller.service.sessions.fork(request.session_id, request.checkpoint_id, None)
    )


async def start(caller: Caller, request: StartRequest) -> SessionBody:
    entry = Entry.of(
        "start", None, agent=caller.gate.chat_agent, message=request.message, idempotency_key=request.key
    )
    return SessionBody(session_id=(await caller.service.entries.enter(entry)).session_id)


async def send(caller: Caller, request: SendRequest) -> Json:
    """Send a message in the operator's own name. Under `helix-dbos dev`, the operator plays the user.

    The page may repeat a request, and in another mode. Mail and runs do not share idempotency keys, so an earlier
    try is looked for in both. If it left nothing to do, the response's `earlier` says what became of it.
    """
    service, session_id = caller.service, request.session_id
    author = None if caller.gate.chat_agent else caller.user_id
    earlier = await service.inspection.sent(session_id, request.key)
    if earlier.fate == "delivered":
        return {"earlier": earlier.fate}
    if request.mode != "cancel_calls":
        if earlier.fate is None:
            mail = Mail.to_send(
                request.message, mode=request.mode, author=author, idempotency_key=request.key
            )
            await service.mail.post(session_id, mail)
        return {"earlier": earlier.fate}
    await _admit_to_run(caller, "resume", request)
    entry = Entry.of(
        "resume", session_id, message=request.message, author=author, idempotency_key=request.key
    )
    if earlier.fate == "waiting":
        await service.mail.withdraw(session_id, earlier.mail_id, None)
        if (await service.inspection.sent(session_id, request.key)).fate == "delivered":
            return {"earlier": "delivered"}  # A run read it first.
    await service.entries.enter(entry)
    return {"earlier": None}


async def withdraw(caller: Caller, request: WithdrawRequest) -> Json:
    return {"withdrawn": await caller.service.mail.withdraw(request.session_id, request.message_id, None)}


async def redeliver(caller: Caller, request: RunRequest) -> Json:
    return {"redelivered": await caller.service.sessions.redeliver(request.session_id, request.run_id)}
