"""Interrupts and aborts.

A stop is stored as a flag on a session and all beneath it. A run's owner sees the flag and ends the run. A paused
or queued run has no owner, so any process may end it.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from helix_dbos.errors import (
    HelixError,
    NotFoundError,
    RunSupersededError,
    StaleStateError,
)
from helix_dbos.runtime.agents import LoadedAgent
from helix_dbos.runtime.service.committer import Committer
from helix_dbos.runtime.steps.endings import commit_ending, count_ending
from helix_dbos.runtime.tasks import Background, logged
from helix_dbos.session.commits import Commit
from helix_dbos.session.formats import NewerSessionError
from helix_dbos.session.model import Session, Stop
from helix_dbos.session.planners.closing import stop_commit
from helix_dbos.store import ownership
from helix_dbos.store.database import Database
from helix_dbos.store.loading import load_or_salvage, unfinished_text
from helix_dbos.store.runs import find_run
from helix_dbos.values.json import check_session_id


@dataclass
class Stops:
    db: Database
    committer: Committer
    background: Background
    report_abort: Callable[[LoadedAgent, Session, HelixError], Awaitable[None]]
    """Called for an aborted run that had no owner. Such a run goes through no stages, so no hook would fire."""
    before_sub_agent_stops: list[Callable[[Session], Awaitable[None]]] = field(default_factory=list)
    """Called just before a stop ends the run of a paused sub-agent."""

    async def request(self, session_id: str, stop: Stop, *, run_id: str | None = None) -> None:
        """Ask the session's current run, and all beneath it, to stop. Returns once the request is durable.

        With `run_id`, only that run is stopped, or one that an answer has begun since.
        """
        await self.background.shielded(self._request(check_session_id(session_id), stop, run_id))

    async def _request(self, session_id: str, stop: Stop, run_id: str | None) -> None:
        run = await find_run(self.db, session_id, run_id)
        while (flagged := await ownership.request_stop(self.db, run.key, run.run_id, stop)) is None:
            had_mail, run = run.has_mail, await find_run(self.db, session_id)
            # Another run has begun. Stop it too if an answer began it, as that is the same turn, or if mail was
            # waiting, which this stop should have held. Any other run is a later one, and is left alone.
            if not (run.entry == "answer" or (had_mail and run_id is None)):
                return
        if flagged and (worker := self.committer.worker):
            await logged("look for stops", worker.check_runs())
        for flagged_id in flagged:
            await logged("carry out a stop", self.carry_out(flagged_id))

    async def carry_out(self, session_id: str) -> None:
        """End a flagged run that no process owns: one that is paused or queued."""
        with suppress(NotFoundError, StaleStateError, RunSupersededError, NewerSessionError):
            session, _ = await load_or_salvage(self.db, session_id, "turn")
            if (stop := session.stop) is None or session.owner is not None:
                return
            # These come first. If this process dies in between, the stop is still due, and a worker does both.
            if session.delegated and session.status == "paused":
                for tell in self.before_sub_agent_stops:
                    await logged("withdraw a stopped sub-agent's calls", tell(session))
            agent = self.committer.agents.get(session.agent)
            session.shape = agent.state if agent else None
            text = await unfinished_text(self.db, session)

            def plan(refusal: HelixError | None) -> Commit:
                kept = "" if refusal else text
                return stop_commit(session, stop, refusal, replying=session.replying, text_so_far=kept)

            ending = (await commit_ending(partial(self.committer.commit, session), plan)).ending
            assert ending is not None
            count_ending(session.agent, ending)
            if (error := ending.error) and (agent := self.committer.agents.get(session.active_agent)):
                # In the background, so that slow user code holds up neither a caller nor the sweep.
                report = self.report_abort(agent, session, error)
                self.background.spawn(
                    logged(f"finish the on_agent_fail hook of agent '{agent.name}'", report)
                )
