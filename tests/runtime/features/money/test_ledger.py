"""Every billed request is in the ledger, once."""

import asyncio
import subprocess
import sys
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal, localcontext

import pytest

from helix_dbos import (
    Agent,
    Budget,
    Guard,
    Helix,
    Hooks,
    InvalidInputError,
    Price,
    ProviderError,
    Revise,
    Usage,
    UsageLimits,
    tool,
)
from helix_dbos.models import ModelReply
from helix_dbos.testing import Call, Reply, ScriptedModel
from tests.support.deployments import results
from tests.support.replicas import die, ledger
from tests.support.spending import CENT, PRICES, USED, delegating, nothing, spender, steps, total
from tests.support.waiting import eventually
from tests.support.windows import Windowed, long_lived, said


async def test_a_cost_is_exact_in_the_result_the_run_the_session_and_the_ledger(serve, web):
    helix = await serve(spender(3), prices=PRICES)
    with localcontext(prec=1):
        for _ in range(11):
            result = await helix.run("agent", "go", session_id="s")
    assert result.usage.cost == (await web.result("s")).usage.cost == 3 * CENT
    assert [run.usage.cost for run in await web.runs("s")] == [3 * CENT] * 11
    assert (await web.session("s")).usage.cost == (await total(web)).usage.cost == Decimal("0.33")
    assert (await total(web)).usage == Usage(33, 33_000, 3300)


async def test_a_reply_is_in_the_ledger_while_its_run_goes_on(serve, web):
    seen = []

    @tool(name="nothing")
    async def look() -> None:
        seen.append((await total(web)).usage.cost)

    helix = await serve(Agent("agent", model=ScriptedModel(steps(3)), tools=[look]), prices=PRICES)
    await helix.run("agent", "go")
    assert seen == [CENT, 2 * CENT]


