import asyncio
import json
import subprocess
from contextlib import asynccontextmanager

import httpx
import psycopg
import pytest
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.routing import Route, Router

from helix_dbos import Helix, NotFoundError, StreamTruncatedError
from helix_dbos.chunks import parse_chunk
from helix_dbos.client import HelixClient
from helix_dbos.server.responses import EventStream
from helix_dbos.session.turns import turns_of
from helix_dbos.testing import CuttingProxy
from helix_dbos.wire.replay import replay_ending, replay_steps
from helix_dbos.wire.sse import HEARTBEAT, EventDecoder
from tests.server.desk import authenticate, released, site_of
from tests.support.agents import streamed_text
from tests.support.programs import require
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")

NGINX = """
daemon off; master_process off; pid nginx.pid; events {{}}
http {{
    access_log off;
    client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
    server {{ listen unix:{socket}; location / {{ proxy_pass {url}; }} }}
}}
"""


async def assert_tokens_arrive_live(client, session_id):
    """The model sends its second word only once the reader has the first, so any buffering would hang."""
    run = await client.start("desk", f"wait {session_id}", session_id=session_id)
    words = []
    async with asyncio.timeout(12):  # Under the heartbeat, which would flush a buffer in the end.
        async for chunk in run.stream():
            if chunk.type == "text_delta":
                words.append(chunk.delta)
                released[session_id].set()
    assert words == ["first ", "second"]


