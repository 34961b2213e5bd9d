"""Links to a session's children, and stopping those that their parent no longer waits for."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from helix_dbos.answers import Answer
from helix_dbos.context import CallContext
from helix_dbos.errors import ABANDONED, HelixError, InvalidInputError, NotFoundError, describe
from helix_dbos.messages import user_parts
from helix_dbos.results import PendingKind, RunResult
from helix_dbos.runtime.run.scope import context_of, private
from helix_dbos.runtime.tasks import logged, logger, through_outages, uninterrupted
from helix_dbos.session.model import Lineage, Session, Stop
from helix_dbos.session.planners.closing import child_id
from helix_dbos.session.planners.opening import Entry
from helix_dbos.store.loading import load
from helix_dbos.tools import Delegate
from helix_dbos.values.json import JsonObject
from helix_dbos.wire.child import ChildLink, RemoteDelegate
from helix_dbos.wire.frames import Frame

if TYPE_CHECKING:
    from helix_dbos.runtime.wiring import Runtime

_STOP_SECONDS = 30


def child_entry(
    parent: Session, session_id: str, agent: str, message: str, key: str, companion: str | None = None
) -> Entry:
    """The entry that starts a child, or gives a companion its next turn. `key` makes it safe to repeat."""
    return Entry(
        kind="start",
        session_id=session_id,
        agent=agent,
        parts=user_parts(message),
        user_id=parent.user_id,
        context=parent.context,
        on_pending="reject",
        idempotency_key=key,
        lineage=Lineage(
            key=parent.key,
            run_id=parent.run_id,
            epoch=parent.epoch,
            depth=parent.depth + 1,
            companion=companion,
        ),
    )


class LocalLink:
    """A child in this database. An outage is waited out: it is no failure of the child's."""

    def __init__(self, runtime: Runtime, parent: Session, session_id: str, agent: str) -> None:
        self._runtime = runtime
        self._parent = parent
        self._id = session_id
        self._agent = agent

    async def start(self, message: str) -> None:
        entry = child_entry(self._parent, self._id, self._agent, message, "start")
        await self._enter(entry)

    async def was_aborted(self) -> bool:
        read = partial(load, self._runtime.db, self._id, history=False)
        while (child := await through_outages(read)) and child.session.stop is not None:
            await asyncio.sleep(0.05)
        return bool(child and child.error and child.error.code == "framework_cancelled")

    async def retry(self) -> None:
        entry = child_entry(self._parent, self._id, self._agent, "-", self._parent.run_id)
        await self._enter(replace(entry, kind="retry", parts=None))

    async def _enter(self, entry: Entry) -> None:
        # A timeout waits for the entry, or the stop that follows could come before the child's run exists.
        await through_outages(lambda: uninterrupted(asyncio.create_task(self._runtime.entries.enter(entry))))

    async def answer(self, tool_call_id: str, kind: PendingKind, answer: Answer) -> None:
        submit = partial(self._runtime.answers.submit, self._id, tool_call_id, answer, from_parent=True)
        if refusal := (await through_outages(submit)).refusal:
            raise refusal

    async def frames(self, after: int) -> AsyncGenerator[Frame, None]:
        opened = await through_outages(partial(self._runtime.reads.frames, self._id, from_sequence=after))
        async with aclosing(opened) as frames:
            async for frame in frames:
                yield frame

    async def result(self) -> RunResult:
        result = await through_outages(partial(self._runtime.reads.json_result, self._id))
        if result.error is None:
            return result
        message = f"Sub-agent '{self._agent}' failed: {result.error.message}"
        return replace(result, error=HelixError.from_json({**result.error.to_json(), "message": message}))

    async def stop(self, *, abort: bool) -> None:
        with suppress(NotFoundError):
            stop = Stop("abort" if abort else "interrupt", ABANDONED)
            await through_outages(partial(self._runtime.stops.request, self._id, stop))

    async def aclose(self) -> None:
        pass


def link_to(runtime: Runtime, parent: Session, tool: Delegate, call: CallContext) -> ChildLink:
    session_id = child_id(parent, call.tool_call_id)
    if isinstance(tool, RemoteDelegate):
        return tool.link(session_id, call, depth=parent.depth + 1)
    return LocalLink(runtime, parent, session_id, tool.agent_name)


def prepare_to_stop_children(runtime: Runtime, session: Session, *, abort: bool) -> Callable[[], None]:
    """Note the children that the open step still waits for. Call the result once the step is closed."""
    known = runtime.known.get(session.agent)
    tools = {tool.name: tool for tool in known.agent.tools if isinstance(tool, Delegate)} if known else {}
    links: dict[str, ChildLink] = {}
    for call in session.open_calls():
        staged = session.staged.get(call.tool_call_id)
        if staged is None or staged.result is not None:
            continue
        child = child_id(session, call.tool_call_id)
        if known is None:  # Any begun call may be a local child's; a remote one is out of reach from here.
            links[child] = LocalLink(runtime, session, child, call.tool_name)
        elif tool := tools.get(call.tool_name):
            named: JsonObject = {"tool_call_id": call.tool_call_id, "tool_name": call.tool_name}
            context = context_of(
                CallContext, runtime, session, known, arguments=private(call.arguments), **named
            )
            links[child] = link_to(runtime, session, tool, context)

    def stop_them() -> None:
        for child, link in links.items():
            runtime.child_stops[child] = stop_child(runtime, link, abort=abort)

    return stop_them


def stop_child(runtime: Runtime, link: ChildLink, *, abort: bool) -> asyncio.Task[None]:
    """Stop a child in the background, and close the link. A failure is only logged."""

    async def stop() -> None:
        try:
            async with aclosing(link), asyncio.timeout(_STOP_SECONDS):
                await link.stop(abort=abort)
        except (HelixError, TimeoutError) as error:
            logger.warning("A child could not be stopped, and may still be at work: %s", describe(error))

    return runtime.errands.spawn(logged("stop a child", stop()))


def too_deep(runtime: Runtime, parent: Session) -> HelixError | None:
    """The refusal for a session that may have no children."""
    if parent.depth < (most := runtime.settings.max_depth):
        return None
    return InvalidInputError(
        f"Agents may nest {most} deep, and this one is at that depth. Do the task without delegating."
    )
