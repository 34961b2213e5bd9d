"""A process is killed just before and just after each write of a run. Another finishes it, with no caller."""

import asyncio
import signal
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress

import pytest

from helix_dbos import Helix, NotFoundError
from helix_dbos.messages import SYNTHETIC
from helix_dbos.testing import CuttingProxy
from tests.faults import workload
from tests.faults.audit import Promises, come_to_rest
from tests.support.replicas import ledger
from tests.support.waiting import PATIENCE, eventually

PLAN = "lookup+notify+lookup charge"
ANY_WRITE, TOOL_COMMIT = b'"attempt":"', b"COMMIT\0"
MOMENTS = {"before": CuttingProxy.cut, "after": CuttingProxy.drop_reply}


@asynccontextmanager
async def victim(url, *, name, **options):
    """Runs one turn. The agent is its own, so that no other victim takes the run over."""
    async with workload.build(url, agents=[name], failover_after=3, **options) as helix:
        await helix.run(name, f"{name} {PLAN}", session_id=name)
        ledger().append("survived", session=name)
        yield


@asynccontextmanager
async def victim_with_mail(url, *, name, **options):
    """`early` mail comes during a run's last reply, and its turn sends more and waits for a signal.

    `late` mail comes just after the run's end, so that its sender has to open the turn.
    """
    async with workload.build(url, agents=[name], failover_after=3, reports=True, **options) as helix:

        async def send(message):
            sent = await helix.send(name, message, session_id=name)
            ledger().append("acknowledged", session=name, text=message)
            return sent

        first, second = mail_of(name)
        run = await send(first)
        await (ledger().wait("asked", message=name) if name.startswith("early") else run.result())
        sent = await send(second)
        ledger().append("enough", message=name)
        for call in (await sent.result()).pending:
            await helix.signal(call.signal_key, call.signal_key)
        await come_to_rest(helix, Promises(name))
        ledger().append("survived", session=name)
        yield


def mail_of(name):
    if name.startswith("early"):
        return [f"{name} linger", f"{name}-next remind+wait"]
    return [name, f"{name}-next"]


async def kill_at(replicas, url, victim, name, moment, pattern, skip):
    """Kill a process at its write, or its `ctx.db`'s COMMIT, of this number. False if it has no such one."""
    with CuttingProxy(url) as store, CuttingProxy(url) as tools:
        doomed = Future()
        proxy = tools if pattern == TOOL_COMMIT else store
        fault = MOMENTS[moment](proxy, pattern, skip=skip, on_fire=lambda: doomed.result().kill())
        replica = replicas.spawn(victim, store.url, name=name, tool_url=tools.url)
        doomed.set_result(replica)
        await eventually(lambda: fault.fired or replicas.ledger.count("survived", session=name))
        replica.kill()
        assert await replica.exited() == -signal.SIGKILL
        return bool(fault.fired)


async def kill_at_every_boundary(replicas, url, victim, agent, moment, *, commits=1):
    """Returns the sessions whose runs were killed, and then one whose run was not."""
    killed = [f"{agent}-commit-{number}" for number in range(commits)]
    for number, name in enumerate(killed):
        assert await kill_at(replicas, url, victim, name, moment, TOOL_COMMIT, number)
    write = 0
    while await kill_at(replicas, url, victim, name := f"{agent}-{write}", moment, ANY_WRITE, write):
        killed.append(name)
        write += 1
    print(f"{agent}: {len(killed)} kills {moment} a write")
    return killed, name


def shape(snapshot):
    """A history without what differs from run to run: its ids, and the model's random words."""
    return [
        message.tool_result if message.role == "tool" else (message.role, message.calls)
        for message in snapshot.messages
    ]


