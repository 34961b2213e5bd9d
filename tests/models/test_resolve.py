"""What `model=` accepts, and what is done with a model that the caller built."""

import asyncio
import gc
import subprocess
import sys
import weakref

import pytest
from openai import AsyncOpenAI
from pydantic_ai import messages as ai
from pydantic_ai.direct import model_request_stream
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.google import GoogleModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.providers.google import GoogleProvider
from pydantic_ai.providers.openai import OpenAIProvider

from helix_dbos.errors import InvalidInputError, SetupError
from helix_dbos.messages import Message, Opaque, Text
from helix_dbos.models import ModelCapabilities
from helix_dbos.models.resolve import resolve_model
from helix_dbos.testing.scripted import ScriptedModel
from tests.models.talk import CITY, TOOLS, ask, failure_of, only, stored, user
from tests.support.provider_protocols import Turn
from tests.support.provider_servers import Failure


def built_by_the_caller(server):
    """The protocol's model, on a client that retries."""
    provider, _, name = server.protocol.model.partition(":")
    if provider == "google":
        return GoogleModel(
            name, provider=GoogleProvider(retry_options={"attempts": 3, "initial_delay": 0.01})
        )
    kinds = {"openai-chat": OpenAIChatModel, "openai": OpenAIResponsesModel, "anthropic": AnthropicModel}
    return kinds[provider](name)


def recording_model(histories, *items):
    async def stream(messages, info):
        histories.append(messages)
        for item in items:
            yield item

    return resolve_model(FunctionModel(stream_function=stream))


@pytest.mark.parametrize(
    "spec", ["gpt-4o", "", "openai:", ":gpt-4o", "nobody:model", None, 7, object(), ScriptedModel]
)
def test_anything_that_is_not_a_model_is_invalid_input(spec):
    with pytest.raises(InvalidInputError, match="provider"):
        resolve_model(spec)


@pytest.mark.parametrize(
    ("spec", "variable"),
    [
        ("openai:gpt-4o", "OPENAI_API_KEY"),
        ("anthropic:claude-sonnet-4-6", "ANTHROPIC_API_KEY"),
        ("google:gemini-3-flash-preview", "GOOGLE_API_KEY"),
        ("openai-compatible:local", "OPENAI_BASE_URL"),
    ],
)
def test_missing_key_or_address_names_its_variable(spec, variable):
    with pytest.raises(SetupError, match=f"Set {variable} "):
        resolve_model(spec)


@pytest.mark.parametrize(("spec", "extra"), [("anthropic:claude", "anthropic"), ("ollama:qwen3", "openai")])
def test_missing_sdk_names_the_install_line(spec, extra, monkeypatch):
    for name in list(sys.modules):
        if name.startswith("pydantic_ai.providers."):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(SetupError, match=rf"pip install 'pydantic-ai-slim\[{extra}\]"):
        resolve_model(spec)