def test_a_listed_price_is_found_with_no_network_call():
    program = """if True:
        import sys
        from helix_dbos import Usage
        from helix_dbos.models.prices import Prices

        def forbid(event, arguments):
            if event in ("socket.connect", "socket.getaddrinfo", "_thread.start_new_thread"):
                print(event)
                raise RuntimeError(event)

        sys.addaudithook(forbid)
        print(Prices(None).priced("openai:gpt-4o", Usage(1, 1000, 100)).cost > 0)
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True\n"


async def test_cache_reads_and_writes_have_their_own_prices(serve):
    used = Usage(1, 1000, 100, cached_tokens=600, cache_write_tokens=300, reasoning_tokens=40)
    prices = {"scripted": Price(input=0.1, output="0.7", cache_read=0.01, cache_write=Decimal("0.125"))}
    helix = await serve(Agent("agent", model=ScriptedModel([Reply("hi", usage=used)])), prices=prices)
    await helix.run("agent", "go", session_id="s")
    for usage in ((await helix.session("s")).usage, (await total(helix)).usage):
        assert usage.to_json() == used.to_json() | {"cost": "0.0001235"}


async def test_a_sum_with_a_model_that_has_no_price_has_no_cost(serve):
    child = Agent("child", model=ScriptedModel(steps(1), name="home-made"))
    helix = await serve(delegating(child), prices=PRICES)
    result = await helix.run("parent", "go", session_id="s")
    spent = await total(helix)
    assert result.usage.cost is (await helix.session("s")).usage.cost is spent.usage.cost is None
    assert spent.known_cost == 2 * CENT
    by_model = await helix.spend(group_by=["model"])
    assert [(row.model, row.usage.cost) for row in by_model] == [("home-made", None), ("scripted", 2 * CENT)]


async def test_a_session_with_a_turn_from_before_there_was_a_price_has_no_cost(app):
    for prices in (None, PRICES):
        async with app(agents=[spender()], prices=prices) as helix:
            await helix.run("agent", "go", session_id="s")
            costs = [run.usage.cost for run in await helix.runs("s")], (await helix.session("s")).usage.cost
    assert costs == ([None, CENT], None)


async def test_children_are_billed_once_under_their_own_agent_and_forks_are_not_billed(serve):
    helix = await serve(delegating(spender(2, name="child")), prices=PRICES)
    result = await helix.run("parent", "go", session_id="s", tenant_id="acme", user_id="1")
    await helix.fork("s", (await helix.checkpoints("s")).items[-1].id)
    await helix.delete("s")
    rows = await helix.spend(group_by=["tenant_id", "user_id", "agent"])
    assert [(row.tenant_id, row.user_id, row.agent, row.usage.cost) for row in rows] == [
        ("acme", "1", "child", 2 * CENT),
        ("acme", "1", "parent", 2 * CENT),
    ]
    assert result.usage.cost == 4 * CENT


async def test_summaries_are_billed_in_a_run_and_on_demand(serve):
    model = Windowed(3000)
    helix = await serve(long_lived(model), prices=PRICES)
    for topic in "abcdefghij":
        await helix.run("agent", said(topic), session_id="s")
    in_runs = len(model.summarised)
    await helix.compact("s")
    spent, counted = (await total(helix)).usage, (await helix.session("s")).usage
    assert 0 < in_runs < len(model.summarised)
    assert spent.requests == len(model.asked) + len(model.summarised)
    assert (spent, spent.cost) == (counted, counted.cost)


async def test_a_reply_that_is_refused_is_billed_and_an_error_status_is_not(serve):
    class Flaky:
        name, asked = "scripted", 0

        async def stream(self, request):
            self.asked += 1
            if self.asked == 1:
                raise ProviderError("Busy.", retry_after=0.01)
            yield ModelReply([], USED, "content_filter")

    helix = await serve(Agent("agent", model=Flaky()), prices=PRICES)
    result = await helix.run("agent", "go")
    spent = await total(helix)
    assert result.error.code == "provider_rejected"
    assert (spent.usage, spent.usage.cost, spent.estimated_requests) == (USED, result.usage.cost, 0)


async def test_replies_that_a_guard_sends_back_are_billed_and_held_to_the_budget(serve):
    def never_content(ctx, reply):
        raise Revise("Again.")

    agent = spender(guards=[Guard(reply=never_content)], budget=Budget("b", usd="0.03"))
    helix = await serve(agent, prices=PRICES)
    result = await helix.run(agent, "go")
    assert result.error.code == "framework_budget_exceeded"
    assert result.usage.cost == (await total(helix)).usage.cost == 3 * CENT


@pytest.mark.parametrize("ending", ["interrupt", "shutdown"])
async def test_a_request_that_this_process_cuts_off_is_an_estimate(app, web, ending):
    streamed = asyncio.Event()

    async def script(messages):
        yield "word " * 80
        streamed.set()
        await asyncio.Event().wait()

    async with app(agents=[Agent("agent", model=ScriptedModel(script))], prices=PRICES) as helix:
        run = await helix.start("agent", "say " * 500)
        await streamed.wait()
        if ending == "interrupt":
            await helix.interrupt(run.session_id)
            await run.result()
    spent = await total(web)
    assert spent.estimated_requests == spent.usage.requests == 1
    assert 400 < spent.usage.input_tokens < 800
    assert 80 <= spent.usage.output_tokens < 160
    assert spent.usage.cost > 0


@pytest.mark.parametrize("fault", ["cut", "drop_reply"])
async def test_a_commit_that_is_cut_or_unanswered_bills_once(serve, web, proxy, fault):
    helix = await serve(spender(3), url=proxy.url, prices=PRICES)
    armed = getattr(proxy, fault)(b'"bill"', times=2)
    assert (await helix.run("agent", "go")).usage.cost == 3 * CENT
    assert armed.fired
    assert (await total(web)).usage == Usage(3, 3000, 300)


def mortal(url, *, at):
    """Its first process dies, or waits to be frozen, at one place in a child's second step."""

    async def script(messages):
        if len(messages) == 3 and ledger().record("request") == 1:
            if at == "request":
                die()
            if at == "frozen":
                await ledger().wait("thawed")
        ledger().record("billed")
        return steps(3)(messages)

    @tool(name="nothing", idempotent=True)
    async def work() -> None:
        if at == "tool" and ledger().record("tool") == 2:
            await ledger().wait("copied")
            die()

    child = Agent("child", model=ScriptedModel(script), tools=[work])
    return Helix(url, agents=[delegating(child)], prices=PRICES, failover_after=2)


async def test_a_request_that_a_kill_cut_off_is_estimated_by_its_repeat(replicas, url, web):
    doomed = await replicas.start(mortal, url, at="request")
    run = await web.start("parent", "go", tenant_id="acme")
    await doomed.exited()
    await replicas.start(mortal, url, at="request")
    await run.result()
    [child, parent] = await web.spend(tenant_id="acme", group_by=["agent", "model"])
    assert (child.model, child.usage.cost, child.estimated_requests) == ("scripted", 4 * CENT, 1)
    assert (parent.usage.cost, parent.estimated_requests) == (2 * CENT, 0)


async def test_a_kill_in_a_tool_bills_nothing_more_and_leaves_the_runs_cost_known(replicas, url, web):
    doomed = await replicas.start(mortal, url, at="tool")
    run = await web.start("parent", "go")
    replies = 0
    async for chunk in run.stream():
        if (replies := replies + (chunk.type == "reply_committed")) == 3:
            break
    replicas.ledger.record("copied")
    await doomed.exited()
    await replicas.start(mortal, url, at="nowhere")
    assert (await run.result()).usage.cost == 5 * CENT
    spent = await total(web)
    assert (spent.usage.cost, spent.estimated_requests) == (5 * CENT, 0)


def dying_as_it_completes(url, *, mortal):
    agent = spender(hooks=Hooks(on_agent_complete=lambda event: mortal and die()))
    return Helix(url, agents=[agent], prices=PRICES, failover_after=2)


