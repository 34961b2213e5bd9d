"""Following a run's stream, or a whole session's, across any number of connections."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from helix_dbos.client.transport import Transport, back_off, present
from helix_dbos.errors import HelixError, SetupError, StreamDropError, StreamTruncatedError
from helix_dbos.wire.frames import RUN_ENDED, CaughtUp, ChunkFrame, End, Fail, Frame, Truncated

_HEALTHY_SECONDS = 5
"""A connection that stays live this long resets the count of failures, even if it brings no chunk."""


async def follow(
    transport: Transport, session_id: str, cursor: int | None, run_id: str | None, *, later_runs: bool = False
) -> AsyncGenerator[Frame, None]:
    """Yield each chunk after `cursor` once, `CaughtUp` once, and then the run's terminal frame.

    With `later_runs`, each run ends in one `run_ended` chunk instead, and the next run follows.
    A drop is never yielded. It is raised once `max_retries` connections in a row have brought nothing.
    """
    failures, caught_up, last_ended = 0, False, None
    while True:
        live_since = None
        query = present(sessionId=session_id, runId=run_id, fromSequence=cursor, follow=later_runs or None)
        try:
            async with aclosing(transport.attach(query)) as frames:
                async for followed, frame in frames:
                    run_id = run_id or followed  # By the next connection, another run may be the current one.
                    match frame:
                        case ChunkFrame(_, {"type": str(kind), "runId": str(ended)}) if kind == RUN_ENDED:
                            # A new connection repeats the last ending, so skip that. The status is compared
                            # too, because a paused run ends a second time if it is stopped.
                            if (ending := (ended, frame.chunk.get("status"))) != last_ended:
                                run_id, last_ended = ended, ending
                                cursor, failures = frame.sequence, 0
                                yield frame
                        case ChunkFrame() if (gap := _gap(frame, cursor)) is not None:
                            yield gap
                            return
                        case ChunkFrame() if cursor is None or frame.sequence > cursor:
                            cursor, failures = frame.sequence, 0
                            yield frame
                        case ChunkFrame():
                            pass
                        case CaughtUp():
                            live_since = time.monotonic()
                            if not caught_up:
                                caught_up = True
                                yield frame
                        case Fail(recoverable=True):
                            raise StreamDropError(frame.error.message)
                        case End() | Fail() if later_runs:
                            raise SetupError("This server follows only one run at a time. Upgrade it.")
                        case _:
                            yield frame
                            return
            raise StreamDropError("The stream ended before its run did. Attach again from your cursor.")
        except HelixError as error:
            if live_since is not None and time.monotonic() - live_since > _HEALTHY_SECONDS:
                failures = 0
            if not error.retryable or failures >= transport.max_retries:
                raise
        await back_off(failures)
        failures += 1


def _gap(frame: ChunkFrame, cursor: int | None) -> Truncated | None:
    """`Truncated`, if this is a rewind whose `minSequence` says that chunks the reader never saw were removed."""
    floor = frame.chunk.get("minSequence") if frame.chunk["type"] == "rewound" else None
    if not isinstance(floor, int) or cursor is None or cursor >= floor:
        return None
    error = StreamTruncatedError(f"Chunks before {floor} were removed. Take a snapshot.", floor=floor)
    return Truncated(floor, error.detail)
