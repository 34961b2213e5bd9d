"""Random entries, mail, signals, answers, stops, retries, forks, crashes and cut connections break no promise.

A seed fixes the dice, though not the timing that they meet. HELIX_TEST_SEEDS=10-50 tries more of them.
"""

import asyncio
import os
import random
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from datetime import timedelta
from functools import partial
from itertools import cycle

import pytest

from helix_dbos import (
    AgentAlreadyRunningError,
    CommitOutcomeUnknownError,
    NotFoundError,
    ResultTimeoutError,
    RunStartRejectedError,
    SetupError,
    TransportError,
)
from tests.faults import workload
from tests.faults.audit import FAR_OFF, Promises, come_to_rest
from tests.support.waiting import PATIENCE

FIRST_SEED, LAST_SEED = map(int, os.getenv("HELIX_TEST_SEEDS", "1-1").split("-"))
SESSIONS, MOVES = 8, 35
REMOTE_AGENTS = ["plain-remote", "hooked-remote"]
OPTIONS = {"pace": 0.08, "failover_after": 1.0, "drain_timeout": 0.2, "reports": True}
PATTERNS = (b'"attempt":"', b'"kind":"answer"', b'"open":', b"agent_read_back_v1", b"agent_flush_v2")
PATTERNS += (b"agent_request_stop_v1", b"agent_stage_v1", b"COMMIT\0", b"SET owner")
PATTERNS += (b"agent_post_v1", b'"read":', b"agent_withdraw_v1", b".agent_signals (", b"settled AS")
_UNFINISHED = {"go_on": 10, "start": 3, "append": 2}
LIKELY = {
    "queued": {"wait": 25},
    "active": {"wait": 10, "stop": 4, "crash": 4, "send": 8},
    "paused": {"answer": 15, "stop": 1},
    "completed": {"start": 12},
    "failed": _UNFINISHED,
    "interrupted": _UNFINISHED,
}
"""The weights of the moves that suit each status. Those in `ALWAYS` are added, and are mostly refused."""
ALWAYS = {"start": 1, "answer": 0.5, "stop": 1, "go_on": 0.5, "fork": 0.7, "cut": 4, "deliver": 1}
ALWAYS |= {"send": 4, "set_timer": 1.5, "append": 1.5, "withdraw": 2.5, "signal": 1.5}
REFUSALS = (AgentAlreadyRunningError, RunStartRejectedError, NotFoundError, TransportError)


@asynccontextmanager
async def stubborn_replica(url):
    """A connection that is cut while it opens makes a Helix refuse to start, so this tries again."""
    async with AsyncExitStack() as stack:
        while True:
            with suppress(SetupError, TransportError):
                await stack.enter_async_context(workload.build(url, agents=REMOTE_AGENTS, **OPTIONS))
                break
            await asyncio.sleep(0.1)
        yield


class World:
    """Two workers behind the proxy: the callers' own process, and one to kill that runs `REMOTE_AGENTS`."""

    def __init__(self, helix, proxy, replicas):
        self.helix = helix
        self.proxy = proxy
        self.faults = []
        self.sessions = []
        self._spawn = partial(replicas.spawn, stubborn_replica, proxy.url)
        self.replica = self._spawn()

    def crash(self):
        if self.replica.has_opened:
            self.replica.kill()
            self.replica = self._spawn()

    def deliver_held_writes(self):
        for fault in self.faults:
            fault.release(wait=False)

    def heal(self):
        for fault in self.faults:
            fault.disarm()
        self.deliver_held_writes()


