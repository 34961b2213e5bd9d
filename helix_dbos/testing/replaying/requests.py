"""Comparing today's request with the digests of the recorded one."""

from collections.abc import Sequence

from helix_dbos.errors import HelixError
from helix_dbos.messages import GUARDED_REQUEST, Message
from helix_dbos.models import ModelRequest, ToolSpec
from helix_dbos.runtime.agents import Toolbox
from helix_dbos.runtime.features.authors import with_author
from helix_dbos.runtime.features.guards.requests import guarded_request
from helix_dbos.runtime.features.toolset_instructions import with_toolsets
from helix_dbos.runtime.run.user_code import call_typed, copy_message
from helix_dbos.session.compacted import NOT_COMPACTED
from helix_dbos.session.fingerprints import DIGITS, fingerprint, of_guarding, of_tools
from helix_dbos.session.planners.compaction import View
from helix_dbos.testing.replaying.findings import Kind
from helix_dbos.testing.replaying.place import Place
from helix_dbos.testing.replaying.recording import AskedWith
from helix_dbos.values.json import clean_text

_OTHER_CONTEXT = "The session had another context then, and only its latest is stored."


async def todays_request(place: Place, toolbox: Toolbox, demand: Message | None = None) -> ModelRequest:
    """The request that today's agent would make, before its guards. It has messages only if a guard reads them."""
    agent = place.agent
    instructions = agent.definition.instructions
    if not isinstance(instructions, str):
        instructions = await place.ask("instructions", "instructions function", instructions)
        if not isinstance(instructions, str):
            place.differs("instructions", "The instructions function does not return text.")
    native = agent.completion if demand and agent.completion and agent.completion.native else None
    return ModelRequest(
        instructions=with_toolsets(clean_text(instructions), agent),
        messages=await _messages(place, demand) if place.guards.has("request") else [],
        tools=() if native else toolbox.specs,
        settings=agent.definition.model_settings,
        force_tool=agent.completion.tool.name if demand and agent.completion and not native else None,
        output_schema=native.tool.arguments.schema if native else None,
    )


async def _messages(place: Place, demand: Message | None) -> Sequence[Message]:
    history = place.session.history
    made = [one for one in place.recording.compactions if one.made_at <= history.end]
    view = View(history, made[-1] if made else NOT_COMPACTED)
    shown = [*view.compacted.head, *view.tail, *([demand] if demand else [])]
    messages = [with_author(one) if one.author else one for one in shown]
    if (choose := place.agent.definition.history) is None:
        return messages
    chosen = await call_typed("history function", place.agent.name, choose, list(map(copy_message, messages)))
    if not isinstance(chosen, Sequence) or not all(isinstance(message, Message) for message in chosen):
        raise HelixError(
            f"The history function of agent '{place.agent.name}' must return a list of messages."
        )
    return chosen


def compare_digests(place: Place, request: ModelRequest, toolbox: Toolbox, recorded: AskedWith) -> bool:
    """Return whether the instructions and tools are the recorded ones.

    A mismatch ends the replay, unless an earlier context of the session could explain it. Then this returns false.
    """
    agent = place.agent.definition
    other_context = recorded.context not in (None, fingerprint(place.session.context))
    found: list[tuple[Kind, str, bool]] = []
    if fingerprint(request.instructions) != recorded.instructions:
        today = (
            request.instructions if len(request.instructions) <= 200 else f"{request.instructions[:200]}..."
        )
        detail = f"The instructions are not those of the recording. They are now {today!r}."
        found.append(("instructions", detail, callable(agent.instructions)))
    if recorded.tools is not None and of_tools(toolbox.specs) != recorded.tools:
        found.append(("tools", _about_tools(toolbox.specs, recorded.tools), bool(agent._tools_function)))
    for kind, detail, reads_context in found:
        if not (reads_context and other_context):
            place.differs(kind, detail)
        place.cannot_check(_OTHER_CONTEXT)
    return not found


def _about_tools(tools: Sequence[ToolSpec], recorded: str) -> str:
    before = {recorded[start : start + DIGITS] for start in range(0, len(recorded), DIGITS)}
    if names := [f"'{tool.name}'" for tool in tools if of_tools([tool]) not in before]:
        return f"These tools are new, or have another description or schema: {', '.join(names)}."
    if len(tools) == len(before):
        return "The tools are the same, but in another order."
    left = ", ".join(f"'{tool.name}'" for tool in tools) or "none"
    return f"The recording had {len(before) - len(tools)} more. Those left are: {left}."


async def check_request_guards(place: Place, request: ModelRequest, reply: Message, *, compare: bool) -> None:
    """With `compare`, the recording says what its guards changed, and today's have to change the same."""
    try:
        guarded = await guarded_request(place.guards, request)
    except HelixError as error:
        place.differs("guard", f"The recorded request was sent. {error.message}")
    today = of_guarding(place.session.history.messages, request, guarded)
    recorded = reply.metadata.get(GUARDED_REQUEST)
    if not compare or today == recorded:
        return
    if today is None:
        place.differs("guard", "A request guard changed this request, and none does now.")
    then = "was sent as it was" if recorded is None else "was changed in another way"
    place.differs("guard", f"A request guard now changes this request, which {then}.")
