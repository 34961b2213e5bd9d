"""One call, from its arguments to its stored result: checks, approval, the start mark, the body, the hooks."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

from helix_dbos.context import Approval, CallContext, ToolContext
from helix_dbos.errors import CommitNotAppliedError, HelixError, InvalidInputError, StateSizeExceededError
from helix_dbos.hooks import AfterSubAgent, AfterTool, BeforeSubAgent
from helix_dbos.messages import OUTPUT, ToolCall
from helix_dbos.results import PendingKind
from helix_dbos.runtime import tracing
from helix_dbos.runtime.agents import Toolbox
from helix_dbos.runtime.calls.recorder import Recorder, Slot, refused
from helix_dbos.runtime.features.sub_agents import Delegation
from helix_dbos.runtime.run.scope import Scope, private
from helix_dbos.runtime.tasks import call_user, must_propagate
from helix_dbos.session import outcomes as rows
from helix_dbos.session.model import Question
from helix_dbos.session.outcomes import Outcome
from helix_dbos.session.planners.closing import call_secret, child_id
from helix_dbos.session.planners.completion import FinishTool
from helix_dbos.session.sizes import Measured
from helix_dbos.store.stream_log import line
from helix_dbos.tools import ClientTool, Delegate, FunctionTool, Tool
from helix_dbos.values.json import Json, JsonObject, dumps, to_json_value

if TYPE_CHECKING:
    from helix_dbos.store.tool_transaction import ToolTransaction

MAX_STARTS = 4
"""A call that may run again does so at most three times."""


class _Settled(Exception):
    """The call ends here, before its body."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class CallRun:
    """`marked` says that this process has just stored the call's first start mark."""

    def __init__(
        self,
        scope: Scope,
        recorder: Recorder,
        call: ToolCall,
        toolbox: Toolbox,
        wave: int,
        state: JsonObject,
        marked: bool,
    ) -> None:
        self._scope = scope
        self._recorder = recorder
        self._call = call
        self._toolbox = toolbox
        self._tool = toolbox.by_name.get(call.tool_name)
        self._state = state
        self._marked = marked
        self.hook_failure: HelixError | None = None
        """Fails the run, but only once the call's siblings have their results."""
        self._question = scope.session.questions.get(call.tool_call_id)
        answer = self._question and self._question.answer
        self._approval = Approval(answer.by, answer.at) if answer and answer.kind == "approved" else None
        self._slot = Slot(call, wave, approved=self._approval is not None)

    async def skip(self) -> list[Question]:
        await self._record(rows.not_executed(self._call, "another call had already finished the run"))
        return []

    async def run(self) -> list[Question]:
        """Bring the call to its stored result, or return what has to be asked first."""
        call = self._call
        attributes = {"gen_ai.tool.name": call.tool_name, "gen_ai.tool.call.id": call.tool_call_id}
        content = self._scope.runtime.settings.trace_content
        with tracing.span("execute_tool", call.tool_name, attributes, content=content) as span:
            span.content("gen_ai.tool.call.arguments", lambda: call.arguments)
            try:
                outcome = await self._advance()
            except _Settled as settled:
                outcome = await self._record(settled.outcome)
            if isinstance(outcome, list):
                return outcome
            span.content("gen_ai.tool.call.result", lambda: outcome.row.tool_result.result)
            if outcome.error is not None:
                span.fail(outcome.error)
        try:
            await self._after(outcome)
        except HelixError as error:
            self.hook_failure = error
        return []

    async def _advance(self) -> Outcome | list[Question]:
        if self._question and (settled := rows.answered(self._call, self._question)):
            return await self._record(await self._client_result(settled))
        tool, arguments = self._checked()
        if (
            self._approval is None
            and not self._recorder.starts(self._call)
            and await self._needs_approval(tool, arguments)
        ):
            return [self._ask("approval", tool.approval_timeout)]
        if isinstance(tool, FinishTool):
            return await self._record(rows.succeeded(self._call, arguments, metadata={OUTPUT: True}))
        if isinstance(tool, FunctionTool):
            self._check_may_start(tool)
        attached = isinstance(tool, Delegate) and self._recorder.starts(self._call)
        if not attached:  # A child that is already at work is past its guards.
            await self._before("before_tool", CallContext)
        if isinstance(tool, ClientTool):
            return [self._ask("client", tool.timeout, tool.output.schema if tool.output else None)]
        if isinstance(tool, Delegate):
            if not attached:
                await self._before("before_sub_agent", BeforeSubAgent, sub_session_id=self._child_id)
            found = await Delegation(
                self._scope, self._recorder, self._event(CallContext), self._call, tool
            ).run()
            return found if isinstance(found, list) else await self._record(found)
        assert isinstance(tool, FunctionTool)
        if tool.transactional:
            return await self._run_in_transaction(tool)
        await self._mark()
        return await self._record(await self._invoke(tool, arguments))

    @property
    def _child_id(self) -> str:
        return child_id(self._scope.session, self._call.tool_call_id)

    def _checked(self) -> tuple[Tool, Any]:
        call, tool = self._call, self._tool
        if call.problem is not None:
            raise _Settled(rows.invalid(call, call.problem))
        if tool is None:
            names = ", ".join(self._toolbox.by_name) or "none"
            raise self._unusable(f"There is no such tool. The tools are: {names}.")
        try:
            load = tool.output_of if isinstance(tool, FinishTool) else tool.arguments.load
            return tool, load(private(call.arguments))
        except InvalidInputError as error:
            raise self._unusable(error.message) from error

    def _unusable(self, problem: str) -> _Settled:
        if (
            self._recorder.starts(self._call) and not self._marked
        ):  # It was in flight when a deploy changed the tool.
            return _Settled(rows.outcome_unknown(self._call))
        return _Settled(rows.invalid(self._call, problem))

    def _check_may_start(self, tool: FunctionTool) -> None:
        starts = 0 if self._marked else self._recorder.starts(self._call)
        if tool.transactional and starts >= MAX_STARTS:
            raise _Settled(rows.never_committed(self._call, starts))
        if starts >= (MAX_STARTS if tool.idempotent or tool.transactional else 1):
            raise _Settled(rows.outcome_unknown(self._call))

    async def _mark(self) -> None:
        if not self._marked:
            await self._recorder.mark(self._call)
        self._marked = False

    def _event(self, kind: Any, **fields: Any) -> Any:
        call = self._call
        named = {
            "tool_call_id": call.tool_call_id,
            "tool_name": call.tool_name,
            "arguments": private(call.arguments),
        }
        return self._scope.context(kind, self._state, **(named | fields))

    async def _guard(self, work: Callable[[], Awaitable[Any]], timeout: float | None = None) -> Any:
        """Run user code whose failure is the call's failure."""
        clock = asyncio.timeout(timeout)
        try:
            async with clock:
                return await work()
        except BaseException as error:
            if must_propagate(error):
                raise
            if timeout is not None and clock.expired():
                raise _Settled(rows.timed_out(self._call, timeout)) from error
            self._scope.log.info("Tool '%s' failed", self._call.tool_name, exc_info=error)
            raise _Settled(rows.raised(self._call, error)) from error

    async def _needs_approval(self, tool: Tool, arguments: Any) -> bool:
        if isinstance(predicate := tool.requires_approval, bool):
            return predicate

        async def decide() -> Any:
            # The predicate sees what the tool would get: "1000" as a number, and defaults filled in.
            return await call_user(
                predicate, self._event(CallContext, arguments=tool.arguments.dump(arguments, "arguments"))
            )

        return bool(await self._guard(decide))

    def _ask(
        self, kind: PendingKind, timeout: float | None, result_schema: JsonObject | None = None
    ) -> Question:
        now = datetime.now(UTC)
        return Question(
            call_id=self._call.tool_call_id,
            kind=kind,
            tool_name=self._call.tool_name,
            arguments=self._call.arguments,
            created_at=now,
            expires_at=now + timedelta(seconds=timeout) if timeout else None,
            result_schema=result_schema,
        )

    async def _client_result(self, outcome: Outcome) -> Outcome:
        """A result's schema was checked as it came. Its type's own validators run only where the type is."""
        if isinstance(self._tool, ClientTool) and self._tool.output and not outcome.failed:
            try:
                self._tool.output.load(outcome.row.tool_result.result)
            except InvalidInputError as error:
                return rows.raised(self._call, error)
        return outcome

    async def _before(self, name: str, kind: Any, **fields: Any) -> None:
        if hook := self._scope.hook(name):
            await self._guard(lambda: call_user(hook, self._event(kind, **fields)))

    async def _after(self, outcome: Outcome) -> None:
        if self._scope.agent.hooks is None or isinstance(self._tool, FinishTool):
            return
        result = None if outcome.failed else private(outcome.row.tool_result.result)
        told = {"success": not outcome.failed, "result": result, "error": outcome.error}
        if isinstance(self._tool, Delegate) and (hook := self._scope.hook("after_sub_agent")):
            event = self._event(AfterSubAgent, sub_session_id=self._child_id, **told)
            await self._scope.call("after_sub_agent hook", hook, event)
        if hook := self._scope.hook("after_tool"):
            await self._scope.call("after_tool hook", hook, self._event(AfterTool, **told))

    async def _record(self, outcome: Outcome) -> Outcome:
        return await self._recorder.record(self._slot, outcome)

    async def _invoke(
        self, tool: FunctionTool, arguments: Any, transaction: "ToolTransaction | None" = None
    ) -> Outcome:
        scope, call_id = self._scope, self._call.tool_call_id
        emitter = _Emitter(scope, call_id)
        context = scope.context(
            ToolContext,
            self._state,
            tool_call_id=call_id,
            idempotency_key=call_secret(scope.session, call_id, "effect"),
            approval=self._approval,
            _emit=emitter.emit,
            _scope=scope,
            _db=transaction and transaction.session,
        )

        async def body() -> Outcome:
            returned = await call_user(tool.function, **tool.keywords(arguments, context))
            if tool.finishes and (completion := scope.known.completion):
                result = completion.tool.normalized(completion.tool.output.store(returned, "result"))
            else:
                result = to_json_value(returned, "result", shown=True)
            writes = context._draft.writes()
            if transaction is not None:
                await transaction.finish_writes()
            return rows.succeeded(self._call, result, writes, {OUTPUT: True} if tool.finishes else None)

        try:
            outcome: Outcome = await self._guard(body, tool.timeout)
        except _Settled as settled:
            return settled.outcome
        finally:
            emitter.open = False
        return outcome

    async def _run_in_transaction(self, tool: FunctionTool) -> Outcome:
        from helix_dbos.store.tool_transaction import tool_transaction, was_rolled_back_by_chance

        runtime = self._scope.runtime
        key = call_secret(self._scope.session, self._call.tool_call_id, "transaction")
        while True:
            await self._mark()
            repeated = self._recorder.starts(self._call) > 1
            async with tool_transaction(
                runtime.db, runtime.tool_sessions(), key, repeated=repeated
            ) as transaction:
                outcome = await self._invoke(tool, self._checked()[1], transaction)
                again = was_rolled_back_by_chance(outcome.error)
                try:
                    if not outcome.failed:
                        return await self._recorder.commit_with(self._slot, outcome, transaction)
                except StateSizeExceededError as refusal:
                    outcome = refused(self._call, refusal)
                except CommitNotAppliedError:
                    again = True
            if not again:
                return await self._record(outcome)
            self._check_may_start(tool)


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
        measured = Measured("The emitted data", "append", scope.session.id, (), self._call_id)
        measured.check(len(dumps(data)), scope.runtime.settings.limits.max_message_bytes)
        if self.open:
            chunk = line(
                "custom", scope.session.progress.step, name=name, data=data, toolCallId=self._call_id
            )
            if threading.get_ident() == self._thread:
                scope.journal.push(chunk)
            else:
                self._loop.call_soon_threadsafe(scope.journal.push, chunk)
