"""A second tenant, with the same user id, keys and session ids, tries every way in."""

from datetime import timedelta

import pytest
import pytest_asyncio

from helix_dbos import InvalidInputError, Principal, RunStartRejectedError
from tests.server.desk import site_of
from tests.server.routes import ROUTES, START, SUBMIT, Route, refusal

pytestmark = pytest.mark.asyncio(loop_scope="module")
ACME, GLOBEX, NO_TENANT = {"x-tenant": "acme"}, {"x-tenant": "globex"}, {}
SAID = {"id": "m1", "role": "user", "parts": [{"type": "text", "text": "hello"}]}


class ChatRoute(Route):
    async def send(self, site, session_id, *, headers=None):
        body = {"id": session_id, "messages": [SAID]} if self.method == "POST" else None
        return await site.http.request(
            self.method, self.path.replace("{id}", session_id), headers=headers, json=body
        )


EVERY_ROUTE = [
    *ROUTES,
    Route("GET", "/sent", "read", "hello", {"messageId": "m1"}),
    Route("GET", "/file", "read", "hello", {"name": "report.txt"}),
    ChatRoute("POST", "/chat", "resume", "hello"),
    ChatRoute("GET", "/chat/{id}/stream", "read", "hello"),
    ChatRoute("GET", "/chat/{id}/messages", "read", "hello"),
    ChatRoute("GET", "/chat/{id}/view", "read", "hello"),
    ChatRoute("POST", "/chat/{id}/stop", "stop", "refund"),
]


def authenticate(request):
    return Principal(request.headers["x-user"], tenant_id=request.headers.get("x-tenant"))


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def owners_only(helix):
    async with site_of(helix.asgi(authenticate=authenticate)) as site:
        yield site


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def anything_goes(helix):
    async with site_of(helix.asgi(authenticate=authenticate, authorize=lambda access: True)) as site:
        yield site


async def acmes(helix, session_id, message):
    await helix.run(
        "desk", message, session_id=session_id, tenant_id="acme", user_id="u1", idempotency_key="k"
    )
    timer = {"at": timedelta(days=1), "key": "follow-up"}
    await helix.send("desk", "secret timer", session_id=session_id, **timer)
    return await all_about(helix, session_id)


async def all_about(helix, session_id):
    return repr(await helix.snapshot(session_id)), (await helix.mailbox(session_id)).items


async def test_the_table_has_every_route(owners_only):
    described = (await owners_only.http.get("/openapi.json")).json()["paths"]
    assert {route.path for route in EVERY_ROUTE} == set(described)


@pytest.mark.parametrize("route", EVERY_ROUTE, ids=str)
async def test_another_tenant_reaches_nothing_by_a_route(owners_only, anything_goes, helix, sid, route):
    before = await acmes(helix, sid, route.after or "hello")
    for site, who in [(owners_only, GLOBEX), (owners_only, NO_TENANT), (anything_goes, GLOBEX)]:
        response = await route.send(site, sid, headers=who | {"Idempotency-Key": "k"})
        assert response.status_code == 404 or response.text in ("", "[]"), response.text
    assert await all_about(helix, sid) == before


async def test_the_tenants_own_user_and_staff_without_one_do(owners_only, anything_goes, helix, sid):
    await acmes(helix, sid, "refund")
    assert (await ROUTES[-1].send(owners_only, sid, headers=ACME)).status_code == 200
    assert (await SUBMIT.send(anything_goes, sid, headers=NO_TENANT)).json()["status"] == "accepted"


VERBS = {
    "start": lambda helix, sid, **who: helix.start("desk", "hello", session_id=sid, **who),
    "start again": lambda helix, sid, **who: helix.start(
        "desk", "fail", session_id=sid, idempotency_key="k", **who
    ),
    "resume": lambda helix, sid, **who: helix.resume(sid, "hello", **who),
    "retry": lambda helix, sid, **who: helix.retry(sid, **who),
    "send": lambda helix, sid, **who: helix.send("desk", "hello", session_id=sid, key="follow-up", **who),
    "schedule": lambda helix, sid, **who: helix.schedule(
        sid, "desk", "hi", cron="0 0 1 1 *", session_id=sid, **who
    ),
}


@pytest.mark.parametrize("verb", VERBS)
async def test_another_tenant_reaches_nothing_by_a_verb(helix, sid, verb):
    before = await acmes(helix, sid, "fail")
    for who in [{"tenant_id": "globex", "user_id": "u1"}, {"tenant_id": "globex"}, {"user_id": "u1"}]:
        with pytest.raises(RunStartRejectedError, match="tenant"):
            await VERBS[verb](helix, sid, **who)
    assert await all_about(helix, sid) == before


async def test_every_list_is_filtered_by_tenant(helix, sid):
    for tenant in (f"{sid}-a", f"{sid}-b"):
        await helix.run("desk", "refund", session_id=tenant, tenant_id=tenant, user_id="u1")
        await helix.schedule(tenant, "desk", "hi", cron="0 0 1 1 *", tenant_id=tenant)
    tenant = f"{sid}-a"
    assert [one.session_id for one in await helix.sessions(tenant_id=tenant, user_id="u1")] == [tenant]
    assert [one.session_id for one in await helix.pending(tenant_id=tenant)] == [tenant]
    assert [(one.name, one.tenant_id) for one in await helix.schedules(tenant_id=tenant)] == [
        (tenant, tenant)
    ]
    with pytest.raises(InvalidInputError, match="another tenant's"):
        await helix.schedule(tenant, "desk", "hi", cron="0 0 1 1 *", tenant_id=f"{sid}-b")


async def test_one_key_names_a_session_in_each_tenant(owners_only, helix, sid):
    async def start(who):
        response = await owners_only.http.post(
            "/start", json=START.body, headers=who | {"Idempotency-Key": sid}
        )
        return response.json()["sessionId"]

    ids = [await start(who) for who in (ACME, GLOBEX, NO_TENANT, ACME)]
    assert ids[0] == ids[3]
    assert [(await helix.session(one)).tenant_id for one in ids[:3]] == ["acme", "globex", None]


@pytest.mark.parametrize("path", ["/send", "/chat"])
async def test_a_session_that_a_route_creates_is_the_callers_tenants(owners_only, helix, sid, path):
    [route] = [route for route in EVERY_ROUTE if route.path == path]
    assert (await route.send(owners_only, sid, headers=ACME)).status_code == 200
    assert (await helix.session(sid)).tenant_id == "acme"


async def test_a_tenant_that_cannot_be_stored_is_the_apps_fault(owners_only, sid):
    assert refusal(await START.send(owners_only, sid, headers={"x-tenant": "x" * 300}))[0] == 500
