import pytest
from sqlalchemy import text

from helix_dbos import (
    POSTGRES_MAX_JSONB_BYTES,
    Agent,
    HelixError,
    Hooks,
    StateSizeExceededError,
    StoreLimits,
    ToolContext,
    client_tool,
    tool,
)
from helix_dbos.session import sizes
from helix_dbos.session.sizes import ALWAYS_FITS_BYTES, SizeCheck
from helix_dbos.testing import Call, Reply, ScriptedModel
from tests.support.agents import agent_calling, all_chunks, history, streamed_text, tool_rows

STAGED = StoreLimits(max_staged_write_bytes=1000)
STATE = StoreLimits(max_state_bytes=1000)


def writer(name="write", ran=None, **options):
    async def write(ctx: ToolContext, key: str, size: int):
        ctx.state[key] = "é" * (size // 2)
        if ran is not None:
            ran.append(key)
        if options.get("transactional"):
            await ctx.db.execute(text("INSERT INTO effects VALUES (:key)"), {"key": key})
        if key == "raises":
            raise ValueError("own fault")
        return "written"

    return tool(write, name=name, **options)


def write(key, size, name="write"):
    return Call(name, {"key": key, "size": size}, id=key)


@pytest.mark.parametrize("hooked", [True, False])
async def test_a_refused_write_is_a_typed_failed_row_and_the_run_goes_on(serve, hooked):
    told, changes = {}, []
    hooks = Hooks(
        after_tool=lambda event: told.update({event.tool_call_id: event}), on_state_change=changes.append
    )
    calls = [write("small", 10), write("raises", 5000), write("big", 2000)]
    helix = await serve(
        agent := agent_calling(*calls, tools=[writer()], hooks=hooks if hooked else None), limits=STAGED
    )
    result = await helix.run(agent, "go", session_id="s")
    assert (result.text, list(result.state)) == ("done", ["small"])
    _, raised, rejected = await tool_rows(helix, "s")
    assert raised.metadata == {"helixToolFailed": True} and "own fault" in raised.text
    size = len('[{"op":"add","path":"/big","value":""}]') + 2000
    facts = {"operation": "stage", "sizeBytes": size, "limitBytes": 1000, "changedKeys": ["big"]}
    assert rejected.metadata == {
        "helixToolFailed": True,
        "helixSynthetic": {"kind": "state_write_rejected", "code": "state_size_exceeded", **facts},
    }
    said = rejected.tool_result.result["error"]
    assert all(part in said for part in ("'write'", str(size), "1000", "big", "reference"))
    chunks = await all_chunks(helix, "s")
    assert [c.error for c in chunks if c.type == "tool_end" and c.tool_call_id == "big"] == [said]
    assert [op["path"] for c in chunks if c.type == "state_patch" for op in c.patches] == ["/small"]
    if hooked:
        error = told["big"].error
        assert (told["big"].success, type(error), str(error)) == (False, StateSizeExceededError, said)
        assert (error.session_id, error.tool_call_id, error.size_bytes) == ("s", "big", size)
        assert [event.changed_keys for event in changes] == [["small"]]


async def test_a_finishing_tool_whose_write_is_refused_gives_no_output(serve):
    helix = await serve(
        agent := agent_calling(write("big", 2000), tools=[writer(finishes=True)]), limits=STAGED
    )
    result = await helix.run(agent, "go")
    assert (result.text, result.output) == ("done", None)


async def test_a_transactional_tool_whose_write_is_refused_rolls_back(serve, sql):
    sql("CREATE TABLE effects (key text)")
    calls = [write("big", 2000), write("small", 10)]
    helix = await serve(agent := agent_calling(*calls, tools=[writer(transactional=True)]), limits=STAGED)
    assert (await helix.run(agent, "go")).text == "done"
    assert sql("SELECT * FROM effects") == [("small",)]


async def test_a_transactional_tool_whose_result_is_too_large_rolls_back(serve, sql):
    @tool(transactional=True)
    async def book(ctx: ToolContext):
        await ctx.db.execute(text("INSERT INTO effects VALUES ('booked')"))
        return "x" * 3000

    sql("CREATE TABLE effects (key text)")
    helix = await serve(agent_calling("book", tools=[book]), limits=StoreLimits(max_message_bytes=2000))
    assert (await helix.run("agent", "go", session_id="s")).text == "done"
    [row] = await tool_rows(helix, "s")
    assert ("over the 2000-byte" in row.text, sql("SELECT * FROM effects")) == (True, [])


async def test_an_approved_tool_that_would_overfill_the_state_fails_alone(serve, sql):
    sql("CREATE TABLE effects (key text)")
    calls = [write("big", 600), write("raises", 10)]
    helix = await serve(
        agent_calling(*calls, tools=[writer(requires_approval=True, transactional=True)]), limits=STATE
    )
    await helix.run("agent", "go", session_id="s", state={"old": "x" * 600})
    await helix.approve("s", "big")
    await helix.approve("s", "raises")
    result = await helix.result("s")
    assert (result.text, list(result.state), sql("SELECT * FROM effects")) == ("done", ["old"], [])
    rejected, raised = await tool_rows(helix, "s")
    facts, folded = rejected.metadata["helixSynthetic"], len('{"old":"","big":""}') + 1200
    assert (facts["kind"], facts["operation"], facts["sizeBytes"]) == (
        "state_write_rejected",
        "state",
        folded,
    )
    assert f"would be {folded} bytes" in rejected.text
    assert raised.metadata["helixToolFailed"] and "own fault" in raised.text


STAGING = Hooks(after_tool=lambda event: None)
"""Without a hook that follows it, a step's last result is never staged."""


def refuse_results(sql, sqlstate):
    sql(f"""
        CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN RAISE EXCEPTION 'no' USING ERRCODE = '{sqlstate}'; END $$;
        CREATE TRIGGER refuse BEFORE INSERT OR UPDATE ON helix.agent_staging
        FOR EACH ROW WHEN (NEW.result IS NOT NULL) EXECUTE FUNCTION refuse()
    """)


async def test_any_other_definite_staging_failure_fails_the_run_but_not_an_approved_call(serve, sql):
    refuse_results(sql, "23514")
    plain = agent_calling(write("k", 10), name="plain", tools=[writer()], hooks=STAGING)
    gated = agent_calling(write("k", 10), name="gated", tools=[writer(requires_approval=True)], hooks=STAGING)
    helix = await serve(plain, gated)
    error = (await helix.run(plain, "go")).error
    assert (error.code, error.retryable) == ("state_store_rejected", False)
    await helix.run(gated, "go", session_id="s")
    await helix.approve("s", "k")
    result = await helix.result("s")
    assert (result.text, result.state) == ("done", {})
    assert "23514" in (await tool_rows(helix, "s"))[0].text


async def test_an_approved_call_whose_result_keeps_being_refused_runs_again_at_a_later_entry(serve, sql):
    refuse_results(sql, "40001")
    ran = []
    helix = await serve(
        agent_calling(write("k", 10), tools=[writer(ran=ran, requires_approval=True)], hooks=STAGING)
    )
    await helix.run("agent", "go", session_id="s")
    await helix.approve("s", "k")
    error = (await helix.result("s")).error
    assert (error.code, error.retryable, await tool_rows(helix, "s")) == ("transport_error", True, [])
    sql("DROP TRIGGER refuse ON helix.agent_staging")
    assert ((await (await helix.resume("s")).result()).text, ran) == ("done", ["k", "k"])


async def test_an_oversized_result_is_a_plain_failed_row_with_both_sizes(serve):
    ran, told = [], []

    @tool
    def fetch(ctx: ToolContext):
        ran.append(1)
        ctx.state["fetched"] = True
        return "x" * 3_000_000

    agent = agent_calling("fetch", tools=[fetch], hooks=Hooks(after_tool=told.append))
    helix = await serve(agent, limits=StoreLimits(max_message_bytes=1_000_000))
    result = await helix.run(agent, "go", session_id="s")
    [row], [error] = await tool_rows(helix, "s"), [event.error for event in told]
    assert (result.text, result.state, ran, row.metadata) == ("done", {}, [1], {"helixToolFailed": True})
    assert (error.operation, error.limit_bytes) == ("step", 1_000_000) and error.size_bytes > 3_000_000
    assert f"{error.size_bytes} bytes, over the 1000000-byte" in row.text
    assert [(c.result, c.error) for c in await all_chunks(helix, "s") if c.type == "tool_end"] == [
        (None, str(error))
    ]


async def test_a_folded_state_over_the_limit_fails_the_run_and_a_retry_keeps_what_committed(serve, sql):
    sql("CREATE TABLE effects (key text)")
    ran = []
    tools = [writer(ran=ran), writer("book", ran=ran, transactional=True)]
    agent = agent_calling(write("a", 600), write("b", 600, "book"), tools=tools)
    helix = await serve(agent, limits=STATE)
    result = await helix.run(agent, "go", session_id="s", state={"old": 1})
    error = result.error
    assert (type(error), error.operation, error.changed_keys) == (StateSizeExceededError, "step", ["a", "b"])
    assert (error.retryable, result.state, (await helix.session("s")).status) == (False, {"old": 1}, "failed")
    told = [(row.tool_result.failed, "were committed" in row.text) for row in await tool_rows(helix, "s")]
    assert told == [(True, False), (True, True)]
    roomier = await serve(agent)
    assert set((await (await roomier.retry("s")).result()).state) == {"old", "a", "b"}
    assert (sorted(ran), sql("SELECT * FROM effects")) == (["a", "a", "b"], [("b",)])


@pytest.mark.parametrize("closer", ["message", "interrupt"])
async def test_staged_writes_that_do_not_fit_cannot_keep_a_paused_step_open(serve, closer):
    ask = client_tool("ask", description="", input={"type": "object"})
    script = [Reply(calls=[write("a", 600), write("b", 600), Call("ask")]), Reply("moved on")]
    helix = await serve(agent := Agent("a", model=ScriptedModel(script), tools=[writer(), ask]), limits=STATE)
    await helix.run(agent, "go", session_id="s")
    if closer == "interrupt":
        await helix.interrupt("s")
    result = await helix.run(agent, "next", session_id="s")
    assert (result.text, result.state) == ("moved on", {})
    kinds = [row.metadata["helixSynthetic"]["kind"] for row in await tool_rows(helix, "s")]
    assert kinds == ["state_write_rejected", "state_write_rejected", "not_executed"]


async def test_an_oversized_reply_output_or_pause_fails_the_run_typed(serve):
    ask = client_tool("ask", description="", input={"type": "object"})
    long = {"result": "x" * 1500}
    agents = {
        "step": Agent("reply", model=ScriptedModel([Reply("word " * 1000)])),
        "state": agent_calling(Call("__finish__", long), name="output", output_type=str),
    }
    pausing = agent_calling(Call("ask", long), name="pause", tools=[ask])
    helix = await serve(
        *agents.values(), pausing, limits=StoreLimits(max_state_bytes=1000, max_message_bytes=4000)
    )
    for operation, agent in [*agents.items(), ("state", pausing)]:
        result = await helix.run(agent, "go", session_id=agent.name)
        assert (result.error.code, result.error.operation) == ("state_size_exceeded", operation)
        assert len(agent.model.requests) == 1 and (await helix.session(agent.name)).status == "failed"
    assert streamed_text(await all_chunks(helix, "reply"), "reply") == ""


async def test_a_completion_hook_that_grows_the_state_too_far_fails_over_the_stored_state(serve):
    hooks = Hooks(on_agent_complete=lambda event: event.state.update(summary="x" * 2000))
    helix = await serve(agent := agent_calling(write("k", 10), tools=[writer()], hooks=hooks), limits=STATE)
    result = await helix.run(agent, "go", session_id="s")
    assert (result.error.changed_keys, list((await helix.snapshot("s")).state)) == (["summary"], ["k"])
    assert (await history(helix, "s"))[-1].text == "done"


async def test_an_oversized_entry_writes_nothing(serve):
    helix = await serve("a", worker=False, limits=StoreLimits(max_state_bytes=100, max_message_bytes=100))
    for operation, message, state in (("append", "x" * 101, None), ("state", "hi", {"k": "x" * 101})):
        with pytest.raises(StateSizeExceededError) as refusal:
            await helix.start("a", message, session_id="s", state=state)
        assert (refusal.value.operation, refusal.value.session_id, refusal.value.limit_bytes) == (
            operation,
            "s",
            100,
        )
    assert (await helix.sessions()).items == []


async def test_an_answer_too_large_alone_or_with_the_others_is_refused_and_earlier_ones_stay(serve):
    ask = client_tool("ask", description="", input={"type": "object"})
    agent = agent_calling(Call("ask", id="a"), Call("ask", id="b"), tools=[ask])
    helix = await serve(agent, limits=STATE, max_result_bytes=700)
    await helix.run(agent, "go", session_id="s")
    await helix.submit_tool_result("s", "a", result="x" * 600)
    for size, limit in ((701, 700), (600, 1000)):
        with pytest.raises(StateSizeExceededError) as refusal:
            await helix.submit_tool_result("s", "b", result="x" * size)
        assert (refusal.value.limit_bytes, refusal.value.tool_call_id) == (limit, "b")
    await helix.submit_tool_result("s", "b", result=None)
    await helix.result("s")
    assert [row.text for row in await tool_rows(helix, "s")] == ["x" * 600, "null"]


@pytest.mark.parametrize(("limits", "expected"), [(StoreLimits(), 1024 * 1024), (STATE, 1000)])
async def test_the_answer_limit_is_a_megabyte_or_the_state_limit(serve, limits, expected):
    ask = client_tool("ask", description="", input={"type": "object"})
    helix = await serve(agent_calling(Call("ask", id="a"), tools=[ask]), limits=limits)
    await helix.run("agent", "go", session_id="s")
    with pytest.raises(StateSizeExceededError, match=f"{expected}-byte"):
        await helix.submit_tool_result("s", "a", result="x" * expected)


def test_a_value_known_not_to_fit_postgres_is_refused_before_it_is_sent():
    measured = SizeCheck("It", "stage", "s")
    for value in ("x" * 2**28, {"flat": [0] * (2**24 + 1)}):
        with pytest.raises(StateSizeExceededError) as refusal:
            measured.jsonb(value, None)
        assert refusal.value.limit_bytes == POSTGRES_MAX_JSONB_BYTES == 2**28 - 1


def test_an_object_with_more_keys_than_postgres_takes_is_refused_before_it_is_sent(monkeypatch):
    for limit in ("_MAX_ARRAY_ITEMS", "_MAX_OBJECT_KEYS"):
        monkeypatch.setattr(sizes, limit, 2)  # The real one would take a gigabyte.
    measured = SizeCheck("It", "stage", "s")
    assert measured.jsonb([{"a": 1, "b": 2}], None)
    with pytest.raises(StateSizeExceededError):
        measured.jsonb([{"a": 1, "b": 2, "c": 3}], None)


def numbers(ctx: ToolContext, key: str, millions: int):
    """Two bytes a number as JSON, and twelve as jsonb."""
    ctx.state[key] = [[1] * 1_000_000] * millions


@pytest.mark.timeout(600)
async def test_a_write_that_postgres_itself_refuses_is_a_failed_row_and_the_run_goes_on(serve):
    agent = agent_calling(Call("numbers", {"key": "big", "millions": 23}), tools=[numbers])
    helix = await serve(agent, failover_after=120, database_timeout=120)
    result = await helix.run(agent, "go", session_id="s")
    [row] = await tool_rows(helix, "s")
    facts = row.metadata["helixSynthetic"]
    assert (result.text, result.state, facts["operation"], facts["changedKeys"]) == (
        "done",
        {},
        "stage",
        ["big"],
    )
    assert facts["sizeBytes"] < facts["limitBytes"] == POSTGRES_MAX_JSONB_BYTES
    assert "Postgres cannot hold" in row.text and "over the" not in row.text


@pytest.mark.parametrize(
    ("sqlstate", "words", "large", "code"),
    [
        ("54000", "die Gesamtgröße ist zu groß", "state", "state_size_exceeded"),
        ("54000", "die Gesamtgröße ist zu groß", "context", "state_size_exceeded"),
        ("54000", "total size of jsonb array elements exceeds the maximum", None, "state_store_rejected"),
        ("23514", "total size of jsonb array elements exceeds the maximum", "state", "state_store_rejected"),
    ],
)
async def test_postgres_refusal_is_known_by_its_sqlstate_and_the_bytes_sent_and_is_not_retried(
    serve, sql, sqlstate, words, large, code
):
    sql(f"""
        CREATE SEQUENCE tries;
        CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN PERFORM nextval('public.tries'); RAISE '{words}' USING ERRCODE = '{sqlstate}'; END $$;
        CREATE TRIGGER refuse BEFORE INSERT OR UPDATE ON helix.agent_states FOR EACH ROW EXECUTE FUNCTION refuse()
    """)
    helix = await serve("agent", worker=False)
    options = {large: {"big": "x" * (ALWAYS_FITS_BYTES + 1)}} if large else {}
    with pytest.raises(HelixError) as refusal:
        await helix.start("agent", "go", **options)
    assert (refusal.value.code, refusal.value.retryable) == (code, False)
    if code == "state_size_exceeded":
        assert refusal.value.size_bytes > ALWAYS_FITS_BYTES
    assert sql("SELECT last_value, is_called FROM tries") == [(1, True)]


@pytest.mark.timeout(600)
@pytest.mark.parametrize("approved", [False, True])
async def test_writes_that_postgres_refuses_only_together_fail_the_run_or_the_approved_call(serve, approved):
    calls = [Call(name, {"key": name, "millions": 12}, id=name) for name in "ab"]
    agent = agent_calling(
        *calls, tools=[tool(numbers, name="a"), tool(numbers, name="b", requires_approval=approved)]
    )
    helix = await serve(agent, failover_after=120, database_timeout=120)
    result = await helix.run(agent, "go", session_id="s")
    if approved:
        run_id = (await helix.approve("s", "b")).run_id
        ends = [c async for c in helix.stream("s", run_id=run_id) if c.type == "tool_end"]
        assert (ends[0].reason, (await helix.session("s")).status) == ("state_write_rejected", "completed")
    else:
        assert (result.error.operation, result.error.limit_bytes, result.state) == (
            "step",
            POSTGRES_MAX_JSONB_BYTES,
            {},
        )


async def test_a_retry_that_is_refused_for_its_state_leaves_the_history_whole(serve):
    pay = tool(lambda: 0, name="pay", requires_approval=True)
    helix = await serve(agent_calling(write("a", 10), "pay", tools=[writer(), pay]), limits=STATE)
    await helix.run("agent", "go", session_id="s", state={"old": "x" * 600})
    await helix.abort("s")
    before = await helix.snapshot("s")
    with pytest.raises(StateSizeExceededError):
        await helix.retry("s", state={"new": "y" * 600})
    assert (await helix.snapshot("s")).messages == before.messages != []


async def test_a_retry_after_an_oversized_output_repeats_no_tool(serve):
    ran = []
    calls = [write("a", 10), Call("__finish__", {"result": "x" * 1500})]
    agent = agent_calling(*calls, tools=[writer(ran=ran)], output_type=str)
    assert (await (await serve(agent, limits=STATE)).run(agent, "go", session_id="s")).status == "failed"
    assert ((await (await (await serve(agent)).retry("s")).result()).output, ran) == ("x" * 1500, ["a"])
