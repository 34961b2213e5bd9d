"""Budgets hold across sessions and replicas."""

import asyncio
from decimal import Decimal

import pytest

from helix_dbos import (
    Agent,
    Budget,
    Helix,
    HelixError,
    InvalidInputError,
    Price,
    ProviderError,
    Usage,
    UsageLimits,
)
from helix_dbos.testing import Call, Reply, ScriptedModel
from tests.support.agents import agent_calling
from tests.support.deployments import results
from tests.support.replicas import die, ledger
from tests.support.spending import CENT, PRICES, USED, delegating, nothing, spender, total
from tests.support.waiting import eventually
from tests.support.windows import Windowed, long_lived, said

SPENT = "framework_budget_exceeded"


def outcome(result):
    return result.error.code if result.error else result.status


async def outcomes(helix, count, agent="agent", **options):
    return [outcome(await helix.run(agent, "go", **options)) for _ in range(count)]


async def test_each_tenant_has_its_own_budget_and_retry_goes_on_once_there_is_room(serve):
    limits = {"acme": "0.02", "globex": "0.03"}
    agent = spender(budget=lambda ctx: Budget(f"tenant:{ctx.tenant_id}", usd=limits[ctx.tenant_id]))
    helix = await serve(agent, prices=PRICES)
    assert await outcomes(helix, 2, tenant_id="acme") == ["completed"] * 2
    refused = await helix.run(agent, "go", tenant_id="acme")
    assert "'tenant:acme' of $0.02 a month has nothing left" in refused.error.message
    assert await outcomes(helix, 4, tenant_id="globex") == ["completed"] * 3 + [SPENT]
    assert len(agent.model.requests) == 5

    limits["acme"] = "0.03"
    assert (await (await helix.retry(refused.session_id)).result()).text == "done"


async def test_the_tightest_of_several_budgets_is_named_and_a_new_period_has_room(serve, sql):
    helix = await serve(
        spender(budget=[Budget("all", usd=0.02, period="total"), Budget("all", usd=0.01, period="day")]),
        prices=PRICES,
    )

    async def next_day():
        sql("UPDATE helix.agent_budgets SET starts = starts - 1 WHERE starts > 'epoch'::date")
        return await helix.run("agent", "go")

    assert await outcomes(helix, 1) == ["completed"]
    assert "$0.01 a day" in (await helix.run("agent", "go")).error.message
    assert (await next_day()).status == "completed"
    sql("DELETE FROM helix.agent_budgets WHERE starts > 'epoch'::date")
    assert "$0.02 has nothing left" in (await next_day()).error.message


async def test_a_parents_budget_holds_its_children(serve):
    helix = await serve(delegating(spender(9, name="child"), budget=Budget("b", usd="0.03")), prices=PRICES)
    assert await outcomes(helix, 1, "parent") == [SPENT]
    assert (await total(helix)).usage.cost == 3 * CENT


async def test_a_child_that_outlasts_its_parents_run_gets_the_limit_of_the_day(serve):
    limit = {"usd": 100}
    spawn = Call("spawn_companion", {"agent": "child", "name": "helper", "message": "go"})
    agent = agent_calling(
        spawn, companions=[spender(name="child")], budget=lambda ctx: Budget(f"for {ctx.agent_name}", **limit)
    )
    helix = await serve(agent, prices=PRICES)
    await helix.run(agent, "go", session_id="s")
    [child] = await helix.sessions(parent_session_id="s")
    await helix.result(child.session_id)
    limit["usd"] = 0
    assert (
        "'for agent' of $0" in (await (await helix.resume(child.session_id, "more")).result()).error.message
    )
    limit["usd"] = 100
    assert (await (await helix.retry(child.session_id)).result()).text == "done"


