"""Putting recorded replies, outputs and refusals to today's guards and output type."""

from helix_dbos.errors import HelixError
from helix_dbos.messages import OUTPUT, REVISIONS, REWRITTEN, SYNTHETIC, Message, ToolCall
from helix_dbos.models import ModelRequest
from helix_dbos.runtime.features.guards.chain import REFUSED, Revision
from helix_dbos.runtime.features.guards.outputs import REVISED, guarded_output
from helix_dbos.runtime.features.guards.replies import guarded_reply
from helix_dbos.runtime.features.guards.requests import guarded_request
from helix_dbos.session import outcomes
from helix_dbos.session.planners.completion import conclusion
from helix_dbos.testing.replaying.place import Place
from helix_dbos.testing.replaying.recording import Failure
from helix_dbos.values.json import Json, JsonObject

_ONLY_AS_CHANGED = (
    "A guard changed it, and only the changed one is stored. Today's guards change that again, which the same "
    "guards might do too."
)


async def check_reply_guards(place: Place, reply: Message, *, forced: bool) -> None:
    guards = place.guards
    if not (guards.has("reply") or guards.has("output")):
        if reply.metadata.keys() & {REVISIONS, REWRITTEN}:
            place.differs(
                "guard", "A guard changed this reply or sent one back, and there is no such guard now."
            )
        return
    try:
        passed = await guarded_reply(guards, reply, forced=forced)
    except Revision as revision:
        place.differs("guard", f"{revision.guard} now sends this reply back: {revision.feedback}")
    except HelixError as error:
        place.differs("guard", f"The recorded reply passed. {error.message}")
    if passed.parts != reply.parts and REWRITTEN in reply.metadata:
        place.cannot_check(_ONLY_AS_CHANGED)
    elif passed.parts != reply.parts:
        place.differs("guard", f"A guard now changes this reply. Its text would be {passed.text[:200]!r}.")


def check_ending(place: Place, reply: Message, *, forced: bool) -> None:
    """Check that a reply with no calls ends its turn as it did, and with the same output."""
    position, run = place.session.history.end, place.recording.runs.get(reply.run_id or "")
    ending = conclusion([reply], place.agent.completion, forced=forced)
    if run is None or run.status != "completed" or run.reply_position != position:
        return
    if ending is None:
        place.differs("output", "This reply ended the turn, and is now no output of the agent's output_type.")
    if ending.output != run.output:
        place.differs("output", f"The output was {run.output!r}, and would be {ending.output!r}.")


async def check_given_output(place: Place, call: ToolCall, output: Json, result: Message) -> None:
    """Check an output given to `__finish__`. The call has it as it was before any guard, so all can be compared."""
    if OUTPUT in result.metadata:
        recorded = f"accepted as {result.tool_result.result!r}"
    elif result.metadata.get(SYNTHETIC, {}).get("kind") == REVISED:
        recorded = "sent back"
    elif result.parts[0] == outcomes.withheld(call).message.parts[0]:
        recorded = "stopped"
    else:
        return
    try:
        passed = await guarded_output(place.guards, output)
    except Revision as revision:
        # Once the model has had all its revisions, one more stops the run.
        same, today = OUTPUT not in result.metadata, f"sent back: {revision.feedback}"
    except HelixError as error:
        same, today = recorded == "stopped", f"stopped: {error.message}"
    else:
        same = OUTPUT in result.metadata and passed == result.tool_result.result
        today = f"accepted as {passed!r}."
    if not same:
        by_guard = place.guards.has("output") or REWRITTEN in result.metadata or OUTPUT not in result.metadata
        place.differs("guard" if by_guard else "output", f"The output was {recorded}, and is now {today}")


async def check_returned_output(place: Place, result: Message, state: JsonObject) -> None:
    """Check a finishing tool's result, which is stored only as the guards left it."""
    output, completion = result.tool_result.result, place.agent.completion
    try:
        if completion is not None:
            completion.tool.normalized(output)
    except HelixError as error:
        place.differs("output", error.message)
    if REWRITTEN in result.metadata and not place.guards.has("output"):
        place.differs("guard", "An output guard changed this output, and there is none now.")
    try:
        passed = await guarded_output(place.guards, output, state)
    except Revision as revision:
        place.differs("guard", f"{revision.guard} now sends this output back: {revision.feedback}")
    except HelixError as error:
        place.differs("guard", f"The recorded output passed. {error.message}")
    if passed != output and REWRITTEN in result.metadata:
        place.cannot_check(_ONLY_AS_CHANGED)
    elif passed != output:
        place.differs("guard", f"The output was {output!r}, and a guard now makes it {passed!r}.")


async def check_refusal(place: Place, request: ModelRequest, failure: Failure) -> None:
    """A guard failed the recorded run here. A request can be made again, but a refused reply was never stored."""
    if not failure.message.startswith("The request guard"):
        if not (place.guards.has("reply") or place.guards.has("output")):
            place.differs("guard", f"There is no such guard now. {failure.message}")
        place.cannot_check(f"What a guard refused is not stored. {failure.message}")
        return
    try:
        await guarded_request(place.guards, request)
    except HelixError as error:
        if error.code != REFUSED:
            place.differs("guard", f"The recorded request was refused. {error.message}")
    else:
        place.differs("guard", f"This request now passes. In the recording: {failure.message}")
