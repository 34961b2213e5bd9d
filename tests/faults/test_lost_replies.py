"""Entries, answers and runs, when the connection fails around one of their writes."""

import asyncio

import pytest

from helix_dbos import CommitNotAppliedError, CommitOutcomeUnknownError, NotFoundError, migrate
from helix_dbos.testing import CuttingProxy
from helix_dbos.testing.postgres import ThrowawayPostgres
from tests.faults import workload
from tests.faults.audit import Promises, audit
from tests.faults.contract import READ_BACK
from tests.support.waiting import PATIENCE, eventually

START, ANSWER, ANY_WRITE = b'"kind":"start"', b'"kind":"answer"', b'"attempt":"'
FAILURES = [(how, read_backs) for how in ("cut", "drop_reply", "hold") for read_backs in (0, 2)]


@pytest.fixture
async def helix(url, proxy):
    async with workload.build(proxy.url, failover_after=4, drain_timeout=1) as helix:
        yield helix


async def under_fault(proxy, pattern, how, read_backs, work, *, skip=0):
    """Do `work` while a write fails, and that many read-backs after it. A held write then arrives late."""
    fault = getattr(proxy, how)(pattern, skip=skip)
    read_back = proxy.cut(READ_BACK, times=read_backs)
    result = await work
    await fault.release_async()
    assert (fault.fired, read_back.fired) == (1, read_backs)
    return result


async def test_an_entry_starts_one_run_with_one_copy_of_its_message(helix, proxy, assert_kept):
    for how, read_backs in FAILURES:
        told = Promises(f"{how}-{read_backs}", ["first notify", "second notify"])
        for message in told.messages:
            work = helix.run("plain", message, session_id=told.session_id)
            assert (await under_fault(proxy, START, how, read_backs, work)).status == "completed"
        assert len((await helix.runs(told.session_id)).items) == 2
        await assert_kept(helix, told)


async def test_an_entry_that_never_gets_through_says_so_and_leaves_nothing(helix, proxy):
    fault = proxy.hold(START, times=None)
    with pytest.raises(CommitNotAppliedError):
        await helix.start("plain", "hello", session_id="s")
    await fault.release_async()
    with pytest.raises(NotFoundError):
        await helix.snapshot("s")


@pytest.mark.parametrize("how", ["drop_reply", "hold"])
async def test_an_entry_that_stays_unknown_is_run_if_it_landed(helix, proxy, assert_kept, how):
    fault, _ = getattr(proxy, how)(START), proxy.cut(READ_BACK, times=None)
    with pytest.raises(CommitOutcomeUnknownError):
        await helix.start("plain", "hello notify", session_id="s", idempotency_key="key")
    await fault.release_async()
    result = await helix.result("s", timeout=PATIENCE)
    repeat = await helix.start("plain", "hello notify", session_id="s", idempotency_key="key")
    assert (result.status, repeat.run_id) == ("completed", result.run_id)
    await assert_kept(helix, Promises("s", ["hello notify"]))


async def test_a_failed_read_before_an_entry_or_an_answer_is_not_applied(helix, proxy):
    [call] = (await helix.run("plain", "hello mail", session_id="s")).pending
    fault = proxy.cut(b"agent_load_v1", times=None)
    with pytest.raises(CommitNotAppliedError):
        await helix.resume("s", "again")
    with pytest.raises(CommitNotAppliedError):
        await helix.approve("s", call.tool_call_id)
    fault.disarm()
    assert (await helix.snapshot("s")).pending == [call]


async def test_an_answer_whose_reply_was_lost_is_accepted_and_wakes_one_run(helix, proxy, assert_kept):
    for how, read_backs in FAILURES:
        told = Promises(f"{how}-{read_backs}", ["hello refund+mail"])
        for call in (await helix.run("plain", *told.messages, session_id=told.session_id)).pending:
            work = helix.approve(told.session_id, call.tool_call_id, by="manager")
            answer = await under_fault(proxy, ANSWER, how, read_backs, work)
            assert answer.status == "accepted"
            told.answers[call.tool_call_id] = "manager"
        assert (await helix.result(told.session_id, run_id=answer.run_id)).status == "completed"
        assert len((await helix.runs(told.session_id)).items) == 2
        await assert_kept(helix, told)


