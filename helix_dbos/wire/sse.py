"""Server-sent events as bytes: the one encoder, and a decoder that takes a body in pieces of any size."""

import codecs
import re
from dataclasses import dataclass

from helix_dbos.values.json import Json, dumps

HEARTBEAT = b": heartbeat\n\n"
"""A comment. Readers skip it, and proxies see that the connection is in use."""

_LINE_END = re.compile(rb"\r\n|\r|\n")


@dataclass(frozen=True, slots=True)
class Event:
    """One event. As in a browser, `id` is the latest that the stream has set, and `name` defaults to `message`."""

    data: str
    name: str = "message"
    id: str = ""


def encode_event(data: bytes, *, name: str | None = None, id: int | None = None) -> bytes:
    """Write one event. A line break in `data` begins another `data:` line, so it cannot end the event."""
    head = b"" if id is None else b"id: %d\n" % id
    if name is not None:
        head += b"event: %b\n" % name.encode()
    if b"\n" in data or b"\r" in data:
        data = b"\ndata: ".join(_LINE_END.split(data))
    return b"%bdata: %b\n\n" % (head, data)


def encode_json(value: Json, *, name: str | None = None, id: int | None = None) -> bytes:
    """Write one event whose data is JSON."""
    return encode_event(dumps(value), name=name, id=id)


class EventDecoder:
    """Follows the HTML standard's rules for an event stream. An event that the body ends inside is never given."""

    def __init__(self) -> None:
        self._unfinished: list[bytes] = []
        self._first_line = True
        self._after_cr = False
        self._data: list[str] = []
        self._name = ""
        self._id = ""

    def feed(self, piece: bytes) -> list[Event]:
        """Take the next bytes, and return the events that they complete."""
        if not piece:
            return []
        # A CR ends its line at once, so an LF that follows in the next piece must not end another.
        skip, self._after_cr = self._after_cr and piece.startswith(b"\n"), piece.endswith(b"\r")
        *lines, rest = _LINE_END.split(piece[1:] if skip else piece)
        if lines:
            lines[0] = b"".join([*self._unfinished, lines[0]])
            self._unfinished.clear()
        self._unfinished.append(rest)
        return [event for line in lines if (event := self._take(line)) is not None]

    def _take(self, line: bytes) -> Event | None:
        if self._first_line:
            line, self._first_line = line.removeprefix(codecs.BOM_UTF8), False
        if not line:
            return self._dispatch()
        # No character's encoding holds a CR or an LF, so a whole line holds only whole characters.
        field, _, value = line.decode(errors="replace").partition(":")
        value = value.removeprefix(" ")
        if field == "data":
            self._data.append(value)
        elif field == "event":
            self._name = value
        elif field == "id" and "\0" not in value:
            self._id = value
        return None

    def _dispatch(self) -> Event | None:
        event = Event("\n".join(self._data), self._name or "message", self._id) if self._data else None
        self._data, self._name = [], ""
        return event
