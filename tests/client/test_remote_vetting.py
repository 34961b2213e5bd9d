"""A service that speaks the wire badly costs its caller one failed row at most."""

import json
from itertools import count
from types import SimpleNamespace

import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from helix_dbos import Helix, remote_agent
from helix_dbos.client import HelixClient
from tests.support.agents import all_chunks, tool_rows
from tests.support.scripts import ask, error_of, obedient, plan, rows_of
from tests.support.serving import serving

DONE = {
    "sessionId": "x",
    "runId": "r",
    "status": "completed",
    "pending": [],
    "text": "fine",
    "state": {},
    "usage": {},
}
CALL = {
    "toolCallId": "c",
    "toolName": "pay",
    "arguments": {},
    "kind": "approval",
    "createdAt": "2020-01-01T00:00Z",
}
DEEP = json.loads("[" * 150 + "]" * 150)


def chunk(kind, **fields):
    return {"type": kind, "agentId": "child", **fields}


@pytest.fixture
async def odd(app):
    """A parent, and a service whose child exists and answers with whatever the test sets."""
    told = SimpleNamespace(status=DONE, code=200, chunks=[], end="completed")

    async def status(request):
        return Response(json.dumps(told.status), told.code)

    async def sse(request):
        frames = [("chunk", {"sequence": at, "chunk": body}) for at, body in enumerate(told.chunks, 1)]
        frames.append(("end", {"status": told.end}))
        body = "".join(f"event: {name}\ndata: {json.dumps(data)}\n\n" for name, data in frames)
        return Response(body, media_type="text/event-stream")

    async def accept(request):
        return Response('{"status": "accepted"}')

    posts = [Route(path, accept, methods=["POST"]) for path in ("/abort", "/submit-tool-result")]
    async with serving(Starlette(routes=[Route("/status", status), Route("/sse", sse), *posts])) as url:
        root = obedient("root", tools=[remote_agent("odd", url, max_retries=0)])
        async with app(agents=[root]) as told.helix:
            yield told


async def test_malformed_chunks_are_left_out_and_readers_get_the_rest(odd):
    odd.chunks = [
        chunk("text_delta", delta="kept", step="3"),
        chunk("text_delta"),
        chunk("text_delta", delta=["x"]),
        chunk("text_delta", delta="x", agentId=["child"]),
        chunk("text_delta", delta="x", agentId="a\x00\x1f"),
        chunk("text_delta", delta="as the parent", agentId="s"),
        {"type": "text_delta", "delta": "as nobody"},
        chunk("tool_start", toolCallId=7, arguments={}),
        chunk("tool_approval_request", toolCallId="c", arguments={}),
        chunk("custom", name="deep", data=DEEP),
        *(
            chunk(
                kind,
                messageId="m",
                toolCallId="",
                subSessionId="",
                subAgentType="",
                success=True,
                usage=usage,
            )
            for kind in ("reply_committed", "subagent_end")
            for usage in ({"inputTokens": -5}, {"inputTokens": 2**70}, {"requests": "x"}, [1], None)
        ),
        chunk("reply_committed", messageId="m", usage={"inputTokens": 5}),
        chunk("rewound", atStep=1, atSequence=0, minSequence=1),
        chunk("from_the_future", novelty=1),
    ]
    result = await odd.helix.run("root", plan(ask("odd")), session_id="s")
    assert (result.text, result.usage.input_tokens) == ("done fine", 5)
    chunks = await all_chunks(odd.helix, "s")
    copied = [c for c in chunks if c.parent_tool_call_id]
    assert [c.type for c in copied] == ["text_delta", "reply_committed", "rewound", "unknown"]
    assert (copied[2].at_sequence, copied[2].model_extra.get("minSequence")) == (copied[1].sequence, None)
    async with serving(odd.helix.asgi(allow_unauthenticated=True)) as url, HelixClient(url) as client:
        assert await all_chunks(client, "s") == chunks
        frames = [frame async for frame in client.frames("s", from_sequence=copied[0].sequence - 1)]
        assert frames[0].chunk["step"] == 3


async def test_a_malformed_status_is_a_failed_row(odd):
    flaws = [
        {"status": "exploded"},
        {"text": 5},
        {"output": DEEP},
        {"usage": {"requests": "many"}},
        {"status": "failed"},
        {"status": "failed", "errorDetail": {"code": "x" * 10_000, "message": 5}},
        {"status": "failed", "errorDetail": "oops"},
        {"status": "paused"},
        *(
            {"status": "paused", "pending": [CALL | flaw]}
            for flaw in (
                {"toolCallId": 5},
                {"toolName": None},
                {"arguments": []},
                {"kind": "riddle"},
                {"expiresAt": "2020-01-01T00:00"},
                {"expiresAt": "0001-01-01T00:00+10:00"},
                {"resultSchema": 5},
            )
        ),
    ]
    for flaw in flaws:
        odd.status = DONE | flaw
        [row] = await rows_of(odd.helix, "root", ask("odd"))
        assert 0 < len(error_of(row)[0]) < 100, flaw

    # These codes mean something to the runtime when they are its own.
    for code in ("state_commit_stopped", "state_run_superseded", "state_size_exceeded"):
        odd.status, odd.code = {"error": "No.", "code": code}, 409
        assert error_of((await rows_of(odd.helix, "root", ask("odd")))[0])[0] == code


async def test_a_child_that_ignores_its_answer_is_not_asked_about_for_ever(odd):
    odd.status, odd.end = DONE | {"status": "paused", "pending": [CALL, CALL]}, "paused"
    [call] = (await odd.helix.run("root", plan(ask("odd")), session_id="s")).pending
    await odd.helix.approve("s", call.tool_call_id)
    assert (await odd.helix.result("s")).status == "completed"
    assert error_of((await tool_rows(odd.helix, "s"))[0])[0] == "framework_sub_agent_stuck"


async def test_a_headers_function_that_fails_before_every_request_loses_nothing(app, lab_database_url):
    asked, paths = count(), []

    def credentials(call):
        if next(asked) % 2 == 0:
            raise ConnectionError("the token service blinked")
        return {}

    def authenticate(request):
        paths.append(request.url.path)
        return "user"

    async with (
        Helix(lab_database_url, agents=[obedient("far")]) as lab,
        serving(lab.asgi(authenticate=authenticate)) as url,
    ):
        patient = remote_agent("far", url, headers=credentials, max_retries=1)
        broken = remote_agent("broken", url, headers=lambda call: {}["token"], max_retries=1)
        async with app(agents=[obedient("root", tools=[patient, broken])]) as helix:
            answered, unsigned = await rows_of(helix, "root", ask("far"), ask("broken"))
    assert answered.tool_result.result == "done"
    assert paths.count("/start") == 1
    assert "headers function raised KeyError" in error_of(unsigned)[1]
