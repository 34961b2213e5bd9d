import asyncio
import threading
from contextlib import suppress

import pytest

from helix_dbos import Agent, InvalidInputError, NotFoundError, ProviderError, ToolContext, tool
from helix_dbos.testing import Call, Reply, ScriptedModel
from tests.support.agents import agent_calling, all_chunks, history, streamed_text, surviving, tool_rows
from tests.support.waiting import eventually

TEN_WORDS = "one two three four five six seven eight nine ten "


def talker(words):
    """Says `words` and then hangs, the first time that it is asked."""

    async def script(messages):
        if len(messages) == 1:
            for word in words.split():
                yield f"{word} "
            await asyncio.Event().wait()
        yield Reply("next")

    return Agent("talker", model=ScriptedModel(script))


async def until(run, wanted, count=1):
    async for chunk in run.stream():
        count -= chunk.type == wanted
        if not count:
            return


@pytest.mark.parametrize("message", [None, "go on"])
async def test_an_interrupt_from_another_replica_keeps_the_text_so_far(serve, message):
    helix, other = await serve(agent := talker(TEN_WORDS)), await serve(worker=False)
    run = await helix.start(agent, "go", session_id="s")
    await until(run, "text_delta", 10)
    await other.interrupt("s")
    result = await run.result()
    assert (result.status, result.text, result.error) == ("interrupted", TEN_WORDS, None)
    assert (await history(other, "s"))[-1].metadata == {"helixInterrupted": True}
    assert (await (await helix.resume("s", message)).result()).text == "next"
    assert streamed_text(await all_chunks(other, "s"), "s") == TEN_WORDS + "next"


async def test_a_stop_before_the_first_token_leaves_the_next_run_untouched(serve):
    helix = await serve(agent := talker(""))
    run = await helix.start(agent, "go", session_id="s")
    await helix.interrupt("s")
    assert ((await run.result()).status, len(await history(helix, "s"))) == ("interrupted", 1)
    await helix.abort("s")
    assert (await helix.run(agent, "again", session_id="s")).text == "next"


async def test_an_abort_fails_the_run_and_takes_its_text_back(serve):
    helix = await serve(agent := talker(TEN_WORDS))
    run = await helix.start(agent, "go", session_id="s")
    await until(run, "text_delta")
    await helix.abort("s", "wrong \x00 customer")
    error = (await run.result()).error
    assert (error.code, error.message) == ("framework_cancelled", "The run was aborted: wrong \x00 customer")
    assert streamed_text(await all_chunks(helix, "s"), "s") == ""


def fast_and_slow(ran, slow):
    @tool
    async def fast(ctx: ToolContext):
        ran.append("fast")
        ctx.state["fast"] = True
        return "quick"

    def script(messages):
        return Reply(calls=[Call("slow"), Call("fast")]) if len(messages) == 1 else Reply("done")

    return Agent("a", model=ScriptedModel(script), tools=[fast, tool(slow, name="slow")])


async def hang():
    await asyncio.Event().wait()


async def test_a_stop_in_mid_tool_keeps_the_fast_result_and_closes_the_slow_call(serve):
    helix = await serve(agent := fast_and_slow([], hang))
    run = await helix.start(agent, "go", session_id="s")
    await until(run, "tool_end")
    await helix.interrupt("s")
    assert (await run.result()).state == {"fast": True}
    assert (await helix.run(agent, "go on", session_id="s")).text == "done"
    slow, fast = await tool_rows(helix, "s")
    assert (fast.text, slow.metadata["helixSynthetic"]) == (
        "quick",
        {"kind": "not_executed", "started": True},
    )


@pytest.mark.parametrize("kind", ["thread", "stubborn"])
async def test_a_tool_that_outlives_its_stop_writes_nothing(serve, kind):
    release, returned = threading.Event(), threading.Event()

    def thread(ctx: ToolContext):
        release.wait(30)
        ctx.state["late"] = True
        ctx.emit("late")
        returned.set()

    async def stubborn(ctx: ToolContext):
        while not release.is_set():
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(0.01)
        thread(ctx)

    helix = await serve(agent := fast_and_slow([], thread if kind == "thread" else stubborn))
    run = await helix.start(agent, "go", session_id="s")
    await until(run, "tool_end")
    await helix.abort("s")
    assert (await run.result()).status == "failed"
    release.set()
    await eventually(returned.is_set)
    assert (await helix.run(agent, "go on", session_id="s")).state == {"fast": True}
    assert "custom" not in [chunk.type for chunk in await all_chunks(helix, "s")]


