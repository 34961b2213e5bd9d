"""Where the store lives: database URLs in the forms that people have them, and schema names."""

import getpass
import os
import re
from typing import TYPE_CHECKING, TypeAlias
from urllib.parse import quote, unquote, unquote_plus, urlencode

from helix_dbos.errors import InvalidInputError

if TYPE_CHECKING:
    from sqlalchemy import URL

DatabaseUrl: TypeAlias = "str | URL"

_URL = re.compile(r"(?P<scheme>[\w+]+)://(?P<authority>[^/?]*)(?P<path>[^?]*)\??(?P<query>.*)", re.DOTALL)
_SCHEMA = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,62}")
_PLAIN_NAME = re.compile(r"[\w.-]+", re.ASCII)
_OPTION_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]{0,39}")
_OTHER_CLIENTS_TUNING = frozenset(
    (
        # Pools and statement caches, as Prisma, asyncpg, psycopg, JDBC, Rails, Ecto and pgx set them.
        *("pgbouncer", "connection_limit", "pool_timeout", "socket_timeout", "statement_cache_size"),
        *("prepared_statement_cache_size", "async_fallback", "prepare_threshold", "prepareThreshold"),
        *("pool", "checkout_timeout", "prepared_statements", "pool_size", "pool_max_conns", "pool_min_conns"),
        *("default_query_exec_mode", "statement_cache_capacity"),
        # Tags that Supabase adds, and node-postgres's switch to the meanings that libpq has anyway.
        *("supa", "workaround", "uselibpqcompat"),
    )
)
_SCHEMA_OPTIONS = ("schema", "currentSchema", "search_path")
_SSL_MODES = {"true": "require", "1": "require", "no-verify": "require", "false": "disable", "0": "disable"}


def check_schema(name: str) -> str:
    """Return `name` if it can name our schema. It may still need quoting in SQL."""
    if not isinstance(name, str) or not _SCHEMA.fullmatch(name) or name.startswith("pg_"):
        raise InvalidInputError(
            f"{name!r} cannot name the schema. Use up to 63 ASCII letters, digits, '_' and '-', "
            "beginning with a letter or '_', and not with 'pg_'."
        )
    return name


def conninfo_of(url: DatabaseUrl) -> str:
    """Turn a Postgres URL, a SQLAlchemy URL or a libpq string into a libpq string."""
    from psycopg.conninfo import make_conninfo

    return make_conninfo(**parameters_of(url))


def sqlalchemy_url_of(url: DatabaseUrl) -> str:
    """Turn any accepted form into a `postgresql+psycopg` URL that names its database, as DBOS requires."""
    parameters = parameters_of(url)
    hosts, port = parameters.get("host", "").split(","), parameters.get("port")
    if port and "," not in port:
        parameters["port"] = ",".join([port] * len(hosts))  # libpq repeats a lone port; SQLAlchemy does not.
    parameters["dbname"] = _database_of(parameters)
    return url_of(parameters, scheme="postgresql+psycopg")


def url_of(parameters: dict[str, str], *, scheme: str = "postgresql") -> str:
    """Write libpq parameters as a URL that libpq and SQLAlchemy read alike."""
    query = dict(parameters)
    authority = ""
    if "user" in query:
        login = [query.pop(key) for key in ("user", "password") if key in query]
        authority = ":".join(quote(part, safe="") for part in login) + "@"
    if _PLAIN_NAME.fullmatch(query.get("host", "")):
        authority += ":".join(query.pop(key) for key in ("host", "port") if query.get(key))
    database = query.get("dbname", "")
    # SQLAlchemy 2.0 does not unescape the path, so an unusual name stays in the query too, which wins.
    if _PLAIN_NAME.fullmatch(database):
        del query["dbname"]
    url = f"{scheme}://{authority}/{quote(database, safe='')}"
    return f"{url}?{urlencode(query, quote_via=quote)}" if query else url


def parameters_of(url: DatabaseUrl) -> dict[str, str]:
    """Read any accepted form as libpq parameters. A refusal never quotes it: it holds a password."""
    text = url if isinstance(url, str) else _render(url)
    if not text.strip():
        raise InvalidInputError("The database URL is empty. Give one such as postgresql://user@host/database")
    match = _URL.fullmatch(_unquoted(text.strip()))
    if match is None:
        parameters = _parse(text)
    else:
        parameters = _parse_url(match, is_sqlalchemy="+" in match["scheme"] or not isinstance(url, str))
    if not re.fullmatch(r"[0-9,]*", parameters.get("port", "")):
        raise _malformed()
    return parameters


