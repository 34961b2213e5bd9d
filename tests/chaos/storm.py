"""Faults on single statements: each one that passes a proxy may be cut, held or lose its reply."""

import asyncio
import random
import re
import threading
from collections import Counter
from functools import cache, partial

from helix_dbos.store.location import parameters_of
from helix_dbos.testing import CuttingProxy
from helix_dbos.testing.proxy_faults import Fault
from helix_dbos.testing.proxy_link import Link
from helix_dbos.testing.proxy_protocols import PostgresStream
from tests.chaos.statements import DBOS, OF_RUNS, OTHER, READS, UPKEEP, Statements

KINDS = {"cut": "cut", "hold": "held", "drop_reply": "reply lost"}
LONGEST_HOLD_SECONDS = 2
_GENTLY = 0.05
"""The share of a write's chance that is left where a fault costs seconds, or a new Postgres backend."""
_SHARES = {UPKEEP: _GENTLY, OTHER: _GENTLY / 5, DBOS: _GENTLY} | dict.fromkeys(READS, 0.6)
_ATTEMPT = re.compile(rb'"attempt":"[^"]*"')
_MOST_REFUSALS = 4
"""Of one write. After eight, while the database answers, the write's run rightly fails."""


class Storm:
    """What all the proxies share. `fired` counts the faults that have struck, by purpose and kind."""

    def __init__(self, chance):
        self.chance = chance
        self.struck = set()
        """The purposes that have met a fault."""
        self._fired = Counter()
        self._refused = Counter()
        self._lock = threading.Lock()

    def choose_kind(self, request):
        kind = random.choice(list(KINDS))
        write, is_attempt = _ATTEMPT.subn(b"", request)
        if not is_attempt or kind == "drop_reply":
            return kind
        with self._lock:
            self._refused[hash(write)] += 1
            return kind if self._refused[hash(write)] <= _MOST_REFUSALS else "drop_reply"

    def count(self, purpose, kind):
        with self._lock:
            self._fired[purpose, KINDS[kind]] += 1
            self.struck.add(purpose)

    @property
    def fired(self):
        with self._lock:
            return self._fired.copy()

    @property
    def fired_in_runs(self):
        return sum(count for (purpose, _), count in self.fired.items() if purpose in OF_RUNS)


class StormProxy(CuttingProxy):
    """Each new connection goes to the URL that `route()` gives. Nothing is struck while it `is_sheltered`."""

    def __init__(self, storm, route, *, gently=False):
        self.is_sheltered = False
        self._storm = storm
        self._route = route
        self._share = _GENTLY / 5 if gently else 1
        super().__init__(route())

    async def _connect(self):
        self._target = _address_of(self._route())
        return await super()._connect()

    def _link(self, client, server):
        return _StormLink(self._network, client, server, partial(self._roll, Statements()))

    def _roll(self, statements, request):
        was_in_transaction = statements.in_transaction
        purpose = statements.read(request)
        if purpose is None or self.is_sheltered:
            return None
        share = min(_SHARES.get(purpose, 1), _GENTLY if was_in_transaction else 1)
        if purpose not in self._storm.struck:  # A short run would otherwise wait long for the rarer ones.
            share = 1
        if random.random() >= min(share, self._share) * self._storm.chance:
            return None
        return _Strike(self._storm.choose_kind(request), request, partial(self._storm.count, purpose))


@cache
def _address_of(url):
    """Each fault brings new connections, and parsing a URL costs more than opening one."""
    parameters = parameters_of(url)
    return parameters["host"], int(parameters["port"])


class _StormLink(Link):
    def __init__(self, network, client, server, roll):
        super().__init__(network, PostgresStream(), client, server)
        self._roll = roll

    def _fault_for(self, request, seen):
        return self._roll(request)


class _Strike(Fault):
    """It is counted as it fires. What it holds is delivered at once or long after, to meet every stage of a retry."""

    def __init__(self, kind, request, count):
        super().__init__(kind, request)
        self._count = count

    def _record(self, held):
        super()._record(held)
        self._count(self.kind)
        if held:
            seconds = LONGEST_HOLD_SECONDS * random.random() ** 4
            asyncio.get_running_loop().call_later(seconds, partial(self.release, wait=False))
