import asyncio
from datetime import timedelta

import psycopg
import pytest
from sqlalchemy import text

from helix_dbos import InvalidInputError, StateSizeExceededError, ToolContext, WaitFor, remote_agent, tool
from helix_dbos.runtime.service import signals
from tests.support.agents import tool_rows
from tests.support.scripts import ask, error_of, has_status, obedient, plan, results
from tests.support.serving import serving
from tests.support.waiting import eventually


class Till:
    def __init__(self):
        self.ran = []

        async def wait(ctx: ToolContext, key: str, timeout: float | None = None) -> WaitFor:
            self.ran.append(key)
            ctx.state.setdefault("asked", []).append(key)
            return WaitFor(key, timeout)

        async def charge(ctx: ToolContext, key: str) -> WaitFor:
            await ctx.db.execute(text("INSERT INTO charges VALUES (:key)"), {"key": key})
            return WaitFor(key, timedelta(days=1))

        approved = tool(wait, name="approved", requires_approval=True)
        tools = [wait, approved, tool(charge, transactional=True), tool(wait, name="last", sequential=True)]
        self.child = obedient("child", tools=tools)
        self.agent = obedient("till", tools=[*tools, self.child.as_tool()])


def waits(key, name="wait", **more):
    return name, {"key": key, **more}


@pytest.fixture
def till():
    return Till()


@pytest.fixture
async def helix(serve, till):
    return await serve(till.agent)


async def test_a_wait_is_rows_with_the_tools_writes_and_the_payload_is_its_result(app, web, till, sql):
    sql("CREATE TABLE charges (key text)")
    async with app(agents=[till.agent]) as first:
        paused = await first.run("till", plan([waits("a"), waits("b", "charge")]), session_id="s")
        assert (await first.health()).runs == 0
    assert [(call.kind, call.signal_key) for call in paused.pending] == [("signal", "a"), ("signal", "b")]
    assert (paused.state, sql("SELECT * FROM charges")) == ({"asked": ["a"]}, [("b",)])
    assert await web.signal("a", {"paid": "\0"}) and await has_status(web, "s", "paused")
    assert await web.signal("b") and await has_status(web, "s", "queued")
    async with app(agents=[till.agent]):
        done = await web.result("s")
    assert await results(web, "s") == [{"paid": "\0"}, None]
    assert (done.state, till.ran, sql("SELECT * FROM charges")) == ({"asked": ["a"]}, ["a"], [("b",)])


async def test_the_first_payload_wins_and_every_call_gets_it_early_or_late(helix, web):
    names = [f"s{n}" for n in range(20)]
    for name in names:
        await helix.run("till", plan(waits("k")), session_id=name)
    won = await asyncio.gather(helix.signal("k", 0), web.signal("k", 1))
    assert sorted(won) == [False, True]
    late = await helix.run("till", plan(waits("k")), session_id="late")
    assert (late.status, late.state) == ("completed", {"asked": ["k"]})
    for name in [*names, "late"]:
        assert await eventually(lambda name=name: results(web, name)) == [won.index(True)]


async def test_no_signal_is_missed_however_it_races_with_the_pause(helix, web):
    async def race(n):
        await helix.start("till", plan(waits(f"k{n}")), session_id=f"s{n}")
        await asyncio.sleep(n * 0.004)
        await web.signal(f"k{n}", n)
        return await eventually(lambda: results(web, f"s{n}"))

    assert await asyncio.gather(*map(race, range(30))) == [[n] for n in range(30)]


async def test_the_next_run_exists_when_signal_returns_even_if_a_worker_is_announcing_the_key(
    app, web, till, url, monkeypatch
):
    monkeypatch.setattr(signals, "_LOCKED_SECONDS", None)
    async with app(agents=[till.agent]) as first:
        await first.run("till", plan(waits("k")), session_id="s")
    async with await psycopg.AsyncConnection.connect(url) as worker:
        await worker.execute("SELECT pg_advisory_xact_lock(hashtext('helix signal'), hashtext('k'))")
        assert await web.signal("k")
        assert (await web.session("s")).status == "queued"


async def test_signal_returns_while_the_app_has_the_session_locked_and_it_is_woken_later(
    helix, url, monkeypatch
):
    monkeypatch.setattr(signals, "_LOCKED_SECONDS", 0.01)
    await helix.run("till", plan(waits("k")), session_id="s")
    async with await psycopg.AsyncConnection.connect(url) as connection:
        await connection.execute("SELECT FROM helix.agent_sessions FOR UPDATE")
        assert await helix.signal("k", "here")
        assert (await helix.session("s")).status == "paused"
    assert await eventually(lambda: results(helix, "s")) == ["here"]


