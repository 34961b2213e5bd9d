"""Interrupts and aborts. A stop is a flag on the tree; a run's owner acts on it, or anyone if it has none."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING

from helix_dbos.errors import (
    CommitOutcomeUnknownError,
    HelixError,
    NotFoundError,
    RunSupersededError,
    StaleStateError,
    TransportError,
)
from helix_dbos.hooks import AgentFail
from helix_dbos.runtime.agents import Known
from helix_dbos.runtime.features.local_child import prepare_to_stop_children
from helix_dbos.runtime.run.scope import context_of
from helix_dbos.runtime.tasks import call_user, logged
from helix_dbos.session.model import Session, Stop
from helix_dbos.session.planners.closing import stop_commit
from helix_dbos.store import ownership
from helix_dbos.store.loading import load, load_to_end
from helix_dbos.store.runs import find_run
from helix_dbos.values.json import check_id

if TYPE_CHECKING:
    from helix_dbos.runtime.wiring import Runtime

_WORKERS_TURN_SECONDS = 0.75


class Stops:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    async def request(self, session_id: str, stop: Stop) -> None:
        """Ask the session's current run, and all beneath it, to stop. Returns once the request is durable."""
        await asyncio.shield(
            self._runtime.errands.spawn(self._request(check_id(session_id, "The session id"), stop))
        )

    async def _request(self, session_id: str, stop: Stop) -> None:
        db, worker = self._runtime.db, self._runtime.worker
        run = await find_run(db, session_id)
        while (asked := await ownership.request_stop(db, run.key, run.run_id, stop)) is None:
            run = await find_run(db, session_id)
            if run.entry != "answer":  # An answer goes on with the same turn. Any other run is a later one.
                return
        if worker is not None and asked:
            await logged("look for stops", worker.check_runs())
        for flagged in asked:
            if run.agent not in self._runtime.known:
                await logged("wait for a worker to carry out a stop", self._give_a_worker_time(flagged))
            await logged("carry out a stop", self.carry_out(flagged))

    async def _give_a_worker_time(self, session_id: str) -> None:
        """Only a process with the agent's definition can pass a stop on to a child in another service."""
        db, loop = self._runtime.db, asyncio.get_running_loop()
        deadline = loop.time() + _WORKERS_TURN_SECONDS
        while loop.time() < deadline and (loaded := await load(db, session_id, history=False)):
            session = loaded.session
            if (
                session.agent in self._runtime.known
                or session.stop is None
                or session.owner is not None
                or all(staged.result for staged in session.staged.values())
                or not await ownership.live_versions(db, session.agent)
            ):
                return
            await asyncio.sleep(0.05)

    async def carry_out(self, session_id: str) -> None:
        """End a flagged run that no process owns: one that is paused or queued."""
        with suppress(NotFoundError, StaleStateError, RunSupersededError):
            session, _ = await load_to_end(self._runtime.db, session_id)
            if (stop := session.stop) is None or session.owner is not None:
                return
            known = self._runtime.known.get(session.agent)
            session.shape = known.state if known else None
            replying = session.id in session.progress.unfinished
            stop_children = prepare_to_stop_children(self._runtime, session, abort=stop.kind == "abort")
            try:
                commit = stop_commit(session, stop, None, replying=replying)
                await self._runtime.entries.commit(session, commit)
            except (TransportError, CommitOutcomeUnknownError, StaleStateError, RunSupersededError):
                raise
            except HelixError as refusal:
                commit = stop_commit(session, stop, refusal, replying=replying)
                await self._runtime.entries.commit(session, commit)
            stop_children()
            if known and commit.ending and commit.ending.error:
                self._report_failure(known, session, commit.ending.error)

    def _report_failure(self, known: Known, session: Session, error: HelixError) -> None:
        """Fire `on_agent_fail` in the background, so that a slow hook holds up neither a caller nor the sweep."""
        if known.agent.hooks and (hook := known.agent.hooks.on_agent_fail):
            event = context_of(AgentFail, self._runtime, session, known, error=error)
            what = f"finish the on_agent_fail hook of agent '{session.agent}'"
            self._runtime.errands.spawn(logged(what, call_user(hook, event)))
