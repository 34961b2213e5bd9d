"""Making, removing and listing cron schedules. `runtime/features/ticks.py` starts their turns."""

from dataclasses import dataclass

from helix_dbos.limits import StoreLimits
from helix_dbos.messages import Message
from helix_dbos.paging import Page
from helix_dbos.results import Schedule
from helix_dbos.runtime.tasks import in_thread
from helix_dbos.session.codec import message_body
from helix_dbos.session.entry import Entry
from helix_dbos.session.planners.opening import ownership_refusal
from helix_dbos.session.sizes import SizeCheck
from helix_dbos.store import loading, schedules
from helix_dbos.store.database import Database
from helix_dbos.store.listing import Paging
from helix_dbos.values.cron import Cron
from helix_dbos.values.json import check_id, optional_id

_NAME = "The schedule's name"


@dataclass
class Schedules:
    db: Database
    limits: StoreLimits

    async def put(self, name: str, entry: Entry, *, cron: str, timezone: str) -> Schedule:
        """Store a schedule whose every tick makes this entry. An entry that could never succeed is refused now."""
        name = check_id(name, _NAME)
        times = await in_thread(Cron.of, cron, timezone)  # The first check reads every zone's file.
        self._check_sizes(name, entry)
        loaded = await loading.load(self.db, entry.session_id, "none") if entry.session_id else None
        if loaded is not None and (refused := ownership_refusal(entry, loaded.session)):
            raise refused
        first = times.next_after(await schedules.now(self.db))
        return await schedules.put(self.db, name, entry, times, first)

    def _check_sizes(self, name: str, entry: Entry) -> None:
        session_id = entry.session_id or name
        size = len(message_body(Message("user", entry.parts or ())))
        SizeCheck("The schedule's message", "append", session_id).check(size, self.limits.max_message_bytes)
        for what, value in (("context", entry.context), ("metadata", entry.metadata)):
            if value is not None:
                SizeCheck(f"The schedule's {what}", "state", session_id).jsonb(
                    value, self.limits.max_state_bytes
                )

    async def remove(self, name: str) -> bool:
        return await schedules.remove(self.db, check_id(name, _NAME))

    async def page(
        self, *, tenant_id: str | None = None, cursor: str | None = None, limit: int
    ) -> Page[Schedule]:
        paging = Paging(cursor, limit)
        return await schedules.page(
            self.db, optional_id(tenant_id, "The tenant id"), paging.cursor, paging.limit
        )
