"""How values and messages are written in columns, so that they read back equal."""

import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import cast

from helix_dbos.messages import Message, Role, ToolResult, part_from_json, part_to_json
from helix_dbos.session.formats import flagged_notice
from helix_dbos.values.json import Json, dumps, loads

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_ESCAPE = "\ufdd0"  # A noncharacter, so real text almost never pays for the escaping.
_ESCAPE_BYTES = _ESCAPE.encode()
_NEEDS_ESCAPE = re.compile(rb"\\\\|\\u0000|" + _ESCAPE_BYTES)
_ESCAPES = {rb"\\": rb"\\", rb"\u0000": _ESCAPE_BYTES + b"0", _ESCAPE_BYTES: _ESCAPE_BYTES * 2}
_ESCAPED = re.compile(f"{_ESCAPE}[0{_ESCAPE}]")
_LARGE_FLOAT = re.compile(rb"e\+?\d+(?:[,\]}]|\Z)")
_STRING_OR_LARGE_FLOAT = re.compile(rb'"(?:[^"\\]++|\\.)*+"|(?<![\d.])\d++(?:\.\d++)?e\+?\d++')


def to_jsonb(value: Json) -> bytes:
    """Encode a value for `jsonb`, which refuses NUL and would read `1e23` back as an integer."""
    text = dumps(value)
    if rb"\u0000" in text or _ESCAPE_BYTES in text:
        text = _NEEDS_ESCAPE.sub(lambda found: _ESCAPES[found[0]], text)
    if _LARGE_FLOAT.search(text):
        text = _STRING_OR_LARGE_FLOAT.sub(_spell_out, text)
    return text


def _spell_out(found: re.Match[bytes]) -> bytes:
    token = found[0]
    return token if token.startswith(b'"') else f"{Decimal(token.decode()):f}.0".encode()


def from_jsonb(text: str) -> Json:
    """Decode the text of a `jsonb` column."""
    if _ESCAPE in text:
        text = _ESCAPED.sub(lambda found: r"\u0000" if found[0][1] == "0" else _ESCAPE, text)
    return loads(text)


def message_body(message: Message) -> bytes:
    """A message's `body` column. Its length is the message's size."""
    body = {"id": message.id, "parts": [part_to_json(part) for part in message.parts]}
    return dumps(body | {"metadata": message.metadata} if message.metadata else body)


def message_from(body: Json, role: str, run_id: str | None = None, stored_at: str | None = None) -> Message:
    """Rebuild a message from its columns. A staged result has no run or time until it is promoted."""
    parts = tuple(part_from_json(part) for part in body["parts"])
    if role not in ("user", "assistant", "tool") or (role == "tool" and not isinstance(parts[0], ToolResult)):
        raise ValueError("its role does not fit its parts")
    at = datetime.now(UTC) if stored_at is None else moment(stored_at)
    metadata = flagged_notice(body.get("metadata", {}), parts)
    return Message(cast(Role, role), parts, metadata, body["id"], run_id, at)


def microseconds_of(at: datetime) -> int:
    """A time as it is bound, whatever the connection's time zone and date style."""
    return (at - _EPOCH) // _MICROSECOND


def moment(text: str) -> datetime:
    """Read a time that was selected as JSON, which no date style changes."""
    return datetime.fromisoformat(text).astimezone(UTC)
