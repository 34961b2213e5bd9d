"""A result that commits with its chunk is stored once, and every reader still gets it whole."""

import pytest

from helix_dbos import Agent, Helix
from helix_dbos.testing import Call, Reply, ScriptedModel
from tests.support.operating import count

RESULTS = {
    "text": "needle " + "x" * 1000,
    "escapes": 'needle é 漢 😀 \x00 \x1a \n \\ " ' * 40,
    "object": {"needle": [{"n": n} for n in range(100)]},
    "large": "needle " + "é" * 200_000,
}


def fetching(result):
    async def fetch() -> object:
        return result

    return Agent(
        "agent", model=ScriptedModel([Reply(calls=[Call("fetch", {})]), Reply("done")]), tools=[fetch]
    )


async def streamed_results(url, session_id, run_id):
    """As another process reads them, from the database."""
    async with Helix(url, worker=False) as reader:
        chunks = [chunk async for chunk in reader.stream(session_id, run_id=run_id)]
    return [chunk.result for chunk in chunks if chunk.type == "tool_end"]


@pytest.mark.parametrize("result", RESULTS.values(), ids=RESULTS)
async def test_a_result_is_in_one_row_and_is_streamed_whole(serve, url, result):
    helix = await serve(fetching(result))
    run = await helix.run("agent", "é go")
    assert count(url, "helix.agent_messages WHERE strpos(body::text, 'needle') > 0") == 1
    assert count(url, "helix.agent_chunk_rows WHERE strpos(body, 'needle') > 0") == 0
    assert count(url, "helix.agent_chunks WHERE strpos(body, 'needle') > 0") == 1
    assert await streamed_results(url, run.session_id, run.run_id) == [result]


@pytest.mark.parametrize(
    "change",
    [
        "DELETE FROM helix.agent_messages WHERE position > 0",
        "UPDATE helix.agent_messages SET body = (' ' || body::text)::json",
    ],
    ids=["rewound", "rewritten"],
)
async def test_a_stream_keeps_its_result_when_the_message_changes(serve, url, sql, change):
    helix = await serve(fetching(RESULTS["escapes"]))
    await helix.run("agent", "go")
    stream = "SELECT body FROM helix.agent_chunks ORDER BY last_sequence"
    before = sql(stream)
    sql(change)
    assert sql(stream) == before
    assert count(url, "helix.agent_chunk_rows WHERE excerpt IS NOT NULL") == 0


async def test_deleting_a_session_leaves_no_chunk(serve, url):
    helix = await serve(fetching(RESULTS["text"]))
    await helix.delete((await helix.run("agent", "go")).session_id)
    assert count(url, "helix.agent_chunk_rows") == 0
