import subprocess
import sys

import pytest
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route, Router

from helix_dbos import (
    AgentAlreadyRunningError,
    File,
    HelixError,
    InvalidInputError,
    NotFoundError,
    ProviderError,
    RemoteEntryOutcomeUnknownError,
    ResultTimeoutError,
    RunStartRejectedError,
    SetupError,
    StreamDropError,
    StreamTruncatedError,
    TransportError,
)
from helix_dbos.client import HelixClient
from helix_dbos.testing import CuttingProxy
from tests.server.desk import released, site_of

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest.fixture
def link(site):
    with CuttingProxy(site.url) as proxy:
        yield proxy


def answering(response, requests):
    """An app that is not a Helix server, or not a working one."""

    async def endpoint(request):
        requests.append(request.url.path)
        return response

    return Router([Route("/{path:path}", endpoint, methods=["GET", "POST"])])


@pytest.mark.parametrize(
    "message", ["note", "locate", "delegate", ["see", File(data=b"\x00\xff", media_type="a/b")]]
)
async def test_the_client_reads_what_helix_reads(site, helix, sid, message):
    run = await site.client.start("desk", message, session_id=sid, metadata={"topic": "tea"})
    assert [chunk async for chunk in run.stream()] == [chunk async for chunk in helix.stream(sid)]
    assert await run.result() == await helix.result(sid) == (await site.client.status(sid)).result
    assert await site.client.snapshot(sid) == await helix.snapshot(sid)
    page = await site.client.messages(sid, limit=1)
    assert page == await helix.messages(sid, limit=1)
    rest = {"cursor": page.next_cursor}
    assert await site.client.messages(sid, **rest) == await helix.messages(sid, **rest)
    assert (await helix.session(sid)).metadata == {"topic": "tea"}


async def test_the_client_is_told_that_the_token_limit_cut_the_text(site, sid):
    run = await site.client.start("desk", "ramble", session_id=sid)
    assert (await run.result()).finish_reason == "length"


async def test_denials_errors_and_retries_reach_the_run(site, sid):
    client = site.client
    [call] = (await client.run("desk", "refund", session_id=sid)).pending
    await client.deny(sid, call.tool_call_id, reason="too late")
    assert "too late" in (await client.result(sid)).text
    [call] = (await (await client.resume(sid, "locate")).result()).pending
    await client.submit_tool_result(sid, call.tool_call_id, error="no signal")
    assert "no signal" in (await client.result(sid)).text
    failed = await (await client.resume(sid, "fail")).result()
    with pytest.raises(ProviderError):
        failed.raise_for_status()
    assert (await client.retry(sid)).run_id != failed.run_id


async def test_a_wait_times_out_and_the_run_goes_on(site, sid):
    run = await site.client.start("desk", f"wait {sid}", session_id=sid)
    for timeout in (0, 0.1):
        with pytest.raises(ResultTimeoutError):
            await run.result(timeout)
    with pytest.raises(AgentAlreadyRunningError):
        await site.client.resume(sid, "hello")
    released[sid].set()
    assert (await run.result()).text == "first second"


async def test_only_a_missing_session_reads_as_absent(site, sid):
    with pytest.raises(NotFoundError):
        await anext(site.client.stream(sid))
    async with site_of(answering(HTMLResponse("Not Found", 404), [])) as other:
        with pytest.raises(HelixError, match="not a Helix server's") as raised:
            await other.client.status(sid)
    assert not isinstance(raised.value, NotFoundError)


async def test_an_entry_whose_reply_is_lost_is_sent_once_and_names_its_session(site, helix, link):
    fault = link.drop_reply(b"POST /start", times=None)
    with pytest.raises(RemoteEntryOutcomeUnknownError) as raised:
        await site.client_at(link.url).start("desk", "hello")
    assert (fault.fired, raised.value.retryable) == (1, False)
    assert (await site.client.result(raised.value.session_id)).text == "You said: hello"


@pytest.mark.parametrize(
    ("response", "error"),
    [
        (HTMLResponse("Bad Gateway", 502), RemoteEntryOutcomeUnknownError),
        (HTMLResponse("Unavailable", 503), RemoteEntryOutcomeUnknownError),
        (JSONResponse({"error": "m", "code": "transport_error"}, 500), RemoteEntryOutcomeUnknownError),
        (JSONResponse({"error": "m", "code": "transport_error"}, 503), TransportError),
        (HTMLResponse("Sign in", 200), RemoteEntryOutcomeUnknownError),
    ],
    ids=["502", "a proxy's 503", "typed 500", "typed 503", "a foreign 200"],
)
async def test_entries_go_once_while_reads_and_stops_are_repeated(response, error):
    requests = []
    async with site_of(answering(response, requests)) as site:
        client = site.client_at(max_retries=1)
        for entry in (
            client.start("a", "m"),
            client.resume("s"),
            client.retry("s"),
            client.approve("s", "c"),
        ):
            with pytest.raises(error):
                await entry
        assert requests == ["/start", "/resume", "/retry", "/submit-tool-result"]
        for repeatable in (client.status("s"), client.abort("s"), anext(client.stream("s"))):
            requests.clear()
            with pytest.raises(HelixError) as raised:
                await repeatable
            assert (raised.value.retryable, len(requests)) == (
                (True, 2) if response.status_code > 200 else (False, 1)
            )