async def test_a_signal_in_a_transaction_counts_only_once_that_commits(helix, web, url):
    async with await psycopg.AsyncConnection.connect(url) as connection:
        await web.signal("k", "never", transaction=connection)
        await connection.rollback()
        assert await web.signal("k", "kept", transaction=connection)
        assert (await helix.run("till", plan(waits("k")), session_id="s")).status == "paused"
    assert await eventually(lambda: results(web, "s")) == ["kept"]


async def test_a_timeout_fails_the_call_and_keeps_its_writes(helix):
    await helix.run("till", plan(waits("k", timeout=0.1)), session_id="s")
    [row] = await eventually(lambda: tool_rows(helix, "s"))
    assert "timed out waiting for its signal" in error_of(row)[1]
    await helix.signal("k", "too late")
    assert (await helix.result("s")).state == {"asked": ["k"]} and await tool_rows(helix, "s") == [row]


@pytest.mark.parametrize(("came", "failed"), [("-2 hours", False), ("0", True)])
async def test_a_signal_wins_if_it_was_stored_in_time_however_late_it_is_noticed(
    app, web, till, sql, url, came, failed
):
    async with app(agents=[till.agent]) as first:
        await first.run("till", plan(waits("k", timeout=3600)), session_id="s")
    async with await psycopg.AsyncConnection.connect(url) as connection:
        await web.signal("k", "here", transaction=connection)
    sql("UPDATE helix.agent_pending SET expires_at = now() - interval '1 hour'")
    sql("UPDATE helix.agent_signals SET created_at = now() + %s::interval", came)
    async with app(agents=[till.agent]):
        [row] = await eventually(lambda: tool_rows(web, "s"))
    assert row.tool_result.failed == failed


async def test_an_approved_call_can_wait_and_keeps_its_approval(helix, till):
    [approval] = (await helix.run("till", plan(waits("k", "approved")), session_id="s")).pending
    await helix.approve("s", approval.tool_call_id, by="bo")
    [signal] = (await helix.result("s")).pending
    assert (await helix.approve("s", approval.tool_call_id)).status == "already_completed"
    with pytest.raises(InvalidInputError, match="waits for a signal"):
        await helix.submit_tool_result("s", signal.tool_call_id, result="forged")
    await helix.signal("k", "real")
    await helix.result("s")
    [row] = await tool_rows(helix, "s")
    assert (row.text, row.metadata["helixApproval"]["by"], till.ran) == ("real", "bo", ["k"])


async def test_a_retry_waits_again_and_does_not_run_the_tool_again(helix, till):
    await helix.run("till", plan([waits("a"), waits("b", "last")]), session_id="s")
    await helix.abort("s")
    assert [call.signal_key for call in (await (await helix.retry("s")).result()).pending] == ["a"]
    await helix.signal("b", 2)
    await helix.signal("a", 1)
    assert (await helix.result("s")).state == {"asked": ["a", "b"]}
    assert (await results(helix, "s"), till.ran) == ([1, 2], ["a", "b"])


async def test_a_sub_agents_wait_pauses_its_root(helix, web, till):
    paused = await helix.run("till", plan(ask("child", waits("k"))), session_id="s")
    assert [(call.kind, call.signal_key) for call in paused.pending] == [("signal", "k")]
    await web.signal("k", "here")
    assert ((await web.result("s")).text, till.ran) == ("done done here", ["k"])


async def test_a_remote_child_is_signalled_in_its_own_service(serve, till, lab_database_url):
    lab = await serve(till.child, url=lab_database_url)
    async with serving(lab.asgi(allow_unauthenticated=True)) as address:
        helix = await serve(obedient("root", tools=[remote_agent("child", address, description="Waits.")]))
        run = await helix.start("root", plan(ask("child", waits("k"))))
        await eventually(lambda: _pending(lab))
        await lab.signal("k", "there")
        assert (await run.result()).text == "done done there"


async def _pending(helix):
    return (await helix.pending(kind="signal")).items


async def test_a_signal_expires_with_the_retention(helix):
    await helix.signal("k", "old")
    await helix._runtime.retention.expire(timedelta())
    assert (await helix.run("till", plan(waits("k")))).status == "paused"


async def test_a_bad_key_timeout_or_payload_is_refused(serve, sql):
    web = await serve(worker=False, max_result_bytes=100)
    for arguments in (("",), (7,), ("k", 0), ("k", "soon")):
        with pytest.raises(InvalidInputError):
            WaitFor(*arguments)
    with pytest.raises(InvalidInputError, match="payload"):
        await web.signal("k", object())
    with pytest.raises(StateSizeExceededError, match="max_result_bytes"):
        await web.signal("k", "x" * 200)
    assert sql("SELECT * FROM helix.agent_signals") == []
