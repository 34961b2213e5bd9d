"""The checks before a call runs: any stored answer, its arguments, its approval, and the `before_call` stage."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from helix_dbos.context import CallContext
from helix_dbos.errors import InvalidInputError
from helix_dbos.runtime.calls.executor import Finished, Result, ToolExecutor, Waiting
from helix_dbos.runtime.calls.open_call import OpenCall
from helix_dbos.runtime.calls.waits import begin_any_wait, go_on_waiting
from helix_dbos.runtime.tasks import call_user
from helix_dbos.session import outcomes
from helix_dbos.session.model import Question
from helix_dbos.session.outcomes import Outcome
from helix_dbos.session.planners.editing import check_editable
from helix_dbos.tools import Tool


async def check_and_run(call: OpenCall, tool: Tool, executor: ToolExecutor[Any]) -> Result:
    """Run a call, unless a check gives it an outcome or makes it wait for an answer."""
    if wait := call.scope.session.wait_of(call.call):
        return await go_on_waiting(call, wait)
    if settled := _answered(call):
        return Finished(executor.check_answer(call, tool, settled))
    if call.call.problem is not None:
        return Finished(outcomes.invalid(call.call, call.call.problem))
    edit = call.question.edit if call.question else {}
    try:
        check_editable(tool.name, tool.editable, edit)
        arguments = executor.load_arguments(call, tool)
    except InvalidInputError as error:
        if call.question and edit and not call.earlier_starts:
            # The approver's edit is invalid, so ask again. It was accepted by a process that had only the edit's
            # schema, or before a deploy changed the tool.
            again = replace(
                _approval(call, tool), arguments=call.question.arguments, edit_error=error.message
            )
            return Waiting([again])
        return Finished(_unusable(call, error.message))

    match await _needs_approval(call, tool, arguments):
        case True:
            return Waiting([_approval(call, tool)])
        case Outcome() as failure:
            return Finished(failure)
    if not executor.is_under_way(call):
        refusal = executor.refuse_restart(call, tool) or await _before_call(call)
        if refusal is not None:
            return Finished(refusal)
    return await begin_any_wait(call, await executor.run(call, tool, arguments))


def without_tool(call: OpenCall, tool_names: Iterable[str]) -> Outcome:
    """The outcome of a call whose tool does not exist, or no longer does."""
    if settled := _answered(call):
        return settled
    if call.call.problem is not None:
        return outcomes.invalid(call.call, call.call.problem)
    return _unusable(call, f"There is no such tool. The tools are: {', '.join(tool_names) or 'none'}.")


def _approval(call: OpenCall, tool: Tool) -> Question:
    return replace(call.ask("approval", tool.approval_timeout), edit_schema=tool._edit_schema)


def _answered(call: OpenCall) -> Outcome | None:
    question = call.scope.session.question_of(call.call)
    return outcomes.answered(call.call, question) if question else None


def _unusable(call: OpenCall, problem: str) -> Outcome:
    if call.earlier_starts:  # It was in flight when a deploy changed the tool.
        return outcomes.outcome_unknown(call.call)
    return outcomes.invalid(call.call, problem)


async def _needs_approval(call: OpenCall, tool: Tool, arguments: Any) -> bool | Outcome:
    if call.approval is not None or call.scope.session.starts_of(call.call):
        return False
    if isinstance(predicate := tool.requires_approval, bool):
        return predicate

    async def decide() -> bool:
        # The predicate sees what the tool would get: "1000" as a number, and defaults filled in.
        loaded = tool.arguments.dump(arguments, "arguments")
        return bool(
            await call_user(predicate, call.scope.call_context(CallContext, call.info, arguments=loaded))
        )

    return await call.attempt(decide)


async def _before_call(call: OpenCall) -> Outcome | None:
    async def run_stage() -> None:
        for stage in call.scope.stages.before_call:
            await stage(call.info)

    return await call.attempt(run_stage) if call.scope.stages.before_call else None
