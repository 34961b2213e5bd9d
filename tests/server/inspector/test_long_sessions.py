"""A session is read from its end, at a cost that does not grow with its history."""

import re

import httpx
import pytest
from playwright.async_api import expect

from helix_dbos import Helix
from tests.cli.agents import desk
from tests.performance.work import counting
from tests.server.inspector.office import button, freeze, status_becomes, thaw
from tests.support.sql import execute

pytestmark = pytest.mark.asyncio(loop_scope="module")

# Copies of a session's first turn, which has two messages, two checkpoints and a run.
_REPEAT = """
WITH s AS (SELECT key, run_id FROM helix.agent_sessions WHERE id = %(id)s),
turns AS MATERIALIZED (SELECT n, gen_random_uuid() AS run FROM generate_series(1, %(turns)s - 1) n),
messages AS (
    INSERT INTO helix.agent_messages (session, position, created_at, run_id, role, body)
    SELECT session, position + 2 * n, created_at, run, role,
        (body::jsonb || jsonb_build_object('id', md5(n || role)))::text::json
    FROM helix.agent_messages, turns WHERE session = (SELECT key FROM s)
), checkpoints AS (
    INSERT INTO helix.agent_checkpoints (id, session, version, stream_head, run_id, message_count, step, kind)
    SELECT gen_random_uuid(), session, version + 2 * n, stream_head, run, message_count + 2 * n, step + n, kind
    FROM helix.agent_checkpoints, turns WHERE session = (SELECT key FROM s)
), runs AS (
    INSERT INTO helix.agent_runs
        (id, session, start_version, end_version, start_sequence, end_sequence, ended_at, entry, status, usage)
    SELECT run, session, start_version + 2 * n, end_version + 2 * n, end_sequence, end_sequence, now(),
        entry, status, usage
    FROM helix.agent_runs, turns WHERE session = (SELECT key FROM s)
)
UPDATE helix.agent_sessions SET version = 2 * %(turns)s, indexed_version = 2 * %(turns)s, message_count = 2 * %(turns)s,
    run_id = (SELECT run FROM turns ORDER BY n DESC LIMIT 1)
WHERE id = %(id)s AND version = 2 RETURNING id
"""


async def session_of(helix, url, session_id, *, messages):
    await helix.run("desk", "hello", session_id=session_id)
    assert execute(url, _REPEAT, {"id": session_id, "turns": messages // 2})


async def test_opening_20000_messages_reads_and_sends_no_more_than_opening_100(url, app):
    async with app(agents=[desk]) as helix:
        for size in (100, 20_000):
            await session_of(helix, url, f"s{size}", messages=size)
    execute(url, "ANALYZE")
    async with Helix(url, worker=False) as helix:
        transport = httpx.ASGITransport(helix.inspector(authorize=lambda request: "manager-4"))

        async def cost_of(path, **query):
            async with httpx.AsyncClient(transport=transport, base_url="http://app") as http:
                with counting(url) as done:
                    answer = (await http.get(path, params=query)).raise_for_status()
            assert answer.text.count("Reply 1: hello") == 20
            return sum(work.rows for work in done), len(answer.content)

        few_rows, few_bytes = await cost_of("/api/session", sessionId="s100")
        for rows, size in [
            await cost_of("/api/session", sessionId="s20000"),
            await cost_of("/api/history", sessionId="s20000", through=10_000),
        ]:
            assert rows <= 1.2 * few_rows < 1000
            assert size <= 1.2 * few_bytes


async def test_a_long_failed_session_opens_at_its_end_and_loads_earlier_steps_in_place(
    url, helix, page, tmp_path
):
    await session_of(helix, url, "s", messages=70)
    await helix.run("desk", f"fail {tmp_path}/mended", session_id="s")
    await page.goto("#/session?id=s")
    await expect(page.locator(".box.error")).to_be_in_viewport()
    await expect(button(page, "Retry")).to_be_in_viewport()
    await expect(page.locator(".message")).to_have_count(40)

    await button(page, "Show earlier").scroll_into_view_if_needed()
    await page.evaluate("scrollTo(0, 0)")
    await expect(button(page, "Retry")).to_be_in_viewport()
    oldest = await page.locator(".checkpoint").first.element_handle()
    place = await oldest.bounding_box()
    await button(page, "Show earlier").click()
    await expect(page.locator(".message")).to_have_count(71)
    await expect(page.locator(".run")).to_have_count(36)
    await expect(button(page, "Show earlier")).to_have_count(0)
    assert await oldest.bounding_box() == pytest.approx(place, abs=2)

    (tmp_path / "mended").touch()
    await button(page, "Retry").click()
    await status_becomes(page, "completed")
    await expect(page.locator(".message")).to_have_count(72)
    await expect(page.locator(".mark", has_text="failed")).to_have_count(0)  # The retry has retired it.
    await button(page, "Go to the latest").click()
    await expect(page.get_by_text("Reply 36: fail")).to_be_in_viewport()


async def test_the_page_follows_a_reply_only_while_the_reader_is_at_its_end(helix, page, tmp_path):
    await helix.start("writer", str(tmp_path), session_id="s")
    await page.goto("#/session?id=s")
    live = page.locator(".live")
    await expect(live).to_contain_text("Part 0.")
    (tmp_path / "0").touch()
    await expect(live).to_contain_text("Part 1.")
    assert await live.evaluate("node => node.getBoundingClientRect().bottom <= innerHeight && scrollY > 1000")
    await expect(button(page, "Stop")).to_be_in_viewport()

    await page.evaluate("scrollTo(0, 100)")
    (tmp_path / "1").touch()
    await expect(live).to_contain_text("Part 2.")
    assert await page.evaluate("scrollY") == 100


async def test_a_page_that_has_missed_many_commits_shows_each_of_them_once(helix, page):
    await helix.run("desk", "hello", session_id="s")
    await page.goto("#/session?id=s")
    await status_becomes(page, "completed")
    await freeze(page)
    notes = [f"Note {number}" for number in range(45)]
    for note in notes:
        await helix.append("s", note, role="assistant")
    await thaw(page)
    await expect(page.locator(".message .text")).to_have_text(["hello", "Reply 1: hello", *notes])


async def test_a_damaged_history_says_where_and_shows_the_rest(url, helix, page):
    await session_of(helix, url, "s", messages=6)
    execute(url, "DELETE FROM helix.agent_messages WHERE position = 1")
    execute(url, "UPDATE helix.agent_messages SET body = '[]' WHERE position = 3")
    await page.goto("#/session?id=s")
    await expect(page.locator(".box.error")).to_have_text(
        [re.compile("state_history_incomplete 1 message")] * 2
    )
    await expect(page.locator(".message")).to_have_count(4)
