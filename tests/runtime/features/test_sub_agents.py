import asyncio
import re
import threading
from collections import Counter

import psycopg
import pytest
from pydantic import BaseModel

from helix_dbos import (
    Agent,
    HelixError,
    Hooks,
    InvalidInputError,
    NotFoundError,
    ProviderError,
    RunStartRejectedError,
    StateSizeExceededError,
    StoreLimits,
    ToolContext,
    Usage,
    UsageLimits,
)
from helix_dbos.testing import Call, Reply, ScriptedModel
from helix_dbos.tools import Toolset
from tests.support.agents import all_chunks, streamed_text, surviving, tool_rows
from tests.support.scripts import (
    Team,
    ask,
    children,
    error_of,
    has_status,
    next_reply,
    obedient,
    plan,
    results,
    rows_of,
)
from tests.support.waiting import eventually


async def tree(helix, session_id):
    found = [session_id]
    for child in await children(helix, session_id):
        found += await tree(helix, child.session_id)
    return found


async def statuses(helix, session_ids):
    return [(await helix.session(session_id)).status for session_id in session_ids]


async def test_children_run_in_parallel_in_their_own_sessions_and_stream_into_the_parent(
    app, helix_database_url
):
    team = Team()
    async with app(agents=[team.root]) as helix:
        calls = [ask("mid", ("block", {"text": "a"})), ask("mid", ("block", {"text": "b"}), ("whoami", {}))]
        run = await helix.start(team.root, plan(calls), user_id="u1", context={"tenant": 7})
        await eventually(lambda: sorted(team.ran) == ["a", "b"])
        team.gate.set()
        await run.result()
        answers = await results(helix, run.session_id)
        assert answers == ["done a", "done b ['u1', {'tenant': 7}, None]"]

        chunks = await all_chunks(helix, run.session_id)
        starts = sorted((c for c in chunks if c.type == "subagent_start"), key=lambda c: c.tool_call_id)
        assert [streamed_text(chunks, start.sub_session_id) for start in starts] == answers
        for start in starts:
            about = [
                c.type
                for c in chunks
                if start.sub_session_id in (c.agent_id, getattr(c, "sub_session_id", 0))
            ]
            own = [chunk.type for chunk in await all_chunks(helix, start.sub_session_id)]
            assert about == ["subagent_start", *own, "subagent_end"]
        call_ids = [chunk.tool_call_id for chunk in chunks if chunk.type == "tool_start"]
        assert len(set(call_ids)) == len(call_ids) == 5
        assert [info.session_id for info in await helix.sessions()] == [run.session_id]

        with pytest.raises(RunStartRejectedError, match="only its parent drives it"):
            await helix.resume(starts[0].sub_session_id, "more")
        await helix.delete(run.session_id)
        with psycopg.connect(helix_database_url) as connection:
            assert connection.execute("SELECT count(*) FROM helix.workflow_status").fetchone() == (0,)
        again = await helix.run(team.root, plan(calls), session_id=run.session_id)
        ids = {child.session_id for child in await children(helix, again.session_id)}
        assert ids.isdisjoint(start.sub_session_id for start in starts)


async def test_a_typed_childs_output_is_the_calls_result(app):
    class Finding(BaseModel):
        score: float

    finish = Reply(calls=[Call("__finish__", {"score": 0.5})])
    child = Agent("judge", model=ScriptedModel([finish]), output_type=Finding)
    root = obedient("root", tools=[child.as_tool()])
    async with app(agents=[root]) as helix:
        good, empty, missing = await rows_of(
            helix, root, [("judge", {"message": "go"}), ("judge", {"message": " "}), ("judge", {})]
        )
    assert good.tool_result.result == {"score": 0.5}
    assert error_of(empty) == ("validation_error", "The message is empty.")
    assert "'message' is a required property" in error_of(missing)[1]


