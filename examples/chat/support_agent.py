"""A shop's support agent. Its tools read, wait for approval, make files, set a timer, and run in the browser."""

import os
from datetime import timedelta
from pathlib import Path

import psycopg
from demo_model import demo_model
from sqlalchemy import text

from helix_dbos import Agent, File, ToolContext, client_tool, tool

ITEMS = [
    {"item": "Walnut desk lamp", "total": "$89.00", "status": "shipped"},
    {"item": "Linen cushion cover", "total": "$24.00", "status": "delivered"},
]
LABEL = Path(__file__).with_name("return-label.png")


class OrderError(Exception):
    """Something that cannot be done with an order."""


def create_tables(database_url: str) -> None:
    with psycopg.connect(database_url) as connection:
        connection.execute("CREATE TABLE IF NOT EXISTS shop_refunds (order_id int PRIMARY KEY)")


def find(order_id: int) -> dict[str, str]:
    if not 1000 <= order_id < 2000:
        raise OrderError(f"There is no order {order_id}.")
    return ITEMS[order_id % len(ITEMS)]


@tool(idempotent=True)
async def look_up_order(order_id: int) -> dict[str, str]:
    """Find an order's item, total and status."""
    return find(order_id)


# An edit or a regeneration rewinds the agent's state, so only a table can remember that money has gone.
@tool(requires_approval=True, transactional=True)
async def refund(ctx: ToolContext, order_id: int) -> str:
    """Refund an order in full."""
    total = find(order_id)["total"]
    insert = text("INSERT INTO shop_refunds VALUES (:id) ON CONFLICT DO NOTHING RETURNING order_id")
    if await ctx.db.scalar(insert, {"id": order_id}) is None:
        raise OrderError(f"Order {order_id} has been refunded already.")
    return f"Refunded {total}"


@tool(idempotent=True)
async def return_label(ctx: ToolContext, order_id: int) -> File:
    """Show the customer a label for returning an order, and give them a packing slip to download."""
    await ctx.files.put(f"packing-slip-{order_id}.txt", f"Order {order_id}: {find(order_id)['item']}")
    return File(media_type="image/png", data=LABEL.read_bytes(), filename=LABEL.name)


@tool
async def remind(ctx: ToolContext, seconds: int) -> str:
    """Get a message after some seconds, so as to remind the customer of something."""
    ctx.send("A reminder is due.", at=timedelta(seconds=seconds))
    return "The reminder is set."


time_zone = client_tool(
    "time_zone",
    description="Ask the customer's browser for its time zone.",
    input={"type": "object", "properties": {}},
    output=str,
)

MODEL = os.getenv("HELIX_MODEL")

support = Agent(
    "support",
    model=MODEL or demo_model,
    instructions=(
        "You help the customers of a small homeware shop. Look an order up before you speak of it. "
        "Returns are free for 30 days. Parcels arrive on the next working day, from 9 to 5 local time. "
        "Answer briefly. You may use Markdown. If a tool fails, say why in plain words."
    ),
    tools=[look_up_order, refund, return_label, remind, time_zone],
)
