"""The check at start-up that the database is ready, with one clear message for each way it is not."""

import shlex

import psycopg
from psycopg.rows import class_row

from helix_dbos.errors import SetupError
from helix_dbos.store import readiness
from helix_dbos.store.location import check_schema
from helix_dbos.store.login import Login
from helix_dbos.store.migration_plan import dbos_migrations, our_migrations
from helix_dbos.store.readiness import Survey


async def preflight(login: Login, schema: str) -> Survey:
    """Raise a `SetupError` that names the fix, unless this release can run on the schema. Writes nothing."""
    check_schema(schema)
    options = readiness.connection_options(login.conninfo)
    try:
        async with await login.connect_async(**options) as connection:
            cursor = connection.cursor(row_factory=class_row(Survey))
            [survey] = await (await cursor.execute(readiness.SURVEY, {"schema": schema})).fetchall()
            readiness.check_server(survey)
            readiness.check_writable(survey)
            _check_access(schema, survey)
            versions = await connection.execute(readiness.versions_query(schema, survey))
            [(ours, dbos)] = await versions.fetchall()
    except psycopg.Error as error:
        raise readiness.connection_failure(error, login.conninfo, login.source) from error
    _check_versions(schema, ours=ours, dbos=dbos)
    return survey


def _check_access(schema: str, survey: Survey) -> None:
    if not survey.has_schema:
        raise SetupError(f'Database "{survey.database}" has no schema "{schema}". Run: {_command(schema)}')
    if missing := survey.missing_rights:
        more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
        raise SetupError(
            f'Role "{survey.role}" lacks privileges in schema "{schema}": {", ".join(missing[:3])}{more}. '
            f"As the schema's owner, run: {_command(schema)} --grant {shlex.quote(survey.role)}"
        )


def _check_versions(schema: str, *, ours: int, dbos: int) -> None:
    if ours < (needed := len(our_migrations())):
        raise SetupError(
            f'Schema "{schema}" is at version {ours}, and this release needs {needed}. '
            f"Run: {_command(schema)}"
        )
    if dbos < (needed := len(dbos_migrations(schema))):
        raise SetupError(
            f'DBOS\'s tables in schema "{schema}" are at version {dbos}, and the installed dbos needs '
            f"{needed}. Run: {_command(schema)}"
        )


def _command(schema: str) -> str:
    return "helix-dbos migrate" if schema == "helix" else f"helix-dbos migrate --schema {schema}"
