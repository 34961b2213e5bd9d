"""Carrying a compaction out, one commit for each summary."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from helix_dbos.errors import HelixError
from helix_dbos.limits import Usage
from helix_dbos.runtime.features.compaction.summariser import Summariser
from helix_dbos.runtime.tasks import through_outages
from helix_dbos.session.codec import message_body
from helix_dbos.session.compacted import Compacted
from helix_dbos.session.model import Session
from helix_dbos.session.planners.compaction import CompactionPlanner, Piece, Size, View
from helix_dbos.session.tokens import SMALLEST_WINDOW, TokenBudget
from helix_dbos.store.database import Database
from helix_dbos.store.files import read_texts
from helix_dbos.store.loading import latest_compaction


class SummaryFailure(Exception):
    """Why no summary was had. Unlike a failed commit, that need not end a run."""

    def __init__(self, error: HelixError) -> None:
        self.error = error


class Compactor:
    """`commit` stores a compaction together with what it cost."""

    def __init__(
        self,
        db: Database,
        session: Session,
        summariser: Summariser,
        commit: Callable[[Compacted, Usage], Awaitable[None]],
    ) -> None:
        self._db = db
        self._session = session
        self._summariser = summariser
        self._commit = commit
        self._view: View | None = None

    async def view(self) -> View:
        """The history as the model is to be sent it. What the summary stands for is let go of."""
        session, history = self._session, self._session.history
        if session.compacted is None:
            session.compacted = await through_outages(partial(latest_compaction, self._db, session.key))
        if self._view is None or self._view.compacted is not session.compacted:
            if history.base < session.compacted.start:
                dropped = history.advance(session.compacted.start)
                session.size = max(session.size - sum(len(message_body(one)) for one in dropped), 0)
            for message in session.compacted.kept:
                history.note(message)
            self._view = View(history, session.compacted)
        self._view.catch_up()
        return self._view

    async def compact(self, size: Size, budget: TokenBudget, *, due: bool) -> None:
        """Clear old results if that is enough for a request that is `due`, and otherwise summarise."""
        while True:
            planner = await self._planner(size, budget, due=due)
            if due and (clearing := planner.clearing_of_unread()):
                await self._commit(clearing, Usage())
                if (planner := await self._planner(size, budget, due=due)).fits():
                    return None
            if due and (clearing := planner.clearing()):
                return await self._commit(clearing, Usage())
            try:
                for piece in planner.pieces():
                    await self._summarise(piece)
                return None
            except SummaryFailure as failure:
                if failure.error.code != "provider_context_exceeded" or budget.piece <= SMALLEST_WINDOW:
                    raise
                # The window is smaller than was thought, and may be the agent's own.
                budget = budget.within(min(budget.piece, piece.replaces * size.scale) / 2)

    async def _planner(self, size: Size, budget: TokenBudget, *, due: bool) -> CompactionPlanner:
        view = await self.view()
        read = partial(read_texts, self._db, self._session.id, [*view.compacted.kept, *view.tail])
        return CompactionPlanner(view, size, budget, due=due, texts=await through_outages(read))

    async def _summarise(self, piece: Piece) -> None:
        summariser, earlier = self._summariser, (await self.view()).compacted.summary
        try:
            summary = await summariser.summarise(earlier, piece)
        except HelixError as error:
            raise SummaryFailure(error) from error
        used, summariser.unbilled = summariser.unbilled, Usage()
        await self._commit(replace(piece.compacted, summary=summary), used)
