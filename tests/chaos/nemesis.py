"""The faults, dealt in shuffled rounds so that every kind comes, and at most two at once."""

import asyncio
import random
from collections import Counter
from contextlib import suppress

FAULTS = ("kill", "freeze", "deploy", "cut", "black_hole", "crash_postgres")
_WRITES = (b'"attempt":"', b'"open":', b"agent_flush_v2", b"agent_read_back_v1", b"COMMIT\0")


class Nemesis:
    def __init__(self, cluster, seed, faults):
        self.dealt = Counter()
        self._cluster = cluster
        self._chance = random.Random(seed)
        self._faults = faults
        self._lease = cluster.options["failover_after"]
        self._room = asyncio.Semaphore(2)
        self._postgres = asyncio.Lock()

    @property
    def has_dealt_all(self):
        return all(self.dealt[fault] for fault in self._faults)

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
            slot.replica.kill()
            await asyncio.sleep(dice.uniform(0, self._lease))
            await slot.replace()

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
        """A rolling deploy, or a rollback."""
        self._cluster.release += dice.choice([1, 1, -1])
        for slot in self._cluster.slots:
            async with slot.lock:
                old = slot.replica
                await slot.replace()
                old.terminate()
                await old.exited()

    async def _cut(self, slot, dice):
        """Cut every connection, then lose some writes' replies and deliver other writes late."""
        async with slot.lock:
            slot.proxy.cut_all()
            arms = [dice.choice([slot.proxy.drop_reply, slot.proxy.hold]) for _ in range(6)]
            armed = [arm(dice.choice(_WRITES), skip=dice.randint(0, 5)) for arm in arms]
            await asyncio.sleep(self._lease)
            for fault in armed:
                fault.disarm()
                fault.release(wait=False)

    async def _black_hole(self, slot, dice):
        """Nothing gets through, and afterwards all that was sent arrives late."""
        async with slot.lock:
            slot.proxy.black_hole_all()
            await asyncio.sleep(dice.uniform(0.5, 3) * self._lease)
            slot.proxy.restore()

    async def _crash_postgres(self, _, dice):
        async with self._postgres:
            await asyncio.to_thread(self._cluster.server.crash)
            await asyncio.sleep(dice.uniform(0, 1.5) * self._lease)
            await asyncio.to_thread(self._cluster.server.start)