@asynccontextmanager
async def behind_nginx(url, folder):
    socket = folder / "nginx.sock"
    (folder / "nginx.conf").write_text(NGINX.format(socket=socket, url=url))
    with subprocess.Popen([require("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as nginx:
        try:
            await eventually(socket.exists)
            transport = httpx.AsyncHTTPTransport(uds=str(socket), verify=False)
            async with httpx.AsyncClient(transport=transport) as http:
                yield HelixClient("http://localhost", headers={"x-user": "u1"}, http_client=http)
        finally:
            nginx.kill()


async def test_tokens_arrive_live_behind_nginx(site, sid, tmp_path_factory):
    async with behind_nginx(site.url, tmp_path_factory.mktemp("nginx")) as client:
        await assert_tokens_arrive_live(client, sid)


async def test_tokens_arrive_live_through_gzip_and_other_middleware(helix, sid):
    inner = BaseHTTPMiddleware(helix.asgi(authenticate=authenticate), lambda request, call: call(request))
    async with site_of(GZipMiddleware(inner, minimum_size=1)) as site:
        await assert_tokens_arrive_live(site.client, sid)
        assert (await site.http.get("/status", params={"sessionId": sid})).headers[
            "content-encoding"
        ] == "gzip"


async def test_the_client_resumes_a_live_stream_that_is_cut_after_every_chunk(site, helix, sid):
    with CuttingProxy(site.url) as link:
        run = await site.client_at(link.url).start("desk", "note", session_id=sid)
        fault = link.cut_on_reply(b"}}\n\n", after=True, times=None)
        chunks = [chunk async for chunk in run.stream()]
    assert chunks == [chunk async for chunk in helix.stream(sid)]
    assert fault.fired >= len(chunks) > 8


async def test_the_client_resumes_a_stream_cut_inside_a_character(site, sid):
    await site.client.run("desk", "😀 é", session_id=sid)
    with CuttingProxy(site.url) as link:
        fault = link.cut_on_reply("😀".encode()[:2], after=True)
        chunks = [chunk async for chunk in site.client_at(link.url).stream(sid)]
    assert (fault.fired, streamed_text(chunks, sid)) == (1, "You said: 😀 é")


async def test_a_reader_who_attaches_again_stays_on_its_own_run(site, helix, sid):
    await site.client.run("desk", "one", session_id=sid)
    with CuttingProxy(site.url) as link:
        link.cut_on_reply(b"}}\n\n", after=True)
        chunks = site.client_at(link.url).stream(sid)
        seen = [await anext(chunks)]
        await (await helix.resume(sid, "two")).result()
        seen += [chunk async for chunk in chunks]
    assert streamed_text(seen, sid) == "You said: one"


async def test_last_event_id_wins_over_the_query(site, sid):
    await site.client.run("desk", "hello", session_id=sid)
    assert (await site.events(sid, fromSequence=0, headers={"Last-Event-ID": "2"}))[0].id == "3"


async def test_caught_up_follows_the_backlog_and_gives_its_head(site, sid):
    run = await site.client.start("desk", f"wait {sid}", session_id=sid)
    async for chunk in run.stream():
        if chunk.type == "text_delta":
            break
    decoder, events = EventDecoder(), []
    async with site.http.stream("GET", "/sse", params={"sessionId": sid}) as response:
        async for piece in response.aiter_bytes():
            events += decoder.feed(piece)
            if any(event.name == "caught-up" for event in events):
                released[sid].set()
    backlog, caught_up, live = events[:3]
    assert [json.loads(event.data)["chunk"]["delta"] for event in (backlog, live)] == ["first ", "second"]
    assert (caught_up.name, json.loads(caught_up.data)) == ("caught-up", {"head": 1})


async def test_each_kind_of_chunk_has_its_own_keys_on_the_wire(site, sid):
    sent = {}
    for message in ("note", "query", "delegate", "refund"):
        await site.client.run("desk", message, session_id=sid)
        for event in await site.events(sid):
            if event.name == "chunk":
                chunk = json.loads(event.data)["chunk"]
                assert chunk.keys() >= {"agentId", "agentType", "step", "timestamp"}
                sent.setdefault(chunk["type"], set()).update(chunk)
    promised = {
        "text_delta": {"delta"},
        "tool_start": {"toolCallId", "toolName", "arguments"},
        "tool_end": {"toolCallId", "success", "result", "error"},
        "tool_approval_request": {"toolCallId", "toolName", "arguments"},
        "state_patch": {"patches"},
        "subagent_start": {"subSessionId"},
        "subagent_end": {"subSessionId", "success"},
        "custom": {"name", "data"},
        "step_committed": set(),
    }
    assert {kind: sent[kind] & keys for kind, keys in promised.items()} == promised


async def test_a_reload_in_the_second_turn_shows_each_reply_once(site, sid):
    await site.client.run("desk", "one", session_id=sid)
    await anext(live := (await site.client.resume(sid, f"wait {sid}")).stream())
    await live.aclose()  # A closed socket does not stop the run.
    snapshot = await site.client.snapshot(sid)
    released[sid].set()
    rest = [chunk async for chunk in site.client.stream(sid, from_sequence=snapshot.stream_sequence)]
    shown = [message.text for message in snapshot.messages if message.role == "assistant"]
    assert [*shown, streamed_text(rest, sid)] == ["You said: one", "first second"]


async def test_a_quiet_stream_has_heartbeats_and_a_reader_who_leaves_is_forgotten(helix, sid):
    async with site_of(helix.asgi(authenticate=authenticate, heartbeat=0.02)) as site:
        run = await site.client.start("desk", f"wait {sid}", session_id=sid)
        async with site.http.stream("GET", "/sse", params={"sessionId": sid}) as response:
            body = b""
            async for piece in response.aiter_bytes():
                body += piece
                if body.count(HEARTBEAT) >= 3:
                    assert run.run_id in helix._service.reads.feed._watches
                    break
        await eventually(lambda: run.run_id not in helix._service.reads.feed._watches)
        released[sid].set()
        assert (await run.result()).status == "completed"


async def test_a_reader_who_does_not_read_holds_back_the_producer():
    produced = 0

    async def endless():
        nonlocal produced
        while produced < 2000:
            produced += 1
            yield b"x" * 100_000

    async def stalled():
        before = produced
        await asyncio.sleep(0.1)
        return 0 < before == produced

    app = Router([Route("/", lambda request: EventStream(endless(), heartbeat=15, farewell=b""))])
    async with site_of(app) as site, site.http.stream("GET", "/"):
        await eventually(stalled)
        assert produced < 1000


async def test_expired_chunks_are_a_truncation_and_the_result_stays(site, database_url, sid):
    await site.client.run("desk", "hello", session_id=sid)
    with psycopg.connect(database_url) as connection:
        connection.execute(
            "WITH s AS (UPDATE helix.agent_sessions SET stream_floor = stream_head WHERE id = %s RETURNING key)"
            "DELETE FROM helix.agent_chunks USING s WHERE session = s.key",
            [sid],
        )
    head = (await site.client.snapshot(sid)).stream_sequence
    [event] = await site.events(sid)
    assert (event.name, json.loads(event.data)["floor"]) == ("truncated", head)
    with pytest.raises(StreamTruncatedError) as raised:
        await anext(site.client.stream(sid))
    assert raised.value.floor == head
    assert [event.name for event in await site.events(sid, fromSequence=head)] == ["caught-up", "end"]
    assert (await site.client.result(sid)).text == "You said: hello"


async def test_a_read_that_fails_in_mid_stream_raises(site, helix, database_url, sid):
    async with Helix(database_url, worker=False) as idle:  # No worker knows this agent, so its run waits.
        await idle.start("absent", "hello", session_id=sid, user_id="u1")
    await anext(frames := site.client.frames(sid))
    with psycopg.connect(database_url) as connection:
        connection.execute("DELETE FROM helix.agent_sessions WHERE id = %s", [sid])
    with pytest.raises(NotFoundError):
        await anext(frames)


@pytest.mark.parametrize("message", ["note", "query", "refund", "locate"])
async def test_a_stored_turn_is_replayed_as_the_chunks_that_were_streamed(helix, sid, message):
    await helix.run("desk", message, session_id=sid)
    [turn] = turns_of(await helix.snapshot(sid))
    *frames, _ = [*replay_steps(turn), *replay_ending(turn)]
    replayed = [parse_chunk(0, frame.chunk | {"usage": {}}) for frame in frames]
    live = [chunk async for chunk in helix.stream(sid)]
    assert essentials(replayed) == essentials(live)


def essentials(chunks):
    """A stream's text, and its other chunks without what a history does not keep."""
    text = "".join(chunk.delta for chunk in chunks if chunk.type == "text_delta")
    unkept = {"sequence", "agent_type", "step", "timestamp", "usage"}
    skipped = ("text_delta", "custom", "state_patch", "step_committed")
    return text, [chunk.model_dump(exclude=unkept) for chunk in chunks if chunk.type not in skipped]
