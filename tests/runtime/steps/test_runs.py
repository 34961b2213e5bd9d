import asyncio
import time
import uuid
from dataclasses import dataclass

import psycopg
import pytest
from dbos import DBOS

from helix_dbos import (
    Agent,
    AgentAlreadyRunningError,
    File,
    Helix,
    HistoryIncompleteError,
    InvalidInputError,
    NotFoundError,
    ProviderError,
    ResultTimeoutError,
    RunStartRejectedError,
    SetupError,
    ToolContext,
    Usage,
    UsageLimits,
    tool,
    trim_history,
)
from helix_dbos.testing import Call, Reply, ScriptedModel
from tests.support.agents import agent_calling, all_chunks, history, streamed_text
from tests.support.waiting import eventually


def echo(name="echo", **options):
    return Agent(
        name, model=ScriptedModel(lambda messages: Reply(f"you said {messages[-1].text}")), **options
    )


def gated(gate):
    async def script(messages):
        await gate.wait()
        return Reply("done")

    return Agent("gated", model=ScriptedModel(script))


async def test_a_session_takes_many_turns_and_keeps_each_runs_result(serve):
    helix = await serve(agent := echo())
    first = await helix.run(agent, "one")
    second = await (await helix.resume(first.session_id, "two")).result()
    assert (first.status, first.text, second.text) == ("completed", "you said one", "you said two")
    assert [m.text for m in agent.model.requests[-1].messages] == ["one", "you said one", "two"]
    assert await helix.result(first.session_id, run_id=first.run_id) == first
    assert await helix.result(first.session_id) == second


async def test_a_turn_taken_on_another_replica_is_in_the_next_request(serve):
    here, there = await serve(agent := echo()), await serve(echo())
    for helix, text in ((here, "one"), (there, "two"), (here, "three")):
        await helix.run("echo", text, session_id="s")
    assert [m.text for m in agent.model.requests[-1].messages if m.role == "user"] == ["one", "two", "three"]


async def test_chunks_arrive_while_the_model_is_still_talking(serve):
    heard = asyncio.Event()

    async def script(messages):
        yield "Hello "
        await heard.wait()
        yield "there"
        yield Reply("Hello there")

    helix = await serve(agent := Agent("a", model=ScriptedModel(script)))
    chunks = []
    async for chunk in (await helix.start(agent, "hi", session_id="s")).stream():
        chunks.append(chunk)
        heard.set()
    assert [c.type for c in chunks] == ["text_delta", "text_delta", "reply_committed", "step_committed"]
    assert [(c.sequence, c.agent_id, c.agent_type, c.step) for c in chunks] == [
        (n, "s", "a", 1) for n in (1, 2, 3, 4)
    ]
    assert await all_chunks(helix, "s") == chunks


async def test_two_replicas_racing_for_a_session_give_one_run_and_one_message(serve):
    gate = asyncio.Event()
    replicas = [await serve(gated(gate)), await serve(gated(gate))]
    for session_id in map(str, range(10)):
        starts = (
            helix.start("gated", f"from {n}", session_id=session_id) for n, helix in enumerate(replicas)
        )
        outcomes = await asyncio.gather(*starts, return_exceptions=True)
        [loser] = [n for n, outcome in enumerate(outcomes) if isinstance(outcome, AgentAlreadyRunningError)]
        assert [m.text for m in await history(replicas[0], session_id)] == [f"from {1 - loser}"]
    gate.set()


async def test_a_repeated_idempotency_key_returns_the_first_run(serve):
    helix = await serve(agent := echo())
    runs = await asyncio.gather(
        *(helix.start(agent, "one", session_id="s", idempotency_key="k") for _ in range(5))
    )
    assert len({run.run_id for run in runs}) == 1
    await runs[0].result()
    await helix.run(agent, "two", session_id="s")
    assert (await helix.run(agent, "one", session_id="s", idempotency_key="k")).run_id == runs[0].run_id
    with pytest.raises(InvalidInputError, match="different message"):
        await helix.start(agent, "other", session_id="s", idempotency_key="k")
    assert len(await history(helix, "s")) == 4


async def test_an_idempotency_key_without_a_session_id_is_its_users_own(serve):
    helix = await serve(agent := echo())
    ids = [(await helix.run(agent, "hi", user_id=user, idempotency_key="k")).session_id for user in "aab"]
    assert ids[0] == ids[1] != ids[2]


