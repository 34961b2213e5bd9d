"""Applies, prints and lists migrations: ours and DBOS's, in one schema."""

import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from helix_dbos.errors import SetupError
from helix_dbos.store import readiness
from helix_dbos.store.location import DatabaseUrl, check_schema, conninfo_of
from helix_dbos.store.migration_plan import SchemaState, Step, plan, script

if TYPE_CHECKING:
    from psycopg import Connection, Error

LOCK_WAIT_SECONDS = 600
_LOCK_CLASS = int.from_bytes(b"hlix")
_INSUFFICIENT_PRIVILEGE = "42501"


def migrate(url: DatabaseUrl, *, schema: str = "helix", grant: str | None = None) -> list[str]:
    """Apply the migrations that are due and return their names. Safe to repeat and to race.

    `grant` names a role to be given what the app needs, now and after later migrations: no DDL rights.
    """
    check_schema(schema)
    with _connect(url) as connection:
        if not plan(schema, _read_state(connection, schema), grant=grant):
            return []
        with _locked(url, schema):
            steps = plan(schema, _read_state(connection, schema, to_write=True), grant=grant)
            if grant is not None:
                _check_role(connection, grant)
            for step in steps:
                _apply(connection, step)
    return _names(steps)


def due_migrations(url: DatabaseUrl, *, schema: str = "helix") -> list[str]:
    """Name the migrations that `migrate` would apply. Changes nothing."""
    return _names(plan(schema, _state_at(url, check_schema(schema))))


def migration_sql(
    url: "DatabaseUrl | None" = None, *, schema: str = "helix", grant: str | None = None
) -> str:
    """A script for `psql`: the migrations that are due at `url`, or with no URL all of them."""
    check_schema(schema)
    state = SchemaState() if url is None else _state_at(url, schema)
    return script(schema, state, plan(schema, state, grant=grant))


def _names(steps: list[Step]) -> list[str]:
    return [step.name for step in steps if step.is_migration]


@contextmanager
def _connect(url: DatabaseUrl) -> Iterator["Connection"]:
    import psycopg

    conninfo = conninfo_of(url)
    try:
        with psycopg.connect(conninfo, **readiness.connection_options(conninfo)) as connection:
            yield connection
    except psycopg.Error as error:
        if error.sqlstate == _INSUFFICIENT_PRIVILEGE:
            raise _failure("Reading the schema's version", error) from error
        raise readiness.connection_failure(error, conninfo) from error


@contextmanager
def _locked(url: DatabaseUrl, schema: str) -> Iterator[None]:
    """Hold the schema's migration lock, in a transaction of its own so that a pooler cannot strand it.

    A concurrent index build waits for every older snapshot, so holder and waiters must keep none: they
    poll, at READ COMMITTED, with a statement that has no parameters and so leaves no portal open.
    """
    attempt = (
        "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = 0; "
        f"SELECT pg_try_advisory_xact_lock({_LOCK_CLASS}, {zlib.crc32(schema.encode()) >> 1})"
    )
    deadline = time.monotonic() + LOCK_WAIT_SECONDS
    with _connect(url) as holder:
        while holder.execute(attempt).set_result(-1).fetchone() != (True,):
            holder.execute("ROLLBACK")
            if time.monotonic() > deadline:
                raise SetupError(
                    f'Another process has been migrating schema "{schema}" for over {LOCK_WAIT_SECONDS} '
                    "seconds. Let it finish, or stop it, and then run this again.",
                    retryable=True,
                )
            time.sleep(0.1)
        yield


def _state_at(url: DatabaseUrl, schema: str) -> SchemaState:
    with _connect(url) as connection:
        return _read_state(connection, schema)


def _read_state(connection: "Connection", schema: str, *, to_write: bool = False) -> SchemaState:
    from psycopg.rows import class_row

    cursor = connection.cursor(row_factory=class_row(readiness.Survey))
    [survey] = cursor.execute(readiness.SURVEY, {"schema": schema}).fetchall()
    readiness.check_server(survey)
    if to_write:
        readiness.check_writable(survey)
    [(ours, dbos)] = connection.execute(readiness.versions_query(schema, survey)).fetchall()
    return SchemaState(survey.has_schema, ours, dbos, tuple(survey.invalid_indexes))


def _check_role(connection: "Connection", role: str) -> None:
    if connection.execute("SELECT 1 FROM pg_roles WHERE rolname = %s", [role]).fetchone() is None:
        raise SetupError(f'There is no role "{role}" to grant rights to. Make it first, with CREATE ROLE.')


def _apply(connection: "Connection", step: Step) -> None:
    import psycopg

    try:
        for statement in step.concurrent:
            connection.execute(statement)
        with connection.transaction():
            for statement in step.statements:
                connection.execute(statement)
    except psycopg.Error as error:
        raise _failure(f"Migration step '{step.name}'", error) from error


def _failure(what: str, error: "Error") -> SetupError:
    reason = (error.diag.message_primary or str(error).partition("\n")[0]).rstrip(".")
    if error.sqlstate == _INSUFFICIENT_PRIVILEGE:
        fix = "Migrate as a role that owns the schema or may create it, and name the app's role with --grant."
    else:
        fix = "Remove the cause and migrate again: it goes on from the last step that finished."
    return SetupError(f"{what} failed: {reason}. {fix}")
