"""Which migrations are due, ours and DBOS's, as SQL. Nothing here touches a database."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from helix_dbos.errors import InvalidInputError, SetupError

# It adds a key that DBOS's first migration now creates itself, so DBOS skips it too.
_OBSOLETE_DBOS_MIGRATION = 10
_RIGHTS = {"TABLES": "SELECT, INSERT, UPDATE, DELETE", "SEQUENCES": "USAGE, SELECT", "FUNCTIONS": "EXECUTE"}


@dataclass(frozen=True)
class SchemaState:
    """How far a schema has been migrated. The default is a database that does not have it."""

    exists: bool = False
    ours: int = 0
    dbos: int = 0
    invalid_indexes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Step:
    """One transaction, after any statements that cannot run in one."""

    name: str
    statements: tuple[str, ...]
    concurrent: tuple[str, ...] = ()
    is_migration: bool = True


@cache
def our_migrations() -> tuple[Path, ...]:
    """Our migration files in order, from the wheel or the checkout. The first is version 1."""
    package = Path(__file__).parent.parent
    for folder in (package / "migrations", package.parent / "migrations"):
        if files := sorted(folder.glob("[0-9][0-9][0-9][0-9]_*.sql")):
            return tuple(files)
    raise SetupError("This installation has no migration files. Install it again from its source.")


def dbos_migrations(schema: str) -> list[str]:
    """The installed DBOS's migrations. Its public `migrate` would add NOTIFY triggers, and cannot print."""
    from dbos._migration import get_dbos_migrations

    return get_dbos_migrations(schema, use_listen_notify=False)


def plan(schema: str, state: SchemaState, *, grant: str | None = None) -> list[Step]:
    """The steps that bring a schema from `state` up to this release."""
    steps = [*_dbos_steps(schema, state), *_our_steps(schema, state)]
    if steps:
        steps.insert(0, _preparation(schema, state))
    return steps if grant is None else [*steps, _grant(schema, grant)]


def script(schema: str, state: SchemaState, steps: list[Step]) -> str:
    """Write steps as a script that stops, having changed nothing, unless the schema is at `state`."""
    if not steps:
        return f'-- Schema "{schema}" is up to date.\n'
    lines = ["-- Apply with: psql -v ON_ERROR_STOP=1 -f FILE (without --single-transaction)"]
    if any(step.is_migration for step in steps):
        lines.append(_terminated(_guard(schema, state)))
    for step in steps:
        lines += ["", f"-- {step.name}", *map(_terminated, step.concurrent)]
        lines += ["BEGIN;", *map(_terminated, step.statements), "COMMIT;"]
    return "\n".join(lines) + "\n"


def _terminated(statement: str) -> str:
    statement = statement.strip()
    if "--" in statement.rpartition("\n")[2]:
        return f"{statement}\n;"
    return statement if statement.endswith(";") else f"{statement};"


def _guard(schema: str, state: SchemaState) -> str:
    return f"""DO $$
DECLARE
    ours bigint := 0;
    dbos bigint := 0;
BEGIN
    IF to_regclass('"{schema}".agent_migrations') IS NOT NULL THEN
        SELECT coalesce(max(version), 0) INTO ours FROM "{schema}".agent_migrations;
    END IF;
    IF to_regclass('"{schema}".dbos_migrations') IS NOT NULL THEN
        SELECT coalesce(max(version), 0) INTO dbos FROM "{schema}".dbos_migrations;
    END IF;
    IF (ours, dbos) <> ({state.ours}, {state.dbos}) THEN
        RAISE 'This script is for another version of schema "{schema}". '
            'Print it again with: helix-dbos migrate --sql --database-url URL';
    END IF;
END $$"""


def _preparation(schema: str, state: SchemaState) -> Step:
    # Even with IF NOT EXISTS this needs a right on the database, which the schema's owner may lack.
    create = () if state.exists else (f'CREATE SCHEMA IF NOT EXISTS "{schema}"',)
    tables = (
        f'CREATE TABLE IF NOT EXISTS "{schema}".dbos_migrations (version bigint NOT NULL PRIMARY KEY)',
        f'CREATE TABLE IF NOT EXISTS "{schema}".agent_migrations (\n'
        "    version integer PRIMARY KEY,\n"
        "    name text NOT NULL,\n"
        "    applied_at timestamptz NOT NULL DEFAULT now()\n)",
    )
    inherit = (_inherit_grants(schema),) if state.ours else ()
    return Step("version tables", (*create, *tables, *inherit), is_migration=False)


