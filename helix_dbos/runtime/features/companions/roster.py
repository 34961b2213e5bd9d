"""Finding, waiting for and ending the companions of one parent."""

import asyncio
from contextlib import suppress
from functools import partial

from helix_dbos.errors import NotFoundError
from helix_dbos.runtime.features.children import LocalLink
from helix_dbos.runtime.run.scope import Scope
from helix_dbos.runtime.service import Service
from helix_dbos.runtime.tasks import through_outages
from helix_dbos.session.model import Stop
from helix_dbos.session.stream import Child
from helix_dbos.store import family
from helix_dbos.store.family import Companion
from helix_dbos.store.loading import find_facts


class Roster:
    def __init__(self, service: Service, scope: Scope) -> None:
        self.service = service
        self.scope = scope

    async def all(self) -> list[Companion]:
        """The companions that the history spawned. Any that a rewind has cut out of it are ended here."""
        db, session = self.scope.db, self.scope.session
        found = await through_outages(partial(family.companions, db, session))
        ids = [companion.session_id for companion in found]
        spawned = await through_outages(partial(find_facts, db, session, "companion", ids))
        for companion in found:
            if companion.session_id not in spawned and not companion.dismissed:
                await self.end(companion)
        return [companion for companion in found if companion.session_id in spawned]

    async def present(self) -> list[Companion]:
        return [companion for companion in await self.all() if not companion.dismissed]

    async def named(self, name: str) -> Companion:
        present = await self.present()
        for companion in present:
            if companion.name == name:
                return companion
        names = ", ".join(companion.name for companion in present) or "none"
        raise NotFoundError(f"There is no companion named {name!r}. The companions are: {names}.")

    def link(self, child: Child) -> LocalLink:
        return LocalLink(self.service, self.scope, child)

    async def wait(self, companion: Companion, seconds: float) -> None:
        with suppress(TimeoutError, NotFoundError):
            async with asyncio.timeout(seconds):
                await through_outages(partial(self.service.reads.json_result, companion.session_id))

    async def end(self, companion: Companion) -> None:
        with suppress(NotFoundError):
            await through_outages(
                partial(self.service.stops.request, companion.session_id, Stop("interrupt"))
            )
        await through_outages(partial(family.dismiss, self.scope.db, companion.session_id))
