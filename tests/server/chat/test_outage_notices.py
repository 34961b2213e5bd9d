"""A stream that the database has silenced says so."""

import asyncio
import json

from helix_dbos.wire.sse import EventDecoder
from tests.server.chat.desk import Desk, text_of, user
from tests.support.waiting import eventually


async def test_a_stream_says_when_the_database_has_gone_and_when_it_is_back(proxy):
    async with Desk().served(proxy.url, heartbeat=0.2) as desk:
        desk.scripts["Hi"] = [desk.gated("Hel", "lo")]
        chunks, decoder = [], EventDecoder()
        async with desk.http.stream(
            "POST", "/desk/chat", json={"id": "c", "message": user("Hi")}
        ) as response:
            pieces = response.aiter_bytes()

            async def read_until(**fields):
                chunks.clear()
                while not any(fields.items() <= chunk.items() for chunk in chunks):
                    events = decoder.feed(await anext(pieces))
                    chunks.extend(json.loads(event.data) for event in events if event.data != "[DONE]")

            await read_until(delta="Hel")
            proxy.refuse()
            noticed = asyncio.create_task(
                read_until(type="data-outage", data={"active": True}, transient=True)
            )
            await eventually(
                lambda: proxy.cut_all() or noticed.done()
            )  # A connection may have been half made.
            await noticed
            proxy.restore()
            await read_until(type="data-outage", data={"active": False})
            desk.gate.set()
            await read_until(type="finish", finishReason="stop")
        assert text_of(chunks).endswith("lo")
