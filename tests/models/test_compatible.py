"""What OpenAI-compatible servers really send, where it departs from OpenAI's format."""

import pytest

from helix_dbos.limits import Usage
from helix_dbos.models import ToolSpec
from tests.models.talk import CITY, ask, failure_of, only, stored
from tests.support.provider_protocols import sse

ANY_SERVER = only("compatible", "ollama", "openrouter")
UNCHECKED_SERVERS = only("compatible", "ollama")  # OpenRouter's chunks are held to its own format.

TOOLS = [ToolSpec(name, "Look it up.", CITY) for name in ("stock", "stock_level", "weather")]
OSLO, ROME = '{"city": "Oslo"}', '{"city": "Rome"}'
HEAD = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "local-model"}


def chunk(delta=None, finish=None, *, choice=None, **fields):
    choices = [{"index": 0, "delta": delta or {}, "finish_reason": finish, **(choice or {})}]
    return HEAD | {"choices": choices} | fields


def stream(*chunks):
    return sse(*chunks) + b"data: [DONE]\n\n"


def piece(index, call_id, name, arguments):
    function = {"name": name, "arguments": arguments}
    return {"index": index, "id": call_id, "type": "function", "function": function}


def calls(*pieces, finish="tool_calls"):
    return stream(*(chunk({"tool_calls": [each]}) for each in pieces), chunk(finish=finish))


def tokens(sent, received):
    return {"prompt_tokens": sent, "completion_tokens": received, "total_tokens": sent + received}


async def calls_in_reply(model):
    reply = stored(await ask(model, tools=TOOLS))
    return [(call.tool_call_id, call.tool_name, call.arguments["city"]) for call in reply.calls]


TWO_CALLS = {
    "whole, at one index": [piece(0, "a", "stock", OSLO), piece(0, "b", "stock", ROME)],
    "in pieces, at one index": [
        piece(0, "a", "stock", OSLO[:5]),
        piece(0, None, None, OSLO[5:]),
        piece(0, "b", "stock", ROME[:5]),
        piece(0, None, None, ROME[5:]),
    ],
    "each id comes before its name": [
        piece(0, "a", None, None),
        piece(0, None, "stock", OSLO),
        piece(0, "b", None, None),
        piece(0, None, "stock", ROME),
    ],
    "interleaved, told apart by id": [
        piece(0, "a", "stock", OSLO[:5]),
        piece(0, "b", "stock", ROME[:5]),
        piece(0, "a", None, OSLO[5:]),
        piece(0, "b", None, ROME[5:]),
    ],
    "interleaved, told apart by index": [
        piece(3, "a", "stock", OSLO[:5]),
        piece(1, "b", "stock", ROME[:5]),
        piece(3, None, None, OSLO[5:]),
        piece(1, None, None, ROME[5:]),
    ],
    "with no index": [piece(None, "a", "stock", OSLO), piece(None, "b", "stock", ROME)],
}


@UNCHECKED_SERVERS
async def test_parallel_calls_stay_apart_however_they_are_numbered(server, model):
    for case, pieces in TWO_CALLS.items():
        server.answer(calls(*pieces))
        assert await calls_in_reply(model) == [("a", "stock", "Oslo"), ("b", "stock", "Rome")], case


@ANY_SERVER
async def test_calls_that_share_both_index_and_id_stay_apart(server, model):
    for call_id in ("a", None):
        server.answer(
            calls(
                *(piece(0, call_id, *call) for call in [("stock", OSLO), ("stock", ROME), ("weather", ROME)])
            )
        )
        found = [call[1:] for call in await calls_in_reply(model)]
        assert found == [("stock", "Oslo"), ("stock", "Rome"), ("weather", "Rome")]


@ANY_SERVER
async def test_equal_calls_with_their_own_ids_are_two_calls(server, model):
    server.answer(calls(piece(0, "a", "stock", OSLO), piece(0, "b", "stock", OSLO)))
    assert await calls_in_reply(model) == [("a", "stock", "Oslo"), ("b", "stock", "Oslo")]


