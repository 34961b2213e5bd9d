"""Starting runs: reading the session, making the entry's commit, and handing the run to a worker."""

from __future__ import annotations

import asyncio
import contextvars
import hashlib
import json
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from helix_dbos.errors import (
    CommitNotAppliedError,
    CommitOutcomeUnknownError,
    CommitStoppedError,
    CorruptRowError,
    HelixError,
    InvalidInputError,
    StaleStateError,
    StateSizeExceededError,
    TransportError,
)
from helix_dbos.runtime.agents import Known
from helix_dbos.runtime.engine import workflow
from helix_dbos.runtime.features.local_child import prepare_to_stop_children
from helix_dbos.session.commits import Commit, EntryKind, Opening
from helix_dbos.session.model import Session, new_id
from helix_dbos.session.planners.opening import Entry, new_session, not_theirs, plan, refusal
from helix_dbos.store.app_transaction import Joined
from helix_dbos.store.loading import live_checkpoints, load, no_session
from helix_dbos.store.ownership import Lease
from helix_dbos.store.sending import send, send_in_transaction
from helix_dbos.store.writes import bind_commit
from helix_dbos.values.json import JsonObject, dumps

if TYPE_CHECKING:
    from helix_dbos.runtime.wiring import Runtime

MAX_RIVALS = 100
"""How often an entry plans again because another writer got in first."""
_MAX_SENDS = 5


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


