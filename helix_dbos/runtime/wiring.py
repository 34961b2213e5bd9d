"""Builds the runtime of one open `Helix`. This is the only place where its parts are put together.

Start reading at `open_runtime`. A new feature goes in `features`, a new kind of tool in `executors`, and a new kind
of background work in `chores`. docs/architecture.md defines the terms.
"""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from helix_dbos.agent import Agent, reached_by_handoffs
from helix_dbos.runtime.agents import LoadedAgent
from helix_dbos.runtime.calls.client import ClientExecutor
from helix_dbos.runtime.calls.executor import ToolExecutor
from helix_dbos.runtime.calls.finish import FinishExecutor
from helix_dbos.runtime.calls.function import FunctionExecutor
from helix_dbos.runtime.calls.handoff import HandoffExecutor, handoff_tools
from helix_dbos.runtime.calls.transactional import TransactionalExecutor
from helix_dbos.runtime.catalog import Catalog
from helix_dbos.runtime.cluster.chores import Chore
from helix_dbos.runtime.cluster.dispatcher import RunDispatcher
from helix_dbos.runtime.cluster.health import HealthCheck
from helix_dbos.runtime.cluster.heartbeat import Heartbeat
from helix_dbos.runtime.cluster.membership import Membership
from helix_dbos.runtime.cluster.recent import RecentSessions
from helix_dbos.runtime.cluster.retention import Retention
from helix_dbos.runtime.cluster.sweep import Sweep
from helix_dbos.runtime.cluster.worker import Worker
from helix_dbos.runtime.engine import host
from helix_dbos.runtime.engine.queues import Queues
from helix_dbos.runtime.engine.workflows import Workflows
from helix_dbos.runtime.features import (
    attachments,
    authors,
    choices,
    counting,
    fingerprints,
    guards,
    hooks,
    outages,
    result_size,
    steering,
    toolset_instructions,
    trimming,
    usage_limits,
)
from helix_dbos.runtime.features.compaction import compacting, large_results
from helix_dbos.runtime.features.compaction.on_demand import OnDemand
from helix_dbos.runtime.features.compaction.reading import ReadResultExecutor, result_tools
from helix_dbos.runtime.features.companions import notices
from helix_dbos.runtime.features.companions.tools import CompanionExecutor, companion_tools
from helix_dbos.runtime.features.money.billing import Billing
from helix_dbos.runtime.features.on_result import ResultDelivery
from helix_dbos.runtime.features.remote_stops import RemoteStops
from helix_dbos.runtime.features.sub_agents import SubAgentExecutor
from helix_dbos.runtime.features.ticks import Ticks
from helix_dbos.runtime.run.scope import Feature
from helix_dbos.runtime.service import Service
from helix_dbos.runtime.service.answers import Answers
from helix_dbos.runtime.service.committer import Committer
from helix_dbos.runtime.service.entries import Entries
from helix_dbos.runtime.service.erasure import Erasure
from helix_dbos.runtime.service.exports import Exports
from helix_dbos.runtime.service.files import StoredFiles
from helix_dbos.runtime.service.inspection import Inspection
from helix_dbos.runtime.service.lists import Lists
from helix_dbos.runtime.service.mail import Mailboxes
from helix_dbos.runtime.service.reads import Reads
from helix_dbos.runtime.service.retries import Retries
from helix_dbos.runtime.service.schedules import Schedules
from helix_dbos.runtime.service.sessions import Sessions
from helix_dbos.runtime.service.signals import Signals
from helix_dbos.runtime.service.spending import Spending
from helix_dbos.runtime.service.stops import Stops
from helix_dbos.runtime.settings import Settings
from helix_dbos.runtime.steps.runner import Replica
from helix_dbos.runtime.streams.feed import Feed
from helix_dbos.runtime.streams.flusher import Flusher
from helix_dbos.runtime.streams.waiters import Waiters
from helix_dbos.runtime.tasks import FAREWELL_SECONDS, Background
from helix_dbos.session.ids import new_id
from helix_dbos.store import mail, ownership, runs
from helix_dbos.store.database import Database
from helix_dbos.store.preflight import preflight
from helix_dbos.store.tool_pool import ToolPool


