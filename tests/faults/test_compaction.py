"""Kills and lost replies around the commit of a summary, and around a result that has files."""

from contextlib import asynccontextmanager

import pytest

from helix_dbos import Agent, File, Helix, ToolContext, tool
from helix_dbos.testing import Call, Reply, ScriptedModel
from tests.faults.test_kill_boundaries import MOMENTS, kill_at
from tests.faults.test_lost_replies import FAILURES, under_fault
from tests.support.agents import all_chunks, streamed_text, tool_rows
from tests.support.replicas import QUICK_FAILOVER, ledger
from tests.support.waiting import PATIENCE
from tests.support.windows import Windowed, long_lived, said, summary_of, topics_in

COMPACT, KEEP = b'"kind":"compact"', b'{"keep":'


def noted_summary(messages):
    ledger().append("summarised", topic=topics_in(messages)[0])
    return summary_of(messages)


@tool(idempotent=True)
async def draw(ctx: ToolContext) -> File:
    """Draw a chart."""
    ctx.files.put("chart.csv", ctx.session_id)
    return File(media_type="image/png", data=b"PNG")


def build(url, **options):
    artist = Agent("artist", model=ScriptedModel([Reply(calls=[Call("draw")]), Reply("done")]), tools=[draw])
    agents = [long_lived(Windowed(3000, summariser=noted_summary)), artist]
    return Helix(url, agents=agents, **QUICK_FAILOVER | options)


async def outgrow(helix, name):
    await helix.run("agent", said(name, 1000), session_id=name)
    return await helix.run("agent", said("more", 1300), session_id=name)


@asynccontextmanager
async def victim(url, *, name, tool_url):
    async with build(url) as helix:
        await (helix.run("artist", "Go", session_id=name) if name == "drawn" else outgrow(helix, name))
        ledger().append("survived", session=name)
        yield


async def assert_one_summary(helix, name):
    assert (await helix.result(name, timeout=PATIENCE)).status == "completed"
    assert [point.kind for point in await helix.checkpoints(name)].count("compact") == 1
    chunks = await all_chunks(helix, name)
    assert [chunk.type for chunk in chunks].count("compacted") == 1 and streamed_text(
        chunks, name
    ) == "donedone"
    assert (await helix.session(name)).usage.requests == 3


async def assert_drawn_once(helix, name):
    assert (await helix.result(name, timeout=PATIENCE)).status == "completed"
    [row] = await tool_rows(helix, name)
    assert row.files[0].data == b"PNG" and (await helix.file(name, "chart.csv")).data == name.encode()


async def test_a_lost_reply_leaves_one_summary_that_is_paid_for_once(proxy, replicas):
    async with build(proxy.url, failover_after=4) as helix:
        for number, (how, read_backs) in enumerate(FAILURES):
            await under_fault(proxy, COMPACT, how, read_backs, outgrow(helix, name := f"s{number}"))
            await assert_one_summary(helix, name)
            assert replicas.ledger.count("summarised", topic=name) == 1


async def test_a_lost_reply_leaves_one_copy_of_each_file(proxy, sql):
    async with build(proxy.url, failover_after=4) as helix:
        for number, (how, read_backs) in enumerate(FAILURES):
            await under_fault(
                proxy, KEEP, how, read_backs, helix.run("artist", "Go", session_id=f"s{number}")
            )
            await assert_drawn_once(helix, f"s{number}")
    counts = "SELECT (SELECT count(*) FROM helix.agent_blobs), (SELECT count(*) FROM helix.agent_files)"
    assert sql(counts) == [(2 * len(FAILURES), len(FAILURES))]


@pytest.mark.parametrize("moment", MOMENTS)
async def test_a_summary_that_was_stored_before_a_kill_is_not_asked_for_again(url, replicas, moment):
    assert await kill_at(replicas, url, victim, "killed", moment, COMPACT, 0)
    async with build(url) as helix:
        await assert_one_summary(helix, "killed")
    assert replicas.ledger.count("summarised") == {"before": 2, "after": 1}[moment]


@pytest.mark.parametrize("moment", MOMENTS)
async def test_files_are_stored_with_their_result_or_not_at_all(url, replicas, web, sql, moment):
    assert await kill_at(replicas, url, victim, "drawn", moment, KEEP, 0)
    assert (
        len((await web.files("drawn")).items)
        == len((await web.snapshot("drawn")).staged)
        == (moment == "after")
    )
    async with build(url) as helix:
        await assert_drawn_once(helix, "drawn")
    assert sql("SELECT count(*) FROM helix.agent_files") == [(1,)]
