"""Many runs streaming at once, served by uvicorn in the process that runs them, and read by another."""

import asyncio
import gc
import json
import socket
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import uvicorn

from benchmarks import sse_reader
from benchmarks.meter import Figures, Meter
from helix_dbos import Agent, Helix
from helix_dbos.messages import Text
from helix_dbos.models import Delta, ModelEvent, ModelReply, ModelRequest
from helix_dbos.testing import Reply, ScriptedModel

TOKENS_PER_SECOND = 50


class Talker:
    """Each token is the time at which it was due, so a process that falls behind cannot hide it.

    A prompt is the seconds after `go` at which that reply begins.
    """

    def __init__(self, tokens: int) -> None:
        self.go: asyncio.Future[float] = asyncio.get_running_loop().create_future()
        self._tokens = tokens

    async def stream(self, request: ModelRequest) -> AsyncIterator[ModelEvent]:
        begin, said = await self.go + float(request.messages[-1].text), []
        for number in range(self._tokens):
            due = begin + number / TOKENS_PER_SECOND
            if (wait := due - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            said.append(f"{due:.4f} ")
            yield Delta(said[-1])
        yield ModelReply([Text("".join(said))])


@asynccontextmanager
async def serving(helix: Helix) -> AsyncIterator[int]:
    config = uvicorn.Config(helix.asgi(allow_unauthenticated=True), log_level="warning", lifespan="off")
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        served = asyncio.create_task(server.serve([listener]))
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            await served


async def streams(url: str, *, runs: int, seconds: float, spread: float) -> Figures:
    """Each run streams for `seconds`, and they begin evenly over `spread`. Costs are per token."""
    tokens, meter = round(seconds * TOKENS_PER_SECOND), Meter(url)
    talker = Talker(tokens)
    agent, brief = Agent("talker", model=talker), Agent("brief", model=ScriptedModel([Reply("Hello.")]))
    async with Helix(url, agents=[agent, brief]) as helix, serving(helix) as port:
        await asyncio.gather(*(helix.run(brief, "Warm up.") for _ in range(runs // 2)))  # It opens the pools.
        started = [await helix.start(agent, str(spread * number / runs)) for number in range(runs)]
        command = [sys.executable, "-m", sse_reader.__name__, str(port), *(run.session_id for run in started)]
        reader = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
        assert await reader.stdout.readline() == b"attached\n"
        gc.collect()
        gc.freeze()  # As a server would once it has started. A full collection of the imports stalls every stream.
        async with meter.per(runs * tokens) as figures:
            talker.go.set_result(time.monotonic())
            figures |= json.loads((await reader.communicate())[0])
        for run in started:
            (await run.result()).raise_for_status()
    assert figures["tokens"] == runs * tokens
    return figures
