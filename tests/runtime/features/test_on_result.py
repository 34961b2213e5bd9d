import asyncio
import time
from collections import Counter
from itertools import pairwise

import pytest
from pydantic import BaseModel
from sqlalchemy import text

from helix_dbos import Agent, Helix, InvalidInputError
from helix_dbos.runtime.features import on_result
from helix_dbos.testing import Call, Reply, ScriptedModel
from tests.support.desks import Desk
from tests.support.scripts import ask, obedient, plan
from tests.support.waiting import eventually


async def delivered(helix):
    async def nothing_owed():
        return not (await helix.owed_results()).items

    await eventually(nothing_owed)


@pytest.fixture(autouse=True)
def quick_backoff(monkeypatch):
    monkeypatch.setattr(on_result, "_FIRST_BACKOFF_SECONDS", 0.01)


async def test_every_ending_is_delivered_in_order_as_it_was_whoever_ended_it(app, web):
    seen = []
    desk = Desk(on_result=seen.append)
    desk.gate.set()
    async with app(agents=[desk.agent], deps="deps") as helix:
        ran = [
            await helix.run("desk", said, session_id="s", user_id="u", context={"said": said})
            for said in ("hi", "fail", "pay")
        ]
        await helix.fork("s", (await helix.checkpoints("s")).items[1].id)
    assert [ctx.result.status for ctx in seen] == ["completed", "failed", "paused"]
    await web.interrupt("s")
    await web.start("desk", "never run", session_id="s")
    await web.abort("s")
    async with app(agents=[desk.agent]):
        await delivered(web)
    assert [ctx.result.status for ctx in seen[3:]] == ["interrupted", "failed"]
    assert (seen[0].result, seen[2].result, seen[1].result.error.code) == (ran[0], ran[2], ran[1].error.code)
    assert (seen[0].context, seen[0].user_id, seen[0].deps, seen[0].agent_name) == (
        {"said": "hi"},
        "u",
        "deps",
        "desk",
    )
    assert len({ctx.idempotency_key for ctx in seen}) == 5


async def test_the_result_is_typed_and_children_owe_none(serve):
    class Verdict(BaseModel):
        guilty: bool

    seen = []
    model = ScriptedModel([Reply(calls=[Call("__finish__", {"guilty": False})])])
    judge = Agent("judge", model=model, output_type=Verdict, on_result=seen.append)
    helix = await serve(judge, obedient("root", tools=[judge.as_tool()]))
    await helix.run("root", plan(ask("judge")))
    await helix.run(judge, "Well?")
    await delivered(helix)
    assert [ctx.result.output for ctx in seen] == [Verdict(guilty=False)]


async def test_a_failing_call_is_repeated_under_one_key_and_holds_up_only_its_session(serve, sql):
    sql("CREATE TABLE posts (n serial, text text)")
    keys, mended = [], asyncio.Event()

    async def post(ctx):
        await ctx.db.execute(text("INSERT INTO posts (text) VALUES (:text)"), {"text": ctx.result.text})
        if ctx.result.text == "re: one":
            keys.append(ctx.idempotency_key)
            if not mended.is_set():
                raise SystemExit("The service is down.\0")

    helix, _ = await serve(Desk(on_result=post).agent), await serve(Desk(on_result=post).agent)
    for session_id, said in (("s", "one"), ("s", "two"), ("other", "three")):
        assert (await helix.run("desk", said, session_id=session_id)).status == "completed"
    await eventually(lambda: len(keys) > 2 and sql("SELECT text FROM posts") == [("re: three",)])
    first, second = await helix.owed_results(session_id="s")
    assert "service is down" in first.error and (second.attempts, set(keys)) == (0, {first.idempotency_key})
    mended.set()
    await delivered(helix)
    assert sql("SELECT text FROM posts ORDER BY n") == [("re: three",), ("re: one",), ("re: two",)]


async def test_a_failing_call_waits_longer_each_time(serve, monkeypatch):
    monkeypatch.setattr(on_result, "_FIRST_BACKOFF_SECONDS", 0.5)
    called_at = []

    def post(ctx):
        called_at.append(time.monotonic())
        if len(called_at) < 4:
            raise RuntimeError("The service is down.")

    helix = await serve(Desk(on_result=post).agent)
    await helix.run("desk", "hi")
    await delivered(helix)
    first, second, third = (later - earlier for earlier, later in pairwise(called_at))
    assert first >= 0.24 and second >= 0.49 and third >= 0.99


