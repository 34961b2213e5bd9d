"""What every route goes through: who is calling, and what they may do."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request

from helix_dbos.access import Access, Action, Authenticate, Authorize, Principal, is_outside_tenant, owns
from helix_dbos.answers import Answer
from helix_dbos.errors import HelixError, InvalidInputError, NotFoundError, TransportError, no_session
from helix_dbos.mail import OnBusy
from helix_dbos.results import AnswerResult, OnPending, PendingCall, SessionInfo
from helix_dbos.runtime.catalog import Catalog
from helix_dbos.runtime.service import Service
from helix_dbos.runtime.service.committer import Started
from helix_dbos.server.responses import log
from helix_dbos.session.entry import Entry
from helix_dbos.values.json import JsonObject, check_id, optional_id, to_json_object
from helix_dbos.wire.failures import RequestRefused


@dataclass(frozen=True, kw_only=True)
class Gate:
    """One app's checked options. See `Helix.asgi` for what each one means."""

    service: Callable[[], Service]
    """Raises while the `Helix` is not open."""
    catalog: Catalog
    authenticate: Authenticate | None
    authorize: Authorize | None
    chat_agent: str | None
    on_pending: OnPending
    allow_state: bool
    allow_file_urls: bool
    max_body_bytes: int
    max_metadata_bytes: int
    heartbeat: float
    on_busy: OnBusy = "reject"


