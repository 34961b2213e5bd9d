"""More than one Helix in a process."""

import asyncio
import threading

import pytest

from helix_dbos import Helix, QueueLimits, SetupError, migrate
from tests.support.operating import Gate, count, echo
from tests.support.waiting import eventually


def test_one_helix_opens_again_and_again_and_leaves_each_loop_usable(url):
    helix = Helix(url, agents=[echo()])

    async def lifetime(turn):
        async with helix:
            with pytest.raises(SetupError, match="already open"):
                await helix.__aenter__()
            assert (await helix.run("echo", turn, session_id="s")).text == f"echo {turn}"
        assert await asyncio.to_thread(str, turn) == turn
        assert asyncio.all_tasks() == {asyncio.current_task()}

    for turn in ("one", "two"):
        asyncio.run(lifetime(turn))
    assert not [
        thread for thread in threading.enumerate() if thread.name.startswith(("queue-", "helix-dbos-heart"))
    ]
    connections = "pg_stat_activity WHERE datname = current_database() AND application_name = 'helix-dbos'"
    asyncio.run(eventually(lambda: count(url, connections) == 0))


async def test_two_stores_share_a_process_and_either_may_close_first(url, empty_database_url):
    migrate(empty_database_url)
    limits = QueueLimits(concurrency=1)
    gate = Gate("batch", queue=limits)
    first = await Helix(url, agents=[gate.agent], drain_timeout=0).__aenter__()
    async with Helix(empty_database_url, agents=[echo("batch", queue=limits)]) as second:
        await first.start("batch", "go", session_id="s")
        await eventually(lambda: gate.inside)
        assert (await second.run("batch", "one", session_id="s")).text == "echo one"
        await first.__aexit__()
        assert (await second.run("batch", "two", session_id="s")).text == "echo two"
    assert count(url, "helix.agent_runs") == 1


async def test_a_helix_that_opens_while_the_last_one_drains_takes_over_its_runs(url):
    stuck, free = Gate(), Gate()
    free.open()
    old = await Helix(url, agents=[stuck.agent], drain_timeout=0.5).__aenter__()
    run = await old.start("gated", "go")
    await eventually(lambda: stuck.inside)
    closing = asyncio.create_task(old.__aexit__())
    async with Helix(url, agents=[free.agent]) as new:
        assert (await new.result(run.session_id, timeout=60)).text == "done"
    await closing
