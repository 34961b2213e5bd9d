"""Taking a signal, and waking the sessions that wait for it."""

import asyncio
from dataclasses import dataclass

from helix_dbos.runtime.engine import functions
from helix_dbos.runtime.service.answers import Answers
from helix_dbos.runtime.service.entries import check_not_in_workflow
from helix_dbos.runtime.settings import Settings
from helix_dbos.runtime.tasks import Background, logged
from helix_dbos.session.sizes import check_payload
from helix_dbos.store import signals
from helix_dbos.store.app_transaction import AppTransaction
from helix_dbos.store.database import Database
from helix_dbos.values.json import JsonObject, check_id, dumps, to_json_value

_WOKEN_BY_THE_CALLER = 16
"""Up to this many sessions have their next run by the time `signal` returns. Workers wake any others."""
_LOCKED_SECONDS = 2
"""How long `signal` waits to wake a session that it found locked."""
_KEYS_PER_PASS = 500


@dataclass
class Signals:
    db: Database
    settings: Settings
    answers: Answers
    background: Background

    async def give(self, key: str, payload: object, transaction: AppTransaction | None) -> bool:
        """Store a signal. Returns whether it is the first for its key."""
        key, encoded = check_id(key, "A signal's key"), dumps(to_json_value(payload, "payload"))
        check_payload(len(encoded), self.settings.result_limit)
        if transaction is not None:
            check_not_in_workflow()

        async def give() -> JsonObject:
            if transaction is None:
                return {"first": await self.background.shielded(self._give(key, encoded.decode()))}
            async with transaction.savepoint():
                return {"first": await signals.add_in(transaction, key, encoded.decode())}

        return bool((await functions.entry(give))["first"])

    async def _give(self, key: str, payload: str) -> bool:
        if first := await signals.add(self.db, key, payload):
            await logged("wake the sessions that wait for a signal", self._wake(key))
        return first

    async def _wake(self, key: str) -> None:
        due, locked = await signals.announce(self.db, key, _WOKEN_BY_THE_CALLER)
        # A lock is usually brief, as when a worker is announcing this same signal. But an app's transaction may
        # hold one for long, so these go on in the background if they outlast the wait.
        waking = [self.background.spawn(self._attend(one)) for one in locked]
        await asyncio.gather(*map(self._attend, due))
        if waking:
            await asyncio.wait(waking, timeout=_LOCKED_SECONDS)

    async def _attend(self, session_id: str) -> None:
        await logged("wake a session", self.answers.attend(session_id))

    async def announce_due(self) -> bool:
        """A worker's chore: announce the signals that nobody has. Workers then wake the sessions that became due."""
        await signals.announce_all(self.db, _KEYS_PER_PASS)
        return False
