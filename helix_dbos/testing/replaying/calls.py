"""Putting a recorded call through the checks that today's tool would make. The tool itself never runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from helix_dbos.context import CallContext
from helix_dbos.errors import InvalidInputError, describe
from helix_dbos.handoffs import Handoff
from helix_dbos.messages import APPROVAL, CLIENT_TOOL, HANDOFF, OUTPUT, SYNTHETIC, Message, ToolCall
from helix_dbos.runtime.features.guards.outputs import REVISED
from helix_dbos.runtime.run.user_code import context_of, copy_json
from helix_dbos.runtime.tasks import call_user
from helix_dbos.session.planners.completion import FinishTool
from helix_dbos.session.planners.editing import check_editable
from helix_dbos.testing.replaying.place import Place
from helix_dbos.testing.replaying.recording import Recording
from helix_dbos.testing.replaying.replies import check_given_output, check_returned_output
from helix_dbos.tools import ClientTool, Tool
from helix_dbos.values.json import JsonObject


@dataclass(frozen=True, kw_only=True)
class RecordedCall:
    """What became of a call. It is read from messages as well as questions, since a fork copies only messages."""

    call: ToolCall
    result: Message | None
    cause: str | None
    """Why the runtime wrote the result, if it did."""
    asked_approval: bool
    asked_client: bool
    edit: JsonObject
    checked: bool
    """Whether the recorded run got as far as checking this call. Its step may have ended or paused first."""

    @staticmethod
    def of(recording: Recording, call: ToolCall) -> "RecordedCall":
        result = recording.results.get(call.tool_call_id)
        question = recording.questions.get(call.tool_call_id)
        notes = result.metadata if result else {}
        synthetic, kind = notes.get(SYNTHETIC, {}), question and question.kind
        cause = synthetic.get("kind")
        timed_out = cause == "timeout" and result is not None and "waiting for approval" in result.text
        approval = kind == "approval" or APPROVAL in notes or timed_out
        client = kind == "client" or CLIENT_TOOL in notes
        approved = notes.get(APPROVAL, {}).get("arguments", {})
        changed = {name: value for name, value in approved.items() if call.arguments.get(name) != value}
        skipped = (
            result is None
            or cause == "outcome_unknown"
            or (cause == "not_executed" and not synthetic.get("started"))
        )
        return RecordedCall(
            call=call,
            result=result,
            cause=cause,
            asked_approval=approval,
            asked_client=client,
            edit=(question and question.answer and question.answer.arguments) or changed,
            checked=not skipped or approval or client or call.tool_call_id in recording.begun,
        )

    @property
    def succeeded(self) -> bool:
        return self.result is not None and not self.result.tool_result.failed


async def check_call(
    place: Place,
    recorded: RecordedCall,
    tool: Tool | None,
    states: Sequence[JsonObject],
    state_after: JsonObject,
) -> None:
    """Check a recorded call against today's tool. `states` are the states that the call may have begun from."""
    call, refused = recorded.call, recorded.cause == "invalid_call"
    if call.problem is not None or not recorded.checked:
        return
    if tool is None:
        if not refused:
            place.differs("tools", f"The recording calls '{call.tool_name}', and there is no such tool now.")
        return
    try:
        arguments = _loaded(tool, call.arguments)
    except InvalidInputError as error:
        if not refused:
            place.differs(
                "arguments", f"Tool '{tool.name}' no longer takes {call.arguments}. {error.message}"
            )
        return
    if refused:
        place.differs("arguments", f"Tool '{tool.name}' now takes {call.arguments}, which was refused.")
    await _check_approval(place, recorded, tool, arguments, states)
    _check_edit(place, recorded, tool)
    _check_kind(place, recorded, tool)
    if recorded.result is not None:
        await _check_result(place, recorded, recorded.result, tool, arguments, state_after)


def _loaded(tool: Tool, arguments: JsonObject) -> Any:
    load = tool.output_of if isinstance(tool, FinishTool) else tool.arguments.load
    return load(copy_json(arguments))


async def _check_approval(
    place: Place, recorded: RecordedCall, tool: Tool, arguments: Any, states: Sequence[JsonObject]
) -> None:
    try:
        needed = {await _needs_approval(place, recorded.call, tool, arguments, state) for state in states}
    except Exception as error:
        if recorded.result is not None and recorded.result.tool_result.result == {"error": describe(error)}:
            return
        place.differs("approval", f"The requires_approval of tool '{tool.name}' raises {describe(error)}")
    if len(needed) > 1:
        place.cannot_check(
            f"Whether '{tool.name}' needs approval depends on what an earlier call of the same reply wrote, "
            "and the state is stored only for whole steps."
        )
    elif needed != {recorded.asked_approval}:
        change = (
            "needed approval, and would now run without" if recorded.asked_approval else "now needs approval"
        )
        place.differs("approval", f"The call of '{tool.name}' with {recorded.call.arguments} {change}.")


async def _needs_approval(
    place: Place, call: ToolCall, tool: Tool, arguments: Any, state: JsonObject
) -> bool:
    if isinstance(predicate := tool.requires_approval, bool):
        return predicate
    named = {"tool_call_id": call.tool_call_id, "tool_name": call.tool_name}
    loaded = tool.arguments.dump(arguments, "arguments")
    context = context_of(
        CallContext, place.session, place.agent.state, place.deps, state, **named, arguments=loaded
    )
    return bool(await call_user(predicate, context))


def _check_edit(place: Place, recorded: RecordedCall, tool: Tool) -> None:
    if not recorded.edit:
        return
    try:
        check_editable(tool.name, tool.editable, recorded.edit)
        _loaded(tool, recorded.call.arguments | recorded.edit)
    except InvalidInputError as error:
        place.differs("approval", f"The approver's edit {recorded.edit} would be refused. {error.message}")


def _check_kind(place: Place, recorded: RecordedCall, tool: Tool) -> None:
    if recorded.asked_client != isinstance(tool, ClientTool) and (
        recorded.asked_client or recorded.cause is None
    ):
        then, now = ("client", "server") if recorded.asked_client else ("server", "client")
        place.differs("tools", f"Tool '{tool.name}' was run by the {then}, and would be run by the {now}.")
    if recorded.result is None or not recorded.succeeded:
        return
    notes = recorded.result.metadata
    if tool.finishes != (OUTPUT in notes):
        place.differs(
            "tools", f"Tool '{tool.name}' {'now' if tool.finishes else 'no longer'} finishes the run."
        )
    if notes.get(HANDOFF) != (tool.agent_name if isinstance(tool, Handoff) else None):
        place.differs("tools", f"Tool '{tool.name}' does not hand the session over as it did.")


async def _check_result(
    place: Place, recorded: RecordedCall, result: Message, tool: Tool, arguments: Any, state_after: JsonObject
) -> None:
    if isinstance(tool, FinishTool):
        await check_given_output(place, recorded.call, arguments, result)
    elif OUTPUT in result.metadata:
        await check_returned_output(place, result, state_after)
    elif recorded.cause == REVISED and not place.guards.has("output"):
        place.differs(
            "guard", f"An output guard sent the result of '{tool.name}' back, and there is none now."
        )
    elif isinstance(tool, ClientTool) and tool.output and recorded.succeeded:
        try:
            tool.output.load(
                copy_json(place.recording.whole_results.get(result.id, result.tool_result.result))
            )
        except InvalidInputError as error:
            place.differs("tools", f"The client's result for '{tool.name}' would be refused. {error.message}")
