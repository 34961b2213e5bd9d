"""Printing a run as it happens: the agent's replies on stdout, and what it does on stderr."""

import sys

from helix_dbos import chunks
from helix_dbos.cli import terminal
from helix_dbos.cli.terminal import VALUE_CHARS, compact


class Transcript:
    """A terminal gets each word as it comes. A pipe gets a reply once no rewind can take it back."""

    def __init__(self, session_id: str) -> None:
        self._session_id = session_id
        self._live = sys.stdout.isatty()
        self._unsettled: list[chunks.TextDelta] = []
        self._in_line = False

    def show(self, chunk: chunks.Chunk) -> None:
        own = chunk.agent_id == self._session_id
        match chunk:
            case chunks.TextDelta() if own:
                self._unsettled.append(chunk)
                if self._live:
                    self._write(chunk.delta)
            case chunks.ReplyCommitted() if own:
                self.settle()
            case chunks.Rewound() if own:
                self._rewind(chunk.at_sequence or 0)
            case _ if (event := _event(chunk)) is not None:
                self._end_line()
                failed = isinstance(chunk, chunks.ToolEnd) and not chunk.success
                terminal.note(
                    event if own else f"  [{chunk.agent_type}] {event}", color="red" if failed else None
                )

    def settle(self) -> None:
        """The text so far can no longer be rewound, so print whatever has been held back of it."""
        if not self._live:
            self._write("".join(chunk.delta for chunk in self._unsettled))
        self._unsettled.clear()
        self._end_line()

    def _rewind(self, sequence: int) -> None:
        kept = [chunk for chunk in self._unsettled if chunk.sequence <= sequence]
        if self._live and len(kept) < len(self._unsettled):
            self._end_line()
            terminal.note("The unfinished reply above was discarded.", color="yellow")
        self._unsettled = kept

    def _write(self, text: str) -> None:
        if text:
            terminal.write(text)
            self._in_line = not text.endswith("\n")

    def _end_line(self) -> None:
        if self._in_line:
            self._write("\n")


def _event(chunk: chunks.Chunk) -> str | None:
    match chunk:
        case chunks.ToolStart():
            return f"-> {chunk.tool_name} {compact(chunk.arguments, VALUE_CHARS)}"
        case chunks.ToolEnd(success=True):
            return f"<- {chunk.tool_name} {compact(chunk.result, VALUE_CHARS)}"
        case chunks.ToolEnd():
            return f"<- {chunk.tool_name} failed: {chunk.error}"
        case chunks.Custom():
            return f" * {chunk.name} {compact(chunk.data, VALUE_CHARS)}"
    return None
