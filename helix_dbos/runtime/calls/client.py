"""A tool that the caller runs: the run pauses until its result is submitted."""

from typing import Any

from helix_dbos.errors import InvalidInputError
from helix_dbos.runtime.calls.executor import Result, ToolExecutor, Waiting
from helix_dbos.runtime.calls.open_call import OpenCall
from helix_dbos.runtime.run.user_code import copy_json
from helix_dbos.session import outcomes
from helix_dbos.session.outcomes import Outcome
from helix_dbos.tools import ClientTool, Tool


class ClientExecutor(ToolExecutor[ClientTool]):
    def handles(self, tool: Tool) -> bool:
        return isinstance(tool, ClientTool)

    async def run(self, call: OpenCall, tool: ClientTool, arguments: Any) -> Result:
        return Waiting([call.ask("client", tool.timeout, tool.output.schema if tool.output else None)])

    def check_answer(self, call: OpenCall, tool: ClientTool, outcome: Outcome) -> Outcome:
        """Run the validators of the result's type. The process that took the result may have had only its schema."""
        if tool.output and not outcome.failed:
            try:
                tool.output.load(copy_json(outcome.message.tool_result.result))
            except InvalidInputError as error:
                return outcomes.raised(call.call, error)
        return outcome
