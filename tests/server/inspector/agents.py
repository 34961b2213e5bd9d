"""The agents that the inspector is tried on, beside the command line's `desk`."""

from pathlib import Path

from helix_dbos import Agent, Compaction, File, Price, ResultContext, ToolContext, tool
from helix_dbos.testing import Call, Reply, ScriptedModel
from tests.cli.agents import USAGE, Desk, desk, refund, script, until_exists

PRICES = {"scripted": Price(input=10, output=0)}
"""A reply with `USAGE` costs $0.012."""

cashier = Agent("cashier", model=ScriptedModel(script), state_type=Desk, tools=[refund])


def delegating(messages):
    """Gives each part of the message, between semicolons, to a cashier of its own."""
    if messages[-1].role == "tool":
        return Reply("All done.")
    return Reply(calls=[Call("cashier", {"message": part}) for part in messages[-1].text.split(";")])


lead = Agent("lead", model=ScriptedModel(delegating), tools=[cashier.as_tool()])


@tool(requires_approval=True, editable=["amount", "note"])
async def pay(order: int, amount: int, note: str) -> str:
    """Pay for an order."""
    return f"Paid {amount} for {note}."


def paying(messages):
    if messages[-1].role == "tool":
        return Reply("Settled.")
    return Reply(calls=[Call("pay", {"order": 7, "amount": 900, "note": "a teapot"})])


payer = Agent("payer", model=ScriptedModel(paying), tools=[pay])


async def refunding_in_turn(messages):
    """Asks for order 101 and, in the next step, for order 102."""
    done = sum(message.role == "tool" for message in messages)
    yield Reply(calls=[Call("refund", {"order_id": 101 + done})]) if done < 2 else Reply("Both done.")


serial = Agent("serial", model=ScriptedModel(refunding_in_turn), state_type=Desk, tools=[refund])


async def dictating(messages):
    """Writes a screenful, and another each time that the next file appears in the folder which the message names."""
    for number in range(3):
        yield f"Part {number}." + "\nline" * 60
        await until_exists(Path(messages[-1].text) / str(number))
    yield Reply("The end.")


writer = Agent("writer", model=ScriptedModel(dictating))


async def chart(ctx: ToolContext) -> list[str | File]:
    """Chart the sales."""
    await ctx.files.put("sales.csv", "month,teapots\nMay,12\n")
    ctx.state["charts"] = [*ctx.state.get("charts", []), "sales " * 150]
    return ["Sales are up.", File(media_type="text/html", data=b"<h1>chart</h1>", filename="chart.html")]


def analysing(messages):
    if messages[-1].text == "chart":
        return Reply(calls=[Call("chart")], usage=USAGE)
    if messages[-1].text == "bill":
        return Reply(calls=[Call("transfer_to_billing")], usage=USAGE)
    return Reply("Noted.", usage=USAGE)


billing = Agent("billing", model=ScriptedModel(lambda messages: Reply("Billing here.", usage=USAGE)))
analyst = Agent(
    "analyst",
    model=ScriptedModel(analysing),
    tools=[chart],
    handoffs=[billing],
    compaction=Compaction(model=ScriptedModel(lambda messages: Reply("They talked of tea."))),
)


async def post_reply(ctx: ResultContext) -> None:
    """Fails until the folder that the session's context names exists."""
    (Path(ctx.context["outbox"]) / ctx.session_id).write_text(ctx.result.text)


poster = Agent("poster", model=ScriptedModel(lambda messages: Reply("Posted.")), on_result=post_reply)

AGENTS = [desk, lead, payer, serial, writer, analyst, poster]
