"""Companions: the tools through which a parent manages them, and the notices of their results."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from pydantic import Field

from helix_dbos.agent import Agent
from helix_dbos.context import ToolContext
from helix_dbos.errors import (
    AgentAlreadyRunningError,
    InvalidInputError,
    NotFoundError,
    StateSizeExceededError,
)
from helix_dbos.limits import Usage
from helix_dbos.messages import COMPANION, HIDDEN, Message, Text
from helix_dbos.results import RunResult
from helix_dbos.runtime.features.local_child import child_entry, too_deep
from helix_dbos.runtime.run.scope import Scope
from helix_dbos.runtime.tasks import through_outages
from helix_dbos.session.commits import append_messages
from helix_dbos.session.model import Session, Stop
from helix_dbos.session.planners.closing import child_id
from helix_dbos.session.sizes import excess
from helix_dbos.store import family
from helix_dbos.store.family import Companion
from helix_dbos.store.stream_log import line
from helix_dbos.tools import Tool, check_name, tool
from helix_dbos.values.json import JsonObject, dumps

_END_SECONDS = 5


def companion_tools(agent: Agent[Any, Any]) -> list[Tool]:
    """The six tools. Each is safe to run again after a crash."""
    if not agent.companions:
        return []
    kinds = "; ".join(
        f"'{kind.name}'" + (f" ({kind.description})" if kind.description else "") for kind in agent.companions
    )
    spawn = (
        "Start a named companion that works in the background and lasts across turns. Its result comes to "
        f"you in a notice. The agents are: {kinds}."
    )
    return [
        tool(spawn_companion, description=spawn, idempotent=True, sequential=True),
        *(tool(verb, idempotent=True, sequential=True) for verb in (message_companion, end_companion)),
        *(tool(verb, idempotent=True) for verb in (list_companions, check_companion, wait_for_companion)),
    ]


async def _all(scope: Scope) -> list[Companion]:
    """The companions that the history spawned. Any that a rewind has cut out of it are ended here."""
    found = await through_outages(partial(family.companions, scope.runtime.db, scope.session))
    spawned = _spawned(scope.session) if found else set()
    for companion in found:
        if companion.session_id not in spawned and not companion.dismissed:
            await _end(scope, companion)
    return [companion for companion in found if companion.session_id in spawned]


def _spawned(session: Session) -> set[str]:
    """The session id that each call of `spawn_companion` in the history gave, or would have."""
    return {
        child_id(replace(session, messages=[reply]), call.tool_call_id)
        for reply in session.messages
        for call in reply.calls
        if call.tool_name == spawn_companion.__name__
    }


async def _end(scope: Scope, companion: Companion) -> None:
    with suppress(NotFoundError):
        await through_outages(partial(scope.runtime.stops.request, companion.session_id, Stop("interrupt")))
    await through_outages(partial(family.dismiss, scope.runtime.db, companion.session_id))


async def _named(scope: Scope, name: str) -> Companion:
    present = [companion for companion in await _all(scope) if not companion.dismissed]
    for companion in present:
        if companion.name == name:
            return companion
    names = ", ".join(companion.name for companion in present) or "none"
    raise NotFoundError(f"There is no companion named {name!r}. The companions are: {names}.")


def _summary(companion: Companion) -> JsonObject:
    return {"name": companion.name, "agent": companion.agent, "status": companion.status}


async def _give_turn(ctx: ToolContext, session_id: str, agent: str, name: str, message: str) -> JsonObject:
    scope: Scope = ctx._scope
    entry = child_entry(scope.session, session_id, agent, message, ctx.idempotency_key, name)
    await through_outages(partial(scope.runtime.entries.enter, entry))
    child = {"subSessionId": session_id, "subAgentType": agent, "companion": name}
    scope.journal.push(line("subagent_start", ctx.step, toolCallId=ctx.tool_call_id, **child))
    return {"name": name, "agent": agent, "status": "active"}


async def spawn_companion(ctx: ToolContext, agent: str, name: str, message: str) -> JsonObject:
    scope: Scope = ctx._scope
    check_name(name, "A companion's name")
    if agent not in (kinds := [kind.name for kind in scope.agent.companions]):
        raise InvalidInputError(f"There is no companion agent {agent!r}. The agents are: {', '.join(kinds)}.")
    if refusal := too_deep(scope.runtime, scope.session):
        raise refusal
    session_id = child_id(scope.session, ctx.tool_call_id)
    with suppress(NotFoundError):
        if (await _named(scope, name)).session_id != session_id:
            raise InvalidInputError(
                f"There is already a companion named {name!r}. Message it, or end it first."
            )
    return await _give_turn(ctx, session_id, agent, name, message)


async def message_companion(ctx: ToolContext, name: str, message: str) -> JsonObject:
    """Give a companion that has finished its last task another. It remembers the earlier ones."""
    companion = await _named(ctx._scope, name)
    try:
        return await _give_turn(ctx, companion.session_id, companion.agent, name, message)
    except AgentAlreadyRunningError as error:
        raise AgentAlreadyRunningError(
            f"Companion '{name}' is still working, so the message was not sent. Wait for it first."
        ) from error


async def list_companions(ctx: ToolContext) -> list[JsonObject]:
    """List your companions and how each stands."""
    return [_summary(companion) for companion in await _all(ctx._scope) if not companion.dismissed]


async def check_companion(ctx: ToolContext, name: str) -> JsonObject:
    """See how a companion stands, without waiting. `paused` means that it waits for a person."""
    return _summary(await _named(ctx._scope, name))


async def wait_for_companion(
    ctx: ToolContext, name: str, timeout_seconds: Annotated[float, Field(gt=0, le=86400)] = 600
) -> JsonObject:
    """Wait until a companion stops working. Its result then comes to you in a notice."""
    scope: Scope = ctx._scope
    await _wait(scope, await _named(scope, name), timeout_seconds)
    return _summary(await _named(scope, name))


async def _wait(scope: Scope, companion: Companion, seconds: float) -> None:
    with suppress(TimeoutError, NotFoundError):
        async with asyncio.timeout(seconds):
            await through_outages(partial(scope.runtime.reads.json_result, companion.session_id))


async def end_companion(ctx: ToolContext, name: str) -> JsonObject:
    """Stop a companion for good, and free its name."""
    scope: Scope = ctx._scope
    ended = [companion for companion in await _all(scope) if companion.name == name]
    companion = ended[-1] if ended else await _named(scope, name)
    await _end(scope, companion)
    await _wait(scope, companion, _END_SECONDS)  # So that its last notice comes before a namesake's first.
    return {"name": name, "status": "ended"}


def _finished_turns(companion: Companion) -> Iterator[tuple[str, Usage]]:
    """Each run that ended a turn, with the usage of the whole turn. A stopped turn has used tokens too."""
    usage = Usage()
    for run_id, status, used in companion.ended_runs:
        usage += used
        if status != "paused":
            yield run_id, usage
            usage = Usage()


async def deliver_notices(scope: Scope) -> None:
    """Tell the model of each finished turn once. A notice's id is its run's, so the history is the record."""
    turns = [(companion, *turn) for companion in await _all(scope) for turn in _finished_turns(companion)]
    delivered = (
        {message.id for message in scope.session.messages if message.role == "user"} if turns else set()
    )
    for companion, run_id, usage in turns:
        if (notice_id := f"notice-{run_id}") not in delivered:
            with suppress(NotFoundError):
                result = await through_outages(
                    partial(scope.runtime.reads.json_result, companion.session_id, run_id)
                )
                await _deliver(scope, companion, notice_id, result, usage)
    await scope.announce_messages()


async def _deliver(
    scope: Scope, companion: Companion, notice_id: str, result: RunResult, usage: Usage
) -> None:
    child = {
        "subSessionId": companion.session_id,
        "subAgentType": companion.agent,
        "companion": companion.name,
    }
    success = result.status == "completed"
    ended = line(
        "subagent_end",
        scope.session.progress.step,
        toolCallId="",
        success=success,
        usage=usage.to_json(),
        **child,
    )

    async def commit(text: str) -> None:
        metadata = {HIDDEN: True, COMPANION: companion.name}
        notice = Message("user", (Text(f"Sub-agent '{companion.name}' {text}"),), metadata, notice_id)
        await scope.journal.commit(append_messages("notice", [notice], lines=[ended]))

    try:
        await commit(_news(result))
    except StateSizeExceededError as refusal:
        size = excess(refusal.size_bytes, refusal.limit_bytes)
        await commit(f"{result.status}, but its result was too large to record: {size}. Ask it for less.")


def _news(result: RunResult) -> str:
    if result.error is not None:
        return f"failed ({result.error.code}): {result.error.message}"
    if result.status != "completed":
        return "was interrupted before it finished."
    return (
        f"completed. Its result:\n{result.text if result.output is None else dumps(result.output).decode()}"
    )