async def test_a_refused_entry_leaves_the_session_as_it_was(serve):
    helix = await serve(agent := echo(), other := echo("other"))
    await helix.run(agent, "one", session_id="s", user_id="u1")
    before = await helix.snapshot("s")
    for entry, error, named in [
        (helix.start(other, "hi", session_id="s"), RunStartRejectedError, "belongs to agent 'echo'"),
        (helix.start(agent, "hi", session_id="s", user_id="u2"), RunStartRejectedError, "another user"),
        (helix.start(agent, " ", session_id="s"), InvalidInputError, "empty"),
        (helix.start(agent, [7], session_id="s"), InvalidInputError, "text"),
        (helix.start(agent, "hi", session_id="s", metadata={"f": print}), InvalidInputError, "metadata.f"),
        (helix.start(agent, "hi", session_id="s", on_pending="drop"), InvalidInputError, "on_pending"),
        (helix.start(agent, "hi", session="s"), InvalidInputError, "no option 'session'"),
        (helix.start("nobody", "hi", session_id="s"), NotFoundError, "no agent 'nobody'"),
        (helix.resume("s"), RunStartRejectedError, "nothing to resume"),
        (helix.retry("s"), RunStartRejectedError, "only a failed turn"),
        (helix.resume("missing", "hi"), NotFoundError, "no session"),
        (helix.result("s", run_id="nonsense"), NotFoundError, "no run"),
    ]:
        with pytest.raises(error, match=named):
            await entry
    assert await helix.snapshot("s") == before


async def test_a_tool_gets_its_context_deps_and_ids_and_cannot_change_the_context(serve):
    seen = []

    @tool
    def look(ctx: ToolContext):
        seen.append((dict(ctx.context), ctx.deps, ctx.session_id, ctx.user_id, ctx.run_id, ctx.approval))
        ctx.context["roles"].append("admin")
        ctx.emit("progress", {"done": 1})
        ctx.context["tenant"] = "other"

    async def instructions(ctx):
        return f"You serve {ctx.context['tenant']} as {ctx.context['roles']}."

    deps = object()
    helix = await serve(agent := agent_calling("look", tools=[look], instructions=instructions), deps=deps)
    result = await helix.run(agent, "hi", session_id="s", user_id="u", context={"tenant": "t1", "roles": []})
    assert seen[0][1:] == (deps, "s", "u", result.run_id, None)
    assert [request.instructions for request in agent.model.requests] == ["You serve t1 as []."] * 2
    chunks = await all_chunks(helix, "s")
    assert [(c.name, c.data) for c in chunks if c.type == "custom"] == [("progress", {"done": 1})]
    assert "t1" not in repr(chunks)


async def test_a_later_entry_adds_to_the_metadata_and_replaces_the_context(serve):
    helix = await serve(agent := echo())
    for metadata, context in (({"a": 1}, {"old": 1}), ({"b": 2}, {"new": 2}), ({}, None)):
        await helix.run(agent, "hi", session_id="s", metadata=metadata, context=context)
    info = await helix.session("s")
    assert (info.metadata, info.context) == ({"a": 1, "b": 2}, {"new": 2})


async def test_attachments_reach_the_model_and_read_back_equal(serve):
    files = [File(data=bytes(range(256)), media_type="image/png", filename="a.png")]
    files.append(File(url="https://example.com/a.pdf", media_type="application/pdf"))
    helix = await serve(agent := echo())
    await helix.run(agent, ["look", *files], session_id="s")
    assert list(agent.model.requests[0].messages[0].parts[1:]) == files
    assert list((await history(helix, "s"))[0].parts[1:]) == files


@dataclass
class Counter:
    name: str
    count: int = 0


async def test_state_is_typed_and_a_caller_may_set_some_of_it(serve):
    @tool
    def bump(ctx: ToolContext[Counter]):
        ctx.state.count += 1

    helix = await serve(agent := agent_calling("bump", tools=[bump], state_type=Counter))
    with pytest.raises(InvalidInputError, match="name: Field required"):
        await helix.start(agent, "hi", session_id="s")
    first = await helix.run(agent, "hi", session_id="s", state=Counter("a"))
    second = await helix.run(agent, "hi", session_id="s", state={"name": "b"})
    assert (first.state, second.state) == (Counter("a", 1), Counter("b", 2))
    assert (await helix.result("s", run_id=first.run_id)).state == Counter("a", 1)


