"""The databases in `stored/`, and how one is restored. Each file is named for its last migration."""

from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import psycopg

from helix_dbos import migrate
from helix_dbos.store import migration_plan

STORED = Path(__file__).parent / "stored"
DUMPS = sorted(STORED.glob("*.sql"))
RELEASED = {"0001_agent_schema.sql": "5c0439d50b590edc6050f4819ee6289c0dd2f526edda3c609a3129be97f8deb8"}
"""Each released migration, with its SHA-256. The dumps of these names are never recorded again."""

_TABLES = """
SELECT tablename FROM pg_tables
WHERE schemaname = 'helix' AND tablename LIKE 'agent\\_%' AND tablename <> 'agent_migrations'
"""
_TIMES = """
SELECT table_name, string_agg(format('%1$I = %1$I + %%(shift)s', column_name), ', ')
FROM information_schema.columns JOIN information_schema.tables USING (table_schema, table_name)
WHERE table_schema = 'helix' AND table_type = 'BASE TABLE' AND data_type = 'timestamp with time zone'
GROUP BY table_name
"""


def restore(dump, url, *, age=timedelta(hours=1)):
    """Load a dump into an empty database, as if it had been recorded `age` ago, and migrate it to this release.

    Its leases, timers and deadlines then stand the same on whatever date a test runs.
    """
    then = tuple(one for one in migration_plan.our_migrations() if one.name <= dump.name)
    with patch.object(migration_plan, "our_migrations", lambda: then):
        migrate(url)
    with psycopg.connect(url) as connection:
        connection.execute("SET session_replication_role = replica")  # A child may come before its parent.
        connection.execute("SET TIME ZONE 'UTC'")  # Where every day has 24 hours.
        tables = [name for (name,) in connection.execute(_TABLES)]
        for name in tables:
            connection.execute(f"DELETE FROM helix.{name}")  # The dump has the rows that migrations insert.
        connection.execute(dump.read_bytes())
        empty = [name for name in tables if not connection.execute(f"SELECT FROM helix.{name}").rowcount]
        assert not empty, f"{dump.name} has no row in {empty}. Have the recorder store some."
        [(shift,)] = connection.execute("SELECT now() - max(updated_at) FROM helix.agent_sessions")
        for table, changes in connection.execute(_TIMES).fetchall():
            connection.execute(f"UPDATE helix.{table} SET {changes}", {"shift": shift - age})
    migrate(url)
    return url
