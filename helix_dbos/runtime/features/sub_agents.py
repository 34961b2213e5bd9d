"""A call that a child answers. The parent copies the child's stream into its own, and lifts its questions."""

import asyncio
from contextlib import aclosing
from dataclasses import replace
from typing import Any, Literal
from weakref import WeakSet

from helix_dbos.context import CallContext
from helix_dbos.errors import CommitStoppedError, HelixError, InvalidInputError
from helix_dbos.messages import SYNTHETIC
from helix_dbos.results import PendingCall, RunResult
from helix_dbos.runtime.calls.executor import Finished, Result, ToolExecutor, Waiting
from helix_dbos.runtime.calls.open_call import OpenCall
from helix_dbos.runtime.features.children import LocalLink, answer_of, check_parent_goes_on, too_deep
from helix_dbos.runtime.features.remote_stops import RemoteStops
from helix_dbos.runtime.run.scope import RunFailure, Scope
from helix_dbos.runtime.service import Service
from helix_dbos.runtime.tasks import logged
from helix_dbos.session import outcomes, stream
from helix_dbos.session.commits import Commit
from helix_dbos.session.effects.children import ChildStop
from helix_dbos.session.ids import lifted_id
from helix_dbos.session.model import Question
from helix_dbos.session.outcomes import Outcome
from helix_dbos.session.stream import Child, NewChunk
from helix_dbos.tools import Delegate, Tool
from helix_dbos.values.json import JsonObject
from helix_dbos.wire.child import ChildLink, RemoteDelegate
from helix_dbos.wire.frames import ChunkFrame, Truncated

_ANNOUNCED_BY_THE_ROOT = tuple(stream.REQUESTS.values())


class SubAgentExecutor(ToolExecutor[Delegate]):
    def __init__(self, service: Service, remote_stops: RemoteStops) -> None:
        self._service = service
        self._remote_stops = remote_stops
        self._checked: WeakSet[Scope] = WeakSet()

    def handles(self, tool: Tool) -> bool:
        return isinstance(tool, Delegate)

    def is_under_way(self, call: OpenCall) -> bool:
        return call.earlier_starts > 0

    async def run(self, call: OpenCall, tool: Delegate, arguments: Any) -> Result:
        scope = call.scope
        child = Child(scope.session.child_id(call.call), tool.agent_name)
        if isinstance(tool, RemoteDelegate):
            context = scope.call_context(CallContext, call.info)
            link = tool.link(child.session_id, context, depth=scope.session.depth + 1)
            return await _Delegation(call, tool, child, link, self._remote_stops).run()
        result = await _Delegation(call, tool, child, LocalLink(self._service, scope, child), None).run()
        if isinstance(result, Waiting) and not scope.session.delegated:
            self._check_after_pause(scope)
        return result

    def _check_after_pause(self, scope: Scope) -> None:
        """A child may be stopped while its parent's other calls still run, before there is a call to withdraw."""
        answers = self._service.answers

        async def check(result: RunResult, commit: Commit) -> None:
            if result.status == "paused":
                work = answers.withdraw_abandoned(scope.session)
                answers.background.spawn(logged("withdraw a stopped sub-agent's calls", work))

        if scope not in self._checked:
            self._checked.add(scope)
            scope.stages.after_run.append(check)


def _copied(frame: ChunkFrame, call_id: str, parent_id: str) -> NewChunk | None:
    """A child's chunk as its parent's stream carries it, if it does."""
    body = dict(frame.chunk)
    if body["type"] in _ANNOUNCED_BY_THE_ROOT or body.get("agentId", parent_id) == parent_id:
        return None
    for position in ("sequence", "atSequence", "minSequence"):
        body.pop(position, None)  # The parent's stream has its own numbers.
    if "toolCallId" in body:
        body["toolCallId"] = lifted_id(call_id, str(body["toolCallId"]))
    return NewChunk(body | {"parentToolCallId": call_id}, (call_id, frame.sequence))


