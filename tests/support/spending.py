"""A priced scripted model, and readings of the ledger."""

from decimal import Decimal

from helix_dbos import Agent, Price, Usage
from helix_dbos.testing import Call, Reply, ScriptedModel

PRICES = {"scripted": Price(input=3, output=70)}
USED = Usage(1, 1000, 100)
CENT = Decimal("0.01")
"""What a request that has `USED` costs at `PRICES`."""


async def nothing() -> str:
    return "ok"


def steps(count):
    """A script that takes `count` replies to end each turn."""

    def script(messages):
        turn = max(place for place, message in enumerate(messages) if message.role == "user")
        replies = sum(message.role == "assistant" for message in messages[turn:])
        return (
            Reply(calls=[Call("nothing")], usage=USED) if replies < count - 1 else Reply("done", usage=USED)
        )

    return script


def spender(replies=1, *, name="agent", **options):
    return Agent(name, model=ScriptedModel(steps(replies)), tools=[nothing], **options)


def delegating(child, **options):
    """An agent that asks a sub-agent once, in two replies of its own."""
    script = [Reply(calls=[Call(child.name, {"message": "go"})], usage=USED), Reply("done", usage=USED)]
    return Agent("parent", model=ScriptedModel(script), tools=[child.as_tool()], **options)


async def total(helix, **filters):
    [row] = await helix.spend(**filters)
    return row
