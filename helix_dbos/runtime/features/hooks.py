"""Calling an agent's `Hooks` from the stages of its run."""

import copy
from typing import Any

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
    Hooks,
    MessageStored,
    StateChange,
)
from helix_dbos.limits import Usage
from helix_dbos.messages import APPENDED, Message
from helix_dbos.models import ModelRequest
from helix_dbos.results import RunResult
from helix_dbos.runtime.agents import LoadedAgent
from helix_dbos.runtime.run.scope import RunFailure, Scope
from helix_dbos.runtime.run.stages import CallInfo
from helix_dbos.runtime.run.user_code import context_of, copy_json, copy_message
from helix_dbos.runtime.tasks import call_user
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


def plug_in(scope: Scope) -> None:
    if (hooks := scope.agent.definition.hooks) is None:
        return
    caller, stages = _HookCaller(scope, hooks), scope.stages
    stages.begin_run.append(caller.begin_run)
    stages.after_run.append(caller.after_run)
    if hooks.before_model:
        stages.prepare_request.append(caller.before_model)
    if hooks.after_model:
        stages.check_reply.append(caller.after_model)
    if hooks.before_tool or hooks.before_sub_agent:
        stages.before_call.append(caller.before_call)
    if hooks.after_tool or hooks.after_sub_agent:
        stages.after_call.append(caller.after_call)
    if hooks.on_message or hooks.on_state_change:
        stages.after_commit.append(caller.after_commit)
    if hooks.on_agent_complete:
        stages.check_output.append(caller.on_agent_complete)


async def report_abort(deps: object, agent: LoadedAgent, session: Session, error: HelixError) -> None:
    """Fire `on_agent_fail` for a run that was aborted while it was paused or queued."""
    if (hooks := agent.definition.hooks) and hooks.on_agent_fail:
        event = context_of(AgentFail, session, agent.state, deps, session.state, error=error)
        await call_user(hooks.on_agent_fail, event)


class _HookCaller:
    def __init__(self, scope: Scope, hooks: Hooks) -> None:
        self._scope = scope
        self._session = scope.session
        self._hooks = hooks
        self._failed: list[list[Json]] = []
        history = scope.session.history
        own = [message for message in history.messages if message.run_id == scope.session.run_id]
        self._taken_over = any(one.role == "assistant" and not one.metadata.get(APPENDED) for one in own)
        self._announced = history.end - (0 if self._taken_over else len(own))

    async def _fire(self, name: str, event: RunContext) -> None:
        await self._scope.call(f"{name} hook", getattr(self._hooks, name), event)

    async def _fire_about(self, name: str, subject: Json, event: RunContext) -> None:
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
        if self._hooks.on_agent_start and not self._taken_over:
            await self._fire("on_agent_start", event := self._scope.context(RunContext))
            commit = state_commit("state", self._session, apply(self._session.state, event._draft.writes()))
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
            if getattr(self._hooks, name) and (event := await self._event_about(name, subject)):
                await self._fire(name, event)
        self._remember([])

    async def _event_about(self, name: str, subject: Json) -> RunContext | None:
        session = self._session
        if name == "on_message":
            return await self._message_event(session.history.at(subject))
        if name == "on_state_change":
            return self._change_event(subject)
        for call in session.open_calls():
            if call.tool_call_id == subject and (result := session.result_of(call)):
                part = result.tool_result
                error = HelixError(part.result["error"], code="tool_failed") if part.failed else None
                info = CallInfo(call, None, folded_state(session, before_group=session.staged[subject].group))
                return await self._result_event(name, info, Outcome(result, error=error))
        return None

    async def before_model(self, request: ModelRequest) -> ModelRequest:
        messages = list(map(copy_message, request.messages))
        event = self._scope.context(BeforeModel, instructions=request.instructions, messages=messages)
        await self._fire("before_model", event)
        return request

    async def after_model(self, reply: Message) -> None:
        usage = Usage.from_json(reply.metadata.get("usage", {}))
        await self._fire(
            "after_model", self._scope.context(AfterModel, message=copy_message(reply), usage=usage)
        )

    async def before_call(self, info: CallInfo) -> None:
        if self._hooks.before_tool and not isinstance(info.tool, FinishTool):
            await call_user(self._hooks.before_tool, self._scope.call_context(CallContext, info))
        if self._hooks.before_sub_agent and isinstance(info.tool, Delegate):
            event = self._scope.call_context(
                BeforeSubAgent, info, sub_session_id=self._session.child_id(info.call)
            )
            await call_user(self._hooks.before_sub_agent, event)

    async def after_call(self, info: CallInfo, outcome: Outcome) -> None:
        names = ["after_sub_agent"] if self._hooks.after_sub_agent and isinstance(info.tool, Delegate) else []
        names += ["after_tool"] if self._hooks.after_tool and not isinstance(info.tool, FinishTool) else []
        for number, name in enumerate(names):
            try:
                await self._fire_about(
                    name, info.call.tool_call_id, await self._result_event(name, info, outcome)
                )
            except RunFailure:
                self._failed += [[later, info.call.tool_call_id] for later in names[number + 1 :]]
                raise

    async def _result_event(self, name: str, info: CallInfo, outcome: Outcome) -> AfterTool:
        [message] = await self._scope.made_whole([outcome.message])
        result = None if outcome.failed else copy_json(message.tool_result.result)
        told: dict[str, Any] = {"success": not outcome.failed, "result": result, "error": outcome.error}
        if name == "after_tool":
            return self._scope.call_context(AfterTool, info, **told)
        return self._scope.call_context(
            AfterSubAgent, info, sub_session_id=self._session.child_id(info.call), **told
        )

    async def after_commit(self, commit: Commit) -> None:
        if self._hooks.on_state_change and commit.changes:
            await self._fire_about("on_state_change", commit.changes, self._change_event(commit.changes))
        await self._announce_messages()

    def _change_event(self, changes: Patch) -> StateChange:
        return self._scope.context(
            StateChange, patches=copy_json(changes), changed_keys=changed_keys(changes)
        )

    async def _announce_messages(self) -> None:
        """Call `on_message` for each message stored since it was last called."""
        history = self._session.history
        while self._hooks.on_message and (position := self._announced) < history.end:
            self._announced += 1
            await self._fire_about("on_message", position, await self._message_event(history.at(position)))

    async def _message_event(self, message: Message) -> MessageStored:
        [whole] = await self._scope.made_whole([message])
        return self._scope.context(MessageStored, message=copy_message(whole))

    async def on_agent_complete(self, ending: EndRun, state: JsonObject) -> JsonObject:
        scope = self._scope
        told = {"text": self._session.history.latest_text(), "output": copy_json(ending.output)}
        event = context_of(
            AgentComplete,
            self._session,
            scope.agent.state,
            scope.settings.deps,
            state,
            usage=scope.journal.usage,
            **told,
        )
        await self._fire("on_agent_complete", event)
        changed: JsonObject = apply(state, event._draft.writes())
        return changed

    async def after_run(self, result: RunResult, commit: Commit) -> None:
        if result.error is not None and self._hooks.on_agent_fail:
            await self._fire("on_agent_fail", self._scope.context(AgentFail, error=result.error))
        elif result.status == "paused" and self._hooks.on_agent_pause:
            pending = copy.deepcopy(result.pending)
            await self._fire("on_agent_pause", self._scope.context(AgentPause, pending=pending))
        if result.status != "completed":  # A stop or a failure closes the open step in its own commit.
            await self.after_commit(commit)
