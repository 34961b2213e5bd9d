"""The model and the tool that every peer wraps.

A prompt is the number of tool steps wanted, and each call's id carries the number left. So the model
needs only the last message, and costs the same however long the history is.
"""

import asyncio
import base64
import os
import time
from dataclasses import dataclass, field

_MODELS = {"openai": "gpt-4o", "anthropic": "claude-sonnet-4-6"}


def kilobyte() -> str:
    """Text that Postgres cannot compress."""
    return base64.b64encode(os.urandom(768)).decode()


def next_call(last: str) -> str | None:
    """Given the prompt or the id of the call last answered: the next call's id, or `None` to finish."""
    left = int(last.removeprefix("call_"))
    return f"call_{left - 1}" if left else None


@dataclass(frozen=True)
class Provider:
    """A loopback server, and the SDK through which to ask it."""

    sdk: str
    url: str

    @property
    def model(self) -> str:
        return _MODELS[self.sdk]


@dataclass
class Fake:
    """With a `provider`, a peer asks that server instead of calling `model`."""

    provider: Provider | None = None
    delay: float = 0.0
    asked_at: list[tuple[float, float]] = field(default_factory=list)
    """The wall clock and the process's CPU clock at each model call."""
    tool_calls: int = 0

    async def model(self, last: str) -> str | None:
        self.asked_at.append((time.perf_counter(), time.process_time()))
        if self.delay:
            await asyncio.sleep(self.delay)
        return next_call(last)

    def tool(self) -> str:
        self.tool_calls += 1
        return kilobyte()

    def reset(self) -> None:
        self.asked_at, self.tool_calls = [], 0
