"""Which budgets a session's requests are under: its agents' own, and those of the sessions above it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from helix_dbos.money import Budget, checked_budgets
from helix_dbos.runtime.agents import LoadedAgent
from helix_dbos.runtime.run.user_code import ask_function
from helix_dbos.runtime.tasks import through_outages
from helix_dbos.session.model import Session
from helix_dbos.store.database import Database
from helix_dbos.store.loading import load
from helix_dbos.values.dollars import plain
from helix_dbos.values.json import JsonObject

_SOURCES = "budgets"
"""What a session hands down to its children: each agent that has a budget, its session, and what it last gave."""


@dataclass
class BudgetFinder:
    db: Database
    agents: Mapping[str, LoadedAgent]
    deps: object

    def may_have_budgets(self, session: Session) -> bool:
        return bool(session.inherited.get(_SOURCES) or self._agents_with_budgets(session))

    async def budgets_of(self, session: Session) -> frozenset[Budget]:
        """Of two with one name and period, the lower counts."""
        sources = [await self._asked_again(source) for source in session.inherited.get(_SOURCES, ())]
        sources += [await self._asked(agent, session) for agent in self._agents_with_budgets(session)]
        session.handed_down[_SOURCES] = sources
        budgets = [
            Budget(name, usd=usd, period=period) for one in sources for name, usd, period in one["gave"]
        ]
        budgets.sort(key=lambda budget: budget.usd, reverse=True)
        return frozenset({(budget.name, budget.period): budget for budget in budgets}.values())

    def _agents_with_budgets(self, session: Session) -> list[LoadedAgent]:
        """A handoff takes no session out from under its own agent's budget."""
        agents = map(self.agents.get, dict.fromkeys((session.agent, session.active_agent)))
        return [agent for agent in agents if agent and agent.definition.budget is not None]

    async def _asked(self, agent: LoadedAgent, session: Session) -> JsonObject:
        given: object = agent.definition.budget
        if callable(given):
            given = await ask_function("budget function", given, agent, session, self.deps)
        budgets = checked_budgets(given, f"What the budget function of agent '{agent.name}' returns")
        gave = [[budget.name, plain(budget.usd), budget.period] for budget in budgets]
        return {"agent": agent.name, "session": session.id, "gave": gave}

    async def _asked_again(self, source: JsonObject) -> JsonObject:
        """A child may outlast its parent's run, and a limit may be raised meanwhile."""
        if (agent := self.agents.get(source["agent"])) is None:
            return source
        above = await through_outages(partial(load, self.db, source["session"], "none"))
        return await self._asked(agent, above.session) if above else source
