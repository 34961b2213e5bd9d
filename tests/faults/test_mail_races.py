"""Mail keeps its place when a run's end, a retry or an entry comes between its posting and its reading."""

import asyncio

import psycopg
import pytest

from tests.support.desks import Desk, said, settled


@pytest.mark.parametrize("mode", ["steer", "queue"])
async def test_a_message_from_the_process_that_ran_the_last_turn_goes_in_behind_held_mail(serve, mode):
    desk = Desk()
    helix = await serve(desk.agent)
    run = await desk.busy(helix)
    await helix.send("desk", "one", session_id="s", mode=mode)
    await helix.interrupt("s")
    await run.result()
    await helix.start("desk", "two", session_id="s")
    assert await settled(helix) == ["work", "one", "two", "re: work, one, two"]


async def test_a_message_goes_in_behind_mail_that_no_worker_has_noticed_yet(serve, web, url):
    helix = await serve(Desk().agent)
    await helix.run("desk", "hello", session_id="s")
    async with await psycopg.AsyncConnection.connect(url) as connection:
        await web.send("desk", "one", session_id="s", transaction=connection)
        await connection.execute("UPDATE helix.agent_sessions SET mail_due_at = now() + '1 hour'")
    await helix.start("desk", "two", session_id="s")
    assert await settled(helix) == ["hello", "re: hello", "one", "two", "re: one, two"]


async def test_a_retry_puts_an_appended_message_back_ahead_of_one_that_still_waits(serve, url):
    desk = Desk()
    helix = await serve(desk.agent)
    run = await desk.busy(helix, "think")
    await helix.abort("s")
    await run.result()
    await helix.append("s", "one")
    async with await psycopg.AsyncConnection.connect(url) as connection:
        await helix.append("s", "two", transaction=connection)
        await connection.execute("UPDATE helix.agent_sessions SET mail_due_at = now() + '1 hour'")
    await (await helix.retry("s")).result()
    assert await said(helix) == ["think", "one", "two", "re: think, one, two"]


async def test_an_entry_in_the_apps_transaction_outlives_the_withdrawal_of_mail_that_it_was_to_read(
    serve, proxy
):
    desk = Desk()
    helix = await serve(desk.agent)
    run = await desk.busy(helix)
    await helix.send("desk", "one", session_id="s", key="one")
    await helix.interrupt("s")
    await run.result()
    async with await psycopg.AsyncConnection.connect(proxy.url) as connection:
        commit = proxy.delay(proxy.COMMIT)
        entry = asyncio.create_task(helix.start("desk", "two", session_id="s", transaction=connection))
        await commit.wait_async()
        assert await helix.withdraw("s", key="one")
        commit.release(wait=False)
        await entry
    assert await settled(helix) == ["work", "two", "re: work, two"]
