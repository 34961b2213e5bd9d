"""Falling back between models, and waiting an outage out."""

from datetime import timedelta

import pytest

from helix_dbos import Agent, Helix, Hooks, ProviderError, QueueLimits, ToolContext
from helix_dbos.testing import Call, Reply, ScriptedModel, replay
from tests.support.agents import all_chunks, streamed_text
from tests.support.operating import takeovers
from tests.support.replicas import ledger
from tests.support.waiting import eventually
from tests.support.windows import Windowed, long_lived, said, summary_of

HOUR = timedelta(hours=1)


class Provider(ScriptedModel):
    """It fails in mid-stream for as long as it has a `failure`."""

    def __init__(self, text, **failure):
        super().__init__(self._answer)
        self.text, self.failure = text, failure

    async def _answer(self, messages):
        if self.failure:
            yield "Half a"
            raise ProviderError("It is down.", **self.failure)
        yield Reply(self.text)


def down(seconds=0.01):
    return Provider("back", retry_after=seconds)


async def test_a_failure_in_mid_stream_moves_on_at_once_and_readers_see_a_rewind(serve):
    first, second = down(200), Provider("from the second")
    helix = await serve(Agent("agent", model=[first, second], model_retries=0))
    assert (await helix.run("agent", "go", session_id="s")).text == "from the second"
    chunks = await all_chunks(helix, "s")
    assert [chunk.type for chunk in chunks][:2] == ["text_delta", "rewound"]
    assert streamed_text(chunks, "s") == "from the second"


async def test_a_request_that_is_refused_does_not_move_on(serve):
    second = Provider("unasked")
    helix = await serve(Agent("agent", model=[Provider("", code="provider_rejected"), second]))
    assert ((await helix.run("agent", "go")).error.code, second.requests) == ("provider_rejected", [])


async def test_each_retry_goes_through_the_list_after_the_shortest_wait_asked_for(serve):
    models = [down(200), down()]
    helix = await serve(Agent("agent", model=models, model_retries=2))
    assert (await helix.run("agent", "go")).error.retryable
    assert [len(model.requests) for model in models] == [3, 3]


async def test_a_summary_falls_back_too(serve):
    second = Windowed(3000)
    helix = await serve(long_lived([down(200), second]))
    for topic in "abcdefghij":
        await helix.run("agent", said(topic), session_id="s")
    assert second.summarised
    assert not second.refused


@pytest.mark.parametrize("queue", [None, QueueLimits(concurrency=1)])
async def test_a_run_waits_an_outage_out_without_a_slot_and_is_still_one_run(serve, queue):
    provider, started = down(), []
    hooks = Hooks(on_agent_start=lambda ctx: started.append(ctx.session_id))
    agent = Agent(
        "agent",
        model=lambda ctx: provider if ctx.session_id == "s" else Provider("fine"),
        retry_for=HOUR,
        hooks=hooks,
        queue=queue,
    )
    helix = await serve(agent, max_concurrent_runs=1)
    run = await helix.start(agent, "go", session_id="s")
    await eventually(lambda: len(provider.requests) > agent.model_retries + 1)
    assert (await helix.run(agent, "go", session_id="other")).text == "fine"
    provider.failure = None
    assert (await run.result()).text == "back"
    assert streamed_text(await all_chunks(helix, "s"), "s") == "back"
    assert (await takeovers(helix, run), len((await helix.runs("s")).items), started.count("s")) == (0, 1, 1)


@pytest.mark.parametrize(("verb", "status"), [("interrupt", "interrupted"), ("abort", "failed")])
async def test_a_waiting_run_can_be_stopped(serve, web, verb, status):
    provider = down(1000)
    helix = await serve(Agent("agent", model=provider, retry_for=HOUR))
    run = await helix.start("agent", "go", session_id="s")
    await eventually(lambda: _is_queued(web))
    await getattr(web, verb)("s")
    assert ((await run.result()).status, len(provider.requests)) == (status, 1)


async def _is_queued(helix):
    return (await helix.session("s")).status == "queued"


@pytest.mark.parametrize("seconds", [0.01, 4000])
async def test_an_outage_that_outlasts_retry_for_fails_the_run_which_can_be_retried(serve, seconds):
    provider = down(seconds)
    helix = await serve(Agent("agent", model=provider, retry_for=timedelta(seconds=0.5)))
    assert (await helix.run("agent", "go", session_id="s")).error.code == "provider_unavailable"
    provider.failure = None
    assert (await (await helix.retry("s")).result()).text == "back"


async def test_a_summary_that_the_run_cannot_do_without_is_waited_for_too(serve):
    outage = iter(range(3))

    def summariser(messages):
        if next(outage, None) is not None:
            raise ProviderError("It is down.", retry_after=0.01)
        return summary_of(messages)

    model = Windowed(3000, declared=False, summariser=summariser)
    helix = await serve(long_lived(model, retry_for=HOUR, model_retries=0))
    for topic in "abcdefghijkl":
        assert (await helix.run("agent", said(topic), session_id="s")).text == "done"
    assert len(model.summarised) > 3


async def test_a_replica_that_leaves_does_not_cut_a_wait_short(serve, web, sql):
    helix = await serve(Agent("agent", model=down(1000), retry_for=HOUR))
    await helix.start("agent", "go", session_id="s")
    await eventually(lambda: _is_queued(web))
    due = sql("SELECT guarded_due_at FROM helix.agent_sessions")
    sql(
        "INSERT INTO helix.agent_replicas VALUES (gen_random_uuid(), now() - interval '1 hour', 2, 'gone', '{}')"
    )
    await eventually(lambda: not sql("SELECT 1 FROM helix.agent_replicas WHERE version = 'gone'"))
    assert sql("SELECT guarded_due_at FROM helix.agent_sessions") == due


async def test_a_run_that_chose_its_tools_again_after_a_wait_replays_as_it_was(serve):
    failures = iter([ProviderError("It is down.", retry_after=0.01)])

    async def unlock(ctx: ToolContext) -> None:
        ctx.state["unlocked"] = True

    def script(messages):
        if messages[-1].role == "user":
            return Reply(calls=[Call("unlock")])
        if failure := next(failures, None):
            raise failure
        return Reply("done")

    agent = Agent(
        "agent", model=ScriptedModel(script), tools=lambda ctx: [] if ctx.state else [unlock], retry_for=HOUR
    )
    helix = await serve(agent)
    await helix.run(agent, "go", session_id="s")
    [document] = [one async for one in helix.export(session_id="s")]
    assert await replay(helix, document, agent) is None


def waiting(url):
    def script(messages):
        if ledger().record("asked") == 1:
            raise ProviderError("It is down.", retry_after=1000)
        return Reply("back")

    return Helix(url, agents=[Agent("agent", model=ScriptedModel(script), retry_for=HOUR)], failover_after=2)


async def test_another_process_goes_on_with_a_waiting_run(replicas, url, web, sql):
    first = await replicas.start(waiting, url)
    run = await web.start("agent", "go", session_id="s")
    await replicas.ledger.wait("asked")
    await eventually(lambda: _is_queued(web))
    first.kill()
    sql("UPDATE helix.agent_sessions SET due_at = now()")
    await replicas.start(waiting, url)
    assert (await run.result()).text == "back"
    assert [row.usage.requests for row in await web.spend()] == [1]
