"""Whole runs on Postgres, with each provider's real SDK."""

import json
import re

import pytest
from pydantic import BaseModel
from pydantic_ai.models.fallback import FallbackModel

from helix_dbos import Agent, File, Helix, tool
from helix_dbos.limits import StoreLimits, Usage, UsageLimits
from helix_dbos.models import ModelCapabilities
from tests.models.talk import last_history, only
from tests.support.agents import all_chunks, history, streamed_text
from tests.support.provider_protocols import (
    CACHED_TOKENS,
    INPUT_TOKENS,
    OUTPUT_TOKENS,
    Thought,
    Turn,
    WireCall,
)
from tests.support.provider_servers import Failure

ONE_REQUEST = Usage(1, INPUT_TOKENS, OUTPUT_TOKENS, CACHED_TOKENS)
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
    assert result.usage.requests == 3  # The cut stream was billed, and the rate limit was not.
    assert [Usage.from_json(message.metadata["usage"]) for message in messages[1::2]] == [ONE_REQUEST] * 2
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


@pytest.mark.parametrize(
    ("server", "ending"),
    [("compatible", "abort"), ("compatible", "error"), ("openrouter", "error")],
    indirect=["server"],
)
async def test_aborted_reply_is_rewound_counted_and_asked_for_again(server, helix_database_url, ending):
    server.answer(Turn("The total is 1", finish=ending), Turn("The total is 120."))
    agent = forecaster(server, [])
    async with Helix(helix_database_url, agents=[agent]) as helix:
        result = await helix.run(agent, "Total?", session_id="s1")
        chunks = await all_chunks(helix, "s1")
        assert (await helix.session("s1")).usage == result.usage == ONE_REQUEST + ONE_REQUEST
    assert result.text == streamed_text(chunks, "s1") == "The total is 120."


async def test_model_that_thinks_until_its_token_limit_fails_the_run(server, helix_database_url):
    server.answer(Turn(Thought("Let me see", "c2ln"), finish="length"), Turn("Blue sky"))
    agent = forecaster(server, [])
    async with Helix(helix_database_url, agents=[agent]) as helix:
        failed = await helix.run(agent, "Weather?", session_id="s1")
        assert (failed.status, failed.error.code) == ("failed", "provider_output_exceeded")
        assert "token limit" in failed.error.message and failed.usage == ONE_REQUEST
        assert (await (await helix.retry("s1")).result()).text == "Blue sky"


@only("google")
async def test_malformed_replies_use_up_the_runs_requests(server, helix_database_url):
    server.answer(*[Turn("Let me", finish="malformed")] * 4)
    agent = forecaster(server, [], usage_limits=UsageLimits(max_requests=1))
    async with Helix(helix_database_url, agents=[agent]) as helix:
        result = await helix.run(agent, "Weather?")
    assert (result.error.code, result.usage, len(server.requests)) == (
        "framework_usage_limit",
        ONE_REQUEST,
        1,
    )
    assert "MALFORMED_FUNCTION_CALL" in result.error.message


@only("chat", "responses", "anthropic", "bedrock")
async def test_arguments_that_never_end_are_cut_off_at_the_size_limit(server, helix_database_url):
    endless = Turn(WireCall("c1", "weather", '{"city": "' + "o" * 4000 + "!"))
    server.answer(server.cut_after(endless, "o!", "hang"))
    agent = forecaster(server, [])
    async with Helix(helix_database_url, agents=[agent], limits=StoreLimits(max_message_bytes=3000)) as helix:
        assert (await helix.run(agent, "Weather?")).error.code == "state_size_exceeded"
        await server.hung_up.wait()


@only("compatible", "openrouter", "ollama")
@pytest.mark.parametrize(
    "call_id", ["functions.weather:0", "call_1__thought__" + "Ab+/" * 100], ids=["dots", "long"]
)
async def test_call_id_goes_back_to_its_own_model_as_it_came_and_to_another_in_a_safe_form(
    server, helix_database_url, call_id
):
    ask = Turn(WireCall(call_id, "weather", '{"city": "Oslo"}'))
    server.answer(ask, ask, Turn("Blue sky"), Turn("Still blue"))

    def sent_ids():
        return [item[1] for item in last_history(server) if item[0] in ("call", "result")]

    async with Helix(helix_database_url, agents=[forecaster(server, [])]) as helix:
        await helix.run("forecaster", "Weather?", session_id="s1")
        stored = [call.tool_call_id for message in await history(helix, "s1") for call in message.calls]
    assert sent_ids() == [call_id] * 4
    assert len(set(stored)) == 2 and all(re.fullmatch(r"[\w-]{1,40}", each) for each in stored)
    another = Agent("forecaster", model=f"{server.protocol.model}-next")
    async with Helix(helix_database_url, agents=[another]) as helix:
        await helix.run(another, "And now?", session_id="s1")
    assert sent_ids() == [stored[0], stored[0], stored[1], stored[1]]


