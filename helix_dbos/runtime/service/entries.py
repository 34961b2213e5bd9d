"""Starting, resuming and retrying: reading the session, and making the one commit that opens its run."""

from dataclasses import asdict, dataclass, field, replace

from helix_dbos.errors import (
    CommitOutcomeUnknownError,
    CommitStoppedError,
    CorruptRowError,
    HelixError,
    InvalidInputError,
    StaleStateError,
    StateSizeExceededError,
    TransportError,
    no_session,
)
from helix_dbos.runtime.cluster.recent import RecentSessions
from helix_dbos.runtime.engine import functions
from helix_dbos.runtime.service.committer import MAX_CONFLICTS, Committer, Started, before_any_write
from helix_dbos.runtime.service.stops import Stops
from helix_dbos.runtime.tasks import Background
from helix_dbos.session.checkpoints import StoredCheckpoint
from helix_dbos.session.entry import Entry
from helix_dbos.session.mail import Mail
from helix_dbos.session.model import Session
from helix_dbos.session.planners.opening import EntryPlanner, new_session, ownership_refusal, refusal
from helix_dbos.session.turns import CHANGED, last_shown_id
from helix_dbos.store import loading
from helix_dbos.store.app_transaction import AppTransaction
from helix_dbos.store.database import Database
from helix_dbos.store.loading import KeyedRun
from helix_dbos.store.mail import due_mail
from helix_dbos.values.json import JsonObject


