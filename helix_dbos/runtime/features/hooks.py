"""Calling an agent's `Hooks` from the stages of its run."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from helix_dbos.context import CallContext, RunContext
from helix_dbos.errors import HelixError
from helix_dbos.hooks import (
    AfterModel,
    AfterSubAgent,
    AfterTool,
    AgentComplete,
    AgentFail,
    AgentPause,
    BeforeModel,
    BeforeSubAgent,
    MessageStored,
    StateChange,
    functions_by_hook,
)
from helix_dbos.limits import Usage
from helix_dbos.messages import APPENDED, HANDOFF, Message
from helix_dbos.models import ModelRequest
from helix_dbos.results import RunResult
from helix_dbos.runtime.agents import LoadedAgent
from helix_dbos.runtime.features.outages import has_waited
from helix_dbos.runtime.run.scope import RunFailure, Scope
from helix_dbos.runtime.run.stages import CallInfo
from helix_dbos.runtime.run.user_code import context_of, copy_json, copy_message
from helix_dbos.runtime.tasks import call_user, logged
from helix_dbos.session.commits import Commit
from helix_dbos.session.effects.runs import EndRun
from helix_dbos.session.model import Session
from helix_dbos.session.outcomes import Outcome
from helix_dbos.session.planners.completion import FinishTool
from helix_dbos.session.planners.writes import folded_state, state_commit
from helix_dbos.tools import Delegate
from helix_dbos.values.json import Json, JsonObject
from helix_dbos.values.patches import Patch, apply, changed_keys

_FAILED_HOOKS = "failedHooks"
"""The key in `Progress.more` for the hooks that failed a run about something that was stored already.

