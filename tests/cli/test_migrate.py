import secrets
import subprocess

import psycopg

from helix_dbos import Helix
from helix_dbos.store.location import parameters_of, url_of
from helix_dbos.store.migrator import due_migrations
from helix_dbos.testing.postgres_binaries import find_binaries
from tests.cli.commands import helix_dbos


async def test_check_fails_until_migrate_has_run_and_the_granted_role_can_then_work(empty_database_url):
    url, role = empty_database_url, f"app_{secrets.token_hex(4)}"
    with psycopg.connect(url) as connection:
        connection.execute(f"CREATE ROLE {role} LOGIN PASSWORD 'app'")
    assert "is behind" in helix_dbos("migrate", "--check", "--schema", "bots", url=url, code=1).stdout
    assert "Applied " in helix_dbos("migrate", "--schema", "bots", "--grant", role, DATABASE_URL=url).stdout
    # The option wins over the environment.
    helix_dbos("migrate", "--check", "--schema", "bots", "--database-url", url, url="not a url")
    as_app = url_of(parameters_of(url) | {"user": role, "password": "app"})
    async with Helix(as_app, schema="bots", worker=False) as helix:
        await helix.start("desk", "hello", session_id="s")
        assert (await helix.session("s")).status == "queued"


def test_the_printed_script_migrates_through_psql(empty_database_url):
    script = helix_dbos("migrate", "--sql").stdout
    psql = [find_binaries(None) / "psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", empty_database_url]
    subprocess.run(psql, input=script, text=True, check=True, capture_output=True)
    assert due_migrations(empty_database_url) == []


def test_a_command_on_a_schema_that_is_behind_names_migrate(empty_database_url):
    [line] = helix_dbos("sessions", url=empty_database_url, code=1).stderr.splitlines()
    assert "helix-dbos migrate" in line
