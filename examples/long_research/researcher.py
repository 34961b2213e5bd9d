"""An agent that reads more than its window holds, waits for a lab, and writes a report."""

import os
import re

from helix_dbos import Agent, Compaction, Message, ToolContext, WaitFor
from helix_dbos.testing import Call, Reply, ScriptedModel

PAPERS = 40


async def read_paper(number: int) -> str:
    """Read one of the papers on brewing tea, which are numbered from 1 to 40."""
    return (
        f"Paper {number} finds that tea is best at {70 + number % 20} degrees. "
        + "The method was sound. " * 40
    )


async def read_survey() -> str:
    """Read the raw answers of a large survey. Its last line has the result."""
    return "".join(f"Answer {number}: no opinion.\n" for number in range(50_000)) + "Result: 80 degrees wins."


async def await_tasting(ctx: ToolContext) -> WaitFor:
    """Wait until the lab has tasted the samples."""
    return WaitFor(f"tasting:{ctx.session_id}")


async def write_report(ctx: ToolContext, text: str) -> str:
    """Save the report, in Markdown."""
    await ctx.files.put("report.md", text)
    return "Saved."


def script(messages: list[Message]) -> Reply:
    """Like a real model, it knows only what it is sent."""
    seen = "\n".join(message.text for message in messages)
    if "<transcript>" in seen:
        latest = max(map(int, re.findall(r"number\W+(\d+)", seen)))
        return Reply(f"The papers up to number {latest} are read.")
    calls = [call for message in messages for call in message.calls]
    if not calls:
        return Reply(calls=[Call("read_paper", {"number": 1})])
    match (last := calls[-1]).tool_name:
        case "read_paper" if last.arguments["number"] < PAPERS:
            return Reply(calls=[Call("read_paper", {"number": last.arguments["number"] + 1})])
        case "read_paper":
            return Reply(calls=[Call("read_survey")])
        case "read_survey":
            return Reply(calls=[Call("read_result", {"handle": last.tool_call_id, "pattern": "^Result"})])
        case "read_result":
            return Reply(calls=[Call("await_tasting")])
        case "await_tasting":
            lines = re.findall(r"Result: .*|The lab .*|Mention .*", seen)
            return Reply(calls=[Call("write_report", {"text": "\n".join(["# Brewing tea", *lines])})])
    return Reply("The report is ready.")


researcher = Agent(
    "researcher",
    model=os.getenv("HELIX_MODEL") or ScriptedModel(script),
    instructions="Read every paper, then the survey. Wait for the tasting, and then write the report.",
    tools=[read_paper, read_survey, await_tasting, write_report],
    # A real app writes compaction=True. This small size makes the demo outgrow its window quickly.
    compaction=Compaction(at_tokens=3000),
    max_steps=100,
)
