"""State types whose stored form is not simply what a tool wrote: sets, validators and aliases."""

import asyncio

import pytest
from pydantic import BaseModel, ConfigDict, Field, SecretStr, field_validator
from pydantic.alias_generators import to_camel
from typing_extensions import TypedDict

from helix_dbos import Agent, Helix, Hooks, InvalidInputError, RunStartRejectedError, ToolContext, tool
from helix_dbos.testing import Call, Reply, ScriptedModel
from tests.support.agents import agent_calling, tool_rows

Context = ToolContext[dict]


def stepping(state_type, *steps):
    """An agent whose steps call these functions of the state, each step's in parallel."""
    edits = [edit for step in steps for edit in step]

    @tool
    def edit(ctx: "Context", index: int):
        edits[index](ctx.state)

    replies = [Reply(calls=[Call("edit", {"index": edits.index(each)}) for each in step]) for step in steps]
    return Agent("a", model=ScriptedModel([*replies, Reply("done")]), state_type=state_type, tools=[edit])


class Tags(TypedDict):
    tags: set[str]


async def test_parallel_additions_to_a_set_all_survive_and_later_edits_find_their_items(serve):
    first = [lambda state, tag=tag: state["tags"].add(tag) for tag in "cbz"]
    second = [lambda state: (state["tags"].discard("c"), state["tags"].add("d"))]
    helix = await serve(agent := stepping(Tags, first, second))
    assert (await helix.run(agent, "go", state={"tags": {"m"}})).state == {"tags": set("mbzd")}


class Task(BaseModel):
    priority: int
    notes: list[str] = []


class Board(BaseModel):
    tasks: list[Task] = []

    @field_validator("tasks")
    @classmethod
    def by_priority(cls, tasks):
        return sorted(tasks, key=lambda task: task.priority)


async def test_a_write_lands_on_its_item_although_a_validator_sorts_and_fills_in(serve):
    adds = [
        lambda state, priority=priority: state.tasks.append({"priority": priority}) for priority in (3, 2, 1)
    ]
    agent = stepping(Board, adds[:2], adds[2:], [lambda state: state.tasks[0].notes.append("first")])
    result = await (await serve(agent)).run(agent, "go")
    assert result.state.tasks == [Task(priority=1, notes=["first"]), Task(priority=2), Task(priority=3)]


class Aliased(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, extra="forbid")
    order_id: int = 0
    written: int = Field(0, serialization_alias="out")
    key: SecretStr | None = None


async def test_aliased_fields_keep_their_values_and_a_secret_is_refused_rather_than_masked(serve):
    edits = [
        lambda state: setattr(state, "written", 7),
        lambda state: setattr(state, "key", SecretStr("abc")),
    ]
    helix = await serve(agent := stepping(Aliased, edits))
    result = await helix.run(agent, "go", session_id="s", state={"orderId": 9})
    assert (result.state.order_id, result.state.written) == (9, 7)
    assert "state.key is a secret" in (await tool_rows(helix, "s"))[1].text
    await helix.run(agent, "go", session_id="s", state={"order_id": 10})
    assert (await helix.snapshot("s")).state == {"order_id": 10, "written": 7, "key": None}


async def test_a_state_key_that_the_type_lacks_is_refused(serve):
    helix = await serve(agent := stepping(Board))
    with pytest.raises(InvalidInputError, match="no field 'taks'"):
        await helix.start(agent, "go", state={"taks": []})


async def test_an_output_with_aliases_is_typed(serve):
    helix = await serve(
        agent := agent_calling(Call("__finish__", {"orderId": 1, "written": 2}), output_type=Aliased)
    )
    assert (await helix.run(agent, "go")).output == Aliased(orderId=1, written=2)


class Slot(BaseModel):
    items: list[str] = Field([], max_length=1)


@pytest.mark.parametrize("closer", ["interrupt while running", "interrupt while paused", "message"])
async def test_writes_that_are_invalid_together_are_not_stored_by_a_stop_or_a_message(serve, closer):
    async def last():
        await asyncio.Event().wait()

    add = tool(lambda ctx: ctx.state.items.append("x"), name="add")
    tools = [add, tool(last, requires_approval=closer != "interrupt while running")]
    script = [Reply(calls=[Call("add"), Call("add"), Call("last")]), Reply("next")]
    helix = await serve(agent := Agent("a", model=ScriptedModel(script), state_type=Slot, tools=tools))
    run, ends = await helix.start(agent, "go", session_id="s"), 0
    async for chunk in run.stream():
        ends += chunk.type == "tool_end"
        if ends == 2 and closer == "interrupt while running":
            await helix.interrupt("s")
    if closer == "interrupt while paused":
        await helix.interrupt("s")
    result = await helix.run(agent, "go on", session_id="s")
    assert (result.text, result.state) == ("next", Slot())
    assert all(row.tool_result.failed for row in await tool_rows(helix, "s"))


