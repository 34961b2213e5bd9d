"""A call that a child answers. The parent copies the child's stream into its own, and lifts its questions."""

import asyncio
import hashlib
from contextlib import aclosing
from dataclasses import replace
from typing import Literal

from helix_dbos.context import CallContext
from helix_dbos.errors import CommitStoppedError, HelixError
from helix_dbos.messages import SYNTHETIC, ToolCall
from helix_dbos.results import PendingCall, RunResult
from helix_dbos.runtime.calls.recorder import Recorder
from helix_dbos.runtime.features.local_child import link_to, stop_child, too_deep
from helix_dbos.runtime.run.scope import Scope
from helix_dbos.session import outcomes as rows
from helix_dbos.session.model import Question
from helix_dbos.session.outcomes import Outcome
from helix_dbos.session.planners.closing import child_id
from helix_dbos.session.planners.completion import usage_overrun
from helix_dbos.store.stream_log import Line, line
from helix_dbos.tools import Delegate
from helix_dbos.values.json import JsonObject
from helix_dbos.wire.child import ChildLink, RemoteDelegate
from helix_dbos.wire.frames import ChunkFrame, Truncated

_ANNOUNCED_BY_THE_ROOT = ("tool_approval_request", "client_tool_request")
_STOP_SECONDS = 1


class _ParentFailed(Exception):
    def __init__(self, error: HelixError) -> None:
        self.error = error


def lifted_id(call_id: str, child_call_id: str) -> str:
    """What a child's call is named in its parent. A model's own ids have no dot, so none can collide."""
    name = f"{call_id}.{child_call_id}"
    return (
        name
        if len(name) <= 200 and name.isascii() and name.isprintable()
        else (f"{call_id}.{hashlib.sha256(child_call_id.encode()).hexdigest()[:32]}")
    )


def copied(frame: ChunkFrame, call_id: str, parent_id: str) -> Line | None:
    """A child's chunk as its parent's stream carries it, if it does."""
    body = dict(frame.chunk)
    if body["type"] in _ANNOUNCED_BY_THE_ROOT or body.get("agentId", parent_id) == parent_id:
        return None
    for position in ("sequence", "atSequence", "minSequence"):
        body.pop(position, None)  # The parent's stream has its own numbers.
    if "toolCallId" in body:
        body["toolCallId"] = lifted_id(call_id, str(body["toolCallId"]))
    return Line(body | {"parentToolCallId": call_id}, (call_id, frame.sequence))