async def test_a_kill_after_the_last_reply_leaves_no_assumed_request(replicas, url, web, sql):
    doomed = await replicas.start(dying_as_it_completes, url, mortal=True)
    run = await web.start("agent", "go")
    await doomed.exited()
    await replicas.start(dying_as_it_completes, url, mortal=False)
    await run.result()
    await eventually(lambda: sql("SELECT estimated FROM helix.agent_ledger") == [(False,)])


async def test_a_frozen_owner_replaces_the_assumed_request_with_its_own(replicas, url, web, sql):
    frozen = await replicas.start(mortal, url, at="frozen")
    run = await web.start("parent", "go")
    await replicas.ledger.wait("request")
    replicas.ledger.record("freeze")
    frozen.freeze()
    await replicas.start(mortal, url, at="frozen")
    await run.result()
    assumed = sql("SELECT id FROM helix.agent_ledger WHERE estimated")
    replicas.ledger.record("thawed")
    frozen.thaw()

    def replaced():
        ids = sql("SELECT id FROM helix.agent_ledger")
        return len(ids) == 6 and assumed[0] not in ids

    assert len(assumed) == 1
    await eventually(replaced)


async def test_spend_is_filtered_and_grouped_by_utc_days_and_months(serve, sql):
    helix = await serve(spender(), prices=PRICES)
    times = ["2026-01-31 23:59:59Z", "2026-02-01 00:00:00Z", "2026-02-02 08:00:00Z"]
    for user, at in enumerate(times):
        await helix.run("agent", "go", tenant_id="acme", user_id=str(user))
        sql("UPDATE helix.agent_ledger SET at = %s WHERE user_id = %s", at, str(user))
    await helix.run("agent", "go", tenant_id="globex", user_id="0")

    async def costs(key, **filters):
        return {getattr(row, key): row.usage.cost for row in await helix.spend(group_by=key, **filters)}

    february = date(2026, 2, 1)
    assert await costs("month", tenant_id="acme") == {date(2026, 1, 1): CENT, february: 2 * CENT}
    assert await costs("day", since=february, until=datetime(2026, 2, 2, 8, tzinfo=UTC)) == {february: CENT}
    assert await costs("tenant_id", user_id="0", agent="agent") == {"acme": CENT, "globex": CENT}
    assert (await total(helix, agent="other")).usage.cost == 0


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"group_by": ["cost; DROP TABLE x"]}, "group_by takes tenant_id"),
        ({"since": datetime(2026, 1, 1)}, "time zone"),
        ({"until": timedelta(days=1)}, "until must be a date"),
        ({"tenant_id": 7}, "tenant_id must be text"),
    ],
)
async def test_spend_refuses_bad_arguments(web, arguments, problem):
    with pytest.raises(InvalidInputError, match=problem):
        await web.spend(**arguments)


async def test_counts_has_every_status_under_the_filters_of_sessions(serve):
    helix = await serve(delegating(spender(name="child")), spender(2, name="short", max_steps=1))
    starts = [("parent", "acme"), ("parent", "acme"), ("short", "acme"), ("parent", "globex")]
    await results(
        [await helix.start(agent, "go", tenant_id=tenant, metadata={"b": 1}) for agent, tenant in starts]
    )
    idle = {"queued": 0, "active": 0, "paused": 0, "interrupted": 0}
    assert await helix.counts(tenant_id="acme", metadata={"b": 1}) == idle | {"completed": 2, "failed": 1}
    assert await helix.counts(metadata={"b": 2}) == idle | {"completed": 0, "failed": 0}


async def test_max_cost_ends_a_run_and_needs_a_price(app):
    agent = spender(5, usage_limits=UsageLimits(max_cost="0.025"))
    async with app(agents=[agent], prices=PRICES) as helix:
        result = await helix.run(agent, "go")
    assert (result.error.code, result.usage.cost) == ("framework_usage_limit", 3 * CENT)
    async with app(agents=[agent]) as helix:
        assert (await helix.run(agent, "go")).error.code == "framework_price_unknown"


@pytest.mark.parametrize(("per", "status"), [("run", "paused"), ("turn", "failed")])
async def test_limits_per_turn_count_on_across_pauses_and_begin_anew_with_a_message(serve, per, status):
    limits = UsageLimits(max_requests=2, per=per)
    model = ScriptedModel(lambda messages: Reply(calls=[Call("nothing")]))
    helix = await serve(
        Agent("agent", model=model, tools=[tool(nothing, requires_approval=True)], usage_limits=limits)
    )
    for begin in (lambda: helix.start("agent", "go", session_id="s"), lambda: helix.resume("s", "again")):
        result = await (await begin()).result()
        for _ in range(2):
            await helix.approve("s", result.pending[0].tool_call_id)
            result = await helix.result("s")
        assert result.status == status
