"""Running a reply's calls: in groups of parallel calls, each group from the state that the earlier ones left."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from helix_dbos.errors import HelixError, InvalidInputError, RunSupersededError
from helix_dbos.messages import OUTPUT, ToolCall
from helix_dbos.runtime import tracing
from helix_dbos.runtime.agents import Toolbox
from helix_dbos.runtime.calls.checks import check_and_run, without_tool
from helix_dbos.runtime.calls.executor import Finished, Result, Stored, ToolExecutor, Waiting
from helix_dbos.runtime.calls.open_call import OpenCall
from helix_dbos.runtime.calls.recorder import Recorder, stage_held_results
from helix_dbos.runtime.run.scope import RunFailure, Scope
from helix_dbos.runtime.run.stages import CallInfo
from helix_dbos.runtime.tasks import cancel_all
from helix_dbos.session import outcomes
from helix_dbos.session.model import Question
from helix_dbos.session.planners.steps import parallel_groups
from helix_dbos.session.planners.writes import GroupStates
from helix_dbos.tools import Tool
from helix_dbos.values.json import dumps

_CANCEL_GRACE_SECONDS = 0.25
_FEWEST_AT_ONCE, _MOST_AT_ONCE = 4, 32
_STATE_BYTES_AT_ONCE = 10_000_000
"""The most bytes of JSON in all the running calls' copies of the state. As pydantic models, that is about 130 MB."""


class Dispatcher:
    """Runs the calls of one step, and stores their results."""

    def __init__(self, scope: Scope, toolbox: Toolbox, executors: Sequence[ToolExecutor[Any]]) -> None:
        self._scope = scope
        self._tools = toolbox.by_name
        self._executors = executors
        self._failures: list[HelixError | RunFailure] = []

    def ready_to_start(self, calls: Sequence[ToolCall]) -> list[str]:
        """The ids of the calls that will start as soon as the reply is stored, so their marks can go in its commit."""
        return [
            call.tool_call_id
            for group in parallel_groups(calls, self._tools)[:1]
            for call in group[: self._parallelism(len(group))]
            if (tool := self._tools.get(call.tool_name)) and self._executor_of(tool).starts_with_reply
            if tool.requires_approval is False and call.problem is None
        ]

    async def run_calls(self, marked: Sequence[str]) -> list[Question]:
        """Run every open call that can run. Return the questions that must be answered before the rest can.

        `marked` has the ids of the calls whose start marks this process has just stored with the reply.
        """
        scope, session, already_marked = self._scope, self._scope.session, set(marked)
        calls = session.open_calls()
        recorder = Recorder(scope, sum(session.result_of(call) is None for call in calls))
        states = GroupStates(session)
        finished = any(map(self._finishes_run, calls))
        try:
            for number, group in enumerate(parallel_groups(calls, self._tools)):
                state = states.before(number)
                due = (
                    CallInfo(session.as_edited(call), self._tools.get(call.tool_name), state)
                    for call in group
                )
                waiting = deque(
                    OpenCall(scope, recorder, info, number, marked=info.call.tool_call_id in already_marked)
                    for info in due
                    if session.result_of(info.call) is None
                )
                to_run = [call.call for call in waiting]
                questions = await self._run_bounded(waiting, self._skip if finished else self._run)
                if self._failures:
                    raise self._failures[0]
                if waiting:
                    await stage_held_results(scope)
                    raise RunSupersededError("This process is closing, so another will run the other calls.")
                if questions:
                    return questions
                states.add(to_run)
                finished = finished or any(map(self._finishes_run, to_run))
            return []
        finally:
            recorder.close()

    def _parallelism(self, calls: int) -> int:
        """How many of these calls may run together. Each may copy the state, so a large one allows fewer."""
        if bound := self._scope.settings.max_parallel_calls:
            return min(calls, bound)
        if calls <= _FEWEST_AT_ONCE:
            return calls
        copies = _STATE_BYTES_AT_ONCE // len(dumps(self._scope.session.state))
        return min(calls, max(copies, _FEWEST_AT_ONCE), _MOST_AT_ONCE)

    def _finishes_run(self, call: ToolCall) -> bool:
        result = self._scope.session.result_of(call)
        return bool(result and result.metadata.get(OUTPUT))

    async def _run_bounded(
        self, waiting: deque[OpenCall], run: Callable[[OpenCall], Coroutine[Any, Any, list[Question]]]
    ) -> list[Question]:
        """Start calls in order, a bounded number at once, and wait for them.

        Once the run is going to fail or the process is closing, no further call replaces one that ends. The calls
        that never started are left in `waiting`.
        """
        running: set[asyncio.Task[list[Question]]] = set()
        ended: asyncio.Queue[asyncio.Task[list[Question]]] = asyncio.Queue()
        begun = []

        def begin_next() -> None:
            task = asyncio.create_task(run(waiting.popleft()))
            task.add_done_callback(ended.put_nowait)
            # Read any exception, so that asyncio does not log it as never retrieved.
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
            running.add(task)
            begun.append(task)

        try:
            for _ in range(self._parallelism(len(waiting))):
                begin_next()
            while running:
                running.remove(task := await ended.get())
                task.result()
                if waiting and not self._failures and not self._scope.winding_down.is_set():
                    begin_next()
        except BaseException:
            # The wait is bounded, so that a tool which ignores its cancellation cannot hold a stop up.
            await cancel_all(running, grace=_CANCEL_GRACE_SECONDS)
            raise
        return [question for task in begun for question in task.result()]

    async def _skip(self, call: OpenCall) -> list[Question]:
        outcome = outcomes.not_executed(call.call, "another call had already finished the run")
        await call.recorder.record(call.place, outcome)
        return []

    async def _run(self, call: OpenCall) -> list[Question]:
        """Run a call and store its result, or return the questions that must be answered first."""
        name, content = call.call.tool_name, self._scope.settings.trace_content
        attributes = {"gen_ai.tool.name": name, "gen_ai.tool.call.id": call.call.tool_call_id}
        with tracing.span("execute_tool", name, attributes, content=content) as span:
            span.content("gen_ai.tool.call.arguments", lambda: call.call.arguments)
            match await self._execute(call):
                case Waiting(questions):
                    return questions
                case Finished(outcome):
                    outcome = await call.recorder.record(call.place, outcome)
                case Stored(outcome):
                    pass
            span.content("gen_ai.tool.call.result", lambda: outcome.message.tool_result.result)
            if outcome.error is not None:
                span.fail(outcome.error)
        try:
            for stage in self._scope.stages.after_call:
                await stage(call.info, outcome)
        except (HelixError, RunFailure) as failure:
            self._failures.append(failure)
        return []

    async def _execute(self, call: OpenCall) -> Result:
        if (tool := call.info.tool) is None:
            return Finished(without_tool(call, self._tools))
        return await check_and_run(call, tool, self._executor_of(tool))

    def _executor_of(self, tool: Tool) -> ToolExecutor[Any]:
        for executor in self._executors:
            if executor.handles(tool):
                return executor
        raise InvalidInputError(f"Tool '{tool.name}' is a {type(tool).__name__}, which nothing here can run.")
