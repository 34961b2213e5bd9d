"""The chat example, a model whose replies the tests control, and the page's tabs in a real browser."""

import asyncio
import fcntl
import importlib
import os
import random
import re
import socket
import sys
import uuid
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path

from playwright.async_api import expect

from helix_dbos import Helix
from helix_dbos.testing import Reply, ScriptedModel
from tests.support.programs import require
from tests.support.serving import serving
from tests.support.waiting import PATIENCE, eventually

EXAMPLE = Path(__file__).parents[2] / "examples" / "chat"
PHONE = {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "has_touch": True}
# The page rests a second between its tries. A quarter of that keeps the tests short.
_HURRY = "{ const wait = setTimeout; setTimeout = (then, ms, ...rest) => wait(then, ms === 1000 ? 250 : ms, ...rest); }"


def example(name):
    """Import a module of the example."""
    sys.path.insert(0, str(EXAMPLE))
    try:
        return importlib.import_module(name)
    finally:
        sys.path.remove(str(EXAMPLE))


def build_page():
    """One test process builds at a time."""
    require("npm")
    with (EXAMPLE / "serve.py").open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        example("serve").build_page()


def free_port():
    """A port that the system never hands out by itself, so that it stays free while a server restarts."""
    for port in random.sample(range(23450, 23500), 50):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


class Shop:
    """To "say X" the model replies X. To "slow X" it replies "X begins", and ends once `gate` is set.

    Anything else goes to the example's own script.
    """

    def __init__(self):
        self.agent = example("support_agent").support.override(model=ScriptedModel(self._reply))
        self.reset()

    def reset(self):
        self.id, self.gate, self.scripts = uuid.uuid4().hex, asyncio.Event(), {}

    async def _reply(self, messages):
        said = re.sub(r'^\[From "[\w-]+"\]\s*', "", messages[-1].text)
        verb, _, rest = said.partition(" ")
        if said in self.scripts:
            yield self.scripts[said]
        elif verb == "say":
            yield Reply(rest)
        elif verb == "slow":
            yield f"{rest} begins"
            await self.gate.wait()
            yield Reply(" and ends")
        elif said.startswith("Go on"):
            yield Reply("the rest")
        else:
            yield replace(example("demo_model").reply(messages), delay=0)

    @asynccontextmanager
    async def served(self, database_url, *, port=0, **options):
        example("support_agent").create_tables(database_url)
        self.database_url = database_url
        # A loaded machine can starve the heartbeat, and a takeover would begin the reply again.
        options = {"drain_timeout": 0.2, "failover_after": PATIENCE, **options}
        self.helix = Helix(database_url, agents=[self.agent], **options)
        async with serving(example("web").create_app(self.helix), port=port) as self.url:
            yield self

    async def stored(self):
        return [message.text for message in (await self.helix.snapshot(self.id)).messages]


def stalling_app():
    """For a server in another process, where no slow reply ever ends."""
    helix = Helix(os.environ["HELIX_DATABASE_URL"], agents=[Shop().agent], failover_after=PATIENCE)
    return example("web").create_app(helix)


class Tab:
    def __init__(self, page):
        self.page = page
        self.box = page.get_by_label("Message", exact=True)
        self.outgoing = page.locator(".outgoing")
        self.waiting = page.locator(".waiting .bubble")
        self.banner = page.get_by_role("status")
        self.alert = page.get_by_role("alert")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    async def send(self, text):
        await self.box.fill(text)
        await self.box.press("Enter")

    async def edit(self, text, at=0):
        await self.button("Edit").nth(at).click()
        await self.page.get_by_label("Edited message").fill(text)

    async def aim(self, button, *, touch):
        """Rest the mouse on a button, or hold a finger over it. Returns the function that presses there."""
        await expect(button).to_be_enabled()
        box = await button.bounding_box()
        x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        if not touch:
            await self.page.mouse.move(x, y)

        async def press(name):
            """Waits until a button with this name is there. The mouse trembles a little."""
            there = (
                "([x, y, name]) => document.elementFromPoint(x, y).closest(':enabled')?.textContent === name"
            )
            await eventually(lambda: self.page.evaluate(there, [x, y, name]))
            await (self.page.touchscreen.tap(x, y) if touch else self.page.mouse.click(x + 2, y))

        return press

    async def hold(self, pattern):
        """A queue of these requests, each for the test to settle. The page no longer gives up on any."""
        held = asyncio.Queue()
        await self.page.evaluate("() => { AbortSignal.timeout = () => undefined; }")
        await self.page.route(pattern, lambda route: held.put_nowait(route))
        return held

    async def shows(self, *texts):
        """Wait until these are the conversation's paragraphs."""
        await expect(self.page.locator(".user p, .markdown p")).to_have_text(list(texts))

    async def says(self, text):
        await expect(self.page.get_by_text(text).first).to_be_visible()

    async def rests(self):
        await expect(self.outgoing).to_have_count(0)
        await expect(self.button("Regenerate")).to_be_enabled()

    @asynccontextmanager
    async def behind(self):
        """The tab hears of no change, as in the moment before it next asks."""
        await self.page.route("**/view?*", lambda route: route.fulfill(status=204))
        # Reads take turns, so once one has been answered here, none is still on its way to the server.
        for _ in range(2):
            await self.page.wait_for_event("request", lambda request: "/view?" in request.url)
        yield
        await self.page.unroute_all(behavior="wait")


@asynccontextmanager
async def tabs_of(browser):
    """Yields a function that opens a chat in a new tab. An uncaught exception in any tab fails the test."""
    contexts, uncaught = [], []

    async def open_tab(url, chat_id, **options):
        contexts.append(await browser.new_context(**{"viewport": {"width": 1100, "height": 800}, **options}))
        contexts[-1].set_default_timeout(PATIENCE * 1000)
        page = await contexts[-1].new_page()
        page.on("pageerror", lambda error: uncaught.append(error))
        await page.add_init_script(_HURRY)
        await page.goto(f"{url}/?chat={chat_id}")
        return Tab(page)

    try:
        yield open_tab
        assert not uncaught, f"The page raised {uncaught}"
    finally:
        for context in contexts:
            await context.close()
