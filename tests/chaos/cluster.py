"""Replicas that serve HTTP, each behind its own proxy, and the database that they share."""

import asyncio
import random
import signal
import time
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import psycopg

from helix_dbos import Helix, migrate
from tests.chaos import app
from tests.chaos.storm import StormProxy
from tests.faults import workload
from tests.release import first_release
from tests.release.fleet import migrate_with
from tests.support.pgbouncer import PgBouncer
from tests.support.replicas import Replicas
from tests.support.sql import execute
from tests.support.standby import ReplicatedPostgres
from tests.support.waiting import eventually

_POOLER = {"default_pool_size": 60, "max_client_conn": 900, "listen_backlog": 1024, "server_login_retry": 0.2}
_TAKEOVERS = "SELECT coalesce(sum(claims - 1), 0) FROM helix.agent_runs WHERE claims > 1"
_PATIENCE = 300
_GRACE_SECONDS = 120
_FIRST_RELEASE_GRACE_SECONDS = 15
_SECONDS_TO_RECONNECT = 2


class Slot:
    """A place for one replica. A fault holds its `lock`, so that a replica has one fault at a time."""

    def __init__(self, cluster, number, proxy):
        self.lock = asyncio.Lock()
        self.proxy = proxy
        self.replica = None
        self.address = None
        self.is_old = True
        """Whether it runs the first release."""
        self._cluster = cluster
        self._address_file = cluster.folder / f"address-{number}"

    async def start(self, *, old):
        """Start a replica, as often as it takes, and send it this slot's requests."""
        cluster = self._cluster
        options = {**cluster.options, "release": cluster.release, "address_file": str(self._address_file)}
        options |= {"old": old, "site": cluster.site if old else None}
        self.proxy.is_sheltered = True
        while True:
            new = cluster.replicas.spawn(app.serve, self.proxy.url, **options)
            await eventually(lambda new=new: new.has_opened or new.returncode is not None, timeout=_PATIENCE)
            if new.has_opened:
                break
            # It rightly refuses to start while the database is away.
            assert "SetupError" in new.log or "TransportError" in new.log, new.log
            await asyncio.sleep(0.5)
        self.proxy.is_sheltered = False
        self.replica, self.address, self.is_old = new, self._address_file.read_text(), old
        if old:
            cluster.old_pids.add(new.pid)

    async def redeploy(self, *, old):
        """Start the next replica, and then shut the last one down."""
        last = self.replica
        await self.start(old=old)
        await self._cluster.retire(last)

    def kill(self):
        self.address = None  # Another program may take the port.
        self.replica.kill()
        self._cluster.note_end(self.replica, killed=True)


class Cluster:
    """It begins on the first release and its schema. The last replica connects directly, the others by PgBouncer."""

    def __init__(self, folder, storm, size, **options):
        self.folder = folder
        self.options = options
        self.release = 0
        self.old_pids = set()
        self.is_upgraded = False
        self.backend = None
        """A `Helix` in this process, for the verbs that have no route. It is there once the cluster is upgraded."""
        self._storm = storm
        self._size = size
        self._hung = []
        self._takeovers = 0
        self._one_outage = asyncio.Lock()
        self._is_away = False
        self._back_at = 0

    async def __aenter__(self):
        async with AsyncExitStack() as self._stack:
            await self._open(self._stack)
            self._stack = self._stack.pop_all()
        return self

    async def __aexit__(self, *exception):
        await self._stack.aclose()

    async def _open(self, stack):
        self.folder.mkdir(parents=True, exist_ok=True)
        self.site = first_release.install(self.folder)
        self.postgres = stack.enter_context(ReplicatedPostgres())
        migrate_with(self.site, self.url)
        workload.create_effects(self.url)
        self.pooler = stack.enter_context(PgBouncer(self.url, **_POOLER))
        proxies = [self._pooled_proxy() for _ in range(self._size - 1)]
        proxies.append(stack.enter_context(StormProxy(self._storm, lambda: self.url, gently=True)))
        self.replicas = stack.enter_context(Replicas(self.folder))
        self.slots = [Slot(self, number, proxy) for number, proxy in enumerate(proxies)]
        await asyncio.gather(*(slot.start(old=True) for slot in self.slots))

    def _pooled_proxy(self):
        return self._stack.enter_context(StormProxy(self._storm, lambda: self.pooler.url))

    @property
    def url(self):
        """The primary's own, with no proxy in the way."""
        return self.postgres.url

    async def upgrade(self):
        """Migrate under load, and then replace each replica in turn with this release."""
        await asyncio.to_thread(migrate, self.url)
        for slot in self.slots:
            await slot.redeploy(old=False)
        proxy = self._pooled_proxy()
        proxy.is_sheltered = True
        backend = Helix(proxy.url, worker=False, retention=None)
        self.backend = await self._stack.enter_async_context(backend)
        proxy.is_sheltered = False
        self.is_upgraded = True

    async def any_slot(self, *, may_be_old):
        """The direct replica gets fewer requests, since few of its statements can be struck."""
        while not (
            slots := [each for each in self.slots if each.address and (may_be_old or not each.is_old)]
        ):
            await asyncio.sleep(0.1)
        return random.choices(slots, [1 if slot is self.slots[-1] else 5 for slot in slots])[0]

    @asynccontextmanager
    async def outage(self):
        """For a fault that takes the database away. There is one of those at a time."""
        async with self._one_outage:
            self._is_away = True
            yield
            self._is_away, self._back_at = False, time.time()

    def note_end(self, replica, *, killed):
        """The audit has to know of a process that could not make its last writes."""
        in_outage = self._is_away or time.time() < self._back_at + _SECONDS_TO_RECONNECT
        facts = {"replica": replica.pid, "at": time.time(), "killed": killed, "in_outage": in_outage}
        self.replicas.ledger.append("ended", **facts)

    async def takeovers(self):
        """How often a run has passed to another replica. While the database is away, the last count."""
        with suppress(psycopg.OperationalError):
            [(self._takeovers,)] = await asyncio.to_thread(execute, self.url, _TAKEOVERS)
        return self._takeovers

    async def retire(self, replica):
        """Shut a replica down, and kill it if it does not end.

        The first release may never end if it loses a connection as it closes. In this release that is a problem.
        """
        is_old = replica.pid in self.old_pids
        replica.terminate()
        try:
            await replica.exited(_FIRST_RELEASE_GRACE_SECONDS if is_old else _GRACE_SECONDS)
        except AssertionError:
            replica.kill()
            self._hung += [] if is_old else [replica]
            self.note_end(replica, killed=True)
        else:
            self.note_end(replica, killed=False)

    async def shut_down(self):
        await asyncio.gather(*(self.retire(slot.replica) for slot in self.slots))

    def problems(self):
        """Replicas that did not end when told to, or that ended other than by a kill or a clean shutdown."""
        return [f"exit: replica {each.pid} did not shut down: {each.log[-500:]}" for each in self._hung] + [
            f"exit: replica {each.pid} ended with {each.returncode}: {each.log[-500:]}"
            for each in self.replicas.started
            if each.has_opened and each.returncode not in (None, 0, -signal.SIGKILL)
        ]
