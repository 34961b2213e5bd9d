"""One database, worker and server for each module. Its tests keep apart by their session ids."""

import uuid

import pytest
import pytest_asyncio

from helix_dbos import Helix
from helix_dbos.testing.databases import temporary_database
from tests.server.desk import authenticate, desk, site_of
from tests.support.agents import end_all_runs


@pytest.fixture(scope="module")
def database_url(_helix_server_url, _helix_template_url):
    with temporary_database(_helix_server_url, copy_of=_helix_template_url) as url:
        yield url


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def helix(database_url):
    async with Helix(database_url, agents=[desk], max_result_bytes=10_000, drain_timeout=0.1) as helix:
        yield helix


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def site(helix):
    async with site_of(helix.asgi(authenticate=authenticate, max_body_bytes=200_000)) as site:
        yield site


@pytest_asyncio.fixture(loop_scope="module")
async def sid(helix):
    """A new session id. No run outlives the test."""
    yield str(uuid.uuid4())
    await end_all_runs(helix)