async def test_a_retry_after_an_abort_repeats_no_tool_that_began(serve):
    helix = await serve(agent := fast_and_slow(ran := [], hang))
    run = await helix.start(agent, "go", session_id="s")
    await until(run, "tool_end")
    await helix.abort("s")
    await run.result()
    result = await (await helix.retry("s")).result()
    assert (result.text, result.state, ran) == ("done", {"fast": True}, ["fast"])
    slow, fast = await tool_rows(helix, "s")
    assert (fast.text, slow.metadata["helixSynthetic"]["kind"]) == ("quick", "outcome_unknown")
    ends = [chunk for chunk in surviving(await all_chunks(helix, "s")) if chunk.type == "tool_end"]
    assert sorted(chunk.tool_name for chunk in ends) == ["fast", "slow"]


async def test_a_paused_or_queued_run_is_stopped_by_whoever_asks(serve):
    pay = tool(lambda: "paid", name="pay", requires_approval=True)
    helix, other = await serve(agent_calling(Call("pay", id="p"), tools=[pay])), await serve(worker=False)
    await helix.run("agent", "go", session_id="paused")
    await other.start("elsewhere", "go", session_id="queued")
    await other.abort("paused")
    await other.interrupt("queued")
    assert [info.status for info in await other.sessions()] == ["interrupted", "failed"]
    assert ((await other.pending()).items, (await other.approve("paused", "p")).status) == (
        [],
        "already_completed",
    )
    [asked_again] = (await (await helix.retry("paused")).result()).pending
    assert (await other.approve("paused", asked_again.tool_call_id)).status == "accepted"
    assert (await other.result("paused")).text == "done"


def counting(fail):
    @tool
    def count(ctx: ToolContext):
        ctx.state["n"] = ctx.state.get("n", 0) + 1

    def script(messages):
        if messages[-1].role == "user":
            return Reply(calls=[Call("count")])
        if fail and fail.pop():
            raise ProviderError("no", code="provider_rejected")
        return Reply("done")

    return Agent("a", model=ScriptedModel(script), tools=[count])


async def test_a_retry_goes_on_from_the_last_good_checkpoint_and_retires_the_failure(serve):
    helix = await serve(agent := counting(fail=[True]))
    assert (await helix.run(agent, "go", session_id="s")).status == "failed"
    failure = (await helix.checkpoints("s")).items[-1]
    result = await (await helix.retry("s")).result()
    assert (result.text, result.state, len(await history(helix, "s"))) == ("done", {"n": 1}, 4)
    with pytest.raises(NotFoundError, match="retired"):
        await helix.fork("s", failure.id)


async def test_a_fork_from_any_checkpoint_has_that_state_and_history_and_can_go_on(serve):
    helix = await serve(agent := counting(fail=[]))
    for _ in range(2):
        await helix.run(agent, "go", session_id="s", user_id="u", context={"tenant": 1})
    before, checkpoints = await helix.snapshot("s"), (await helix.checkpoints("s")).items
    for checkpoint, n in zip(checkpoints, [0, 0, 1, 1, 1, 1, 2, 2], strict=True):
        forked = await helix.fork("s", checkpoint.id)
        copy = await helix.snapshot(forked)
        kept = before.messages[: checkpoint.message_count]
        assert (copy.state.get("n", 0), [m.parts for m in copy.messages[: len(kept)]]) == (
            n,
            [m.parts for m in kept],
        )
        assert all("may have run" in row.text for row in copy.messages[len(kept) :])
        assert (await (await helix.resume(forked, "go")).result()).state == {"n": n + 1}
    again = await helix.fork(
        forked, (await helix.checkpoints(forked)).items[2].id, new_session_id="grandchild"
    )
    assert (again, (await helix.snapshot(again)).state) == ("grandchild", {"n": 1})
    assert ((await helix.session(again)).context, await helix.snapshot("s")) == ({"tenant": 1}, before)
    with pytest.raises(NotFoundError, match="another session's"):
        await helix.fork(forked, checkpoints[0].id)