async def test_a_grandchilds_calls_are_listed_and_answered_at_the_root(app):
    team = Team()
    async with app(agents=[team.root]) as helix:
        leaf = ask("leaf", [("sign", {}), ("pay", {"text": "no"}), ("locate", {})], ("pay", {"text": "yes"}))
        root = (await helix.run(team.root, plan(ask("mid", leaf)))).session_id
        sign, pay, locate = inbox = (await helix.pending()).items
        assert [(call.session_id, call.tool_name) for call in inbox] == [
            (root, name) for name in ("sign", "pay", "locate")
        ]
        leaf_id = (await tree(helix, root))[-1]
        with pytest.raises(InvalidInputError, match="on its root session"):
            await helix.approve(leaf_id, (await helix.snapshot(leaf_id)).pending[0].tool_call_id)
        with pytest.raises(InvalidInputError, match="not valid"):
            await helix.submit_tool_result(root, locate.tool_call_id, result=5)
        await asyncio.gather(
            helix.approve(root, sign.tool_call_id, by="boss"),
            helix.deny(root, pay.tool_call_id, reason="too dear"),
            helix.submit_tool_result(root, locate.tool_call_id, result="Oslo"),
        )
        [second] = (await helix.result(root)).pending
        assert (await helix.approve(root, pay.tool_call_id)).status == "already_completed"
        assert team.ran == []
        await helix.approve(root, second.tool_call_id)
        assert (await helix.result(root)).status == "completed"

        signed, denied, located, paid = await results(helix, leaf_id)
        assert (signed[2], located, paid, team.ran) == ("boss", "Oslo", "yes", ["yes"])
        assert "too dear" in denied["error"]
        chunks = await all_chunks(helix, root)
        asked = [chunk.tool_call_id for chunk in chunks if chunk.type.endswith("_request")]
        assert asked == [call.tool_call_id for call in (*inbox, second)]
        assert set(asked) <= {chunk.tool_call_id for chunk in chunks if chunk.type == "tool_end"}
        assert (await helix.session(root)).usage.requests == 2 + 2 + 3


async def test_the_second_of_two_children_is_approved_at_the_root_after_a_restart(app):
    team = Team()
    async with app(agents=[team.root]) as helix:
        calls = [ask("mid", ("note", {"text": "first"})), ask("mid", ("pay", {"text": "second"}))]
        paused = await helix.run(team.root, plan(calls))
    async with app(agents=[team.root]) as helix:
        await helix.approve(paused.session_id, paused.pending[0].tool_call_id)
        assert (await helix.result(paused.session_id)).text == "done done first done second"
        assert team.ran == ["first", "second"]
        assert len(await children(helix, paused.session_id)) == 2


async def test_a_childs_approval_times_out_and_a_gated_child_waits_for_its_own(app):
    team = Team()
    async with app(agents=[team.root]) as helix:
        root = (await helix.run(team.root, plan(ask("mid", ("hurry", {}))))).session_id
        await eventually(lambda: has_status(helix, root, "completed"))
        assert "timed out waiting for approval" in (await results(helix, root))[0]

        paused = await helix.run(team.root, plan(ask("gated", ("pay", {"text": "x"}))))
        assert await children(helix, paused.session_id) == []
        for name in ("gated", "pay"):
            [call] = paused.pending
            assert call.tool_name == name
            await helix.approve(paused.session_id, call.tool_call_id)
            paused = await helix.result(paused.session_id)
        assert (paused.text, team.ran) == ("done done x", ["x"])


async def test_each_way_that_a_child_goes_wrong_is_a_typed_row_and_the_parent_goes_on(app):
    async def script(messages):
        if messages[0].text == "fail":
            raise ProviderError("No such model.", code="provider_rejected")
        yield "Half a "
        await asyncio.Event().wait()

    seen = []
    child = Agent("child", model=ScriptedModel(script))
    root = Agent(
        "root",
        model=ScriptedModel(lambda messages: Reply("ok") if len(messages) > 1 else next_reply(messages)),
        tools=[child.as_tool(), child.as_tool(name="quick", timeout=0.5)],
        hooks=Hooks(after_sub_agent=seen.append),
    )
    async with app(agents=[root]) as helix:
        [failed] = await rows_of(helix, root, ("child", {"message": "fail"}))
        assert error_of(failed) == ("provider_rejected", "Sub-agent 'child' failed: No such model.")

        slow = await helix.run(root, plan(("quick", {"message": "hang"})))
        assert error_of((await tool_rows(helix, slow.session_id))[0])[0] == "framework_sub_agent_timeout"
        [stopped] = await children(helix, slow.session_id)
        assert (await helix.result(stopped.session_id)).error.code == "framework_cancelled"
        assert streamed_text(await all_chunks(helix, slow.session_id), stopped.session_id) == ""

        for harm, codes in [
            (helix.interrupt, ["framework_sub_agent_interrupted"]),
            (helix.abort, ["framework_cancelled"]),
            (helix.delete, ["framework_cancelled", "not_found"]),
        ]:
            run = await helix.start(root, plan(("child", {"message": "hang"})))
            await harm(await anext(c.agent_id async for c in run.stream() if c.type == "text_delta"))
            assert (await run.result()).text == "ok"
            assert error_of((await tool_rows(helix, run.session_id))[0])[0] in codes
        assert [event.success for event in seen] == [False] * 5


