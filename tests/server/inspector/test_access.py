import httpx
import pytest

from helix_dbos import InvalidInputError
from tests.cli.agents import desk
from tests.cli.conftest import helix
from tests.support.serving import serving

__all__ = ["helix"]

OPERATOR = {"x-operator": "manager-4"}
APPROVAL = {"sessionId": "s", "toolCallId": "call_0_0", "approved": True}


@pytest.fixture
def inspector(helix):
    async def authorize(request):
        return request.headers.get("x-operator")

    return helix.inspector(authorize=authorize)


@pytest.fixture
async def http(helix, inspector):
    await helix.run(desk, "refund 7", session_id="s")
    async with serving(inspector) as origin, httpx.AsyncClient(base_url=origin, trust_env=False) as http:
        yield http


async def test_no_route_answers_a_stranger_or_another_site(helix, inspector, http):
    foreign = [{"sec-fetch-site": "cross-site"}, {"sec-fetch-site": "same-site"}]
    foreign += [{"origin": "http://elsewhere.test"}, {"origin": "null"}]
    for route in inspector.routes:
        for headers in [{}, *(OPERATOR | sign for sign in foreign)]:
            answers = [
                await http.request(
                    method, route.path, params={"sessionId": "s"}, json=APPROVAL, headers=headers
                )
                for method in ("GET", "POST")
            ]
            assert {answer.status_code for answer in answers} == {403, 405}, (route.path, headers)
    assert (await helix.session("s")).status == "paused"

    link = await http.get(
        "/", headers=OPERATOR | {"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"}
    )
    assert link.status_code == 200
    assert "default-src 'none'" in link.headers["content-security-policy"]
    own = OPERATOR | {"origin": str(http.base_url)}
    assert (await http.post("/api/answer", json=APPROVAL, headers=own)).json()["status"] == "accepted"


async def test_bad_requests_are_typed_and_an_operator_cannot_speak_for_the_user(helix, http):
    http.headers.update(OPERATOR)
    for request, status in [
        (http.post("/api/answer", data=APPROVAL), 415),
        (http.post("/api/answer", json=APPROVAL | {"approved": "yes"}), 400),
        (http.post("/api/fork", json={"sessionId": "s", "checkpointId": "none"}), 404),
        (http.post("/api/retry", json={"sessionId": "s"}), 409),
        (http.get("/api/session", params={"sessionId": "s\0"}), 400),
        (http.get("/api/session", params={"sessionId": "nobody"}), 404),
        (http.get("/api/history", params={"sessionId": "nobody", "through": "1"}), 404),
        (http.get("/api/session", params={"sessionId": "s", "mail": "1001"}), 400),
        (http.get("/api/live", params={"sessionId": "s", "after": "9999"}), 400),
        (http.get("/api/file", params={"sessionId": "s", "name": "none"}), 404),
        (http.get("/api/overview", params={"period": "year"}), 400),
        (http.get("/api/overview", params={"tenantId": "a\0"}), 400),
        (http.post("/api/send", json={"sessionId": "s", "message": " "}), 400),
        (http.post("/api/send", json={"sessionId": "nobody", "message": "hello"}), 404),
        (http.get("/api/sessions", params={"status": "odd"}), 400),
        (http.get("/api/inbox", params={"metadata": "[1]"}), 400),
        (http.get("/api/inbox", params={"cursor": "x"}), 400),
        (http.get("/api/nowhere"), 404),
        (http.get("/static/nothing.js"), 404),
        (http.post("/"), 405),
    ]:
        answer = await request
        assert (answer.status_code, answer.json().keys()) == (status, {"error", "code"}), answer.url
    spoken = {"sessionId": "s", "message": "forged", "author": "u1"}
    assert (await http.post("/api/start", json=spoken)).status_code == 404
    await http.post("/api/resume", json=spoken)
    assert "forged" not in [message.text for message in await helix.messages("s")]
    await http.post("/api/send", json=spoken)
    assert [mail.author for mail in await helix.mailbox("s")] == ["manager-4"]


async def test_authorize_is_required_and_must_name_the_operator(helix):
    with pytest.raises(InvalidInputError, match="authorize="):
        helix.inspector(authorize=None)
    for verdict, status in [(False, 403), (True, 500)]:
        app = helix.inspector(authorize=lambda request, verdict=verdict: verdict)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app") as http:
            assert (await http.get("/")).status_code == status
