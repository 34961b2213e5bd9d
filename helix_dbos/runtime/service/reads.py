"""Reading runs: their results, their streams, and snapshots."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial

from pydantic import TypeAdapter

from helix_dbos.chunks import Chunk
from helix_dbos.errors import (
    InvalidInputError,
    ResultTimeoutError,
    StaleStateError,
    StreamDropError,
    StreamTruncatedError,
    no_session,
)
from helix_dbos.limits import check_count, check_seconds
from helix_dbos.results import PendingCall, RunResult, Snapshot
from helix_dbos.runtime.agents import LoadedAgent
from helix_dbos.runtime.cluster.worker import Worker
from helix_dbos.runtime.engine import functions
from helix_dbos.runtime.streams.feed import Feed, Watch
from helix_dbos.runtime.streams.waiters import Waiters
from helix_dbos.runtime.tasks import through_outages
from helix_dbos.session.ids import is_uuid
from helix_dbos.session.turns import RunEnding
from helix_dbos.session.window import opens_turn
from helix_dbos.store import loading
from helix_dbos.store.database import Database
from helix_dbos.store.files import made_whole
from helix_dbos.store.loading import Extent, Loaded, Revision, load, load_existing, may_have_message
from helix_dbos.store.runs import FoundRun, RunRecord, find_run, has_paused, read_run, run_at
from helix_dbos.values.json import JsonObject, check_session_id
from helix_dbos.wire.frames import (
    RUN_ENDED,
    CaughtUp,
    ChunkFrame,
    End,
    Fail,
    Frame,
    StoredChunks,
    Truncated,
    chunks_of,
    one_by_one,
)


@dataclass
class Reads:
    db: Database
    feed: Feed
    agents: Mapping[str, LoadedAgent]
    worker: Worker | None
    later_runs: Waiters[FoundRun, str | None]

    async def run(self, session_id: str, run_id: str | None = None) -> RunRecord:
        """How a run stands now, by default the current one."""
        return await read_run(self.db, check_session_id(session_id), run_id)

    async def result(
        self, session_id: str, run_id: str | None = None, timeout: float | None = None
    ) -> RunResult:
        """Wait for a run's result, and type it if its agent is defined here."""
        check_seconds(timeout, "timeout", zero=True)
        agent, result = await self._wait(session_id, run_id, timeout)
        if functions.in_host_workflow() and (run_id is None or await self._has_paused(result)):
            result = await self._as_first_read(result)
        return self.agents[agent].typed(result) if agent in self.agents else result

    async def _has_paused(self, result: RunResult) -> bool:
        if result.status in ("paused", "completed"):
            return result.status == "paused"
        return await through_outages(partial(has_paused, self.db, result.run_id))

    async def _as_first_read(self, result: RunResult) -> RunResult:
        """Give a replayed workflow the run and the pending calls that it found the first time.

        The workflow has answered those calls since, and DBOS has recorded each answer as a step. If it found other
        calls now, its steps would no longer match their records.
        """

        async def read() -> JsonObject:
            pending = TypeAdapter(Sequence[PendingCall]).dump_python(result.pending, mode="json")
            return {"runId": result.run_id, "paused": result.status == "paused", "pending": pending}

        first = await functions.recorded_result(read)
        if first["runId"] != result.run_id:
            result = await self.json_result(result.session_id, first["runId"])
        if not first["paused"]:
            return result
        pending = TypeAdapter(list[PendingCall]).validate_python(first["pending"])
        return replace(result, status="paused", pending=pending, error=None)

    async def json_result(self, session_id: str, run_id: str | None = None) -> RunResult:
        """Wait for a run's result, with its state and output as JSON."""
        return (await self._wait(session_id, run_id, None))[1]

    async def _wait(
        self, session_id: str, run_id: str | None, timeout: float | None
    ) -> tuple[str, RunResult]:
        worker, checked = self.worker, check_session_id(session_id)
        agent = worker.agent_running(checked, run_id) if worker and is_uuid(run_id) else None
        clock = asyncio.timeout(timeout or None)
        try:
            async with clock:
                if agent is None or run_id is None:
                    # A caller that has a run's id knows that the run exists, so it waits out a database outage.
                    read = partial(self.run, session_id, run_id)
                    record = await (through_outages(read) if run_id else read())
                    if record.result is not None:
                        return record.agent, record.result
                    agent, run_id = record.agent, record.run_id
                if timeout != 0:
                    with self.feed.watch(run_id) as watch:
                        await watch.next()
                    return agent, await self._ended(session_id, watch)
        except TimeoutError:
            if not clock.expired():
                raise
        raise ResultTimeoutError(
            f"The run of session '{session_id}' has not ended after {timeout} s. It goes on."
        )

    async def _ended(self, session_id: str, watch: Watch) -> RunResult:
        result = watch.result or (await through_outages(partial(self.run, session_id, watch.run_id))).result
        assert result is not None
        return result

    async def snapshot(self, session_id: str) -> Snapshot:
        stored = await self.stored_snapshot(session_id)
        whole = partial(made_whole, self.db, stored.session_id)
        return replace(stored, messages=await whole(stored.messages), staged=await whole(stored.staged))

    async def stored_snapshot(
        self, session_id: str, window: Extent = "all", since: str | None = None
    ) -> Snapshot:
        """A snapshot without the bytes of files and large results. `window` and `since` are as for `load`."""
        if (loaded := await load(self.db, check_session_id(session_id), window, since=since)) is None:
            raise no_session(session_id)
        return _snapshot_of(loaded)

    async def last_turns(self, session_id: str, turns: int) -> tuple[Snapshot, int]:
        """A stored snapshot with the last turns of the history, and the position at which they begin."""
        if (loaded := await load(self.db, session_id, "page", turns=turns)) is None:
            raise no_session(session_id)
        return _snapshot_of(loaded), loaded.session.history.base

    async def turns_before(self, session_id: str, turns: int, before: int) -> tuple[Snapshot, int]:
        """Like `last_turns`, for the turns before the position `before`. The message at that position is included."""
        page = await loading.earlier_page(self.db, session_id, turns, before)
        if page.end != before + 1 or not opens_turn(page.last):
            raise StaleStateError(
                "The history has changed since that page was read. Read it again from its end."
            )
        return replace(await self.stored_snapshot(session_id, "none"), messages=page.messages), page.base

    async def endings(self, snapshot: Snapshot) -> list[RunEnding]:
        """How the runs that wrote a snapshot's messages ended."""
        run_ids = {message.run_id for message in snapshot.messages if message.run_id}
        return await loading.run_endings(self.db, snapshot.session_id, run_ids)

    async def revision(self, session_id: str) -> Revision:
        return await loading.revision(self.db, session_id)

    async def questions(self, session_id: str) -> dict[str, PendingCall | None]:
        """Every call that has ever been pending in a session, by id. One that is no longer pending maps to `None`."""
        session = (await load_existing(self.db, session_id, "none")).session
        return dict.fromkeys(session.asked) | {call.tool_call_id: call for call in session.pending()}

    async def may_have_message(self, session_id: str, message_ids: Sequence[str]) -> bool:
        """`False` only if no user's message in the history, and no mail, has one of these ids."""
        return await may_have_message(self.db, session_id, message_ids)

    async def has_key(self, session_id: str, idempotency_key: str) -> bool:
        """Whether an entry with this key has opened a run of the session."""
        loaded = await load(self.db, session_id, "none", idempotency_key=idempotency_key)
        return loaded is not None and loaded.repeated is not None

    async def run_at(self, session_id: str, sequence: int) -> str | None:
        """The id of the run that the chunk after this sequence belongs to, or else of the latest."""
        check_count(sequence, "The stream cursor", minimum=0)
        return await run_at(self.db, check_session_id(session_id), sequence)

    async def follow(
        self, session_id: str, *, from_sequence: int | None = None, run_id: str | None = None
    ) -> AsyncGenerator[Chunk, None]:
        """The chunks of a run and of every later one, with a `RunEnded` after each. It never ends by itself."""
        batches = await self.later_batches(session_id, from_sequence=from_sequence, run_id=run_id)
        async with aclosing(chunks_of(one_by_one(batches))) as chunks:
            async for chunk in chunks:
                yield chunk

    async def later_batches(
        self,
        session_id: str,
        *,
        from_sequence: int | None = None,
        run_id: str | None = None,
        between_runs: Callable[[], Awaitable[object]] | None = None,
    ) -> AsyncGenerator[Frame | StoredChunks, None]:
        """Like `batches`, but a run's end is a `run_ended` chunk, and the stream goes on into the next run.

        `between_runs` is awaited before each later run, and may raise to end the stream.
        """
        session_id = check_session_id(session_id)
        if run_id is None and from_sequence is not None:
            run_id = await self.run_at(session_id, from_sequence)
        run, cursor = await self._beginning(session_id, from_sequence, run_id)
        return self._later_batches(session_id, run, cursor, between_runs)

    async def _later_batches(
        self,
        session_id: str,
        run: FoundRun,
        cursor: int,
        between_runs: Callable[[], Awaitable[object]] | None,
    ) -> AsyncGenerator[Frame | StoredChunks, None]:
        head, live = run.head, False
        while True:
            batches = self._batches(session_id, run.run_id, run.agent, head=run.head, cursor=cursor)
            async with aclosing(batches):
                async for batch in batches:
                    match batch:
                        case StoredChunks():
                            cursor = batch.first + len(batch.lines) - 1
                            yield batch
                        case CaughtUp() if not live and cursor >= head:
                            live = True
                            yield batch
                        case Truncated() | Fail(recoverable=True):
                            yield batch
                            return
            ended = await through_outages(partial(find_run, self.db, session_id, run.run_id))
            if cursor < (ended.end_sequence or 0):  # It was paused, and a stop has just ended it again.
                continue
            if ended.entry != "create":
                own = {"agentId": session_id, "agentType": ended.agent}
                yield ChunkFrame(
                    cursor, own | {"type": RUN_ENDED, "runId": run.run_id, "status": ended.status}
                )
            if (later := await self.later_runs.wait(ended)) is None:
                raise no_session(session_id)
            if between_runs is not None:
                await between_runs()
            run = await through_outages(partial(find_run, self.db, session_id, later))

    async def frames(
        self, session_id: str, *, from_sequence: int | None = None, run_id: str | None = None
    ) -> AsyncGenerator[Frame, None]:
        """Like `batches`, with a frame for each chunk."""
        return one_by_one(await self.batches(session_id, from_sequence=from_sequence, run_id=run_id))

    async def batches(
        self, session_id: str, *, from_sequence: int | None = None, run_id: str | None = None
    ) -> AsyncGenerator[Frame | StoredChunks, None]:
        """Open a stream. Anything wrong with the request is raised here, before the first frame.

        The frames run from the cursor, or else the run's start, to one terminal frame when that run ends.
        """
        session_id = check_session_id(session_id)
        if self.worker and run_id is not None and from_sequence is not None and is_uuid(run_id):
            check_count(from_sequence, "The stream cursor", minimum=0)
            agent = self.worker.agent_running(session_id, run_id)
            if agent is not None and self.feed.is_head(run_id, from_sequence):
                return self._batches(session_id, run_id, agent, head=from_sequence, cursor=from_sequence)
        run, cursor = await self._beginning(session_id, from_sequence, run_id)
        return self._batches(session_id, run.run_id, run.agent, head=run.head, cursor=cursor)

    async def _beginning(
        self, session_id: str, from_sequence: int | None, run_id: str | None
    ) -> tuple[FoundRun, int]:
        if from_sequence is not None:
            check_count(from_sequence, "The stream cursor", minimum=0)
        run = await find_run(self.db, session_id, run_id)
        if from_sequence is not None and from_sequence > run.head:
            raise InvalidInputError(f"The stream cursor is past the stream's last sequence, {run.head}.")
        return run, run.start_sequence if from_sequence is None else from_sequence

    async def _batches(
        self, session_id: str, run_id: str, agent: str, *, head: int, cursor: int
    ) -> AsyncGenerator[Frame | StoredChunks, None]:
        own = {"agentId": session_id, "agentType": agent}
        live = False
        try:
            with self.feed.watch(run_id, cursor) as watch:
                while True:
                    if not live and cursor >= head:
                        live = True
                        yield CaughtUp(cursor)
                    if (batch := await watch.next()) is None:
                        break
                    first, lines = batch
                    cursor = first + len(lines) - 1
                    yield StoredChunks(first, lines, own)
            if not live:
                yield CaughtUp(cursor)
            result = await self._ended(session_id, watch)
        except StreamTruncatedError as error:
            yield Truncated(error.floor, error.detail)
        except StreamDropError as error:
            yield Fail(error, recoverable=True)
        else:
            yield (
                Fail(result.error)
                if result.error
                else End(result.status, result.output, result.state, result.usage.to_json())
            )


def _snapshot_of(loaded: Loaded) -> Snapshot:
    session = loaded.session
    return Snapshot(
        session_id=session.id,
        run_id=session.run_id,
        status=session.status,
        messages=session.history.messages,
        state=session.state,
        pending=session.pending(),
        stream_sequence=loaded.committed_head,
        staged=list(filter(None, map(session.result_of, session.open_calls()))),
        output=loaded.output,
        error=loaded.error,
    )