def spending(**options):
    def script(messages):
        usage = Usage(1, input_tokens=100, output_tokens=10, cached_tokens=40)
        return (
            Reply("done", usage=usage) if len(messages) % 6 == 5 else Reply(calls=[Call("noop")], usage=usage)
        )

    return Agent("a", model=ScriptedModel(script), tools=[tool(lambda: None, name="noop")], **options)


async def test_usage_is_recorded_per_step_and_rolls_up_per_run_and_session(serve):
    helix = await serve(agent := spending())
    results = [await helix.run(agent, "go", session_id="s") for _ in range(2)]
    assert [result.usage for result in results] == [Usage(3, 300, 30, 120)] * 2
    assert (await helix.session("s")).usage == Usage(6, 600, 60, 240)
    assert (await history(helix, "s"))[1].metadata["usage"]["inputTokens"] == 100


@pytest.mark.parametrize(
    ("options", "code", "requests"),
    [
        ({"usage_limits": UsageLimits(max_total_tokens=200)}, "framework_usage_limit", 2),
        ({"usage_limits": UsageLimits(max_output_tokens=15)}, "framework_usage_limit", 2),
        ({"usage_limits": UsageLimits(max_requests=2)}, "framework_usage_limit", 2),
        ({"max_steps": 2}, "framework_max_steps", 2),
    ],
)
async def test_a_limit_fails_the_run_typed_and_a_retry_goes_on(serve, options, code, requests):
    helix = await serve(agent := spending(**options))
    result = await helix.run(agent, "go", session_id="s")
    assert (result.status, result.error.code, result.usage.requests) == ("failed", code, requests)
    with pytest.raises(type(result.error)):
        result.raise_for_status()
    assert (await helix.result("s")).error.detail == result.error.detail
    assert (await (await helix.retry("s")).result()).text == "done"
    assert len(await history(helix, "s")) == 6


async def test_a_cut_stream_and_a_rate_limit_are_tried_again_and_rewound(serve):
    attempts = []

    async def script(messages):
        attempts.append(1)
        yield "Blue sky" if len(attempts) == 3 else "Red"
        if len(attempts) == 2:
            raise ProviderError("slow down", code="provider_rate_limited", retry_after=0.01)
        if len(attempts) == 3:
            yield Reply("Blue sky")

    helix = await serve(agent := Agent("a", model=ScriptedModel(script)))
    live = [chunk async for chunk in (await helix.start(agent, "hi", session_id="s")).stream()]
    assert [c.type for c in live].count("rewound") == 2
    assert streamed_text(live, "s") == (await history(helix, "s"))[-1].text == "Blue sky"


@pytest.mark.parametrize(("code", "tries"), [("provider_unavailable", 4), ("provider_context_exceeded", 1)])
async def test_only_a_retryable_provider_error_is_repeated_and_only_three_times(serve, code, tries):
    async def script(messages):
        yield "half a rep"
        raise ProviderError("no", code=code, retry_after=0.01)

    helix = await serve(agent := Agent("a", model=ScriptedModel(script)))
    result = await helix.run(agent, "hi", session_id="s")
    assert (type(result.error), result.error.code, len(agent.model.requests)) == (ProviderError, code, tries)
    assert [m.role for m in await history(helix, "s")] == ["user"]
    assert streamed_text(await all_chunks(helix, "s"), "s") == ""


async def test_an_empty_reply_completes_the_turn_and_the_next_is_accepted(serve):
    helix = await serve(agent := Agent("a", model=ScriptedModel([Reply(""), Reply("back")])))
    assert (await helix.run(agent, "one", session_id="s")).status == "completed"
    assert (await helix.run(agent, "two", session_id="s")).text == "back"


@pytest.mark.parametrize(
    "damage", ["DELETE FROM {} WHERE position = 1", "UPDATE {} SET body = '[]'", "UPDATE {} SET format = 2"]
)
async def test_a_history_that_cannot_be_read_whole_is_never_sent(serve, sql, damage):
    await (await serve(echo())).run("echo", "one", session_id="s")
    sql(damage.format("helix.agent_messages"))
    helix = await serve(agent := echo())
    with pytest.raises(HistoryIncompleteError):
        await helix.start(agent, "two", session_id="s")
    assert not agent.model.requests


