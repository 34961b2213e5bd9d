import asyncio

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from tests.server.desk import authenticate
from tests.server.routes import ROUTES

pytestmark = pytest.mark.asyncio(loop_scope="module")
CHECKS = [not_a_server_error, checks.status_code_conformance, checks.response_schema_conformance]
QUICK = settings(
    max_examples=12,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)


async def test_every_route_is_described(site, helix):
    described = (await site.http.get("/openapi.json")).json()["paths"]
    served = {route.path_format for route in helix.asgi(authenticate=authenticate).routes}
    assert served == {*described, "/openapi.json"}


def aim_at(case, session_id):
    """Generated ids never name a session or an agent, and would get no further than a 404."""
    for fields in (case.query, case.body):
        if isinstance(fields, dict) and "agentType" in fields:
            fields.update(agentType="desk", message=fields.get("message") or "hello")
        elif isinstance(fields, dict) and "sessionId" in fields:
            fields["sessionId"] = session_id


@pytest.mark.parametrize("route", ROUTES, ids=str)
async def test_schemathesis_finds_no_500_and_no_undescribed_answer(site, helix, sid, route):
    await route.prepare(helix, sid)
    description = schemathesis.openapi.from_dict((await site.http.get("/openapi.json")).json())
    operation = description[route.path][route.method]
    statuses = set()

    def explore(case, as_generated):
        if not as_generated:
            aim_at(case, sid)
        response = case.call_and_validate(base_url=site.url, headers={"x-user": "u1"}, checks=CHECKS)
        statuses.add(response.status_code)

    for mode in schemathesis.GenerationMode:
        await asyncio.to_thread(QUICK(given(operation.as_strategy(mode), st.booleans())(explore)))
    assert statuses & {200, 409}, "no request got as far as the session"


async def test_the_description_is_valid_and_keeps_the_names_that_generated_clients_use(site):
    document = (await site.http.get("/openapi.json")).json()
    schemathesis.openapi.from_dict(document).validate()
    operations = {
        operation["operationId"] for path in document["paths"].values() for operation in path.values()
    }
    assert operations >= {
        "start",
        "submitToolResult",
        "stream",
        "chat",
        "chatStream",
        "chatMessages",
        "chatStop",
    }
    names = {"Error", "ErrorDetail", "Input", "Started", "PendingCall", "Message", "Status", "Snapshot"}
    assert document["components"]["schemas"].keys() >= names