@dataclass
class Entries:
    db: Database
    committer: Committer
    stops: Stops
    recent: RecentSessions
    background: Background
    secret: str = field(repr=False)

    def join(self, transaction: object) -> AppTransaction | None:
        """Wrap the app's transaction, so that our statements can run in it. Call this on the thread that owns it."""
        if transaction is None or isinstance(transaction, AppTransaction):
            return transaction
        return AppTransaction(self.db, transaction)

    async def enter(self, entry: Entry, transaction: AppTransaction | None = None) -> Started:
        """Begin a run, in the caller's transaction if there is one."""
        if transaction is not None:
            check_not_in_workflow()
        if (step_key := functions.next_step_key()) is not None:
            entry = replace(entry, idempotency_key=entry.idempotency_key or step_key)

        async def open_run() -> JsonObject:
            if transaction is None:
                # A caller that is cancelled must not leave a commit unsettled, or a committed run unstarted.
                started = await self.background.shielded(self._open(entry, None))
            else:
                async with transaction.savepoint():
                    started = await self._open(entry, transaction)
            return {"started": asdict(started)}

        started = (await functions.entry(open_run))["started"]
        # A replayed workflow may have a record from release 0.1, which is a list.
        return Started(**started) if isinstance(started, dict) else Started(*started)

    async def session_id_for(self, entry: Entry, transaction: AppTransaction | None = None) -> str:
        """The session that an entry is for: the one that it or its idempotency key names, or else a new one."""
        if entry.session_id is not None or entry.idempotency_key is None:
            return entry.session_id or entry.new_session_id()
        with before_any_write():
            return await loading.keyed_session_id(transaction or self.db, entry, self.secret)

    async def _open(self, entry: Entry, transaction: AppTransaction | None) -> Started:
        session_id = await self.session_id_for(entry, transaction)
        if transaction is None and (started := await self._open_without_reading(entry, session_id)):
            return started
        for _ in range(MAX_CONFLICTS):
            with before_any_write():
                window = "all" if entry.rewinds else loading.FOR_A_RUN
                key = entry.idempotency_key
                loaded = await loading.load(
                    transaction or self.db,
                    session_id,
                    window,
                    idempotency_key=key,
                    metadata=bool(entry.metadata),
                )
            if loaded is not None and loaded.repeated is not None:
                return _repeat(entry, loaded.session, loaded.repeated)
            if loaded is None and entry.kind != "start":
                raise no_session(session_id)
            session = loaded.session if loaded else new_session(entry, session_id)
            await self._check_last_seen(entry, session, transaction)
            try:
                if session.stop is not None and session.owner is None and transaction is None:
                    await self.stops.carry_out(session_id)
                    continue
                return await self._commit(entry, session, transaction)
            except StaleStateError:
                continue
            except CommitStoppedError:
                if entry.parent is not None or transaction is not None:
                    raise
        raise StaleStateError(f"Session '{session_id}' kept changing. Read it again.")

    async def _check_last_seen(
        self, entry: Entry, session: Session, transaction: AppTransaction | None
    ) -> None:
        """Refuse an entry from a chat page that has not seen the end of the history.

        The entry's commit compares the session's version, so no write can come between this check and that commit.
        """
        if entry.last_seen is None or session.running:  # A session that is running refuses any entry.
            return
        history = session.history
        if history.base:  # A summary may stand for the message that opened the turn.
            with before_any_write():
                history = (
                    await loading.load_existing(transaction or self.db, session.id, "turn")
                ).session.history
        if last_shown_id(history.messages) != entry.last_seen:
            raise StaleStateError(CHANGED)

    async def _open_without_reading(self, entry: Entry, session_id: str) -> Started | None:
        """Skip the read if the session is new, or is still in memory from its last turn. `None` means: read it.

        The commit is refused if the session has changed meanwhile, or has used the entry's idempotency key.
        """
        if entry.rewinds or entry.last_seen is not None:
            return None
        if entry.idempotency_key is not None and entry.session_id is None:
            return None  # The key names the session, which an earlier call may have made.
        guess = self.recent.take(session_id) if entry.session_id else new_session(entry, session_id)
        if guess is None or (entry.metadata and guess.metadata is None):
            return None
        try:
            return await self._commit(entry, guess, None)
        except (TransportError, CommitOutcomeUnknownError):
            raise
        except HelixError:
            if not guess.key:
                raise
        return None  # The copy in memory may be out of date, so the refusal needs a fresh read.

    async def _commit(self, entry: Entry, session: Session, transaction: AppTransaction | None) -> Started:
        if session.key and (refused := refusal(entry, session)):
            raise refused
        agent = await self.committer.prepared(session.agent)
        session.shape = agent.state if agent else None
        planner = EntryPlanner(entry, session, mail=await self._mail_before(entry, session, transaction))
        if entry.rewinds:
            planner = replace(planner, checkpoints=await self._checkpoints_of(session, transaction))
        return await self.open_planned(planner, transaction)

    async def _checkpoints_of(
        self, session: Session, transaction: AppTransaction | None
    ) -> list[StoredCheckpoint]:
        """A rewind since the session was read would have retired some of them, and the rest would not fit it."""
        db = transaction or self.db
        with before_any_write():
            checkpoints = await loading.live_checkpoints(db, session.key, session.version)
            now = await loading.load(db, session.id, "none")
        if now is None or (now.session.key, now.session.version) != (session.key, session.version):
            raise StaleStateError(f"Session '{session.id}' changed after it was read. Read it again.")
        return checkpoints

    async def open_planned(self, planner: EntryPlanner, transaction: AppTransaction | None) -> Started:
        entry, session = planner.entry, planner.session
        try:
            return await self.committer.open_run(session, entry.kind, planner.plan, transaction)
        except (StateSizeExceededError, InvalidInputError, CorruptRowError) as error:
            writes = any(staged.writes for staged in session.staged.values())
            if entry.rewinds or not (entry.parts or planner.mail) or not (writes and session.open_calls()):
                raise
            # The open step's writes must not keep the session from ever taking a message.
            return await self.committer.open_run(
                session, entry.kind, replace(planner, dropped=error).plan, transaction
            )

    async def _mail_before(
        self, entry: Entry, session: Session, transaction: AppTransaction | None
    ) -> list[Mail]:
        """The due mail that joins the history ahead of the entry's message. Timers that it withdraws are left out."""
        if not session.mail_due or entry.parts is None or entry.rewinds:
            return []
        with before_any_write():
            due = await due_mail(transaction or self.db, session.key, released=True)
        return [mail for mail in due if not mail.unless_message]


def check_not_in_workflow() -> None:
    """Refuse `transaction=` in the body of a DBOS workflow. Every verb that takes it calls this."""
    if functions.in_host_workflow():
        raise InvalidInputError(
            "transaction= cannot be used in the body of a DBOS workflow, where a replay would return a run "
            "that was rolled back. Put the transaction and the entry in one step."
        )


def _repeat(entry: Entry, session: Session, first: KeyedRun) -> Started:
    # A server decides for itself which users may see a session that was to be new.
    if refused := ownership_refusal(replace(entry, user_id=None) if entry.must_be_new else entry, session):
        raise refused
    if first.fingerprint != entry.fingerprint:
        raise InvalidInputError(
            f"The idempotency key {entry.idempotency_key!r} was already used on session '{session.id}' "
            "with a different message. Use a new key for a new message."
        )
    return Started(session.id, first.run_id, first.start_sequence, repeated=True)
