"""The SQLAlchemy engine that we give DBOS: fit for a transaction pooler, a frozen process and an outage."""

import threading
import time
from collections.abc import Callable
from typing import Any

from sqlalchemy import Connection, create_engine, event

from helix_dbos.errors import SetupError
from helix_dbos.runtime.settings import Settings
from helix_dbos.store.database import break_connection, connection_options
from helix_dbos.store.location import sqlalchemy_url_of
from helix_dbos.store.pools import IdleConnections

_GRACE_SECONDS = 1.5


class DbosEngine:
    """Making one connects. The server ends a transaction left idle, so a frozen process soon loses its locks."""

    def __init__(self, settings: Settings) -> None:
        self.engine = create_engine(
            sqlalchemy_url_of(settings.login.conninfo),
            connect_args=connection_options(settings.login.conninfo),
            pool_size=settings.pools.dbos,
            max_overflow=0,
            pool_use_lifo=True,  # The backend that was just used has warm caches.
        )
        milliseconds = int(max(settings.failover_after / 2, 2) * 1000)
        self._limit = f"idle_in_transaction_session_timeout = {milliseconds}"
        self._connections: set[Any] = set()
        self._login = settings.login
        self._closed = False
        event.listen(self.engine, "do_connect", self._connect)
        event.listen(self.engine, "connect", self._limit_session)
        event.listen(self.engine, "close", lambda connection, _: self._connections.discard(connection))
        self.idle = IdleConnections(self.engine, keep=1, seconds=settings.pools.idle_seconds)
        with self.engine.connect() as first:
            if first.info["pooled"]:
                event.listen(self.engine, "begin", self._limit_transaction)

    def _connect(self, dialect: Any, record: Any, arguments: Any, options: dict[str, Any]) -> Any:
        if self._closed:
            raise SetupError("Helix has closed.")  # Not a driver's error, so DBOS does not try again.
        return self._login.connect(**options)

    def _limit_session(self, connection: Any, record: Any) -> None:
        self._connections.add(connection)
        # A pooler makes up the process id that it gives its clients.
        [(server,)] = connection.execute("SELECT pg_backend_pid()")
        record.info["pooled"] = server != connection.info.backend_pid
        if not record.info["pooled"]:
            # Planning is most of what DBOS's statements cost. A kept plan must not assume that a table stays tiny.
            # A scan that cannot be avoided then looks so costly that Postgres would compile it, each time.
            connection.execute(f"SET {self._limit}; SET enable_seqscan = off; SET jit = off")
            connection.prepare_threshold = 2
        connection.commit()

    def _limit_transaction(self, connection: Connection) -> None:
        """Behind a pooler, a session's setting would pass to the app's own transactions."""
        driver: Any = connection.connection.driver_connection
        if not driver.autocommit:
            connection.exec_driver_sql(f"SET LOCAL {self._limit}")

    def close(self, stop_user: Callable[[], None] = lambda: None) -> None:
        """Stop the engine's user, and cut off whatever of it lingers.

        DBOS waits out an outage for ever, on threads that would keep the process from exiting.
        """
        impatience = threading.Timer(_GRACE_SECONDS, self._cut)
        impatience.start()
        try:
            stop_user()
            while self.engine.pool.checkedout() and impatience.is_alive():  # type: ignore[attr-defined]
                time.sleep(0.005)
        finally:
            impatience.cancel()
            self.engine.dispose()
            self._cut()

    def _cut(self) -> None:
        self._closed = True
        for connection in list(self._connections):
            break_connection(connection)
