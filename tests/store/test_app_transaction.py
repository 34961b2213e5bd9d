"""`transaction=`: a run exists if and only if the app's transaction commits."""

import asyncio
import inspect
from contextlib import asynccontextmanager
from contextvars import ContextVar

import psycopg
import pytest
from psycopg.rows import dict_row
from sqlalchemy import create_engine, text
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from helix_dbos import (
    Agent,
    AgentAlreadyRunningError,
    CommitNotAppliedError,
    Helix,
    InvalidInputError,
    NotFoundError,
    ToolContext,
    TransportError,
    tool,
)
from helix_dbos.testing import Reply, ScriptedModel
from tests.support.agents import agent_calling, history
from tests.support.operating import Gate, column, echo, sql
from tests.support.waiting import eventually

AWKWARD = "50% of :name, %(x)s, $1 and {schema}'s \x00"


def with_driver(url, driver):
    return url.replace("postgresql://", f"postgresql+{driver}://")


async def done(value):
    return await value if inspect.isawaitable(value) else value


@asynccontextmanager
async def connect(kind, url):
    """The app's connection or session, and how to write a statement for it."""
    library, _, flavour = kind.partition("-")
    if library == "psycopg":
        connection = psycopg.AsyncConnection if flavour == "async" else psycopg.Connection
        app, engine = await done(connection.connect(url, row_factory=dict_row)), None
    elif library == "sync":
        engine = create_engine(with_driver(url, "psycopg"))
        app = Session(engine) if flavour == "session" else engine.connect()
    else:
        engine = create_async_engine(with_driver(url, "asyncpg" if library == "asyncpg" else "psycopg"))
        app = AsyncSession(engine) if flavour == "session" else await engine.connect()
    try:
        yield app, text if engine else str
    finally:
        await done(app.close())
        await done(engine and engine.dispose())


KINDS = [
    "psycopg-sync",
    "psycopg-async",
    *(
        f"{library}-{flavour}"
        for library in ("sync", "async", "asyncpg")
        for flavour in ("session", "connection")
    ),
]


async def test_every_kind_of_transaction_decides_whether_the_run_exists(url, subtests):
    failures = set()

    def fail_once(messages):
        if messages[-1].text not in failures:
            failures.add(messages[-1].text)
            raise RuntimeError("once")
        return Reply("recovered")

    sql(url, "CREATE TABLE orders (kind text)")
    gate, flaky = Gate(), Agent("flaky", model=ScriptedModel(fail_once))
    async with Helix(url, agents=[echo(), gate.agent, flaky], drain_timeout=0) as helix:
        await helix.start(gate.agent, "go", session_id="busy")
        for kind in KINDS:
            with subtests.test(kind):
                async with connect(kind, url) as (app, statement):
                    await check_transaction(
                        helix, kind, app, statement(f"INSERT INTO orders VALUES ('{kind}')")
                    )
    assert sorted(column(url, "SELECT kind FROM orders")) == sorted(KINDS)


async def check_transaction(helix, name, app, order):
    await done(app.execute(order))
    await helix.start("echo", "never", session_id=name, transaction=app)
    await done(app.rollback())
    with pytest.raises(NotFoundError):
        await helix.session(name)

    await done(app.execute(order))
    with pytest.raises(AgentAlreadyRunningError):
        await helix.start("gated", "again", session_id="busy", transaction=app)
    options = {"session_id": name, "idempotency_key": "k", "metadata": {"note": AWKWARD}, "transaction": app}
    run = await helix.start("echo", AWKWARD, **options)
    assert await helix.start("echo", AWKWARD, **options) == run
    with pytest.raises(NotFoundError):
        await helix.session(name)
    await done(app.commit())
    assert (await run.result()).text == f"echo {AWKWARD}"

    failed = await helix.run("flaky", name)
    runs = [
        await helix.resume(name, "two", transaction=app),
        await helix.retry(failed.session_id, transaction=app),
    ]
    await done(app.commit())
    assert [(await run.result()).text for run in runs] == ["echo two", "recovered"]
    assert len(await history(helix, name)) == 4


async def test_a_refusal_spares_the_entries_gathered_beside_it(url, web):
    await web.start("echo", "hi", session_id="busy")
    for kind in KINDS:
        async with connect(kind, url) as (app, _):
            first, refused, last = await asyncio.gather(
                *(web.start("echo", "hi", session_id=name, transaction=app) for name in (kind, "busy", None)),
                return_exceptions=True,
            )
            await done(app.commit())
        assert isinstance(refused, AgentAlreadyRunningError)
        for run in (first, last):
            assert (await web.session(run.session_id)).status == "queued"


