"""A large result is stored whole, once, and its model reads it a piece at a time."""

import random
import re

import pytest

from helix_dbos import Compaction, Hooks, client_tool
from helix_dbos.testing import Call, Reply
from tests.support.agents import all_chunks, tool_rows
from tests.support.scripts import error_of, obedient, plan, rows_of
from tests.support.windows import Windowed, fetch, long_lived, work

LOG = "".join(f"line {number}: {random.Random(number).randbytes(8).hex()} ø\0\n" for number in range(20_000))
FIRST = "call_0_0"


async def dump(kind: str = "log") -> object:
    """Return a lot."""
    return {"log": LOG, "rows": [{"n": number} for number in range(5000)], "a": "a" * 100_000}[kind]


def reader(**options):
    options.setdefault("tools", [dump])
    return obedient("reader", compaction=Compaction(max_result_tokens=500), **options)


def read(**arguments):
    return "read_result", {"handle": FIRST, **arguments}


@pytest.mark.parametrize("kind", ["log", "rows"])
async def test_the_model_gets_the_beginning_and_everyone_else_the_whole(serve, web, sql, kind):
    after = []
    agent = reader(hooks=Hooks(after_tool=lambda event: after.append(event.result)))
    helix, whole = await serve(agent), await dump(kind)
    await rows_of(helix, agent, ("dump", {"kind": kind}), ("dump", {"kind": kind}), session_id="s")
    shown = agent.model.requests[1].messages[-1].text
    [row, _] = await tool_rows(web, "s")
    assert len(shown) < 1000 and shown.startswith(row.text[:500])
    assert f"of {len(row.text)} characters" in shown and f'handle "{FIRST}"' in shown
    assert (
        row.tool_result.result == whole == after[0] == (await web.messages("s")).items[2].tool_result.result
    )
    assert row.metadata == {}
    end = next(chunk for chunk in await all_chunks(web, "s") if chunk.type == "tool_end")
    assert (end.truncated, end.result) == (True, shown)
    assert sql("SELECT count(*) FROM helix.agent_blobs") == [(1,)]
    assert sql("SELECT max(length(body::text)) < 5000 FROM helix.agent_messages") == [(True,)]


async def test_pages_follow_each_other_to_the_end(serve):
    def script(messages):
        if messages[-1].role == "user":
            return Reply(calls=[Call("dump", {"kind": "rows"})])
        pages.append(messages[-1].text)
        if "end of the result" in pages[-1]:
            return Reply("done")
        offset = int(found[1]) if (found := re.search(r"offset (\d+)", pages[-1])) else 0
        return Reply(calls=[Call(*read(offset=offset))])

    pages = []
    helix = await serve(
        long_lived(Windowed(10**6, script=script), tools=[dump], compaction={"max_result_tokens": 4000})
    )
    await helix.run("agent", "Go", session_id="s")
    assert len(pages) > 4
    assert "".join(page.rpartition("\n[")[0] for page in pages[1:]) == (await tool_rows(helix, "s"))[0].text


async def test_a_search_gives_each_match_with_its_place_and_stops_at_the_limit(serve):
    helix = await serve(agent := reader())
    searches = [read(pattern=r"^line 1234\d?: "), read(pattern="line"), read(pattern="absent", offset=None)]
    _, few, many, none = await rows_of(helix, agent, ("dump", {}), searches)
    assert all(f"line {number}: " in few.text for number in (1234, *range(12340, 12350)))
    for offset, text in re.findall(r"\[Offset (\d+)\] (.{20})", few.text, re.DOTALL):
        assert LOG[int(offset) :].startswith(text)
    assert len(many.text) < 2500 and "more matches from offset" in many.text
    assert none.text == "[Nothing matches.]"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"handle": "nope"}, "has the handle 'nope'"),
        ({"handle": "\0"}, "has the handle"),
        ({"offset": 10**9}, "past the result's end"),
        ({"pattern": "("}, "not a regular expression"),
        ({"pattern": r"(a|aa)+\1[bc]"}, "took too long"),
        ({"pattern": "((a{999}){999}){999}"}, "would take too long"),
    ],
)
async def test_a_bad_read_fails_that_call_alone(serve, arguments, words):
    helix = await serve(agent := reader())
    _, bad, good = await rows_of(helix, agent, ("dump", {"kind": "a"}), read(**arguments), read())
    assert words in error_of(bad)[1] and good.text.startswith("aaaa")


async def test_counts_in_a_row_are_not_taken_for_nested_ones(serve):
    helix = await serve(agent := reader())
    pattern = r"\d{4}-\d{2}-\d{2} \w{8}-\w{4}-\w{4}-\w{4}-\w{12}"
    assert (await rows_of(helix, agent, ("dump", {}), read(pattern=pattern)))[-1].text == "[Nothing matches.]"


async def test_a_handle_works_in_a_fork_and_in_no_other_session(serve):
    helix = await serve(agent := reader())
    await rows_of(helix, agent, ("dump", {}), session_id="s")
    [stranger] = await rows_of(helix, agent, ("read_result", {"handle": FIRST}))
    assert error_of(stranger)[0] == "not_found"
    await helix.fork("s", (await helix.checkpoints("s")).items[-1].id, new_session_id="fork")
    await helix.delete("s")
    assert (await rows_of(helix, agent, read(), session_id="fork"))[-1].text.startswith(LOG[:1000])


async def test_a_result_that_was_cleared_or_summarised_can_be_read_again(serve):
    def script(messages):
        return Reply(calls=[Call(*read())]) if messages[-1].text == "again" else work(messages)

    model = Windowed(4000, script=script)
    helix = await serve(long_lived(model))
    await helix.run("agent", "fetch 70", session_id="s")
    assert model.summarised and any(f'handle "{FIRST}"' in m.text for request in model.asked for m in request)
    await helix.run("agent", "again", session_id="s")
    assert model.asked[-1][-1].text.startswith((await fetch(69))[:900])


async def test_a_clients_large_answer_is_shortened_too(serve):
    agent = reader(tools=[client_tool("paste", description="Paste.", input={"type": "object"})])
    helix = await serve(agent)
    await helix.run(agent, plan(("paste", {})), session_id="s")
    await helix.submit_tool_result("s", FIRST, result=LOG)
    await helix.result("s")
    assert len(agent.model.requests[-1].messages[-1].text) < 1000
    assert (await tool_rows(helix, "s"))[0].text == LOG
