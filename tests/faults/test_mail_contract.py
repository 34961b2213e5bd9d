"""`send`, `withdraw`, `signal` and `on_result` on connections that are cut. What a caller is told stays true."""

import asyncio
from datetime import timedelta

import pytest

from helix_dbos import CommitNotAppliedError, CommitOutcomeUnknownError, NotFoundError
from tests.faults import workload
from tests.faults.audit import FAR_OFF, Promises, come_to_rest
from tests.faults.contract import READ_BACK
from tests.faults.test_lost_replies import ANY_WRITE, under_fault
from tests.support.agents import history

WITHDRAW, SIGNAL = b"agent_withdraw_v1", b".agent_signals ("
SETTLE, TAKE, COMMIT = b"settled AS", b"AS behind", b"COMMIT\0"
HOW = ("cut", "drop_reply", "hold")
ALWAYS = None


@pytest.fixture
async def worker(url):
    async with workload.build(url, reports=True, failover_after=2, drain_timeout=0.2) as helix:
        yield helix


@pytest.fixture
async def caller(serve, url, proxy):
    return await serve(url=proxy.url, worker=False)


async def answer_of(request):
    try:
        return await request
    except (CommitNotAppliedError, CommitOutcomeUnknownError) as error:
        return type(error)


async def copies(helix, session_id, text):
    try:
        waiting, read = await helix.mailbox(session_id), await history(helix, session_id)
    except NotFoundError:
        return 0
    return len({each.id for each in (*(mail.message for mail in waiting), *read) if each.text == text})


async def session_that_is(doing, name, worker):
    told = Promises(name, reported=True)
    if doing != "new":
        told.messages.append(f"{name} linger" if doing == "busy" else name)
        await worker.start("plain", *told.messages, session_id=name)
    if doing == "idle":
        await worker.result(name)
    return told


@pytest.mark.parametrize(
    ("how", "times", "read_backs", "error", "landed"),
    [
        *((how, 1, read_backs, None, 1) for how in HOW for read_backs in (0, 2)),
        ("hold", ALWAYS, 0, CommitNotAppliedError, 0),
        ("cut", ALWAYS, ALWAYS, CommitOutcomeUnknownError, 0),
        ("drop_reply", 1, ALWAYS, CommitOutcomeUnknownError, 1),
        ("hold", 1, ALWAYS, CommitOutcomeUnknownError, 1),
    ],
)
async def test_send_answers_truly_and_may_be_repeated_with_its_key(
    worker, caller, proxy, replicas, assert_kept, how, times, read_backs, error, landed
):
    sessions = []
    for doing in ("new", "idle", "busy"):
        sessions.append(told := await session_that_is(doing, doing, worker))
        text, options = f"{doing}-mail notify", {"session_id": doing, "idempotency_key": "key"}
        fault = getattr(proxy, how)(ANY_WRITE, times=times)
        read_back = proxy.cut(READ_BACK, times=read_backs)
        answer = await answer_of(caller.send("plain", text, **options))
        fault.disarm()
        read_back.disarm()
        await fault.release_async()
        assert fault.fired and (read_backs == 0 or read_back.fired)
        assert (answer if error else None, await copies(worker, doing, text)) == (error, landed)
        again = await caller.send("plain", text, **options)
        assert error or again == answer
        told.messages.append(text)
        told.modes[text] = "steer"
    replicas.ledger.append("enough", message="busy")
    await come_to_rest(worker, *sessions)
    await assert_kept(worker, *sessions)
    assert replicas.ledger.count("ran") == 3


@pytest.mark.parametrize("how", HOW)
async def test_mail_is_answered_although_its_sender_cannot_open_the_turn(
    worker, caller, proxy, assert_kept, how
):
    told = await session_that_is("idle", "s", worker)
    fault, _ = getattr(proxy, how)(b'"read":', times=ALWAYS), proxy.cut(READ_BACK, times=ALWAYS)
    await caller.send("plain", "mail notify", session_id="s")
    told.messages.append("mail notify")
    told.modes["mail notify"] = "steer"
    await come_to_rest(worker, told)
    await fault.release_async()
    await assert_kept(worker, told)


@pytest.mark.parametrize("how", HOW)
async def test_a_timer_that_creates_its_session_goes_off_once(url, proxy, assert_kept, how):
    async with workload.build(proxy.url, reports=True) as helix:
        told = Promises("s", ["timer lookup"], modes={"timer lookup": "timer"}, reported=True)
        sending = helix.send("plain", "timer lookup", session_id="s", at=timedelta(seconds=0.1))
        await under_fault(proxy, ANY_WRITE, how, 1, sending)
        await come_to_rest(helix, told)
        await assert_kept(helix, told)


async def test_withdraw_answers_truly(caller, web, proxy):
    for how in HOW:
        for times in (1, ALWAYS):
            await web.send("plain", "timer", session_id="s", at=FAR_OFF, key="key")
            fault = getattr(proxy, how)(WITHDRAW, times=times)
            answer = await answer_of(caller.withdraw("s", key="key"))
            fault.disarm()
            await fault.release_async()
            assert answer == (True if times else CommitOutcomeUnknownError)
            assert await copies(web, "s", "timer") == ((how, times) == ("cut", ALWAYS))


