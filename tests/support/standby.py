"""A private Postgres with a synchronous standby, which can be promoted again and again."""

import shutil
from contextlib import ExitStack

from helix_dbos.testing.postgres import ThrowawayPostgres
from helix_dbos.testing.postgres_binaries import run
from tests.support.sql import execute
from tests.support.waiting import eventually_sync

_SETTINGS = {"wal_keep_size": "512MB", "wal_retrieve_retry_interval": "100ms"}
_HAS_CAUGHT_UP = "SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync' AND flush_lsn >= %s::pg_lsn"


class ReplicatedPostgres:
    """For a `with` block. `url` is that of whichever server is the primary."""

    def __enter__(self):
        with ExitStack() as self._servers:
            self.primary = self._servers.enter_context(ThrowawayPostgres(settings=_SETTINGS))
            self.url = self.primary.url
            _trust_logins(self.primary)
            self.add_standby()
            self._servers = self._servers.pop_all()
        return self

    def __exit__(self, *exception):
        self._servers.close()

    def add_standby(self):
        """Copy the primary, and have each commit wait for the copy from now on."""
        standby = self._standby = ThrowawayPostgres(settings=_SETTINGS)
        self._servers.callback(standby.close)
        options = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--no-manifest"]
        copy = run(
            standby.binaries / "pg_basebackup", "-d", self.url, "-D", standby.folder / "data", *options
        )
        assert copy.returncode == 0, copy.stderr
        shutil.copy(self.primary.folder / "password", standby.folder)
        standby.start()
        _wait_for_standbys(self.url, "*")
        self._await_standby()

    def recover(self):
        """Start the primary after a crash. It may hold commits that the standby has yet to get."""
        self.primary.start()
        assert self.primary.url == self.url, "Another program has taken the server's port."
        self._await_standby()

    def promote(self):
        """Crash the primary for good, and promote the standby. That has no standby until `add_standby`."""
        self.primary.crash()
        self.primary.close()
        self.primary = self._standby
        assert execute(self.primary.url, "SELECT pg_promote(wait_seconds => 300)") == [(True,)]
        _wait_for_standbys(self.primary.url, "")
        self.url = self.primary.url

    def _await_standby(self):
        [(written,)] = execute(self.url, "SELECT pg_current_wal_flush_lsn()::text")
        eventually_sync(lambda: execute(self.url, _HAS_CAUGHT_UP, [written]), interval=0.1, timeout=300)


def _wait_for_standbys(url, names):
    execute(url, f"ALTER SYSTEM SET synchronous_standby_names = '{names}'")
    execute(url, "SELECT pg_reload_conf()")


def _trust_logins(server):
    """Checking a password costs more than most statements do, and each cut connection is opened again."""
    rules = server.folder / "data" / "pg_hba.conf"
    rules.write_text(rules.read_text().replace("scram-sha-256", "trust"))
    execute(server.url, "SELECT pg_reload_conf()")