async def test_one_long_reply_has_nobody_refused_who_has_room_for_a_usual_one(serve):
    def script(messages):
        return Reply("done", usage=Usage(1, 10, 30_000 if messages[0].text == "long" else 10))

    limits = {"acme": "2.2", "globex": "0.002"}
    agent = Agent(
        "agent",
        model=ScriptedModel(script),
        budget=lambda ctx: Budget(ctx.tenant_id, usd=limits[ctx.tenant_id]),
    )
    helix = await serve(agent, prices=PRICES)
    await helix.run(agent, "long", tenant_id="acme")
    assert [await outcomes(helix, 1, tenant_id=tenant) for tenant in limits] == [["completed"]] * 2


async def test_a_provider_that_reports_no_usage_is_estimated_and_held(serve):
    model = ScriptedModel([Reply("word " * 2000)], name="openai:gpt-4o")
    helix = await serve(Agent("agent", model=model, budget=Budget("b", usd="0.02")))
    assert await outcomes(helix, 2) == ["completed", SPENT]
    spent = await total(helix)
    assert spent.estimated_requests == 1
    assert 2000 <= spent.usage.output_tokens < 4000


async def test_a_summary_on_demand_is_held_to_the_budget(serve):
    limit = {"usd": 100}
    model = Windowed(100_000)
    helix = await serve(long_lived(model, budget=lambda ctx: Budget("b", **limit)), prices=PRICES)
    for topic in "abcdef":
        await helix.run("agent", said(topic), session_id="s")
    limit["usd"] = 0
    with pytest.raises(HelixError, match="has nothing left"):
        await helix.compact("s")
    assert not model.summarised


async def test_a_model_with_no_price_is_refused_before_it_is_asked(serve):
    agent = spender(budget=Budget("b", usd=5))
    result = await (await serve(agent)).run(agent, "go")
    assert (result.error.code, agent.model.requests) == ("framework_price_unknown", [])


async def test_failed_requests_give_their_room_back(serve):
    failures = iter(range(3))

    def script(messages):
        if next(failures, None) is not None:
            raise ProviderError("Busy.", retry_after=0.01)
        return Reply("done", usage=USED)

    helix = await serve(
        Agent("agent", model=ScriptedModel(script), budget=Budget("b", usd="0.01")), prices=PRICES
    )
    assert await outcomes(helix, 2) == ["completed", SPENT]


async def test_a_run_waits_for_a_reservation_that_may_cost_less_and_can_be_stopped_meanwhile(serve):
    asked, answer = [], asyncio.Event()

    async def script(messages):
        asked.append(messages[0].text)
        await answer.wait()
        return Reply("done", usage=USED)

    helix = await serve(
        Agent("agent", model=ScriptedModel(script), budget=Budget("b", usd="0.02")), prices=PRICES
    )
    first = await helix.start("agent", "first")
    await eventually(lambda: asked)
    stopped, second = await helix.start("agent", "stopped"), await helix.start("agent", "second")
    await helix.interrupt(stopped.session_id)
    assert (await stopped.result()).status == "interrupted"
    assert asked == ["first"]
    answer.set()
    assert list(map(outcome, await results([first, second]))) == ["completed"] * 2
    assert (await total(helix)).usage.cost == 2 * CENT


def budgeted(url, *, usd, mortal=False):
    async def script(messages):
        if mortal:
            die()
        ledger().append("asked")
        await asyncio.sleep(0.01)
        return Reply("done", usage=USED)

    agent = Agent(
        "agent", model=ScriptedModel(script), instructions="word " * 800, budget=Budget("b", usd=usd)
    )
    return Helix(url, agents=[agent], prices=PRICES, failover_after=3, max_concurrent_runs=10)


async def test_replicas_spend_one_budget_to_its_end_and_no_further(replicas, url, web):
    await asyncio.gather(*(replicas.start(budgeted, url, usd="0.6") for _ in range(3)))
    ended = await results([await web.start("agent", "go") for _ in range(90)])
    assert sorted(map(outcome, ended)) == ["completed"] * 60 + [SPENT] * 30
    assert replicas.ledger.count("asked") == 60