def _inherit_grants(schema: str) -> str:
    """Default privileges bind only the role that set them, so whoever migrates now takes them over."""
    grants = "\n".join(f"        EXECUTE '{statement} ' || app;" for statement in _default_privileges(schema))
    return f"""DO $$
DECLARE
    app text;
BEGIN
    FOR app IN
        SELECT DISTINCT acl.grantee::regrole::text
        FROM pg_default_acl, aclexplode(defaclacl) AS acl
        WHERE defaclnamespace = '"{schema}"'::regnamespace AND defaclobjtype = 'r'
            AND acl.privilege_type = 'DELETE' AND acl.grantee <> 0
    LOOP
{grants}
    END LOOP;
END $$"""


def _default_privileges(schema: str) -> list[str]:
    return [
        f'ALTER DEFAULT PRIVILEGES IN SCHEMA "{schema}" GRANT {rights} ON {kind} TO'
        for kind, rights in _RIGHTS.items()
    ]


def _grant(schema: str, role: str) -> Step:
    if not isinstance(role, str) or not role.isprintable() or not 0 < len(role.encode()) < 64:
        raise InvalidInputError(f"{role!r} cannot name a role. Give 1 to 63 bytes of printable text.")
    quoted = '"' + role.replace('"', '""') + '"'
    grants = [
        f'GRANT USAGE ON SCHEMA "{schema}" TO',
        *(f'GRANT {rights} ON ALL {kind} IN SCHEMA "{schema}" TO' for kind, rights in _RIGHTS.items()),
        *_default_privileges(schema),
    ]
    return Step(f"rights for {quoted}", tuple(f"{grant} {quoted}" for grant in grants), is_migration=False)


def _our_steps(schema: str, state: SchemaState) -> Iterator[Step]:
    for version, file in enumerate(our_migrations()[state.ours :], state.ours + 1):
        record = f"INSERT INTO agent_migrations (version, name) VALUES ({version}, '{file.stem}')"
        search_path = f'SET LOCAL search_path = "{schema}", pg_temp'
        yield Step(file.stem, (search_path, record, file.read_text(encoding="utf-8")))


def _dbos_steps(schema: str, state: SchemaState) -> Iterator[Step]:
    migrations = dbos_migrations(schema)
    due = {
        version: sql
        for version, sql in enumerate(migrations, 1)
        if version > state.dbos and version != _OBSOLETE_DBOS_MIGRATION
    }
    if state.dbos == 0:
        # New tables have no writers to spare, and a concurrent build would wait on the app's transactions.
        blocking = [sql.replace("INDEX CONCURRENTLY", "INDEX") for sql in due.values() if sql.strip()]
        record = f'INSERT INTO "{schema}".dbos_migrations (version) VALUES ({len(migrations)})'
        yield Step(f"dbos_1_to_{len(migrations)}", (record, *blocking))
        return
    for version, sql in due.items():
        record = f'UPDATE "{schema}".dbos_migrations SET version = {version}'
        if "INDEX CONCURRENTLY" in sql:
            yield Step(f"dbos_{version}", (record,), concurrent=(*_drop_leftovers(schema, state, sql), sql))
        elif sql.strip():
            yield Step(f"dbos_{version}", (sql, record))
        elif version == len(migrations):
            yield Step(f"dbos_{version}", (record,))


def _drop_leftovers(schema: str, state: SchemaState, build: str) -> list[str]:
    """An interrupted concurrent build leaves an invalid index, which IF NOT EXISTS would accept."""
    names = set(re.findall(r"\w+", build)).intersection(state.invalid_indexes)
    return [f'DROP INDEX CONCURRENTLY IF EXISTS "{schema}"."{name}"' for name in sorted(names)]
