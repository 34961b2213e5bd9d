"""Running a tool whose own database writes commit together with its result."""

from typing import Any

from helix_dbos.errors import CommitNotAppliedError, StateSizeExceededError
from helix_dbos.runtime.calls.executor import MAX_STARTS, Finished, Result, Stored, ToolExecutor
from helix_dbos.runtime.calls.function import invoke
from helix_dbos.runtime.calls.open_call import OpenCall
from helix_dbos.session import outcomes
from helix_dbos.session.outcomes import Outcome
from helix_dbos.store.tool_pool import PoolExhausted, ToolPool
from helix_dbos.store.tool_transaction import was_rolled_back_by_chance
from helix_dbos.tools import FunctionTool, Tool

_WAIT_SECONDS = 60
"""How long a call with no timeout waits while no connection comes free."""


class TransactionalExecutor(ToolExecutor[FunctionTool]):
    """A try that did not commit has left nothing behind, so the tool may run again.

    Its start is marked only once it has a connection. A crash while it waits for one then costs it no try.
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
        """`None` if the database, and not the tool, kept the transaction from committing."""
        session_id, tag, patience = (
            call.scope.session.id,
            call.secret("transaction"),
            tool.timeout or _WAIT_SECONDS,
        )
        async with self._pool.transaction(
            session_id, tag, repeated=call.earlier_starts > 0, patience=patience
        ) as transaction:
            await call.mark()
            outcome = await invoke(call, tool, arguments, transaction.session, transaction.finish_writes)
            if outcome.failed:
                return None if was_rolled_back_by_chance(outcome.error) else Finished(outcome)
            try:
                return Stored(await call.recorder.commit_with(call.place, outcome, transaction))
            except StateSizeExceededError as refusal:
                return Finished(outcomes.too_large(call.call, refusal))
            except CommitNotAppliedError:
                return None
