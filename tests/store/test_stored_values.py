import base64
import json
import math
import os
import pickle
import random
import sys

import pytest
from pydantic import BaseModel, ConfigDict

from helix_dbos import Agent, Helix, InvalidInputError, RunStartRejectedError, StoreLimits, ToolContext, tool
from helix_dbos.session.codec import from_jsonb, to_jsonb
from helix_dbos.testing import Call, Reply, ScriptedModel
from tests.support.agents import agent_calling, all_chunks, history, streamed_text, tool_rows
from tests.support.waiting import eventually

AWKWARD = [
    "a\x00b",
    "\\u0000",
    "\\\x00",
    "\ufdd0",
    "\ufdd00",
    "\x1e\x1f\n\u2028",
    "'; DROP TABLE x; %s {schema}",
    "1e23,",
]
NUMBERS = [1e23, -1.5e300, 5e-324, 1.0, 1, 10**40, 0.1, True, 1.7976931348623157e308]


def random_value(chance, depth=0):
    kind = chance.randrange(4 if depth < 3 else 2)
    if kind == 0:
        return "".join(chance.choices([*AWKWARD, '"', "\\", "0", "e+5]"], k=3))
    if kind == 1:
        return chance.choice([*NUMBERS, None, chance.uniform(-1, 1) * 10 ** chance.randrange(-300, 300)])
    items = [random_value(chance, depth + 1) for _ in range(3)]
    return items if kind == 2 else dict(zip(chance.sample(AWKWARD, 3), items, strict=True))


def test_jsonb_gives_back_what_it_was_given(sql):
    chance = random.Random(1)
    for value in (random_value(chance) for _ in range(400)):
        [(stored,)] = sql("SELECT %s::jsonb::text", to_jsonb(value).decode())
        assert json.dumps(from_jsonb(stored), sort_keys=True) == json.dumps(value, sort_keys=True)


async def test_awkward_text_reads_back_equal_wherever_it_is_put(serve):
    said, value = "|".join(AWKWARD), dict.fromkeys(reversed(AWKWARD), NUMBERS)

    @tool
    def keep(ctx: ToolContext, given: dict):
        ctx.state.update(given)
        return given

    script = [Reply(calls=[Call("keep", {"given": value})] * 2), Reply(AWKWARD)]
    helix = await serve(agent := Agent("a", model=ScriptedModel(script), tools=[keep]))
    session_id = "\ufdd00 '%s\" {schema}"
    await helix.run(agent, said, session_id=session_id, user_id=session_id, metadata=value, context=value)
    snapshot, info = await helix.snapshot(session_id), await helix.session(session_id)
    user, reply, first, last, answer = snapshot.messages
    assert (user.text, answer.text) == (said, "".join(AWKWARD))
    for in_order in (reply.calls[0].arguments["given"], first.tool_result.result, last.tool_result.result):
        assert json.dumps(in_order) == json.dumps(value)
    assert repr(snapshot.state[AWKWARD[0]]) == repr(NUMBERS * 2)
    assert info.metadata == info.context == value and info.user_id == session_id
    assert streamed_text(await all_chunks(helix, session_id), session_id) == answer.text
    assert (await helix.sessions(metadata={AWKWARD[0]: [1e23]}, user_id=session_id)).items == [info]


async def test_a_staged_result_keeps_its_key_order_for_another_process(app):
    found = {"zebra": 1, "a": {"long key": 2, "b": 3}}
    tools = [tool(lambda: found, name="find"), tool(lambda: 0, name="pay", requires_approval=True)]
    agent = agent_calling("find", Call("pay", id="p"), tools=tools)
    async with app(agents=[agent]) as helix:
        await helix.run(agent, "go", session_id="s")
    async with app(agents=[agent]) as helix:
        [staged] = (await helix.snapshot("s")).staged
        await helix.approve("s", "p")
        await helix.result("s")
    assert staged.text == agent.model.requests[-1].messages[2].text == '{"zebra":1,"a":{"long key":2,"b":3}}'


