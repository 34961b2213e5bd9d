"""Every way that a provider fails is one typed error, after exactly one request."""

import json
import traceback
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

from helix_dbos.errors import ProviderError
from helix_dbos.limits import Usage
from tests.models.talk import TOOLS, ask, failure_of, only, request
from tests.support.provider_protocols import (
    CACHED_TOKENS,
    INPUT_TOKENS,
    OUTPUT_TOKENS,
    PROTOCOLS,
    Thought,
    Turn,
    WireCall,
    sse,
)
from tests.support.provider_servers import API_KEY, Cut, Failure

LONG_TURN = Turn(Thought("Let me see", "c2ln"), "Red wine", WireCall("c1", "weather", '{"city": "Oslo"}'))


@pytest.mark.parametrize("ending", ["eof", "close", "reset"])
async def test_stream_cut_at_any_event_or_inside_one_is_never_a_reply(server, model, ending):
    body = server.protocol.stream(LONG_TURN)
    last = body.index(server.protocol.final_marker.encode())
    ends = [0, *(end for end in server.protocol.event_ends(body) if end <= last)]
    places = [*ends, *(end + 60 for end in ends)] if ending == "eof" else [0, ends[2] + 60, ends[-1]]
    for count, keep in enumerate(places, start=1):
        server.answer(Cut(LONG_TURN, keep, ending))
        error = await failure_of(model, tools=TOOLS)
        assert (error.code, error.retryable) == ("provider_unavailable", True), (keep, error)
        assert len(server.requests) == count
    server.answer(LONG_TURN)
    assert len((await ask(model, tools=TOOLS)).parts) == 3


async def test_each_status_has_its_code_and_is_not_retried_underneath(server, model):
    expected = [
        (Failure(429), "provider_rate_limited"),
        *((Failure(status), "provider_unavailable") for status in (408, 500, 503, 529)),
        (Failure(502, body="<h1>Bad Gateway</h1>"), "provider_unavailable"),
        (Failure(400, *server.protocol.too_long), "provider_context_exceeded"),
        *((Failure(status), "provider_rejected") for status in (400, 401, 403, 404)),
    ]
    for count, (failure, code) in enumerate(expected, start=1):
        server.answer(failure)
        error = await failure_of(model, settings={"max_retries": 5})
        assert (error.code, error.retry_after, len(server.requests)) == (code, None, count), failure
        assert str(failure.status) in error.message
        assert (failure.body or failure.message) in error.message


async def test_retry_after_is_read_as_seconds_or_as_a_date(server, model):
    tomorrow = format_datetime(datetime.now(UTC) + timedelta(days=1), usegmt=True)
    waits = {"7": 7, "1.5": 1.5, "soon": None, "-1": None, tomorrow: pytest.approx(86_400, abs=300)}
    for header, seconds in waits.items():
        server.answer(Failure(429, headers={"Retry-After": header}))
        assert (await failure_of(model)).retry_after == seconds


@only("chat", "responses")
async def test_spent_quota_is_not_worth_retrying(server, model):
    server.answer(Failure(429, "You exceeded your current quota.", "insufficient_quota"))
    assert (await failure_of(model)).code == "provider_rejected"


async def test_error_event_in_mid_stream_is_retryable(server, model):
    turn = Turn("Red wine")
    start = server.protocol.stream(turn)[: server.cut_after(turn, "Red ").keep]
    server.answer(start + server.protocol.error_event(Failure(529, "Overloaded")))
    error = await failure_of(model)
    assert (error.code, "Overloaded" in error.message) == ("provider_unavailable", True)


async def test_answer_that_is_not_a_stream_is_retryable(server, model):
    server.answer(b"data: {broken\n\n", Failure(200, body="<h1>Sign in to the network</h1>"))
    assert [(await failure_of(model)).code for _ in range(2)] == ["provider_unavailable"] * 2


@only("google")
async def test_reply_that_the_model_gave_up_on_is_retryable(server, model):
    server.answer(Turn("Let me", finish="malformed"))
    error = await failure_of(model)
    assert (error.code, "MALFORMED_FUNCTION_CALL" in error.message) == ("provider_unavailable", True)


async def test_silent_provider_times_out(server, model):
    server.answer(Cut(LONG_TURN, 0, "hang"))
    assert (await failure_of(model, settings={"request_timeout": 0.1})).code == "provider_unavailable"


async def test_server_that_is_down_is_retryable(server, model):
    await server.__aexit__()
    assert (await failure_of(model)).code == "provider_unavailable"


async def test_keys_that_a_server_echoes_are_in_no_message_or_traceback(server, model):
    secrets = [API_KEY, "sk-proj-abcdefgh1234", "hunter2"]
    server.answer(Failure(401, "Bad key {} or {} for http://app:{}@proxy/".format(*secrets)))
    error = await failure_of(model)
    shown = json.dumps(error.to_json()) + "".join(traceback.format_exception(error))
    assert "Bad key *** or *** for http://***@proxy/" in shown
    assert not any(secret in shown for secret in secrets)


async def usage_before_failure(model):
    usages = []
    with pytest.raises(ProviderError):
        async for event in model.stream(request()):
            usages += [event] if isinstance(event, Usage) else []
    return usages


@only(*(name for name in PROTOCOLS if name != "openrouter"))  # It has a fixed list of endings.
async def test_ending_that_we_do_not_know_is_retryable_and_its_usage_is_counted(server, model):
    server.answer(*[Turn("The total is 1", finish="OTHER")] * 2)
    error = await failure_of(model)
    assert (error.code, "OTHER" in error.message) == ("provider_unavailable", True)
    assert await usage_before_failure(model) == [Usage(1, INPUT_TOKENS, OUTPUT_TOKENS, CACHED_TOKENS)]


@only("google")
async def test_malformed_call_with_no_content_is_counted(server, model):
    usage = {"promptTokenCount": 30, "thoughtsTokenCount": 7}
    server.answer(sse({"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}], "usageMetadata": usage}))
    [usage] = await usage_before_failure(model)
    assert (usage, usage.reasoning_tokens) == (Usage(1, 30, 7), 7)


async def test_cut_stream_counts_as_a_request_and_an_error_status_does_not(server, model):
    server.answer(server.cut_after(Turn("Red wine"), "Red "), Failure(503))
    assert [usage.requests for usage in await usage_before_failure(model)] == [1]
    assert await usage_before_failure(model) == []


@only("compatible")
async def test_compatible_servers_errors_are_read_by_their_meaning(server, model):
    expected = [
        (Failure(501, "Unsupported content type"), "provider_rejected"),
        (Failure(500, "image input is not supported - hint: provide the mmproj"), "provider_rejected"),
        (Failure(500, "the request exceeds the available context size"), "provider_context_exceeded"),
        (Failure(400, "Failed to call a function.", "tool_use_failed"), "provider_unavailable"),
    ]
    for failure, code in expected:
        server.answer(failure)
        assert (await failure_of(model)).code == code, failure