@only("compatible")
async def test_plain_id_that_a_server_repeats_goes_back_renamed(server, helix_database_url):
    server.answer(Turn(ASK_WEATHER), Turn(ASK_WEATHER), Turn("Blue sky"))
    async with Helix(helix_database_url, agents=[forecaster(server, [])]) as helix:
        await helix.run("forecaster", "Weather?")
    first, second = (item[1] for item in last_history(server) if item[0] == "call")
    assert first == "c1" != second


@only("compatible")
async def test_calls_of_one_reply_that_share_an_id_go_back_with_ids_that_differ(server, helix_database_url):
    calls = [WireCall("a.0", "weather", json.dumps({"city": city})) for city in ("Oslo", "Rome")]
    server.answer(Turn(*calls), Turn("Blue sky"))
    async with Helix(helix_database_url, agents=[forecaster(server, [])]) as helix:
        await helix.run("forecaster", "Weather?")
    first, second, *results = (item[1] for item in last_history(server)[1:])
    assert first != second and results == [first, second]


@only("chat")
@pytest.mark.parametrize(
    ("refusal", "may_pass"),
    [
        (Failure(501), False),
        (Failure(500), True),
        (Failure(400, "Too long.", "context_length_exceeded"), True),
    ],
    ids=["501", "500", "too long"],
)
async def test_file_that_the_server_cannot_take_does_not_fail_later_turns(
    server, helix_database_url, refusal, may_pass
):
    offered_again = [refusal] if may_pass else []
    server.answer(refusal, refusal, Turn("Hello."), *offered_again, Turn("Still here."))
    agent = forecaster(server, [], model_retries=0)
    paper = File(media_type="application/pdf", data=b"PDF", filename="paper.pdf")
    async with Helix(helix_database_url, agents=[agent]) as helix:
        turns = [
            await helix.run(agent, said, session_id="s1") for said in (["Read", paper], "Hello?", "And?")
        ]
    assert [(turn.status, turn.text) for turn in turns] == [
        ("failed", ""),
        ("completed", "Hello."),
        ("completed", "Still here."),
    ]
    assert "'paper.pdf' was left out" in json.dumps(server.requests[-1])
    assert len(server.requests) == 4 + len(offered_again)


@only("anthropic")
async def test_fallback_chain_of_thinking_models_is_retried_and_gives_its_output(server, helix_database_url):
    finish = Turn(WireCall("c1", "__finish__", '{"sky": "blue"}'))
    server.answer(Failure(429, headers={"Retry-After": "900"}), Failure(529), Turn("Blue"), finish)
    settings = {"anthropic_thinking": {"type": "enabled", "budget_tokens": 1024}}
    async with FallbackModel("anthropic:claude-sonnet-4-6", "anthropic:claude-haiku-4-5") as chain:
        agent = Agent("forecaster", model=chain, output_type=Forecast, model_settings=settings)
        async with Helix(helix_database_url, agents=[agent]) as helix:
            assert (await helix.run(agent, "Weather?")).output == Forecast(sky="blue")


class Tally(BaseModel):
    counts: dict[str, int]


async def test_output_with_a_dict_field_gets_its_real_value_natively(server, helix_database_url):
    server.answer(Turn("Two cats"), Turn('{"counts": {"cats": 2}}'))
    native_only = ModelCapabilities(forced_tool_choice=False, native_output=True)
    agent = forecaster(server, [], output_type=Tally, capabilities=native_only)
    async with Helix(helix_database_url, agents=[agent]) as helix:
        assert (await helix.run(agent, "Count")).output == Tally(counts={"cats": 2})
    sent = json.dumps(server.requests[-1]).replace("\\", "")
    assert '"additionalProperties": {"type": "integer"}' in sent and '"strict": true' not in sent
