"""When the HTTP clients of pydantic-ai's providers are opened and closed."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any
from weakref import WeakKeyDictionary

from pydantic_ai.providers import Provider

_first_loops: WeakKeyDictionary[Provider[Any], asyncio.AbstractEventLoop] = WeakKeyDictionary()


class Clients:
    """The clients of one adapter's providers.

    A provider is a context manager. Leaving it closes the client that it made, and entering it again makes a new one.
    The caller may still be using that client. So a provider is entered only if its client has become unusable,
    because the event loop that its connections belong to has stopped.
    """

    def __init__(self, providers: Sequence[Provider[Any]], *, owned: bool) -> None:
        self._not_entered = list(providers)
        self._owned = owned
        self._entered = AsyncExitStack()
        self._entering = asyncio.Lock()

    async def make_ready(self) -> None:
        """Make sure that each client can be used in the running event loop."""
        async with self._entering:
            for provider in list(self._not_entered):
                if not _first_loops.setdefault(provider, asyncio.get_running_loop()).is_running():
                    await _close_client(provider)
                    await self._entered.enter_async_context(provider)
                    self._not_entered.remove(provider)

    async def aclose(self) -> None:
        """Close the clients that were made for this adapter."""
        await self._entered.aclose()
        for provider in self._not_entered if self._owned else ():
            await _close_client(provider)
            if provider.name == "bedrock":  # This provider leaves its boto3 client open.
                provider.client.close()


async def _close_client(provider: Provider[Any]) -> None:
    with suppress(RuntimeError):  # Connections of a closed event loop cannot be shut down, only dropped.
        async with provider:
            pass