A retry would not come past those things again, so it begins by asking the hooks about them once more.
"""
_Event: TypeAlias = Callable[[], RunContext]
"""Makes an event. Each function of a hook gets its own, so that none sees what another has done to it."""


def plug_in(scope: Scope) -> None:
    if not (hooks := functions_by_hook(scope.agent.definition.hooks)):
        return
    caller, stages = _HookCaller(scope, hooks), scope.stages
    stages.begin_run.append(caller.begin_run)
    stages.after_run.append(caller.after_run)
    if "before_model" in hooks:
        stages.prepare_request.append(caller.before_model)
    if "after_model" in hooks:
        stages.check_reply.append(caller.after_model)
    if "before_tool" in hooks or "before_sub_agent" in hooks:
        stages.before_call.append(caller.before_call)
    if "after_tool" in hooks or "after_sub_agent" in hooks:
        stages.after_call.append(caller.after_call)
    if "on_message" in hooks or "on_state_change" in hooks:
        stages.after_commit.append(caller.after_commit)
    if "on_agent_complete" in hooks:
        stages.check_output.append(caller.on_agent_complete)


async def report_abort(deps: object, agent: LoadedAgent, session: Session, error: HelixError) -> None:
    """Fire `on_agent_fail` for a run that was aborted while it was paused or queued."""
    for function in functions_by_hook(agent.definition.hooks).get("on_agent_fail", ()):
        event = context_of(AgentFail, session, agent.state, deps, session.state, error=error)
        await logged("fire on_agent_fail", call_user(function, event))


class _HookCaller:
    def __init__(self, scope: Scope, hooks: Mapping[str, Sequence[Callable[[Any], object]]]) -> None:
        self._scope = scope
        self._session = scope.session
        self._hooks = hooks
        self._failed: list[list[Json]] = []
        history = scope.session.history
        own = [message for message in history.messages if message.run_id == scope.session.run_id]
        replied = any(one.role == "assistant" and not one.metadata.get(APPENDED) for one in own)
        handed_over = any(HANDOFF in one.metadata for one in own) and own[-1].role == "tool"
        self._taken_over = replied or handed_over or has_waited(scope.session)
        self._announced = history.end - (0 if self._taken_over else len(own))

    async def _fire(self, name: str, event: _Event) -> None:
        for function in self._hooks.get(name, ()):
            await self._scope.call(f"{name} hook", function, event())

    async def _fire_on_state(
        self, name: str, state: JsonObject, event: Callable[..., RunContext]
    ) -> JsonObject:
        """Fire a hook whose changes to the state are kept. Each function starts from what the last one left."""
        scope = self._scope
        for function in self._hooks.get(name, ()):
            given = event(self._session, scope.agent.state, scope.settings.deps, state)
            await scope.call(f"{name} hook", function, given)
            state = apply(state, given._draft.writes())
        return state

    async def _report(self, name: str, event: _Event) -> None:
        """Fire a hook about a run that has ended. A function that raises keeps no other from hearing of it."""
        for function in self._hooks.get(name, ()):
            try:
                await self._scope.call(f"{name} hook", function, event())
            except RunFailure as failure:
                self._scope.log.error("%s", failure, exc_info=failure.__cause__)

    async def _fire_about(self, name: str, subject: Json, event: _Event) -> None:
        """Fire a hook about something that is stored, and remember it for a retry if it fails the run."""
        try:
            await self._fire(name, event)
        except RunFailure:
            self._failed.append([name, subject])
            self._remember(self._failed)
            raise

    def _remember(self, failed: list[list[Json]]) -> None:
        note = {"after": self._session.history.last.id, "hooks": failed} if failed else None
        self._scope.journal.remember(_FAILED_HOOKS, note)

    async def begin_run(self) -> None:
        if "on_agent_start" in self._hooks and not self._taken_over:
            event = partial(context_of, RunContext)
            state = await self._fire_on_state("on_agent_start", self._session.state, event)
            commit = state_commit("state", self._session, state)
            if commit.changes:
                await self._scope.journal.commit(commit)
        await self._ask_failed_hooks_again()
        await self._announce_messages()

    async def _ask_failed_hooks_again(self) -> None:
        if (note := self._session.progress.more.get(_FAILED_HOOKS)) is None:
            return
        # After a new message the run goes on from somewhere else.
        owed = note["hooks"] if note["after"] == self._session.history.last.id else []
        for name, subject in owed:
            if name in self._hooks and (event := await self._event_about(name, subject)):
                await self._fire(name, event)
        self._remember([])

    async def _event_about(self, name: str, subject: Json) -> _Event | None:
        session = self._session
        if name == "on_message":
            return await self._message_event(session.history.at(subject))
        if name == "on_state_change":
            return self._change_event(subject)
        for call in session.open_calls():
            if call.tool_call_id == subject and (result := session.result_of(call)):
                part = result.tool_result
                error = HelixError(part.result["error"], code="tool_failed") if part.failed else None
                state = folded_state(session, before_group=session.staged[subject].group)
                info = CallInfo(session.as_edited(call), None, state)
                return await self._result_event(name, info, Outcome(result, error=error))
        return None

    async def before_model(self, request: ModelRequest) -> ModelRequest:
        def event() -> BeforeModel:
            messages = list(map(copy_message, request.messages))
            return self._scope.context(BeforeModel, instructions=request.instructions, messages=messages)

        await self._fire("before_model", event)
        return request

    async def after_model(self, reply: Message) -> None:
        usage = Usage.from_json(reply.metadata.get("usage", {}))
        await self._fire(
            "after_model", lambda: self._scope.context(AfterModel, message=copy_message(reply), usage=usage)
        )

    async def before_call(self, info: CallInfo) -> None:
        if not isinstance(info.tool, FinishTool):
            for function in self._hooks.get("before_tool", ()):
                await call_user(function, self._scope.call_context(CallContext, info))
        if isinstance(info.tool, Delegate):
            child_id = self._session.child_id(info.call)
            for function in self._hooks.get("before_sub_agent", ()):
                await call_user(
                    function, self._scope.call_context(BeforeSubAgent, info, sub_session_id=child_id)
                )

    async def after_call(self, info: CallInfo, outcome: Outcome) -> None:
        names = ["after_sub_agent"] if isinstance(info.tool, Delegate) else []
        names += [] if isinstance(info.tool, FinishTool) else ["after_tool"]
        names = [name for name in names if name in self._hooks]
        for number, name in enumerate(names):
            try:
                await self._fire_about(
                    name, info.call.tool_call_id, await self._result_event(name, info, outcome)
                )
            except RunFailure:
                self._failed += [[later, info.call.tool_call_id] for later in names[number + 1 :]]
                raise

    async def _result_event(self, name: str, info: CallInfo, outcome: Outcome) -> _Event:
        [message] = await self._scope.made_whole([outcome.message])

        def event() -> AfterTool:
            result = None if outcome.failed else copy_json(message.tool_result.result)
            told: dict[str, Any] = {"success": not outcome.failed, "result": result, "error": outcome.error}
            if name == "after_tool":
                return self._scope.call_context(AfterTool, info, **told)
            return self._scope.call_context(
                AfterSubAgent, info, sub_session_id=self._session.child_id(info.call), **told
            )

        return event

    async def after_commit(self, commit: Commit) -> None:
        if "on_state_change" in self._hooks and commit.changes:
            await self._fire_about("on_state_change", commit.changes, self._change_event(commit.changes))
        await self._announce_messages()

    def _change_event(self, changes: Patch) -> _Event:
        return lambda: self._scope.context(
            StateChange, patches=copy_json(changes), changed_keys=changed_keys(changes)
        )

    async def _announce_messages(self) -> None:
        """Call `on_message` for each message stored since it was last called."""
        history = self._session.history
        while "on_message" in self._hooks and (position := self._announced) < history.end:
            self._announced += 1
            await self._fire_about("on_message", position, await self._message_event(history.at(position)))

    async def _message_event(self, message: Message) -> _Event:
        [whole] = await self._scope.made_whole([message])
        return lambda: self._scope.context(MessageStored, message=copy_message(whole))

    async def on_agent_complete(self, ending: EndRun, state: JsonObject) -> JsonObject:
        def event(*run: Any) -> AgentComplete:
            text, usage = self._session.history.latest_text(), self._scope.journal.usage
            return context_of(AgentComplete, *run, text=text, output=copy_json(ending.output), usage=usage)

        return await self._fire_on_state("on_agent_complete", state, event)

    async def after_run(self, result: RunResult, commit: Commit) -> None:
        context = self._scope.context
        if result.error is not None:
            await self._report("on_agent_fail", lambda: context(AgentFail, error=result.error))
        elif result.status == "paused":
            await self._report(
                "on_agent_pause", lambda: context(AgentPause, pending=copy.deepcopy(result.pending))
            )
        if result.status != "completed":  # A stop or a failure closes the open step in its own commit.
            await self.after_commit(commit)
