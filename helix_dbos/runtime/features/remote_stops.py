"""Delivering the stored stops of children in other services. Any process that defines the parent's agent does."""

import asyncio
from collections.abc import Mapping
from contextlib import aclosing
from functools import partial

from helix_dbos.agent import checked_tools
from helix_dbos.context import CallContext, RunContext
from helix_dbos.errors import HelixError, describe
from helix_dbos.results import RunResult
from helix_dbos.runtime.agents import LoadedAgent
from helix_dbos.runtime.run.scope import Scope
from helix_dbos.runtime.run.user_code import call_typed, context_of
from helix_dbos.runtime.tasks import FAREWELL_SECONDS, Background, log_for, logged, through_outages
from helix_dbos.session.commits import Commit
from helix_dbos.session.effects.children import ChildStop, StopChildren
from helix_dbos.session.model import Progress, Session
from helix_dbos.store import child_stops
from helix_dbos.store.child_stops import Attempt
from helix_dbos.store.database import Database
from helix_dbos.store.loading import load
from helix_dbos.tools import Delegate
from helix_dbos.wire.child import ChildLink, RemoteDelegate

_POLL_SECONDS = 1
_SEND_SECONDS = 8
_LEASE_SECONDS = _SEND_SECONDS + 2
"""After this, another process sends a stop again, in case the one that took it has died."""
_LONGEST_BACKOFF_SECONDS = 60
_BATCH = 50


class RemoteStops:
    def __init__(self, db: Database, agents: Mapping[str, LoadedAgent], deps: object) -> None:
        self._db = db
        self._deps = deps
        self._agents = {name: agent for name, agent in agents.items() if _may_delegate(agent)}
        self._wake = asyncio.Event()
        self._polling = Background()
        self._sending = Background()

    def start(self) -> None:
        if self._agents:
            self._polling.repeat("find children to stop", self._send_due, _POLL_SECONDS, self._wake)

    async def close(self) -> None:
        """Send what is due once more, since a short-lived process may be the only one that can."""
        await self._polling.close()
        if self._agents:
            last_look = self._sending.spawn(logged("find children to stop", self._send_due()))
            await asyncio.wait([last_look], timeout=FAREWELL_SECONDS)
        await self._sending.close(patience=FAREWELL_SECONDS)

    def plug_in(self, scope: Scope) -> None:
        """Send the stops that a run's last commit has stored at once."""

        async def after_run(result: RunResult, commit: Commit) -> None:
            if commit.find(StopChildren):
                self._wake.set()

        if scope.agent.name in self._agents:
            scope.stages.after_run.append(after_run)

    async def add(self, stop: ChildStop) -> None:
        await through_outages(partial(child_stops.add, self._db, stop))
        self._wake.set()

    async def withdraw(self, child_id: str) -> None:
        """See that no stop reaches a child from now on. One that is on its way is waited for."""
        while not await through_outages(partial(child_stops.withdraw, self._db, child_id)):
            await asyncio.sleep(0.05)

    async def _send_due(self) -> None:
        due = await child_stops.take_due(self._db, list(self._agents), seconds=_LEASE_SECONDS, limit=_BATCH)
        for attempt in due:
            self._sending.spawn(logged("stop a child", self._send(attempt)))

    async def _send(self, attempt: Attempt) -> None:
        stop = attempt.stop
        try:
            async with asyncio.timeout(_SEND_SECONDS):
                if (link := await self._link_to(stop)) is not None:
                    async with aclosing(link):
                        await link.stop(abort=stop.abort)
        except (HelixError, TimeoutError) as error:
            log_for(stop.session_id, stop.run_id).warning(
                "A child could not be stopped, and may still be at work. It will be told again: %s",
                describe(error),
            )
            await child_stops.put_off(
                self._db, attempt, min(2 ** min(attempt.number, 10), _LONGEST_BACKOFF_SECONDS)
            )
        else:
            await child_stops.remove(self._db, attempt)

    async def _link_to(self, stop: ChildStop) -> ChildLink | None:
        """`None` if the call was not of a remote agent: it was cut short before its local child existed."""
        agent, call = self._agents[stop.agent], stop.call
        parent = Session.new(stop.session_id, stop.agent)
        parent.run_id, parent.progress = stop.run_id, Progress(step=stop.step)
        parent.tenant_id, parent.user_id, parent.context = stop.tenant_id, stop.user_id, stop.context
        stored = await load(self._db, stop.session_id, "none")
        state = stored.session.state if stored else {}
        tools = agent.tools
        if function := agent.definition._tools_function:
            context = context_of(RunContext, parent, agent.state, self._deps, state)
            tools = checked_tools(
                agent.definition, await call_typed("tools function", agent.name, function, context)
            )
        named = {"tool_call_id": call.tool_call_id, "tool_name": call.tool_name, "arguments": call.arguments}
        for tool in tools:
            if isinstance(tool, RemoteDelegate) and tool.name == call.tool_name:
                call_context = context_of(CallContext, parent, agent.state, self._deps, state, **named)
                return tool.link(stop.child_id, call_context, depth=0)
        return None


def _may_delegate(agent: LoadedAgent) -> bool:
    return bool(agent.definition._tools_function) or any(isinstance(tool, Delegate) for tool in agent.tools)
