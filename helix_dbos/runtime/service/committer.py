"""Making commits for callers outside any run, and handing the runs that they open to a worker."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from helix_dbos.errors import CommitNotAppliedError, TransportError
from helix_dbos.limits import StoreLimits
from helix_dbos.runtime.agents import LoadedAgent
from helix_dbos.runtime.cluster.worker import Worker
from helix_dbos.session.commits import Commit
from helix_dbos.session.effects.runs import EntryKind, OpenRun
from helix_dbos.session.ids import new_id
from helix_dbos.session.model import Session
from helix_dbos.store.database import Database, Queryable
from helix_dbos.store.ownership import Lease
from helix_dbos.store.sending import send_for_caller, send_in_transaction
from helix_dbos.store.writes import encode_commit

MAX_CONFLICTS = 100
"""How many times a verb reads the session and tries again, when other writers keep committing first."""


@dataclass(frozen=True, slots=True)
class Started:
    """A run that exists. It is `repeated` if an earlier entry with the same idempotency key began it."""

    session_id: str
    run_id: str
    start_sequence: int
    repeated: bool = False


@contextmanager
def before_any_write() -> Iterator[None]:
    """Wrap reads that come before a verb's write. If one fails, the error says that nothing was written."""
    try:
        yield
    except TransportError as error:
        raise CommitNotAppliedError(f"Nothing was written. {error}") from error.__cause__


@dataclass
class Committer:
    db: Database
    limits: StoreLimits
    agents: Mapping[str, LoadedAgent]
    worker: Worker | None

    async def commit(self, session: Session, commit: Commit, transaction: Queryable | None = None) -> None:
        write = encode_commit(session, commit, self.limits)
        await (send_in_transaction(transaction, write) if transaction else send_for_caller(self.db, write))

    async def prepared(self, name: str) -> LoadedAgent | None:
        """The agent with this name, or `None` if it is not defined here. Raises if its model is unusable.

        A process that is not a worker does not check a model that is given by name, as it may lack the API key.
        """
        agent = self.agents.get(name)
        if agent is not None and (self.worker or not _needs_keys(agent.definition.model)):
            await agent.prepare()
        return agent

    async def open_run(
        self,
        session: Session,
        kind: EntryKind,
        plan: Callable[[OpenRun], Commit],
        transaction: Queryable | None = None,
    ) -> Started:
        """Make a commit that opens a run. This process executes the run if it has room. Otherwise it is queued."""
        worker, agent, child = self.worker, self.agents.get(session.agent), session.parent is not None
        lease, head = Lease(session.id, new_id(), 1), session.head
        runner = (
            worker.reserve(lease, agent, session.lane, child=child)
            if worker and agent and not transaction
            else None
        )
        try:
            opening = OpenRun(entry=kind, run_id=lease.run_id, owner=worker.id if worker and runner else None)
            await self.commit(session, plan(opening), transaction)
        except BaseException:
            if runner is not None:
                runner.abandon()
            raise
        # If the agent's state type was known, the planner has already checked the state against it.
        session.state_checked = session.shape is not None
        if worker and runner:
            worker.start(runner, child=child, session=session)
        elif worker:
            worker.wake.set()
        return Started(session.id, lease.run_id, head)


def _needs_keys(model: object) -> bool:
    """Whether a model is given by name, so that a process which runs nothing may lack the key to build it."""
    return any(isinstance(one, str) for one in (model if isinstance(model, list | tuple) else [model]))
