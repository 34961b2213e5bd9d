"""A fuzz target for the stream decoder. It is no part of the test suite, since it runs until told to stop.

pip install atheris
python -m tests.wire.fuzz_decoder -max_total_time=600
"""

import sys
import tempfile
from pathlib import Path

from helix_dbos.errors import StreamDropError
from helix_dbos.wire import events, failures, sse
from tests.wire.samples import FRAMES, decode_in_pieces, decode_whole


def check(data):
    """The first byte is the size of the pieces, and the rest is a body."""
    if not data:
        return
    body = data[1:]
    decoded = decode_in_pieces(body, range(0, len(body), data[0] % 32 + 1))
    assert decoded == decode_whole(body)
    for event in decoded:
        try:
            frame = events.decode_frame(event)
        except StreamDropError:
            continue
        if frame is not None:
            assert len(sse.EventDecoder().feed(events.encode_frame(frame))) == 1


def main():
    import atheris

    for module in (sse, events, failures):
        owners = [module, sse.EventDecoder] if module is sse else [module]
        for function in (value for owner in owners for value in vars(owner).values()):
            if hasattr(function, "__code__") and function.__module__ == module.__name__:
                atheris.instrument_func(function)
    with tempfile.TemporaryDirectory() as corpus:
        for index, frame in enumerate(FRAMES):
            Path(corpus, str(index)).write_bytes(b"\x1f" + events.encode_frame(frame))
        atheris.Setup([*sys.argv, corpus], check)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
