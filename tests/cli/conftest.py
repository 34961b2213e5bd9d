import pytest

from helix_dbos import Helix
from tests.cli.agents import desk


@pytest.fixture
async def helix(url):
    async with Helix(url, agents=[desk], drain_timeout=0.1) as helix:
        yield helix
