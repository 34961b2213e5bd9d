"""An inspector behind a login, mounted under a prefix as an app would mount it, and its operators' browsers."""

import socket
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager

from playwright.async_api import expect
from starlette.routing import Mount, Router

from tests.support.serving import serving
from tests.support.waiting import PATIENCE

PREFIX = "/admin/agents"
PHONE = {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True}
# The page reads four times as often, so that tests wait less for it.
_HURRY = "{ const every = setInterval; window.setInterval = (work, ms) => every(work, ms / 4); }"


@contextmanager
def reserved_port():
    """A port that a server may listen on, and that nothing else is given while no server does."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


class Office:
    def __init__(self, helix, browser, port):
        self.origin = f"http://127.0.0.1:{port}"
        self.signed_in = set()
        self.faults = []
        """What no page may do: raise, break the Content Security Policy, or ask for anything of another site."""
        self.profiles = AsyncExitStack()
        self._server = AsyncExitStack()
        self._app = Router([Mount(PREFIX, helix.inspector(authorize=self._operator))])
        self._browser, self._port = browser, port

    async def _operator(self, request):
        name = request.cookies.get("operator")
        return name if name in self.signed_in else None

    async def start_server(self):
        await self._server.enter_async_context(serving(self._app, port=self._port))

    async def stop_server(self):
        await self._server.aclose()

    async def profile(self, base_url, **options):
        """A browser profile, whose tabs share its cookies and its six connections."""
        options = {"viewport": {"width": 1100, "height": 800}, **options}
        context = await self._browser.new_context(base_url=base_url, **options)
        self.profiles.push_async_callback(context.close)
        context.set_default_timeout(PATIENCE * 1000)
        await context.add_init_script(_HURRY)
        origin = "/".join(base_url.split("/")[:3])
        context.on("weberror", lambda error: self.faults.append(error.error))
        context.on("request", lambda sent: sent.url.startswith(f"{origin}/") or self.faults.append(sent.url))
        context.on("console", lambda said: "Security Policy" in said.text and self.faults.append(said.text))
        return context

    async def sign_in(self, operator, **options):
        """A tab of a new profile. Its base URL is the inspector's."""
        self.signed_in.add(operator)
        context = await self.profile(f"{self.origin}{PREFIX}/", **options)
        await context.add_cookies([{"name": "operator", "value": operator, "url": self.origin}])
        return await context.new_page()


@asynccontextmanager
async def office_of(helix, browser):
    with reserved_port() as port:
        office = Office(helix, browser, port)
        await office.start_server()
        try:
            yield office
        finally:
            await office.profiles.aclose()
            await office.stop_server()
        assert office.faults == []


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def notice(page):
    return page.locator("#notice")


def panel(page, title):
    return page.get_by_role("region", name=title, exact=True)


async def status_becomes(page, status):
    await expect(page.get_by_role("status", name="Status")).to_have_text(status)


async def point_at(target):
    """Rest the mouse on something. Returns a function that clicks whatever is there by then."""
    await target.hover()
    mouse = target.page.mouse

    async def click():
        await mouse.down()
        await mouse.up()

    return click


async def read_again(page):
    """Have the page read at once, as it does when its tab is brought to the front."""
    await page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


async def freeze(page):
    """Let no more reads through, so that the page goes on showing what it has. It can still write."""
    await page.evaluate(
        """() => {
            window.realFetch = fetch.bind(window);
            window.fetch = (url, options) => (options.method ? realFetch(url, options) : Promise.reject());
        }"""
    )
    await expect(page.get_by_role("alert")).to_contain_text("did not answer")


async def thaw(page):
    await page.evaluate("() => { window.fetch = realFetch; }")
