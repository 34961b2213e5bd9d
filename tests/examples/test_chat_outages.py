"""The example page, in a real browser, when its server, its Postgres or its model provider fails."""

import asyncio
import os
import subprocess
import sys
from contextlib import asynccontextmanager, suppress

import httpx
import pytest
import pytest_asyncio
from playwright.async_api import expect

from helix_dbos import Helix, migrate
from helix_dbos.testing import CuttingProxy
from helix_dbos.testing.postgres import ThrowawayPostgres
from tests.examples.chat_pages import EXAMPLE, Shop, build_page, free_port, tabs_of
from tests.support.browser import browser_page
from tests.support.provider_protocols import PROTOCOLS, Turn
from tests.support.provider_servers import Failure, ProviderServer
from tests.support.serving import ServerProcess
from tests.support.sql import execute
from tests.support.waiting import eventually

# The first run installs the page's packages.
pytestmark = [pytest.mark.timeout(300), pytest.mark.asyncio(loop_scope="module")]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def _browser():
    build_page()
    async with browser_page() as page:
        yield page.context.browser


@pytest_asyncio.fixture(loop_scope="module")
async def open_at(_browser):
    async with tabs_of(_browser) as open_at:
        yield open_at


@asynccontextmanager
async def its_own_command(database_url, port):
    """The example as its README starts it. It ends by `kill -9`."""
    command = [sys.executable, EXAMPLE / "serve.py", "--port", str(port)]
    url = f"http://127.0.0.1:{port}"

    async def answers():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return (await http.get(url)).is_success
        return False

    env = {**os.environ, "HELIX_DATABASE_URL": database_url, "HELIX_MODEL": ""}
    with subprocess.Popen(command, env=env) as process:
        try:
            async with httpx.AsyncClient(trust_env=False) as http:
                await eventually(answers, interval=0.1)
            yield url
        finally:
            process.kill()


async def test_an_approval_outlives_the_server_and_is_delivered_when_it_is_back(open_at, helix_database_url):
    port = free_port()
    async with its_own_command(helix_database_url, port) as url:
        tab = await open_at(url, "chat", timezone_id="Europe/Oslo")
        await tab.page.get_by_text("Refund order 1042").click()
        await expect(tab.button("Approve")).to_be_enabled()

    await tab.button("Approve").click()
    await expect(tab.outgoing).to_contain_text("Approve: not delivered yet")
    await expect(tab.page.locator(".tool .badge")).to_have_text(["Done", "Needs approval"])

    async with its_own_command(helix_database_url, port):
        await tab.rests()
        await tab.send("When will it arrive?")
        await tab.says("between 9 and 5 (Europe/Oslo).")
        await expect(tab.page.locator(".tool .badge")).to_have_text(["Done"] * 3)


async def test_a_stop_before_the_takeover_keeps_the_text_of_a_killed_server(open_at, helix_database_url):
    shop, port, env = Shop(), free_port(), {"HELIX_DATABASE_URL": helix_database_url}
    async with ServerProcess(
        "tests.examples.chat_pages:stalling_app", env=env, factory=True, port=port
    ) as server:
        tab = await open_at(server.url, shop.id)
        await tab.send("slow one")
        await tab.shows("slow one", "one begins")
    await tab.says("may be out of date")

    # No process can take the run over until the stop is stored.
    async with shop.served(helix_database_url, port=port, worker=False):
        await tab.button("Stop").click()
        await tab.says("Stopping…")
        await tab.shows("slow one", "one begins")
        execute(helix_database_url, "UPDATE helix.agent_replicas SET alive_until = now() - interval '1 hour'")
        async with Helix(helix_database_url, agents=[shop.agent], failover_after=2):
            await tab.says("Stopped")
        await tab.shows("slow one", "one begins")
        assert await shop.stored() == ["slow one", "one begins"]


async def test_the_page_says_that_postgres_has_stopped_and_attaches_again_by_itself(open_at):
    with ThrowawayPostgres() as postgres:
        migrate(postgres.url)
        async with Shop().served(postgres.url) as shop:
            with CuttingProxy(shop.url) as link:
                tab = await open_at(link.url, shop.id)
                await tab.send("slow one")
                await tab.shows("slow one", "one begins")

                await asyncio.to_thread(postgres.stop)
                await expect(tab.banner).to_contain_text("lost its database")
                await expect(tab.page.get_by_text("Working")).to_have_count(0)
                async with tab.page.expect_response(lambda got: "/stream?" in got.url and got.status == 503):
                    link.cut_all()
                await tab.shows("slow one", "one begins")

                async with tab.page.expect_response(lambda got: "/stream?" in got.url and got.status == 200):
                    await asyncio.to_thread(postgres.start)
                await tab.says("Working…")
                shop.gate.set()
                await tab.shows("slow one", "one begins and ends")
                await tab.rests()
                await expect(tab.banner).to_have_count(0)


async def test_a_real_sdk_whose_provider_breaks_off_and_rate_limits_leaves_one_true_reply(
    open_at, helix_database_url, monkeypatch
):
    shop, busy = Shop(), Failure(429, "Slow down, org-1234.", headers={"Retry-After": "900"})
    async with ProviderServer(PROTOCOLS["chat"]) as provider:
        for name, value in (provider.environment | {"no_proxy": "127.0.0.1"}).items():
            monkeypatch.setenv(name, value)
        shop.agent = shop.agent.override(model=provider.protocol.model)
        provider.answer(
            provider.cut_after(Turn("It is 19.", "Never sent."), "19.", "hang"),
            Failure(429, headers={"Retry-After": "1"}),
            Turn("It is **89**."),
        )
        async with shop.served(helix_database_url):
            tab = await open_at(shop.url, shop.id)
            await tab.send("How much?")
            await tab.shows("How much?", "It is 19.")
            for connection in provider._connections.values():
                connection.transport.abort()
            await tab.shows("How much?", "It is 89.")
            await tab.rests()

            provider.answer(busy, Turn("It comes on", finish="length"))
            await tab.send("When?")
            await expect(tab.alert).to_have_text("This reply failed. The model is busy.")
            await tab.button("Try again").click()
            await tab.says("Cut short at the length limit")
            await tab.shows("How much?", "It is 89.", "When?", "It comes on")
            await expect(tab.alert).to_have_count(0)
    assert len(provider.requests) == 5
