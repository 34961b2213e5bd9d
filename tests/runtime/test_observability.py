"""Logs, the health check and spans."""

import asyncio
import json
import logging

from opentelemetry import trace

from helix_dbos import Agent, Helix, Usage, tool
from helix_dbos.testing import Call, Reply, ScriptedModel
from tests.support.agents import agent_calling
from tests.support.operating import echo
from tests.support.waiting import eventually


@tool
def look_up(name: str) -> str:
    """Look someone up."""
    with trace.get_tracer("app").start_as_current_span("query"):
        return "secret result"


@tool
def explode() -> str:
    """Fail."""
    raise ValueError("secret cause")


def broken(messages):
    raise RuntimeError("secret cause")


def clerk():
    model = ScriptedModel(
        [
            Reply(
                calls=[Call("look_up", {"name": "secret argument"}), Call("explode")], usage=Usage(1, 10, 2)
            ),
            Reply("secret answer", usage=Usage(1, 20, 3)),
        ]
    )
    model.name = "acme:large"
    return Agent("clerk", model=model, instructions="secret instructions", tools=[look_up, explode])


def family(spans):
    names = {span.context.span_id: span.name for span in spans}
    return sorted((span.name, names[span.parent.span_id]) for span in spans if span.parent)


async def test_a_run_is_traced_beneath_its_caller_without_content(url, spans):
    failing = Agent("failing", model=ScriptedModel(broken))
    async with Helix(url, agents=[clerk(), failing]) as helix:
        with trace.get_tracer("app").start_as_current_span("request"):
            result = await helix.run("clerk", "secret question", session_id="s")
        assert family(spans()) == [
            ("chat large", "invoke_agent clerk"),
            ("chat large", "invoke_agent clerk"),
            ("execute_tool explode", "invoke_agent clerk"),
            ("execute_tool look_up", "invoke_agent clerk"),
            ("invoke_agent clerk", "request"),
            ("query", "execute_tool look_up"),
        ]
        await helix.run(failing, "secret question")

    by_name = {span.name: span for span in spans()}
    assert dict(by_name["invoke_agent clerk"].attributes) == {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": "clerk",
        "gen_ai.conversation.id": "s",
        "gen_ai.usage.input_tokens": 30,
        "gen_ai.usage.output_tokens": 5,
        "helix.run.id": result.run_id,
    }
    chat = by_name["chat large"]
    assert chat.kind == trace.SpanKind.CLIENT
    assert (chat.attributes["gen_ai.provider.name"], chat.attributes["gen_ai.request.model"]) == (
        "acme",
        "large",
    )
    assert by_name["execute_tool explode"].attributes["error.type"] == "ValueError"
    assert not by_name["invoke_agent failing"].status.is_ok
    assert "secret" not in "".join(span.to_json() for span in spans())


async def test_content_is_traced_when_asked_for(url, spans):
    async with Helix(url, agents=[clerk()], trace_content=True) as helix:
        await helix.run("clerk", "secret question")

    attributes = {span.name: span.attributes for span in spans()}
    [asked, *_] = json.loads(attributes["chat large"]["gen_ai.input.messages"])
    assert asked == {"role": "user", "parts": [{"type": "text", "content": "secret question"}]}
    assert "secret answer" in attributes["chat large"]["gen_ai.output.messages"]
    assert json.loads(attributes["execute_tool look_up"]["gen_ai.tool.call.arguments"]) == {
        "name": "secret argument"
    }


async def test_children_answers_and_blocking_calls_stay_in_their_callers_trace(url, spans):
    parent = agent_calling(Call("echo", {"message": "hi"}), name="parent", tools=[echo().as_tool()])
    asker = agent_calling(
        "wait", name="asker", tools=[tool(lambda: "ok", name="wait", requires_approval=True)]
    )
    async with Helix(url, agents=[parent, asker]) as helix:
        [call] = (await helix.run(asker, "go", session_id="s")).pending
        with trace.get_tracer("app").start_as_current_span("request"):
            await asyncio.to_thread(helix.blocking().run, parent, "go")
            await helix.approve("s", call.tool_call_id)
        await helix.result("s")

    assert [pair for pair in family(spans()) if pair[0].startswith("invoke_agent")] == [
        ("invoke_agent asker", "request"),
        ("invoke_agent echo", "execute_tool echo"),
        ("invoke_agent parent", "request"),
    ]


async def test_a_runs_log_records_name_its_session_and_run(url, caplog):
    caplog.set_level(logging.DEBUG, "helix_dbos")
    async with Helix(url, agents=[clerk(), Agent("failing", model=ScriptedModel(broken))]) as helix:
        results = [await helix.run(name, "go") for name in ("clerk", "failing")]

    seen = [(r.levelname, r.session_id, r.run_id) for r in caplog.records if hasattr(r, "session_id")]
    assert ("INFO", results[0].session_id, results[0].run_id) in seen
    assert ("WARNING", results[1].session_id, results[1].run_id) in seen
    assert "secret answer" not in caplog.text


async def test_health_follows_the_database_and_never_raises(proxy, caplog):
    helix = Helix(proxy.url, agents=[echo()], failover_after=1)
    assert (await helix.health()).problem == "Helix is not open."

    async def healthy():
        return (await helix.health()).ok

    async with helix:
        await eventually(healthy)
        proxy.refuse()
        proxy.cut_all()
        assert "database" in (await helix.health()).problem
        await eventually(lambda: "heartbeat is failing" in caplog.text)
        proxy.restore()
        await eventually(healthy)
