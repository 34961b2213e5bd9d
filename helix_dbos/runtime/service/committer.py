"""Committing on a caller's behalf, and handing a run that is opened that way to a worker."""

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

MAX_RIVALS = 100
"""How often a verb plans again because another writer got in first."""


@dataclass(frozen=True, slots=True)
class Started:
    """A run that exists. It is `repeated` if an earlier entry with the same idempotency key began it."""

    session_id: str
    run_id: str
    start_sequence: int
    repeated: bool = False


@contextmanager
def before_any_write() -> Iterator[None]:
    """Tell the caller that a failed read has left the session as it was."""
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
        """An agent, if it is defined here. A worker refuses one whose model is unusable."""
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
        """Make a commit that opens a run: this process's own if there is room, otherwise any worker's."""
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
        session.state_checked = session.shape is not None  # Its planner then had the agent's type.
        if worker and runner:
            worker.start(runner, child=child, session=session)
        elif worker:
            worker.wake.set()
        return Started(session.id, lease.run_id, head)


def _needs_keys(model: object) -> bool:
    """Whether a model is given by name, so that a process which runs nothing may lack the key to build it."""
    return any(isinstance(one, str) for one in (model if isinstance(model, list | tuple) else [model]))