async def test_a_result_that_is_too_large_is_a_failed_row_with_both_sizes(app):
    # The child's reply fits. The parent's row, which also names the call, does not.
    child = Agent("child", model=ScriptedModel([Reply(["x" * 1800])]))
    seen, name = [], "n" * 64
    root = Agent(
        "root",
        model=ScriptedModel([Reply(calls=[Call(name, {"message": "go"}, id="c" * 40)]), Reply("ok")]),
        tools=[child.as_tool(name=name)],
        hooks=Hooks(after_sub_agent=seen.append),
    )
    async with app(agents=[root], limits=StoreLimits(max_message_bytes=2000)) as helix:
        result = await helix.run(root, "go")
        [row] = await tool_rows(helix, result.session_id)
        [ended] = [c for c in await all_chunks(helix, result.session_id) if c.type == "tool_end"]
    [error] = [event.error for event in seen]
    assert isinstance(error, StateSizeExceededError)
    assert (error.operation, error.limit_bytes, result.text) == ("step", 2000, "ok")
    assert error_of(row)[1] == ended.error == error.message
    assert re.search(f"too large to record.*{error.size_bytes}.*2000", error.message.replace(",", ""))


async def test_a_child_that_times_out_while_it_is_being_created_is_stopped(app, proxy):
    child = Agent("child", model=ScriptedModel(lambda messages: asyncio.Event().wait()))
    root = obedient("root", tools=[child.as_tool(timeout=0.1)])
    async with app.func(proxy.url, agents=[root], drain_timeout=0.2) as helix:
        creating = proxy.delay(b'"agent":"child"')
        run = await helix.start(root, plan(ask("child")))
        await creating.wait_async()
        with pytest.raises(TimeoutError):
            await run.result(timeout=0.5)
        await creating.release_async()
        assert "timed out" in (await run.result()).text
        [late] = await children(helix, run.session_id)
        assert (await helix.result(late.session_id, timeout=60)).error.code == "framework_cancelled"


async def test_a_child_that_vanishes_while_paused_is_not_started_again(app, sql):
    team = Team()
    async with app(agents=[team.root]) as helix:
        paused = await helix.run(team.root, plan(ask("mid", ("pay", {}))))
        sql("DELETE FROM helix.agent_sessions WHERE parent IS NOT NULL")
        await helix.approve(paused.session_id, paused.pending[0].tool_call_id)
        assert (await helix.result(paused.session_id)).status == "completed"
        assert error_of((await tool_rows(helix, paused.session_id))[0])[0] == "not_found"
        assert await children(helix, paused.session_id) == team.ran == []


async def test_deleting_a_paused_child_lets_its_parent_go_on(app):
    team = Team()
    async with app(agents=[team.root]) as helix:
        paused = await helix.run(team.root, plan(ask("mid", ("pay", {}))))
        await helix.delete((await children(helix, paused.session_id))[0].session_id)
        assert (await helix.result(paused.session_id)).status == "completed"
        # `delete` aborts the child and then removes it. The parent resumes at the abort, so it may see either.
        [row] = await tool_rows(helix, paused.session_id)
        assert error_of(row)[0] in ("framework_cancelled", "not_found")
        assert await children(helix, paused.session_id) == team.ran == []


