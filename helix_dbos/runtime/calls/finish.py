"""`__finish__`, whose arguments are the run's output."""

from helix_dbos.messages import OUTPUT
from helix_dbos.runtime.calls.executor import Finished, Result, ToolExecutor
from helix_dbos.runtime.calls.open_call import OpenCall
from helix_dbos.runtime.run.user_code import copy_json
from helix_dbos.session import outcomes
from helix_dbos.session.planners.completion import FinishTool
from helix_dbos.tools import Tool
from helix_dbos.values.json import Json


class FinishExecutor(ToolExecutor[FinishTool]):
    def handles(self, tool: Tool) -> bool:
        return isinstance(tool, FinishTool)

    def load_arguments(self, call: OpenCall, tool: FinishTool) -> Json:
        return tool.output_of(copy_json(call.call.arguments))

    async def run(self, call: OpenCall, tool: FinishTool, arguments: Json) -> Result:
        return Finished(outcomes.succeeded(call.call, arguments, metadata={OUTPUT: True}))