class Caller:
    """One request, and who made it. A handler first calls `admit` or `check`, and only then reads or writes."""

    def __init__(self, gate: Gate, request: Request) -> None:
        self.gate = gate
        self.request = request
        self.principal: Principal | None = None
        self.session_id = ""
        """The session that the request is about. Once it is set, every answer names it."""
        self.committed = False
        """Whether some of this request is stored, or may be, so that a failure must not invite a resend."""
        self._granted: Access | None = None
        """What `check` last allowed."""

    @property
    def service(self) -> Service:
        return self.gate.service()

    @property
    def user_id(self) -> str | None:
        return self.principal.user_id if self.principal else None

    @property
    def tenant_id(self) -> str | None:
        return self.principal.tenant_id if self.principal else None

    async def authenticate(self) -> None:
        if self.gate.authenticate is None:
            return
        who = await call_app(self.gate.authenticate, self.request)
        if who is None or who == "":
            raise RequestRefused(401, "This request needs valid credentials.")
        if not isinstance(who, str | Principal):
            raise TypeError(f"authenticate must return text, a Principal or None, not {type(who).__name__}.")
        principal = Principal(who) if isinstance(who, str) else who
        try:
            user_id = check_id(principal.user_id, "The user id")
            tenant_id = optional_id(principal.tenant_id, "The tenant id")
            if principal.context is not None:
                to_json_object(principal.context, "context")
        except InvalidInputError as error:  # The app's fault, which must not be answered as the caller's.
            raise ValueError(f"authenticate returned a principal that cannot be stored. {error}") from error
        self.principal = replace(principal, user_id=user_id, tenant_id=tenant_id)

    async def session(self) -> SessionInfo:
        """The session's summary. Its metadata and context are read only if the app has an `authorize` to see them."""
        return await self.service.lists.session(self.session_id, brief=self.gate.authorize is None)

    async def find(self) -> SessionInfo | None:
        """The session, or `None`. The caller must learn nothing of it until `admit` or `check` has passed."""
        try:
            return await self.session()
        except NotFoundError:
            return None

    async def admit(self, action: Action) -> SessionInfo:
        """Return the session if it exists and the caller may do this to it."""
        session = await self.session()
        await self.check(action, session.agent, session)
        return session

    async def admit_to_mailbox(self) -> None:
        """Like `admit("read")`, but also lets in whoever may decide one of the session's pending approvals."""
        session = await self.session()
        reading = Access(principal=self.principal, action="read", agent=session.agent, session=session)
        if await self._allows(reading):
            return
        if self.gate.authorize is not None:
            for call in (await self.service.reads.questions(self.session_id)).values():
                is_approval = call is not None and call.kind == "approval"
                if is_approval and await self._allows(replace(reading, action="answer", call=call)):
                    return
        raise no_session(self.session_id)

    async def check(
        self,
        action: Action,
        agent: str,
        session: SessionInfo | None,
        call: PendingCall | None = None,
        arguments: JsonObject | None = None,
    ) -> None:
        """Raise unless the caller may do this. One who may not even read the session is told it does not exist."""
        access = Access(
            principal=self.principal,
            action=action,
            agent=agent,
            session=session,
            call=call,
            arguments=arguments,
        )
        if await self._allows(access):
            self._granted = access
            return
        if session is not None:
            reading = replace(access, action="read", agent=session.agent, call=None, arguments=None)
            if action == "read" or not await self._allows(reading):
                raise no_session(self.session_id)
        raise RequestRefused(403, f"This caller is not allowed the action '{action}' here.")

    async def check_again(self) -> None:
        """Raise if the reader of a stream has been signed out, or has lost the right that opened it.

        While the database is away, only a plain refusal counts: the app's callbacks may well need it too.
        """
        try:
            await self._admit_again()
        except Exception as error:
            if _is_refusal(error) or not await self._is_outage(error):
                raise

    async def _admit_again(self) -> None:
        again = Caller(self.gate, self.request)
        await again.authenticate()
        if (again.tenant_id, again.user_id) != (self.tenant_id, self.user_id):
            raise RequestRefused(401, "These credentials now name another user.")
        # A session keeps its user and its tenant, so the default rule needs no read.
        if self.gate.authorize is None or self._granted is None:
            return
        try:
            session = await self.session()
        except TransportError:
            if self._granted.session is None:
                raise
            session = self._granted.session
        reading = Access(principal=again.principal, action="read", agent=session.agent, session=session)
        self._granted = granted = replace(self._granted, principal=again.principal, session=session)
        # A chat's reply is streamed to whoever may send the message or the answer, even if they may not read.
        if not (await self._allows(reading) or (granted.action != "read" and await self._allows(granted))):
            raise no_session(self.session_id)

    async def _is_outage(self, error: Exception) -> bool:
        if isinstance(error, TransportError):
            return True
        try:
            await self.find()
        except TransportError:
            return True
        return False

    async def _allows(self, access: Access) -> bool:
        if is_outside_tenant(self.principal, access.session):
            return False
        if self.gate.authorize is not None:
            return bool(await call_app(self.gate.authorize, access))
        return self.principal is None or owns(self.principal, access.session)

    def entry(
        self, kind: Literal["start", "resume", "retry"], session: SessionInfo | None, **options: Any
    ) -> Entry:
        """Check an entry on a session as it was admitted. `options` are those of `Entry.of`.

        The caller's ids and context go with it only if the session is, or will be, their own.
        """
        if self.principal is not None and owns(self.principal, session):
            options |= {
                "tenant_id": self.tenant_id,
                "user_id": self.user_id,
                "context": self.principal.context,
            }
        # Whoever creates the session meanwhile has not let this caller in.
        options["must_be_new"] = session is None or options.get("must_be_new", False)
        return Entry.of(kind, self.session_id or None, on_pending=self.gate.on_pending, **options)

    async def enter(
        self, kind: Literal["start", "resume", "retry"], session: SessionInfo | None, **options: Any
    ) -> Started:
        """Begin a run with `entry`. The action must have been admitted."""
        entry = self.entry(kind, session, **options)
        try:
            started = await self.service.entries.enter(entry)
        except HelixError as error:
            if error.retryable and not self.committed:
                self.committed = await self._run_changed(None if entry.must_be_new else session)
            raise
        if started.repeated and session is None:
            await self.admit(kind)  # It appeared after the check, so it may be another user's.
        self.committed = True
        return started

    async def _run_changed(self, before: SessionInfo | None) -> bool:
        """Whether the session has another run than it had `before`, which means that a failed entry may have landed."""
        try:
            now = await self.find()
        except HelixError as error:
            log.warning("Assuming that an entry on session %r committed. %s", self.session_id, error)
            return True
        return (now and now.run_id) != (before and before.run_id)

    async def answer(self, session: SessionInfo, call_id: str, answer: Answer) -> AnswerResult:
        """Check that the caller may answer this call, and store the answer. A decision is recorded as theirs."""
        if self.gate.authorize is None:
            await self.check("answer", session.agent, session)
        elif (unanswerable := await self._check_call(session, call_id, answer)) is not None:
            return unanswerable
        if answer.kind in ("approved", "denied"):
            answer = replace(answer, by=self.user_id)
        submitted = await self.service.answers.submit(self.session_id, call_id, answer)
        self.committed |= submitted.result.status == "accepted"
        if submitted.refusal is not None:
            raise submitted.refusal
        return submitted.result

    async def _check_call(self, session: SessionInfo, call_id: str, answer: Answer) -> AnswerResult | None:
        """Put an answer to `authorize`. Returns `None` if it may be stored, and otherwise the result to report.

        A call that is not pending now is never answered. It might become pending a moment later, and `authorize`
        would not have seen it.
        """
        asked = await self.service.reads.questions(self.session_id)
        await self.check("answer", session.agent, session, asked.get(call_id), answer.arguments)
        if asked.get(call_id) is not None:
            return None
        return AnswerResult("already_completed" if call_id in asked else "unknown_tool_call")


def _is_refusal(error: Exception) -> bool:
    if isinstance(error, HTTPException):
        return error.status_code < 500
    return isinstance(error, RequestRefused | NotFoundError)


async def call_app(function: Callable[[Any], Any], argument: object) -> Any:
    """Call one of the app's callbacks. A sync one may well query a database, so it gets a thread.

    The thread is from Starlette's bounded pool, unlike a tool's, because anyone can send a request.
    """
    if inspect.iscoroutinefunction(function):
        return await function(argument)
    result = await run_in_threadpool(function, argument)
    return await result if inspect.isawaitable(result) else result