class _Delegation:
    """Starts the child or attaches to it again, and follows it until it ends or needs an answer.

    `remote_stops` is `None` for a local child.
    """

    def __init__(
        self, call: OpenCall, tool: Delegate, child: Child, link: ChildLink, remote_stops: RemoteStops | None
    ) -> None:
        self._open_call = call
        self._scope = call.scope
        self._call = call.call
        self._tool = tool
        self._child = child
        self._link = link
        self._remote_stops = remote_stops
        self._latest: dict[str, JsonObject] = {child.session_id: {"agentType": child.agent}}
        """The last chunk copied from each agent beneath this call."""

    async def run(self) -> Result:
        if not self._open_call.earlier_starts:
            if refusal := too_deep(self._scope):
                return Finished(outcomes.raised(self._call, refusal))
            await self._open_call.mark([self._start_chunk()])
        try:
            result = await self._attend()
        except BaseException:  # The run is ending. If it is only changing hands, its journal is closed.
            self._announce_end(success=False)
            raise
        if isinstance(result, Finished):
            self._announce_end(success=not result.outcome.failed)
        return result

    async def _attend(self) -> Result:
        clock = asyncio.timeout(self._tool.timeout)
        try:
            async with aclosing(self._link), clock:
                result = await self._follow()
            if result.status in ("failed", "interrupted"):
                await check_parent_goes_on(self._scope)
            return self._meaning(result)
        except CommitStoppedError:
            raise
        except HelixError as error:
            outcome = outcomes.raised(self._call, error)
        except TimeoutError:
            if not clock.expired():
                raise
            outcome = self._timed_out()
        # Nobody will read what the child does from here on.
        if self._remote_stops is None:
            await self._link.stop(abort=True)
        else:
            await self._remote_stops.add(ChildStop.of(self._scope.session, self._call, abort=True))
        return Finished(outcome)

    def _timed_out(self) -> Outcome:
        text = (
            f"Sub-agent '{self._tool.agent_name}' timed out after {self._tool.timeout:g} s, and was told to stop. "
            "It may have had effects."
        )
        error = HelixError(text, code="framework_sub_agent_timeout")
        metadata: JsonObject = {SYNTHETIC: {"kind": "timeout"}, "errorDetail": error.detail}
        return outcomes.failed(self._call, text, error, **metadata)

    async def _follow(self) -> RunResult:
        link, session, call_id = self._link, self._scope.session, self._call.tool_call_id
        cursor = session.progress.cursors.get(call_id, 0)
        asked = [
            question for question in session.questions.values() if question.via and question.via[0] == call_id
        ]
        if not self._announced("start"):  # A retry has taken the chunk back.
            try:
                cursor = await self._revive(cursor)
            finally:
                self._scope.journal.push(self._start_chunk())
        if not cursor and not asked:  # Otherwise it is known to have begun, and a missing one has vanished.
            await link.start(self._call.arguments["message"])
        for _ in range(2):  # A child that was retried can take its answers only once it has asked again.
            refused = await self._pass_down(asked)
            cursor = await self._copy_stream(cursor)
            result = await link.result()
            pending = [
                replace(one, edit_error=refused.get(one.tool_call_id, one.edit_error))
                for one in result.pending
            ]
            if not self._answered_among(pending):
                break
        return replace(result, pending=pending)

    async def _pass_down(self, asked: list[Question]) -> dict[str, str]:
        """Give the child its answers. Returns why it refused any edits, by call id. Those calls stay pending."""
        refused = {}
        for question in asked:
            if question.via and question.answer:
                try:
                    await self._link.answer(question.via[1], question.kind, question.answer)
                except HelixError as error:
                    if not question.edit or error.code != InvalidInputError.code:
                        raise
                    refused[question.via[1]] = error.message
        return refused

    async def _revive(self, cursor: int) -> int:
        """Retry a child that the parent's failure aborted, and return where its new run's chunks begin."""
        if self._remote_stops is not None:
            # A stop that arrived late would end the child's new run.
            await self._remote_stops.withdraw(self._child.session_id)
        if await self._link.was_aborted():
            cursor = await self._copy_stream(cursor, only_usage=True)
            await self._link.retry()
        return cursor

    async def _copy_stream(self, cursor: int, *, only_usage: bool = False) -> int:
        """Copy the chunks up to the end of the child's run, going past any that expired. Returns the last sequence."""
        while True:
            async with aclosing(self._link.frames(cursor)) as frames:
                async for frame in frames:
                    if isinstance(frame, Truncated) and frame.floor > cursor:
                        cursor = frame.floor
                        break
                    if isinstance(frame, ChunkFrame):
                        cursor = frame.sequence
                        if not only_usage or "usage" in frame.chunk:
                            self._copy(frame)
                else:
                    return cursor

    def _copy(self, frame: ChunkFrame) -> None:
        scope = self._scope
        if item := _copied(frame, self._call.tool_call_id, scope.session.id):
            scope.journal.push(item)
            self._latest[item.body["agentId"]] = item.body
            if overrun := scope.overrun():
                raise RunFailure(overrun)

    def _answered_among(self, pending: list[PendingCall]) -> list[Question]:
        """The pending calls that should have taken their answers. One that refused an edit is to be asked again."""
        questions, call_id = self._scope.session.questions, self._call.tool_call_id
        return [
            question
            for call in pending
            if (question := questions.get(lifted_id(call_id, call.tool_call_id))) and question.answer
            if not (question.edit and call.edit_error)
        ]

    def _meaning(self, result: RunResult) -> Result:
        if result.status == "completed":
            return Finished(outcomes.succeeded(self._call, answer_of(result)))
        if result.status == "paused" and result.pending:
            return Waiting(self._questions(result.pending))
        error = result.error or HelixError(
            f"Sub-agent '{self._child.agent}' was interrupted before it finished.",
            code="framework_sub_agent_interrupted",
        )
        return Finished(outcomes.raised(self._call, error))

    def _questions(self, pending: list[PendingCall]) -> list[Question]:
        if stuck := self._answered_among(pending):  # Asking again could go on for ever.
            raise HelixError(
                f"Sub-agent '{self._tool.agent_name}' did not take the answer to its call of '{stuck[0].tool_name}'.",
                code="framework_sub_agent_stuck",
            )
        return list({question.call_id: question for question in map(self._lift, pending)}.values())

    def _lift(self, pending: PendingCall) -> Question:
        call_id = self._call.tool_call_id
        return Question(
            call_id=lifted_id(call_id, pending.tool_call_id),
            kind=pending.kind,
            tool_name=pending.tool_name,
            arguments=pending.arguments,
            created_at=pending.created_at,
            expires_at=pending.expires_at,
            own_clock=self._remote_stops is None,
            result_schema=pending.result_schema,
            signal_key=pending.signal_key,
            edit_schema=pending.edit_schema,
            edit_error=pending.edit_error,
            via=(call_id, pending.tool_call_id),
        )

    def _announce_end(self, *, success: bool) -> None:
        """Take back any reply that was left in the middle, and say once that the child's work is over."""
        journal, call_id = self._scope.journal, self._call.tool_call_id
        progress = journal.progress
        for agent_id in self._latest.keys() & progress.unfinished.keys():
            latest = self._latest[agent_id]
            step, agent_type = latest.get("step", 0), latest.get("agentType", "")
            journal.push(stream.child_reply_rewound(step, call_id, agent_id, agent_type))
        if not self._announced("end"):
            journal.push(
                self._once(
                    "end", stream.subagent_end(progress.step, self._call, self._child, success=success)
                )
            )

    def _start_chunk(self) -> NewChunk:
        return self._once(
            "start", stream.subagent_start(self._scope.session.progress.step, self._call, self._child)
        )

    def _once(self, edge: Literal["start", "end"], chunk: NewChunk) -> NewChunk:
        """The chunk moves a cursor of its own, which tells a successor that it has been stored."""
        return replace(chunk, cursor=(lifted_id(self._call.tool_call_id, edge), 1))

    def _announced(self, edge: Literal["start", "end"]) -> bool:
        return lifted_id(self._call.tool_call_id, edge) in self._scope.journal.progress.cursors
