"""Every write gives one answer after a transport failure, and that answer stays true."""

import asyncio
import random
from collections import Counter
from contextlib import asynccontextmanager

import psycopg
import pytest

from helix_dbos.runtime.tasks import through_outages
from helix_dbos.session.model import Stop
from helix_dbos.store import ownership
from helix_dbos.store.database import Database
from helix_dbos.store.login import Login
from tests.faults import writes
from tests.faults.contract import (
    APPLIED,
    DELIVERIES,
    READ_BACK,
    READ_BACKS,
    RIVALS,
    Bench,
    Case,
    WrongAnswer,
)
from tests.faults.sabotage import remove_voiding
from tests.support.waiting import eventually

FAULTS = {
    "cut before the write": ("cut",),
    "reply lost": ("reply_lost",),
    "write held and released late": ("held",),
    "read-back fails, and the write had landed": ("reply_lost", "cut"),
    "read-back fails, and the write lands after it": ("held", "cut"),
    "read-back fails, and the write is sent again before it arrives": ("overtaken", "cut"),
    "read-back's reply lost": ("held", "drop_reply"),
    "read-back held and released late": ("overtaken", "hold"),
    "a rival writes first": ("held", None, "writer"),
    "a rival writes on top": ("reply_lost", None, "writer"),
    "a successor makes the same write first": ("held", None, "successor"),
    "a successor makes the same write again": ("reply_lost", None, "successor"),
}
_WAITING = (
    "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
)
_GATE = """
CREATE FUNCTION gate() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN PERFORM set_config('lock_timeout', '0', true), pg_advisory_xact_lock_shared(1); RETURN NULL; END $$;
CREATE CONSTRAINT TRIGGER gate AFTER UPDATE ON helix.agent_sessions INITIALLY DEFERRED
FOR EACH ROW EXECUTE FUNCTION gate()
"""
"""While advisory lock 1 is taken, a write can do everything but commit."""


@asynccontextmanager
async def database(url, **options):
    db = Database(Login(url), "helix", **options)
    await db.open()
    try:
        yield db
    finally:
        await db.close()


@pytest.fixture
async def bench(helix_database_url, proxy):
    async with database(proxy.url, size=1) as faulty, database(helix_database_url) as direct:
        yield Bench(proxy, faulty, direct)


@pytest.mark.parametrize("fault", FAULTS)
async def test_every_write_answers_truly(bench, fault):
    for kind in writes.KINDS:
        await bench.check(Case(kind, *FAULTS[fault]))


@pytest.mark.timeout(600)
async def test_five_hundred_random_faults_get_no_wrong_answer(bench):
    chance = random.Random(1)
    answers = Counter()
    for _ in range(500):
        case = Case(
            chance.choice(writes.KINDS),
            chance.choice(list(DELIVERIES)),
            chance.choice([None, None, *READ_BACKS]),
            chance.choice([None, *RIVALS]),
            lag=chance.uniform(0, 0.04),
        )
        answers.update(await bench.check(case))
    print(dict(answers))
    assert len(answers) == 5


async def test_without_voiding_a_write_reported_as_not_applied_lands(bench, helix_database_url):
    remove_voiding(helix_database_url)
    for kind in writes.KINDS:
        with pytest.raises(WrongAnswer, match=r"CommitNotAppliedError'\], but it landed 1 time"):
            await bench.check(Case(kind, "held"))


async def test_a_read_back_waits_for_a_write_that_the_server_is_still_making(
    bench, helix_database_url, monkeypatch
):
    monkeypatch.setattr("helix_dbos.store.locks._FIRST_PATIENCE", "60s")

    async def waiting(count):
        return await bench.direct.execute(_WAITING, {}) == [(count,)]

    async with await psycopg.AsyncConnection.connect(helix_database_url) as blocker:
        await blocker.execute(_GATE)
        await blocker.commit()
        for kind in writes.KINDS:
            write, mark = await bench.prepare(kind)
            await blocker.execute("SELECT pg_advisory_xact_lock(1)")
            faults = bench.proxy.hold(mark.encode()), bench.proxy.delay(READ_BACK)
            answer = asyncio.create_task(bench.answer(write))
            for count, fault in enumerate(faults, 1):
                await fault.wait_async()
                fault.release(wait=False)
                await eventually(lambda count=count: waiting(count))
            await blocker.rollback()
            assert (await answer, await bench.landings(write, mark)) == (APPLIED, 1)
            await bench.check_memory(write.session)


async def test_a_write_into_a_silent_network_is_answered_and_never_lands(bench):
    async def check(kind):
        async with database(bench.proxy.url) as impatient:
            impatient.timeout = 3  # For statements only: connecting may still take its time.
            write, mark = await bench.prepare(kind)
            silence, sender = bench.proxy.delay(mark.encode()), Bench(bench.proxy, impatient, bench.direct)
            assert await sender.answer(write) == "CommitNotAppliedError"
            await silence.release_async()
            assert (silence.fired, await bench.landings(write, mark)) == (1, 0)

    await asyncio.gather(*map(check, writes.KINDS))


async def test_having_no_connection_is_not_applied_but_never_hides_an_earlier_unknown(bench):
    async with database(bench.proxy.url, timeout=3) as impatient:
        await through_outages(lambda: ownership.live_versions(impatient, "agent"))  # It is connected now.
        sender = Bench(bench.proxy, impatient, bench.direct)
        (landed, mark), (unsent, unsent_mark) = await bench.prepare("create"), await bench.prepare("create")
        bench.proxy.drop_reply(mark.encode(), on_fire=bench.proxy.refuse)
        assert await sender.answer(landed) == "CommitOutcomeUnknownError"
        answers = await asyncio.gather(sender.answer(landed), sender.answer(unsent))
        assert answers == ["CommitOutcomeUnknownError", "CommitNotAppliedError"]
    bench.proxy.restore()
    assert await bench.answer(landed) == APPLIED
    assert (await bench.landings(landed, mark), await bench.landings(unsent, unsent_mark)) == (1, 0)


async def test_a_replaced_owner_is_refused_although_the_version_has_not_moved(bench):
    for kind in set(writes.KINDS) - {*writes.ENTRIES, *writes.POSTS}:
        write, mark = await bench.prepare(kind)
        await bench.take_over(write.session)
        assert (await bench.answer(write), await bench.landings(write, mark)) == ("RunSupersededError", 0)


async def test_a_stop_refuses_every_commit_also_when_the_refusal_is_lost(bench):
    for kind in writes.FIVE_COMMITS:
        write, mark = await bench.prepare(kind)
        await ownership.request_stop(bench.direct, write.session.key, write.session.run_id, Stop("interrupt"))
        bench.proxy.drop_reply(mark.encode())
        answers = await bench.answer(write), await bench.answer(write)
        assert answers == ("CommitNotAppliedError", "CommitStoppedError")
        assert await bench.landings(write, mark) == 0