class Entries:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    async def enter(self, entry: Entry, transaction: Joined | None = None) -> Started:
        """Begin a run, in the caller's transaction if there is one. In a host's DBOS workflow this is a step."""
        if (place := workflow.place_in_host_workflow()) is None:
            return await self._enter(entry, transaction)
        if transaction is not None:
            raise InvalidInputError(
                "transaction= cannot be used in the body of a DBOS workflow, where a replay would return a run "
                "that was rolled back. Put the transaction and the entry in one step."
            )
        # The host may crash after our commit and before DBOS records the step, so it must be safe to repeat.
        entry = replace(entry, idempotency_key=entry.idempotency_key or _digest(place))

        async def recorded() -> JsonObject:
            try:
                return {"started": list(astuple(await self._enter(entry, None)))}
            except HelixError as error:
                return {"error": error.to_json()}

        outcome = await workflow.entry_step(recorded)
        if "error" in outcome:
            raise HelixError.from_json(outcome["error"])
        return Started(*outcome["started"])

    async def _enter(self, entry: Entry, transaction: Joined | None) -> Started:
        if transaction is not None:
            async with transaction.savepoint():
                return await self._until_settled(entry, transaction)
        # A caller that is cancelled must not leave a commit unsettled, or a committed run unstarted.
        task = self._runtime.errands.spawn(
            self._until_settled(entry, None), context=contextvars.copy_context()
        )
        return await asyncio.shield(task)

    async def _until_settled(self, entry: Entry, transaction: Joined | None) -> Started:
        session_id = entry.session_id or session_id_for(entry)
        guess = None
        if entry.idempotency_key is None and transaction is None:
            guess = (
                self._runtime.recent.take(session_id) if entry.session_id else new_session(entry, session_id)
            )
        if guess is not None:
            try:
                return await self._commit(entry, guess, None)
            except (TransportError, CommitOutcomeUnknownError):
                raise
            except HelixError:
                if not guess.key:
                    raise  # Any other refusal counts only if a fresh read bears it out.
        for _ in range(MAX_RIVALS):
            with before_any_write():
                executor = transaction or self._runtime.db
                loaded = await load(executor, session_id, idempotency_key=entry.idempotency_key)
            if loaded is not None and loaded.repeated is not None:
                # A server decides for itself which users may see a session that was to be new.
                asker = replace(entry, user_id=None) if entry.must_be_new else entry
                if refused := not_theirs(asker, loaded.session):
                    raise refused
                return _repeat(entry, session_id, *loaded.repeated)
            if loaded is None and entry.kind != "start":
                raise no_session(session_id)
            session = loaded.session if loaded else new_session(entry, session_id)
            try:
                if session.stop is not None and session.owner is None and transaction is None:
                    await self._runtime.stops.carry_out(session_id)
                    continue
                return await self._commit(entry, session, transaction)
            except StaleStateError:
                continue
            except CommitStoppedError:
                if entry.lineage is not None or transaction is not None:
                    raise
        raise StaleStateError(f"Session '{session_id}' kept changing. Read it again.")

    async def _commit(self, entry: Entry, session: Session, transaction: Joined | None) -> Started:
        runtime = self._runtime
        if session.key and (refused := refusal(entry, session)):
            raise refused
        known = await self.prepared(session.agent)
        session.shape = known.state if known else None
        executor = transaction or runtime.db
        marks = await live_checkpoints(executor, session.key, session.version) if entry.rewinds else []
        stop_children = prepare_to_stop_children(runtime, session, abort=False)
        started = partial(self.open_run, session, entry.kind, known, transaction=transaction)
        try:
            run = await started(lambda opening: plan(entry, session, known, opening, marks, None))
        except (StateSizeExceededError, InvalidInputError, CorruptRowError) as error:
            writes = any(staged.writes for staged in session.staged.values())
            if entry.rewinds or entry.parts is None or not (writes and session.open_calls()):
                raise
            # The open step's writes must not keep the session from ever taking a message.
            run = await started(partial(_plan_without_writes, entry, session, known, error))
        if entry.parts is not None and transaction is None:
            stop_children()
        return run

    async def prepared(self, agent: str) -> Known | None:
        """An agent, if it is defined here. A worker refuses one whose model is unusable."""
        known = self._runtime.known.get(agent)
        if known is not None and (self._runtime.worker or not isinstance(known.agent.model, str)):
            await known.prepare()
        return known

    async def open_run(
        self,
        session: Session,
        kind: EntryKind,
        known: Known | None,
        planner: Callable[[Opening], Commit],
        *,
        transaction: Joined | None = None,
    ) -> Started:
        """Make a commit that opens a run: this process's own if there is room, otherwise any worker's."""
        runtime, worker = self._runtime, self._runtime.worker
        lease, head = Lease(session.id, new_id(), 1), session.head
        runner = (
            worker.reserve(lease, known, child=session.parent is not None)
            if worker and known and not transaction
            else None
        )
        try:
            commit = planner(
                Opening(entry=kind, run_id=lease.run_id, owner=worker.id if worker and runner else None)
            )
            await self.commit(session, commit, transaction)
        except BaseException:
            if runner is not None:
                runner.abandon()
            raise
        session.state_checked = known is not None and (kind != "answer" or session.state_checked)
        if worker and runner:
            worker.begin(runner, session)
        else:
            runtime.wake_worker()
        return Started(session.id, lease.run_id, head)

    async def commit(self, session: Session, commit: Commit, transaction: Joined | None = None) -> None:
        """Commit on a caller's behalf. Attempts are bounded, so that the caller gets an answer."""
        db, loop = self._runtime.db, asyncio.get_running_loop()
        write = bind_commit(session, commit, self._runtime.settings.limits)
        if transaction is not None:
            return await send_in_transaction(transaction, write)
        began = loop.time()
        for sends in range(1, _MAX_SENDS + 1):
            try:
                return await send(db, write)
            except (CommitNotAppliedError, CommitOutcomeUnknownError):
                if sends == _MAX_SENDS or (sends > 1 and loop.time() - began > db.timeout / 2):
                    raise
            await asyncio.sleep(0.025 * 2**sends)
        return None


def _plan_without_writes(
    entry: Entry, session: Session, known: Known | None, error: HelixError, opening: Opening
) -> Commit:
    return plan(entry, session, known, opening, [], error)


def _digest(facts: object) -> str:
    return hashlib.sha256(dumps(facts)).hexdigest()[:32]


def session_id_for(entry: Entry) -> str:
    """A key with no session id names its session too, or a repeat would start a second one."""
    if entry.idempotency_key is None:
        return str(uuid.uuid4())
    # A user's context may change between a request and its resend. With no user, only that tells tenants apart.
    tenant = json.dumps(entry.context or {}, sort_keys=True) if entry.user_id is None else None
    return str(uuid.UUID(_digest([entry.user_id, entry.agent, tenant, entry.idempotency_key])))


def _repeat(entry: Entry, session_id: str, run_id: str, start_sequence: int, fingerprint: str) -> Started:
    if fingerprint != entry.fingerprint:
        raise InvalidInputError(
            f"The idempotency key {entry.idempotency_key!r} was already used on session '{session_id}' "
            "with a different message. Use a new key for a new message."
        )
    return Started(session_id, run_id, start_sequence, repeated=True)
