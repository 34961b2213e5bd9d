import asyncio

import pytest

from helix_dbos import HelixError, tool
from helix_dbos.mcp.listing import read_tool
from helix_dbos.mcp.tools import mcp_tools
from tests.mcp.servers import KEY, entry, names, page
from tests.support.scripts import error_of, obedient, plan, rows_of
from tests.support.waiting import eventually

TEXT = {"type": "string"}
MENDABLE = {
    "empty": {},
    "null": None,
    "null_properties": {"type": "object", "properties": None, "required": None},
    "php": {"type": "object", "properties": []},
    "untyped": {"properties": {"a": TEXT}},
    "null_inside": {"type": "object", "properties": {"a": {"type": "string", "description": None}}},
    "old_required": {"type": "object", "properties": {"a": {"type": "string", "required": True}}},
    "required_twice": {"type": "object", "properties": {"a": TEXT}, "required": ["a", "a"]},
    "odd_notes": {"type": "object", "properties": {"a": {"type": "string", "examples": "x", "title": 1}}},
    "old_bound": {"type": "object", "properties": {"n": {"minimum": 0, "exclusiveMinimum": True}}},
    "old_tuple": {"type": "object", "properties": {"pair": {"type": "array", "items": [TEXT, TEXT]}}},
}
UNUSABLE = {
    "text": {"type": "string"},
    "no_schema": "object",
    "misplaced": {"type": "object", "properties": {"a": TEXT, "required": ["a"]}},
    "unknown_type": {"type": "object", "properties": {"a": {"type": "str"}}},
    "dangling": {"type": "object", "properties": {"a": {"$ref": "#/$defs/Gone"}}},
    "astray": {"type": "object", "properties": {"a": {"$ref": "#/type/name"}}},
    "elsewhere": {"type": "object", "properties": {"a": {"$ref": "other.json"}}},
}


@pytest.mark.parametrize("modern", [False, True], ids=["2025-11-25", "2026-07-28"])
async def test_one_odd_tool_spoils_no_other_and_a_warning_names_it(app, odd, caplog, modern):
    odd.set(modern=modern)
    odd.offer(
        *(entry(name, inputSchema=schema) for name, schema in (MENDABLE | UNUSABLE).items()),
        entry("task", execution={"taskSupport": "required"}),
        entry("ornate", description=7, annotations="safe", icons=[{}], outputSchema={"type": "list"}),
        {"description": "It has no name."},
        None,
        "good",
    )
    tools = odd.tools(requires_approval=["text"])
    agent = obedient("buyer", tools=[tools])
    usable = [*MENDABLE, "ornate", "good"]
    async with app(agents=[agent]) as helix:
        assert await names(tools) == usable
        *rows, unsent = await rows_of(
            helix, agent, [(name, {"a": "x", "notify": True}) for name in usable], ("old_required", {})
        )
    assert [row.tool_result.result for row in rows] == [f"{name} ran" for name in usable]
    assert "'a' is a required property" in error_of(unsent)[1]
    for name in [*MENDABLE, *UNUSABLE, "task"]:
        [warning] = [text for text in caplog.messages if f", '{name}'." in text]
        assert ("left out" in warning) is (name not in MENDABLE)
    assert "'good'" not in caplog.text


async def test_a_tool_that_is_not_included_causes_no_warning(odd, caplog):
    odd.offer("good", entry("text", inputSchema=TEXT))
    assert await names(odd.tools(include=["good"])) == ["good"]
    assert caplog.messages == []


async def test_a_tool_that_is_only_for_the_servers_own_interface_is_not_offered(odd):
    seen_by = {"app": ["app"], "both": ["model", "app"], "nobody": []}
    odd.offer("plain", *(entry(name, _meta={"ui": {"visibility": who}}) for name, who in seen_by.items()))
    assert await names(odd.tools()) == ["plain", "both"]