async def test_stops_new_messages_and_deletes_reach_the_whole_tree(app):
    team = Team()
    async with app(agents=[team.root]) as helix:

        async def busy_tree(leaf_tool):
            team.ran.clear()
            run = await helix.start(team.root, plan(ask("mid", ask("leaf", (leaf_tool, {})))))
            await (eventually(lambda: team.ran) if leaf_tool == "block" else run.result())
            return await tree(helix, run.session_id)

        for leaf_tool in ("block", "pay"):
            for stop, status in ((helix.interrupt, "interrupted"), (helix.abort, "failed")):
                ids = await busy_tree(leaf_tool)
                await stop(ids[0])
                for session_id in ids:
                    await eventually(lambda: has_status(helix, session_id, status))  # noqa: B023
                if leaf_tool == "block":
                    kinds = Counter(c.type for c in await all_chunks(helix, ids[0]) if c.agent_id == ids[0])
                    assert kinds["subagent_start"] == kinds["subagent_end"] == kinds["tool_end"] == 1
                assert (await helix.run(team.root, plan(), session_id=ids[0])).text == "done"

            ids = await busy_tree(leaf_tool)
            await helix.delete(ids[0])
            for session_id in ids:
                with pytest.raises(NotFoundError):
                    await helix.session(session_id)

        ids = await busy_tree("pay")
        assert (await helix.run(team.root, plan(), session_id=ids[0])).text == "done"
        await eventually(lambda: has_status(helix, ids[2], "interrupted"))
        await eventually(lambda: has_status(helix, ids[1], "interrupted"))
        assert (await helix.pending()).items == team.ran == []


@pytest.mark.parametrize("fault", ["hold", "drop_reply"])
async def test_abort_while_a_grandchild_is_starting_and_a_sync_tool_is_on_its_thread(app, proxy, fault):
    began, release, wrote = threading.Event(), threading.Event(), threading.Event()

    def slow(ctx: ToolContext) -> str:
        began.set()
        release.wait(60)
        ctx.state["late"] = True
        wrote.set()
        return "late"

    async def until_slow_runs(event):
        await eventually(began.is_set)

    leaf = Agent("leaf", model=ScriptedModel(lambda messages: asyncio.Event().wait()))
    mid = obedient("mid", tools=[slow, leaf.as_tool()], hooks=Hooks(before_sub_agent=until_slow_runs))
    root = obedient("root", tools=[mid.as_tool()])
    async with app.func(proxy.url, agents=[root], drain_timeout=0.2) as helix, app(worker=False) as other:
        starting = getattr(proxy, fault)(b'"agent":"leaf"')
        run = await helix.start(root, plan(ask("mid", [("slow", {}), ask("leaf")])))
        await starting.wait_async()
        await other.abort(run.session_id)
        if fault == "hold":
            await starting.release_async()
        assert (await run.result()).error.code == "framework_cancelled"

        async def all_failed():
            return set(await statuses(other, await tree(other, run.session_id))) == {"failed"}

        await eventually(all_failed)
        release.set()
        await eventually(wrote.is_set)
        ids = await tree(other, run.session_id)
        assert len(ids) == (2 if fault == "hold" else 3)
        assert (await other.snapshot(ids[1])).state == {}


async def test_usage_rolls_up_and_a_parents_limit_stops_its_children(app):
    def spender(name, **options):
        cost = Usage(requests=1, input_tokens=10, output_tokens=1)
        return Agent(name, model=ScriptedModel(lambda messages: next_reply(messages, usage=cost)), **options)

    async def noop() -> None: ...

    async def hang() -> None:
        await asyncio.Event().wait()

    mid = spender("mid", tools=[spender("leaf", tools=[noop, hang]).as_tool()])
    root = spender("root", tools=[mid.as_tool()], usage_limits=UsageLimits(max_input_tokens=105))
    async with app(agents=[root]) as helix:
        result = await helix.run(root, plan([ask("mid", ask("leaf", ("noop", {}))), ask("mid")]))
        assert result.usage == (await helix.session(result.session_id)).usage == Usage(7, 70, 7)

        over = await helix.run(root, plan(ask("mid", ask("leaf", *[("noop", {})] * 8, ("hang", {})))))
        assert (over.error.code, over.usage.input_tokens) == ("framework_usage_limit", 110)
        for session_id in await tree(helix, over.session_id):
            assert (await helix.result(session_id)).status == "failed"
        assert (await (await helix.retry(over.session_id)).result()).status == "completed"
        assert len(await children(helix, over.session_id)) == 1


async def test_a_shutdown_and_an_outage_in_mid_delegation_fail_nothing(app, proxy):
    asked, gate = [], asyncio.Event()

    async def slow(messages):
        asked.append(1)
        yield f"Try{len(asked)} "
        await gate.wait()
        yield Reply("worked")

    root = obedient("root", tools=[Agent("child", model=ScriptedModel(slow)).as_tool()])
    async with app(agents=[root]) as helix:
        await helix.start(root, plan(("child", {"message": "go"})), session_id="s")
        await eventually(lambda: asked)
    async with app.func(proxy.url, agents=[root]) as helix:
        await eventually(lambda: len(asked) == 2)
        for pattern in (b"agent_flush_v2", b"agent_commit_v1", b"agent_runs"):
            proxy.drop_reply(pattern, times=2)
        proxy.cut_all()
        gate.set()
        async with app(worker=False) as reader:
            assert (await reader.result("s")).text == "done Try2 worked"
            [child] = await children(reader, "s")
            chunks = await all_chunks(reader, "s")
    assert streamed_text(chunks, child.session_id) == "Try2 worked"
    assert [chunk.success for chunk in chunks if chunk.type == "subagent_end"] == [True]


