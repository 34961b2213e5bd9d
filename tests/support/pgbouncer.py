"""A private PgBouncer in transaction mode."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

from helix_dbos.store.location import parameters_of
from tests.support.programs import require
from tests.support.sql import changed
from tests.support.waiting import eventually_sync

_PORT = "6432"


class PgBouncer:
    """Stands in front of `target` for a `with` block. Connect to `url`. `settings` go in its configuration.

    It listens on a socket in a folder of its own, so nothing can take its address during a restart.
    """

    def __init__(self, target, **settings):
        self._program = require("pgbouncer")
        self._user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
        self._folder = Path(tempfile.mkdtemp(prefix="helix-pgbouncer-", dir="/tmp"))
        if self._user:
            shutil.chown(self._folder, self._user)
        self._config = self._folder / "pgbouncer.ini"
        self._settings = {
            "unix_socket_dir": self._folder,
            "listen_port": _PORT,
            "auth_type": "any",
            "pool_mode": "transaction",
            "log_connections": 0,
            "log_disconnections": 0,
            **settings,
        }
        self._configure(target)
        self.url = changed(target, host=str(self._folder), port=_PORT)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.kill()
        shutil.rmtree(self._folder)

    def start(self):
        self._process = subprocess.Popen([self._program, "--quiet", self._config], user=self._user)
        eventually_sync(self._listens)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def point_at(self, target):
        """Send transactions to another server from now on, with no restart."""
        self._configure(target)
        self._process.send_signal(signal.SIGHUP)

    def _configure(self, target):
        parameters = parameters_of(target)
        database = " ".join(f"{name}={value}" for name, value in parameters.items())
        settings = "".join(f"{name} = {value}\n" for name, value in self._settings.items())
        self._config.write_text(f"[databases]\n{parameters['dbname']} = {database}\n[pgbouncer]\n{settings}")
        self._config.chmod(0o644)

    def _listens(self):
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(self._folder / f".s.PGSQL.{_PORT}")) == 0