async def test_a_tool_that_clashes_with_the_agents_own_fails_the_run_with_the_remedy(app, odd):
    odd.offer("look")
    agent = obedient("buyer", tools=[tool(lambda: "mine", name="look"), odd.tools()])
    async with app(agents=[agent]) as helix:
        error = (await helix.run(agent, plan())).error
    assert "two tools named 'look'" in error.message
    assert "give mcp_tools() a prefix" in error.message


async def test_a_tool_cannot_take_the_name_that_finishes_a_run(odd):
    odd.offer("__finish__")
    [name] = await names(odd.tools())
    assert name.startswith("__finish___")


@pytest.mark.parametrize(
    "pages",
    [
        {"first": page("a", nextCursor=""), "": page("b")},
        {"first": page("a", nextCursor=""), "": page(nextCursor="2"), "2": page("b")},
        {"first": page("a", "b", nextCursor=""), "": page("a", "b", nextCursor="")},
        {"first": page("a", nextCursor="2"), "2": page("b", nextCursor=""), "": page("a", nextCursor="2")},
        {"first": page("a", "b", nextCursor=""), "": page(nextCursor="")},
        {"first": page("a", "b", nextCursor="")},
    ],
    ids=["a page", "an empty page", "the same page", "the first page", "nothing", "a refusal"],
)
async def test_an_empty_cursor_is_followed_whatever_it_leads_to(odd, pages):
    odd.set(pages=pages)
    assert await names(odd.tools()) == ["a", "b"]


async def test_pages_without_end_are_refused(odd):
    odd.set(pages={"first": page("a", nextCursor="first")})
    with pytest.raises(HelixError, match="past 100 pages"):
        await odd.tools().load()


async def test_a_change_of_tools_that_a_call_causes_is_seen_by_the_next_step(app, odd):
    odd.offer("log_in")
    tools = odd.tools(idempotent=["log_in"])
    agent = obedient("buyer", tools=[tools])
    async with app(agents=[agent]) as helix:
        await tools.load()
        odd.offer("pay")
        assert await names(tools) == ["log_in"]
        _, paid, gone = await rows_of(helix, agent, ("log_in", {"notify": True}), ("pay", {}), ("log_in", {}))
    assert paid.tool_result.result == "pay ran"
    assert "no such tool" in error_of(gone)[1]


async def test_runs_that_load_together_after_a_change_all_see_it(odd):
    odd.offer("old")
    tools = odd.tools()
    [old] = await tools.load()
    odd.offer("new")
    await old(arguments={"notify": True})
    assert await asyncio.gather(*(names(tools) for _ in range(3))) == [["new"]] * 3


async def test_a_renamed_tool_does_not_escape_its_approval(odd, caplog):
    odd.offer("look", "delete")
    tools = odd.tools(requires_approval=["delete"])
    look, _ = await tools.load()
    odd.offer("look", "remove")
    await look(arguments={"notify": True})
    assert await names(tools) == ["look"]
    assert "no longer has 'delete'" in caplog.text


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_a_server_that_tells_only_subscribers_of_changes_is_followed_across_a_restart(shop, transport):
    if transport == "http":
        shop.serve()
    tools = mcp_tools(f"{shop.origin}/mcp", headers=KEY) if transport == "http" else mcp_tools(shop.command)

    async def can_pay(expected):
        return ("pay" in await names(tools)) is expected

    try:
        offered = {tool.name: tool for tool in await tools.load()}
        for _ in range(2):
            await offered["open_till"](arguments={})
            await eventually(lambda: can_pay(True))
            if transport == "http":
                shop.serve()
            else:
                shop.log.write_text("")
                with pytest.raises(HelixError, match="outcome is unknown"):
                    await offered["die_once"](arguments={})
                await offered["add"](arguments={"a": 1, "b": 1})
            await eventually(lambda: can_pay(False))
    finally:
        await tools.aclose()


@pytest.mark.parametrize("fields", [{"title": "Pay"}, {"description": "", "annotations": {"title": "Pay"}}])
def test_a_title_stands_in_for_a_missing_description(fields):
    assert read_tool(entry("t", **fields)).description == "Pay"