async def test_a_call_comes_after_its_commit_and_delays_no_run_while_it_hangs(serve, web):
    seen, released = [], asyncio.Event()

    async def post(ctx):
        seen.append((await web.result("s", run_id=ctx.run_id)).text)
        await released.wait()

    helix = await serve(Desk(on_result=post).agent, max_concurrent_runs=1)
    await helix.run("desk", "one", session_id="s")
    await eventually(lambda: seen)
    assert ((await helix.run("desk", "two", session_id="s")).text, seen) == ("re: two", ["re: one"])
    released.set()
    await delivered(helix)
    assert seen == ["re: one", "re: two"]


async def test_two_replicas_call_once_for_each_result_even_a_slow_one(serve, web):
    calls = Counter()

    async def post(ctx):
        calls[ctx.idempotency_key] += 1
        await asyncio.sleep(3 if ctx.session_id == "0" else 0)

    for _ in range(2):
        await serve(Desk(on_result=post).agent, failover_after=2)
    await asyncio.gather(*(web.run("desk", "hi", session_id=str(n)) for n in range(20)))
    await delivered(web)
    assert list(calls.values()) == [1] * 20


async def test_a_day_of_failures_parks_a_result_until_it_is_redelivered(serve, sql, caplog):
    seen, broken = [], {"re: one"}

    def post(ctx):
        if ctx.result.text in broken:
            raise RuntimeError("No such channel.")
        seen.append(ctx.result.text)

    helix = await serve(Desk(on_result=post).agent)
    first = await helix.run("desk", "one", session_id="s")
    await helix.run("desk", "two", session_id="s")
    sql(
        "UPDATE helix.agent_results SET failing_since = now() - interval '25 hours' WHERE run_id = %s",
        first.run_id,
    )
    await eventually(lambda: seen == ["re: two"] and "parked" in caplog.text)
    assert [(owed.run_id, owed.parked) for owed in await helix.owed_results(parked=True)] == [
        (first.run_id, True)
    ]
    broken.clear()
    assert (await helix.redeliver("other"), await helix.redeliver("s")) == (0, 1)
    await delivered(helix)
    assert seen == ["re: two", "re: one"]


async def commits(ctx):
    await ctx.db.execute(text("INSERT INTO posts VALUES (1)"))
    await ctx.db.commit()


async def closes(ctx):
    async with ctx.db:
        await ctx.db.execute(text("INSERT INTO posts VALUES (1)"))


async def hangs(ctx):
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("handler", "cause"),
    [
        (commits, "Do not commit"),
        (closes, "closed or rolled back"),
        (lambda ctx: ctx.db, "async"),
        (hangs, "within"),
    ],
)
async def test_a_call_that_cannot_be_recorded_truly_fails_and_says_why(
    serve, sql, monkeypatch, handler, cause
):
    monkeypatch.setattr(on_result, "CALL_SECONDS", 0.1 if handler is hangs else 60)
    sql("CREATE TABLE posts (n integer)")
    helix = await serve(Desk(on_result=handler).agent)
    await helix.run("desk", "hi")
    [(error,)] = await eventually(
        lambda: sql("SELECT error FROM helix.agent_results WHERE error IS NOT NULL")
    )
    assert cause in error and sql("SELECT * FROM posts") == []


async def test_an_agent_that_has_lost_its_on_result_for_a_day_stops_owing(url, serve, web, sql):
    async with Helix(url, agents=[Desk(on_result=print).agent], worker=False):
        pass
    await serve(Desk().agent)
    await web.run("desk", "hi")
    assert len((await web.owed_results()).items) == 1
    sql("UPDATE helix.agent_result_takers SET seen_at = now() - interval '25 hours'")
    await serve(Desk().agent)
    await delivered(web)
    await web.run("desk", "hi")
    assert (await web.owed_results()).items == []


@pytest.mark.parametrize("wrong", ["post", lambda: None])
def test_on_result_must_be_a_function_of_the_context(wrong):
    with pytest.raises(InvalidInputError, match="on_result"):
        Desk(on_result=wrong)
