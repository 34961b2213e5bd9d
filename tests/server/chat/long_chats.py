"""Making a long chat quickly, and counting the rows that Postgres reads for a request about one."""

from contextlib import contextmanager

import psycopg

from helix_dbos.store.database import Database

_COPY_THE_TURN = """
WITH s AS (SELECT key FROM helix.agent_sessions WHERE id = %(id)s),
copies AS (SELECT n, gen_random_uuid() AS run FROM generate_series(1, %(turns)s - 1) n),
runs AS (
    INSERT INTO helix.agent_runs (id, session, start_version, start_sequence, entry, status, usage, outcome)
    SELECT run, session, 100 + n, 0, entry, status, usage, outcome
    FROM helix.agent_runs, s, copies WHERE session = s.key
), messages AS (
    INSERT INTO helix.agent_messages (session, created_at, run_id, position, format, role, body)
    SELECT session, created_at, run, position + 2 * n, format, role,
        (body::jsonb || jsonb_build_object('id', role || n))::json
    FROM helix.agent_messages, s, copies WHERE session = s.key ORDER BY 4
), facts AS (
    INSERT INTO helix.agent_facts (session, position, kind, name) SELECT key, 2 * n, 'turn', 'user' || n FROM s, copies
)
UPDATE helix.agent_sessions SET message_count = 2 * %(turns)s WHERE id = %(id)s
"""


def lengthen(database_url, session_id, turns):
    """Repeat a chat's one turn of two messages, each time with a run of its own."""
    with psycopg.connect(database_url) as connection:
        connection.execute(_COPY_THE_TURN, {"id": session_id, "turns": turns})


@contextmanager
def statements_about(session_id, monkeypatch):
    """Yields a list of the statements that name a session, each with its parameters."""
    seen, execute = [], Database.execute

    async def noted(db, statement, parameters, **options):
        if isinstance(parameters, dict) and parameters.get("id") == session_id:
            seen.append((db.qualify(statement), parameters))
        return await execute(db, statement, parameters, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Database, "execute", noted)
        yield seen


def rows_read(database_url, statements):
    """How many rows and index entries these statements go through, inside their functions too."""
    total = "SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class WHERE relnamespace = 'helix'::regnamespace"
    with psycopg.connect(database_url) as connection:
        for statement, parameters in statements:
            connection.execute(statement, parameters)
        return connection.execute(total).fetchone()[0]
