"""`Helix.compact`: summarising a session that has no run going, in the caller's process."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from helix_dbos.errors import AgentAlreadyRunningError, InvalidInputError, StaleStateError
from helix_dbos.limits import Usage
from helix_dbos.models import Model
from helix_dbos.runtime.agents import LoadedAgent
from helix_dbos.runtime.features.choices import choose_models
from helix_dbos.runtime.features.compaction.compactor import Compactor, SummaryFailure
from helix_dbos.runtime.features.compaction.summariser import NoSmallerError, Summariser
from helix_dbos.runtime.features.guards.chain import Chain
from helix_dbos.runtime.features.guards.requests import guarded_request
from helix_dbos.runtime.features.money.billing import Billing
from helix_dbos.runtime.service.committer import Committer
from helix_dbos.runtime.settings import Settings
from helix_dbos.session.commits import commit_state
from helix_dbos.session.compacted import Compacted
from helix_dbos.session.effects.compaction import AddUsage, Compact
from helix_dbos.session.model import Session
from helix_dbos.store.database import Database
from helix_dbos.store.loading import FOR_A_RUN, load_existing
from helix_dbos.values.json import check_session_id


@dataclass
class OnDemand:
    db: Database
    committer: Committer
    agents: Mapping[str, LoadedAgent]
    billing: Billing
    settings: Settings

    async def compact(self, session_id: str) -> bool:
        session = (await load_existing(self.db, check_session_id(session_id), FOR_A_RUN)).session
        agent = await self._agent_of(session)
        async with agent.in_use(), self.billing.outside_a_run(session) as meter:
            await choose_models(agent, session, self.settings.deps)
            return await self._compact(session, agent, meter.wrap)

    async def _compact(self, session: Session, agent: LoadedAgent, wrap: Callable[[Model], Model]) -> bool:
        earlier = [self.agents[name] for name in session.earlier_agents if name in self.agents]
        guard = partial(guarded_request, Chain(agent, earlier, session, self.settings.deps))
        summariser = Summariser(
            agent, session.id, trace_content=self.settings.trace_content, guard=guard, wrap=wrap
        )
        compactor = Compactor(self.db, session, summariser, partial(self._commit, session))
        view = await compactor.view()
        size = view.measure(0)
        budget = replace(agent.token_budget, keep=min(agent.token_budget.keep, int(size.tokens / 4)))
        try:
            await compactor.compact(size, budget, due=False)
        except SummaryFailure as failure:
            await self._count(session.id, summariser.unbilled)
            if not isinstance(failure.error, NoSmallerError):
                raise failure.error from failure.error.__cause__
        return session.compacted is not view.compacted

    async def _agent_of(self, session: Session) -> LoadedAgent:
        if session.running:
            raise AgentAlreadyRunningError(
                f"Session '{session.id}' has a run in progress. Wait for its result, and then compact it."
            )
        for name in {session.agent, session.active_agent} - self.agents.keys():
            raise InvalidInputError(
                f"To compact session '{session.id}', this process needs its model. "
                f"Pass the Agent '{name}' to Helix(agents=[...])."
            )
        agent = self.agents[session.active_agent]
        await agent.prepare()
        return agent.for_one_run()

    async def _commit(self, session: Session, compacted: Compacted, used: Usage) -> None:
        try:
            await self.committer.commit(session, commit_state("compact", Compact(compacted), AddUsage(used)))
        except StaleStateError:
            await self._count(session.id, used)
            raise StaleStateError(
                f"Session '{session.id}' changed while its summary was being written, so that was dropped."
            ) from None

    async def _count(self, session_id: str, used: Usage) -> None:
        """Count a summary that was not stored, unless that would disturb a run which has begun since."""
        session = (await load_existing(self.db, session_id, "none")).session
        if used.requests and not session.running:
            with suppress(StaleStateError):
                await self.committer.commit(session, commit_state("compact", AddUsage(used)))
