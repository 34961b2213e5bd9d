import pytest

from tests.mcp.servers import Odd, Shop


@pytest.fixture
def shop(tmp_path):
    shop = Shop(tmp_path / "calls")
    with shop.socket:
        yield shop
        shop.kill()


@pytest.fixture
async def odd(tmp_path):
    odd = Odd(tmp_path / "script.json")
    yield odd
    for tools in odd.made:
        await tools.aclose()
