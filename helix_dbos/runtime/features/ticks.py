"""Starting the turns of cron schedules. A schedule is a row with a due time, which the worker's one poll finds.

DBOS's scheduler is not used, because beside a host's own DBOS (3.9) it loses ticks, and we cannot configure it there:

- It reads the schedules every 30 seconds, and counts a new one's ticks from then. Of ten new daily schedules that
  were due within 40 seconds, seven missed their tick, with `automatic_backfill` on.
- A replica of the first release with the same application version dequeues ticks that it has no workflow for, and
  they stay pending. Beside one, none of 29 ticks ran.

Finding those ticks again takes a poll of our own rows, which leaves the scheduler nothing to do.
"""

import asyncio
from dataclasses import dataclass, replace

from helix_dbos.errors import CommitOutcomeUnknownError, HelixError, StaleStateError, TransportError
from helix_dbos.messages import Message
from helix_dbos.runtime.service import Service
from helix_dbos.runtime.tasks import Background, logged, logger
from helix_dbos.session.ids import digest
from helix_dbos.session.mail import Mail
from helix_dbos.store import schedules
from helix_dbos.store.database import Database
from helix_dbos.store.schedules import Delivery, Tick

_BATCH = 20


@dataclass
class Ticks:
    """Any worker takes any tick, since an entry needs only its agent's name."""

    db: Database
    service: Service
    background: Background

    async def attend_to_due(self, *, again: float) -> bool:
        """A worker's chore. Its ticks fall due again after `again` seconds, in case this process dies."""
        batch = await schedules.take_due(self.db, again=again, limit=_BATCH)
        attending = [logged(f"tick schedule '{tick.name}'", self._attend_to(tick)) for tick in batch]
        if tasks := list(map(self.background.spawn, attending)):
            await asyncio.wait(tasks, timeout=0.5)  # One that waits for a lock goes on by itself.
        return len(batch) == _BATCH

    async def _attend_to(self, tick: Tick) -> None:
        # Counted from now, so that all the ticks missed become this one.
        following = tick.cron.next_after(tick.taken_at)
        if tick.request is None:
            logger.info("Schedule '%s' skips its tick of %s: the last turn is unfinished", tick.name, tick.at)
            return await schedules.skip(self.db, tick, following)
        try:
            delivery = await self._deliver(tick)
        except (TransportError, CommitOutcomeUnknownError, StaleStateError):
            raise
        except HelixError as refusal:
            logger.warning("Schedule '%s' could not start its tick of %s: %s", tick.name, tick.at, refusal)
            return await schedules.record(self.db, tick, refusal, following)
        if delivery.repeated:  # That turn began earlier, and does not stand for the ticks missed since.
            following = tick.cron.next_after(tick.first_taken_at)
        return await schedules.record(self.db, tick, delivery, following)

    async def _deliver(self, tick: Tick) -> Delivery:
        entry, key = tick.entry(), f"schedule:{digest(tick.name)}:{tick.at.isoformat()}"
        if entry.session_id is None:
            started = await self.service.entries.enter(replace(entry, idempotency_key=key))
            return Delivery(started.session_id, None, started.repeated)
        message = Message("user", entry.parts or ())
        mail = Mail(
            message=message,
            mode="queue",
            scheduled=True,
            idempotency_key=key,
            context=entry.context,
            metadata=entry.metadata or None,
        )
        message_id = await self.service.mail.post(
            entry.session_id, mail, agent=entry.agent, tenant_id=entry.tenant_id, user_id=entry.user_id
        )
        return Delivery(entry.session_id, message_id, repeated=message_id != message.id)