def features(
    service: Service,
    agents: Mapping[str, LoadedAgent],
    background: Background,
    billing: Billing,
    remote_stops: RemoteStops,
    results: ResultDelivery,
) -> list[Feature]:
    """The features that plug into each run's stages.

    Within a stage they run in this order. Hooks come last, so that they see the final request.
    """
    return [
        partial(choices.plug_in, agents, background),
        billing.plug_in,
        outages.plug_in,
        partial(notices.plug_in, service),
        steering.plug_in,
        usage_limits.plug_in,
        toolset_instructions.plug_in,
        compacting.plug_in,
        authors.plug_in,
        trimming.plug_in,
        result_size.plug_in,
        large_results.plug_in,
        attachments.plug_in,
        counting.plug_in,
        remote_stops.plug_in,
        results.plug_in,
        fingerprints.plug_in,
        guards.plug_in,
        hooks.plug_in,
    ]


def executors(service: Service, tool_pool: ToolPool, remote_stops: RemoteStops) -> list[ToolExecutor[Any]]:
    """One executor for each kind of tool."""
    return [
        FunctionExecutor(),
        TransactionalExecutor(tool_pool),
        ClientExecutor(),
        FinishExecutor(),
        HandoffExecutor(),
        SubAgentExecutor(service, remote_stops),
        CompanionExecutor(service),
        ReadResultExecutor(),
    ]


def loaded_agent(agent: Agent[Any, Any], known: Mapping[str, Agent[Any, Any]]) -> LoadedAgent:
    """Load an agent, adding the built-in tools for its companions, large results and handoffs."""
    tools = [*companion_tools(agent), *result_tools(agent, known), *handoff_tools(agent, known)]
    return LoadedAgent(agent, tools, [one.output_type for one in reached_by_handoffs(agent, known)])


def chores(service: Service, results: ResultDelivery, ticks: Ticks, *, again: float) -> list[Chore]:
    """A worker's background work. Each chore runs when the worker's poll finds rows that are due for it.

    Work that a chore has taken falls due again after `again` seconds, in case this process dies.
    """
    return [
        Chore("mail", partial(service.mail.deliver_due, again=again)),
        Chore("signals", service.signals.announce_due),
        results.chore,
        Chore("ticks", partial(ticks.attend_to_due, again=again)),
    ]


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """What an open `Helix` holds. The runtime's own parts never get this, only the dependencies that they need."""

    loop: asyncio.AbstractEventLoop
    service: Service
    compaction: OnDemand
    retention: Retention
    health: HealthCheck


