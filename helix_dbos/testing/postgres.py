"""Real, private Postgres servers: a lasting one for development, and throwaway ones for tests.

A server listens on loopback and on a socket in a folder of mode 0700, and both ask for a generated password.
"""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import psycopg

from helix_dbos.errors import SetupError
from helix_dbos.store.location import url_of
from helix_dbos.testing.postgres_binaries import (
    find_binaries,
    home,
    locked,
    process_options,
    run,
    server_account,
)

_PATIENCE_SECONDS = 120
_START_PAUSES = (0, 0.2, 1, 3)
_LONGEST_SOCKET_FOLDER = 85  # With the socket's name, what fits in a sockaddr_un on macOS.
# Below the range that kernels give to outgoing connections, so none takes a stopped server's port.
_PORTS = range(15000, 32000)
# A shell script that stops a throwaway server and deletes it. It waits until it is sent a line, or its parent dies.
_JANITOR = 'read -r _; "$1" stop -D "$2/data" -m immediate; rm -rf "$2"'


class PostgresServer:
    """A server whose files are in `folder`. It outlives this process, and any process may take it up."""

    def __init__(self, folder: Path, *, settings: Mapping[str, str | int] | None = None) -> None:
        self.folder = folder
        self._data = folder / "data"
        self._settings = dict(settings or {})
        version = self._data / "PG_VERSION"
        self.binaries = find_binaries(int(version.read_text()) if version.exists() else None)

    @property
    def port(self) -> int:
        """The loopback port. A restart keeps it, unless something else has taken it."""
        return int((self.folder / "port").read_text())

    @property
    def url(self) -> str:
        """The superuser's URL for the database `postgres`."""
        return self.url_for("postgres")

    def url_for(self, database: str, *, unix_socket: bool = False) -> str:
        """The superuser's URL for a database, over loopback or the private socket."""
        host = str(self.folder) if unix_socket else "127.0.0.1"
        login = {"user": "postgres", "password": (self.folder / "password").read_text()}
        return url_of({**login, "host": host, "port": str(self.port), "dbname": database})

    def start(self) -> None:
        """Create the server if it is new, start it if it is down, and return once it takes connections."""
        _make_private(self.folder)
        with locked(self.folder / "lock"):
            if not self._data.exists():
                self._initialise()
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while self._is_running() and not self._is_ready() and time.monotonic() < deadline:
                time.sleep(0.05)  # It is on its way up or down.
            if not self._is_running():
                self._launch()

    def stop(self) -> None:
        """Shut down cleanly, ending every connection. Does nothing if the server is down."""
        self._stop("fast")

    def crash(self) -> None:
        """Stop at once with no checkpoint, so that the next start has to replay the log."""
        self._stop("immediate")

    def restart(self, *, crash: bool = False) -> None:
        """Stop, cleanly or not, and start again."""
        self._stop("immediate" if crash else "fast")
        self.start()

    def _initialise(self) -> None:
        password, unfinished = self.folder / "password", self.folder / "data.unfinished"
        password.write_text(secrets.token_hex(16))
        _give_to_server(password, 0o600)
        shutil.rmtree(unfinished, ignore_errors=True)
        options = ["--username=postgres", "--auth=scram-sha-256", "--encoding=UTF8", "--locale=C"]
        if self._settings.get("fsync") == "off":
            options.append("--no-sync")
        result = run(self.binaries / "initdb", unfinished, f"--pwfile={password}", *options)
        if result.returncode != 0:
            raise SetupError(f"Could not create a database server in {self.folder}: {result.stderr.strip()}")
        with (unfinished / "postgresql.conf").open("a") as configuration:
            configuration.write("include 'helix.conf'\n")
        unfinished.rename(self._data)

    def _launch(self) -> None:
        log = self.folder / "log"
        # A rival may take the port first, or the backends of a killed server may still be leaving.
        for pause in _START_PAUSES:
            time.sleep(pause)
            # Postgres takes these files for a live server's if any process at all has the pid that they hold.
            for stale in (self._data / "postmaster.pid", *self.folder.glob(".s.PGSQL.*")):
                stale.unlink(missing_ok=True)
            self._configure()
            if self._control("start", "--log", log).returncode == 0:
                return
        ending = " ".join(log.read_text(errors="replace").splitlines()[-4:]) if log.exists() else ""
        raise SetupError(f"The database server in {self.folder} did not start. Its log ends: {ending}")

    def _configure(self) -> None:
        port = self.port if (self.folder / "port").exists() else secrets.choice(_PORTS)
        while not _is_free(port):
            port = secrets.choice(_PORTS)
        (self.folder / "port.new").write_text(str(port))
        (self.folder / "port.new").replace(self.folder / "port")
        fits = len(bytes(self.folder)) <= _LONGEST_SOCKET_FOLDER
        settings = {
            "max_connections": 500,
            **self._settings,
            "port": port,
            "listen_addresses": "127.0.0.1",
            "unix_socket_directories": f'"{self.folder}"' if fits else "",
            "unix_socket_permissions": "0700",
        }
        lines = ["{} = '{}'\n".format(key, str(value).replace("'", "''")) for key, value in settings.items()]
        (self._data / "helix.conf").write_text("".join(lines))
        _give_to_server(self._data / "helix.conf", 0o600)

    def _stop(self, mode: str) -> None:
        if not self._is_running():
            return
        with locked(self.folder / "lock"):
            result = self._control("stop", "--mode", mode)
            if result.returncode != 0 and self._is_running():
                raise SetupError(
                    f"The database server in {self.folder} did not stop: {result.stderr.strip()}"
                )

    def _control(self, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
        return run(self.binaries / "pg_ctl", *arguments, "-D", self._data, f"--timeout={_PATIENCE_SECONDS}")

    def _pid_file(self) -> list[str]:
        try:
            return (self._data / "postmaster.pid").read_text(errors="replace").splitlines()
        except FileNotFoundError:
            return []

    def _is_running(self) -> bool:
        """Whether the pid file names a live process that is this very server."""
        lines = self._pid_file()
        return len(lines) > 1 and lines[0].isdigit() and f"-D {lines[1]}" in _command_line(lines[0])

    def _is_ready(self) -> bool:
        return any(line.strip() in ("ready", "standby") for line in self._pid_file())


class ThrowawayPostgres(PostgresServer):
    """A server in a temporary folder, for a `with` block. It is removed even if this process is killed."""

    def __init__(self, *, fsync: bool = False, settings: Mapping[str, str | int] | None = None) -> None:
        folder = _temporary_root() / f"helix-pg-{secrets.token_hex(6)}"
        super().__init__(folder, settings={"fsync": "on" if fsync else "off", **(settings or {})})
        folder.mkdir(mode=0o700)
        _give_to_server(folder, 0o700)
        self._janitor = subprocess.Popen(
            ["/bin/sh", "-c", _JANITOR, "janitor", self.binaries / "pg_ctl", folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            **process_options(),
        )

    def close(self) -> None:
        """Stop the server and delete its files."""
        if self._janitor.returncode is None:
            self._janitor.communicate(b"\n")

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def development_server() -> PostgresServer:
    """This user's lasting server, running or not."""
    return PostgresServer(home() / "development")


def development_url() -> str:
    """Start the development server if need be, and return its database's URL. The caller migrates it."""
    server = development_server()
    server.start()
    with locked(server.folder / "lock"), psycopg.connect(server.url, autocommit=True) as connection:
        if connection.execute("SELECT 1 FROM pg_database WHERE datname = 'helix'").fetchone() is None:
            connection.execute("CREATE DATABASE helix")
    return server.url_for("helix")


def _make_private(folder: Path) -> None:
    if server_account() and not _anyone_can_enter(folder.parent):
        raise SetupError(
            f"Postgres will not run as root, and its account cannot enter {folder.parent}. "
            "Set HELIX_DEV_HOME to a folder that it can."
        )
    folder.mkdir(mode=0o700, exist_ok=True)
    _give_to_server(folder, 0o700)


def _give_to_server(path: Path, mode: int) -> None:
    """Set a path's mode and, if the server runs under another account, make that account its owner."""
    path.chmod(mode)
    if account := server_account():
        os.chown(path, account.pw_uid, account.pw_gid, follow_symlinks=False)


def _anyone_can_enter(folder: Path) -> bool:
    return all(part.stat().st_mode & 0o001 for part in (folder, *folder.parents))


def _temporary_root() -> Path:
    usual = Path(tempfile.gettempdir())
    return Path("/tmp") if server_account() and not _anyone_can_enter(usual) else usual


def _is_free(port: int) -> bool:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def _command_line(pid: str) -> str:
    if not Path("/proc/self").exists():
        return subprocess.run(["ps", "-ww", "-o", "args=", "-p", pid], capture_output=True, text=True).stdout
    try:
        return Path(f"/proc/{pid}/cmdline").read_text(errors="replace").replace("\0", " ")
    except OSError:
        return ""
