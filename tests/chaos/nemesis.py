"""The faults that strike whole processes. They come in shuffled rounds, at most two at once."""

import asyncio
import random
from collections import Counter
from contextlib import suppress

FAULTS = (
    "kill",
    "freeze",
    "deploy",
    "previous_release",
    "cut_all",
    "black_hole",
    "crash_postgres",
    "restart_pgbouncer",
    "promote_standby",
)


class Nemesis:
    def __init__(self, cluster, seed, faults):
        self.dealt = Counter()
        self._cluster = cluster
        self._chance = random.Random(seed)
        self._faults = faults
        self._lease = cluster.options["failover_after"]
        self._room = asyncio.Semaphore(2)
        self._deploying = asyncio.Lock()

    async def run(self, is_due, is_over):
        """Deal a fault whenever `is_due(number)`, until `is_over()`. All are undone when this returns."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                for fault in self._chance.sample(self._faults, len(self._faults)):
                    await asyncio.sleep(self._chance.uniform(0.1, 0.5) * self._lease)
                    while not (is_due(self.dealt.total()) or is_over()):
                        await asyncio.sleep(0.05)
                    await self._room.acquire()
                    if is_over():
                        return
                    tasks.create_task(self._deal(fault, random.Random(self._chance.random())))

    async def _deal(self, fault, dice):
        self.dealt[fault] += 1
        try:
            await getattr(self, f"_{fault}")(dice.choice(self._cluster.slots), dice)
        finally:
            self._room.release()

    async def _kill(self, slot, dice):
        async with slot.lock:
            slot.kill()
            await asyncio.sleep(dice.uniform(0, self._lease))
            await slot.start(old=slot.is_old)

    async def _freeze(self, slot, dice):
        """It wakes just after others have taken up its runs, which is when it can do most harm."""
        async with slot.lock:
            slot.replica.freeze()
            before = await self._cluster.takeovers()
            await asyncio.sleep(self._lease)
            with suppress(TimeoutError):  # It may have had no runs.
                async with asyncio.timeout(self._lease + 2):
                    while await self._cluster.takeovers() <= before:
                        await asyncio.sleep(0.1)
            await asyncio.sleep(dice.uniform(0, self._cluster.options["pace"] / 4))
            slot.replica.thaw()

    async def _deploy(self, _, dice):
        """A rolling deploy of other prompts, tools and hooks, or its rollback."""
        async with self._deploying:
            self._cluster.release += dice.choice([1, 1, -1])
            await self._roll(self._cluster.slots, old=False)

    async def _previous_release(self, _, dice):
        """All replicas but one roll back to the first release, and are then upgraded again."""
        async with self._deploying:
            slots = dice.sample(self._cluster.slots, len(self._cluster.slots) - 1)
            await self._roll(slots, old=True)
            await asyncio.sleep(self._lease)
            await self._roll(slots, old=False)

    async def _roll(self, slots, *, old):
        for slot in slots:
            async with slot.lock:
                await slot.redeploy(old=old)

    async def _cut_all(self, slot, dice):
        async with slot.lock:
            slot.proxy.cut_all()

    async def _black_hole(self, slot, dice):
        """Nothing gets through, and afterwards all that was sent arrives late."""
        async with slot.lock:
            slot.proxy.black_hole_all()
            await asyncio.sleep(dice.uniform(0.5, 3) * self._lease)
            slot.proxy.restore()

    async def _crash_postgres(self, _, dice):
        async with self._cluster.outage():
            await asyncio.to_thread(self._cluster.postgres.primary.crash)
            await asyncio.sleep(dice.uniform(0, 1.5) * self._lease)
            await asyncio.to_thread(self._cluster.postgres.recover)

    async def _restart_pgbouncer(self, _, dice):
        async with self._cluster.outage():
            self._cluster.pooler.kill()
            await asyncio.sleep(dice.uniform(0, 1.5) * self._lease)
            await asyncio.to_thread(self._cluster.pooler.start)

    async def _promote_standby(self, _, dice):
        async with self._cluster.outage():
            await asyncio.to_thread(self._cluster.postgres.promote)
            self._cluster.pooler.point_at(self._cluster.url)
            await asyncio.to_thread(self._cluster.postgres.add_standby)