async def test_a_childs_long_failure_fits_under_the_message_limit(app):
    def rant(messages):
        raise ProviderError("No. " * 900, code="provider_rejected")

    root = Agent(
        "root",
        model=ScriptedModel([Reply(calls=[Call("child", {"message": "go"})]), Reply("ok")]),
        tools=[Agent("child", model=ScriptedModel(rant)).as_tool()],
    )
    async with app(agents=[root], limits=StoreLimits(max_message_bytes=2000)) as helix:
        result = (await helix.run(root, "go")).raise_for_status()
        assert error_of((await tool_rows(helix, result.session_id))[0])[0] == "provider_rejected"


async def test_depth_is_bounded(app):
    team = Team()
    async with app(agents=[team.root], max_depth=1) as helix:
        result = await helix.run(team.root, plan(ask("mid", ask("leaf", ("note", {})))))
        assert "Agents may nest 1 deep" in result.text
        assert (len(await tree(helix, result.session_id)), team.ran) == (2, [])


async def test_hooks_fire_once_for_a_child_that_pauses_and_can_refuse_one(app):
    events = []

    def before(event):
        events.append(("before", event.sub_session_id))
        if "forbidden" in event.arguments["message"]:
            raise PermissionError("not this one")

    def after(event):
        events.append(("after", event.sub_session_id, event.result))

    team = Team(hooks=Hooks(before_sub_agent=before, after_sub_agent=after))
    async with app(agents=[team.root]) as helix:
        paused = await helix.run(team.root, plan(ask("mid", ("pay", {"text": "x"}))))
        await helix.approve(paused.session_id, paused.pending[0].tool_call_id)
        await helix.result(paused.session_id)
        [child] = await children(helix, paused.session_id)
        assert events == [("before", child.session_id), ("after", child.session_id, "done x")]

        refused = await helix.run(team.root, plan(ask("mid", ("note", {"text": "forbidden"}))))
        assert "not this one" in refused.text
        assert await children(helix, refused.session_id) == []


async def test_an_after_sub_agent_that_raises_fails_the_run_and_a_retry_keeps_the_childs_work(serve):
    faults = [RuntimeError("hook broke")]

    def after(event):
        if faults:
            raise faults.pop()

    team = Team(hooks=Hooks(after_sub_agent=after))
    helix = await serve(team.root)
    error = (await helix.run("root", plan(ask("mid", ("note", {"text": "a"}))), session_id="s")).error
    assert error.code == "framework_internal_error" and "after_sub_agent hook" in error.message
    assert ((await (await helix.retry("s")).result()).text, team.ran) == ("done done a", ["a"])


async def test_a_childs_rewind_spares_its_sibling(app):
    attempts, sibling_spoke = [], asyncio.Event()

    async def script(messages):
        if messages[0].text == "steady":
            await eventually(lambda: attempts)
            yield "Green "
            await eventually(lambda: len(attempts) == 2)
            yield Reply("Green grass")
            return
        attempts.append(1)
        if len(attempts) == 1:
            yield "Red"
            await sibling_spoke.wait()
            raise ProviderError("Overloaded.", retry_after=0.01)
        yield Reply("Blue sky")

    child = Agent("child", model=ScriptedModel(script))
    root = obedient("root", tools=[child.as_tool()])
    async with app(agents=[root]) as helix:
        run = await helix.start(root, plan([("child", {"message": m}) for m in ("flaky", "steady")]))
        live = []
        async for chunk in run.stream():
            live.append(chunk)
            if {"Red", "Green "} <= {getattr(c, "delta", None) for c in live}:
                sibling_spoke.set()
        texts = {streamed_text(live, info.session_id) for info in await children(helix, run.session_id)}
        assert texts == {"Blue sky", "Green grass"}
        assert surviving(live) == surviving(await all_chunks(helix, run.session_id))


