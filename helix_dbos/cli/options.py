"""The options that commands share, and the database that they lead to."""

import json
import re
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any, TypeVar

import click

from helix_dbos.cli import terminal
from helix_dbos.errors import InvalidInputError, SetupError
from helix_dbos.store.migrator import migrate
from helix_dbos.values.json import JsonObject

Command = TypeVar("Command", bound=Callable[..., Any])

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}

schema_option = click.option(
    "--schema", default="helix", show_default=True, metavar="NAME", help="The schema of the agent tables."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as one line of JSON.")
model_option = click.option(
    "--model", metavar="PROVIDER:NAME", help="Use this in place of the agent's model."
)


def database_options(command: Command) -> Command:
    """Give a command `url` and `schema`."""
    url = click.option(
        "--database-url",
        "url",
        envvar=["HELIX_DATABASE_URL", "DATABASE_URL"],
        metavar="URL",
        help="By default HELIX_DATABASE_URL, else DATABASE_URL.",
    )
    return url(schema_option(command))


def page_options(command: Command) -> Command:
    """Give a command `limit` and `cursor`."""
    limit = click.option("--limit", default=30, show_default=True, help="The most to list, up to 1000.")
    cursor = click.option("--cursor", metavar="CURSOR", help="Go on from an earlier page.")
    return limit(cursor(command))


def no_database() -> InvalidInputError:
    return InvalidInputError("No database was named. Give --database-url, or set HELIX_DATABASE_URL.")


def url_or_development(url: str | None, schema: str, *, create: bool) -> str:
    """The URL that was given, or else that of the development Postgres, started and migrated.

    Without `create`, a development Postgres is used only if it is already there.
    """
    if url is not None:
        return url
    from helix_dbos.testing import postgres

    if not create and not development_exists():
        raise no_database()
    with terminal.progress(lambda: "Setting up the development Postgres"):
        url = postgres.development_url()
        migrate(url, schema=schema)
    terminal.note(f"Using the development Postgres in {postgres.development_server().folder}")
    return url


def development_exists() -> bool:
    """Whether the development Postgres has been created. It need not be running."""
    from helix_dbos.testing.postgres_binaries import home

    try:
        return (home() / "development").is_dir()
    except SetupError:
        return False


def duration(text: str) -> timedelta:
    """Read a span such as `30d`."""
    if (found := re.fullmatch(r"([0-9]{1,5})([smhdw])", text)) is None:
        raise ValueError(f"{text!r} is not a duration. Write a number and s, m, h, d or w, such as 30d.")
    return timedelta(**{_UNITS[found[2]]: int(found[1])})


def moment(text: str) -> datetime:
    """Read an ISO 8601 time that has a zone."""
    try:
        time = datetime.fromisoformat(text.strip())
    except ValueError:
        time = None
    if time is None or time.utcoffset() is None:
        raise ValueError(f"{text!r} is not a time with a zone. Write one such as 2030-01-31T09:00Z.")
    return time


def json_object(text: str) -> JsonObject:
    """Read a JSON object."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise ValueError('Write a JSON object, such as \'{"tenant": "acme"}\'.')
    return value