@pytest.mark.parametrize("before", ["no session", "no message", "a message"])
async def test_a_withdrawal_that_has_been_answered_takes_no_later_message(caller, web, proxy, before):
    if before != "no session":
        await web.send(
            "plain", "first", session_id="s", at=FAR_OFF, key="key" if before == "a message" else None
        )
    fault = proxy.hold(WITHDRAW)
    [answer] = await asyncio.gather(caller.withdraw("s", key="key"), return_exceptions=True)
    assert isinstance(answer, NotFoundError) if before == "no session" else answer == (before == "a message")
    await web.send("plain", "later", session_id="s", at=FAR_OFF, key="key")
    await fault.release_async()
    assert (fault.fired, await copies(web, "s", "later")) == (1, 1)


@pytest.mark.parametrize("pattern", [SIGNAL, b"agent_announce_v1", b'"kind":"answer"'])
@pytest.mark.parametrize("how", HOW)
async def test_signal_answers_truly_and_wakes_its_session(worker, caller, proxy, assert_kept, how, pattern):
    for times in (1, ALWAYS):
        told = Promises(f"s{times}", ["hello wait"], reported=True)
        [call] = (await worker.run("plain", *told.messages, session_id=told.session_id)).pending
        key, fault = call.signal_key, getattr(proxy, how)(pattern, times=times)
        answer = await answer_of(caller.signal(key, f"{key} first"))
        fault.disarm()
        await fault.release_async()
        unknown = (pattern, times) == (SIGNAL, ALWAYS)
        assert answer == (CommitOutcomeUnknownError if unknown else True)
        lost = unknown and how == "cut"
        assert await caller.signal(key, f"{key} second") == lost
        told.signals[key] = f"{key} second" if lost else f"{key} first"
        await come_to_rest(worker, told)
        await assert_kept(worker, told)
        assert [run.status for run in await worker.runs(told.session_id)] == ["paused", "completed"]


async def test_a_signal_whose_reply_was_lost_needs_no_read_to_know_that_it_was_first(caller, proxy):
    fault, _ = proxy.drop_reply(SIGNAL), proxy.cut(b".agent_signals WHERE", times=ALWAYS)
    assert [await caller.signal("key"), await caller.signal("key"), fault.fired] == [True, False, 1]


@pytest.mark.parametrize("how", HOW)
async def test_a_run_reads_sends_and_waits_once_when_such_a_write_is_in_doubt(
    url, proxy, replicas, assert_kept, how
):
    writes = {
        "read": b'"kind":"mail"',
        "send": b'"origin":"tool"',
        "pause": b'"ask":',
        "wake": b'"kind":"answer"',
    }
    async with workload.build(proxy.url, tool_url=url, reports=True) as helix:

        async def converse(told):
            [call] = (await helix.run("plain", *told.messages, session_id=told.session_id)).pending
            await helix.signal(call.signal_key, told.signals.setdefault(call.signal_key, call.signal_key))
            await come_to_rest(helix, told)

        for name, pattern in writes.items():
            told = Promises(name, [f"{name} remind+wait"], reported=True)
            await under_fault(proxy, pattern, how, 1, converse(told))
            assert replicas.ledger.count("ran", session=name) == 2
            await assert_kept(helix, told)


@pytest.mark.parametrize(("how", "tries"), [("cut", 2), ("drop_reply", 1), ("hold", 2)])
async def test_a_wait_commits_once_with_its_tools_effect(url, proxy, replicas, assert_kept, how, tries):
    async with workload.build(url, tool_url=proxy.url) as helix:
        fault = getattr(proxy, how)(COMMIT)
        [call] = (await helix.run("plain", "hello wait", session_id="s")).pending
        await fault.release_async()
        await helix.signal(key := call.signal_key, key)
        await come_to_rest(helix, told := Promises("s", ["hello wait"], signals={key: key}))
        assert (replicas.ledger.count("ran"), len(workload.read_effects(url))) == (tries, 1)
        await assert_kept(helix, told)


@pytest.mark.parametrize("pattern", [TAKE, b"INSERT INTO reports", SETTLE, COMMIT])
async def test_on_result_writes_once_and_in_order_when_its_connection_fails(
    url, serve, proxy, replicas, assert_kept, pattern
):
    """A held statement keeps its transaction open, as a frozen process would, until all has been delivered."""
    for how in HOW:
        async with workload.build(url, reports=True, worker=False) as web:
            sessions = Promises(how, ["one", "two"], modes={"two": "queue"}, reported=True)
            await web.start("plain", "one", session_id=how)
            await web.send("plain", "two", session_id=how, mode="queue")
        tool_url = proxy.url if pattern != TAKE else url
        store_url = proxy.url if pattern == TAKE else url
        fault = getattr(proxy, how)(pattern)
        async with workload.build(store_url, tool_url=tool_url, reports=True, failover_after=1) as helix:
            await come_to_rest(helix, sessions)
            await fault.release_async()
            assert fault.fired == 1
            await assert_kept(helix, sessions)
        calls = replicas.ledger.events("reported", session=how)
        assert len({call["run"] for call in calls}) == len({call["key"] for call in calls}) == 2
