"""Work that falls due as rows. The worker's one poll says which kinds there are, so a kind with none costs nothing."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from helix_dbos.runtime.tasks import logged, wait_for_event


@dataclass(frozen=True)
class Chore:
    """`name` is its column in the query `look`. `work` does some, and returns whether there may be more."""

    name: str
    work: Callable[[], Awaitable[bool]]
    wake: asyncio.Event = field(default_factory=asyncio.Event)

    async def serve(self) -> None:
        while True:
            await wait_for_event(self.wake, None)
            await logged(f"attend to due {self.name}", self._work_through())

    async def _work_through(self) -> None:
        while await self.work():
            pass