class Delegation:
    """Starts the child or attaches to it again, and follows it until it ends or needs an answer."""

    def __init__(
        self, scope: Scope, recorder: Recorder, context: CallContext, call: ToolCall, tool: Delegate
    ) -> None:
        self._scope = scope
        self._recorder = recorder
        self._context = context
        self._call = call
        self._tool = tool
        self._child = child_id(scope.session, call.tool_call_id)
        self._latest: dict[str, JsonObject] = {self._child: {"agentType": tool.agent_name}}
        """The last chunk copied from each agent beneath this call."""

    async def run(self) -> Outcome | list[Question]:
        scope, call = self._scope, self._call
        if not self._recorder.starts(call):
            if refusal := too_deep(scope.runtime, scope.session):
                return rows.raised(call, refusal)
            await self._recorder.mark(call, [self._once("start")])
        try:
            found = await self._attend()
        except BaseException:  # The run is ending. If it is only changing hands, its journal is closed.
            self._announce_end(success=False)
            raise
        if isinstance(found, Outcome):
            self._announce_end(success=not found.failed)
        return found

    def _link(self) -> ChildLink:
        return link_to(self._scope.runtime, self._scope.session, self._tool, self._context)

    async def _attend(self) -> Outcome | list[Question]:
        clock = asyncio.timeout(self._tool.timeout)
        try:
            async with aclosing(self._link()) as link, clock:
                result = await self._follow(link)
            return self._meaning(result)
        except _ParentFailed as failure:
            raise failure.error from None
        except CommitStoppedError:
            raise
        except HelixError as error:
            outcome = rows.raised(self._call, error)
        except TimeoutError:
            if not clock.expired():
                raise
            outcome = self._timed_out()
        # Nobody will read what the child does from here on.
        await asyncio.wait([stop_child(self._scope.runtime, self._link(), abort=True)], timeout=_STOP_SECONDS)
        return outcome

    def _timed_out(self) -> Outcome:
        text = (
            f"Sub-agent '{self._tool.agent_name}' timed out after {self._tool.timeout:g} s, and was told to stop. "
            "It may have had effects."
        )
        error = HelixError(text, code="framework_sub_agent_timeout")
        metadata: JsonObject = {SYNTHETIC: {"kind": "timeout"}, "errorDetail": error.detail}
        return rows.failed(self._call, text, error, **metadata)

    async def _follow(self, link: ChildLink) -> RunResult:
        session, call_id = self._scope.session, self._call.tool_call_id
        cursor = session.progress.cursors.get(call_id, 0)
        asked = [
            question for question in session.questions.values() if question.via and question.via[0] == call_id
        ]
        if not self._announced("start"):  # A retry has taken the chunk back.
            try:
                cursor = await self._revive(link, cursor)
            finally:
                self._scope.journal.push(self._once("start"))
        if not cursor and not asked:  # Otherwise it is known to have begun, and a missing one has vanished.
            await link.start(self._call.arguments["message"])
        for _ in range(2):  # A child that was retried can take its answers only once it has asked again.
            for question in asked:
                if question.via and question.answer:
                    await link.answer(question.via[1], question.kind, question.answer)
            cursor = await self._copy_stream(link, cursor)
            result = await link.result()
            if not self._answered_among(result.pending):
                break
        return result

    async def _revive(self, link: ChildLink, cursor: int) -> int:
        """Retry a child that the parent's failure aborted, and return where its new run's chunks begin."""
        if stopping := self._scope.runtime.child_stops.get(self._child):
            await asyncio.wait([stopping])  # Arriving late, it would end the new run.
        if await link.was_aborted():
            cursor = await self._copy_stream(link, cursor, only="reply_committed")  # Those carry its usage.
            await link.retry()
        return cursor

    async def _copy_stream(self, link: ChildLink, cursor: int, *, only: str | None = None) -> int:
        """Copy the chunks up to the end of the child's run, going past any that expired. Returns the last sequence."""
        while True:
            async with aclosing(link.frames(cursor)) as frames:
                async for frame in frames:
                    if isinstance(frame, Truncated) and frame.floor > cursor:
                        cursor = frame.floor
                        break
                    if isinstance(frame, ChunkFrame):
                        cursor = frame.sequence
                        if only in (None, frame.chunk["type"]):
                            self._copy(frame)
                else:
                    return cursor

    def _copy(self, frame: ChunkFrame) -> None:
        scope = self._scope
        if item := copied(frame, self._call.tool_call_id, scope.session.id):
            scope.journal.push(item)
            self._latest[item.body["agentId"]] = item.body
            if overrun := usage_overrun(scope.agent.usage_limits, scope.journal.usage):
                raise _ParentFailed(overrun)

    def _answered_among(self, pending: list[PendingCall]) -> list[Question]:
        questions, call_id = self._scope.session.questions, self._call.tool_call_id
        asked = (questions.get(lifted_id(call_id, call.tool_call_id)) for call in pending)
        return [question for question in asked if question and question.answer]

    def _meaning(self, result: RunResult) -> Outcome | list[Question]:
        call, name = self._call, self._tool.agent_name
        if result.status == "completed":
            return rows.succeeded(call, result.text if result.output is None else result.output)
        if result.error is not None:
            return rows.raised(call, result.error)
        if result.status == "paused" and result.pending:
            return self._questions(result.pending)
        return rows.raised(
            call,
            HelixError(
                f"Sub-agent '{name}' was interrupted before it finished.",
                code="framework_sub_agent_interrupted",
            ),
        )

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
            own_clock=not isinstance(self._tool, RemoteDelegate),
            result_schema=pending.result_schema,
            via=(call_id, pending.tool_call_id),
        )

    def _announce_end(self, *, success: bool) -> None:
        """Take back any reply that was left in the middle, and say once that the child's work is over."""
        journal, call_id = self._scope.journal, self._call.tool_call_id
        progress = journal.progress
        for agent_id in self._latest.keys() & progress.unfinished.keys():
            step = self._latest[agent_id].get("step", 0)
            whose = {"agentId": agent_id, "agentType": self._latest[agent_id].get("agentType", "")}
            journal.push(line("rewound", step, atStep=step, parentToolCallId=call_id, **whose))
        if not self._announced("end"):
            journal.push(self._once("end", success=success))

    def _once(self, edge: Literal["start", "end"], **fields: object) -> Line:
        """The chunk moves a cursor of its own, which tells a successor that it has been stored."""
        named = {"toolCallId": self._call.tool_call_id, "toolName": self._call.tool_name}
        child = {"subSessionId": self._child, "subAgentType": self._tool.agent_name}
        chunk = line(f"subagent_{edge}", self._scope.session.progress.step, **named, **child, **fields)
        return replace(chunk, source=(lifted_id(self._call.tool_call_id, edge), 1))

    def _announced(self, edge: Literal["start", "end"]) -> bool:
        return lifted_id(self._call.tool_call_id, edge) in self._scope.journal.progress.cursors
