"""Counting the work that Postgres does for each of the store's statements, inside its functions too."""

from contextlib import contextmanager
from dataclasses import dataclass

import psycopg
import pytest
from psycopg.rows import namedtuple_row

from helix_dbos.store.database import Database

# The tables of replicas, migrations and secrets have only ever a few rows, so a scan is their best plan.
_COUNTERS = """
SELECT relname, relkind = 'r', pg_stat_get_xact_tuples_returned(oid)
FROM pg_class WHERE relnamespace = 'helix'::regnamespace AND relname !~ '^agent_(replicas|migrations|secrets)'
"""


@dataclass(frozen=True)
class Work:
    statement: str
    scanned: dict[str, int]
    """The rows read from each table without an index."""
    rows: int
    """The rows and index entries read in all."""


def _work(statement, before, after):
    earlier = {name: rows for name, _, rows in before}
    read = {name: rows - earlier[name] for name, _, rows in after}
    scanned = {name: read[name] for name, is_table, _ in after if is_table and read[name]}
    return Work(statement, scanned, sum(read.values()))


@contextmanager
def counting(url):
    """Send the store's statements over one connection, and yield the growing list of what each took."""
    done = []

    async def execute(self, statement, parameters):
        with connection.transaction():
            before = connection.execute(_COUNTERS).fetchall()
            cursor = connection.cursor(row_factory=namedtuple_row).execute(
                self.qualify(statement), parameters
            )
            rows = cursor.fetchall() if cursor.description else []
            done.append(_work(statement, before, connection.execute(_COUNTERS).fetchall()))
        return rows

    async def route(self, statement, parameters):
        # The heartbeat has a thread of its own, and so may not share the connection.
        heartbeat = "INSERT INTO {schema}.agent_replicas" in statement
        return await (real if heartbeat else execute)(self, statement, parameters)

    real = Database.execute
    with (
        psycopg.connect(url, autocommit=True, prepare_threshold=None) as connection,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(Database, "execute", route)
        yield done
