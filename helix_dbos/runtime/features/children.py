"""Links to a session's children, in this database or in another service."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial

from helix_dbos.answers import Answer
from helix_dbos.errors import ABANDONED, CommitStoppedError, HelixError, InvalidInputError, NotFoundError
from helix_dbos.results import PendingKind, RunResult
from helix_dbos.runtime.run.scope import Scope
from helix_dbos.runtime.service import Service
from helix_dbos.runtime.tasks import through_outages, uninterrupted
from helix_dbos.session.entry import Entry
from helix_dbos.session.model import Stop
from helix_dbos.session.stream import Child
from helix_dbos.store.loading import load
from helix_dbos.store.runs import find_run
from helix_dbos.values.json import Json
from helix_dbos.wire.frames import Frame


class LocalLink:
    """A child in this database. An outage is waited out: it is no failure of the child's. See `ChildLink`."""

    def __init__(self, service: Service, scope: Scope, child: Child) -> None:
        self._service = service
        self._scope = scope
        self._child = child
        self._id = child.session_id

    async def start(self, message: str, key: str = "start") -> None:
        await self._enter(Entry.for_child(self._scope.session, self._child, message, key))

    async def was_aborted(self) -> bool:
        read = partial(load, self._scope.db, self._id, "none")
        while (child := await through_outages(read)) and child.session.stop is not None:
            await asyncio.sleep(0.05)
        return bool(child and child.error and child.error.code == "framework_cancelled")

    async def retry(self) -> None:
        parent = self._scope.session
        await self._enter(Entry.for_child(parent, self._child, None, parent.run_id))

    async def _enter(self, entry: Entry) -> None:
        # A timeout waits for the entry, or the stop that follows could come before the child's run exists.
        await through_outages(lambda: uninterrupted(asyncio.create_task(self._service.entries.enter(entry))))

    async def answer(self, tool_call_id: str, kind: PendingKind, answer: Answer) -> None:
        submit = partial(self._service.answers.submit, self._id, tool_call_id, answer, from_parent=True)
        if refusal := (await through_outages(submit)).refusal:
            raise refusal

    async def frames(self, after: int) -> AsyncGenerator[Frame, None]:
        opened = await through_outages(partial(self._service.reads.frames, self._id, from_sequence=after))
        async with aclosing(opened) as frames:
            async for frame in frames:
                yield frame

    async def result(self) -> RunResult:
        result = await through_outages(partial(self._service.reads.json_result, self._id))
        if result.error is None:
            return result
        message = f"Sub-agent '{self._child.agent}' failed: {result.error.message}"
        return replace(result, error=HelixError.from_json({**result.error.to_json(), "message": message}))

    async def stop(self, *, abort: bool) -> None:
        with suppress(NotFoundError):
            stop = Stop("abort" if abort else "interrupt", ABANDONED)
            await through_outages(partial(self._service.stops.request, self._id, stop))

    async def aclose(self) -> None:
        pass


def too_deep(scope: Scope) -> HelixError | None:
    """The refusal for a session that may have no children."""
    if scope.session.depth < (most := scope.settings.max_depth):
        return None
    return InvalidInputError(
        f"Agents may nest {most} deep, and this one is at that depth. Do the task without delegating."
    )


async def check_parent_goes_on(scope: Scope) -> None:
    """Raise if the parent is being stopped.

    One stop flags a whole tree, and a child may end before its parent hears of it. The child's failure must then not
    be stored as the call's result, because a retry of the parent would keep it.
    """
    if (await through_outages(partial(find_run, scope.db, scope.session.id))).stopping:
        raise CommitStoppedError(f"Session '{scope.session.id}' was asked to stop.")


def answer_of(result: RunResult) -> Json:
    """What a completed child tells its parent: its output, or else its text, marked if that is not whole."""
    if result.output is not None:
        return result.output
    cut = "\n\n[The token limit cut this answer short.]" if result.finish_reason == "length" else ""
    return result.text + cut
