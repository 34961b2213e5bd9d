"""What a large field of the state costs a step, and what many calls in one reply cost."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, Self

from pydantic import BaseModel, model_validator
from typing_extensions import TypedDict

from benchmarks.fake import Fake, kilobyte
from benchmarks.meter import Figures, Meter, memory_mb
from benchmarks.peers.helix import MAX_STEPS, FakeModel
from benchmarks.workloads import WARM_UP_STEPS
from helix_dbos import Agent, Helix, ToolContext, tool
from helix_dbos.messages import Text, ToolCall
from helix_dbos.models import ModelEvent, ModelReply, ModelRequest

RECORDS = 10_000
"""Of about 100 bytes each."""


class Record(BaseModel):
    id: int
    name: str
    price: float
    done: bool
    note: str


class Models(BaseModel):
    count: int
    records: list[Record]


class Checked(Models):
    @model_validator(mode="after")
    def has_records(self) -> Self:
        if not self.records:
            raise ValueError("there are no records")
        return self


class Strings(BaseModel):
    count: int
    records: list[str]


@dataclass
class DataRecord:
    id: int
    name: str
    price: float
    done: bool
    note: str


@dataclass
class Dataclasses:
    count: int
    records: list[DataRecord]


class DictRecord(TypedDict):
    id: int
    name: str
    price: float
    done: bool
    note: str


class TypedDicts(TypedDict):
    count: int
    records: list[DictRecord]


STATE_TYPES: dict[str, tuple[str, Any]] = {
    "models": ("Pydantic models", Models),
    "checked": ("Pydantic models, with a model validator", Checked),
    "dataclasses": ("Dataclasses", Dataclasses),
    "typed_dicts": ("TypedDicts", TypedDicts),
    "dicts": ("Plain dicts", None),
    "strings": ("Strings", Strings),
}


def _state(kind: str, records: int) -> dict[str, Any]:
    def record(number: int) -> object:
        if kind == "strings":
            return kilobyte()[:97]
        note = kilobyte()[:31]
        return {"id": number, "name": f"item {number}", "price": number / 4, "done": False, "note": note}

    return {"count": 0, "records": list(map(record, range(records)))}


def _fields(state: Any) -> dict[str, Any]:
    return state if isinstance(state, dict) else vars(state)


class _ManyCalls:
    """Calls the tool named `fetch` as often as the prompt says, all in one reply."""

    async def stream(self, request: ModelRequest) -> AsyncIterator[ModelEvent]:
        if (last := request.messages[-1]).role == "tool":
            yield ModelReply([Text("done")])
        else:
            yield ModelReply([ToolCall(f"call_{n}", "fetch", {}) for n in range(int(last.text))])


async def small_change(url: str, *, kind: str, records: int, steps: int) -> Figures:
    """The mean CPU of a step that counts, beside ten records and beside many. A run's first step is apart."""
    fake, figures = Fake(), {}

    async def fetch(ctx: ToolContext) -> None:
        """Count."""
        _fields(ctx.state)["count"] += 1

    state_type = STATE_TYPES[kind][1]
    agent = Agent("agent", model=FakeModel(fake), tools=[fetch], state_type=state_type, max_steps=MAX_STEPS)
    async with Helix(url, agents=[agent]) as helix:
        await helix.run(agent, str(WARM_UP_STEPS), state=_state(kind, 10))
        for name, size in (("small", 10), ("large", records)):
            fake.reset()
            result = await helix.run(agent, str(steps + 1), state=_state(kind, size))
            assert _fields(result.state)["count"] == steps + 1
            first, second, *_, last = (1000 * cpu for _, cpu in fake.asked_at)
            figures |= {f"{name}.first_ms": second - first, f"{name}.cpu_ms": (last - second) / steps}
    return figures


async def many_readers(url: str, *, kind: str, records: int, calls: int) -> Figures:
    """Peak memory when every call of one reply reads the state, and holds it while it waits."""
    seen = []

    async def fetch(ctx: ToolContext) -> None:
        """Read."""
        state = ctx.state
        await asyncio.sleep(0.05)
        seen.append(len(_fields(state)["records"]))

    agent = Agent("agent", model=_ManyCalls(), tools=[fetch], state_type=STATE_TYPES[kind][1])
    async with Helix(url, agents=[agent]) as helix:
        await helix.run(agent, str(calls), state=_state(kind, records))
    assert seen == [records] * calls
    return {"peak_mb": memory_mb()}


async def many_writers(url: str, *, sequential: bool, counts: list[int]) -> Figures:
    """The CPU of a reply whose calls each write: a key of their own in parallel, or one counter in sequence."""
    meter, figures = Meter(url), {}

    async def fetch(ctx: ToolContext) -> None:
        """Write."""
        key = "count" if sequential else ctx.tool_call_id
        ctx.state[key] = ctx.state.get(key, 0) + 1

    agent = Agent("agent", model=_ManyCalls(), tools=[tool(fetch, sequential=sequential)])
    async with Helix(url, agents=[agent]) as helix:
        await helix.run(agent, str(WARM_UP_STEPS))
        for calls in counts:
            async with meter.per(1) as cost:
                result = await helix.run(agent, str(calls))
            assert sum(result.state.values()) == calls
            figures |= {f"calls{calls}.{side}": cost[side] for side in ("cpu_ms", "postgres_ms")}
    return figures