@pytest.mark.timeout(300)
async def test_24_parents_with_5_children_each_finish_on_a_process_capped_at_4_runs(app):
    parents, most = set(), 0

    async def begin(event):
        nonlocal most
        parents.add(event.session_id)
        most = max(most, len(parents))

    async def end(event):
        parents.remove(event.session_id)

    child = Agent("child", model=ScriptedModel(lambda messages: Reply(messages[0].text)))
    root = obedient("root", tools=[child.as_tool()], hooks=Hooks(on_agent_start=begin, on_agent_complete=end))
    async with app(agents=[root], max_concurrent_runs=4) as helix:
        tasks = [[f"{parent}.{child}" for child in range(5)] for parent in range(24)]
        finished = await asyncio.gather(
            *(helix.run(root, plan([("child", {"message": task}) for task in five])) for five in tasks)
        )
    assert [result.text.split()[1:] for result in finished] == tasks
    assert most == 4


@pytest.mark.parametrize("failure", ["abort", "abort while paused", "usage limit"])
async def test_a_parents_retry_goes_on_with_the_child_that_its_failure_aborted(app, failure):
    team = Team(usage_limits=UsageLimits(max_requests=4) if failure == "usage limit" else None)
    waiter = "pay" if failure == "abort while paused" else "block"
    steps = [
        ("note", {"text": "a"}),
        ("note", {"text": "b"}),
        ("note", {"text": "c"}),
        (waiter, {"text": "d"}),
    ]
    async with app(agents=[team.root]) as helix:
        run = await helix.start(team.root, plan(ask("mid", *steps)), session_id="s")
        if failure != "usage limit":
            await (eventually(lambda: "d" in team.ran) if waiter == "block" else run.result())
            await helix.abort("s")
        assert (await helix.result("s")).status == "failed"
        team.gate.set()
        result = await (await helix.retry("s")).result()
        for call in result.pending:
            await helix.approve("s", call.tool_call_id)
        assert (await helix.result("s")).text.startswith("done done a b c ")
        assert team.ran[:3] == ["a", "b", "c"] and team.ran[3:] in ([], ["d"])
        kept = surviving(await all_chunks(helix, "s"))
        ends = Counter(c.tool_call_id for c in kept if c.type == "tool_end")
        assert set(ends.values()) == {1}
        edges = [c for c in kept if c.type.startswith("subagent_")]
        assert [(c.type, getattr(c, "success", None)) for c in edges] == [
            ("subagent_start", None),
            ("subagent_end", True),
        ]


async def test_an_answer_that_was_not_yet_passed_down_outlives_an_abort_and_a_retry(app):
    team = Team()
    async with app(agents=[team.root]) as helix:
        task = ask("mid", [("pay", {"text": "a"}), ("pay", {"text": "b"})])
        first, second = (await helix.run(team.root, plan(task), session_id="s")).pending
        await helix.approve("s", first.tool_call_id)
        await helix.abort("s")
        [again] = (await (await helix.retry("s")).result()).pending
        assert again.tool_call_id == second.tool_call_id
        await helix.approve("s", again.tool_call_id)
        assert (await helix.result("s")).text == "done done a b"


async def test_a_deploy_that_takes_a_sub_agents_tool_away_stops_its_child(app):
    team = Team()
    async with app(agents=[team.root]) as helix:
        [call] = (await helix.run(team.root, plan(ask("mid", ("pay", {}))), session_id="s")).pending
    async with app(agents=[obedient("root")]) as helix:
        await helix.approve("s", call.tool_call_id)
        assert "outcome is unknown" in (await helix.result("s")).text
        [child] = await children(helix, "s")
        await eventually(lambda: has_status(helix, child.session_id, "interrupted"))


async def test_a_toolset_that_is_away_does_not_cost_a_parent_its_childs_work(app):
    class Away(Toolset):
        reachable = True

        async def load(self):
            if not self.reachable:
                raise HelixError("It is away.")
            return []

        async def aclose(self):
            self.reachable = False

    team = Team()
    root = obedient("root", tools=[Away(), team.mid.as_tool()])
    async with app(agents=[root]) as helix:
        [call] = (await helix.run(root, plan(ask("mid", ("pay", {"text": "paid"}))), session_id="s")).pending
    async with app(agents=[root]) as helix:
        await helix.approve("s", call.tool_call_id)
        assert (await helix.result("s")).error.message == "It is away."
        assert await results(helix, "s") == ["done paid"]
