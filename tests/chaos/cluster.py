"""Replicas that serve HTTP, each behind its own proxy to Postgres, and restarted when they end."""

import asyncio
import signal
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from helix_dbos.client import HelixClient
from helix_dbos.store.database import Database, DriverFailure
from helix_dbos.store.login import Login
from helix_dbos.testing import CuttingProxy
from tests.faults import workload
from tests.support.serving import serving

CUSTOMER = "customer"
_SILENCE_SECONDS = 4
_TAKEOVERS = "SELECT coalesce(sum(claims - 1), 0) FROM {schema}.agent_runs WHERE claims > 1"


@asynccontextmanager
async def replica(url, *, address_file, **options):
    async with workload.build(url, **options) as helix:
        app = helix.asgi(authenticate=lambda request: CUSTOMER, heartbeat=_SILENCE_SECONDS / 4)
        async with serving(app) as address:
            Path(address_file).write_text(address)
            yield


class Slot:
    """A place for one replica. A fault holds its `lock`, so that a replica has one fault at a time."""

    def __init__(self, cluster, number):
        self.lock = asyncio.Lock()
        self.proxy = CuttingProxy(cluster.url)
        self.replica = None
        self.client = None
        self._cluster = cluster
        self._address_file = cluster.folder / f"address-{number}"

    async def replace(self):
        """Start a replica of the current release, as often as it takes, and send it this slot's requests."""
        cluster = self._cluster
        options = {**cluster.options, "release": cluster.release, "address_file": str(self._address_file)}
        while True:
            new = cluster.replicas.spawn(replica, self.proxy.url, **options)
            try:
                await new.opened()
                break
            except RuntimeError:
                if "SetupError" not in new.log:  # It rightly refuses to start while the database is away.
                    raise
                await asyncio.sleep(0.5)
        self.replica = new
        self.client = HelixClient(self._address_file.read_text(), timeout=_SILENCE_SECONDS, max_retries=0)
        cluster.clients.append(self.client)


class Cluster:
    def __init__(self, server, replicas, folder, size, **options):
        self.server = server
        self.url = server.url
        self.replicas = replicas
        self.folder = folder
        self.options = options
        self.release = 0
        self.clients = []
        self.slots = [Slot(self, number) for number in range(size)]
        self._db = Database(Login(self.url), "helix", size=1, timeout=3)
        self._takeovers = 0

    async def __aenter__(self):
        await self._db.open()
        await asyncio.gather(*(slot.replace() for slot in self.slots))
        return self

    async def __aexit__(self, *exception):
        await self._db.close()
        for client in self.clients:
            await client.aclose()
        for slot in self.slots:
            slot.replica.kill()
            slot.proxy.close()

    async def takeovers(self):
        """How often a run has passed to another replica. While the database is away, the last count."""
        with suppress(DriverFailure):
            [(self._takeovers,)] = await self._db.execute(_TAKEOVERS, {})
        return self._takeovers

    def problems(self):
        """Replicas that opened, and then ended other than by a kill or a clean shutdown."""
        return [
            f"exit: replica {each.pid} ended with {each.returncode}: {each.log[-500:]}"
            for each in self.replicas.started
            if each.has_opened and each.returncode not in (None, 0, -signal.SIGKILL)
        ]
