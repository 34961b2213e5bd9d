"""One browser for each module. Each test has its own database, server and browser profiles."""

import pytest_asyncio
from playwright.async_api import async_playwright, expect

from helix_dbos import Helix
from tests.server.inspector.agents import AGENTS, PRICES
from tests.server.inspector.office import office_of
from tests.support.programs import require
from tests.support.waiting import PATIENCE


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    chromium = require("chromium", "chromium-browser", "google-chrome")
    expect.set_options(timeout=PATIENCE * 1000)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium)
        yield browser
        await browser.close()


@pytest_asyncio.fixture(loop_scope="module")
async def helix(url):
    async with Helix(url, agents=AGENTS, prices=PRICES, drain_timeout=0.1) as helix:
        yield helix


@pytest_asyncio.fixture(loop_scope="module")
async def office(helix, browser):
    async with office_of(helix, browser) as office:
        yield office


@pytest_asyncio.fixture(loop_scope="module")
async def page(office):
    return await office.sign_in("manager-4")