async def test_a_value_that_names_code_is_only_data_and_dbos_rows_hold_no_pickle(serve, web, sql):
    value = {
        "tagged": {"__class__": "this.s", "__module__": "this", "py/object": "this.s", "type": "this.s"},
        "pickled": base64.b64encode(pickle.dumps(Report(), 0).replace(__name__.encode(), b"this")).decode(),
    }

    def keep(ctx: ToolContext):
        ctx.state.update(value)
        return value

    helix = await serve(agent_calling("keep", tools=[keep]))
    await helix.run("agent", "go", session_id="s", context=value)
    [row] = await tool_rows(web, "s")
    assert (
        row.tool_result.result == (await web.result("s")).state == (await web.session("s")).context == value
    )
    assert "this" not in sys.modules
    await eventually(lambda: sql("SELECT 1 FROM helix.workflow_status WHERE status = 'SUCCESS'"))
    for table in ("workflow_status", "operation_outputs"):
        assert sql(f"SELECT DISTINCT serialization FROM helix.{table}") == [("portable_json",)]


class Unspeakable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize("where", ["tool", "model"])
async def test_a_failure_is_recorded_whatever_it_contains(serve, web, where):
    failures = {"odd": ValueError("\x00\ud800\\u0000" * 100_000), "mute": Unspeakable()}

    def fail(ctx: ToolContext):
        raise failures[ctx.session_id]

    def broken(messages):
        raise failures[messages[0].text]

    model = ScriptedModel(broken if where == "model" else [Reply(calls=[Call("fail")]), Reply("done")])
    limits = StoreLimits(max_message_bytes=1000, max_state_bytes=1000)
    helix = await serve(Agent("agent", model=model, tools=[fail]), limits=limits)
    for name, failure in failures.items():
        await helix.run("agent", name, session_id=name)
        result, rows = await web.result(name), await tool_rows(web, name)
        assert result.status == ("failed" if where == "model" else "completed")
        assert type(failure).__name__ in (result.error.message if result.error else rows[0].text)


async def test_lone_surrogates_and_nan_become_valid_json(serve, sql):
    script = [Reply(calls=[Call("stats")]), Reply(["cut \ud83d", "\ude00 and \ud83d"])]
    stats = tool(lambda: {"mean": math.nan, "text": "ok \ud83d"}, name="stats")
    helix = await serve(agent := Agent("a", model=ScriptedModel(script), tools=[stats]))
    await helix.run(agent, "hi \udc00", session_id="s")
    user, _, row, answer = await history(helix, "s")
    assert (user.text, row.text) == ("hi \ufffd", '{"mean":"NaN","text":"ok \ufffd"}')
    assert streamed_text(await all_chunks(helix, "s"), "s") == answer.text == "cut 😀 and \ufffd"


class Report(BaseModel):
    report: dict = {}
    count: int = 0


async def test_a_write_that_cannot_be_stored_or_is_invalid_is_a_failed_row_naming_it(serve):
    @tool
    def attach(ctx: ToolContext[Report]):
        with open(os.devnull) as file:
            ctx.state.report["x"] = file

    @tool
    def miscount(ctx: ToolContext[Report]):
        ctx.state.count = "many"

    helix = await serve(
        agent := agent_calling("attach", "miscount", tools=[attach, miscount], state_type=Report)
    )
    result = await helix.run(agent, "go", session_id="s")
    assert (result.text, result.state) == ("done", Report())
    attached, miscounted = await tool_rows(helix, "s")
    assert "state.report.x" in attached.text and "count: Input should be a valid integer" in miscounted.text


@pytest.mark.parametrize("session_id", ["", " ", os.urandom(2000).hex()], ids=["empty", "blank", "long"])
async def test_a_bad_session_id_is_refused_before_any_write(serve, sql, session_id):
    helix = await serve("a", worker=False)
    with pytest.raises(InvalidInputError, match="session id"):
        await helix.start("a", "hi", session_id=session_id)
    assert sql("SELECT count(*) FROM helix.agent_sessions") == [(0,)]


