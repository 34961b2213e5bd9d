"""Running a tool whose own database writes commit together with its result."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

from helix_dbos.errors import CommitNotAppliedError, MailboxFullError, StateSizeExceededError
from helix_dbos.runtime.calls.executor import MAX_STARTS, Finished, Result, Stored, ToolExecutor
from helix_dbos.runtime.calls.function import invoke
from helix_dbos.runtime.calls.open_call import OpenCall
from helix_dbos.runtime.tasks import uninterrupted
from helix_dbos.session import outcomes
from helix_dbos.session.outcomes import Outcome
from helix_dbos.store.tool_pool import PoolExhausted, ToolPool
from helix_dbos.store.tool_transaction import ToolTransaction, was_ended_by_database
from helix_dbos.tools import FunctionTool, Tool

_WAIT_SECONDS = 60
"""How long a call with no timeout waits while no connection comes free."""
_MARK_SECONDS = 0.5


class TransactionalExecutor(ToolExecutor[FunctionTool]):
    """Runs a transactional tool. A try that did not commit has left nothing behind, so the tool may run again.

    A call's start is marked only once it has a connection, so a crash while it waits for one uses up no try.
    """

    def __init__(self, pool: ToolPool) -> None:
        self._pool = pool

    def handles(self, tool: Tool) -> bool:
        return isinstance(tool, FunctionTool) and tool.transactional

    def refuse_restart(self, call: OpenCall, tool: FunctionTool) -> Outcome | None:
        starts = call.earlier_starts
        return outcomes.never_committed(call.call, starts) if starts >= MAX_STARTS else None

    async def run(self, call: OpenCall, tool: FunctionTool, arguments: Any) -> Result:
        try:
            while (result := await self._try(call, tool, arguments)) is None:
                if refusal := self.refuse_restart(call, tool):
                    return Finished(refusal)
                arguments = self.load_arguments(call, tool)  # The last try may have changed them.
        except PoolExhausted as why:
            return Finished(outcomes.not_executed(call.call, str(why)))
        return result

    async def _try(self, call: OpenCall, tool: FunctionTool, arguments: Any) -> Result | None:
        """Run the tool once. Returns `None` if the database, and not the tool, kept the transaction from committing."""
        async with self._marked_transaction(call, tool) as transaction:
            outcome = await invoke(call, tool, arguments, transaction.session, transaction.finish_writes)
            if outcome.failed:
                return None if was_ended_by_database(outcome.error) else Finished(outcome)
            try:
                outcome = await call.recorder.commit_with(call.place, outcome, transaction)
                return Finished(outcome) if outcome.failed else Stored(outcome)
            except StateSizeExceededError as refusal:
                return Finished(outcomes.too_large(call.call, refusal))
            except MailboxFullError as refusal:
                return Finished(outcomes.write_lost(call.call, refusal))
            except CommitNotAppliedError:
                return None

    @asynccontextmanager
    async def _marked_transaction(self, call: OpenCall, tool: FunctionTool) -> AsyncIterator[ToolTransaction]:
        """Open a transaction and mark the start.

        Storing the mark may be held up by a locked session, or by a pooler that has no other connection. If it is,
        the transaction is closed to free its connection, and a new one is opened once the mark is stored.
        """
        session, tag = call.scope.session, call.secret("transaction")
        repeated, patience = call.earlier_starts > 0, tool.timeout or _WAIT_SECONDS
        begin = partial(
            self._pool.transaction, session.id, session.lane, tag, repeated=repeated, patience=patience
        )
        async with AsyncExitStack() as held:
            transaction = await held.enter_async_context(begin())
            marking, deadline = asyncio.create_task(call.mark()), time.monotonic() + _MARK_SECONDS
            try:
                while not (marking.done() or call.scope.journal.blocked or time.monotonic() > deadline):
                    await asyncio.wait([marking], timeout=0.05)
                if held_up := not marking.done():
                    await held.aclose()
            finally:
                await uninterrupted(marking)
            yield await held.enter_async_context(begin()) if held_up else transaction
