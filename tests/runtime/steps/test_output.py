from collections.abc import Callable

import pytest
from pydantic import BaseModel, Field, computed_field

from helix_dbos import Agent, CompletionUnsupportedError, ModelCapabilities, ToolContext, tool
from helix_dbos.history import history_problem
from helix_dbos.testing import Call, Reply, ScriptedModel
from tests.support.agents import agent_calling, history, tool_rows

NATIVE = ModelCapabilities(forced_tool_choice=False, native_output=True)


class Verdict(BaseModel):
    score: int


class Tree(BaseModel):
    children: list["Tree"] = []


def finish(**arguments):
    return Call("__finish__", arguments)


def judging(*replies, output_type=Verdict, **options):
    return Agent("judge", model=ScriptedModel(list(replies)), output_type=output_type, **options)


@tool
def note(ctx: ToolContext):
    ctx.state["noted"] = True


async def test_calls_beside_the_finish_run_first_and_the_output_is_typed(serve):
    agent = judging(
        Reply(calls=[finish(score="7"), Call("note"), finish(score=1)]),
        Reply(calls=[finish(score=2)]),
        tools=[note],
    )
    helix = await serve(agent)
    result = await helix.run(agent, "go", session_id="s")
    assert (result.status, result.output, result.state) == ("completed", Verdict(score=7), {"noted": True})
    assert (await helix.result("s")).output == Verdict(score=7)
    assert "already finished" in (await tool_rows(helix, "s"))[2].text
    assert (await helix.run(agent, "again", session_id="s")).output == Verdict(score=2)


@pytest.mark.parametrize(
    ("output_type", "arguments", "expected"),
    [
        (list[int], {"result": [1]}, [1]),
        (bool, {"result": False}, False),
        (Tree, {"children": [{}]}, Tree(children=[Tree()])),
    ],
)
async def test_any_type_can_be_the_output(serve, output_type, arguments, expected):
    helix = await serve(agent := judging(Reply(calls=[finish(**arguments)]), output_type=output_type))
    assert (await helix.run(agent, "go")).output == expected
    assert agent.model.requests[0].tools[0].parameters["type"] == "object"


async def test_an_invalid_output_is_a_failed_row_that_the_model_can_mend(serve):
    helix = await serve(agent := judging(Reply(calls=[finish(score="high")]), Reply(calls=[finish(score=9)])))
    assert (await helix.run(agent, "go", session_id="s")).output == Verdict(score=9)
    assert "score" in (await tool_rows(helix, "s"))[0].text


async def test_a_finishing_tool_sees_its_siblings_and_gives_the_output_only_if_it_succeeds(serve):
    @tool(finishes=True)
    def submit(ctx: ToolContext, good: bool):
        return {"score": len(ctx.state) if good else "bad"}

    replies = [
        Reply(calls=[Call("submit", {"good": False})]),
        Reply(calls=[Call("submit", {"good": True}), Call("note")]),
    ]
    helix = await serve(agent := judging(*replies, tools=[submit, note]))
    assert (await helix.run(agent, "go")).output == Verdict(score=1)


@pytest.mark.parametrize(
    "first", [Reply("It is a seven."), Reply(calls=[Call("note")])], ids=["text", "max_steps"]
)
async def test_completion_is_forced_by_tool_choice(serve, first):
    helix = await serve(agent := judging(first, Reply(calls=[finish(score=7)]), tools=[note], max_steps=1))
    assert (await helix.run(agent, "go", session_id="s")).output == Verdict(score=7)
    assert [request.force_tool for request in agent.model.requests] == [None, "__finish__"]
    assert agent.model.requests[1].messages[-1].metadata == {"helixHidden": True}


async def test_completion_is_forced_by_native_output_where_that_is_all_the_model_has(serve):
    helix = await serve(
        agent := judging(Reply("Seven."), Reply('{"score": "x"}'), Reply('{"score": 7}'), capabilities=NATIVE)
    )
    assert (await helix.run(agent, "go")).output == Verdict(score=7)
    forced = agent.model.requests[1]
    assert (forced.force_tool, list(forced.tools), forced.output_schema["required"]) == (None, [], ["score"])


async def test_forcing_is_bounded(serve):
    helix = await serve(agent := judging(*[Reply("No.")] * 4, Reply(calls=[finish(score=1)])))
    result = await helix.run(agent, "go", session_id="s")
    assert (result.error.code, len(agent.model.requests)) == ("framework_forced_completion_exhausted", 4)
    assert history_problem((await history(helix, "s"))[:-1]) is None
    assert (await (await helix.retry("s")).result()).output == Verdict(score=1)


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"capabilities": ModelCapabilities(forced_tool_choice=False)}, "strategy_unavailable"),
        (
            {"capabilities": ModelCapabilities(recursive_schemas=False), "output_type": Tree},
            "schema_unsupported",
        ),
        ({"output_type": Callable[[], int]}, "schema_unsupported"),
    ],
)
async def test_an_entry_refuses_an_agent_that_could_not_finish(serve, options, code):
    helix = await serve(agent := judging(**options))
    with pytest.raises(CompletionUnsupportedError) as refusal:
        await helix.start(agent, "go")
    assert refusal.value.code == f"framework_completion_{code}"
    assert (await helix.sessions()).items == []


async def test_an_answer_whose_run_is_refused_is_kept_for_the_next_resume(serve):
    replies = [Reply(calls=[Call("pay", id="p")]), Reply(calls=[finish(score=1)])]
    tools = [tool(lambda: "paid", name="pay", requires_approval=True)]
    able = await serve(judging(*replies, tools=tools))
    unable = await serve(
        judging(*replies, tools=tools, capabilities=ModelCapabilities(forced_tool_choice=False))
    )
    await able.run("judge", "go", session_id="s")
    with pytest.raises(CompletionUnsupportedError):
        await unable.approve("s", "p")
    assert (await able.deny("s", "p")).status == "already_completed"
    assert (await (await able.resume("s")).result()).output == Verdict(score=1)
    assert (await tool_rows(able, "s"))[0].text == "paid"


class Doubled(BaseModel, extra="forbid"):
    number: int

    @computed_field
    def twice(self) -> int:
        return 2 * self.number


async def test_a_finishing_tool_may_return_a_model_with_a_computed_field(serve):
    finish = tool(lambda: Doubled(number=1), name="finish", finishes=True)
    helix = await serve(agent := agent_calling("finish", tools=[finish], output_type=Doubled))
    assert (await helix.run(agent, "go")).output == Doubled(number=1)


async def test_an_output_that_could_not_be_read_back_is_refused_by_its_field(serve):
    class Reasoned(BaseModel):
        why: str = Field(exclude=True)

    helix = await serve(agent := agent_calling(Call("__finish__", {"why": "so"}), output_type=Reasoned))
    assert (await helix.run(agent, "go", session_id="s")).status == "failed"
    assert "needs a default. The output is not valid: why" in (await tool_rows(helix, "s"))[0].text


@pytest.mark.parametrize("native", [False, True])
async def test_a_fork_of_a_finished_turn_has_its_output(serve, native):
    replies = [
        Reply("Hm."),
        Reply('{"number": 1}') if native else Reply(calls=[Call("__finish__", {"number": 1})]),
    ]
    able = ModelCapabilities(forced_tool_choice=not native, native_output=native)
    helix = await serve(
        agent := Agent("a", model=ScriptedModel(replies, capabilities=able), output_type=Doubled)
    )
    await helix.run(agent, "go", session_id="s")
    fork = await helix.fork("s", (await helix.checkpoints("s")).items[-1].id)
    assert (await helix.result(fork)).output == Doubled(number=1)