@pytest.mark.parametrize("kind", ["sync-session", "sync-connection", "async-session", "async-connection"])
async def test_sqlalchemys_transaction_objects_are_joined(url, web, kind):
    async with connect(kind, url) as (app, _):
        for ending in ("rollback", "commit"):
            transaction = await done(app.begin())
            await web.start("echo", "hi", session_id=ending, transaction=transaction)
            await done(getattr(transaction, ending)())
    assert [session.session_id for session in await web.sessions()] == ["commit"]


async def test_a_transaction_that_can_never_take_the_entry_is_told_why(url, web):
    with psycopg.connect(url) as app:
        app.read_only = True
        with pytest.raises(InvalidInputError, match="read-only"):
            await web.start("echo", "hi", transaction=app)
    with psycopg.connect(url, dbname="postgres") as app:
        with pytest.raises(InvalidInputError, match="same database"):
            await web.start("echo", "hi", transaction=app)
        assert app.execute("SELECT 1").fetchone() == (1,)
    with psycopg.connect(url) as app:
        app.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        app.execute("SELECT 1")
        await web.start("echo", "first", session_id="s")
        with pytest.raises(CommitNotAppliedError, match="Roll it back"):
            await web.start("echo", "second", session_id="s", transaction=app)


async def test_what_is_no_open_transaction_is_refused(url, web):
    with psycopg.connect(url, autocommit=True) as app:
        with pytest.raises(InvalidInputError, match="autocommit"):
            await web.start("echo", "hi", transaction=app)
        with pytest.raises(InvalidInputError, match="wait for ever"), app.transaction() as transaction:
            await web.run("echo", "hi", transaction=transaction)
    with psycopg.connect(url) as app:
        with pytest.raises(psycopg.errors.DivisionByZero):
            app.execute("SELECT 1 / 0")
        with pytest.raises(InvalidInputError, match="already failed"):
            await web.start("echo", "hi", transaction=app)
    with pytest.raises(InvalidInputError, match="not str"):
        await web.start("echo", "hi", transaction=url)
    assert (await web.sessions()).items == []


async def test_of_two_transactions_on_one_session_the_later_is_refused_and_stays_usable(url, web):
    with psycopg.connect(url) as first, psycopg.connect(url) as second:
        await web.start("echo", "first", session_id="s", transaction=first)
        rival = asyncio.create_task(web.start("echo", "second", session_id="s", transaction=second))
        await eventually(
            lambda: sql(url, "SELECT 1 FROM pg_locks WHERE pid = %s AND NOT granted", second.info.backend_pid)
        )
        first.commit()
        with pytest.raises(AgentAlreadyRunningError):
            await rival
        assert second.execute("SELECT 1").fetchone() == (1,)
    assert [message.text for message in await history(web, "s")] == ["first"]


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
async def test_a_transactional_tool_uses_the_apps_session_factory(url, driver):
    @tool(transactional=True)
    async def order(ctx: ToolContext) -> str:
        """Order."""
        await ctx.db.execute(text("INSERT INTO orders VALUES (:by)"), {"by": ctx.db.info["made_by"]})
        if ctx.session_id == "fails":
            raise ValueError("out of stock")
        return "ordered"

    sql(url, "CREATE TABLE orders (made_by text)")
    engine = create_async_engine(with_driver(url, driver))
    agent = agent_calling("order", tools=[order])
    async with Helix(
        url, agents=[agent], session_factory=async_sessionmaker(engine, info={"made_by": "app"})
    ) as helix:
        for session_id in ("works", "fails"):
            assert (await helix.run(agent, "go", session_id=session_id)).text == "done"
    assert engine.pool.checkedout() == 0
    await engine.dispose()
    assert column(url, "SELECT made_by FROM orders") == ["app"]


async def test_a_session_that_finds_its_engine_in_the_callers_context_is_joined(url, web):
    """Flask-SQLAlchemy's `db.session` is one."""
    current = ContextVar("engine")

    class Routed(Session):
        def get_bind(self, *_, **__):
            return current.get()

    with pytest.raises(InvalidInputError, match="LookupError"):
        await web.start("echo", "hi", transaction=Routed())

    current.set(create_engine(with_driver(url, "psycopg")))
    session = scoped_session(sessionmaker(class_=Routed), scopefunc=current.get)
    await web.start("echo", "hi", session_id="async", transaction=session)
    await asyncio.to_thread(web.blocking().start, "echo", "hi", session_id="sync", transaction=session)
    session.commit()
    current.get().dispose()
    assert {session.session_id for session in await web.sessions()} == {"async", "sync"}


@pytest.mark.parametrize("kind", KINDS)
async def test_a_connection_that_was_lost_is_a_retryable_error(url, web, kind):
    async with connect(kind, url) as (app, statement):
        await done(app.execute(statement("SET application_name = 'doomed'")))
        sql(
            url,
            "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity "
            "WHERE datname = current_database() AND application_name = 'doomed'",
        )
        with pytest.raises(TransportError):
            await web.start("echo", "hi", transaction=app)
