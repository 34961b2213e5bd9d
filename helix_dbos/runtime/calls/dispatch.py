"""Running a reply's calls: in waves of parallel calls, each wave from the state that the earlier ones left."""

import asyncio
from collections.abc import Sequence

from helix_dbos.messages import OUTPUT, ToolCall
from helix_dbos.runtime.agents import Toolbox
from helix_dbos.runtime.calls.call import CallRun
from helix_dbos.runtime.calls.recorder import Recorder
from helix_dbos.runtime.run.scope import Scope
from helix_dbos.runtime.tasks import cancel_all
from helix_dbos.session.model import Question
from helix_dbos.session.planners.closing import folded_state
from helix_dbos.tools import FunctionTool

_CANCEL_GRACE_SECONDS = 0.25


def plan_waves(calls: Sequence[ToolCall], toolbox: Toolbox) -> list[list[ToolCall]]:
    """Group calls. A sequential call is a wave of its own, and so is a finishing one, after all the rest."""
    waves: list[list[ToolCall]] = [[]]
    last: list[list[ToolCall]] = []
    for call in calls:
        tool = toolbox.by_name.get(call.tool_name)
        if tool is not None and tool.finishes:
            last.append([call])
        elif tool is not None and tool.sequential:
            waves += [[call], []]
        else:
            waves[-1].append(call)
    return [wave for wave in waves if wave] + last


def begin_at_once(calls: Sequence[ToolCall], toolbox: Toolbox) -> list[str]:
    """The calls that nothing can hold back once their reply is stored."""
    return [
        call.tool_call_id
        for wave in plan_waves(calls, toolbox)[:1]
        for call in wave
        if isinstance(tool := toolbox.by_name.get(call.tool_name), FunctionTool)
        and tool.requires_approval is False
        and call.problem is None
    ]


class Waves:
    """The open step's calls. Those in `begun` have start marks that this process has just stored."""

    def __init__(self, scope: Scope, toolbox: Toolbox, begun: Sequence[str]) -> None:
        self._scope = scope
        self._toolbox = toolbox
        self._begun = begun

    async def run(self) -> list[Question]:
        """Run every call that can run, and return what must be asked before the rest can."""
        session = self._scope.session
        waves = plan_waves(session.open_calls(), self._toolbox)
        recorder = Recorder(self._scope, sum(not self._has_result(call) for wave in waves for call in wave))
        try:
            for index, wave in enumerate(waves):
                state = folded_state(session, before_wave=index)
                runs = [
                    CallRun(
                        self._scope,
                        recorder,
                        call,
                        self._toolbox,
                        index,
                        state,
                        call.tool_call_id in self._begun,
                    )
                    for call in wave
                    if not self._has_result(call)
                ]
                questions = await self._together(runs, finished=self._has_output())
                if failure := next((run.hook_failure for run in runs if run.hook_failure), None):
                    raise failure
                if questions:
                    return questions
            return []
        finally:
            recorder.close()

    def _has_result(self, call: ToolCall) -> bool:
        staged = self._scope.session.staged.get(call.tool_call_id)
        return staged is not None and staged.result is not None

    def _has_output(self) -> bool:
        results = (staged.result for staged in self._scope.session.staged.values())
        return any(result and result.metadata.get(OUTPUT) for result in results)

    async def _together(self, runs: list[CallRun], *, finished: bool) -> list[Question]:
        if not runs:
            return []
        tasks = [asyncio.create_task(run.skip() if finished else run.run()) for run in runs]
        gathered = asyncio.gather(*tasks)
        try:
            # Shielded, so that a tool which ignores its cancellation cannot hold a stop up.
            return [question for asked in await asyncio.shield(gathered) for question in asked]
        except BaseException:
            gathered.add_done_callback(lambda done: done.cancelled() or done.exception())
            await cancel_all(tasks, grace=_CANCEL_GRACE_SECONDS)
            raise
