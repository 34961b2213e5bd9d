"""Each route against each way that the database can fail. The server reaches it through the cutting proxy."""

import asyncio
import logging
from datetime import timedelta

import psycopg
import pytest
import pytest_asyncio

from helix_dbos import (
    Agent,
    CommitNotAppliedError,
    CommitOutcomeUnknownError,
    Helix,
    ModelCapabilities,
    RemoteEntryOutcomeUnknownError,
    StateSizeExceededError,
    StoreLimits,
)
from helix_dbos.errors import OUTCOME_UNKNOWN_HINT
from helix_dbos.testing import CuttingProxy, ScriptedModel
from tests.server.chat.desk import user
from tests.server.desk import authenticate, desk, site_of
from tests.server.routes import (
    ENTRIES,
    READS,
    RESUME,
    RETRY,
    ROUTES,
    SEND,
    START,
    STOPS,
    SUBMIT,
    WITHDRAW,
    refusal,
)

pytestmark = pytest.mark.asyncio(loop_scope="module")
COMMIT, READ_BACK, STOP = b"agent_commit_v1", b"agent_read_back_v1", b"agent_request_stop_v1"
SESSION_READ, ANY_READ = b"WHERE key = s.parent", b"agent_sessions"
COMMITTING = [*ENTRIES, SUBMIT]
RESEND, RE_READ = (503, "transport_error"), (500, "transport_error")


@pytest.fixture(scope="module")
def link(database_url):
    with CuttingProxy(database_url) as proxy:
        yield proxy


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def site(link, helix):
    """A server that runs nothing itself, so that every fault falls on a request."""
    mute = ScriptedModel([], capabilities=ModelCapabilities(forced_tool_choice=False))
    agents = [desk, Agent("extractor", model=mute, output_type=int)]
    limits = StoreLimits(max_message_bytes=2000, max_state_bytes=2000)
    front = Helix(link.url, agents=agents, worker=False, limits=limits)
    async with site_of(front.asgi(authenticate=authenticate, allow_state=True)) as site:
        yield site


@pytest.fixture
def armed():
    """Faults to disarm, at the latest when the test ends."""
    faults = []
    yield faults
    disarm(faults)


def disarm(faults):
    for fault in faults:
        fault.disarm()


async def runs_since_prepared(helix, route, session_id):
    await helix.result(session_id)
    return len((await helix.runs(session_id)).items) - (route.after is not None)


@pytest.mark.parametrize(
    ("route", "skip"),  # A withdrawal's second statement is its write.
    [(route, skip) for route in ROUTES for skip in (0, 1) if (route, skip) != (WITHDRAW, 1)],
    ids=str,
)
async def test_a_failed_read_is_a_503_and_a_resend_succeeds(site, helix, link, armed, sid, route, skip):
    await route.prepare(helix, sid)
    # An entry's own read is told from the one that decides its status by the function that it calls.
    pattern = b"agent_load_v1" if skip and (route in COMMITTING or str(route) == "snapshot") else ANY_READ
    pattern = b"agent_messages" if skip and route is READS[2] else pattern
    armed.append(link.cut(pattern, skip=skip if pattern == ANY_READ else 0, times=None))
    response = await route.send(site, sid)
    assert (refusal(response, sid), response.headers["retry-after"]) == (RESEND, "1")
    assert str(link.port) not in response.json()["error"]
    disarm(armed)
    assert (await route.send(site, sid)).status_code == 200


@pytest.mark.parametrize("route", COMMITTING, ids=str)
async def test_a_write_not_applied_is_a_503_and_a_resend_succeeds(site, helix, link, armed, sid, route):
    await route.prepare(helix, sid)
    armed.append(link.cut(COMMIT, times=None))
    assert refusal(await route.send(site, sid), sid) == RESEND
    disarm(armed)
    assert (await route.send(site, sid)).status_code == 200
    assert await runs_since_prepared(helix, route, sid) == 1


