"""Stream wire v2: which server-sent event each frame is."""

import re

from helix_dbos.errors import HelixError, StreamDropError, StreamTruncatedError
from helix_dbos.values.json import Json, JsonObject, dumps, loads
from helix_dbos.wire.failures import public_chunk, public_detail, run_error_from_json, run_error_to_json
from helix_dbos.wire.frames import CaughtUp, ChunkFrame, End, Fail, Frame, StoredChunks, Truncated, frames_in
from helix_dbos.wire.sse import Event, encode_json

_NAMES = ("chunk", "caught-up", "rewound", "truncated", "fail", "end")
_PLAIN_DELTA = re.compile(
    r'{"type":"(?:text_delta|thinking)","step":\d+,"timestamp":\d+,"delta":"(?:[^"\\\r\n]++|\\\S)*+"}'
)


def encode_frame(frame: Frame) -> bytes:
    """Write a frame. Those with a place in the stream carry it as their id, for `Last-Event-ID`."""
    match frame:
        case ChunkFrame(sequence, {"type": "rewound", **rewind}):
            return encode_json(rewind, name="rewound", id=sequence)
        case ChunkFrame(sequence, chunk):
            chunk = public_chunk(chunk) if chunk["type"] == "tool_end" else chunk
            return encode_json({"sequence": sequence, "chunk": chunk}, name="chunk", id=sequence)
        case CaughtUp(head):
            return encode_json({"head": head}, name="caught-up")
        case Truncated(floor, detail):
            return encode_json({"floor": floor, "errorDetail": public_detail(detail)}, name="truncated")
        case Fail(error, recoverable):
            report = run_error_to_json(error)
            body = {"error": report["errorDetail"]["message"], **report, "recoverable": recoverable}
            return encode_json(body, name="fail")
        case End(status, output, state, usage):
            body = {"status": status, "output": output, "state": state, "usage": usage}
            return encode_json({key: value for key, value in body.items() if value is not None}, name="end")


def encode_batch(batch: Frame | StoredChunks) -> bytes:
    """Give the bytes that `encode_frame` would. Tokens, which are nearly all of a stream, are not parsed for it."""
    if not (isinstance(batch, StoredChunks) and all(map(_PLAIN_DELTA.fullmatch, batch.lines))):
        return b"".join(map(encode_frame, frames_in(batch)))
    own = dumps(batch.own).decode()[:-1]
    events = [
        f'id: {sequence}\nevent: chunk\ndata: {{"sequence":{sequence},"chunk":{own},{line[1:]}}}\n\n'
        for sequence, line in enumerate(batch.lines, batch.first)
    ]
    return "".join(events).encode()


def decode_frame(event: Event) -> Frame | None:
    """Read a frame. An event from a later version is `None`; a damaged one raises `StreamDropError`."""
    if event.name not in _NAMES:
        return None
    try:
        return _frame(event, loads(event.data))
    except (ValueError, TypeError, AttributeError) as error:
        raise StreamDropError(f"The stream held a damaged '{event.name}' frame. Attach again.") from error


def _frame(event: Event, body: Json) -> Frame:
    match event.name, body:
        case "chunk", {"sequence": int(sequence), "chunk": {"type": str()} as chunk}:
            return ChunkFrame(sequence, dict(chunk))
        case "rewound", {"atStep": int()}:
            return ChunkFrame(int(event.id or 0), {**body, "type": "rewound"})
        case "caught-up", {"head": int(head)}:
            return CaughtUp(head)
        case "truncated", {"floor": int(floor)}:
            usual = StreamTruncatedError(f"Chunks up to {floor} have expired.", floor=floor)
            return Truncated(floor, (run_error_from_json(body) or usual).detail)
        case "fail", {"error": str(text)}:
            return Fail(run_error_from_json(body) or HelixError(text), body.get("recoverable") is True)
        case "end", {"status": str(status)}:
            return End(status, body.get("output"), _object(body.get("state")), _object(body.get("usage")))
    raise ValueError("A required key is missing, or has the wrong type.")


def _object(value: Json) -> JsonObject | None:
    if not isinstance(value, dict | None):
        raise TypeError("An object was expected.")
    return value