async def test_a_trimmer_shortens_the_request_and_leaves_the_history_whole(serve):
    helix = await serve(agent := echo(history=trim_history(max_messages=3)))
    for turn in range(5):
        await helix.run(agent, str(turn), session_id="s")
    assert [m.text for m in agent.model.requests[-1].messages] == ["3", "you said 3", "4"]
    assert len(await history(helix, "s")) == 10


async def test_a_history_function_that_parts_a_call_from_its_result_fails_the_run(serve):
    helix = await serve(
        agent := agent_calling("x", history=lambda all: [m for m in all if m.role != "assistant"])
    )
    assert (await helix.run(agent, "hi")).error.code == "state_history_incomplete"


async def test_a_wait_that_times_out_leaves_the_run_going(serve):
    helix = await serve(agent := gated(gate := asyncio.Event()))
    run = await helix.start(agent, "hi")
    for timeout in (0, 0.05):
        with pytest.raises(TimeoutError) as waited:
            await run.result(timeout)
        assert isinstance(waited.value, ResultTimeoutError)
    gate.set()
    assert (await run.result()).text == "done"


async def test_an_override_replaces_the_model_as_a_copy_or_for_a_block(serve):
    agent, fake = Agent("a", model="nowhere:none"), ScriptedModel([Reply("faked")])
    assert (await (await serve(agent.override(model=fake))).run(agent, "hi")).text == "faked"
    helix = await serve(agent)
    with agent.override(model=fake):
        assert (await helix.run(agent, "hi")).text == "faked"
    for unusable in (agent, agent.override(model=fake)):
        with pytest.raises(InvalidInputError):
            await helix.start(unusable, "hi")


async def test_a_helix_that_is_not_open_says_so(helix_database_url):
    with pytest.raises(SetupError, match="async with"):
        await Helix(helix_database_url).snapshot("s")


async def test_a_worker_refuses_an_agent_that_it_was_not_given(serve):
    with pytest.raises(NotFoundError, match="agents="):
        await (await serve()).start(echo(), "hi")


async def test_a_repeated_key_does_not_give_another_user_the_run(serve):
    helix = await serve(agent := echo())
    await helix.run(agent, "hi", session_id="s", user_id="u1", idempotency_key="k")
    with pytest.raises(RunStartRejectedError, match="another user"):
        await helix.start(agent, "hi", session_id="s", user_id="u2", idempotency_key="k")


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        ("UPDATE helix.agent_states SET format = 2", "state_corrupt_row"),
        ("UPDATE helix.agent_sessions SET progress = '7'", "state_corrupt_row"),
        ("DELETE FROM helix.agent_messages", "state_history_incomplete"),
        ("UPDATE helix.agent_sessions SET claims = 10", "framework_internal_error"),
    ],
)
async def test_a_queued_run_that_cannot_go_on_fails_typed_or_can_be_aborted(serve, sql, damage, code):
    starter = await serve(worker=False)
    for session_id in ("left", "aborted"):
        await starter.start("echo", "hi", session_id=session_id)
    sql(damage)
    await starter.abort("aborted")
    await serve(agent := echo())
    errors = [(await starter.result(session_id)).error.code for session_id in ("left", "aborted")]
    assert errors == [code, "framework_cancelled"] and not agent.model.requests


async def test_a_retry_waits_as_long_as_the_provider_asks_unless_that_is_over_five_minutes(serve):
    asked_at, waits = [], [301, 0.8]

    def script(messages):
        asked_at.append(time.monotonic())
        raise ProviderError("slow down", code="provider_rate_limited", retry_after=waits.pop())

    helix = await serve(agent := Agent("a", model=ScriptedModel(script)))
    assert (await helix.run(agent, "hi")).error.retry_after == 301
    first, second = asked_at
    assert second - first >= 0.79


async def test_a_retry_waits_longer_each_time_if_the_provider_does_not_say(serve):
    asked_at = []

    def script(messages):
        asked_at.append(time.monotonic())
        raise ProviderError("It is down.")

    helix = await serve(agent := Agent("a", model=ScriptedModel(script)))
    await helix.run(agent, "hi")
    first, second, third, fourth = asked_at
    assert second - first >= 0.24 and third - second >= 0.49 and fourth - third >= 0.99