@pytest.mark.parametrize("route", STOPS, ids=str)
async def test_a_stop_that_may_have_landed_is_not_offered_a_resend(site, helix, link, armed, sid, route):
    await route.prepare(helix, sid)
    armed.append(link.cut(STOP, times=None))
    response = await route.send(site, sid)
    assert refusal(response, sid) == RE_READ
    assert response.json()["error"].startswith(OUTCOME_UNKNOWN_HINT)
    with pytest.raises(CommitOutcomeUnknownError) as unknown:
        await getattr(site.client, str(route))(sid)
    assert not unknown.value.retryable


@pytest.mark.parametrize("kind", ["drop_reply", "hold"])
@pytest.mark.parametrize("route", COMMITTING, ids=str)
async def test_one_lost_or_late_write_is_a_success_with_one_run(site, helix, link, sid, route, kind):
    await route.prepare(helix, sid)
    fault = getattr(link, kind)(COMMIT)
    response = await route.send(site, sid)
    assert (response.status_code, fault.fired) == (200, 1)
    if kind == "hold":
        await fault.release_async()
    assert await runs_since_prepared(helix, route, sid) == 1
    assert (await helix.session(sid)).run_id == response.json()["runId"]


@pytest.mark.parametrize("landed", [True, False], ids=["landed", "lost"])
@pytest.mark.parametrize("route", COMMITTING, ids=str)
async def test_an_unknown_outcome_is_a_500_that_says_so(site, helix, link, armed, sid, route, landed):
    await route.prepare(helix, sid)
    armed += [(link.drop_reply if landed else link.cut)(COMMIT), link.cut(READ_BACK, times=None)]
    response = await route.send(site, sid)
    assert refusal(response, sid) == RE_READ
    assert response.json()["error"].startswith(OUTCOME_UNKNOWN_HINT)
    if landed:
        assert await runs_since_prepared(helix, route, sid) == 1


@pytest.mark.parametrize("path", ["/send", "/withdraw", "/chat"])
async def test_an_unknown_outcome_of_mail_or_a_chats_message_says_so_too(site, helix, link, armed, sid, path):
    await SEND.prepare(helix, sid)
    await helix.send("desk", "later", session_id=sid, at=timedelta(days=1), key="follow-up")
    write = b"agent_withdraw_v1" if path == "/withdraw" else b'"attempt":"'
    armed += [link.cut(write, times=None), link.cut(READ_BACK, times=None)]
    bodies = {route.path: {"sessionId": sid, **route.body} for route in (SEND, WITHDRAW)}
    response = await site.http.post(path, json=bodies.get(path, {"id": sid, "message": user("hello")}))
    assert refusal(response, sid) == RE_READ
    assert response.json()["error"].startswith(OUTCOME_UNKNOWN_HINT)


async def test_an_unknown_outcome_names_the_session_that_the_server_chose(site, helix, link, armed):
    armed += [link.drop_reply(COMMIT), link.cut(READ_BACK, times=None)]
    response = await site.http.post("/start", json=START.body)
    assert refusal(response) == RE_READ
    assert (await helix.result(response.headers["x-session-id"])).text == "You said: hello"


@pytest.mark.parametrize("route", ENTRIES, ids=str)
async def test_no_503_once_the_session_has_moved(site, helix, link, armed, sid, route):
    await route.prepare(helix, sid)
    armed += [link.cut(COMMIT, times=None), deciding := link.delay(SESSION_READ, skip=1)]
    request = asyncio.create_task(route.send(site, sid))
    await deciding.wait_async()
    await helix.run("desk", "a rival's", session_id=sid, user_id="u1")
    await deciding.release_async()
    assert refusal(await request, sid) == RE_READ


@pytest.mark.parametrize("route", ENTRIES, ids=str)
async def test_no_503_when_the_deciding_read_fails(site, helix, link, armed, sid, caplog, route):
    await route.prepare(helix, sid)
    armed += [link.cut(COMMIT, times=None), link.cut(SESSION_READ, skip=1, times=None)]
    assert refusal(await route.send(site, sid), sid) == RE_READ
    assert [record.levelno for record in caplog.records if "Assuming" in record.message] == [logging.WARNING]


