"""What the migrator and the start-up check both ask of a database, and what its answers mean."""

from dataclasses import dataclass
from typing import Any

from helix_dbos.errors import SetupError
from helix_dbos.store import refusals
from helix_dbos.store.location import parameters_of
from helix_dbos.store.queries import load_queries

OLDEST_POSTGRES = 14
CONNECT_TIMEOUT_SECONDS = 10

SURVEY = load_queries("readiness")["survey"]


@dataclass(frozen=True)
class Survey:
    """The row that `SURVEY` returns."""

    role: str
    database: str
    major: int
    encoding: str
    connection_limit: int | None
    is_standby: bool
    is_read_only: bool
    has_schema: bool
    version_tables: list[str]
    invalid_indexes: list[str]
    missing_rights: list[str]


def versions_query(schema: str, survey: Survey) -> str:
    """A query for our version and DBOS's, each 0 where its table is missing."""
    columns = [
        f'(SELECT coalesce(max(version), 0) FROM "{schema}".{table})'
        if table in survey.version_tables
        else "0"
        for table in ("agent_migrations", "dbos_migrations")
    ]
    return f"SELECT {', '.join(columns)}"


def connection_options(conninfo: str) -> dict[str, Any]:
    """psycopg options that suit a pooler and a database of any encoding, and never wait long to connect."""
    timeout = parameters_of(conninfo).get("connect_timeout", CONNECT_TIMEOUT_SECONDS)
    return {
        "autocommit": True,
        "prepare_threshold": None,
        "connect_timeout": timeout,
        "client_encoding": "UTF8",
    }


def check_server(survey: Survey) -> None:
    """Refuse a server or a database that can never hold the store."""
    if survey.major < OLDEST_POSTGRES:
        raise SetupError(
            f"The server runs PostgreSQL {survey.major}, and helix-dbos needs {OLDEST_POSTGRES} or later. "
            "Upgrade the server."
        )
    if survey.encoding != "UTF8":
        raise SetupError(
            f'Database "{survey.database}" is encoded in {survey.encoding}, and helix-dbos needs UTF-8. '
            "Use one made with: CREATE DATABASE name ENCODING 'UTF8' TEMPLATE template0"
        )


def check_writable(survey: Survey) -> None:
    """Refuse a connection that cannot write."""
    if survey.is_standby:
        raise SetupError("The server is a read-only standby. Point the database URL at the primary.")
    if survey.is_read_only:
        raise SetupError(
            f'Database "{survey.database}" is read-only for role "{survey.role}". '
            "Turn off default_transaction_read_only for the role, the database and the server."
        )


def connection_failure(error: Exception, conninfo: str, given: str = "in the database URL") -> SetupError:
    """Explain a failed connection. `given` says where its credentials came from."""
    said, refusal = refusals.last_words(error), refusals.refusal_of(error)
    if refusal is refusals.NO_CREDENTIALS:
        return SetupError(str(error), retryable=True)
    if refusal is refusals.NO_ROOM:
        return SetupError(f"Postgres refused the connection: {said}. {refusals.NO_ROOM.fix}.", retryable=True)
    if refusal is refusals.NO_DATABASE:
        return SetupError(
            f"Postgres says that {said}. Correct the database URL, or create the database with "
            "CREATE DATABASE and then run: helix-dbos migrate"
        )
    if refusal is refusals.NO_ACCESS:
        return SetupError(f"Postgres refused the login: {said}. Grant the role CONNECT on that database.")
    if refusal is refusals.BAD_LOGIN:
        return SetupError(f"Postgres refused the login: {said}. Check the user and the password {given}.")
    parameters = parameters_of(conninfo)
    address = ":".join(parameters[key] for key in ("host", "port") if key in parameters)
    return SetupError(
        f"Cannot reach Postgres at {address or 'its default address'}: {said}. "
        "Check that it is running, and the host and the port in the database URL.",
        retryable=True,
    )