@asynccontextmanager
async def open_runtime(settings: Settings, catalog: Catalog) -> AsyncIterator[Runtime]:
    """Check the database, connect, and start executing runs if this process is a worker.

    On exit, the worker drains its runs and hands the unfinished ones over to other replicas.
    """
    settings.login.loop = asyncio.get_running_loop()
    survey = await preflight(settings.login, settings.schema)
    settings = replace(settings, connection_limit=survey.connection_limit)
    async with AsyncExitStack() as stack:
        db = await _open_pool(stack, settings, settings.pools.store)
        # Streamed tokens get a connection of their own, so that they never queue behind a burst of commits.
        tokens_db = await _open_pool(stack, settings, 1) if settings.worker and settings.pools.flusher else db
        tool_pool = ToolPool(db, settings.session_factory, settings.pools)
        stack.push_async_callback(tool_pool.close)
        result_pool = ToolPool(db, settings.session_factory, settings.pools.for_results)
        stack.push_async_callback(result_pool.close)
        identity = await ownership.store_identity(db)
        workflows = Workflows(settings, identity.name)
        agents = {name: loaded_agent(agent, catalog.agents) for name, agent in catalog.agents.items()}
        for agent in agents.values():
            await stack.enter_async_context(agent.in_use())

        feed, polling = Feed(db), Background()
        polling.spawn(feed.poll())
        polling.repeat(
            "close idle connections",
            partial(_give_up_idle, tool_pool, result_pool),
            settings.pools.idle_seconds / 2,
        )
        stack.push_async_callback(polling.close)
        stack.callback(feed.close)
        remote_stops = RemoteStops(db, agents, settings.deps)
        remote_stops.start()
        stack.push_async_callback(remote_stops.close)
        background = Background()  # Short tasks that should outlive the caller who began them.
        stack.push_async_callback(background.close, patience=FAREWELL_SECONDS)

        replica_id, recent = new_id(), RecentSessions()
        heartbeat = Heartbeat(settings, replica_id, list(agents), spare=db)
        flusher = Flusher(tokens_db, replica_id, lambda: heartbeat.beside_first_release)
        replica = Replica(id=replica_id, db=db, settings=settings, feed=feed, flusher=flusher, agents=agents)
        billing = Billing(db, settings, agents, background)
        limits = {name: agent.queue for name, agent in catalog.agents.items() if agent.queue is not None}
        queues = Queues(workflows, limits, settings.max_concurrent_runs)
        worker = Worker(replica, agents, workflows, queues, recent) if settings.worker else None
        service = _service(replica, agents, worker, workflows, recent, background, identity.secret)
        for waiters in (service.mail.fates, service.reads.later_runs):
            polling.spawn(waiters.poll())
            stack.callback(waiters.close)
        results = ResultDelivery(db, agents, settings, result_pool)
        stack.push_async_callback(results.close)
        await results.start()
        # These lists are filled in late to break a cycle: features and executors start children through the
        # service, the service needs the worker, and the worker needs the replica.
        replica.features.extend(features(service, agents, background, billing, remote_stops, results))
        replica.executors.extend(executors(service, tool_pool, remote_stops))
        retention = Retention(db, workflows, settings.retention, limits.values())

        if worker is not None:
            again = settings.failover_after / 2
            due_rows = chores(service, results, Ticks(db, service, background), again=again)
            dispatcher = RunDispatcher(
                db,
                worker,
                workflows,
                queues,
                agents,
                background,
                again=again,
                carry_out_stop=service.stops.carry_out,
                attend_to_questions=service.answers.attend,
                chores=due_rows,
            )
            sweep = Sweep(
                db=db,
                worker=worker,
                dispatcher=dispatcher,
                workflows=workflows,
                queues=queues,
                heartbeat=heartbeat,
                retention=retention,
                agents=list(agents),
                chores=due_rows,
                failover_after=settings.failover_after,
            )
            await Membership(
                settings=settings,
                db=db,
                worker=worker,
                workflows=workflows,
                queues=queues,
                heartbeat=heartbeat,
                sweep=sweep,
                flusher=flusher,
                background=background,
            ).join(stack)
        health = HealthCheck(db, background, worker, heartbeat)
        compaction = OnDemand(db, service.entries.committer, agents, billing, settings)
        yield Runtime(
            loop=asyncio.get_running_loop(),
            service=service,
            compaction=compaction,
            retention=retention,
            health=health,
        )


async def _open_pool(stack: AsyncExitStack, settings: Settings, size: int) -> Database:
    timeout, idle = settings.database_timeout, settings.pools.idle_seconds
    db = Database(settings.login, settings.schema, size=size, timeout=timeout, idle_seconds=idle)
    await db.open()
    stack.push_async_callback(db.close)
    return db


async def _give_up_idle(*pools: ToolPool) -> None:
    for pool in pools:
        pool.give_up_idle()
    host.give_up_idle_connections()


def _service(
    replica: Replica,
    agents: Mapping[str, LoadedAgent],
    worker: Worker | None,
    workflows: Workflows,
    recent: RecentSessions,
    background: Background,
    secret: str,
) -> Service:
    db, settings = replica.db, replica.settings
    committer = Committer(db, settings.limits, agents, worker)
    stops = Stops(db, committer, background, partial(hooks.report_abort, settings.deps))
    entries = Entries(db, committer, stops, recent, background, secret)
    answers = Answers(db, settings, committer, stops, background)
    reads = Reads(db, replica.feed, agents, worker, Waiters(partial(runs.runs_after, db)))
    return Service(
        entries=entries,
        answers=answers,
        mail=Mailboxes(db, committer, entries, reads, background, Waiters(partial(mail.fates, db))),
        signals=Signals(db, settings, answers, background),
        stops=stops,
        sessions=Sessions(db, committer, stops, workflows, recent, background),
        reads=reads,
        lists=Lists(db),
        inspection=Inspection(db),
        files=StoredFiles(db),
        schedules=Schedules(db, settings.limits),
        spending=Spending(db),
        retries=Retries(db, entries),
        exports=Exports(db),
        erasure=Erasure(db, stops, workflows, recent),
    )