class Texts(BaseModel):
    value: str | None = None


class Numbers(BaseModel):
    value: int | None = None


async def test_a_staged_write_that_a_deploy_has_retyped_refuses_the_run(helix_database_url):
    tools = [
        tool(lambda ctx: setattr(ctx.state, "value", "abc"), name="set"),
        tool(lambda: 0, name="pay", requires_approval=True),
    ]

    def deploy(state_type):
        return Helix(
            helix_database_url,
            agents=[agent_calling("set", Call("pay", id="p"), tools=tools, state_type=state_type)],
        )

    async with deploy(Texts) as helix:
        await helix.run("agent", "go", session_id="s")
    async with deploy(Numbers) as helix:
        with pytest.raises(RunStartRejectedError, match="value: Input should be a valid integer"):
            await helix.approve("s", "p")


class Line(TypedDict):
    sku: str


class Basket(TypedDict):
    lines: list[Line]


async def test_a_retired_field_stays_with_its_item_when_the_list_shifts(serve):
    noted = [{"sku": sku, "note": f"about {sku}"} for sku in "ab"]
    before = await serve(agent := stepping(None))
    await before.run(agent, "go", session_id="s", state={"lines": noted})
    await before.__aexit__()
    rotate = [lambda state: (state["lines"].pop(0), state["lines"].append({"sku": "z"}))]
    helix = await serve(agent := stepping(Basket, [], rotate))
    await helix.run(agent, "go on", session_id="s")
    assert (await helix.snapshot("s")).state == {"lines": [noted[1], {"sku": "z"}]}


@pytest.mark.parametrize("changer", ["hook", "retry"])
async def test_a_staged_write_finds_its_item_in_a_state_that_changed_beneath_it(serve, changer):
    todo, urgent = {"id": "a\x00", "done": False}, {"id": "urgent", "done": False}

    def put_first(event):
        if event.step and changer == "hook" and urgent not in event.state["todo"]:
            event.state["todo"].insert(0, urgent)

    tick = tool(lambda ctx: ctx.state["todo"][0].update(done=True), name="tick")
    log = tool(lambda ctx: ctx.state["todo"][0].update(seen=1e23), name="log", sequential=True)
    gates = [tool(lambda: 0, name=name, requires_approval=True, sequential=True) for name in ("pay", "ship")]
    calls = ["tick", "log", Call("pay", id="pay"), Call("ship", id="ship")]
    agent = agent_calling(*calls, tools=[tick, log, *gates], hooks=Hooks(on_agent_start=put_first))
    helix = await serve(agent)
    await helix.run(agent, "go", session_id="s", state={"todo": [todo]})
    if changer == "retry":
        await helix.abort("s")
        await (await helix.retry("s", state={"todo": [urgent, todo]})).result()
    for call in ("pay", "ship"):  # After the second pause, the writes are read from the database.
        await helix.approve("s", call)
        result = await helix.result("s")
    assert result.state == {"todo": [urgent, todo | {"done": True, "seen": 1e23}]}


class Address(BaseModel, extra="forbid"):
    city: str


class Customer(BaseModel):
    home: Address
    work: Address | None = None


async def test_a_nested_model_that_forbids_extras_keeps_a_retired_field_and_refuses_a_new_one(serve):
    before = await serve(agent := stepping(None))
    await before.run(agent, "go", session_id="s", state={"home": {"city": "Oslo", "fax": "1"}})
    await before.__aexit__()
    helix = await serve(
        agent := stepping(Customer, [], [lambda state: setattr(state.home, "city", "Bergen")])
    )
    with pytest.raises(InvalidInputError, match=r"work\.fax"):
        await helix.run(agent, "go on", session_id="s", state={"work": {"city": "Oslo", "fax": "2"}})
    await helix.run(agent, "go on", session_id="s", state={"work": None})
    assert (await helix.snapshot("s")).state == {"home": {"city": "Bergen", "fax": "1"}, "work": None}
