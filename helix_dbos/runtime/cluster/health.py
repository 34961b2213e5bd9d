"""Whether a process is fit to take work."""

import asyncio
from dataclasses import dataclass

from helix_dbos.errors import HelixError
from helix_dbos.runtime.cluster.heartbeat import Heartbeat
from helix_dbos.runtime.cluster.membership import AWAITING_LAUNCH
from helix_dbos.runtime.cluster.worker import Worker
from helix_dbos.runtime.tasks import Background
from helix_dbos.store import ownership
from helix_dbos.store.database import Database

HEALTH_SECONDS = 2


@dataclass(frozen=True, slots=True)
class Health:
    """`problem` says why it is not `ok`. `runs` is how many this process holds."""

    ok: bool
    problem: str | None = None
    runs: int = 0


@dataclass(frozen=True)
class HealthCheck:
    """`worker` is `None` in a process that executes no runs."""

    db: Database
    background: Background
    worker: Worker | None
    heartbeat: Heartbeat

    async def run(self) -> Health:
        problem = await self._problem()
        return Health(problem is None, problem, len(self.worker.held) if self.worker else 0)

    async def _problem(self) -> str | None:
        if self.worker is not None and not self.worker.accepting:
            return "This process is draining." if self.worker.started else AWAITING_LAUNCH
        probe = self.background.spawn(ownership.store_identity(self.db))
        try:
            await asyncio.wait_for(asyncio.shield(probe), HEALTH_SECONDS)
        except TimeoutError:
            return self._refusal() or f"The database did not answer within {HEALTH_SECONDS} seconds."
        except HelixError as error:
            return error.message
        if self.worker is not None and self.heartbeat.lapsed:
            lapsed = "This process's heartbeat has lapsed, so other replicas take its runs."
            return f"{lapsed} {self._refusal()}".rstrip()
        return None

    def _refusal(self) -> str:
        refusal = self.db.login.refusal
        return f"No connection can be made, because {refusal.reason}. {refusal.fix}." if refusal else ""
