"""Whole runs on Postgres, with each provider's real SDK."""

from pydantic import BaseModel

from helix_dbos import Agent, Helix, tool
from helix_dbos.limits import Usage
from helix_dbos.models import ModelCapabilities
from tests.models.talk import last_history, only
from tests.support.provider_protocols import (
    CACHED_TOKENS,
    INPUT_TOKENS,
    OUTPUT_TOKENS,
    Thought,
    Turn,
    WireCall,
)
from tests.support.provider_servers import Failure

ASK_WEATHER = WireCall("c1", "weather", '{"city": "Oslo"}')


def forecaster(server, cities, *, name="forecaster", requires_approval=False, **options):
    @tool(requires_approval=requires_approval)
    async def weather(city: str) -> str:
        """Look up the weather."""
        cities.append(city)
        return "Sun"

    return Agent(name, model=server.protocol.model, tools=[weather], **options)


async def test_tool_calling_turn_survives_a_rate_limit_and_a_cut_stream(server, helix_database_url):
    server.answer(
        Failure(429, headers={"Retry-After": "0"}),
        Turn(ASK_WEATHER),
        server.cut_after(Turn("Red wine"), "Red "),
        Turn("Blue sky"),
    )
    cities = []
    agent = forecaster(server, cities)
    async with Helix(helix_database_url, agents=[agent]) as helix:
        result = await helix.run(agent, "Weather?", session_id="s1")
        messages = (await helix.messages("s1")).items
    assert (result.status, result.text, cities) == ("completed", "Blue sky", ["Oslo"])
    assert result.usage == Usage(2, 2 * INPUT_TOKENS, 2 * OUTPUT_TOKENS, 2 * CACHED_TOKENS)
    assert [message.text for message in messages] == ["Weather?", "", "Sun", "Blue sky"]
    first, first_again, second, second_again = server.requests
    assert (first, second) == (first_again, second_again)
    assert last_history(server) == [
        ("user", "Weather?"),
        ("call", "c1", "weather", {"city": "Oslo"}),
        ("result", "c1", "Sun"),
    ]


@only("responses", "anthropic", "google")
async def test_reasoning_goes_back_unchanged_after_an_approval_and_a_restart(server, helix_database_url):
    thoughts = Thought("First the sky", "c2lnbmVk"), Thought("", "cmVkYWN0ZWQ=")
    server.answer(Turn(thoughts[0], "Looking", thoughts[1], ASK_WEATHER), Turn("Blue sky"))
    cities = []
    before, after = (forecaster(server, cities, requires_approval=True) for _ in range(2))
    async with Helix(helix_database_url, agents=[before]) as helix:
        [call] = (await helix.run(before, "Weather?", session_id="s1")).pending
    async with Helix(helix_database_url, agents=[after]) as helix:
        await helix.approve("s1", call.tool_call_id)
        assert ((await helix.result("s1")).text, cities) == ("Blue sky", ["Oslo"])
    assert last_history(server) == [
        ("user", "Weather?"),
        ("thought", "First the sky", "c2lnbmVk"),
        ("assistant", "Looking"),
        ("thought", "", "cmVkYWN0ZWQ="),
        ("call", call.tool_call_id, "weather", {"city": "Oslo"}),
        ("result", call.tool_call_id, "Sun"),
    ]


@only("anthropic")
async def test_call_cut_before_its_arguments_never_runs_and_the_model_is_told(server, helix_database_url):
    server.answer(Turn(WireCall("c1", "wipe", ""), finish="length"), Turn("Sorry"))
    runs = []

    async def wipe(keep: str = "") -> None:
        """Delete everything else."""
        runs.append(keep)

    agent = Agent("janitor", model=server.protocol.model, tools=[wipe])
    async with Helix(helix_database_url, agents=[agent]) as helix:
        assert ((await helix.run(agent, "Tidy up")).text, runs) == ("Sorry", [])
    _, call, (_, _, answer) = last_history(server)
    assert call == ("call", "c1", "wipe", {}) and "cut" in answer["error"]


@only("anthropic")
async def test_rejected_request_fails_the_run_at_once_and_retry_repeats_it(server, helix_database_url):
    server.answer(Failure(401), Turn("Blue sky"))
    agent = forecaster(server, [])
    async with Helix(helix_database_url, agents=[agent]) as helix:
        failed = await helix.run(agent, "Weather?", session_id="s1")
        assert (failed.status, failed.error.code, len(server.requests)) == ("failed", "provider_rejected", 1)
        assert (await (await helix.retry("s1")).result()).text == "Blue sky"


class Forecast(BaseModel):
    sky: str
    degrees: int | None = None


async def test_answer_in_text_is_forced_into_the_output_type_either_way(server, helix_database_url):
    answer = '{"sky": "blue"}'
    server.answer(Turn("Blue"), Turn(WireCall("c1", "__finish__", answer)), Turn("Blue"), Turn(answer))
    native_only = ModelCapabilities(forced_tool_choice=False, native_output=True)
    agents = [
        forecaster(server, [], name=name, output_type=Forecast, capabilities=capabilities)
        for name, capabilities in (("by_tool", None), ("natively", native_only))
    ]
    async with Helix(helix_database_url, agents=agents) as helix:
        assert [(await helix.run(agent, "Weather?")).output for agent in agents] == [Forecast(sky="blue")] * 2
    assert server.protocol.forced_tool(server.requests[1]) == "__finish__"
    assert list(server.protocol.output_schema(server.requests[3])["properties"]) == ["sky", "degrees"]
