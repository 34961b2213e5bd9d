"""`kill -9` at each stage of a delegation leaves one child, one result and a finished parent."""

import asyncio
import signal
import socket
from collections import Counter
from functools import partial

import pytest

from helix_dbos import Helix
from helix_dbos.testing import CuttingProxy
from tests.runtime.features import services
from tests.support.agents import all_chunks, history, streamed_text
from tests.support.scripts import children, plan, results

STAGES = ["before the start", "with the reply lost", "in mid-stream", "after the end"]


@pytest.fixture
async def helix(app):
    async with app(agents=["lead"], worker=False) as helix:
        yield helix


@pytest.fixture
def port():
    """A port that stays ours while the process that listens on it is replaced."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def delegate(helix, case):
    return helix.start("lead", plan(("expert", {"message": case})))


async def hear(run, word):
    """Wait until the parent's stream has a word of its child's."""
    async with asyncio.timeout(60):
        async for chunk in run.stream():
            if chunk.type == "text_delta" and chunk.delta.strip() == word:
                return
    raise AssertionError(f"The run ended without {word!r}.")


async def check_outcome(helix, run, ledger, case, *, attempts=1):
    found = f"Attempt{attempts} found it"
    result = await run.result(60)
    assert (result.status, await results(helix, run.session_id)) == ("completed", [found]), case
    assert (ledger.count("sampled", case=case), result.usage.requests) == (1, 4), case
    chunks = await all_chunks(helix, run.session_id)
    [child] = [chunk.sub_session_id for chunk in chunks if chunk.type == "subagent_start"]
    assert streamed_text(chunks, child) == found, case
    kinds = Counter(chunk.type for chunk in chunks)
    assert (kinds["subagent_end"], kinds["tool_start"], kinds["tool_end"]) == (1, 2, 2), case
    return child


@pytest.mark.parametrize("victim", ["parent", "child", "link"])
async def test_two_services(helix, helix_database_url, lab_database_url, replicas, port, victim):
    ledger = replicas.ledger
    with CuttingProxy(f"http://127.0.0.1:{port}") as link:
        starters = {
            "child": partial(replicas.start, services.served_expert, lab_database_url, port=port),
            "parent": partial(replicas.start, services.only_lead, helix_database_url, lab=link.url),
        }
        live = dict(
            zip(starters, await asyncio.gather(*(start() for start in starters.values())), strict=True)
        )

        def harm():
            if victim == "link":
                link.refuse()
                link.cut_all()
            else:
                live[victim].kill()

        arm = {
            # A parent that outlives a lost /start may not send it again, so for it the request before is cut.
            "before the start": partial(link.cut, b"POST /start" if victim == "parent" else b"GET /status"),
            "with the reply lost": partial(link.drop_reply, b"POST /start"),
            "after the end": partial(link.cut_on_reply, b"event: end"),
        }
        started = []
        for stage in STAGES:
            fault = arm[stage](on_fire=harm) if stage in arm else None
            run = await delegate(helix, stage)
            if fault:
                await fault.wait_async()
            else:
                await hear(run, "Attempt1")
                harm()
            if victim == "link":
                link.restore()
            else:
                assert await live[victim].exited() == -signal.SIGKILL
                live[victim] = await starters[victim]()
            ledger.record("go", case=stage)
            attempts = 2 if (victim, stage) == ("child", "in mid-stream") else 1
            started.append(await check_outcome(helix, run, ledger, stage, attempts=attempts))
            assert ledger.count("request", path="/start") == len(started), stage
        for replica in live.values():
            replica.kill()
    async with Helix(lab_database_url, worker=False) as lab:
        assert [info.session_id for info in await lab.sessions()] == started[::-1]


async def test_one_process_with_parent_and_child(helix, proxy, replicas):
    arm = {
        "before the start": partial(proxy.cut, b'"agent":"expert"'),
        "with the reply lost": partial(proxy.drop_reply, b'"agent":"expert"'),
        "after the end": partial(proxy.cut, b'"type":"subagent_end"'),
    }
    replica = await replicas.start(services.both, proxy.url)
    for stage in STAGES:
        if stage in arm:
            arm[stage](on_fire=replica.kill)
        run = await delegate(helix, stage)
        if stage not in arm:
            await hear(run, "Attempt1")
            replica.kill()
        assert await replica.exited() == -signal.SIGKILL
        replicas.ledger.record("go", case=stage)
        replica = await replicas.start(services.both, proxy.url)
        child = await check_outcome(helix, run, replicas.ledger, stage, attempts=1 + (stage not in arm))
        assert [info.session_id for info in await children(helix, run.session_id)] == [child]


async def test_a_child_on_another_replica_than_its_parent(helix, helix_database_url, replicas):
    case, ledger = "in mid-stream", replicas.ledger
    first = await replicas.start(services.both, helix_database_url)
    run = await delegate(helix, case)
    await hear(run, "Attempt1")
    first.kill()
    childs = await replicas.start(services.only_expert, helix_database_url)
    assert (await ledger.wait("attempt", times=2))["pid"] == childs.pid
    await replicas.start(services.both, helix_database_url)
    await hear(run, "Attempt2")
    childs.kill()
    await childs.exited()
    ledger.record("go", case=case)
    await check_outcome(helix, run, ledger, case, attempts=3)


async def test_a_companion_is_spawned_once_and_its_notice_comes_once(helix, proxy, replicas):
    spawn = ("spawn_companion", {"agent": "expert", "name": "east", "message": "dig"})
    run = await helix.start("lead", plan(spawn, ("wait_for_companion", {"name": "east"})))
    for arm, pattern in [
        (proxy.drop_reply, b'"agent":"expert"'),
        (proxy.cut, b'"kind":"notice"'),
        (proxy.drop_reply, b'"kind":"notice"'),
    ]:
        arm(pattern, on_fire=lambda: replicas.started[-1].kill())
        assert await replicas.spawn(services.both, proxy.url).exited() == -signal.SIGKILL
    replicas.spawn(services.both, proxy.url)
    assert (await run.result(60)).usage.requests == 3 + 2
    told = [m.text for m in await history(helix, run.session_id) if m.metadata.get("helixHidden")]
    assert told == ["Sub-agent 'east' completed. Its result:\nAttempt1 found it"]
    assert (len(await children(helix, run.session_id)), replicas.ledger.count("sampled")) == (1, 1)
