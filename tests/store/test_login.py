"""Credentials that change, and logins that Postgres refuses."""

import asyncio
import itertools
import threading
from datetime import timedelta

import pytest
from sqlalchemy import text

from helix_dbos import (
    CommitNotAppliedError,
    Helix,
    HelixError,
    InvalidInputError,
    QueueLimits,
    SetupError,
    ToolContext,
    migrate,
    tool,
)
from helix_dbos.store import login
from helix_dbos.store.location import parameters_of, url_of
from tests.support.agents import agent_calling, all_chunks, streamed_text, tool_rows
from tests.support.sql import changed, execute
from tests.support.waiting import eventually


class Role:
    """A login role whose password can be changed under its connections."""

    def __init__(self, name, url, admin_url):
        self.name, self.url, self.password = name, url, "secret"
        self.url_without_password = url_of({k: v for k, v in parameters_of(url).items() if k != "password"})
        self._admin_url = admin_url
        self._numbers = itertools.count()

    def alter(self, change):
        execute(self._admin_url, f"ALTER ROLE {self.name} {change}")

    def rotate(self):
        self.password = f"hunter{next(self._numbers)} /?@"
        self.alter(f"PASSWORD '{self.password}'")

    def disconnect(self):
        ending = "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE usename = %s"
        execute(self._admin_url, ending, [self.name])


@pytest.fixture
def role(make_role, helix_database_url):
    name, url = make_role(helix_database_url)
    migrate(helix_database_url, grant=name)
    return Role(name, url, helix_database_url)


@tool(transactional=True)
async def whoami(ctx: ToolContext) -> str:
    return await ctx.db.scalar(text("SELECT current_user"))


# Its queue makes each run wait for DBOS.
AGENT = agent_calling("whoami", tools=[whoami], queue=QueueLimits(concurrency=2))


async def turn(helix):
    """A run that needs every kind of connection. Returns the role that its tool had."""
    result = await helix.run(AGENT, "go")
    assert streamed_text(await all_chunks(helix, result.session_id), result.session_id) == "done"
    [row] = await tool_rows(helix, result.session_id)
    return row.text


async def beats_again(sql):
    [(before,)] = sql("SELECT max(alive_until) FROM helix.agent_replicas")
    await eventually(lambda: sql("SELECT 1 FROM helix.agent_replicas WHERE alive_until > %s", before))


@pytest.mark.parametrize("kind", ["sync", "async", "pair"])
async def test_every_connection_takes_the_password_of_the_moment(role, serve, sql, kind):
    loop = asyncio.get_running_loop()

    async def on_the_apps_loop():
        assert asyncio.get_running_loop() is loop
        return role.password

    url, credentials = {
        "sync": (role.url_without_password, lambda: role.password),
        "async": (role.url_without_password, on_the_apps_loop),
        "pair": (changed(role.url, user="nobody", password="stale"), lambda: (role.name, role.password)),
    }[kind]
    helix = await serve(AGENT, url=url, credentials=credentials)
    assert await turn(helix) == role.name
    role.rotate()
    role.disconnect()
    await beats_again(sql)
    assert await turn(helix) == role.name
    assert (await helix.health()).ok


async def test_a_process_that_is_no_worker_uses_the_function_for_dbos_too(role, sql):
    options = {"credentials": lambda: role.password, "agents": [AGENT]}
    async with Helix(role.url_without_password, **options) as helix:
        await turn(helix)
    async with Helix(role.url_without_password, worker=False, **options) as web:
        assert (await web._runtime.retention.prune(timedelta())).sessions == 1
    assert sql("SELECT * FROM helix.workflow_status") == []


async def failure_of(work):
    with pytest.raises(HelixError) as failure:
        await work
    return failure.value


