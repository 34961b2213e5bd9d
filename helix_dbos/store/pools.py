"""How many connections each of a process's pools may have, and giving up those that are idle."""

import threading
import time
from dataclasses import dataclass, replace
from typing import Any

from sqlalchemy import Engine, event
from sqlalchemy.exc import DisconnectionError

from helix_dbos.store.database import was_closed_while_idle


@dataclass(frozen=True, kw_only=True)
class PoolSizes:
    store: int
    tools: int
    dbos: int
    flusher: int
    """If this is 0, the flusher shares the store's pool."""
    idle_seconds: float
    set_by: str = "pool_size"
    """The setting that limits these sizes. Messages tell the user to raise it."""

    @property
    def for_results(self) -> "PoolSizes":
        """The sizes for `on_result`'s own `ToolPool`, which is half as large as the tools'."""
        return replace(self, tools=max(self.tools // 2, 1))

    @staticmethod
    def of(pool_size: int, connection_limit: int | None) -> "PoolSizes":
        """Under a tight limit, the pools leave room for each other, and for a second replica."""
        if connection_limit is None or connection_limit >= 6 * pool_size:
            return PoolSizes(
                store=pool_size, tools=pool_size, dbos=max(pool_size // 2, 2), flusher=1, idle_seconds=10
            )
        quarter = min(max(connection_limit // 4, 2), pool_size)
        set_by = "pool_size" if quarter == pool_size else "the CONNECTION LIMIT of its role or database"
        return PoolSizes(store=quarter, tools=quarter, dbos=1, flusher=0, idle_seconds=1, set_by=set_by)


class IdleConnections:
    """Closes an engine's idle connections, which SQLAlchemy would keep for ever, apart from the `keep` newest.

    It also replaces one that is found closed, as `pool_pre_ping` would, but without that round trip.
    """

    def __init__(self, engine: Engine, *, keep: int, seconds: float) -> None:
        self._keep = keep
        self._seconds = seconds
        self._since: dict[Any, float] = {}
        self._lock = threading.Lock()
        event.listen(engine, "checkin", self._checked_in)
        event.listen(engine, "checkout", self._checked_out)

    def _checked_in(self, adapted: Any, record: Any) -> None:
        if adapted is not None:
            with self._lock:
                self._since[record.driver_connection] = time.monotonic()

    def _checked_out(self, adapted: Any, record: Any, proxy: Any) -> None:
        connection = record.driver_connection
        with self._lock:
            self._since.pop(connection, None)
        if connection.closed or was_closed_while_idle(connection):
            raise DisconnectionError

    def give_up(self) -> None:
        with self._lock:
            spare = list(self._since)[: max(len(self._since) - self._keep, 0)]
            for connection in spare:
                if self._since[connection] < time.monotonic() - self._seconds:
                    del self._since[connection]
                    connection.pgconn.finish()
