"""The answers of the routes, as any HTTP client sees them."""

import json
from urllib.parse import unquote

import pytest

from helix_dbos import File, InvalidInputError
from tests.server.desk import SECRETS, authenticate, desk, site_of
from tests.server.routes import READS, RESUME, RETRY, START, STOPS, SUBMIT, refusal

pytestmark = pytest.mark.asyncio(loop_scope="module")
STATUS, SNAPSHOT, MESSAGES, SSE, *_ = READS


async def test_a_turn_with_an_approval_from_start_to_end(site, sid):
    started = (await START.send(site, sid, message="refund")).json()
    run = {"sessionId": sid, "runId": started["runId"]}
    assert started == run | {"streamId": sid, "startSequence": 0}
    first = await site.events(sid)
    assert (first[-1].name, json.loads(first[-1].data)["status"]) == ("end", "paused")
    pending = [{"toolCallId": "call_0_0", "toolName": "refund", "arguments": {}, "kind": "approval"}]
    status = (await STATUS.send(site, sid)).json()
    assert status == run | {"status": "paused", "pending": pending}
    snapshot = (await SNAPSHOT.send(site, sid)).json()
    assert [message["role"] for message in snapshot.pop("messages")] == ["user", "assistant"]
    assert snapshot == status | {"state": {}, "streamSequence": int(first[-1].id)}

    assert (await SUBMIT.send(site, sid, toolCallId="other")).json() == {"status": "unknown_tool_call"}
    woken = (await SUBMIT.send(site, sid)).json()
    assert woken.keys() == {"status", "runId"} and woken["status"] == "accepted"
    second = await site.events(sid)
    chunks = [json.loads(event.data) for event in second if event.name == "chunk"]
    assert [str(chunk["sequence"]) for chunk in chunks] == [e.id for e in second if e.name == "chunk"]
    assert chunks[0]["sequence"] == snapshot["streamSequence"] + 1
    assert all({"type", "agentId", "agentType", "step", "timestamp"} <= c["chunk"].keys() for c in chunks)
    assert [event.name for event in second].count("caught-up") == 1
    usage = {"requests": 1, "inputTokens": 0, "outputTokens": 0, "cachedTokens": 0}
    assert json.loads(second[-1].data) == {"status": "completed", "state": {"refunds": 1}, "usage": usage}
    assert (await SUBMIT.send(site, sid, approved=False)).json() == {"status": "already_completed"}
    assert (await STATUS.send(site, sid, runId=run["runId"])).json()["status"] == "paused"
    assert (await RESUME.send(site, sid)).json()["startSequence"] == chunks[-1]["sequence"]


async def test_a_failed_run_is_told_without_its_secrets(site, helix, sid):
    await RETRY.prepare(helix, sid)
    last = (await site.events(sid))[-1]
    told = json.loads(last.data)
    assert (last.name, told["recoverable"], told["error"]) == (
        "fail",
        False,
        "[url] said no in [path] to [sql]",
    )
    detail = {
        "message": told["error"],
        "code": "provider_rejected",
        "category": "provider",
        "retryable": False,
    }
    assert told["errorDetail"] == (await STATUS.send(site, sid)).json()["errorDetail"] == detail
    for route in READS:
        text = (await route.send(site, sid, full=True)).text
        assert not any(secret in text for secret in SECRETS)


async def test_a_tools_exception_reaches_the_model_whole_and_a_client_scrubbed(site, sid):
    assert (await site.client.run("desk", "query", session_id=sid)).text == "That failed."
    [streamed] = [chunk.error async for chunk in site.client.stream(sid) if chunk.type == "tool_end"]
    assert (await site.client.snapshot(sid)).messages[2].tool_result.result == {"error": streamed}
    assert streamed.endswith("[url] said no in [path] to [sql]")


async def test_a_clients_own_error_is_flagged_and_streamed_whole(site, sid):
    text = "Page /settings/billing not found"
    [call] = (await site.client.run("desk", "locate", session_id=sid)).pending
    await site.client.submit_tool_result(sid, call.tool_call_id, error=text)
    [end] = [chunk async for chunk in site.client.stream(sid) if chunk.type == "tool_end"]
    assert (end.error, end.from_client) == (text, True)


@pytest.mark.parametrize("route", [START, RESUME, RETRY], ids=str)
async def test_a_repeated_key_returns_the_first_run(site, helix, sid, route):
    await route.prepare(helix, sid)
    first = await route.send(site, sid, headers={"Idempotency-Key": "k"})
    await helix.result(sid)
    again = await route.send(site, sid, headers={"Idempotency-Key": "k"})
    assert (again.status_code, again.json()) == (200, first.json())


async def test_a_start_with_another_key_or_message_is_refused(site, sid):
    await site.client.run("desk", "hello", session_id=sid, idempotency_key="k")
    assert refusal(await START.send(site, sid, headers={"Idempotency-Key": "other"}))[0] == 409
    assert refusal(await START.send(site, sid, headers={"Idempotency-Key": "k"}, message="other"))[0] == 400


@pytest.mark.parametrize("odd", ["a/b?c&d=e#f", " 100% é😀\u2028 ", '"; x=y, z'])
async def test_any_id_works_and_stays_in_its_header(site, odd):
    assert (await site.client.run(desk, "hello", session_id=odd, idempotency_key=odd)).session_id == odd
    for response in (await START.send(site, odd), await SSE.send(site, odd)):
        assert unquote(response.headers["x-session-id"]) == odd


@pytest.mark.parametrize(("route", "status"), [(STOPS[0], "interrupted"), (STOPS[1], "failed")], ids=str)
async def test_a_stop_ends_the_open_stream(site, sid, route, status):
    run = await site.client.start("desk", f"wait {sid}", session_id=sid)
    async for chunk in run.stream():
        if chunk.type == "text_delta":
            assert (await route.send(site, sid, reason="enough")).status_code == 200
    assert (await run.result()).status == status


async def test_options_allow_state_and_file_urls_and_refuse_a_message_while_paused(helix, sid):
    app = helix.asgi(authenticate=authenticate, allow_state=True, allow_file_urls=True, on_pending="reject")
    message = ["refund", File(url="https://example.com/a.png", media_type="image/png")]
    async with site_of(app) as site:
        result = await site.client.run("desk", message, session_id=sid, state={"refunds": 4})
        assert (result.status, result.state) == ("paused", {"refunds": 4})
        assert refusal(await RESUME.send(site, sid), sid) == (409, "state_run_start_rejected")
        with pytest.raises(InvalidInputError, match="http or https"):
            await site.client.start("desk", [File(url="s3://bucket/a.png", media_type="image/png")])
