"""One step: a reply and its tools. It works from where the session stands, so running it twice is harmless."""

from datetime import UTC, datetime

from helix_dbos.context import RunContext
from helix_dbos.errors import HelixError, InvalidInputError, StateSizeExceededError
from helix_dbos.hooks import AfterModel, AgentComplete, StateChange
from helix_dbos.limits import Usage
from helix_dbos.messages import Message
from helix_dbos.runtime.agents import Toolbox
from helix_dbos.runtime.calls.dispatch import Waves, begin_at_once
from helix_dbos.runtime.calls.recorder import stage_held
from helix_dbos.runtime.features import companions
from helix_dbos.runtime.run.scope import Scope, private
from helix_dbos.runtime.steps.model_call import ask_model
from helix_dbos.session import outcomes as rows
from helix_dbos.session.commits import Ending, append_messages, commit_state
from helix_dbos.session.model import Question, reply_position
from helix_dbos.session.planners.closing import close_step, rebased_writes, rewind_line
from helix_dbos.session.planners.completion import conclusion, demand_due, usage_overrun
from helix_dbos.session.sizes import ALWAYS_FITS_BYTES
from helix_dbos.store.stream_log import Line, line
from helix_dbos.values.json import JsonObject, dumps
from helix_dbos.values.patches import apply, changed_keys, diff


class WritesRefused(Exception):
    """The state that a step's writes fold to cannot be stored."""

    def __init__(self, error: HelixError) -> None:
        self.error = error


async def begin(scope: Scope) -> None:
    """What a process does once, as it takes a run up."""
    session = scope.session
    if session.id in session.progress.unfinished:
        scope.journal.push(rewind_line(session))
    await scope.known.prepare()
    if not session.state_checked:
        await _save_state(scope, "state", scope.known.upgraded(session.id, session.state))
        session.state_checked = True
    if not scope.recovered and (event := await scope.fire("on_agent_start", RunContext)):
        await _save_state(scope, "state", _state_after(scope, event))
    await scope.announce_messages()


async def take_step(scope: Scope) -> Ending | None:
    """Advance the run by one reply and its tools. Returns the ending that was committed, if any."""
    session = scope.session
    if not session.open_calls() and (done := _conclusion(scope, session.messages)):
        return await _complete(scope, done)
    toolbox = await scope.known.toolbox(session.open_calls())
    begun: list[str] = []
    if not session.open_calls():
        ending, begun = await _reply(scope, toolbox)
        if ending or not session.open_calls() or (not begun and scope.runtime.winding_down):
            return ending
    if questions := await Waves(scope, toolbox, begun).run():
        return await _pause(scope, questions)
    return await _commit_step(scope)


def _conclusion(scope: Scope, latest: list[Message], *, forced: bool = False) -> Ending | None:
    return conclusion(latest, scope.known.completion, forced=forced or scope.session.progress.forced > 0)


def _check_usage(scope: Scope, more: Usage) -> None:
    if overrun := usage_overrun(scope.agent.usage_limits, scope.journal.usage + more):
        raise overrun


async def _reply(scope: Scope, toolbox: Toolbox) -> tuple[Ending | None, list[str]]:
    """Ask the model and commit its reply. Returns any ending, and the calls whose start marks went with it."""
    session, agent = scope.session, scope.agent
    demand = demand_due(agent, scope.known.completion, session.messages[-1], session.progress)
    if agent.companions:
        await companions.deliver_notices(scope)
    _check_usage(scope, Usage(requests=1))
    reply = await ask_model(scope, toolbox, demand)
    usage, progress = Usage.from_json(reply.metadata["usage"]), session.progress
    step = progress.step + 1
    overrun = usage_overrun(agent.usage_limits, scope.journal.usage + usage)
    # With no hook to run in between, what follows the reply rides in its commit.
    direct = agent.hooks is None and overrun is None
    ending = _conclusion(scope, [reply], forced=demand is not None) if direct else None
    begun = begin_at_once(reply.calls, toolbox) if direct and not scope.runtime.winding_down else []
    lines = [line("reply_committed", step, messageId=reply.id, usage=reply.metadata["usage"])]
    lines += [rows.start_line(call, step) for call in reply.calls] or [line("step_committed", step)]
    counters = {"step": step, "turn_steps": progress.turn_steps + 1, "forced": progress.forced + bool(demand)}
    messages = [demand, reply] if demand else [reply]
    try:
        await scope.journal.commit(
            append_messages("reply", messages, lines=lines, counters=counters, ending=ending, marks=begun)
        )
    finally:
        if session.progress.step == step:
            scope.text_so_far.clear()
    await scope.fire("after_model", AfterModel, message=reply, usage=usage)
    await scope.announce_messages()
    if overrun:
        raise overrun
    return ending, begun