@pytest.mark.parametrize(
    ("change", "undo", "cause"),
    [
        ("PASSWORD 'other'", "PASSWORD 'secret'", "authentication failed. Correct the credentials"),
        ("NOLOGIN", "LOGIN", "authentication failed"),
        ("CONNECTION LIMIT 0", "CONNECTION LIMIT -1", "no connection to spare"),
    ],
)
async def test_a_login_refused_after_start_up_is_named_until_it_is_let_in(
    role, serve, caplog, change, undo, cause
):
    helix = await serve(url=role.url, worker=False, database_timeout=7)
    role.alter(change)
    role.disconnect()
    health, read, write = await asyncio.gather(
        helix.health(), failure_of(helix.sessions()), failure_of(helix.start("agent", "go"))
    )
    assert [cause in said for said in (health.problem, read.message, write.message)] == [True] * 3
    assert isinstance(write, CommitNotAppliedError) and read.retryable and role.name not in read.message
    assert caplog.text.count("A new database connection was refused") == 1
    role.alter(undo)

    async def healthy():
        return (await helix.health()).ok

    await eventually(healthy)


async def test_a_run_waits_while_the_function_fails_and_then_goes_on(role, serve):
    sealed, calls = False, []

    def credentials():
        if sealed:
            raise PermissionError("the vault is sealed")
        return role.password

    async def seal():
        nonlocal sealed
        calls.append("seal")
        sealed = True
        role.disconnect()

    agent = agent_calling("seal", tools=[seal])
    helix = await serve(agent, url=role.url_without_password, credentials=credentials)
    run = await helix.start(agent, "go")

    async def named():
        return "function for the database credentials failed" in ((await helix.health()).problem or "")

    await eventually(named)
    sealed = False
    assert ((await run.result()).text, calls) == ("done", ["seal"])


async def test_health_names_the_cause_when_only_the_heartbeat_cannot_connect(role, serve, sql):
    passwords = [role.password]
    helix = await serve(url=role.url_without_password, credentials=lambda: passwords[-1], failover_after=2)
    passwords.append("expired")
    beating = "usename = %s AND query LIKE '%%first_release_alive%%'"
    sql(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {beating}", role.name)

    async def named():
        problem = (await helix.health()).problem or ""
        return "lapsed" in problem and "authentication failed" in problem

    await eventually(named)


def sealed_vault():
    raise PermissionError("the vault is sealed")


@pytest.mark.parametrize(
    ("credentials", "cause"),
    [
        (sealed_vault, "credentials function raised PermissionError: the vault is sealed"),
        (lambda: None, "must return a password or a (user, password) pair, not NoneType"),
        (lambda: {"password": "hunter2"}, "not dict"),
        (lambda: "hunter2", "Check the user and the password that the credentials function gives"),
    ],
)
async def test_a_function_that_cannot_log_in_is_named_at_start_up(role, serve, credentials, cause, caplog):
    error = await failure_of(serve(url=role.url, credentials=credentials))
    assert isinstance(error, SetupError) and cause in error.message
    assert "hunter2" not in error.message + caplog.text


async def test_a_login_may_take_longer_than_a_heartbeat(role, serve):
    async def slowly():
        await asyncio.sleep(1.2)
        return role.password

    assert await turn(await serve(AGENT, url=role.url_without_password, credentials=slowly)) == role.name


async def test_a_function_that_hangs_is_given_up(role, serve, monkeypatch):
    monkeypatch.setattr(login, "CREDENTIALS_SECONDS", 0.05)
    released = threading.Event()
    error = await failure_of(serve(url=role.url, credentials=released.wait))
    released.set()
    assert "did not answer within" in error.message and error.retryable


async def test_a_full_server_is_not_taken_for_a_bad_password_at_start_up(role, serve):
    role.alter("CONNECTION LIMIT 0")
    error = await failure_of(serve(url=role.url))
    assert "too many connections" in error.message and "password" not in error.message and error.retryable


@pytest.mark.parametrize("credentials", ["hunter2", ("user", "hunter2"), lambda host: ""])
def test_credentials_that_are_not_such_a_function_are_refused_unshown(credentials):
    with pytest.raises(InvalidInputError, match="function of no arguments") as refusal:
        Helix("postgresql://nobody@127.0.0.1/unused", credentials=credentials)
    assert "hunter2" not in refusal.value.message


async def test_a_url_with_another_clients_options_migrates_and_runs(empty_database_url, serve):
    url = f"{empty_database_url}{'&' if '?' in empty_database_url else '?'}pgbouncer=true&connection_limit=1"
    migrate(url)
    assert await turn(await serve(AGENT, url=url)) == parameters_of(empty_database_url)["user"]