class Sequence:
    """One caller's random moves."""

    def __init__(self, world, name, agent):
        self._world = world
        self._helix = world.helix
        self._dice = random.Random(name)
        self._agent = agent
        self._number = 0
        self._become(Promises(name))

    def _become(self, promises):
        promises.reported = True
        self._told, self._id = promises, promises.session_id
        self._world.sessions.append(promises)

    async def play(self):
        for self._number in range(MOVES):
            with suppress(*REFUSALS, CommitOutcomeUnknownError, ResultTimeoutError):
                weights = Counter(ALWAYS) + Counter(LIKELY[await self._status()])
                [move] = self._dice.choices(list(weights), weights.values())
                await getattr(self, move)()
            await asyncio.sleep(self._dice.uniform(0, 0.05))

    async def _status(self):
        try:
            return (await self._helix.session(self._id)).status
        except NotFoundError:
            return "completed"

    def _message(self):
        names = [tool.name for tool in workload.TOOLS]
        steps = ["+".join(self._dice.choices(names, k=self._dice.randint(1, 3))) for _ in range(2)]
        steps = self._dice.sample([*steps, "stumble"], self._dice.randint(0, 3))
        return " ".join([f"{self._id}.{self._number}", *steps])

    async def _say(self, message, request):
        try:
            await request
        except CommitOutcomeUnknownError:
            self._told.doubtful.append(message)
        else:
            self._told.messages.append(message)

    async def start(self):
        message, on_pending = self._message(), self._dice.choice(["cancel", "reject", "reject"])
        await self._say(
            message, self._helix.start(self._agent, message, session_id=self._id, on_pending=on_pending)
        )

    async def send(self, at=None):
        message, mode = self._message(), self._dice.choice(["steer", "queue"])
        self._told.modes[message] = mode if at is None else "timer"
        await self._say(
            message,
            self._helix.send(self._agent, message, session_id=self._id, mode=mode, at=at, key=message),
        )

    async def set_timer(self):
        await self.send(self._dice.choice([FAR_OFF, *(timedelta(seconds=s) for s in (0, 0.1, 0.5))]))

    async def append(self):
        message, role = f"{self._id}.{self._number}", self._dice.choice(["user", "assistant"])
        self._told.modes[message] = "append"
        await self._say(message, self._helix.append(self._id, message, role=role))

    async def withdraw(self):
        """A message that waits, or the latest, which may just be being read."""
        waiting = [mail.key for mail in await self._helix.mailbox(self._id) if mail.key]
        message = self._dice.choice([*waiting, *list(self._told.modes)[-1:]] or ["never sent"])
        try:
            if await self._helix.withdraw(self._id, key=message):
                assert message not in self._told.withdrawn, "withdrawn twice"
                self._told.withdrawn.append(message)
        except CommitOutcomeUnknownError:
            self._told.doubtful.append(message)

    async def signal(self):
        await self._signal(workload.signal_key(self._id, self._dice.getrandbits(8)), str(self._number))

    async def _signal(self, key, token):
        if await self._helix.signal(key, payload := f"{key} {token}"):
            assert self._told.signals.setdefault(key, payload) == payload, "first twice"

    async def answer(self):
        pending = (await self._helix.snapshot(self._id)).pending
        chosen = [call for call in pending for _ in range(self._dice.choice([0, 1, 1, 1, 2]))]
        await asyncio.gather(*(self._answer(call, f"{self._number}.{at}") for at, call in enumerate(chosen)))

    async def _answer(self, call, token):
        where = self._id, call.tool_call_id
        with suppress(*REFUSALS, CommitOutcomeUnknownError):
            if call.kind == "signal":
                await self._signal(call.signal_key, token)
                return
            if call.kind == "client":
                answer = await self._helix.submit_tool_result(*where, result=token)
            else:
                decide = self._dice.choice([self._helix.approve, self._helix.approve, self._helix.deny])
                answer = await decide(*where, by=token)
            if answer.status == "accepted":
                assert self._told.answers.setdefault(call.tool_call_id, token) == token, "accepted twice"

    async def wait(self):
        """Wait for the run to end or, if it is queued, to begin."""
        if await self._status() == "active":
            await self._helix.result(self._id, timeout=2)
        while await self._status() == "queued":
            await asyncio.sleep(0.05)

    async def stop(self):
        await self._dice.choice([self._helix.interrupt, self._helix.abort])(self._id)

    async def go_on(self):
        failed = await self._status() == "failed"
        await (self._helix.retry if failed and self._dice.random() < 0.8 else self._helix.resume)(self._id)

    async def fork(self):
        if not (points := [one for one in await self._helix.checkpoints(self._id) if one.message_count]):
            return
        checkpoint = self._dice.choice(points)
        name = await self._helix.fork(self._id, checkpoint.id, new_session_id=f"{self._id}f{self._number}")
        begun = await self._helix.snapshot(name)
        self._become(Promises(name, inherited=len(begun.messages), inherited_state=begun.state))

    async def cut(self):
        proxy = self._world.proxy
        arm = self._dice.choice([proxy.cut, proxy.drop_reply, proxy.hold])
        self._world.faults.append(arm(self._dice.choice(PATTERNS), skip=self._dice.randint(0, 3)))

    async def deliver(self):
        self._world.deliver_held_writes()

    async def crash(self):
        if self._agent in REMOTE_AGENTS:
            self._world.crash()


async def take_a_last_turn(helix, told):
    """The strict model reads the whole history, so this completes only if a provider would accept it."""
    message = f"{told.session_id}.last"
    assert (await (await helix.resume(told.session_id, message)).result(PATIENCE)).status == "completed"
    told.messages.append(message)
    await come_to_rest(helix, told)


@pytest.mark.timeout(300)
@pytest.mark.parametrize("seed", range(FIRST_SEED, LAST_SEED + 1))
async def test_no_sequence_of_moves_and_faults_breaks_a_promise(url, proxy, replicas, assert_kept, seed):
    async with workload.build(proxy.url, elsewhere=REMOTE_AGENTS, **OPTIONS) as helix:
        world = World(helix, proxy, replicas)
        await world.replica.opened()
        agents = zip(range(SESSIONS), cycle([*workload.AGENTS, *REMOTE_AGENTS]))
        await asyncio.gather(*(Sequence(world, f"s{seed}-{at}", agent).play() for at, agent in agents))
        world.heal()
        existing = {session.session_id for session in await helix.sessions()}
        sessions = [told for told in world.sessions if told.session_id in existing]
        await come_to_rest(helix, *sessions)
        await assert_kept(helix, *world.sessions)
        await asyncio.gather(*(take_a_last_turn(helix, told) for told in sessions))
        await assert_kept(helix, *sessions)
    assert any(fault.fired for fault in world.faults)
    assert {mode for told in sessions for mode in told.modes.values()} == {
        "steer",
        "queue",
        "append",
        "timer",
    }
    assert any(told.withdrawn for told in sessions) and any(told.signals for told in sessions)
