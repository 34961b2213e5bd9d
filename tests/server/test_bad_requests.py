import asyncio
import json
from urllib.parse import urlsplit

import httpx
import psycopg
import pytest

from helix_dbos import TransportError
from tests.server.desk import LEAK, SECRETS, authenticate, site_of
from tests.server.routes import POSTS, READS, RESUME, ROUTES, SEND, START, SUBMIT, refusal

pytestmark = pytest.mark.asyncio(loop_scope="module")
JSON = {"content-type": "application/json"}
INVALID = (400, "validation_error")


@pytest.fixture
def writes(database_url, helix):
    """Counts the commits made so far."""
    with psycopg.connect(database_url, autocommit=True) as connection:
        yield lambda: connection.execute("SELECT count(*) FROM helix.agent_checkpoints").fetchone()


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def with_extra(route, session_id, raw):
    """A body that would be good, but for one more key with these bytes as its value."""
    return json.dumps({"sessionId": session_id, **route.body}).encode()[:-1] + b', "extra": ' + raw + b"}"


@pytest.mark.parametrize("route", POSTS, ids=str)
async def test_a_bad_body_is_refused_and_nothing_is_written(site, helix, sid, writes, route):
    await route.prepare(helix, sid)
    before, good = writes(), with_extra(route, sid, b"1")
    values = [b"NaN", b"-Infinity", b"{,}", b'"\xff"', b"9" * 5000, b"[" * 101 + b"]" * 101, b"[" * 100_000]
    for content in [b"", b"[]", b"null", good[:-1], good.decode().encode("utf-16")] + [
        with_extra(route, sid, value) for value in values
    ]:
        response = await site.http.post(route.path, content=content, headers=JSON)
        assert refusal(response) == INVALID, content[-50:]
    for kind in [None, "text/plain", "application/x-www-form-urlencoded", "text/plain; application/json"]:
        response = await site.http.post(route.path, content=good, headers=kind and {"content-type": kind})
        assert refusal(response) == (415, "validation_error")
    response = await route.send(site, sid, extra="x" * 200_000)
    assert refusal(response) == (413, "validation_error")
    assert writes() == before
    headers = {"content-type": "Application/JSON; charset=utf-8"}
    assert (await site.http.post(route.path, content=good, headers=headers)).status_code == 200


@pytest.mark.parametrize(
    "rest",
    [b"Content-Length: 999999999\r\n\r\n", b"Transfer-Encoding: chunked\r\n\r\nfffffff\r\n" + b" " * 200_001],
    ids=["declared", "chunked"],
)
async def test_an_oversized_body_is_refused_before_it_ends(site, rest):
    reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(site.url).port)
    writer.write(
        b"POST /start HTTP/1.1\r\nHost: x\r\nX-User: u1\r\nContent-Type: application/json\r\n" + rest
    )
    assert (await reader.readline()).startswith(b"HTTP/1.1 413")
    writer.close()


@pytest.mark.parametrize(("over", "status"), [(0, 200), (1, 413)])
async def test_a_body_may_have_ten_megabytes_by_default(helix, sid, over, status):
    body = with_extra(START, sid, b"1").ljust(10 * 1024 * 1024 + over)
    app = httpx.ASGITransport(helix.asgi(authenticate=authenticate))
    async with httpx.AsyncClient(transport=app, base_url="http://localhost") as http:
        response = await http.post(START.path, content=body, headers=JSON | {"x-user": "u1"})
    assert response.status_code == status


@pytest.mark.parametrize("route", ROUTES, ids=str)
async def test_a_bad_session_id_is_refused(site, writes, route):
    before = writes()
    for bad in ["", " ", "x" * 4000, "a\r\nSet-Cookie: b", "a\x00", *([7, ["a"]] if route in POSTS else [])]:
        response = await route.send(site, bad)
        assert refusal(response) == INVALID
        assert not {"x-session-id", "set-cookie"} & response.headers.keys()
    assert writes() == before


@pytest.mark.parametrize("route", [route for route in ROUTES if route not in (START, SEND)], ids=str)
async def test_an_unknown_session_is_not_found(site, sid, route):
    assert refusal(await route.send(site, sid), sid) == (404, "not_found")


@pytest.mark.parametrize("route", ROUTES, ids=str)
async def test_an_untyped_exception_is_a_500_that_tells_nothing(site, sid, caplog, route):
    response = await route.send(site, sid, headers={"x-user": "crash"})
    assert refusal(response) == (500, "framework_internal_error")
    assert not any(secret in response.text for secret in SECRETS)
    assert "hunter2" in caplog.text


async def test_a_typed_failure_keeps_its_code_and_is_scrubbed_and_cut(helix, sid):
    def authorize(access):
        raise TransportError(f"{'No. ' * 10}{LEAK}\n\n{'Try again. ' * 50}")

    async with site_of(helix.asgi(authenticate=authenticate, authorize=authorize)) as site:
        response = await START.send(site, sid)
    assert refusal(response, sid) == (503, "transport_error")
    assert response.json()["error"].startswith("No. ")
    assert not any(secret in response.text for secret in SECRETS)


