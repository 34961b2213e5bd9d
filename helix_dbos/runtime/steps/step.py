"""One step: a model's reply and its tool calls.

A step reads what is left to do from the session, so it is safe to run again after a crash.
"""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from helix_dbos.errors import InvalidInputError, StateSizeExceededError
from helix_dbos.limits import Usage
from helix_dbos.messages import Message
from helix_dbos.runtime.agents import Toolbox
from helix_dbos.runtime.calls.dispatch import Dispatcher
from helix_dbos.runtime.calls.executor import ToolExecutor
from helix_dbos.runtime.calls.recorder import stage_held_results
from helix_dbos.runtime.run.scope import RunFailure, Scope
from helix_dbos.runtime.run.stages import SentBack
from helix_dbos.runtime.steps.model_call import ask_model
from helix_dbos.session import stream
from helix_dbos.session.effects.base import Effect
from helix_dbos.session.effects.runs import EndRun
from helix_dbos.session.effects.staging import StartCalls
from helix_dbos.session.planners.closing import close_step
from helix_dbos.session.planners.completion import conclusion, demand_due
from helix_dbos.session.planners.opening import upgraded_state
from helix_dbos.session.planners.steps import pause_commit, reply_commit, results_commit, unchecked_reply
from helix_dbos.session.planners.writes import state_commit
from helix_dbos.session.sizes import ALWAYS_FITS_BYTES
from helix_dbos.values.json import dumps


async def begin_run(scope: Scope) -> None:
    """Prepare a run before its first step in this process, and again after a handoff."""
    session = scope.session
    if session.replying:
        scope.journal.push(stream.reply_rewound(session))
    await scope.agent.prepare()
    if not session.state_checked:
        upgrade = state_commit("state", session, upgraded_state(scope.agent.state, session.id, session.state))
        if upgrade.changes:
            await scope.journal.commit(upgrade)
        session.state_checked = True
    for stage in scope.stages.begin_run:
        await stage()
    if reply := unchecked_reply(session):
        await _check_reply(scope, reply)


async def take_step(scope: Scope, executors: Sequence[ToolExecutor[Any]]) -> None:
    """Advance the run by one reply and its tool calls, and complete it if the turn is finished."""
    session = scope.session
    if not _conclusion(scope, session.history.messages):
        await _reply_and_tools(scope, executors)
    if session.running and (ending := _conclusion(scope, session.history.messages)):
        await _complete(scope, ending)


async def _reply_and_tools(scope: Scope, executors: Sequence[ToolExecutor[Any]]) -> None:
    session = scope.session
    toolbox = await scope.agent.toolbox(session.open_calls())
    dispatcher = Dispatcher(scope, toolbox, executors)
    marked: list[str] = []
    if not session.open_calls():
        marked = await _get_reply(scope, toolbox, dispatcher)
        if not session.open_calls() or (not marked and scope.winding_down.is_set()):
            return
    if questions := await dispatcher.run_calls(marked):
        await stage_held_results(scope)
        await scope.journal.commit(pause_commit(session, questions, datetime.now(UTC)))
    else:
        await _commit_results(scope)


async def _get_reply(scope: Scope, toolbox: Toolbox, dispatcher: Dispatcher) -> list[str]:
    """Ask the model and commit its reply. Returns the ids of the calls whose start marks were in that commit."""
    session, stages = scope.session, scope.stages
    demand = demand_due(
        scope.agent.definition, scope.agent.completion, session.history.last, session.progress
    )
    for stage in stages.before_request:
        await stage(demand is not None)
    reply = await _accepted_reply(scope, toolbox, demand)

    overrun = scope.overrun(Usage.from_json(reply.metadata["usage"]))
    may_start = stages.calls_may_start_with_reply and not overrun and not scope.winding_down.is_set()
    marked = dispatcher.ready_to_start(reply.calls) if may_start else []
    effects: list[Effect] = [StartCalls(marked)]
    if stages.run_may_end_with_reply and not overrun:
        effects += filter(None, [_conclusion(scope, [reply], forced=demand is not None)])
    step_before = session.progress.step
    try:
        await scope.journal.commit(commit := reply_commit(session, reply, demand, *effects))
    finally:
        if session.progress.step > step_before:
            scope.text_so_far.clear()

    await _check_reply(scope, session.history.last)
    await scope.after_commit(commit)
    if overrun:
        raise overrun
    return marked


async def _accepted_reply(scope: Scope, toolbox: Toolbox, demand: Message | None) -> Message:
    """Ask the model until `screen_reply` accepts a reply. That stage limits how many it rejects."""
    while True:
        if overrun := scope.overrun(Usage(requests=1)):
            raise overrun
        with suppress(SentBack):
            return _with_notes(scope, toolbox.decoded(await ask_model(scope, toolbox, demand)))


def _with_notes(scope: Scope, reply: Message) -> Message:
    for stage in scope.stages.note_reply:
        reply.metadata.update(stage())  # Changing it in place is safe, as nothing else has it yet.
    return reply


async def _check_reply(scope: Scope, reply: Message) -> None:
    for stage in scope.stages.check_reply:
        await stage(reply)


async def _commit_results(scope: Scope) -> None:
    conflicts: list[str] = []
    try:
        closed = close_step(scope.session, conflicts=conflicts)
        ending = _conclusion(scope, closed.messages) if scope.stages.run_may_end_with_results else None
        # A large output gets a commit of its own, so that refusing it cannot undo the step.
        fits = ending and len(dumps(ending.output)) <= (
            scope.settings.limits.max_state_bytes or ALWAYS_FITS_BYTES
        )
        commit = results_commit(scope.session, closed, *([ending] if ending and fits else []))
        await scope.journal.commit(commit)
    except (StateSizeExceededError, InvalidInputError) as error:
        raise RunFailure(error, drop_writes=True) from error
    for path in conflicts:
        scope.log.warning(
            "Parallel calls both set state%s; the later call wins. If each write counts, make the tool sequential.",
            path.replace("/", "."),
        )
    await scope.after_commit(commit)


def _conclusion(scope: Scope, latest: Sequence[Message], *, forced: bool = False) -> EndRun | None:
    return conclusion(latest, scope.agent.completion, forced=forced or scope.session.progress.forced > 0)


async def _complete(scope: Scope, ending: EndRun) -> None:
    state = scope.session.state
    for stage in scope.stages.check_output:
        state = await stage(ending, state)
    await scope.journal.commit(state_commit("completed", scope.session, state, ending))