async def test_a_dead_owners_reservation_is_counted_as_spent_and_holds_nobody_up(replicas, url, web, sql):
    doomed = await replicas.start(budgeted, url, usd="0.06", mortal=True)
    run = await web.start("agent", "go")
    await doomed.exited()
    [(reserved,)] = sql("SELECT amount FROM helix.agent_reservations")
    await replicas.start(budgeted, url, usd="0.06")
    assert (await run.result()).text == "done"
    later = await outcomes(web, 6)
    assert later.count("completed") == (Decimal("0.06") - reserved) // CENT - 1
    assert sql("SELECT count(*) FROM helix.agent_reservations WHERE NOT settled") == [(0,)]


async def test_a_reservation_whose_answer_is_lost_is_made_once(serve, proxy):
    helix = await serve(spender(budget=Budget("b", usd="0.02")), url=proxy.url, prices=PRICES)
    fault = proxy.drop_reply(b"agent_reserve_v1")
    assert await outcomes(helix, 3) == ["completed", "completed", SPENT]
    assert fault.fired


@pytest.mark.parametrize("first_request", ["is billed", "is refused by the provider"])
@pytest.mark.parametrize("arrives", ["during its run", "after its run"])
async def test_a_reservation_that_arrives_after_its_request_is_over_holds_nothing(
    serve, proxy, sql, first_request, arrives
):
    async def script(messages):
        asked.append(messages)
        if len(asked) == 1 and first_request != "is billed":
            raise ProviderError("Busy.", retry_after=0)
        if len(asked) == 3 and arrives == "during its run":
            await held.release_async()
        return Reply(calls=[Call("nothing")] if len(asked) < 3 else [], usage=USED)

    asked, held = [], proxy.hold(b"agent_reserve_v1")
    agent = Agent("agent", model=ScriptedModel(script), tools=[nothing], budget=Budget("b", usd=1))
    helix = await serve(agent, url=proxy.url, prices=PRICES)
    assert await outcomes(helix, 1) == ["completed"]
    await held.release_async()
    assert sql("SELECT count(*) FROM helix.agent_reservations WHERE NOT settled") == [(0,)]


async def test_a_reservation_that_arrives_after_its_run_was_stopped_holds_nothing(serve, proxy, sql):
    helix = await serve(spender(budget=Budget("b", usd=1)), url=proxy.url, prices=PRICES)
    late = proxy.delay(b"agent_reserve_v1")
    run = await helix.start("agent", "go")
    await late.wait_async()
    await helix.interrupt(run.session_id)
    assert (await run.result()).status == "interrupted"
    await late.release_async()
    assert sql("SELECT count(*) FROM helix.agent_reservations") == [(0,)]


@pytest.mark.parametrize(
    ("function", "problem"), [(lambda ctx: 50, "not int"), (lambda ctx: 1 / 0, "ZeroDivision")]
)
async def test_a_budget_function_that_goes_wrong_fails_the_run_and_names_itself(serve, function, problem):
    result = await (await serve(spender(budget=function), prices=PRICES)).run("agent", "go")
    assert "budget function of agent 'agent'" in result.error.message
    assert problem in result.error.message


@pytest.mark.parametrize(
    "make",
    [
        *(
            lambda usd=usd: Budget("b", usd=usd)
            for usd in (-1, "$5", "1,50", float("nan"), "inf", None, True)
        ),
        lambda: Budget("", usd=1),
        lambda: Budget("b", usd=1, period="week"),
        lambda: Price(input=1, output=-1),
        lambda: UsageLimits(max_cost="much"),
        lambda: UsageLimits(per="day"),
        lambda: spender(budget=50),
        lambda: spender(budget=lambda: None),
        lambda: Helix("postgresql://", prices={"m": (1, 2)}),
    ],
)
def test_a_wrong_amount_is_refused_where_it_is_given(make):
    with pytest.raises(InvalidInputError):
        make()


def test_an_amount_is_the_digits_that_were_typed():
    assert {Budget("b", usd=usd).usd for usd in (0.1, "0.10", " 0.1 ", Decimal("0.1"))} == {Decimal("0.1")}
