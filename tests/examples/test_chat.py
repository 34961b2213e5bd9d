"""The example page, in a real browser."""

import asyncio
import fcntl
import importlib
import os
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import httpx
import pytest
from playwright.async_api import expect

from helix_dbos.testing import Call, CuttingProxy, Reply, ScriptedModel
from tests.support.browser import browser_page
from tests.support.programs import require
from tests.support.serving import serving
from tests.support.waiting import eventually

EXAMPLE = Path(__file__).parents[2] / "examples" / "chat"

pytestmark = pytest.mark.timeout(300)  # The first run installs the page's packages.


@pytest.fixture
def example(monkeypatch):
    """Builds the page, one test process at a time. Returns a function that imports a module of the example."""
    require("npm")
    monkeypatch.delenv("HELIX_MODEL", raising=False)
    monkeypatch.syspath_prepend(EXAMPLE)
    with (EXAMPLE / "serve.py").open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        importlib.import_module("serve").build_page()
    return importlib.import_module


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

    with subprocess.Popen(command, env={**os.environ, "HELIX_DATABASE_URL": database_url}) as process:
        try:
            async with httpx.AsyncClient(trust_env=False) as http:
                await eventually(answers, interval=0.1)
            yield url
        finally:
            process.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def send(page, text):
    await expect(button(page, "Send")).to_be_visible()
    await page.get_by_label("Message", exact=True).fill(text)
    await page.keyboard.press("Enter")


async def test_an_approval_outlives_the_server_and_tools_and_errors_are_shown(example, helix_database_url):
    port = free_port()
    async with browser_page(timezone_id="Europe/Oslo") as page:
        async with its_own_command(helix_database_url, port) as url:
            await page.goto(url)
            await expect(page.get_by_text("Scripted model")).to_be_visible()
            await page.get_by_text("Refund order 1042").click()
            await expect(button(page, "Approve")).to_be_visible()
            await expect(button(page, "Send")).to_be_visible()

        async with its_own_command(helix_database_url, port):
            await button(page, "Approve").click()
            await expect(button(page, "Regenerate")).to_be_visible()
            await send(page, "When will it arrive?")
            await expect(page.get_by_text("between 9 and 5 (Europe/Oslo).")).to_be_visible()
            await send(page, "Please fail")
            for _ in ("live", "reloaded"):
                await expect(page.get_by_role("alert")).to_contain_text("provider_rejected")
                await expect(page.locator(".tool .badge")).to_have_text(["Done"] * 3)
                await expect(page.locator(".assistant p")).to_have_text(
                    [
                        "That is the walnut desk lamp, for $89.00. I can refund it in full once you confirm.",
                        "Done. The money will be back on your card in about three working days.",
                        "It should reach you on the next working day, between 9 and 5 (Europe/Oslo).",
                    ]
                )
                await page.reload()


async def test_a_reply_is_shown_once_through_a_reload_a_cut_a_stop_and_an_edit(example, helix_database_url):
    gates = {"one": asyncio.Event(), "two": asyncio.Event(), "<b>uno</b>": asyncio.Event()}

    async def script(messages):
        yield f"Re: {messages[-1].text}"
        await gates[messages[-1].text].wait()
        yield Reply(", in full.")

    app = example("web").create_app(helix_database_url)
    with example("support_agent").support.override(model=ScriptedModel(script)):
        async with serving(app) as url, browser_page() as page:
            with CuttingProxy(url) as proxy:
                shown = expect(page.locator("article p"))
                await page.goto(proxy.url)
                await page.locator("input[type=file]").set_input_files(EXAMPLE / "package.json")
                await expect(button(page, "Remove package.json")).to_be_visible()
                await send(page, "one")
                await shown.to_have_text(["one", "Re: one"])
                await page.reload()
                await shown.to_have_text(["one", "Re: one"])

                proxy.refuse()
                proxy.cut_all()
                await expect(page.get_by_text("Reconnecting")).to_be_visible()
                gates["one"].set()
                proxy.restore()
                await shown.to_have_text(["one", "Re: one, in full."])

                await send(page, "two")
                await shown.to_have_text(["one", "Re: one, in full.", "two", "Re: two"])
                await button(page, "Stop").click()
                for _ in ("live", "reloaded"):
                    await expect(page.get_by_text("Stopped")).to_be_visible()
                    await shown.to_have_text(["one", "Re: one, in full.", "two", "Re: two"])
                    await page.reload()

                gates["<b>uno</b>"].set()
                await button(page, "Edit").first.click()
                await page.get_by_label("Edited message").fill("<b>uno</b>")
                await button(page, "Save").click()
                await shown.to_have_text(["<b>uno</b>", "Re: <b>uno</b>, in full."])
                await expect(page.locator(".bubble .badge")).to_have_text("package.json")


async def test_the_page_follows_a_run_past_messages_that_the_app_adds(
    example, helix_database_url, monkeypatch
):
    gates = [asyncio.Event(), asyncio.Event()]

    async def script(messages):
        first = len(messages) == 1
        yield "Looking" if first else "Found"
        await gates[not first].wait()
        yield Reply(".", [Call("look_up_order", {"order_id": 1042})] if first else [])

    web, support = example("web"), example("support_agent").support
    helix = web.Helix(helix_database_url, agents=[support])
    monkeypatch.setattr(web, "Helix", lambda *args, **options: helix)  # The app keeps its own to itself.
    with support.override(model=ScriptedModel(script)):
        async with serving(web.create_app(helix_database_url)) as url, browser_page() as page:
            shown, texts = expect(page.locator("article p")), ["one", "Looking.", "Hurry", "On it."]
            await page.goto(f"{url}/?chat=c")
            await send(page, "one")
            await shown.to_have_text(["one", "Looking"])
            await helix.send(support, "Hurry", session_id="c", author="ada")
            await helix.append("c", "On it.", role="assistant", author="bo")
            gates[0].set()
            await shown.to_have_text([*texts, "Found"])
            await page.reload()
            await shown.to_have_text([*texts, "Found"])
            gates[1].set()
            await shown.to_have_text([*texts, "Found."])

            await helix.result("c")
            await helix.append("c", "Thanks", role="user", author="cy")
            async with page.expect_response("**/stream?replay=*"):
                await page.reload()
            await expect(page.locator(".author")).to_have_text(["ada", "bo", "cy"])
            await expect(button(page, "Send")).to_be_visible()
            await expect(page.get_by_text("Not delivered")).to_have_count(0)


async def test_a_stop_that_is_clicked_before_the_message_has_arrived_stops_its_run(
    example, helix_database_url
):
    async def script(messages):
        await asyncio.Event().wait()

    app, held = example("web").create_app(helix_database_url), asyncio.Queue()
    with example("support_agent").support.override(model=ScriptedModel(script)):
        async with serving(app) as url, browser_page() as page:
            await page.route("**/api/chat", lambda route: held.put_nowait(route))
            await page.goto(url)
            await send(page, "one")
            message = await held.get()
            await button(page, "Stop").click()
            await page.evaluate("fetch('/').then(() => null)")  # A stop that did not wait is ahead of this.
            await message.continue_()
            for _ in ("live", "reloaded"):
                await expect(page.get_by_text("Stopped")).to_be_visible()
                await page.reload()
