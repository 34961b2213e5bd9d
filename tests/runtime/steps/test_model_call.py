"""A request to the model: how long its reply may grow, how it is retried, and what it is counted as."""

import itertools

import pytest

from helix_dbos import Agent, Helix, ProviderError
from helix_dbos.limits import StoreLimits, Usage, UsageLimits
from helix_dbos.messages import Text
from helix_dbos.models import CallDelta, Delta, ModelReply
from helix_dbos.runtime.steps import asking
from helix_dbos.testing import Call, Reply, ScriptedModel
from tests.support.agents import agent_calling, all_chunks, history, streamed_text, tool_rows


class Endless:
    def __init__(self, event):
        self.event, self.closed = event, False

    async def stream(self, request):
        try:
            while True:
                yield self.event
        finally:
            self.closed = True


class BilledFailures:
    """Fails after being billed, `count` times, and then answers."""

    def __init__(self, count):
        self.left = count

    async def stream(self, request):
        self.left -= 1
        if self.left >= 0:
            yield Usage(1, 10, 2)
            raise ProviderError("Gave up.")
        yield ModelReply([Text("Done.")], Usage(1, 10, 5))


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr(asking, "_LONGEST_BACKOFF_SECONDS", 0)


@pytest.mark.parametrize(
    "event",
    [Delta("é" * 500), Delta("\n" * 500), Delta("x" * 1000, reasoning=True), CallDelta("x" * 1000)],
    ids=["text", "newlines", "reasoning", "arguments"],
)
async def test_endless_stream_ends_at_max_message_bytes(url, event):
    agent = Agent("agent", model=(model := Endless(event)))
    async with Helix(url, agents=[agent], limits=StoreLimits(max_message_bytes=100_000)) as helix:
        result = await helix.run(agent, "Go", session_id="s")
        assert (len(await history(helix, "s")), streamed_text(await all_chunks(helix, "s"), "s")) == (1, "")
    error = result.error
    assert (error.code, error.limit_bytes, error.size_bytes) == ("state_size_exceeded", 100_000, 101_000)
    assert (result.usage.requests, model.closed) == (1, True)


async def test_endless_stream_ends_at_four_megabytes_by_default(url):
    agent = Agent("agent", model=Endless(Delta("x" * 100_000)))
    async with Helix(url, agents=[agent]) as helix:
        assert (await helix.run(agent, "Go")).error.limit_bytes == 4_000_000


async def test_larger_max_message_bytes_lifts_the_default_bound(url):
    agent = Agent("agent", model=ScriptedModel([Reply(["x" * 1_000_000] * 5)]))
    async with Helix(url, agents=[agent], limits=StoreLimits(max_message_bytes=6_000_000)) as helix:
        assert len((await helix.run(agent, "Go")).text) == 5_000_000


async def test_model_retries_are_all_made_however_many(url):
    tries = itertools.count(1)

    def always_down(messages):
        raise ProviderError(f"Down {next(tries)} times.")

    agent = Agent("agent", model=ScriptedModel(always_down), model_retries=1100)
    async with Helix(url, agents=[agent]) as helix:
        result = await helix.run(agent, "Go")
    assert (result.error.message, result.usage) == ("Down 1101 times.", Usage())


async def test_billed_failures_count_for_the_run_its_session_and_its_parent(url):
    child = Agent("child", model=BilledFailures(2))
    parent = agent_calling(Call("child", {"message": "Go"}), tools=[child.as_tool()])
    async with Helix(url, agents=[parent]) as helix:
        result = await helix.run(parent, "Go", session_id="s")
        [below] = await helix.sessions(parent_session_id="s")
    assert (below.usage, result.usage) == (Usage(3, 30, 9), Usage(5, 30, 9))


async def test_billed_failures_stop_at_a_token_limit(url):
    agent = Agent("agent", model=BilledFailures(9), usage_limits=UsageLimits(max_input_tokens=15))
    async with Helix(url, agents=[agent]) as helix:
        result = await helix.run(agent, "Go")
    assert (result.error.code, result.usage) == ("framework_usage_limit", Usage(2, 20, 4))


@pytest.mark.parametrize(
    ("reason", "code"), [("content_filter", "provider_rejected"), ("length", "provider_output_exceeded")]
)
async def test_reply_that_is_refused_is_counted_and_not_stored(url, reason, code):
    agent = Agent("agent", model=ScriptedModel([Reply("\n", usage=Usage(1, 10, 2), finish_reason=reason)]))
    async with Helix(url, agents=[agent]) as helix:
        result = await helix.run(agent, "Go", session_id="s")
        assert (result.error.code, result.usage, len(await history(helix, "s"))) == (code, Usage(1, 10, 2), 1)


async def test_text_at_the_token_limit_is_marked_on_its_own_result_in_every_process(url, web):
    agent = Agent(
        "agent", model=ScriptedModel([Reply("Once upon", finish_reason="length"), Reply("a time.")])
    )
    async with Helix(url, agents=[agent]) as helix:
        results = [await helix.run(agent, said, session_id="s") for said in ("Tell", "Go on")]
    assert [(result.status, result.finish_reason) for result in results] == [
        ("completed", "length"),
        ("completed", "stop"),
    ]
    assert [await web.result("s", run_id=result.run_id) for result in results] == results
    committed = [chunk for chunk in await all_chunks(web, "s") if chunk.type == "reply_committed"]
    assert [chunk.finish_reason for chunk in committed] == ["length", "stop"]


async def test_parent_is_told_that_its_childs_text_was_cut(url):
    child = Agent("child", model=ScriptedModel([Reply("The total is 1", finish_reason="length")]))
    parent = agent_calling(Call("child", {"message": "Go"}), tools=[child.as_tool()])
    async with Helix(url, agents=[parent]) as helix:
        assert (await helix.run(parent, "Go", session_id="s")).finish_reason == "stop"
        [row] = await tool_rows(helix, "s")
    assert row.text == "The total is 1\n\n[The token limit cut this answer short.]"
