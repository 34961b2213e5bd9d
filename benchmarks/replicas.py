"""How throughput grows with the number of replicas, and what each step then costs the one server."""

import asyncio
import sys
import time
from contextlib import AsyncExitStack

from benchmarks.fake import Fake
from benchmarks.meter import Figures, Meter
from benchmarks.peers import OURS, open_peer
from benchmarks.trial import ROOT
from benchmarks.workloads import MODEL_SECONDS, WARM_UP_STEPS


class Replica:
    """Another process. It prints a line when it is ready, and ends when its standard input closes."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin and process.stdout
        self._input, self._output = process.stdin, process.stdout

    @classmethod
    async def start(cls, stack: AsyncExitStack, module: str, *arguments: object) -> "Replica":
        pipe, command = asyncio.subprocess.PIPE, (sys.executable, "-m", module, *map(str, arguments))
        process = await asyncio.create_subprocess_exec(
            *command, cwd=ROOT, stdin=pipe, stdout=pipe, stderr=asyncio.subprocess.DEVNULL
        )
        replica = cls(process)
        stack.push_async_callback(process.wait)
        stack.callback(replica._input.close)
        await replica._answer()
        return replica

    async def ask(self, line: str) -> str:
        self._input.write(f"{line}\n".encode())
        return await self._answer()

    async def _answer(self) -> str:
        line = await self._output.readline()
        assert line, "A replica has ended."
        return line.decode()


async def throughput(url: str, *, replicas: int, sessions: int, steps: int) -> Figures:
    """The replicas share the sessions evenly, as they would behind a load balancer."""
    meter = Meter(url)
    async with AsyncExitStack() as stack:
        started = [await Replica.start(stack, __name__, url, number) for number in range(replicas)]
        async with meter.per(sessions * steps) as figures:
            used = await asyncio.gather(*(each.ask(f"{sessions // replicas} {steps}") for each in started))
    figures["cpu_ms"] = 1000 * sum(map(float, used)) / (sessions * steps)
    return figures | {"steps_per_second": 1000 / figures["wall_ms"]}


async def _serve(url: str, name: str) -> None:
    """Run the sessions that the input asks for, all at once, and print the CPU seconds that they took."""
    fake = Fake(delay=MODEL_SECONDS)
    async with open_peer(OURS, url, fake) as turn:
        await turn(f"{name}-warm-up", WARM_UP_STEPS)
        print("open", flush=True)
        sessions, steps = map(int, (await asyncio.to_thread(sys.stdin.readline)).split())
        began = time.process_time()
        await asyncio.gather(*(turn(f"{name}-{number}", steps) for number in range(sessions)))
        print(time.process_time() - began, flush=True)
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(_serve(*sys.argv[1:]))