async def test_waiting_readers_hold_no_connection(serve):
    helix = await serve(agent := gated(gate := asyncio.Event()))
    elsewhere = await serve(worker=False, pool_size=1)
    await helix.start(agent, "hi", session_id="s")
    readers = asyncio.gather(*(all_chunks(elsewhere, "s") for _ in range(20)))
    await eventually(lambda: sum(map(len, elsewhere._service.reads.feed._watches.values())) == 20)
    assert (await elsewhere.session("s")).status == "active"
    gate.set()
    assert {streamed_text(chunks, "s") for chunks in await readers} == {"done"}


async def test_a_childs_id_does_not_follow_from_its_parents_id_and_call(serve):
    parent = agent_calling(Call("echo", {"message": "hi"}, id="c1"), tools=[echo().as_tool()])
    helix, ids = await serve(parent), set()
    for _ in range(2):
        await helix.run(parent, "go", session_id="s")
        ids |= {child.session_id for child in await helix.sessions(parent_session_id="s")}
        await helix.delete("s")
    assert len(ids) == 2 and all(len(child) > 32 for child in ids)


async def test_a_transaction_in_the_body_of_a_hosts_workflow_is_refused(serve, helix_database_url):
    helix = await serve(agent := echo())

    @DBOS.workflow(name=f"host-{uuid.uuid4()}")
    async def host():
        async with await psycopg.AsyncConnection.connect(helix_database_url) as connection:
            with pytest.raises(InvalidInputError, match="in one step"):
                await helix.start(agent, "hi", transaction=connection)

    await host()
    assert (await helix.sessions()).items == []


async def test_a_file_that_the_model_cannot_take_fails_its_own_turn_only(serve):
    def script(messages):
        kinds = [part.media_type for message in messages for part in message.parts if part.type == "file"]
        if "application/zip" in kinds:
            raise ProviderError("No archives.", code="provider_rejected")
        return Reply(f"{kinds} {messages[2].text if len(messages) > 2 else ''}")

    helix = await serve(agent := Agent("a", model=ScriptedModel(script)))
    await helix.run(agent, [File(media_type="image/png", data=b"PNG")], session_id="s")
    archive = File(media_type="application/zip", data=b"PK", filename="all.zip")
    assert (await helix.run(agent, [archive], session_id="s")).error.code == "provider_rejected"
    for message in ("never mind", "and now?"):
        text = (await helix.run(agent, message, session_id="s")).text
        assert text.startswith("['image/png']") and "'all.zip' was left out" in text
    assert (await history(helix, "s"))[2].parts == (archive,)


async def test_a_key_names_its_session_whatever_a_users_context_or_the_order_of_its_keys(serve):
    helix = await serve(agent := Agent("a", model=ScriptedModel([Reply("once")])))

    async def session(**options):
        return (await helix.run(agent, "go", idempotency_key="k", **options)).session_id

    assert await session(user_id="u", context={"ip": 1}) == await session(user_id="u", context={"ip": 2})
    assert await session(context={"a": 1, "b": 2}) == await session(context={"b": 2, "a": 1})
    assert await session(context={"a": 1, "b": 2}) != await session(context={"a": 2, "b": 2})


async def test_tokens_that_a_slow_commit_carries_go_out_with_another_runs_and_only_once(serve, proxy):
    async def script(messages):
        yield "Hello"
        if messages[-1].text == "talk on":
            await asyncio.Event().wait()
        yield Reply(" there")

    helix = await serve(agent := Agent("a", model=ScriptedModel(script)), url=proxy.url)
    commit = proxy.delay(b'"kind":"reply"')
    chunks = (await helix.start(agent, "be brief", session_id="s")).stream()
    await eventually(lambda: commit.fired)
    await helix.start(agent, "talk on")
    assert [(await anext(chunks)).delta for _ in range(2)] == ["Hello", " there"]
    await commit.release_async()
    assert [chunk.type async for chunk in chunks] == ["reply_committed", "step_committed"]
    assert streamed_text(await all_chunks(helix, "s"), "s") == "Hello there"
