"""The routes that send mail to a session, and that read and change its mailbox."""

from contextlib import suppress
from dataclasses import replace

from helix_dbos.access import owns
from helix_dbos.errors import InvalidInputError, ResultTimeoutError, RunStartRejectedError
from helix_dbos.results import SessionInfo
from helix_dbos.server.gate import Caller
from helix_dbos.server.inputs import check_metadata, read_input
from helix_dbos.server.requests import PageRequest, SendRequest, SentRequest, WithdrawRequest
from helix_dbos.server.routing import Route
from helix_dbos.session.ids import digest
from helix_dbos.session.mail import Mail
from helix_dbos.wire.bodies import MailboxBody, SentBody, WithdrawalBody

_WAIT_SECONDS = 5.0
"""A server that is shutting down waits for its open requests, so none is held for long."""


async def send(caller: Caller, request: SendRequest) -> SentBody:
    """Give a session a message whatever it is doing, creating it if it is new."""
    check_metadata(request.metadata, max_bytes=caller.gate.max_metadata_bytes)
    agent = caller.gate.catalog.name_of(request.agent_type, trusted=False)
    mail = Mail.to_send(
        read_input(request.message, urls=caller.gate.allow_file_urls),
        mode=request.mode,
        at=request.when(),
        key=request.key,
        unless_message=request.unless_message,
        author=caller.user_id,
        idempotency_key=request.idempotency_key,
        context=caller.principal and caller.principal.context,
        metadata=request.metadata,
    )
    if (session := await caller.find()) is None:
        await caller.check("start", agent, None)
        try:
            message_id = await caller.service.mail.post(
                request.session_id,
                mail,
                agent=agent,
                tenant_id=caller.tenant_id,
                user_id=caller.user_id,
                must_be_new=True,
            )
            return SentBody(session_id=request.session_id, message_id=message_id)
        except RunStartRejectedError:  # Someone created it meanwhile, so the caller's access is checked anew.
            if (session := await caller.find()) is None:
                raise
    return SentBody(session_id=request.session_id, message_id=await _post_to(session, caller, agent, mail))


async def _post_to(session: SessionInfo, caller: Caller, agent: str, mail: Mail) -> str:
    """Send to a session that exists. As with `/resume`, it keeps its user and its metadata."""
    await caller.check("resume", session.agent, session)
    if agent != session.agent:
        raise RunStartRejectedError(f"Session '{caller.session_id}' belongs to agent '{session.agent}'.")
    mail = replace(mail, metadata=None)
    if caller.principal is not None and not owns(caller.principal, session):
        # Each writer's keys are their own, or one person's message could pass for a repeat of another's.
        key = mail.idempotency_key and digest([caller.tenant_id, caller.user_id, mail.idempotency_key])
        mail = replace(mail, context=None, idempotency_key=key)
    return await caller.service.mail.post(
        caller.session_id, mail, tenant_id=session.tenant_id, user_id=session.user_id
    )


async def sent(caller: Caller, request: SentRequest) -> SentBody:
    """Which run has read a message, if any has yet."""
    await caller.admit("read")
    run_id, seconds = None, min(caller.gate.heartbeat, _WAIT_SECONDS) if request.wait else 0
    with suppress(ResultTimeoutError):
        run_id = await caller.service.mail.run_that_read(request.session_id, request.message_id, seconds)
    return SentBody(session_id=request.session_id, message_id=request.message_id, run_id=run_id)


async def mailbox(caller: Caller, request: PageRequest) -> MailboxBody:
    """A page of the messages and timers that wait to join the history, in the order sent."""
    await caller.admit_to_mailbox()
    page = await caller.service.lists.mailbox(request.session_id, cursor=request.cursor, limit=request.limit)
    return MailboxBody.of(page)


async def withdraw(caller: Caller, request: WithdrawRequest) -> WithdrawalBody:
    """Take a message out of the mailbox, by its id or its key."""
    if (request.message_id is None) == (request.key is None):
        raise InvalidInputError("Give exactly one of messageId and key.")
    await caller.admit("resume")
    withdrawn = await caller.service.mail.withdraw(request.session_id, request.message_id, request.key)
    return WithdrawalBody(session_id=request.session_id, withdrawn=withdrawn)


ROUTES = [
    Route("POST", "/send", send),
    Route("GET", "/sent", sent),
    Route("GET", "/mailbox", mailbox),
    Route("POST", "/withdraw", withdraw),
]
