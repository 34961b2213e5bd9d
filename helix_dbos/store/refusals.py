"""Why a connection was not let in, as told by the text of its error."""

from dataclasses import dataclass

FUNCTION_FAILED = "Helix's credentials function"
"""Begins the error of a connection for which the app's function gave no credentials."""


@dataclass(frozen=True, slots=True)
class Refusal:
    """Why a connection was not let in, in words that hold no name, host or secret."""

    reason: str
    fix: str


NO_CREDENTIALS = Refusal("the function for the database credentials failed", "See the log for its error")
NO_ROOM = Refusal("Postgres has no connection to spare", "Lower pool_size or raise its connection limit")
NO_DATABASE = Refusal("the database does not exist", "Create it or correct the URL")
NO_ACCESS = Refusal("the role may not connect to the database", "Grant it CONNECT")
BAD_LOGIN = Refusal("database authentication failed", "Correct the credentials")


def last_words(error: BaseException) -> str:
    """What Postgres or libpq said of a failed connection, without the address that it tried."""
    line = " ".join(str(error).partition("\n")[0].split()).rstrip(".")
    return line.rpartition("FATAL: ")[2].rpartition("failed: ")[2]


def refusal_of(error: BaseException) -> Refusal | None:
    """Classify a failed connection. libpq reports no SQLSTATE for one, so its text has to decide."""
    if str(error).startswith(FUNCTION_FAILED):
        return NO_CREDENTIALS
    said = last_words(error)
    if any(sign in said for sign in ("too many c", "connection slots", "max_client_conn")):
        return NO_ROOM
    if 'database "' in said and "does not exist" in said:
        return NO_DATABASE
    if "permission denied for database" in said:
        return NO_ACCESS
    if any(sign in said for sign in ("password", "authentication", "pg_hba.conf", 'role "')):
        return BAD_LOGIN
    return None