async def test_a_delete_stops_the_run_and_leaves_no_row_in_any_table(serve, sql):
    helix = await serve(agent := fast_and_slow([], hang))
    run = await helix.start(agent, "go", session_id="s")
    await until(run, "tool_end")
    await helix.delete("s")
    tables = sql("""
        SELECT tablename FROM pg_tables WHERE schemaname = 'helix' AND tablename NOT IN
        ('agent_replicas', 'agent_migrations', 'agent_secrets', 'dbos_migrations', 'queues', 'application_versions',
        'agent_ledger')
    """)
    assert [name for (name,) in tables if sql(f"SELECT 1 FROM helix.{name}")] == []
    for read in (helix.snapshot, helix.messages, helix.result, helix.delete, helix.interrupt):
        with pytest.raises(NotFoundError):
            await read("s")
    await helix.start(agent, "new", session_id="s")
    assert (await history(helix, "s"))[0].text == "new"


async def every_page(read, **filters):
    items, cursor = [], None
    while True:
        page = await read(cursor=cursor, limit=2, **filters)
        assert len(page.items) <= 2
        items += page.items
        if (cursor := page.next_cursor) is None:
            return items


async def test_lists_are_paged_and_filtered(serve):
    pay = tool(lambda: "paid", name="pay", requires_approval=True)
    helix = await serve(counting(fail=[]), agent_calling("pay", tools=[pay]))
    for n in range(7):
        options = {"user_id": f"u{n % 2}", "metadata": {"n": n, "low": n < 3}, "context": {"tenant": n % 3}}
        await helix.run("agent" if n > 3 else "a", "go", session_id=str(n), **options)

    async def ids(read, **filters):
        return "".join(item.session_id for item in await every_page(read, **filters))

    assert await ids(helix.sessions) == "6543210"
    assert await ids(helix.sessions, user_id="u1", agent="a") == "31"
    assert await ids(helix.sessions, status="paused") == "654"
    assert await ids(helix.sessions, metadata={"low": True}, context={"tenant": 1}) == "1"
    assert await ids(helix.pending) == "456"
    assert await ids(helix.pending, user_id="u0", kind="approval", context={"tenant": 0}) == "6"
    assert await every_page(helix.messages, session_id="0") == await history(helix, "0")
    assert [c.kind for c in await every_page(helix.checkpoints, session_id="0")] == [
        "start",
        "reply",
        "step",
        "reply",
    ]
    for bad in ({"cursor": "1; --"}, {"limit": 0}, {"limit": 10**6}, {"status": "done"}, {"user_id": "\x00"}):
        with pytest.raises(InvalidInputError, match=next(iter(bad))):
            await helix.sessions(**bad)


async def test_a_snapshot_and_the_chunks_after_it_add_up_at_any_moment(serve):
    def script(messages):
        return Reply("a b c ", calls=[Call("count")] if len(messages) < 40 else [], delay=0.001)

    helix = await serve(agent := Agent("a", model=ScriptedModel(script), tools=counting([]).tools))
    await helix.start(agent, "go", session_id="s")
    snapshots = [await helix.snapshot("s")]
    while snapshots[-1].status == "active":
        snapshots.append(await helix.snapshot("s"))
    chunks = await all_chunks(helix, "s")
    for snapshot in snapshots:
        later = [chunk for chunk in chunks if chunk.sequence > snapshot.stream_sequence]
        said = "".join(m.text for m in snapshot.messages if m.role == "assistant")
        assert said + streamed_text(later, "s") == "a b c " * 21
        assert snapshot.state.get("n", 0) + sum(chunk.type == "state_patch" for chunk in later) == 20


async def test_a_stop_ends_a_run_whose_code_swallows_one_cancellation(serve):
    began = asyncio.Event()

    async def instructions(ctx):
        began.set()
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        await asyncio.Event().wait()

    helix = await serve(agent := Agent("a", model=ScriptedModel([]), instructions=instructions))
    run = await helix.start(agent, "go")
    await began.wait()
    await helix.interrupt(run.session_id)
    assert (await run.result()).status == "interrupted"