@pytest.mark.timeout(300)
@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize(("agent", "writes"), [("plain", 9), ("hooked", 14)])
async def test_a_run_killed_at_any_write_finishes_the_same(url, replicas, assert_kept, agent, writes, moment):
    killed, untouched = await kill_at_every_boundary(replicas, url, victim, agent, moment)
    assert len(killed) > writes
    async with Helix(url, worker=False) as helix:
        left = {}
        for name in killed:
            with suppress(NotFoundError):
                left[name] = await helix.snapshot(name)
        assert set(killed) - left.keys() == ({f"{agent}-0"} if moment == "before" else set())
        earlier = len(replicas.ledger.events())

        await replicas.start(workload.build, url, agents=list(left), failover_after=3)
        results = await asyncio.gather(*(helix.result(name, timeout=PATIENCE) for name in left))
        assert {result.status for result in results} == {"completed"}

        expected, since = await helix.snapshot(untouched), replicas.ledger.events()[earlier:]
        for name, at_death in left.items():
            now = await helix.snapshot(name)
            assert_same_history(now, expected, at_death)
            assert_nothing_repeated(at_death, since)
        assert sorted(session for session, _ in workload.read_effects(url)) == sorted([*left, untouched])
        await assert_kept(helix, *(Promises(name, [f"{name} {PLAN}"]) for name in left))


@pytest.mark.timeout(300)
@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize(("comes", "writes", "commits"), [("early", 11, 4), ("late", 5, 2)])
async def test_mail_that_races_with_a_runs_end_is_answered_and_reported_once(
    url, replicas, assert_kept, comes, writes, commits, moment
):
    """The COMMITs are those of the tool that waits, and of `on_result` for each run."""
    killed, _ = await kill_at_every_boundary(replicas, url, victim_with_mail, comes, moment, commits=commits)
    assert len(killed) >= writes + commits
    sessions = []
    for name in killed:
        replicas.ledger.append("enough", message=name)
        acknowledged = [event["text"] for event in replicas.ledger.events("acknowledged", session=name)]
        keys = [workload.signal_key(name, number) for number in range(workload.SIGNALS_PER_SESSION)]
        told = Promises(name, acknowledged, doubtful=mail_of(name)[len(acknowledged) :], reported=True)
        told.modes, told.signals = dict.fromkeys(mail_of(name), "steer"), {key: key for key in keys}
        sessions.append(told)

    await replicas.start(workload.build, url, agents=killed, failover_after=3, reports=True)
    async with Helix(url, worker=False) as helix:
        for key in (key for told in sessions for key in told.signals):
            await helix.signal(key, key)
        await come_to_rest(helix, *sessions)
        await assert_kept(helix, *sessions)
        assert {session.status for session in await helix.sessions()} == {"completed"}

    calls = replicas.ledger.events("reported")
    assert len({(call["run"], call["key"]) for call in calls}) == len(workload.read_reports(url))
    assert moment == "after" or len(calls) > len(workload.read_reports(url))


def assert_same_history(now, expected, at_death):
    """The one difference allowed: `notify` cannot run twice, so its outcome is unknown if it was in flight."""
    wanted = shape(expected)
    for at, message in enumerate(now.messages):
        if message.metadata.get(SYNTHETIC) == {"kind": "outcome_unknown"}:
            assert message.tool_result.tool_name == "notify"
            assert message.tool_result.tool_call_id in open_calls(at_death)
            wanted[at] = message.tool_result
    assert (shape(now), now.state) == (wanted, expected.state)
    assert now.messages[: len(at_death.messages)] == at_death.messages


def assert_nothing_repeated(at_death, events):
    name, stored = at_death.session_id, [*at_death.messages, *at_death.staged]
    finished = {message.tool_result.tool_call_id for message in stored if message.role == "tool"}
    assert not finished & {event["call"] for event in events if event.get("session") == name}
    replies = sum(message.role == "assistant" for message in stored)
    assert [event["step"] for event in events if event.get("message") == name] == list(range(replies, 3))


def open_calls(snapshot):
    staged = {message.tool_result.tool_call_id for message in snapshot.staged}
    return {call.tool_call_id for call in snapshot.messages[-1].calls} - staged
