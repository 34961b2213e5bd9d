import os
import signal
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest

from helix_dbos.store.migrator import due_migrations
from tests.support.sql import changed, database_of, execute
from tests.support.waiting import eventually_sync

PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "helix_dbos.testing.plugin", "-p", "no:cacheprovider"]
USES_DATABASE = """
import psycopg, pytest

@pytest.mark.parametrize("n", range(3))
def test_fresh(helix_database_url, n):
    psycopg.connect(helix_database_url, autocommit=True).execute("CREATE TABLE helix.mine ()")
    open(f"url{n}", "w").write(helix_database_url)
"""
HANGS = """
import os, time

def test_hangs(helix_database_url):
    open("url.new", "w").write(helix_database_url)
    os.rename("url.new", "url")
    time.sleep(100)
"""
SKIPS = "import pytest\ndef test_skips(): pytest.skip('no nginx')"


def start_pytest(folder, source, *arguments, **variables):
    (folder / "test_it.py").write_text(source)
    # Loading the other installed plugins takes seconds.
    environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "HELIX_TEST_DATABASE_URL": "", **variables}
    return subprocess.Popen(
        [*PYTEST, *arguments],
        cwd=folder,
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job ignores it.
    )


def test_fixture_gives_a_migrated_database(helix_database_url):
    assert due_migrations(helix_database_url) == []


def test_each_test_gets_its_own_database_on_a_given_server_under_xdist(tmp_path, _helix_server_url):
    run = start_pytest(
        tmp_path, USES_DATABASE, "-p", "xdist", "-n", "2", HELIX_TEST_DATABASE_URL=_helix_server_url
    )
    assert "3 passed" in run.communicate()[0]
    urls = {file.read_text() for file in tmp_path.glob("url*")}
    names = [database_of(url) for url in urls]
    assert len(names) == 3
    assert urls == {changed(_helix_server_url, dbname=name) for name in names}
    assert execute(_helix_server_url, "SELECT 1 FROM pg_database WHERE datname = ANY(%s)", [names]) == []


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_server_and_its_folder_go_however_pytest_ends(tmp_path, ending):
    run = start_pytest(tmp_path, HANGS)
    try:
        eventually_sync((tmp_path / "url").exists)
        url = (tmp_path / "url").read_text()
        [(data,)] = execute(url, "SHOW data_directory")
    finally:
        run.send_signal(ending)
        run.communicate()
    eventually_sync(lambda: not Path(data).parent.exists())
    with pytest.raises(psycopg.OperationalError, match="Connection refused"):
        execute(url, "SELECT 1")


def test_loading_the_plugin_imports_no_database_code():
    script = "import sys, helix_dbos.testing.plugin; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"psycopg", "dbos", "sqlalchemy", "helix_dbos.testing.postgres"}.intersection(loaded)


@pytest.mark.parametrize(("setting", "outcome"), [("", "1 skipped"), ("1", "1 failed")])
def test_skip_is_a_failure_only_when_skips_are_forbidden(tmp_path, setting, outcome):
    checkout = str(Path(__file__).parents[2])
    run = start_pytest(tmp_path, SKIPS, "-p", "tests.conftest", HELIX_NO_SKIPS=setting, PYTHONPATH=checkout)
    assert outcome in run.communicate()[0]
    assert run.returncode == int(setting or 0)