@pytest.mark.parametrize("route", ROUTES, ids=str)
async def test_a_wrong_method_is_typed(site, route):
    response = await site.http.put(route.path)
    assert (*refusal(response), response.headers["allow"]) == (405, "validation_error", route.method)


@pytest.mark.parametrize("method", ["POST", "PUT", "DELETE", "OPTIONS"])
async def test_a_wrong_method_on_the_description_is_typed(site, method):
    response = await site.http.request(method, "/openapi.json")
    assert (*refusal(response), response.headers["allow"]) == (405, "validation_error", "GET, HEAD")
    assert (await site.http.head("/openapi.json")).status_code == 200


async def test_an_unknown_route_or_agent_is_not_found(site, sid):
    assert refusal(await site.http.get("/nowhere")) == (404, "not_found")
    for agent in ("nobody", "clerk"):  # A sub-agent is not for callers to start.
        assert refusal(await START.send(site, sid, agentType=agent), sid) == (404, "not_found")


FILE = {"type": "file", "mediaType": "image/png"}


@pytest.mark.parametrize(
    ("route", "changes"),
    [
        (START, {"agentType": None}),
        (START, {"message": None}),
        (START, {"message": " "}),
        (START, {"message": [{"type": "tool_result", "toolCallId": "c", "toolName": "t", "result": 1}]}),
        (START, {"message": [FILE | {"data": "not base64!"}]}),
        (START, {"message": [FILE | {"data": "", "filename": 7}]}),
        (START, {"message": [FILE | {"url": "https://example.com/a.png"}]}),
        (START, {"metadata": []}),
        (START, {"state": {"refunds": 1}}),
        (START, {"headers": {"Idempotency-Key": "k" * 300}}),
        (RESUME, {"message": 7}),
        (RESUME, {"message": [FILE | {"url": "https://example.com/a.png"}]}),
        (SUBMIT, {"toolCallId": None}),
        (SUBMIT, {"approved": None}),
        (SUBMIT, {"approved": "false"}),
        (SUBMIT, {"result": 1}),
        (SUBMIT, {"approved": None, "result": "for an approval"}),
        (SUBMIT, {"reason": 7}),
        (POSTS[-1], {"reason": 7}),
        (READS[0], {"full": "yes"}),
        (READS[2], {"cursor": "1; DROP"}),
        (READS[2], {"limit": "0"}),
        (READS[2], {"limit": "1001"}),
        *((READS[3], {"fromSequence": bad}) for bad in ("-1", "1.5", "x", "٣", "9" * 30, "999")),
        (READS[3], {"headers": {"Last-Event-ID": "x"}}),
    ],
    ids=lambda value: str(value)[:40],
)
async def test_a_bad_field_is_refused_and_nothing_is_written(site, helix, sid, writes, route, changes):
    await route.prepare(helix, sid)
    before = writes()
    assert refusal(await route.send(site, sid, **changes), sid) == INVALID
    assert writes() == before


@pytest.mark.parametrize("changes", [{}, {"result": 1, "arguments": {}}], ids=["none", "two"])
async def test_an_answer_that_is_not_of_one_kind_is_told_every_key_that_can_answer(site, sid, changes):
    response = await SUBMIT.send(site, sid, approved=None, **changes)
    assert refusal(response, sid) == INVALID
    assert all(key in response.json()["error"] for key in ("result", "error", "approved", "arguments"))


@pytest.mark.parametrize(
    ("sent", "stored"),
    [("ok \ud83d", "ok \ufffd"), ({"a\x00b": "\\u0000"},) * 2, (nested(100),) * 2, (None, None)],
    ids=["half an emoji", "nul", "100 deep", "null"],
)
async def test_odd_values_are_stored_and_streamed(site, sid, sent, stored):
    await site.client.run("desk", "locate", session_id=sid)
    body = json.dumps({"sessionId": sid, "toolCallId": "call_0_0", "result": sent})
    assert (await site.http.post(SUBMIT.path, content=body, headers=JSON)).json()["status"] == "accepted"
    assert [chunk.result async for chunk in site.client.stream(sid) if chunk.type == "tool_end"] == [stored]
    snapshot = await site.client.snapshot(sid)
    assert (snapshot.status, snapshot.messages[2].tool_result.result) == ("completed", stored)


async def test_metadata_past_its_limit_is_refused_with_the_option_that_raises_it(site, writes):
    before, body = writes(), {**START.body, "metadata": {"numbers": list(range(20_000))}}
    response = await site.http.post("/start", json=body)
    assert (response.status_code, writes()) == (413, before)
    assert "65536" in response.text and "max_metadata_bytes" in response.text
