"""The frames of stream wire v2, apart from how they are written as bytes."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import TypeAlias

from helix_dbos.chunks import Chunk, parse_chunk
from helix_dbos.errors import ErrorDetail, HelixError, StreamDropError, StreamTruncatedError
from helix_dbos.session.formats import decoding
from helix_dbos.values.json import Json, JsonObject, loads

RUN_ENDED = "run_ended"
"""The type of the chunk that takes a terminal frame's place for a reader who follows a session. It is not stored."""


@dataclass(frozen=True, slots=True)
class ChunkFrame:
    """One durable chunk. A chunk whose `type` is `rewound` travels as the `rewound` event."""

    sequence: int
    chunk: JsonObject


@dataclass(frozen=True, slots=True)
class CaughtUp:
    """The backlog has been sent; what follows is live."""

    head: int


@dataclass(frozen=True, slots=True)
class Truncated:
    """Terminal: the cursor is below what is kept."""

    floor: int
    detail: ErrorDetail


@dataclass(frozen=True, slots=True)
class Fail:
    """Terminal: the run failed or, if `recoverable`, the server let go and the reader should attach again."""

    error: HelixError
    recoverable: bool = False


@dataclass(frozen=True, slots=True)
class End:
    """Terminal: the run completed, paused or was interrupted."""

    status: str
    output: Json = None
    state: JsonObject | None = None
    usage: JsonObject | None = None


Frame: TypeAlias = ChunkFrame | CaughtUp | Truncated | Fail | End


@dataclass(slots=True)
class StoredChunks:
    """Consecutive chunks, each still the line of JSON that was stored. `first` is the first one's sequence.

    `own` has the keys, such as `agentId`, that are left out of the lines of the session's own chunks.
    """

    first: int
    lines: Sequence[str]
    own: JsonObject


def frames_in(batch: Frame | StoredChunks) -> list[Frame]:
    """Parse stored chunks. Any other frame stands for itself."""
    if not isinstance(batch, StoredChunks):
        return [batch]
    with decoding("A stream's chunks"):
        chunks = loads(f"[{','.join(batch.lines)}]")
        return [ChunkFrame(sequence, batch.own | chunk) for sequence, chunk in enumerate(chunks, batch.first)]


async def one_by_one(batches: AsyncGenerator[Frame | StoredChunks, None]) -> AsyncGenerator[Frame, None]:
    """Yield the frames of each batch."""
    async with aclosing(batches):
        async for batch in batches:
            for frame in frames_in(batch):
                yield frame


async def chunks_of(frames: AsyncGenerator[Frame, None]) -> AsyncGenerator[Chunk, None]:
    """Yield the typed chunks of a stream, and raise unless it ends because its run did."""
    async with aclosing(frames):
        async for frame in frames:
            match frame:
                case ChunkFrame():
                    yield parse_chunk(frame.sequence, frame.chunk)
                case Truncated():
                    raise StreamTruncatedError(frame.detail["message"], floor=frame.floor)
                case Fail(recoverable=True):
                    raise StreamDropError(frame.error.message)
                case Fail() | End():
                    return
    raise StreamDropError("The stream ended before its run did. Attach again from the last sequence seen.")
