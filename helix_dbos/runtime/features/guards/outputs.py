"""Output guards. An output is either a call's result or a reply's text, and is checked before that is stored."""

from dataclasses import replace

from helix_dbos.errors import HelixError, InvalidInputError
from helix_dbos.messages import OUTPUT, REWRITTEN, SYNTHETIC, Message, Part, Text
from helix_dbos.runtime.features.guards.chain import REFUSED, Chain, Revision
from helix_dbos.runtime.run.scope import RunFailure, Scope
from helix_dbos.runtime.run.stages import CallInfo
from helix_dbos.runtime.run.user_code import copy_json
from helix_dbos.session import outcomes
from helix_dbos.session.outcomes import Outcome
from helix_dbos.session.planners.completion import FinishTool, conclusion
from helix_dbos.values.json import Json, JsonObject, dumps, to_json_value
from helix_dbos.values.patches import apply

REVISED = "output_revised"


async def guarded_outcome(scope: Scope, chain: Chain, info: CallInfo, outcome: Outcome) -> Outcome:
    """The outcome of a call that would finish the run: its output as the guards leave it, or their feedback."""
    message, call = outcome.message, info.call
    if not message.metadata.get(OUTPUT):
        return outcome
    try:
        output = await guarded_output(chain, message.tool_result.result, apply(info.state, outcome.writes))
    except Revision as revision:
        revision.check_allowed(_revisions_so_far(scope))
        ran = (
            "The output"
            if isinstance(info.tool, FinishTool)
            else f"Tool '{call.tool_name}' ran, but its output"
        )
        return outcomes.synthetic(call, REVISED, f"{ran} was not accepted. {revision.feedback}")
    except HelixError as error:
        # `__finish__` has no effects, so once a broken guard is mended, a retry can put the same output to it.
        again = error.code != REFUSED and isinstance(info.tool, FinishTool)
        raise RunFailure(error, rerun=call.tool_call_id if again else None) from error
    parts = (replace(message.tool_result, result=output), *message.parts[1:])
    rewritten = {REWRITTEN: True} if output != message.tool_result.result else {}
    return replace(outcome, message=replace(message, parts=parts, metadata=message.metadata | rewritten))


def _revisions_so_far(scope: Scope) -> int:
    """The history is the record, so a crash does not reset the count. A retry is a new run, and does."""
    own = (message for message in scope.session.history.messages if message.run_id == scope.session.run_id)
    return sum(message.metadata.get(SYNTHETIC, {}).get("kind") == REVISED for message in own)


async def with_guarded_output(chain: Chain, reply: Message, *, forced: bool) -> Message:
    """A reply whose text, if that would end the run, is the output as the guards leave it."""
    completion = chain.agent.completion
    if not chain.has("output") or (ending := conclusion([reply], completion, forced=forced)) is None:
        return reply
    if completion is None:
        return _with_text(reply, await chain.run("output", reply.text, str, _taken_text))
    output = await guarded_output(chain, ending.output)
    if dumps(output) == dumps(ending.output):
        return reply
    return _with_text(reply, dumps({"result": output} if completion.tool.wrapped else output).decode())


async def guarded_output(chain: Chain, output: Json, state: JsonObject | None = None) -> Json:
    """Takes and returns an output as it is stored. The guards get it as the agent's `output_type`."""
    if (completion := chain.agent.completion) is None:
        return await chain.run("output", output, copy_json, _taken_json, state)
    tool = completion.tool

    def taken(before: Json, returned: object) -> Json:
        return tool.normalized(tool.output.store(returned, "output"))

    return await chain.run(
        "output", output, lambda stored: tool.output.restore(copy_json(stored)), taken, state
    )


def _taken_json(before: Json, returned: object) -> Json:
    return to_json_value(returned, "output", shown=True)


def _taken_text(before: str, returned: object) -> str:
    if not isinstance(returned, str):
        raise InvalidInputError(
            f"The agent has no output_type, so it must be text, not a {type(returned).__name__}."
        )
    return returned


def _with_text(reply: Message, text: str) -> Message:
    if text == reply.text:
        return reply
    others: list[Part] = [part for part in reply.parts if not isinstance(part, Text)]
    return replace(reply, parts=(*others, Text(text)))
