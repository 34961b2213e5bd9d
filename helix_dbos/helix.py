"""`Helix`: the one object through which an app starts, answers, stops and reads runs."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, nullcontext
from datetime import date, datetime, timedelta
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict, Unpack, overload

from helix_dbos.access import Authenticate, Authorize
from helix_dbos.agent import Agent
from helix_dbos.answers import UNSET, Answer
from helix_dbos.chunks import Chunk
from helix_dbos.errors import InvalidInputError, SetupError, TransportError
from helix_dbos.files import FileInfo
from helix_dbos.limits import StoreLimits
from helix_dbos.mail import OnBusy, SendMode, Sent, WaitingMessage
from helix_dbos.messages import File, Message, UserInput
from helix_dbos.models.prices import Prices
from helix_dbos.money import Price, Spend, SpendKey
from helix_dbos.paging import Page, paged
from helix_dbos.results import (
    AnswerResult,
    Checkpoint,
    OnPending,
    Output,
    OwedResult,
    PendingCall,
    PendingKind,
    Run,
    RunInfo,
    RunResult,
    Schedule,
    SessionInfo,
    Snapshot,
    State,
    Status,
)
from helix_dbos.runtime.catalog import Catalog
from helix_dbos.runtime.cluster.health import Health
from helix_dbos.runtime.service import Service
from helix_dbos.runtime.settings import Settings
from helix_dbos.runtime.wiring import Runtime, open_runtime
from helix_dbos.session.entry import Entry
from helix_dbos.session.mail import Mail
from helix_dbos.session.model import Stop
from helix_dbos.session.subject import Subject
from helix_dbos.store.location import DatabaseUrl, conninfo_of
from helix_dbos.store.login import Credentials, Login
from helix_dbos.values.json import JsonObject
from helix_dbos.wire.frames import chunks_of

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncSession
    from starlette.requests import Request
    from starlette.types import ASGIApp

    from helix_dbos.blocking import BlockingHelix

_NO_LIMITS = StoreLimits()


class EntryOptions(TypedDict, total=False):
    """The keywords that `start`, `resume` and `retry` share."""

    tenant_id: str | None
    """The customer that the session belongs to. It is set at creation, and must match on an existing session."""
    user_id: str | None
    """The user that the session belongs to, within its tenant. It must match on an existing session."""
    context: Mapping[str, object] | None
    """Trusted JSON for `ctx.context`. It replaces the stored context, and is never sent to HTTP clients."""
    state: object
    """A state, or some of its keys, to set before the run."""
    metadata: Mapping[str, object] | None
    """Keys to add to the session's metadata, for filtering lists."""
    on_pending: OnPending
    """What a message to a paused session does: `"cancel"` closes the pending calls, and `"reject"` raises."""
    idempotency_key: str | None
    """Makes the call safe to repeat: the same key on the same session returns the first call's run."""
    transaction: object
    """A SQLAlchemy, psycopg or Django transaction. The run exists if and only if that commits."""


class SendOptions(TypedDict, total=False):
    """The keywords of `send`. Those that `EntryOptions` also has are described there."""

    mode: SendMode
    """When a busy session reads it: `"steer"` before the model's next request, `"queue"` when the turn ends."""
    at: datetime | timedelta | None
    """Makes the message a timer, which arrives at this time or after this long."""
    key: str | None
    """A name for the message. The message replaces any that is still waiting under the same name."""
    unless_message: bool
    """Withdraw this timer if another message arrives first."""
    author: str | None
    """Who wrote the message. The model and the session's readers are shown this."""
    tenant_id: str | None
    user_id: str | None
    context: Mapping[str, object] | None
    metadata: Mapping[str, object] | None
    idempotency_key: str | None
    transaction: object