async def _commit_step(scope: Scope) -> Ending | None:
    session = scope.session
    conflicts: list[str] = []
    try:
        closing = close_step(session, conflicts=conflicts)
        ending = _conclusion(scope, closing.messages) if scope.agent.hooks is None else None
        if ending and len(dumps(ending.output)) > (
            scope.runtime.settings.limits.max_state_bytes or ALWAYS_FITS_BYTES
        ):
            ending = None  # It gets a commit of its own, so that refusing it cannot undo the step.
        await scope.journal.commit(
            closing.commit(
                "step",
                list(session.staged),
                counters={"cursors": {}, "unfinished": {}},
                settle=list(session.questions),
                ending=ending,
            )
        )
    except (StateSizeExceededError, InvalidInputError) as error:
        raise WritesRefused(error) from error
    for path in conflicts:
        scope.log.warning(
            "Parallel calls set state%s differently; the later call wins.", path.replace("/", ".")
        )
    await announce_changes(scope, closing.changes)
    await scope.announce_messages()
    return ending


async def _pause(scope: Scope, questions: list[Question]) -> Ending:
    await stage_held(scope)
    step, now = scope.session.progress.step, datetime.now(UTC)
    questions = [question.asked_at(now) for question in questions]
    lines = [_request_line(question, step) for question in questions]
    ending = Ending("paused")
    await scope.journal.commit(
        commit_state("paused", scope.session, ask=questions, lines=lines, ending=ending)
    )
    return ending


def _request_line(question: Question, step: int) -> Line:
    kind = "tool_approval_request" if question.kind == "approval" else "client_tool_request"
    lifted = {"parentToolCallId": question.via[0]} if question.via else {}
    return line(
        kind,
        step,
        toolCallId=question.call_id,
        toolName=question.tool_name,
        arguments=question.arguments,
        **lifted,
    )


async def _complete(scope: Scope, ending: Ending) -> Ending:
    output, usage = private(ending.output), scope.journal.usage
    event = await scope.fire(
        "on_agent_complete", AgentComplete, text=reply_text(scope), output=output, usage=usage
    )
    await _save_state(
        scope, "completed", _state_after(scope, event) if event else scope.session.state, ending
    )
    return ending


def reply_text(scope: Scope) -> str:
    """The text of the turn's latest reply."""
    position = reply_position(scope.session.messages, [])
    return "" if position is None else scope.session.messages[position].text


def _state_after(scope: Scope, event: RunContext) -> JsonObject:
    state: JsonObject = apply(scope.session.state, event._draft.writes())
    return state


async def _save_state(scope: Scope, kind: str, state: JsonObject, ending: Ending | None = None) -> None:
    session = scope.session
    changes = [] if state is session.state else diff(session.state, state)
    if changes or ending:
        lines = [line("state_patch", session.progress.step, patches=changes)] if changes else []
        rewrites = rebased_writes(session, session.open_calls(), session.state, state)
        await scope.journal.commit(
            commit_state(kind, session, state, lines=lines, rewrites=rewrites, ending=ending)
        )


async def announce_changes(scope: Scope, changes: list[JsonObject]) -> None:
    if changes and scope.hook("on_state_change"):
        await scope.fire(
            "on_state_change", StateChange, patches=private(changes), changed_keys=changed_keys(changes)
        )