def _unquoted(text: str) -> str:
    """Docker's --env-file, for one, keeps the quotes around a value."""
    return text[1:-1] if text[0] == text[-1] and text[0] in "'\"" else text


def _render(url: object) -> str:
    from sqlalchemy import URL

    if not isinstance(url, URL):
        raise InvalidInputError(
            f"The database URL must be a string or a sqlalchemy.URL, not {type(url).__name__}."
        )
    return url.render_as_string(hide_password=False)


def _parse_url(url: re.Match[str], *, is_sqlalchemy: bool) -> dict[str, str]:
    if url["scheme"].partition("+")[0] not in ("postgresql", "postgres"):
        raise InvalidInputError(
            f"Only PostgreSQL is supported, and this is a {url['scheme']} URL. Begin it with postgresql://"
        )
    if "@" in url["path"]:  # A bare '/' in the password: its tail would be shown as a database's name.
        raise _malformed()
    login, at, hosts = url["authority"].rpartition("@")
    base = f"postgresql://{login.replace('@', '%40')}{at}{hosts}{url['path']}".replace(" ", "%20")
    decode = unquote_plus if is_sqlalchemy else unquote
    pairs = [pair.partition("=") for pair in url["query"].split("&") if pair]
    options = _options([(decode(key), decode(value)) for key, _, value in pairs])
    # A bare '?' or '&' in a password makes its tail look like an option, which must not be shown.
    if "@" not in url["query"] and "password" not in options:
        _refuse_unknown(options)
    return _parse(base, **options)


def _refuse_unknown(options: dict[str, str]) -> None:
    from psycopg.pq import Conninfo

    known = {option.keyword.decode() for option in Conninfo.get_defaults()}
    for name in options:
        if name in _SCHEMA_OPTIONS:
            raise InvalidInputError(
                f"The database URL's option '{name}' cannot be ignored. Remove it. To move helix-dbos's tables, "
                "pass schema= or --schema. To find your own from ctx.db, add options=-csearch_path%3DNAME."
            )
        if name not in known and _OPTION_NAME.fullmatch(name):
            raise InvalidInputError(
                f"The database URL's option '{name}' is unknown to libpq, and ignoring it might not be safe. "
                "Remove it, or use libpq's name for it."
            )


def _options(pairs: list[tuple[str, str]]) -> dict[str, str]:
    """Translate a URL's query into libpq's words."""
    options = {
        key: value
        for key, value in pairs
        if key not in _OTHER_CLIENTS_TUNING and not (key in _SCHEMA_OPTIONS and value == "public")
    }
    ssl = options.pop("ssl", None)
    if mode := options.get("sslmode", ssl):
        options["sslmode"] = _SSL_MODES.get(mode.lower(), mode)
    hosts = [value for key, value in pairs if key == "host"]
    if len(hosts) > 1 or (hosts and re.fullmatch(r"[\w.-]+:\d+", hosts[0])):
        addresses = [host.partition(":") for host in hosts]
        options["host"] = ",".join(name for name, _, _ in addresses)
        if any(port for _, _, port in addresses):
            options["port"] = ",".join(port for _, _, port in addresses)
    return options


def _parse(text: str, /, **options: str) -> dict[str, str]:
    from psycopg import ProgrammingError
    from psycopg.conninfo import conninfo_to_dict, make_conninfo

    try:
        if "\0" not in text + "".join(options.values()) and "conninfo" not in options:
            parsed = conninfo_to_dict(make_conninfo(text, **options))
            return {key: str(value) for key, value in parsed.items()}
    except (ProgrammingError, UnicodeError):
        pass  # libpq's complaint quotes the input, so it must not become our error's context.
    raise _malformed()


def _malformed() -> InvalidInputError:
    return InvalidInputError(
        "The database URL cannot be read. Write it as postgresql://user:password@host:port/database or as "
        "libpq's key=value pairs, use only options that libpq knows, and percent-encode any '/', '?' "
        "or '%' in the password."
    )


def _database_of(parameters: dict[str, str]) -> str:
    """The database that libpq would choose."""
    if name := parameters.get("dbname"):
        return name
    if "service" in parameters:
        raise InvalidInputError("Name the database beside the service, as in 'service=app dbname=app'.")
    return os.getenv("PGDATABASE") or parameters.get("user") or os.getenv("PGUSER") or getpass.getuser()
