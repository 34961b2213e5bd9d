import runpy
from pathlib import Path

from starlette.applications import Starlette
from starlette.routing import Mount

from helix_dbos import Helix
from tests.server.desk import desk, site_of
from tests.server.routes import refusal

EXAMPLE = Path(__file__).parents[2] / "examples" / "fastapi_app"


async def test_the_fastapi_example_runs(helix_database_url, monkeypatch, capsys):
    monkeypatch.setenv("HELIX_DATABASE_URL", helix_database_url)
    monkeypatch.delenv("HELIX_MODEL", raising=False)
    async with site_of(runpy.run_path(EXAMPLE / "app.py")["app"]) as site:
        capsys.readouterr()
        await runpy.run_path(EXAMPLE / "visit.py")["main"](site.url)
        assert (await site.http.get("/agents/openapi.json")).json()["servers"] == [{"url": "/agents"}]
    assert capsys.readouterr().out.splitlines() == [
        "Agent: I will ask a manager.",
        "The customer tries to approve it: auth_forbidden",
        "The manager approves: refund {'order_id': 7}",
        "Agent: Order 7 is refunded, as approved by manager-4.",
    ]


async def test_a_mount_sees_its_host_and_says_when_helix_is_not_open(helix_database_url):
    helix = Helix(helix_database_url, agents=[desk], worker=False)
    host = Starlette(
        routes=[Mount("/agents", helix.asgi(authenticate=lambda request: request.app.state.user))]
    )
    host.state.user = "u1"
    async with site_of(host) as site:
        response = await site.http.get("/agents/status?sessionId=s")
        assert refusal(response) == (500, "framework_setup") and "lifespan" in response.text
        async with helix:
            assert refusal(await site.http.get("/agents/status?sessionId=s")) == (404, "not_found")


async def test_a_request_cannot_queue_a_run_for_an_agent_that_is_not_listed(helix_database_url):
    helix = Helix(helix_database_url, worker=False)
    async with site_of(helix.asgi(allow_unauthenticated=True)) as site:
        response = await site.http.post("/start", json={"agentType": "anyone", "message": "hello"})
        assert refusal(response) == (404, "not_found")
        assert (await helix.sessions()).items == []


async def test_served_alone_the_app_closes_only_a_helix_that_it_opened(helix_database_url):
    helix = Helix(helix_database_url, worker=False)
    async with site_of(helix.asgi(allow_unauthenticated=True)):
        assert (await helix.health()).ok
    assert not (await helix.health()).ok
    async with helix:
        async with site_of(helix.asgi(allow_unauthenticated=True)):
            pass
        assert (await helix.health()).ok
