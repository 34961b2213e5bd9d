"""One chaos run: customers talk to a cluster while faults strike it, and then every session is audited."""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import psycopg

from helix_dbos import Helix
from tests.chaos import figures
from tests.chaos.checks import audit_conversations, errors
from tests.chaos.cluster import Cluster
from tests.chaos.customer import Customer
from tests.chaos.nemesis import FAULTS, Nemesis
from tests.chaos.storm import LONGEST_HOLD_SECONDS, Storm
from tests.faults import sabotage
from tests.faults.audit import come_to_rest
from tests.support.sql import execute
from tests.support.waiting import eventually

_UNFINISHED = """
    SELECT 1 FROM helix.agent_sessions WHERE status IN ('queued', 'active') OR (status = 'paused' AND stop IS NOT NULL)
    UNION ALL SELECT 1 FROM helix.agent_results
"""
_SECONDS_TO_REST = 300
_PROGRESS_SECONDS = 20
_POOL_SIZE = 4
"""A pool replaces all its connections when it loses one, so a large pool would spend the run on logins."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """It goes on until `goal` faults have struck statements of runs, and every fault and feature has had its turn."""

    seed: int = 1
    goal: int = 100_000
    chance: float = 0.7
    """That a write is struck. Other statements get a share of it."""
    replicas: int = 3
    customers: int = 60
    faults: tuple[str, ...] = FAULTS
    spacing: int = 1500
    """Faults on statements between two on processes. By the clock, a slow machine would always be down."""
    failover_after: float = 2.0
    pace: float = 0.3
    max_seconds: float = 3600
    fence: bool = True


@dataclass(frozen=True, kw_only=True)
class Report:
    fired: Counter
    """Faults on statements, by purpose and kind."""
    dealt: dict
    exercised: dict
    errors: dict
    seconds: dict
    problems: list[str]


async def run_chaos(plan, folder, show_progress=print):
    """The replicas' logs are left in `folder`."""
    storm, lease = Storm(plan.chance), plan.failover_after
    options = {"failover_after": lease, "drain_timeout": lease / 4, "database_timeout": 2 * lease}
    options |= {"pool_size": _POOL_SIZE, "pace": plan.pace, "goes_on": 0.35, "breaks": 0.02}
    async with Cluster(folder, storm, plan.replicas, **options) as cluster:
        chaos, began = _Chaos(plan, cluster, storm), time.monotonic()
        await chaos.run(show_progress)
        ended = time.monotonic()
        problems = await _audit(cluster, chaos.customers)
        return Report(
            fired=storm.fired,
            dealt={"upgrade, with its migration": 1, **chaos.nemesis.dealt},
            exercised=figures.exercised(cluster.url, chaos.customers),
            errors=dict(sum((each.errors for each in chaos.customers), Counter()).most_common()),
            seconds={
                "faults": round(ended - began),
                "audit": round(time.monotonic() - ended),
                "the longest turn": round(max(each.longest_turn for each in chaos.customers)),
            },
            problems=problems + [f"unexercised: {name}" for name in chaos.lacking()],
        )


class _Chaos:
    def __init__(self, plan, cluster, storm):
        self.customers = []
        self.nemesis = Nemesis(cluster, plan.seed, plan.faults)
        self._plan = plan
        self._cluster = cluster
        self._storm = storm
        self._is_over = False

    async def run(self, show_progress):
        async with asyncio.TaskGroup() as tasks:
            for _ in range(self._plan.customers):
                tasks.create_task(self._serve_customers())
            tasks.create_task(self._deal_faults())
            await self._await_goal(show_progress)
            self._is_over, self._storm.chance = True, 0
        await asyncio.sleep(LONGEST_HOLD_SECONDS)

    def lacking(self):
        """What has still to happen."""
        if (fired := self._storm.fired_in_runs) < self._plan.goal:
            return [f"only {fired:,} faults have fired"]
        if waiting := [fault for fault in self._plan.faults if not self.nemesis.dealt[fault]]:
            return waiting
        if not self._cluster.is_upgraded:
            return ["the upgrade"]
        unused = [
            name for name, count in figures.exercised(self._cluster.url, self.customers).items() if not count
        ]
        return unused + figures.never_struck(self._storm.fired)

    async def _await_goal(self, show_progress):
        began, shown = time.monotonic(), 0
        while (seconds := time.monotonic() - began) < self._plan.max_seconds:
            with suppress(psycopg.OperationalError):
                if not (lacking := await asyncio.to_thread(self.lacking)):
                    return
                if seconds >= shown + _PROGRESS_SECONDS:
                    shown = seconds
                    show_progress(f"After {seconds:.0f} s, not done: {', '.join(lacking)}")
            await asyncio.sleep(1)

    async def _serve_customers(self):
        while not self._is_over:
            customer = Customer(self._cluster, self._plan.seed, len(self.customers))
            self.customers.append(customer)
            await customer.converse(lambda: self._is_over)

    async def _deal_faults(self):
        def is_due(dealt):
            return self._storm.fired_in_runs >= (dealt + 1) * self._plan.spacing

        while not (is_due(0) or self._is_over):
            await asyncio.sleep(0.1)
        await self._cluster.upgrade()
        if not self._plan.fence:
            sabotage.remove_fence(self._cluster.url)
        await self.nemesis.run(is_due, lambda: self._is_over)


async def _audit(cluster, customers):
    conversations = [each.told for each in customers]
    async with Helix(cluster.url, worker=False, retention=None) as helix:
        with suppress(AssertionError):  # The audit says what has not come to rest.
            await come_to_rest(helix, *conversations, timeout=_SECONDS_TO_REST)
            await eventually(
                lambda: not execute(cluster.url, _UNFINISHED), interval=0.5, timeout=_SECONDS_TO_REST
            )
        await cluster.shut_down()
        problems = await audit_conversations(helix, cluster.url, cluster.replicas.ledger, conversations)
    for replica in cluster.replicas.started:
        if replica.has_opened and replica.pid not in cluster.old_pids:
            problems += [
                f"untyped: replica {replica.pid} logged {line}" for line in errors.in_log(replica.log)
            ]
    return [*cluster.problems(), *(line for each in customers for line in each.problems), *problems]
