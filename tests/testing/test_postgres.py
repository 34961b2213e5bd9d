import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest

from helix_dbos.errors import SetupError
from helix_dbos.testing import postgres_binaries
from helix_dbos.testing.postgres import ThrowawayPostgres, development_server, development_url
from tests.support.sql import changed, execute
from tests.support.waiting import eventually_sync


@pytest.fixture(scope="module")
def server():
    with ThrowawayPostgres(fsync=True, settings={"work_mem": "7MB"}) as server:
        yield server


@pytest.fixture
def development_home(monkeypatch):
    monkeypatch.setenv("HELIX_POSTGRES_BIN", str(postgres_binaries.find_binaries()))
    # Not tmp_path: when we are root, the server's account cannot enter that.
    home = tempfile.mkdtemp(prefix="helix home's ", dir="/tmp")
    monkeypatch.setenv("HELIX_DEV_HOME", home)
    yield Path(home)
    development_server().crash()
    shutil.rmtree(home)


def test_server_is_closed_to_other_users(server):
    assert stat.S_IMODE(server.folder.stat().st_mode) == 0o700
    assert server.folder.stat().st_uid != 0
    assert execute(server.url, "SHOW listen_addresses") == [("127.0.0.1",)]
    assert execute(server.url, "SELECT DISTINCT auth_method FROM pg_hba_file_rules") == [("scram-sha-256",)]
    over_socket = server.url_for("postgres", unix_socket=True)
    assert execute(over_socket, "SHOW unix_socket_directories") == [(f'"{server.folder}"',)]
    for url in (server.url, over_socket):
        with pytest.raises(psycopg.OperationalError, match="password"):
            execute(changed(url, password=""), "SELECT 1")


def test_settings_reach_the_server(server):
    query = "SELECT current_setting('fsync'), current_setting('work_mem')"
    assert execute(server.url, query) == [("on", "7MB")]


def test_crash_and_restart_keep_the_url_and_the_data(server):
    url = server.url
    execute(url, "CREATE TABLE kept AS SELECT 7 AS n")
    server.crash()
    with pytest.raises(psycopg.OperationalError):
        execute(url, "SELECT 1")
    server.start()
    assert "automatic recovery" in (server.folder / "log").read_text()
    server.restart()
    assert execute(url, "SELECT n FROM kept") == [(7,)]


def test_server_comes_back_after_sigkill(server):
    pid = int((server.folder / "data" / "postmaster.pid").read_text().split()[0])
    os.kill(pid, signal.SIGKILL)
    eventually_sync(lambda: not server._is_running())
    server.start()
    assert execute(server.url, "SELECT 1") == [(1,)]


def test_pid_file_naming_another_live_process_is_stale_and_that_process_is_spared(server):
    pid_file = server.folder / "data" / "postmaster.pid"
    rest = pid_file.read_text().partition("\n")[2]
    server.stop()
    options = postgres_binaries.process_options()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, **options) as bystander:
        pid_file.write_text(f"{bystander.pid}\n{rest}")
        server.restart(crash=True)
        assert bystander.poll() is None
    assert execute(server.url, "SELECT 1") == [(1,)]


def test_development_database_is_shared_by_racing_processes_and_outlives_them(development_home):
    script = "from helix_dbos.testing.postgres import development_url; print(development_url())"
    with ThreadPoolExecutor(2) as threads:
        urls = set(threads.map(subprocess.check_output, [[sys.executable, "-c", script]] * 2))
    [url] = [url.decode().strip() for url in urls]
    execute(url, "CREATE TABLE kept AS SELECT 7 AS n")
    development_server().stop()
    assert development_url() == url
    assert execute(url, "SELECT n FROM kept") == [(7,)]


def test_wrong_binaries_folder_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("HELIX_POSTGRES_BIN", str(tmp_path))
    with pytest.raises(SetupError, match=f"HELIX_POSTGRES_BIN is {tmp_path}, which has no postgres"):
        ThrowawayPostgres()


def test_no_postgres_and_no_extra_names_the_install_line(monkeypatch, tmp_path):
    monkeypatch.delenv("HELIX_POSTGRES_BIN", raising=False)
    monkeypatch.setenv("HELIX_DEV_HOME", str(tmp_path))
    monkeypatch.setattr(postgres_binaries, "_installed", list)
    monkeypatch.setitem(sys.modules, "rattler", None)
    with pytest.raises(SetupError, match=r"pip install 'py-rattler>="):
        development_url()


def test_server_that_cannot_start_shows_its_log_and_leaves_nothing(monkeypatch):
    monkeypatch.setattr("helix_dbos.testing.postgres._START_PAUSES", (0,))
    server = ThrowawayPostgres(settings={"no_such_setting": 1})
    with pytest.raises(SetupError, match=r"did not start.*no_such_setting"), server:
        pass
    assert not server.folder.exists()
