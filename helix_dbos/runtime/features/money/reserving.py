"""Reserving from budgets. The requests that wait for the same budgets share a statement, as they would its rows."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from helix_dbos.money import Budget
from helix_dbos.runtime.tasks import Background, through_outages
from helix_dbos.store import ledger
from helix_dbos.store.database import Database
from helix_dbos.store.ledger import Reservation, Verdict


class _Waiter(NamedTuple):
    reservation: Reservation
    verdict: asyncio.Future[Verdict]
    give_back: Callable[[], None]


class Reserver:
    def __init__(self, db: Database, background: Background) -> None:
        self._db = db
        self._background = background
        self._waiting: dict[frozenset[Budget], list[_Waiter]] = {}

    async def reserve(
        self, budgets: frozenset[Budget], reservation: Reservation, give_back: Callable[[], None]
    ) -> Verdict:
        """If the caller is cancelled and the reservation is granted all the same, `give_back` is called."""
        if budgets not in self._waiting:
            self._waiting[budgets] = []
            self._background.spawn(self._serve(budgets))
        verdict: asyncio.Future[Verdict] = asyncio.get_running_loop().create_future()
        self._waiting[budgets].append(_Waiter(reservation, verdict, give_back))
        try:
            return await verdict
        except asyncio.CancelledError:
            if not verdict.cancelled():
                give_back()
            raise

    async def _serve(self, budgets: frozenset[Budget]) -> None:
        try:
            while batch := [waiter for waiter in self._waiting[budgets] if not waiter.verdict.cancelled()]:
                self._waiting[budgets] = []
                await self._ask(budgets, batch)
        finally:
            del self._waiting[budgets]

    async def _ask(self, budgets: frozenset[Budget], batch: list[_Waiter]) -> None:
        wanted = [waiter.reservation for waiter in batch]
        try:
            verdicts = await through_outages(partial(ledger.reserve, self._db, list(budgets), wanted))
        except Exception as error:
            for waiter in batch:
                if not waiter.verdict.cancelled():
                    waiter.verdict.set_exception(error)
            return
        for waiter, verdict in zip(batch, verdicts, strict=True):
            if not waiter.verdict.cancelled():
                waiter.verdict.set_result(verdict)
            elif verdict.kind == "granted":
                waiter.give_back()
