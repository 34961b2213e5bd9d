import subprocess

import psycopg

from helix_dbos.store.location import parameters_of, url_of
from helix_dbos.testing.postgres_binaries import find_binaries


def execute(url, statement, parameters=None):
    """Run SQL on a connection of its own, and return its rows if it has any."""
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement, parameters)
        return cursor.fetchall() if cursor.description else None


def changed(url, **parameters):
    return url_of({**parameters_of(url), **parameters})


def as_role(url, user, password):
    return changed(url, user=user, password=password)


def database_of(url):
    return parameters_of(url)["dbname"]


def dump_of(url):
    """All that a database holds, as `pg_dump` writes it."""
    return subprocess.run(
        [find_binaries() / "pg_dump", url], capture_output=True, text=True, check=True
    ).stdout