ONE_CALL = {
    "id and name in every piece": [piece(0, "a", "stock_level", text) for text in (OSLO[:5], OSLO[5:])],
    "blank id and name later": [piece(0, "a", "stock_level", ""), piece(0, "", "", OSLO)],
    "a new id for each piece": [piece(0, "a", "stock_level", OSLO[:5]), piece(0, "b", None, OSLO[5:])],
    "a new index for each piece": [piece(0, "a", "stock_level", OSLO[:5]), piece(1, None, None, OSLO[5:])],
    "the name in pieces": [piece(0, "a", "stock", ""), piece(0, None, "_level", OSLO)],
    "a placeholder first": [piece(0, "a", "stock_level", "{}"), piece(0, None, None, OSLO)],
    "a placeholder last": [piece(0, "a", "stock_level", OSLO), piece(0, None, None, "{}")],
    "all so far in each piece": [piece(0, "a", "stock_level", OSLO[:end]) for end in (3, 9, 99)],
    "whole again at the end": [piece(0, "a", "stock_level", text) for text in (OSLO[:5], OSLO[5:], OSLO)],
    "arguments as an object": [piece(0, "a", "stock_level", {"city": "Oslo"})],
    "arguments encoded twice": [piece(0, "a", "stock_level", '"{\\"city\\": \\"Oslo\\"}"')],
}


@UNCHECKED_SERVERS
async def test_one_call_stays_one_however_it_is_split_or_repeated(server, model):
    for case, pieces in ONE_CALL.items():
        server.answer(calls(*pieces))
        assert await calls_in_reply(model) == [("a", "stock_level", "Oslo")], case


@ANY_SERVER
async def test_pieces_that_only_look_like_repeats_are_joined(server, model):
    for texts in (['{"city": ', "{}", "}"], ['{"city": ', '{"city": ', "1}}"], ['{"city": ', OSLO, "}"]):
        server.answer(calls(*(piece(0, "a", "stock", text) for text in texts)))
        assert [call.arguments for call in (await ask(model, tools=TOOLS)).parts] == ["".join(texts)]


@ANY_SERVER
async def test_inner_object_of_a_cut_call_is_not_taken_for_its_arguments(server, model):
    server.answer(calls(piece(0, "a", "stock", '{"except": '), piece(0, None, None, OSLO)))
    assert [call.arguments for call in (await ask(model, tools=TOOLS)).parts] == ['{"except": ' + OSLO]


@ANY_SERVER
async def test_null_stands_for_no_arguments(server, model):
    for nothing in ("null", '""'):
        server.answer(calls(piece(0, "a", "stock", nothing)))
        assert [call.arguments for call in stored(await ask(model, tools=TOOLS)).calls] == [{}]


@UNCHECKED_SERVERS
async def test_call_id_may_be_a_number(server, model):
    server.answer(calls(piece(0, 0, "stock", OSLO), piece(0, 1, "stock", ROME)))
    assert await calls_in_reply(model) == [("0", "stock", "Oslo"), ("1", "stock", "Rome")]


@ANY_SERVER
async def test_calls_count_though_the_server_says_stop(server, model):
    server.answer(calls(piece(0, "a", "stock", OSLO), finish="stop"))
    assert await calls_in_reply(model) == [("a", "stock", "Oslo")]


@ANY_SERVER
async def test_call_that_was_announced_but_never_named_is_not_a_finished_reply(server, model):
    server.answer(calls(), calls(piece(0, "a", None, OSLO), finish="stop"))
    for words in ("no call arrived", "without a name"):
        error = await failure_of(model, tools=TOOLS)
        assert error.retryable and words in error.message


