"""Two servers with only Postgres between them. The far one is a process of its own."""

import asyncio
import json

import httpx
import pytest

from helix_dbos import Helix
from helix_dbos.testing import CuttingProxy
from helix_dbos.wire.sse import EventDecoder
from tests.server.desk import authenticate, desk, released, site_of, visiting
from tests.support.agents import streamed_text
from tests.support.serving import ServerProcess, serving


def far_server(database_url, **env):
    env["HELIX_DATABASE_URL"] = database_url
    return ServerProcess("tests.server.desk:replica", factory=True, env=env)


def near_site(database_url):
    helix = Helix(database_url, agents=[desk], failover_after=2, drain_timeout=0.1)
    return site_of(helix.asgi(authenticate=authenticate))


def lasting(events):
    """`caught-up` depends on when a reader came, and the id of a terminal frame on where it began."""
    return [(event.name, event.data) for event in events if event.name != "caught-up"]


async def until_cut(site, session_id):
    decoder, events = EventDecoder(), []
    with pytest.raises(httpx.TransportError):
        async with site.http.stream("GET", "/sse", params={"sessionId": session_id}) as response:
            async for piece in response.aiter_bytes():
                events += decoder.feed(piece)
    return events


async def assert_any_cut_resumes(session_id, origin, others):
    """Cut the stream after each frame in turn, and go on from each of the other sites."""
    whole = await origin.events(session_id)
    with CuttingProxy(origin.url) as link:
        async with visiting(link.url) as cutting:
            for frames, event in enumerate(whole[:-1], 1):
                link.cut_on_reply(f"event: {event.name}\ndata: {event.data}\n\n".encode(), after=True)
                before = await until_cut(cutting, session_id)
                assert len(before) == frames
                for other in others:
                    after = await other.events(session_id, headers={"Last-Event-ID": before[-1].id})
                    assert lasting(before + after) == lasting(whole)


async def test_any_replica_resumes_answers_and_stops_a_run(helix_database_url):
    async with (
        far_server(helix_database_url) as server,
        near_site(helix_database_url) as near,
        visiting(server.url) as far,
    ):
        await far.client.run("desk", "note", session_id="cut")
        await assert_any_cut_resumes("cut", far, [far, near])

        [call] = (await far.client.run("desk", "refund", session_id="asked")).pending
        await near.client.approve("asked", call.tool_call_id)
        assert (await far.client.result("asked")).text == "Done: approved by u1"

        await far.client.start("desk", "wait for ever", session_id="stopped")
        async for chunk in near.client.stream("stopped"):
            if chunk.type == "text_delta":
                await near.client.interrupt("stopped")
        kept = (await near.client.snapshot("stopped")).messages[-1]
        assert (kept.text, kept.metadata) == ("first ", {"helixInterrupted": True})
        assert (await (await near.client.resume("stopped", "hello")).result()).status == "completed"


async def test_readers_agree_after_the_producer_is_killed_in_mid_reply(helix_database_url):
    async with (
        far_server(helix_database_url, DESK_HANGS="1") as server,
        near_site(helix_database_url) as near,
        visiting(server.url) as far,
    ):
        await far.client.start("desk", "colour", session_id="s")
        producers_reader, bystander = far.client.stream("s"), near.client.stream("s")
        firsts = [await anext(producers_reader), await anext(bystander)]
        assert [chunk.delta for chunk in firsts] == ["Red", "Red"]
        server.kill()
        live = [firsts[1], *[chunk async for chunk in bystander]]
        front = Helix(helix_database_url, worker=False).asgi(authenticate=authenticate)
        async with serving(front, port=server.port):  # Another server takes the dead one's address.
            resumed = [firsts[0], *[chunk async for chunk in producers_reader]]
        assert live == resumed == [chunk async for chunk in near.client.stream("s")]
        assert [chunk.type for chunk in live[:2]] == ["text_delta", "rewound"]
        assert streamed_text(live, "s") == (await near.client.snapshot("s")).messages[-1].text == "Blue sky"
        await assert_any_cut_resumes("s", near, [near])


async def test_a_server_told_to_stop_lets_go_of_its_streams_and_hands_over_its_runs(helix_database_url):
    async with far_server(helix_database_url) as server, visiting(server.url) as far:
        await far.client.start("desk", "wait over", session_id="s")
        async with far.http.stream("GET", "/sse", params={"sessionId": "s"}) as response:
            body, _ = await asyncio.gather(response.aread(), server.terminate())
    last = EventDecoder().feed(body)[-1]
    told = json.loads(last.data)
    assert (last.name, told["recoverable"], told["errorDetail"]["code"]) == (
        "fail",
        True,
        "transport_stream_drop",
    )
    released["over"].set()
    async with near_site(helix_database_url) as near:
        assert (await near.client.result("s")).text == "first second"