async def test_reads_and_stops_outlast_cut_connections(site, link, sid):
    client = site.client_at(link.url)
    await client.start("desk", f"wait {sid}", session_id=sid)
    faults = [link.cut(b"POST /interrupt", times=2), link.drop_reply(b"GET /status", times=2)]
    await client.interrupt(sid)
    assert (await client.result(sid)).status == "interrupted"
    assert [fault.fired for fault in faults] == [2, 2]


async def test_a_silent_connection_is_given_up_and_replaced(site, link, sid):
    await site.client.run("desk", "hello", session_id=sid)
    fault = link.black_hole(b"GET /sse")
    chunks = [chunk async for chunk in site.client_at(link.url, timeout=1).stream(sid)]
    assert fault.fired and chunks == [chunk async for chunk in site.client.stream(sid)]


CHUNK = 'id: 1\nevent: chunk\ndata: {"sequence":1,"chunk":{"type":"text_delta","delta":"a"}}\n\n'


@pytest.mark.parametrize(
    ("ending", "error"),
    [
        ("", StreamDropError),
        ('event: end\ndata: {"status":"comp', StreamDropError),
        ('event: fail\ndata: {"error":"m","recoverable":true}\n\n', StreamDropError),
        ('event: truncated\ndata: {"floor":5}\n\n', StreamTruncatedError),
        ('event: rewound\ndata: {"atStep":1,"minSequence":5}\n\n', StreamTruncatedError),
    ],
    ids=["no end", "half an end", "recoverable", "truncated", "a rewind past the cursor"],
)
async def test_a_stream_that_does_not_finish_never_looks_finished(ending, error):
    seen = []
    async with site_of(answering(Response(CHUNK + ending, media_type="text/event-stream"), [])) as site:
        with pytest.raises(error):
            async for chunk in site.client_at(max_retries=2).stream("s"):
                seen.append(chunk.delta)
    assert seen == ["a"]


async def test_a_rewind_whose_cleanup_left_the_reader_no_gap_is_no_truncation():
    rewind = 'id: 2\nevent: rewound\ndata: {"atStep":1,"atSequence":0,"minSequence":1}\n\n'
    body = CHUNK + rewind + 'event: end\ndata: {"status":"completed"}\n\n'
    async with site_of(answering(Response(body, media_type="text/event-stream"), [])) as site:
        assert [chunk.type async for chunk in site.client.stream("s")] == ["text_delta", "rewound"]


@pytest.mark.parametrize(
    "url", ["", "localhost:8000", "ftp://host", "http://host?a=b", "http://host/\ud800", None]
)
async def test_a_bad_url_is_refused(url):
    with pytest.raises(InvalidInputError, match="http or https"):
        HelixClient(url)


async def test_the_client_loads_no_runtime():
    heavy = "{'dbos', 'psycopg', 'starlette', 'helix_dbos.runtime'}"
    code = f"import sys, helix_dbos.client; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


async def test_a_closed_client_says_so(site, sid):
    async with HelixClient(site.url) as client:
        pass
    for request in (client.start("desk", "hello"), client.status(sid), anext(client.stream(sid))):
        with pytest.raises(SetupError, match="closed"):
            await request


@pytest.mark.parametrize("text", ["\ud800", "x" * 70_000], ids=["half a pair", "too long"])
async def test_a_value_that_no_url_can_hold_is_invalid_input(site, sid, text):
    client = site.client
    for request in (
        client.result(sid, run_id=text),
        client.messages(sid, cursor=text),
        anext(client.stream(sid, run_id=text)),
    ):
        with pytest.raises(InvalidInputError):
            await request


async def test_run_begins_the_next_turn_of_a_session_that_exists_once(site, helix, link, sid):
    await site.client.run("desk", "one", session_id=sid)
    for _ in range(2):
        result = await site.client.run("desk", "two", session_id=sid, idempotency_key="k")
        assert result.text == "You said: two"
    with pytest.raises(RunStartRejectedError):
        await site.client.run("desk", "lost", session_id=sid, metadata={"topic": "tea"})
    other = await site.http.post("/resume", json={"sessionId": sid, "agentType": "other", "message": "lost"})
    assert other.status_code == 409 and "belongs to agent 'desk'" in other.text

    fault = link.drop_reply(b"POST /resume", times=None)
    with pytest.raises(RemoteEntryOutcomeUnknownError):
        await site.client_at(link.url).run("desk", "three", session_id=sid)
    said = [message.text for message in await helix.messages(sid) if message.role == "user"]
    assert (fault.fired, said) == (1, ["one", "two", "three"])


async def test_a_decision_cannot_be_made_in_anothers_name(site, sid):
    [call] = (await site.client.run("desk", "refund", session_id=sid)).pending
    for decide in (site.client.approve, site.client.deny):
        with pytest.raises(InvalidInputError, match="credentials"):
            await decide(sid, call.tool_call_id, by="manager-4")
    await site.client.approve(sid, call.tool_call_id, by=None)
    assert "approved by u1" in (await site.client.result(sid)).text