@UNCHECKED_SERVERS
async def test_usage_is_counted_once_wherever_it_is_sent(server, model):
    text, end = chunk({"content": "Hi"}), chunk(finish="stop")
    cases = {
        "running totals": [
            *(text | {"usage": tokens(100, n)} for n in (1, 2, 3)),
            end | {"usage": tokens(100, 3)},
        ],
        "twice": [text, end | {"usage": tokens(100, 3)}, HEAD | {"choices": [], "usage": tokens(100, 3)}],
        "zeros afterwards": [text | {"usage": tokens(100, 3)}, end | {"usage": tokens(0, 0)}],
        "input first, output last": [text | {"usage": tokens(100, 0)}, end | {"usage": tokens(0, 3)}],
        "with nulls": [
            text | {"usage": {"prompt_tokens": 100, "completion_tokens": None}},
            end | {"usage": {"prompt_tokens": None, "completion_tokens": 3}},
        ],
        "in Groq's own field": [text, end | {"x_groq": {"usage": tokens(100, 3)}}],
    }
    for case, chunks in cases.items():
        server.answer(stream(*chunks))
        assert (await ask(model)).usage == Usage(1, 100, 3), case


@ANY_SERVER
async def test_ending_that_is_not_known_to_be_a_finish_is_retryable(server, model):
    for reason in ("abort", "error", "insufficient_system_resource", "repetition", "something_new"):
        for after in ([], [chunk(finish="stop")]):
            server.answer(stream(chunk({"content": "The total is 1"}), chunk(finish=reason), *after))
            error = await failure_of(model)
            assert (error.code, reason in error.message) == ("provider_unavailable", True), error


@ANY_SERVER
async def test_gateway_that_says_stop_for_an_upstream_failure_is_not_believed(server, model):
    for sign in (
        {"native_finish_reason": "MALFORMED_FUNCTION_CALL"},
        {"error": {"code": 502, "message": "Lost"}},
    ):
        server.answer(stream(chunk({"content": "Let me"}), chunk(finish="stop", choice=sign)))
        assert (await failure_of(model)).code == "provider_unavailable"


@ANY_SERVER
async def test_gateway_that_says_stop_for_a_limit_or_a_filter_upstream_is_not_believed(server, model):
    for upstream, ours in [("MAX_TOKENS", "length"), ("SAFETY", "content_filter"), ("completed", "stop")]:
        ending = chunk(finish="stop", choice={"native_finish_reason": upstream})
        server.answer(stream(chunk({"content": "Let me"}), ending))
        assert (await ask(model)).finish_reason == ours


@ANY_SERVER
async def test_reply_that_used_all_of_max_tokens_was_cut_whatever_the_server_says(server, model):
    call, text = {"tool_calls": [piece(0, "a", "stock", "{}")]}, {"content": "Once upon"}
    for delta, ending in [(call, "tool_calls"), (text, "stop")]:
        for used, ours in [(20, "length"), (19, "stop")]:
            server.answer(stream(chunk(delta), chunk(finish=ending, usage=tokens(100, used))))
            assert (await ask(model, tools=TOOLS, settings={"max_tokens": 20})).finish_reason == ours


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [("eos", "stop"), ("STOP", "stop"), ("max_tokens", "length"), ("sensitive", "content_filter")],
)
@UNCHECKED_SERVERS
async def test_other_names_for_an_ending_are_understood(server, model, theirs, ours):
    server.answer(stream(chunk({"content": "Hi"}), chunk(finish=theirs)))
    assert (await ask(model)).finish_reason == ours


@UNCHECKED_SERVERS
async def test_token_limit_is_noticed_without_a_delta_or_before_a_last_stop(server, model):
    text = chunk({"content": "Once upon"})
    server.answer(
        stream(text, chunk(finish="length", choice={"delta": None})),
        stream(text, chunk(finish="length"), chunk(finish="stop")),
    )
    assert [(await ask(model)).finish_reason for _ in range(2)] == ["length", "length"]
