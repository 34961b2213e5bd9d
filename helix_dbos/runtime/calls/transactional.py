"""Running a tool whose own database writes commit together with its result."""

from typing import Any

from helix_dbos.errors import CommitNotAppliedError, StateSizeExceededError
from helix_dbos.runtime.calls.executor import MAX_STARTS, Finished, Result, Stored, ToolExecutor
from helix_dbos.runtime.calls.function import invoke
from helix_dbos.runtime.calls.open_call import OpenCall
from helix_dbos.session import outcomes
from helix_dbos.session.outcomes import Outcome
from helix_dbos.store.tool_transaction import ToolTransactions, was_rolled_back_by_chance
from helix_dbos.tools import FunctionTool, Tool


class TransactionalExecutor(ToolExecutor[FunctionTool]):
    """A try that did not commit has left nothing behind, so the tool may run again."""

    starts_with_reply = True

    def __init__(self, transactions: ToolTransactions) -> None:
        self._transactions = transactions

    def handles(self, tool: Tool) -> bool:
        return isinstance(tool, FunctionTool) and tool.transactional

    def refuse_restart(self, call: OpenCall, tool: FunctionTool) -> Outcome | None:
        starts = call.earlier_starts
        return outcomes.never_committed(call.call, starts) if starts >= MAX_STARTS else None

    async def run(self, call: OpenCall, tool: FunctionTool, arguments: Any) -> Result:
        while (result := await self._try(call, tool, arguments)) is None:
            if refusal := self.refuse_restart(call, tool):
                return Finished(refusal)
            arguments = self.load_arguments(call, tool)  # The last try may have changed them.
        return result

    async def _try(self, call: OpenCall, tool: FunctionTool, arguments: Any) -> Result | None:
        """`None` if the database, and not the tool, kept the transaction from committing."""
        await call.mark()
        repeated = call.earlier_starts > 1
        async with self._transactions.begin(call.secret("transaction"), repeated=repeated) as transaction:
            outcome = await invoke(call, tool, arguments, transaction.session, transaction.finish_writes)
            if outcome.failed:
                return None if was_rolled_back_by_chance(outcome.error) else Finished(outcome)
            try:
                return Stored(await call.recorder.commit_with(call.place, outcome, transaction))
            except StateSizeExceededError as refusal:
                return Finished(outcomes.too_large(call.call, refusal))
            except CommitNotAppliedError:
                return None
