import pytest_asyncio

from helix_dbos.testing import CuttingProxy
from helix_dbos.testing.databases import temporary_database
from tests.server.chat.desk import Desk
from tests.server.chat.pages import Page, node_process
from tests.support.agents import end_all_runs


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def _served_desk(_helix_server_url, _helix_template_url):
    """A server whose database connections go through `desk.proxy`."""
    with (
        temporary_database(_helix_server_url, copy_of=_helix_template_url) as url,
        CuttingProxy(url) as proxy,
    ):
        async with Desk().served(proxy.url) as desk:
            desk.proxy, desk.database_url = proxy, url
            yield desk


@pytest_asyncio.fixture(loop_scope="module")
async def desk(_served_desk):
    """The module's server, with a new chat id and no scripts. No run outlives the test."""
    _served_desk.reset()
    yield _served_desk
    await end_all_runs(_served_desk.helix)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def node():
    async with node_process() as command:
        yield command


@pytest_asyncio.fixture(loop_scope="module")
async def open_page(node, desk, client):
    """Opens the test's chat in a new tab of `client`, as a page does: history first, then `resume`."""
    opened = []

    async def open_page(*, agent="desk", **options):
        page = Page(node)
        usual = {"messages": await desk.history(), "resume": False, "outputs": {}}
        await page.command(
            "open", client=client, api=f"{desk.url}/{agent}/chat", id=desk.id, **usual | options
        )
        opened.append(page)
        return page

    yield open_page
    for page in opened:
        await page.command("close")