class Helix:
    """Runs agents durably on a Postgres database. Use it as an async context manager.

    Args:
        database_url: A Postgres URL, a SQLAlchemy URL or a libpq string.
        agents: The agents that may be started. For one that only other processes run, give just its name.
        credentials: A sync or async function that gives each new connection its password, or its
            `(user, password)`, in place of the URL's.
        schema: The schema that `helix-dbos migrate` made.
        limits: The largest writes accepted.
        max_result_bytes: The largest result of a client tool, or payload of a signal. By default 1 MB, or
            `max_state_bytes` if that is lower.
        deps: Any object, such as the app's API clients. Tools get it as `ctx.deps`.
        session_factory: Makes `ctx.db`, such as the app's `async_sessionmaker` on the same database.
        worker: If false, this process starts, answers and reads runs, but executes none.
        max_concurrent_runs: How many root runs this process executes at once. The rest wait in the database,
            where any replica can take them.
        max_parallel_calls: How many calls of one reply run at once. By default 32, or fewer if the state
            is large. The rest take turns.
        max_depth: How deep children may nest.
        pool_size: Connections for the store, and as many again for transactional tools.
        database_timeout: Seconds after which a silent statement counts as a lost connection.
        failover_after: Seconds without a heartbeat after which other replicas take this one's runs.
        hung_after: Seconds for which the event loop may be blocked before the heartbeat stops.
        drain_timeout: Seconds that runs get at shutdown, before they are handed over.
        retention: How long a finished run's chunks and DBOS rows are kept. `None` keeps them.
        trace_content: Put messages, arguments and results on OpenTelemetry spans.
        prices: A `Price` for each model name. These add to the prices of genai-prices, and override them.
    """

    def __init__(
        self,
        database_url: DatabaseUrl,
        *,
        agents: Sequence[Agent[Any, Any] | str] = (),
        credentials: Credentials | None = None,
        schema: str = "helix",
        limits: StoreLimits = _NO_LIMITS,
        max_result_bytes: int | None = None,
        deps: object = None,
        session_factory: "Callable[[], AsyncSession] | None" = None,
        worker: bool = True,
        max_concurrent_runs: int = 256,
        max_parallel_calls: int | None = None,
        max_depth: int = 5,
        pool_size: int = 10,
        database_timeout: float = 15.0,
        failover_after: float = 8.0,
        hung_after: float = 60.0,
        drain_timeout: float = 10.0,
        retention: timedelta | None = timedelta(days=1),
        trace_content: bool = False,
        prices: Mapping[str, Price] | None = None,
    ) -> None:
        self._catalog = Catalog(agents, worker=worker)
        self._settings = Settings(
            login=Login(conninfo_of(database_url), credentials),
            schema=schema,
            limits=limits,
            max_result_bytes=max_result_bytes,
            deps=deps,
            session_factory=session_factory,
            worker=worker,
            max_concurrent_runs=max_concurrent_runs,
            max_parallel_calls=max_parallel_calls,
            max_depth=max_depth,
            pool_size=pool_size,
            database_timeout=database_timeout,
            failover_after=failover_after,
            hung_after=hung_after,
            drain_timeout=drain_timeout,
            retention=retention,
            trace_content=trace_content,
            prices=Prices(prices),
        )
        self._open: Runtime | None = None
        self._lifetime: AsyncExitStack | None = None

    async def __aenter__(self) -> Self:
        if self._lifetime is not None:
            raise SetupError("This Helix is already open.")
        self._lifetime = AsyncExitStack()
        try:
            self._open = await self._lifetime.enter_async_context(open_runtime(self._settings, self._catalog))
        except TransportError as error:  # The database went away after it had passed its checks.
            raise SetupError(f"Helix could not open. {error}", retryable=True) from error
        finally:
            if self._open is None:
                self._lifetime = None
        return self

    async def __aexit__(self, *exception: object) -> None:
        try:
            if self._lifetime is not None:
                await self._lifetime.aclose()
        finally:
            self._open = self._lifetime = None

    @property
    def _runtime(self) -> Runtime:
        if self._open is None:
            raise SetupError(
                "This Helix is not open. Use it in `async with`, for example in the app's lifespan."
            )
        if asyncio._get_running_loop() not in (None, self._open.loop):
            raise SetupError(
                "This Helix is open on another event loop. Use it there, or through helix.blocking(). "
                "If this is a DBOS workflow, call DBOS.launch() on Helix's loop."
            )
        return self._open

    @property
    def _service(self) -> Service:
        return self._runtime.service

    @overload
    async def start(
        self,
        agent: Agent[State, Output],
        message: UserInput,
        *,
        session_id: str | None = None,
        **options: Unpack[EntryOptions],
    ) -> Run[State, Output]: ...
    @overload
    async def start(
        self,
        agent: str,
        message: UserInput,
        *,
        session_id: str | None = None,
        **options: Unpack[EntryOptions],
    ) -> Run: ...
    async def start(
        self,
        agent: Agent[Any, Any] | str,
        message: UserInput,
        *,
        session_id: str | None = None,
        **options: Unpack[EntryOptions],
    ) -> Run:
        """Begin a turn, creating the session if it is new. Returns once the message is stored."""
        return await self._enter(
            "start", session_id, options, agent=self._catalog.name_of(agent), message=message
        )

    @overload
    async def run(
        self,
        agent: Agent[State, Output],
        message: UserInput,
        *,
        session_id: str | None = None,
        **options: Unpack[EntryOptions],
    ) -> RunResult[State, Output]: ...
    @overload
    async def run(
        self,
        agent: str,
        message: UserInput,
        *,
        session_id: str | None = None,
        **options: Unpack[EntryOptions],
    ) -> RunResult: ...
    async def run(
        self,
        agent: Agent[Any, Any] | str,
        message: UserInput,
        *,
        session_id: str | None = None,
        **options: Unpack[EntryOptions],
    ) -> RunResult:
        """`start`, and then wait for the result. A failed run is a result, not an exception."""
        if options.get("transaction") is not None:
            raise InvalidInputError(
                "run(transaction=) would wait for ever, as the run cannot begin until that commits. "
                "Use start(), commit, and then await the result."
            )
        return await (await self.start(agent, message, session_id=session_id, **options)).result()

    async def resume(
        self, session_id: str, message: UserInput | None = None, **options: Unpack[EntryOptions]
    ) -> Run:
        """Continue a session from where it stopped. With a `message`, begin its next turn instead."""
        return await self._enter("resume", session_id, options, message=message)

    async def retry(self, session_id: str, **options: Unpack[EntryOptions]) -> Run:
        """Rewind a failed turn to its last good checkpoint, and go on from there."""
        return await self._enter("retry", session_id, options)

    async def _enter(self, kind: Any, session_id: str | None, options: EntryOptions, **more: Any) -> Run:
        given = _checked_options(kind, options, EntryOptions) | more
        transaction = self._service.entries.join(given.pop("transaction", None))
        started = await self._service.entries.enter(Entry.of(kind, session_id, **given), transaction)
        return Run(started.session_id, started.run_id, self)

    @overload
    async def send(
        self,
        agent: Agent[State, Output],
        message: UserInput,
        *,
        session_id: str,
        **options: Unpack[SendOptions],
    ) -> Sent[State, Output]: ...
    @overload
    async def send(
        self, agent: str, message: UserInput, *, session_id: str, **options: Unpack[SendOptions]
    ) -> Sent: ...
    async def send(
        self,
        agent: Agent[Any, Any] | str,
        message: UserInput,
        *,
        session_id: str,
        **options: Unpack[SendOptions],
    ) -> Sent:
        """Send a message to a session, whether it is new, idle or busy. Returns once the message is stored."""
        given = _checked_options("send", options, SendOptions)
        tenant_id, user_id = given.pop("tenant_id", None), given.pop("user_id", None)
        transaction = self._service.entries.join(given.pop("transaction", None))
        message_id = await self._service.mail.post(
            session_id,
            Mail.to_send(message, **given),
            agent=self._catalog.name_of(agent),
            tenant_id=tenant_id,
            user_id=user_id,
            transaction=transaction,
        )
        return Sent(session_id, message_id, self._result_of_message)

    async def _result_of_message(self, session_id: str, message_id: str, timeout: float | None) -> RunResult:
        return await self._service.mail.result(session_id, message_id, timeout)

    async def append(
        self,
        session_id: str,
        message: UserInput,
        *,
        role: Literal["user", "assistant"] = "user",
        author: str | None = None,
        idempotency_key: str | None = None,
        transaction: object = None,
    ) -> str:
        """Add a message to the history without calling the model, and return the message's id.

        If a run is in progress, the message joins the history between two of its steps.
        """
        mail = Mail.to_append(message, role=role, author=author, idempotency_key=idempotency_key)
        return await self._service.mail.post(
            session_id, mail, transaction=self._service.entries.join(transaction)
        )

    @paged
    async def mailbox(
        self, session_id: str, *, cursor: str | None = None, limit: int = 100
    ) -> Page[WaitingMessage]:
        """A page of the messages and timers that wait to join the history, in the order sent."""
        return await self._service.lists.mailbox(session_id, cursor=cursor, limit=limit)

    async def withdraw(
        self, session_id: str, *, message_id: str | None = None, key: str | None = None
    ) -> bool:
        """Take a message out of the mailbox, by its id or its key. Returns whether it was still waiting."""
        return await self._service.mail.withdraw(session_id, message_id, key)

    async def signal(self, key: str, payload: object = None, *, transaction: object = None) -> bool:
        """Make `payload` the result of every call that waits for `key`, now or later.

        A key is signalled once. Returns false if it had been signalled already.
        """
        return await self._service.signals.give(key, payload, self._service.entries.join(transaction))

    @paged
    async def owed_results(
        self,
        *,
        parked: bool = False,
        tenant_id: str | None = None,
        agent: Agent[Any, Any] | str | None = None,
        session_id: str | None = None,
        cursor: str | None = None,
        limit: int = 100,
    ) -> Page[OwedResult]:
        """A page of the results that have not been delivered to `on_result` yet, oldest first.

        With `parked=True`, only those that have failed for so long that they are no longer tried.
        """
        return await self._service.lists.owed_results(
            parked=parked, cursor=cursor, limit=limit, tenant_id=tenant_id, agent=agent, id=session_id
        )

    async def redeliver(self, session_id: str | None = None, *, run_id: str | None = None) -> int:
        """Try to deliver parked results to `on_result` again, and return how many there were.

        By default that is all of them. `session_id` and `run_id` narrow it down.
        """
        return await self._service.sessions.redeliver(session_id, run_id)

    async def submit_tool_result(
        self, session_id: str, tool_call_id: str, *, result: object = UNSET, error: str | None = None
    ) -> AnswerResult:
        """Answer a client tool's call with its result, or with an error for the model to read."""
        return await self._answer(session_id, tool_call_id, Answer.outcome(result=result, error=error))

    async def approve(
        self,
        session_id: str,
        tool_call_id: str,
        *,
        by: str | None = None,
        arguments: Mapping[str, object] | None = None,
    ) -> AnswerResult:
        """Let a pending call run. The first answer wins; a later one is told `already_completed`.

        `arguments` gives new values for some of the model's arguments. The tool must list each one as `editable`.
        """
        return await self._answer(session_id, tool_call_id, Answer.decision(True, by=by, arguments=arguments))

    async def deny(
        self, session_id: str, tool_call_id: str, *, reason: str | None = None, by: str | None = None
    ) -> AnswerResult:
        """Refuse a pending call. The model is told, with the reason."""
        return await self._answer(session_id, tool_call_id, Answer.decision(False, reason=reason, by=by))

    async def _answer(self, session_id: str, tool_call_id: str, answer: Answer) -> AnswerResult:
        submitted = await self._service.answers.submit(session_id, tool_call_id, answer)
        if submitted.refusal is not None:
            raise submitted.refusal
        return submitted.result

    async def interrupt(self, session_id: str) -> None:
        """Stop the session's run and its children, keeping the text so far. The session can be resumed.

        Returns once the request is stored. To wait until the run has stopped, call `result`.
        """
        await self._service.stops.request(session_id, Stop("interrupt"))

    async def abort(self, session_id: str, reason: str | None = None) -> None:
        """Like `interrupt`, but the run fails with `framework_cancelled`."""
        await self._service.stops.request(session_id, Stop.abort(reason))

    async def fork(self, session_id: str, checkpoint_id: str, *, new_session_id: str | None = None) -> str:
        """Copy a session as it was at a checkpoint, and return the copy's id."""
        return await self._service.sessions.fork(session_id, checkpoint_id, new_session_id)

    async def compact(self, session_id: str) -> bool:
        """Summarise a session's older messages now. The session must have no run in progress.

        Returns false if a summary would not have made the model's request any smaller.
        """
        return await self._runtime.compaction.compact(session_id)

    async def delete(self, session_id: str) -> None:
        """Abort a session if it is running, and remove it with its children and their DBOS rows."""
        await self._service.sessions.delete(session_id)

    def export(
        self, *, session_id: str | None = None, user_id: str | None = None, tenant_id: str | None = None
    ) -> AsyncIterator[JsonObject]:
        """Yield all that is stored about a session, a user or a tenant: one JSON document for each session tree.

        For a user who has a tenant, give both ids. A `user_id` alone names a user who has no tenant.
        """
        return self._service.exports.documents(Subject.of(session_id, user_id, tenant_id))

    async def erase(
        self, *, session_id: str | None = None, user_id: str | None = None, tenant_id: str | None = None
    ) -> int:
        """Remove everything that `export` would yield, and return how many root sessions were removed.

        Runs in progress are aborted. The ledger keeps what was spent, but not the erased id. It is safe to repeat,
        so after an error call it again.
        """
        return await self._service.erasure.erase(Subject.of(session_id, user_id, tenant_id))

    async def result(
        self, session_id: str, *, run_id: str | None = None, timeout: float | None = None
    ) -> RunResult:
        """Wait until a run, by default the current one, completes, fails, pauses or is interrupted."""
        return await self._service.reads.result(session_id, run_id, timeout)

    async def stream(
        self,
        session_id: str,
        *,
        from_sequence: int | None = None,
        run_id: str | None = None,
        follow: bool = False,
    ) -> AsyncIterator[Chunk]:
        """Yield the chunks after `from_sequence`, or from the start of the current run, until that run ends.

        With `follow=True` the stream does not end. It yields a `RunEnded`, and goes on with each later run.
        """
        reads = self._service.reads
        if follow:
            opened = reads.follow(session_id, from_sequence=from_sequence, run_id=run_id)
        else:
            opened = chunks_of(await reads.frames(session_id, from_sequence=from_sequence, run_id=run_id))
        async with aclosing(opened) as chunks:
            async for chunk in chunks:
                yield chunk

    async def snapshot(self, session_id: str) -> Snapshot:
        """A session's status, history, state and pending calls, from one consistent read."""
        return await self._service.reads.snapshot(session_id)

    async def session(self, session_id: str) -> SessionInfo:
        """A session's summary: its agent, status, user and total usage."""
        return await self._service.lists.session(session_id)

    @paged
    async def messages(
        self, session_id: str, *, cursor: str | None = None, limit: int = 100
    ) -> Page[Message]:
        """A page of the history, oldest first. A page ends early once it holds 16 MB."""
        return await self._service.lists.messages(session_id, cursor=cursor, limit=limit)

    @paged
    async def files(self, session_id: str, *, cursor: str | None = None, limit: int = 100) -> Page[FileInfo]:
        """A page of the files that a session's tools wrote with `ctx.files.put`, in the order of their last writes."""
        return await self._service.lists.files(session_id, cursor=cursor, limit=limit)

    async def file(self, session_id: str, name: str) -> File:
        """One of the files that `files` lists, with its bytes."""
        return await self._service.files.named(session_id, name)

    @paged
    async def checkpoints(
        self, session_id: str, *, cursor: str | None = None, limit: int = 100
    ) -> Page[Checkpoint]:
        """A page of the points from which a session can be forked, oldest first."""
        return await self._service.lists.checkpoints(session_id, cursor=cursor, limit=limit)

    @paged
    async def runs(self, session_id: str, *, cursor: str | None = None, limit: int = 100) -> Page[RunInfo]:
        """A page of a session's runs, oldest first."""
        return await self._service.lists.runs(session_id, cursor=cursor, limit=limit)

    @paged
    async def sessions(
        self,
        *,
        tenant_id: str | None = None,
        user_id: str | None = None,
        agent: Agent[Any, Any] | str | None = None,
        status: Status | None = None,
        metadata: Mapping[str, object] | None = None,
        context: Mapping[str, object] | None = None,
        parent_session_id: str | None = None,
        cursor: str | None = None,
        limit: int = 100,
    ) -> Page[SessionInfo]:
        """A page of root sessions, or of one session's children, newest first.

        `metadata` matches the sessions whose metadata contains the given JSON, and so does `context`.
        """
        return await self._service.lists.sessions(
            tenant_id=tenant_id,
            user_id=user_id,
            agent=agent,
            status=status,
            metadata=metadata,
            context=context,
            parent=parent_session_id,
            cursor=cursor,
            limit=limit,
        )

    async def counts(
        self,
        *,
        tenant_id: str | None = None,
        user_id: str | None = None,
        agent: Agent[Any, Any] | str | None = None,
        status: Status | None = None,
        metadata: Mapping[str, object] | None = None,
        context: Mapping[str, object] | None = None,
        parent_session_id: str | None = None,
    ) -> dict[Status, int]:
        """Count sessions by status. The filters are those of `sessions`."""
        filters = {"user_id": user_id, "agent": agent, "metadata": metadata, "context": context}
        return await self._service.lists.counts(
            **filters, tenant_id=tenant_id, status=status, parent=parent_session_id
        )

    async def spend(
        self,
        *,
        since: date | None = None,
        until: date | None = None,
        tenant_id: str | None = None,
        user_id: str | None = None,
        agent: Agent[Any, Any] | str | None = None,
        group_by: Sequence[SpendKey] = (),
    ) -> list[Spend]:
        """What model requests used and cost, from `since` up to but not including `until`.

        There is one row for each group, sorted by the keys in `group_by`. With no `group_by`, one row has the total.
        A time is an aware `datetime`, or a `date`, which stands for its midnight in UTC.
        """
        return await self._service.spending.totals(
            since=since, until=until, group_by=group_by, tenant_id=tenant_id, user_id=user_id, agent=agent
        )

    @paged
    async def pending(
        self,
        *,
        tenant_id: str | None = None,
        user_id: str | None = None,
        agent: Agent[Any, Any] | str | None = None,
        kind: PendingKind | None = None,
        metadata: Mapping[str, object] | None = None,
        context: Mapping[str, object] | None = None,
        session_id: str | None = None,
        cursor: str | None = None,
        limit: int = 100,
    ) -> Page[PendingCall]:
        """A page of the calls that wait for an answer, oldest first: an approvals inbox."""
        filters = {"user_id": user_id, "agent": agent, "metadata": metadata, "context": context}
        return await self._service.lists.pending(
            cursor=cursor, limit=limit, **filters, tenant_id=tenant_id, kind=kind, id=session_id
        )

    async def schedule(
        self,
        name: str,
        agent: Agent[Any, Any] | str,
        message: UserInput,
        *,
        cron: str,
        timezone: str = "UTC",
        session_id: str | None = None,
        tenant_id: str | None = None,
        user_id: str | None = None,
        context: Mapping[str, object] | None = None,
        metadata: Mapping[str, object] | None = None,
    ) -> Schedule:
        """Send an agent a message at each tick of `cron`.

        Each tick begins a new session, unless you give a `session_id` for all of them to go to. This replaces any
        schedule of the same name, so it is safe to call at every start-up.
        """
        options: JsonObject = {
            "tenant_id": tenant_id,
            "user_id": user_id,
            "context": context,
            "metadata": metadata,
        }
        entry = Entry.of("start", session_id, agent=self._catalog.name_of(agent), message=message, **options)
        return await self._service.schedules.put(name, entry, cron=cron, timezone=timezone)

    async def unschedule(self, name: str) -> bool:
        """Remove a schedule, and return whether there was one. A tick that has begun goes on."""
        return await self._service.schedules.remove(name)

    @paged
    async def schedules(
        self, *, tenant_id: str | None = None, cursor: str | None = None, limit: int = 100
    ) -> Page[Schedule]:
        """A page of the schedules, oldest first."""
        return await self._service.schedules.page(tenant_id=tenant_id, cursor=cursor, limit=limit)

    async def health(self) -> Health:
        """Whether this process can take and run work now. It never raises, so it suits a readiness probe."""
        return await self._open.health.run() if self._open else Health(False, "Helix is not open.")

    def asgi(
        self,
        *,
        authenticate: Authenticate | None = None,
        authorize: Authorize | None = None,
        allow_unauthenticated: bool = False,
        chat_agent: Agent[Any, Any] | str | None = None,
        on_pending: OnPending = "cancel",
        on_busy: OnBusy = "reject",
        allow_state: bool = False,
        allow_file_urls: bool = False,
        max_body_bytes: int = 10 * 1024 * 1024,
        max_metadata_bytes: int = 64 * 1024,
        heartbeat: float = 15.0,
    ) -> "ASGIApp":
        """The HTTP routes, to mount in FastAPI or Starlette, or to serve alone.

        Args:
            authenticate: Returns a request's user id or `Principal`, or `None` for a 401.
            authorize: Decides each `Access`. By default users may do anything to their own sessions only.
            allow_unauthenticated: Serve without `authenticate`.
            chat_agent: The agent behind `/chat`. If there is only one agent, that is the default.
            on_pending: Whether a message to a paused session closes its pending calls, or is a 409.
            on_busy: Whether a message to `/chat` during a run is a 409, waits for the turn's end, or steers the run.
            allow_state: Let callers set `state` in `/start`.
            allow_file_urls: Let callers attach files by URL, which this server or the provider then fetches.
            max_body_bytes: The largest request body.
            max_metadata_bytes: The largest `metadata` that `/start` takes.
            heartbeat: Seconds between the comments that keep a quiet stream open.
        """
        from helix_dbos.server import build_app

        return build_app(
            lambda: self._service,
            self._catalog,
            self._open_for_app,
            authenticate=authenticate,
            authorize=authorize,
            allow_unauthenticated=allow_unauthenticated,
            chat_agent=chat_agent,
            on_pending=on_pending,
            on_busy=on_busy,
            allow_state=allow_state,
            allow_file_urls=allow_file_urls,
            max_body_bytes=max_body_bytes,
            max_metadata_bytes=max_metadata_bytes,
            heartbeat=heartbeat,
        )

    @asynccontextmanager
    async def _open_for_app(self, app: object) -> AsyncIterator[None]:
        """The lifespan of `asgi()`. It runs only if that app is served alone, since a mounted app gets no lifespan."""
        async with self if self._open is None else nullcontext():
            yield

    def inspector(self, *, authorize: "Callable[[Request], str | Awaitable[str | None] | None]") -> "ASGIApp":
        """A page for operators that shows every session, to mount in an app.

        `authorize` returns the operator's name, which is recorded with their approvals, or `None` to refuse.
        """
        from helix_dbos.server.inspector import build_inspector

        return build_inspector(lambda: self._service, self._catalog, authorize=authorize)

    def blocking(self) -> "BlockingHelix":
        """The same verbs for sync code, such as Django and Flask.

        Use the result in a `with` block, or keep it for the life of the process.
        """
        from helix_dbos.blocking import BlockingHelix

        return BlockingHelix(self)


def _checked_options(verb: str, options: Mapping[str, object], known: type) -> JsonObject:
    if unknown := options.keys() - known.__annotations__.keys():
        raise InvalidInputError(f"{verb}() has no option '{min(unknown)}'.")
    return dict(options)