async def test_the_client_raises_what_the_server_said_of_a_write(site, helix, link, armed, sid):
    await SUBMIT.prepare(helix, sid)
    armed.append(link.cut(COMMIT, times=None))
    with pytest.raises(CommitNotAppliedError) as not_applied:
        await site.client.resume(sid, "again")
    assert not_applied.value.retryable
    armed.append(link.cut(READ_BACK, times=None))
    with pytest.raises(CommitOutcomeUnknownError):
        await site.client.approve(sid, "call_0_0")
    with pytest.raises(RemoteEntryOutcomeUnknownError) as unknown:
        await site.client.resume(sid, "again")
    assert (unknown.value.session_id, type(unknown.value.__cause__)) == (sid, CommitOutcomeUnknownError)


@pytest.mark.parametrize(
    ("route", "changes", "cause"),
    [
        (START, {"message": "x" * 3000}, "append"),
        (START, {"state": {"notes": "x" * 3000}}, "state"),
        (RESUME, {"message": "x" * 3000}, "append"),
        (SEND, {"message": "x" * 3000}, "append"),
        (SUBMIT, {"approved": False, "reason": "x" * 3000}, "state"),
    ],
    ids=["start", "start with state", "resume", "send", "submit"],
)
async def test_an_oversized_write_is_a_413_with_its_sizes(site, helix, sid, route, changes, cause):
    await route.prepare(helix, sid)
    response = await route.send(site, sid, **changes)
    body = response.json()
    assert (response.status_code, response.headers["x-session-id"]) == (413, sid)
    assert body.pop("error") and body.pop("sizeBytes") > 3000
    assert body == {"code": "state_size_exceeded", "retryable": False, "cause": cause, "limitBytes": 2000}
    assert (await route.send(site, sid)).status_code == 200


async def test_an_oversized_chat_message_is_a_413_with_its_sizes_and_no_stream(site, helix, sid):
    await RESUME.prepare(helix, sid)
    response = await site.http.post("/chat", json={"id": sid, "message": user("x" * 3000)})
    body = response.json()
    assert (response.status_code, response.headers["x-session-id"]) == (413, sid)
    assert body.pop("error") and body.pop("sizeBytes") > 3000
    assert body == {"code": "state_size_exceeded", "retryable": False, "cause": "append", "limitBytes": 2000}


async def test_the_client_raises_a_size_error_with_its_fields(site, sid):
    await site.client.run("desk", "locate", session_id=sid)
    with pytest.raises(StateSizeExceededError) as raised:
        await site.client.submit_tool_result(sid, "call_0_0", result="x" * 3000)
    assert raised.value.to_json()["fields"] == {
        "operation": "state",
        "session_id": sid,
        "limit_bytes": 2000,
        "size_bytes": 3002,
        "changed_keys": [],
        "tool_call_id": "call_0_0",
    }


async def test_an_agent_that_its_model_cannot_finish_is_a_400(site, sid):
    response = await START.send(site, sid, agentType="extractor")
    assert refusal(response, sid) == (400, "framework_completion_strategy_unavailable")
    assert (await READS[0].send(site, sid)).status_code == 404


@pytest.mark.parametrize("route", ENTRIES, ids=str)
async def test_a_running_session_is_a_409(site, helix, sid, route):
    await helix.start("desk", f"wait {sid}", session_id=sid, user_id="u1")
    assert refusal(await route.send(site, sid), sid) == (409, "state_already_running")
    await helix.abort(sid)


@pytest.mark.parametrize("route", [START, RETRY], ids=str)
async def test_a_completed_session_takes_no_start_or_retry(site, helix, sid, route):
    await RESUME.prepare(helix, sid)
    assert refusal(await route.send(site, sid), sid) == (409, "state_run_start_rejected")


@pytest.mark.parametrize("route", [RESUME, RETRY, SUBMIT, READS[1]], ids=str)
async def test_a_history_with_a_hole_is_a_409(site, helix, database_url, sid, route):
    await route.prepare(helix, sid)
    with psycopg.connect(database_url) as connection:
        session = "(SELECT key FROM helix.agent_sessions WHERE id = %s)"
        connection.execute(
            f"DELETE FROM helix.agent_messages WHERE position = 0 AND session = {session}", [sid]
        )
    assert refusal(await route.send(site, sid), sid) == (409, "state_history_incomplete")
    if route is SUBMIT:  # The answer was kept, although the run that it woke was refused.
        assert (await route.send(site, sid)).json() == {"status": "already_completed"}
