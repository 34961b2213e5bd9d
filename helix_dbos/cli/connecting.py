"""A `Helix` for the length of one command. It knows no agent, and executes no run."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

from helix_dbos.cli.options import url_or_development

if TYPE_CHECKING:
    from helix_dbos.helix import Helix

Result = TypeVar("Result")


def with_helix(url: str | None, schema: str, work: Callable[[Helix], Awaitable[Result]]) -> Result:
    """Open a `Helix`, run `work` with it on a new event loop, and return what that returns."""
    url = url_or_development(url, schema, create=False)
    from helix_dbos.helix import Helix

    async def opened() -> Result:
        async with Helix(url, schema=schema, worker=False, pool_size=2) as helix:
            return await work(helix)

    return asyncio.run(opened())
