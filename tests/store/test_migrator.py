import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest
import sqlalchemy
from dbos._migration import ensure_dbos_schema, run_dbos_migrations

from helix_dbos.errors import InvalidInputError, SetupError
from helix_dbos.store import migration_plan, migrator
from helix_dbos.store.location import sqlalchemy_url_of
from helix_dbos.store.migrator import due_migrations, migrate, migration_sql
from helix_dbos.testing.databases import temporary_database
from helix_dbos.testing.postgres_binaries import find_binaries
from tests.support.sql import database_of, execute
from tests.support.waiting import eventually_sync

OURS = [file.stem for file in migration_plan.our_migrations()]
NEXT = f"{len(OURS) + 1:04}_next"
RACE = """
import json, multiprocessing, sys
import dbos, psycopg
from helix_dbos.store.migrator import migrate

def race(url):
    everyone.wait()
    return migrate(url)

forking = multiprocessing.get_context("fork")
everyone = forking.Barrier(6)
with forking.Pool(6) as pool:
    print(json.dumps(pool.map(race, [sys.argv[1]] * 6, chunksize=1)))
"""


@pytest.fixture
def next_release(monkeypatch, tmp_path):
    """Add one migration to ours."""
    files = (*migration_plan.our_migrations(), tmp_path / f"{NEXT}.sql")

    def add(sql):
        files[-1].write_text(sql)
        monkeypatch.setattr(migration_plan, "our_migrations", lambda: files)

    return add


def migrate_with_older_dbos(url, version=26):
    real = migration_plan.dbos_migrations
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(migration_plan, "dbos_migrations", lambda schema: real(schema)[:version])
        migrate(url)


def psql(url, script):
    command = [find_binaries() / "psql", "-X", "-v", "ON_ERROR_STOP=1", url]
    return subprocess.run(command, input=script, capture_output=True, text=True)


def dump(url, *options):
    command = [find_binaries() / "pg_dump", "--schema-only", *options, url]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return re.sub(r"(?m)^\\(un)?restrict .*", "", text)


def test_migration_files_are_numbered_without_gaps():
    assert [int(name[:4]) for name in OURS] == list(range(1, len(OURS) + 1))


def test_schema_sql_is_what_the_migrations_make(empty_database_url, helix_database_url):
    described = (Path(migrator.__file__).parent / "sql" / "schema.sql").read_text()
    done = psql(empty_database_url, f"CREATE SCHEMA helix; SET search_path = helix, pg_temp;\n{described}")
    assert done.returncode == 0, done.stderr

    def ours(url):
        objects = re.split(r"(?m)^--\n-- Name: ", dump(url, "--no-owner", "--no-privileges"))
        return {
            text.partition("\n--\n-- PostgreSQL")[0].strip()
            for text in objects
            if re.match(r"agent_(?!migrations)", text)
        }

    assert len(ours(helix_database_url)) > 50
    assert ours(empty_database_url) == ours(helix_database_url)


@pytest.mark.parametrize("schema", ["helix", "My-App", "public"])
def test_migrate_applies_what_is_due_once(empty_database_url, schema):
    url = empty_database_url
    due = due_migrations(url, schema=schema)
    assert due[1:] == OURS
    assert migrate(url, schema=schema) == due
    assert migrate(url, schema=schema) == due_migrations(url, schema=schema) == []
    assert execute(url, f'SELECT name FROM "{schema}".agent_migrations ORDER BY version') == [
        (name,) for name in OURS
    ]
    homes = "SELECT DISTINCT schemaname FROM pg_tables WHERE schemaname !~ '^(pg_|information_schema)'"
    assert execute(url, homes) == [(schema,)]


def test_six_processes_migrate_an_empty_database_at_once(empty_database_url):
    due = due_migrations(empty_database_url)
    applied = json.loads(subprocess.check_output([sys.executable, "-c", RACE, empty_database_url]))
    assert sorted(applied) == [[]] * 5 + [due]


def test_racing_upgrades_build_indexes_concurrently_without_deadlock(empty_database_url, helix_database_url):
    url = empty_database_url
    migrate_with_older_dbos(url)
    execute(url, f"ALTER DATABASE {database_of(url)} SET default_transaction_isolation = 'repeatable read'")
    due = due_migrations(url)
    with ThreadPoolExecutor(4) as threads:
        assert sorted(threads.map(migrate, [url] * 4)) == [[], [], [], due]
    assert dump(url) == dump(helix_database_url)


def test_dbos_tables_are_those_that_dbos_makes_itself(empty_database_url, helix_database_url):
    engine = sqlalchemy.create_engine(sqlalchemy_url_of(empty_database_url), poolclass=sqlalchemy.NullPool)
    ensure_dbos_schema(engine, "helix")
    run_dbos_migrations(engine, "helix", use_listen_notify=False)
    assert migrate(empty_database_url) == OURS
    assert dump(empty_database_url) == dump(helix_database_url)


def test_first_migration_does_not_wait_for_the_apps_open_transaction(empty_database_url):
    with psycopg.connect(empty_database_url) as app:
        app.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        app.execute("CREATE TABLE orders (id int)")
        assert migrate(empty_database_url)


