"""Storing a tool's result once, when its message and its `tool_end` chunk go in the same commit.

The chunk is stored with a marker in place of the result. Its row says which bytes of the message to put back, and
the view `agent_chunks` does that for every reader.
"""

from collections.abc import Sequence
from typing import NamedTuple

from helix_dbos.session.stream import NewChunk
from helix_dbos.values.json import dumps

_MARKER = "\x1a"
"""JSON text never holds a raw control character."""
_MIN_BYTES = 200


class Excerpt(NamedTuple):
    """Some bytes of a message's stored body. `start` counts from 1, as Postgres does."""

    position: int
    start: int
    length: int

    @property
    def column(self) -> str:
        return f"{{{self.position},{self.start},{self.length}}}"


def without_last_result(
    stored_chunks: str, chunks: Sequence[NewChunk], messages: bytes, first_position: int
) -> tuple[str, Excerpt | None]:
    """Return the text of a commit's chunks with the last result taken out, and where to find that result.

    `messages` has the commit's new messages as lines of "role microseconds body". The text comes back as it was
    if the result is short, or if it is not in one of those lines.
    """
    results = [
        chunk.body["result"]
        for chunk in chunks
        if chunk.body["type"] == "tool_end" and "result" in chunk.body
    ]
    if not results or len(result := dumps(results[-1])) < _MIN_BYTES:
        return stored_chunks, None
    before, found, after = stored_chunks.rpartition(result.decode())
    at = messages.rfind(result)
    line = messages.rfind(b"\n", 0, max(at, 0)) + 1
    if not found or at < 0 or not messages.startswith(b"tool ", line):
        return stored_chunks, None
    body = messages.index(b"{", line)
    position = first_position + messages.count(b"\n", 0, line)
    return f"{before}{_MARKER}{after}", Excerpt(position, at - body + 1, len(result))
