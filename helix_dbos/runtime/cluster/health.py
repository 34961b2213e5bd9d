"""Whether a process is fit to take work."""

import asyncio
from dataclasses import dataclass

from helix_dbos.errors import HelixError
from helix_dbos.runtime.wiring import AWAITING_LAUNCH, Runtime
from helix_dbos.store import ownership

HEALTH_SECONDS = 2


@dataclass(frozen=True, slots=True)
class Health:
    """`problem` says why it is not `ok`. `runs` is how many this process holds."""

    ok: bool
    problem: str | None = None
    runs: int = 0


async def check_health(runtime: Runtime | None) -> Health:
    if runtime is None:
        return Health(False, "Helix is not open.")
    problem = await _problem(runtime)
    return Health(problem is None, problem, len(runtime.worker.held) if runtime.worker else 0)


async def _problem(runtime: Runtime) -> str | None:
    if runtime.settings.worker and runtime.worker is None:
        return AWAITING_LAUNCH
    if runtime.worker is not None and not runtime.worker.accepting:
        return "This process is draining."
    probe = runtime.errands.spawn(ownership.store_identity(runtime.db))
    try:
        await asyncio.wait_for(asyncio.shield(probe), HEALTH_SECONDS)
    except TimeoutError:
        return f"The database did not answer within {HEALTH_SECONDS} seconds."
    except HelixError as error:
        return error.message
    if runtime.heartbeat is not None and runtime.heartbeat.lapsed:
        return "This process's heartbeat has lapsed, so other replicas take its runs."
    return None
