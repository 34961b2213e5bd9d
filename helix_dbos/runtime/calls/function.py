"""Running a tool that is a function of this process."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from helix_dbos.context import ToolContext
from helix_dbos.errors import InvalidInputError
from helix_dbos.files import WithFiles
from helix_dbos.messages import OUTPUT
from helix_dbos.runtime.calls.executor import Finished, Result, ToolExecutor
from helix_dbos.runtime.calls.open_call import OpenCall
from helix_dbos.runtime.calls.own_files import OwnFiles
from helix_dbos.runtime.calls.own_mail import OwnMail
from helix_dbos.runtime.run.scope import Scope
from helix_dbos.runtime.run.user_code import context_of
from helix_dbos.runtime.tasks import call_user
from helix_dbos.session import outcomes, stream
from helix_dbos.session.ids import lifted_id
from helix_dbos.session.model import Wait
from helix_dbos.session.outcomes import Outcome
from helix_dbos.session.sizes import SizeCheck
from helix_dbos.tools import FunctionTool, Tool
from helix_dbos.values.json import Json, dumps, to_json_value
from helix_dbos.waits import WaitFor

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncSession


class FunctionExecutor(ToolExecutor[FunctionTool]):
    starts_with_reply = True

    def handles(self, tool: Tool) -> bool:
        return isinstance(tool, FunctionTool) and not tool.transactional

    async def run(self, call: OpenCall, tool: FunctionTool, arguments: Any) -> Result:
        await call.mark()
        return Finished(await invoke(call, tool, arguments))


async def invoke(
    call: OpenCall,
    tool: FunctionTool,
    arguments: Any,
    db: "AsyncSession | None" = None,
    finish: Callable[[], Awaitable[None]] | None = None,
) -> Outcome:
    """Call the tool's function. `finish` is awaited after it, under the same timeout and error handling."""
    scope, call_id = call.scope, call.call.tool_call_id
    emitter, mail, files = _Emitter(scope, call_id), OwnMail(call), OwnFiles(call)
    context = context_of(
        ToolContext,
        scope.session,
        scope.agent.state,
        scope.settings.deps,
        call.info.state,
        tool_call_id=call_id,
        idempotency_key=call.secret("effect"),
        approval=call.approval,
        files=files,
        _emit=emitter.emit,
        _db=db,
        _mail=mail,
    )

    async def body() -> Outcome:
        returned = await call_user(tool.function, **tool.keywords(arguments, context))
        wait = _wait(call, tool, returned) if isinstance(returned, WaitFor) else None
        given = WithFiles.of(returned)
        if wait is not None:
            result = None
        elif tool.finishes and (completion := scope.agent.completion):
            result = completion.tool.normalized(completion.tool.output.store(returned, "result"))
        else:
            result = to_json_value(given.value, "result", shown=True)
        writes = context._draft.writes()
        if finish is not None:
            await finish()
        metadata, effects = {OUTPUT: True} if tool.finishes else None, [*mail.effects, *files.effects]
        outcome = outcomes.succeeded(call.call, result, writes, metadata, files=given.files)
        return replace(outcome, effects=effects, wait=wait) if effects or wait else outcome

    try:
        return await call.attempt(body, tool.timeout)
    finally:
        emitter.open = mail.open = files.open = False


def _wait(call: OpenCall, tool: FunctionTool, returned: WaitFor) -> Wait:
    if tool.finishes:
        raise InvalidInputError(
            "A tool with finishes=True must return the output, and so cannot return WaitFor."
        )
    call_id = call.call.tool_call_id
    return Wait(returned.key, returned._seconds, lifted_id(call_id, "signal") if call.question else call_id)


class _Emitter:
    """Carries `ctx.emit` to the stream, from the loop or from a tool's thread, until the call ends."""

    def __init__(self, scope: Scope, call_id: str) -> None:
        self.open = True
        self._scope = scope
        self._call_id = call_id
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()

    def emit(self, name: str, data: Json) -> None:
        scope = self._scope
        size = SizeCheck("The emitted data", "append", scope.session.id, (), self._call_id)
        size.check(len(dumps(data)), scope.settings.limits.max_message_bytes)
        if self.open:
            chunk = stream.custom(scope.session.progress.step, self._call_id, name, data)
            if threading.get_ident() == self._thread:
                scope.journal.push(chunk)
            else:
                self._loop.call_soon_threadsafe(scope.journal.push, chunk)
