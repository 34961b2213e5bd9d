"""Telling a page why its stream is silent. A run waits out a database outage, and so does whoever reads it."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from helix_dbos.errors import TransportError
from helix_dbos.server.gate import Caller
from helix_dbos.wire.sse import encode_json


async def with_outage_notices(
    caller: Caller, events: AsyncGenerator[bytes, None]
) -> AsyncGenerator[bytes, None]:
    """Pass events on. After each heartbeat's worth of silence, try the database, and say if its state has changed."""
    down = False
    async with aclosing(events):
        while True:
            coming = asyncio.ensure_future(anext(events, None))
            try:
                while not (await asyncio.wait([coming], timeout=caller.gate.heartbeat))[0]:
                    if await _database_is_down(caller) != down:
                        down = not down
                        yield _notice(down)
            finally:
                if coming.cancel():
                    await asyncio.gather(coming, return_exceptions=True)
            if (event := coming.result()) is None:
                return
            yield _notice(False) + event if down else event
            down = False


async def _database_is_down(caller: Caller) -> bool:
    try:
        await caller.find()
    except TransportError:
        return True
    return False


def _notice(down: bool) -> bytes:
    return encode_json({"type": "data-outage", "data": {"active": down}, "transient": True})