@pytest.mark.parametrize(("agent", "writes"), [("plain", 5), ("hooked", 9)])
async def test_a_run_repeats_nothing_when_one_of_its_writes_is_in_doubt(
    helix, proxy, replicas, assert_kept, agent, writes
):
    for how in ("drop_reply", "hold"):
        for skip in range(1, writes):
            name = f"{how}-{skip}"
            told = Promises(name, [f"{name} lookup+notify"])
            work = helix.run(agent, *told.messages, session_id=name)
            assert (await under_fault(proxy, ANY_WRITE, how, 1, work, skip=skip)).status == "completed"
            assert replicas.ledger.count("ran", session=name) == 2
            assert replicas.ledger.count("asked", message=name) == 2
            await assert_kept(helix, told)


async def test_a_stream_has_each_chunk_once_when_flushes_are_in_doubt(url, proxy, assert_kept):
    async with workload.build(proxy.url, pace=0.3) as helix:
        for how in ("drop_reply", "hold"):
            told, fault = Promises(how, ["hello lookup"]), getattr(proxy, how)(b"agent_flush_v2", times=3)
            async for chunk in (await helix.start("plain", *told.messages, session_id=how)).stream():
                told.heard.append(chunk)
                await fault.release_async()
            assert fault.fired
            fault.disarm()
            await assert_kept(helix, told)


@pytest.mark.parametrize(
    ("how", "pattern", "tries"),
    [
        ("drop_reply", b"COMMIT\0", 1),
        ("cut", b"COMMIT\0", 2),
        ("drop_reply", b"agent_stage_v1", 2),
        ("cut", b"INSERT INTO effects", 2),
    ],
)
async def test_a_transactional_tool_has_one_effect_when_its_connection_fails(
    url, proxy, replicas, assert_kept, how, pattern, tries
):
    async with workload.build(url, tool_url=proxy.url) as helix:
        fault = getattr(proxy, how)(pattern)
        await helix.run("plain", "hello charge", session_id="s")
        assert (fault.fired, replicas.ledger.count("ran"), len(workload.read_effects(url))) == (1, tries, 1)
        await assert_kept(helix, Promises("s", ["hello charge"]))


@pytest.mark.parametrize("arrives", ["during the read-back", "after the run"])
async def test_a_transactional_tool_has_one_effect_when_its_commit_is_held(
    url, proxy, replicas, assert_kept, arrives
):
    async with workload.build(url, tool_url=proxy.url) as helix:
        fault = proxy.hold(b"COMMIT\0")
        run = await helix.start("plain", "hello charge", session_id="s")
        await (run.result() if arrives == "after the run" else fault.wait_async())
        await fault.release_async()
        assert (await run.result()).status == "completed"
        assert len(workload.read_effects(url)) == 1
        await assert_kept(helix, Promises("s", ["hello charge"]))


@pytest.mark.parametrize("write", [b'"kind":"reply"', b'"kind":"step"'])
async def test_a_database_crash_fails_no_run_and_repeats_nothing_in_hand(replicas, write):
    with ThrowawayPostgres() as server, CuttingProxy(server.url) as proxy:
        migrate(server.url)
        workload.create_effects(server.url)
        async with workload.build(proxy.url) as helix:
            fault = proxy.cut(write, on_fire=server.crash)
            run = await helix.start("plain", "hello lookup+notify charge", session_id="s")
            await fault.wait_async()

            async def is_noticed():
                return not (await helix.health()).ok

            await eventually(is_noticed)
            await asyncio.to_thread(server.start)
            assert (await run.result(PATIENCE)).status == "completed"
            assert (replicas.ledger.count("asked"), replicas.ledger.count("ran")) == (3, 3)
            told = Promises("s", ["hello lookup+notify charge"])
            assert await audit(helix, server.url, replicas.ledger, [told]) == []