@pytest.mark.parametrize("option", ["state", "context", "metadata"])
async def test_json_that_nests_too_deep_is_refused_before_any_write(web, sql, option):
    with pytest.raises(InvalidInputError, match="100 levels"):
        await web.start("a", "hi", **{option: {"deep": json.loads("[" * 100 + "]" * 100)}})
    assert sql("SELECT count(*) FROM helix.agent_sessions") == [(0,)]


class Before(BaseModel):
    total: str = "a lot"
    retired: int = 1


class Grown(BaseModel):
    model_config = ConfigDict(extra="forbid")
    total: str = ""
    tags: list[str] = ["new"]


class Retyped(BaseModel):
    total: int = 0
    tags: list[str] = ["new"]


async def test_after_a_deploy_new_fields_default_old_ones_stay_and_a_mismatch_is_typed(helix_database_url):
    @tool(requires_approval=True)
    def tag(ctx: ToolContext):
        ctx.state.tags.append("approved")

    def deploy(state_type):
        return Helix(helix_database_url, agents=[agent_calling("tag", tools=[tag], state_type=state_type)])

    async with deploy(Before) as helix:
        [call] = (await helix.run("agent", "go", session_id="s")).pending
    async with deploy(Retyped) as helix:
        with pytest.raises(RunStartRejectedError, match="total: Input should be a valid integer"):
            await helix.approve("s", call.tool_call_id)
        snapshot = await helix.snapshot("s")
        assert (snapshot.status, snapshot.pending, len(snapshot.messages)) == ("paused", [], 2)
        assert (await helix.result("s")).state == {"total": "a lot", "retired": 1}
    async with deploy(Grown) as helix:
        assert (await (await helix.resume("s")).result()).state == Grown(
            total="a lot", tags=["new", "approved"]
        )
        assert (await helix.snapshot("s")).state["retired"] == 1


async def test_every_table_says_which_format_its_rows_are_in(sql):
    lacking = sql("""
        SELECT table_name FROM information_schema.columns WHERE table_name LIKE 'agent\\_%'
        GROUP BY 1 HAVING NOT bool_or(column_name = 'format') ORDER BY 1
    """)
    # The filters are copies that a trigger makes, the takers are only names, and the secret is one random value.
    assert [name for (name,) in lacking] == [
        "agent_filters",
        "agent_migrations",
        "agent_result_takers",
        "agent_secrets",
    ]


async def test_twice_the_steps_that_append_to_state_store_twice_the_bytes(serve, sql):
    @tool
    async def note(ctx: ToolContext):
        ctx.state.setdefault("notes", []).append(os.urandom(512).hex())

    def script(messages):
        return Reply(calls=[Call("note")]) if len(messages) // 2 < int(messages[0].text) else Reply("done")

    def stored():
        return sql("SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables")[0][0]

    helix = await serve(agent := Agent("a", model=ScriptedModel(script), tools=[note], max_steps=300))
    grown = []
    for steps in (3, 100, 200):
        before = stored()
        assert len((await helix.run(agent, str(steps))).state["notes"]) == steps
        grown.append(stored() - before)
    assert grown[2] < 2.3 * float(grown[1])


async def test_a_large_state_reads_whole_in_mid_run_and_is_queryable_after_it(serve, sql):
    seen = []

    @tool
    async def count(ctx: ToolContext):
        seen.append((await helix.snapshot("s")).state["n"])
        ctx.state["n"] += 1

    script = [*[Reply(calls=[Call("count")])] * 3, Reply("done")]
    helix = await serve(agent := Agent("a", model=ScriptedModel(script), tools=[count]))
    await helix.run(agent, "go", session_id="s", state={"n": 0, "bulk": "x" * 100_000})
    assert seen == [0, 1, 2]
    assert sql("SELECT state->'n' FROM helix.agent_states") == [(3,)]