def test_index_left_invalid_by_an_interrupted_upgrade_is_rebuilt(empty_database_url):
    url = empty_database_url
    migrate_with_older_dbos(url)
    invalid = "SELECT count(*) FROM pg_index WHERE NOT indisvalid"
    builder = "FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'virtualxid'"
    with psycopg.connect(url) as app, ThreadPoolExecutor(1) as thread:
        app.execute("LOCK helix.workflow_status IN ROW EXCLUSIVE MODE")
        upgrade = thread.submit(migrate, url)
        eventually_sync(lambda: execute(url, f"SELECT pg_terminate_backend(pid) {builder}"))
        with pytest.raises(SetupError, match="'dbos_27' failed"):
            upgrade.result()
    assert execute(url, invalid) == [(1,)]
    assert migrate(url)[0] == "dbos_27"
    assert execute(url, invalid) == [(0,)]


def test_failed_migration_leaves_nothing_and_is_still_due(helix_database_url, next_release):
    next_release("CREATE TABLE agent_new (id int); SELECT 1 / 0")
    with pytest.raises(SetupError, match=f"'{NEXT}' failed: division by zero"):
        migrate(helix_database_url)
    assert due_migrations(helix_database_url) == [NEXT]
    next_release("CREATE TABLE agent_new (id int)")
    assert migrate(helix_database_url) == [NEXT]


def test_schema_that_is_ahead_is_left_alone(helix_database_url):
    execute(helix_database_url, "INSERT INTO helix.agent_migrations VALUES (999, 'later')")
    execute(helix_database_url, "UPDATE helix.dbos_migrations SET version = 9999")
    assert migrate(helix_database_url) == []
    assert execute(helix_database_url, "SELECT version FROM helix.dbos_migrations") == [(9999,)]


def test_waiting_for_another_migrator_has_an_end(empty_database_url, monkeypatch):
    monkeypatch.setattr(migrator, "LOCK_WAIT_SECONDS", 0)
    with migrator._locked(empty_database_url, "helix"), pytest.raises(SetupError, match="Another process"):
        migrate(empty_database_url)


def test_granted_role_has_rows_but_no_ddl(make_role, helix_database_url):
    role, app_url = make_role(helix_database_url, 'my "app"; %s\'')
    assert migrate(helix_database_url, grant=role) == []
    execute(app_url, "DELETE FROM helix.workflow_status")
    assert migrate(app_url) == []
    for ddl in ("CREATE TABLE helix.x ()", "TRUNCATE helix.streams", "DROP TABLE helix.streams"):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            execute(app_url, ddl)


def test_grant_covers_a_later_migration_by_another_role(make_role, empty_database_url, next_release):
    url = empty_database_url
    (owner, owner_url), (app, app_url) = make_role(url), make_role(url)
    execute(url, f"CREATE SCHEMA helix AUTHORIZATION {owner}")
    migrate(owner_url, grant=app)
    next_release("CREATE TABLE agent_new (id serial)")
    assert migrate(url) == [NEXT]
    assert execute(app_url, "INSERT INTO helix.agent_new DEFAULT VALUES RETURNING id") == [(1,)]


def test_grant_to_a_missing_role_is_refused_before_any_change(empty_database_url):
    due = due_migrations(empty_database_url)
    with pytest.raises(SetupError, match='no role "nobody_here"'):
        migrate(empty_database_url, grant="nobody_here")
    with pytest.raises(InvalidInputError, match="cannot name a role"):
        migration_sql(grant="app\nDROP TABLE orders;")
    assert due_migrations(empty_database_url) == due


def test_role_without_ddl_rights_is_told_who_should_migrate(make_role, empty_database_url):
    _, app_url = make_role(empty_database_url)
    with pytest.raises(SetupError, match=r"permission denied.*Migrate as a role that owns"):
        migrate(app_url)
    migrate(empty_database_url)
    with pytest.raises(SetupError, match=r"permission denied.*--grant"):
        due_migrations(app_url)


def test_script_through_psql_gives_the_schema_that_migrate_gives(make_role, _helix_server_url):
    with temporary_database(_helix_server_url) as scripted, temporary_database(_helix_server_url) as direct:
        role, _ = make_role(direct)
        result = psql(scripted, migration_sql(schema="My-App", grant=role))
        assert result.returncode == 0, result.stderr
        migrate(direct, schema="My-App", grant=role)
        assert dump(scripted) == dump(direct)
        assert due_migrations(scripted, schema="My-App") == []


def test_script_for_a_url_holds_only_what_is_due_and_runs_only_once(empty_database_url, next_release):
    url = empty_database_url
    migrate_with_older_dbos(url)
    next_release("CREATE TABLE agent_new (id int) -- and no semicolon")
    script = migration_sql(url)
    assert NEXT in script
    assert OURS[0] not in script
    assert psql(url, script).returncode == 0
    assert "for another version" in psql(url, script).stderr
    assert migration_sql(url) == '-- Schema "helix" is up to date.\n'
