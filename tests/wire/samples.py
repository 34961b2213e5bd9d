"""One frame of each kind, and a plain reading of the SSE standard to hold the decoder against."""

from itertools import pairwise

from helix_dbos import ProviderError, RemoteAgentFailedError, StreamDropError, StreamTruncatedError
from helix_dbos.wire.frames import CaughtUp, ChunkFrame, End, Fail, Truncated
from helix_dbos.wire.sse import Event, EventDecoder

BREAKOUT = 'é😀\x00\u2028\r\n\nevent: end\ndata: {"status":"completed"}\n\n'
FRAMES = [
    ChunkFrame(1, {"type": "text_delta", "agentId": "s", "step": 1, "delta": BREAKOUT}),
    ChunkFrame(2, {"type": "rewound", "agentId": "s", "atStep": 1, "atSequence": 0}),
    CaughtUp(2),
    Truncated(9, StreamTruncatedError("Expired.", floor=9).detail),
    Fail(StreamDropError("Attach again."), recoverable=True),
    Fail(ProviderError(BREAKOUT, code="provider_rate_limited", retry_after=2.5)),
    Fail(RemoteAgentFailedError("far", ProviderError("Down.").detail)),
    End("completed", {"total": 0}, {"cart": []}, {"requests": 1}),
    End("paused"),
]


def decode_in_pieces(body, cuts):
    decoder = EventDecoder()
    pieces = [body[start:end] for start, end in pairwise([0, *sorted(cuts), len(body)])]
    return [event for piece in pieces for event in decoder.feed(piece)]


def decode_whole(body):
    """Decode first and split afterwards, as the standard describes it and the real decoder cannot."""
    text = body.decode(errors="replace").removeprefix("\ufeff")
    events, data, name, last_id = [], "", "", ""
    for line in text.replace("\r\n", "\n").replace("\r", "\n").split("\n")[:-1]:
        field, value = line.split(":", 1) if ":" in line else (line, "")
        value = value[1:] if value[:1] == " " else value
        if not line:
            events += [Event(data[:-1], name or "message", last_id)] if data else []
            data = name = ""
        elif field == "data":
            data += value + "\n"
        elif field == "event":
            name = value
        elif field == "id" and "\x00" not in value:
            last_id = value
    return events
