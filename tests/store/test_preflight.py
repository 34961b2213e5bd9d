import pytest

from helix_dbos.errors import SetupError
from helix_dbos.store import readiness
from helix_dbos.store.location import conninfo_of
from helix_dbos.store.login import Login
from helix_dbos.store.migration_plan import our_migrations
from helix_dbos.store.migrator import migrate
from helix_dbos.store.preflight import preflight
from helix_dbos.testing.postgres import ThrowawayPostgres
from tests.support.sql import as_role, changed, database_of, execute


async def complaint(url, schema="helix"):
    with pytest.raises(SetupError) as refusal:
        await preflight(Login(conninfo_of(url)), schema)
    return refusal.value


async def shared_complaint(url):
    """The one-line message that the start-up check and the migrator both give."""
    with pytest.raises(SetupError) as refusal:
        migrate(url)
    assert (await complaint(url)).detail == refusal.value.detail
    assert "\n" not in refusal.value.message
    return refusal.value.message


async def test_current_or_newer_schema_passes_on_one_connection(proxy, helix_database_url):
    second_login = proxy.cut(b"user\0", skip=1)
    await preflight(Login(conninfo_of(proxy.url)), "helix")
    assert not second_login.fired
    execute(helix_database_url, "INSERT INTO helix.agent_migrations VALUES (999, 'later')")
    execute(helix_database_url, "UPDATE helix.dbos_migrations SET version = 9999")
    await preflight(Login(conninfo_of(helix_database_url)), "helix")


async def test_unreachable_server_is_named_and_retryable(proxy):
    proxy.close()
    assert (await shared_complaint(proxy.url)).startswith(
        f"Cannot reach Postgres at 127.0.0.1:{proxy.port}: Connection refused. Check that it is running"
    )
    assert (await complaint(proxy.url)).retryable


async def test_connection_lost_in_mid_check_is_typed(proxy):
    proxy.cut(b"pg_is_in_recovery")
    assert "Cannot reach Postgres" in (await complaint(proxy.url)).message


async def test_bad_password_is_named_but_not_shown(make_role, helix_database_url):
    role, _ = make_role(helix_database_url)
    message = await shared_complaint(as_role(helix_database_url, role, "hunter2"))
    assert message == (
        f'Postgres refused the login: password authentication failed for user "{role}". '
        "Check the user and the password in the database URL."
    )


async def test_missing_database_is_named(_helix_server_url):
    message = await shared_complaint(changed(_helix_server_url, dbname="password_vault"))
    assert 'database "password_vault" does not exist' in message
    assert "CREATE DATABASE" in message


async def test_missing_schema_names_the_command(helix_database_url):
    message = (await complaint(helix_database_url, "other")).message
    assert message.endswith('has no schema "other". Run: helix-dbos migrate --schema other')


async def test_schema_that_is_behind_names_both_versions_and_the_command(helix_database_url):
    needed = len(our_migrations())
    execute(helix_database_url, "UPDATE helix.dbos_migrations SET version = 7")
    assert (await complaint(helix_database_url)).message.startswith(
        'DBOS\'s tables in schema "helix" are at version 7, and the installed dbos needs'
    )
    execute(helix_database_url, "DELETE FROM helix.agent_migrations WHERE version = %s", [needed])
    assert (await complaint(helix_database_url)).message == (
        f'Schema "helix" is at version {needed - 1}, and this release needs {needed}. Run: helix-dbos migrate'
    )


async def test_schema_that_exists_but_is_empty_is_at_version_zero(empty_database_url):
    assert "is at version 0" in (await complaint(empty_database_url, "public")).message


async def test_read_only_database_names_the_setting(empty_database_url):
    url = empty_database_url
    execute(url, f"ALTER DATABASE {database_of(url)} SET default_transaction_read_only = on")
    assert "Turn off default_transaction_read_only" in await shared_complaint(url)


async def test_standby_is_told_to_use_the_primary():
    with ThrowawayPostgres() as server:
        (server.folder / "data" / "standby.signal").touch()
        server.restart()
        assert "read-only standby" in await shared_complaint(server.url)


@pytest.mark.parametrize("encoding", ["LATIN1", "SQL_ASCII"])
async def test_database_that_is_not_utf8_is_refused(empty_database_url, encoding):
    name = f"{database_of(empty_database_url)}_odd"
    execute(empty_database_url, f"CREATE DATABASE {name} ENCODING {encoding} LOCALE 'C' TEMPLATE template0")
    try:
        message = await shared_complaint(changed(empty_database_url, dbname=name))
    finally:
        execute(empty_database_url, f"DROP DATABASE {name} WITH (FORCE)")
    assert f"is encoded in {encoding}, and helix-dbos needs UTF-8" in message


async def test_server_older_than_the_oldest_supported_is_refused(helix_database_url, monkeypatch):
    [(version,)] = execute(helix_database_url, "SHOW server_version_num")
    major = int(version) // 10000
    monkeypatch.setattr(readiness, "OLDEST_POSTGRES", major + 1)
    message = await shared_complaint(helix_database_url)
    assert f"runs PostgreSQL {major}, and helix-dbos needs {major + 1} or later" in message


async def test_missing_privileges_name_the_grant_that_cures_them(make_role, helix_database_url):
    role, app_url = make_role(helix_database_url)
    message = (await complaint(app_url)).message
    assert "USAGE on the schema" in message
    assert message.endswith(f"run: helix-dbos migrate --grant {role}")
    migrate(helix_database_url, grant=role)
    await preflight(Login(conninfo_of(app_url)), "helix")
    execute(helix_database_url, f"REVOKE UPDATE ON helix.workflow_status FROM {role}")
    assert ": UPDATE on workflow_status. " in (await complaint(app_url)).message


async def test_role_that_may_not_connect_is_told_so(make_role, helix_database_url):
    _, app_url = make_role(helix_database_url)
    execute(helix_database_url, f"REVOKE CONNECT ON DATABASE {database_of(app_url)} FROM PUBLIC")
    assert "Grant the role CONNECT" in await shared_complaint(app_url)
