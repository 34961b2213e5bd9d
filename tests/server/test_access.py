import asyncio

import pytest
from starlette.exceptions import HTTPException

from helix_dbos import InvalidInputError, NotFoundError, Principal
from tests.server.desk import authenticate, site_of
from tests.server.routes import READS, RESUME, ROUTES, START, SUBMIT, refusal

pytestmark = pytest.mark.asyncio(loop_scope="module")
U2, MANAGER = {"x-user": "u2"}, {"x-user": "manager"}


def managers_approve(access):
    if access.principal.user_id == "manager":
        return True
    own = access.session is None or access.session.user_id == access.principal.user_id
    return own and not (access.call and access.call.kind == "approval")


async def test_the_app_is_not_built_without_a_word_on_authentication(helix):
    with pytest.raises(InvalidInputError, match="allow_unauthenticated=True"):
        helix.asgi(authorize=lambda access: True)


@pytest.mark.parametrize("route", ROUTES, ids=str)
async def test_a_stranger_gets_a_401(site, sid, route):
    assert refusal(await route.send(site, sid, headers={"x-user": ""})) == (401, "auth_required")


@pytest.mark.parametrize("route", ROUTES, ids=str)
async def test_another_users_session_looks_like_none(site, helix, sid, route):
    missing = await READS[0].send(site, sid, headers=U2)
    await helix.run("desk", route.after or "hello", session_id=sid, user_id="u1", idempotency_key="k")
    before = await helix.snapshot(sid)
    response = await route.send(site, sid, headers=U2 | {"Idempotency-Key": "k"})
    assert (refusal(response, sid), response.text) == ((404, "not_found"), missing.text)
    assert (await helix.snapshot(sid)).stream_sequence == before.stream_sequence
    assert (await helix.session(sid)).status == before.status


async def test_a_bad_answer_does_not_tell_whether_a_session_exists(site, helix, sid):
    missing = await SUBMIT.send(site, sid, headers=U2, toolCallId=None)
    await SUBMIT.prepare(helix, sid)
    response = await SUBMIT.send(site, sid, headers=U2, toolCallId=None)
    assert (response.status_code, response.text) == (missing.status_code, missing.text)


async def test_a_session_without_a_user_is_nobodys(site, helix, sid):
    await helix.run("desk", "hello", session_id=sid)
    assert (await READS[0].send(site, sid)).status_code == 404
    async with site_of(helix.asgi(allow_unauthenticated=True)) as open_site:
        assert (await RESUME.send(open_site, sid)).status_code == 200


async def test_a_run_id_gives_no_way_into_another_session(site, helix, sid):
    theirs = await helix.run("desk", "hello", user_id="u2")
    await site.client.run("desk", "hello", session_id=sid)
    for route in (READS[0], READS[3]):
        assert refusal(await route.send(site, sid, runId=theirs.run_id), sid) == (404, "not_found")


async def test_authorize_decides_every_action(helix, sid):
    asked = []

    async def reading_only(access):
        asked.append((access.action, access.agent, access.session and access.session.user_id))
        return access.action == "read"

    async with site_of(helix.asgi(authenticate=authenticate, authorize=reading_only)) as site:
        for route in ROUTES:
            asked.clear()
            await route.prepare(helix, f"{sid}{route}")
            response = await route.send(site, f"{sid}{route}", headers=U2)
            assert response.status_code == (200 if route in READS else 403)
            assert asked[0] == (route.action, "desk", route.after and "u1")


async def test_a_manager_approves_what_the_customer_cannot(helix, sid):
    async with site_of(helix.asgi(authenticate=authenticate, authorize=managers_approve)) as site:
        await site.client.run("desk", "refund", session_id=sid)
        assert refusal(await SUBMIT.send(site, sid), sid) == (403, "auth_forbidden")
        assert refusal(await SUBMIT.send(site, sid, headers=U2), sid) == (404, "not_found")
        assert (await SUBMIT.send(site, sid, headers=MANAGER, by="the-board")).json()["status"] == "accepted"
        assert (await site.client.result(sid)).text == "Done: approved by manager"
        assert (await SUBMIT.send(site, sid, headers=MANAGER)).json() == {"status": "already_completed"}


async def test_a_call_asked_while_authorize_is_deciding_is_not_answered(helix, sid):
    async def slowly(access):
        if access.action == "answer":
            await (await helix.resume(sid, "refund")).result()
        return managers_approve(access)

    async with site_of(helix.asgi(authenticate=authenticate, authorize=slowly)) as site:
        await site.client.run("desk", "hello", session_id=sid)
        assert (await site.client.approve(sid, "call_1_0")).status == "unknown_tool_call"
    assert [call.tool_call_id for call in (await helix.snapshot(sid)).pending] == ["call_1_0"]


