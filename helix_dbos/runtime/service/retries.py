"""Retrying many failed sessions, each failure once however many callers there are."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from helix_dbos.errors import HelixError
from helix_dbos.runtime.service.entries import Entries
from helix_dbos.runtime.service.lists import checked_filters
from helix_dbos.session.entry import Entry
from helix_dbos.store import failures
from helix_dbos.store.database import Database
from helix_dbos.store.failures import Failure


@dataclass
class Retries:
    db: Database
    entries: Entries

    async def find(self, *, within: timedelta | None, **filters: Any) -> list[Failure]:
        """List all the failures before any is retried, so that a session which fails again is not listed twice."""
        return await failures.find(self.db, within, **checked_filters(filters))

    async def retry(self, failure: Failure) -> bool | HelixError:
        """Return true if this call retried the failure, and false if the session has already moved on.

        If the session refuses the retry, that error is returned. A database outage is raised.
        """
        if not await failures.still_stands(self.db, failure):
            return False
        entry = Entry.of("retry", failure.session_id, idempotency_key=f"retry:{failure.run_id}")
        try:
            return not (await self.entries.enter(entry)).repeated
        except HelixError as refusal:
            # If the database is away, this read raises too. So only a refusal of this one session is returned.
            return refusal if await failures.still_stands(self.db, failure) else False