def test_without_pydantic_ai_our_own_models_work_and_strings_name_the_extra():
    program = """
import sys
sys.modules["pydantic_ai"] = None
from helix_dbos.errors import HelixError
from helix_dbos.models.resolve import resolve_model
from helix_dbos.testing.scripted import ScriptedModel

model = ScriptedModel([])
assert resolve_model(model) is model
for spec in ("google:gemini", "nobody:model"):
    try:
        resolve_model(spec)
    except HelixError as error:
        print(error.code, error)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    missing, unknown = done.stdout.splitlines()
    assert missing.startswith("framework_setup") and "pydantic-ai-slim[google]" in missing
    assert unknown.startswith("validation_error") and "unknown provider" in unknown


@only("compatible")
async def test_compatible_server_needs_no_key(server, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    server.answer(Turn("Hi"))
    model = resolve_model(server.protocol.model)
    assert (await ask(model)).parts[0].text == "Hi"
    await model.aclose()


async def test_model_is_named_and_closes_the_client_that_it_made(server, model):
    assert model.name.endswith(server.protocol.model.partition(":")[2])
    server.answer(Turn("Hi"))
    await ask(model)
    await model.aclose()
    await server.hung_up.wait()


@only("chat", "responses", "anthropic", "google")
@pytest.mark.parametrize("wrap", [lambda model: model, WrapperModel], ids=["bare", "wrapped"])
async def test_callers_model_is_guarded_but_neither_changed_nor_closed(server, wrap):
    async with built_by_the_caller(server) as theirs:
        profile = dict(theirs.profile)
        model = resolve_model(wrap(theirs))
        server.answer(Failure(503), server.cut_after(Turn("Red wine"), "Red "))
        assert [(await failure_of(model)).code for _ in range(2)] == ["provider_unavailable"] * 2
        assert len(server.requests) == 2
        await model.aclose()
        server.answer(Failure(503, headers={"retry-after-ms": "1"}), Turn("Hi"))
        history = [ai.ModelRequest.user_text_prompt("Hello")]
        async with model_request_stream(theirs, history) as events:
            assert [event async for event in events]
        assert theirs.profile == profile


@only("chat")
async def test_fallback_chain_tries_each_model_once_and_still_notices_a_cut(server):
    async with FallbackModel("openai-chat:gpt-4o", "openai-chat:gpt-4o-mini") as chain:
        model = resolve_model(chain)
        server.answer(Failure(401), Failure(429), Failure(503), server.cut_after(Turn("Red wine"), "Red "))
        codes = [(await failure_of(model)).code for _ in range(2)]
    assert codes == ["provider_rate_limited", "provider_unavailable"]
    assert [body["model"] for body in server.requests] == ["gpt-4o", "gpt-4o-mini"] * 2


@only("chat")
async def test_profile_can_accept_a_server_that_never_sends_a_finish_reason(server):
    profile = {"openai_chat_streaming_requires_finish_reason": False}
    async with OpenAIChatModel("local", profile=profile) as theirs:
        server.answer(server.cut_after(Turn("Red wine"), "wine"))
        assert (await ask(resolve_model(theirs))).parts[0].text == "Red wine"


@only("chat")
async def test_capabilities_come_from_the_profile_and_do_not_bind_a_request(server):
    profile = {"supports_forced_tool_choice": False, "supports_json_schema_output": False}
    async with OpenAIChatModel("local", profile=profile) as theirs:
        model = resolve_model(theirs)
        assert model.capabilities == ModelCapabilities(forced_tool_choice=False, native_output=False)
        server.answer(Turn("{}"))
        await ask(model, output_schema=CITY)
    assert server.protocol.output_schema(server.requests[0])["properties"] == CITY["properties"]


@only("chat", "responses", "anthropic", "google")
async def test_current_models_can_do_everything(model):
    assert model.capabilities == ModelCapabilities(native_output=True)


@only("anthropic")
async def test_claude_that_cannot_be_forced_takes_no_recursive_schema(server):
    async with AnthropicModel("claude-sonnet-4-6", profile={"supports_forced_tool_choice": False}) as theirs:
        assert not resolve_model(theirs).capabilities.recursive_schemas


async def test_unknown_kind_of_part_is_stored_opaquely_and_sent_back():
    search = ai.NativeToolCallPart("web_search", {"query": "sky"}, "s1", provider_name="function")
    histories = []
    model = recording_model(histories, {0: search}, "Blue")
    reply = stored(await ask(model))
    assert [type(part) for part in reply.parts] == [Opaque, Text]
    await ask(model, user("Hi"), reply, user("Sure?"))
    assert histories[-1][1].parts[0] == search


async def test_each_message_is_converted_once_and_forgotten_with_it():
    histories = []
    model = recording_model(histories, "OK")
    messages = [user("Hi"), Message("assistant", (Text("Yes?"),)), user("Nothing")]
    await ask(model, *messages[:1])
    await ask(model, *messages)
    assert histories[0][0].parts[0] is histories[1][0].parts[0]
    converted = weakref.ref(histories[1][1])
    histories.clear()
    gc.collect()
    assert converted() is not None
    messages.clear()
    gc.collect()
    assert converted() is None


@only("anthropic")
async def test_soonest_member_of_a_fallback_chain_decides_the_wait(server):
    late, soon = (Failure(429, headers={"Retry-After": seconds}) for seconds in ("900", "7"))
    async with FallbackModel("anthropic:claude-sonnet-4-6", "anthropic:claude-haiku-4-5") as chain:
        model = resolve_model(chain)
        server.answer(late, Failure(529), late, soon, Failure(401), late)
        errors = [await failure_of(model) for _ in range(3)]
    assert [(error.retryable, error.retry_after) for error in errors] == [
        (True, None),
        (True, 7),
        (True, 900),
    ]


@only("anthropic")
async def test_each_thinking_member_of_a_fallback_chain_is_offered_the_forced_tool_alone(server):
    settings = {"anthropic_thinking": {"type": "enabled", "budget_tokens": 1024}}
    async with FallbackModel("anthropic:claude-sonnet-4-6", "anthropic:claude-haiku-4-5") as chain:
        server.answer(Failure(529), Turn("OK"))
        reply = await ask(resolve_model(chain), tools=TOOLS, force_tool="__finish__", settings=settings)
    assert [[tool["name"] for tool in body["tools"]] for body in server.requests] == [["__finish__"]] * 2
    assert reply.provider["answered_by"] == "anthropic:claude-haiku-4-5"


@only("chat", "responses", "anthropic", "google")
async def test_callers_model_works_in_one_event_loop_after_another(server):
    theirs = built_by_the_caller(server)

    async def one_run():
        model = resolve_model(theirs)
        try:
            return (await ask(model)).parts[0].text
        finally:
            await model.aclose()

    for text in ("One", "Two", "Three"):
        server.answer(Turn(text))
        assert await asyncio.to_thread(asyncio.run, one_run()) == text
    assert len(server.requests) == 3


@only("chat")
async def test_callers_own_client_that_kept_a_dead_connection_is_worth_another_try(server):
    model = resolve_model(OpenAIChatModel("local", provider=OpenAIProvider(openai_client=AsyncOpenAI())))
    server.answer(*[Turn("Hi")] * 3)

    async def after_one_failure():
        assert (await failure_of(model)).retryable
        return await ask(model)

    await asyncio.to_thread(asyncio.run, ask(model))
    assert (await asyncio.to_thread(asyncio.run, after_one_failure())).parts[0].text == "Hi"