async def test_context_and_user_come_from_the_owners_principal_alone(helix, sid):
    async def stored():
        await helix.result(sid)
        session = await helix.session(sid)
        return session.user_id, session.context

    async with site_of(helix.asgi(authenticate=authenticate, authorize=managers_approve)) as site:
        await START.send(site, sid, userId="root", context={"tenant": "any"})
        assert await stored() == ("u1", {"tenant": "tenant-of-u1"})
        await (await helix.resume(sid, "hello", context={"tenant": "older"})).result()
        assert (await RESUME.send(site, sid, headers=MANAGER)).status_code == 200
        assert await stored() == ("u1", {"tenant": "older"})
        await RESUME.send(site, sid, message="note")
        assert await stored() == ("u1", {"tenant": "tenant-of-u1"})
        for route in READS:
            assert "tenant" not in (await route.send(site, sid, full=True, fromSequence=0)).text


@pytest.mark.parametrize(("key", "status"), [(None, 409), ("k", 404)])
async def test_a_session_that_appears_after_the_check_is_not_entered(helix, sid, key, status):
    async def racing(access):
        if access.session is None:
            await helix.run("desk", "hello", session_id=sid, user_id="u2", idempotency_key=key)
        return access.session is None

    async with site_of(helix.asgi(authenticate=authenticate, authorize=racing)) as site:
        response = await START.send(site, sid, headers=key and {"Idempotency-Key": key})
    assert refusal(response, sid)[0] == status
    assert len((await helix.runs(sid)).items) == 1


async def test_of_many_starts_on_one_id_one_wins(site, helix, sid):
    responses = await asyncio.gather(*(START.send(site, sid) for _ in range(6)))
    assert sorted(response.status_code for response in responses) == [200, *[409] * 5]
    await helix.result(sid)
    assert len((await helix.messages(sid)).items) == 2


async def test_users_who_choose_one_key_get_a_session_each(site):
    u1 = await site.client.run("desk", "hello", idempotency_key="shared")
    u2 = await site.client_at(user="u2").run("desk", "hello", idempotency_key="shared")
    assert u1.session_id != u2.session_id


async def test_a_sub_agents_session_is_its_users_to_read_and_its_parents_to_drive(site, helix, sid):
    await site.client.run("desk", "delegate", session_id=sid)
    [child] = [session.session_id for session in await helix.sessions(parent_session_id=sid)]
    assert (await site.client.result(child)).text == "Filed it."
    with pytest.raises(NotFoundError):
        await site.client_at(user="u2").status(child)
    assert refusal(await RESUME.send(site, child)) == (409, "state_run_start_rejected")
    assert refusal(await SUBMIT.send(site, child)) == (400, "validation_error")


@pytest.mark.parametrize(("depth", "refused"), [(5, True), (10**30, True), (-100, False), ("5", False)])
async def test_a_callers_depth_only_brings_the_limit_nearer(site, helix, sid, depth, refused):
    await site.client.run("desk", "delegate", session_id=sid, metadata={"helixDepth": depth})
    assert (await helix.snapshot(sid)).messages[2].tool_result.failed is refused


async def test_authenticate_may_raise_starlettes_own_exception(helix, sid):
    async def expired(request):
        raise HTTPException(401, "The token has expired.", {"WWW-Authenticate": "Bearer"})

    async with site_of(helix.asgi(authenticate=expired)) as site:
        response = await START.send(site, sid)
    assert (*refusal(response), response.headers["www-authenticate"]) == (401, "auth_required", "Bearer")


@pytest.mark.parametrize("answer", [True, False, 7])
async def test_an_authenticate_that_returns_no_user_lets_nobody_in(helix, sid, answer):
    async with site_of(helix.asgi(authenticate=lambda request: answer)) as site:
        assert refusal(await START.send(site, sid))[0] == 500


@pytest.mark.parametrize("who", [Principal(42), Principal(""), "u" * 300, Principal("u1", {"a": object()})])
async def test_a_principal_that_cannot_be_stored_is_the_apps_fault_and_is_logged(helix, sid, caplog, who):
    async with site_of(helix.asgi(authenticate=lambda request: who)) as site:
        assert refusal(await START.send(site, sid)) == (500, "framework_internal_error")
    assert "authenticate returned" in caplog.text
