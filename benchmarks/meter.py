"""What a piece of work costs this process and the database server. It reads Linux's /proc."""

import asyncio
import os
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import psycopg

Figures = dict[str, float]

_QUIET_SECONDS = 0.05
_STORED = "SELECT coalesce(sum(pg_total_relation_size(relid)), 0) FROM pg_stat_user_tables"
_LOGGED = "SELECT pg_current_wal_insert_lsn() - '0/0'"
# Only a transaction that writes takes an id.
_COMMITS = "SELECT pg_snapshot_xmax(pg_current_snapshot())::text"


def memory_mb(field: str = "VmHWM") -> float:
    """This process's peak resident memory, or with `VmRSS` its present one."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _stat(pid: int | str) -> list[str]:
    """The fields of /proc/PID/stat after the command: the parent is at 1, reaped children's CPU at 13 and 14."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


class Meter:
    """Its figures are server-wide, so nothing else may use the server."""

    def __init__(self, url: str) -> None:
        self.connection = psycopg.connect(url, autocommit=True)
        self._postmaster = _stat(self.connection.info.backend_pid)[1]

    def _ask(self, statement: str) -> int:
        return int(self.connection.execute(statement).fetchall()[0][0])

    def stored_bytes(self) -> int:
        """The size of every table, with its indexes, TOAST and maps."""
        return self._ask(_STORED)

    def postgres_seconds(self) -> float:
        """CPU used by the server's processes, living and ended, other than the one that serves this meter."""
        seconds = sum(map(int, _stat(self._postmaster)[13:15])) / os.sysconf("SC_CLK_TCK")
        for pid in set(filter(str.isdigit, os.listdir("/proc"))) - {str(self.connection.info.backend_pid)}:
            with suppress(OSError, IndexError):
                if self._postmaster in (pid, _stat(pid)[1]):
                    seconds += int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9
        return seconds

    def _server_counters(self) -> Figures:
        return {
            "postgres_ms": 1000 * self.postgres_seconds(),
            "stored_bytes": self.stored_bytes(),
            "wal_bytes": self._ask(_LOGGED),
            "commits": self._ask(_COMMITS),
        }

    async def busy(self, seconds: float) -> Figures:
        """The share of a core that this process and the server use over the next seconds, in percent."""
        postgres, cpu = self.postgres_seconds(), time.process_time()
        await asyncio.sleep(seconds)
        used = {
            "cpu_percent": time.process_time() - cpu,
            "postgres_percent": self.postgres_seconds() - postgres,
        }
        return {name: 100 * total / seconds for name, total in used.items()}

    async def settle(self) -> None:
        """Wait until nothing has been committed for a moment. A runtime may go on writing after its result."""
        seen = None
        while seen != (seen := self._ask(_COMMITS)):
            await asyncio.sleep(_QUIET_SECONDS)

    @asynccontextmanager
    async def per(self, units: int) -> AsyncIterator[Figures]:
        """Fill in the block's cost per unit. All but the wall time include what is written after the block."""
        figures: Figures = {}
        await self.settle()
        before = self._server_counters()
        wall, cpu = time.perf_counter(), time.process_time()
        yield figures
        totals = {"wall_ms": 1000 * (time.perf_counter() - wall)}
        await self.settle()
        totals["cpu_ms"] = 1000 * (time.process_time() - cpu)
        totals |= {name: value - before[name] for name, value in self._server_counters().items()}
        figures |= {name: total / units for name, total in totals.items()}
