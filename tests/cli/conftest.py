import asyncio
from functools import partial

import pytest

from helix_dbos import Helix
from tests.cli.agents import desk
from tests.cli.commands import helix_dbos


@pytest.fixture
async def helix(url):
    async with Helix(url, agents=[desk], drain_timeout=0.1) as helix:
        yield helix


@pytest.fixture
def command(url):
    """The command, on a thread, so that the test's own Helix keeps working."""
    return partial(asyncio.to_thread, helix_dbos, url=url)
