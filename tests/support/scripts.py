"""Agents that do what their message says, so that one definition serves many cases."""

import asyncio
import json

from helix_dbos import Agent, ToolContext, client_tool, tool
from helix_dbos.testing import Call, Reply, ScriptedModel
from tests.support.agents import tool_rows


def plan(*steps):
    """A message for an `obedient` agent. A step is a call, `(name, arguments)`, or a list of them."""
    return json.dumps([step if isinstance(step, list) else [step] for step in steps])


def ask(agent, *steps):
    """A call that hands an `obedient` child a plan of its own."""
    return agent, {"message": plan(*steps)}


def next_reply(messages, **options):
    """Make the plan's next calls. After the last, answer with the turn's results."""
    start = max(i for i, m in enumerate(messages) if m.role == "user" and not m.metadata.get("helixHidden"))
    steps, turn = json.loads(messages[start].text), messages[start:]
    done = sum(message.role == "assistant" for message in turn)
    if done < len(steps):
        return Reply(calls=[Call(*call) for call in steps[done]], **options)
    results = [str(message.tool_result.result) for message in turn if message.role == "tool"]
    return Reply(" ".join(["done", *results]), **options)


def obedient(name, **options):
    return Agent(name, model=ScriptedModel(next_reply), **options)


class Team:
    """A root, a child and a grandchild with the same tools, and a record of what those did."""

    def __init__(self, **root_options):
        self.ran = []
        self.gate = asyncio.Event()

        async def note(ctx: ToolContext, text: str = "") -> str:
            self.ran.append(text)
            return text

        async def whoami(ctx: ToolContext) -> list:
            return [ctx.user_id, dict(ctx.context), ctx.approval and ctx.approval.by]

        async def block(text: str = "") -> str:
            self.ran.append(text)
            await self.gate.wait()
            return text

        tools = [
            note,
            block,
            whoami,
            tool(note, name="pay", requires_approval=True),
            tool(whoami, name="sign", requires_approval=True),
            tool(note, name="hurry", requires_approval=True, approval_timeout=0.2),
            client_tool("locate", description="Where?", input={"type": "object"}, output=str),
        ]
        self.leaf = obedient("leaf", tools=tools)
        self.mid = obedient("mid", tools=[*tools, self.leaf.as_tool()])
        gated = self.leaf.as_tool(name="gated", requires_approval=True)
        self.root = obedient("root", tools=[*tools, self.mid.as_tool(), gated], **root_options)


async def results(helix, session_id):
    return [row.tool_result.result for row in await tool_rows(helix, session_id)]


async def rows_of(helix, agent, *steps, **options):
    """Run a plan to its end, and return its tool rows."""
    result = (await helix.run(agent, plan(*steps), **options)).raise_for_status()
    assert result.status == "completed"
    return await tool_rows(helix, result.session_id)


def error_of(row):
    """A failed row's code and text."""
    assert row.tool_result.failed, row
    return row.metadata.get("errorDetail", {}).get("code"), row.tool_result.result["error"]


async def children(helix, session_id):
    """A session's children, oldest first."""
    return (await helix.sessions(parent_session_id=session_id)).items[::-1]


async def has_status(helix, session_id, status):
    return (await helix.session(session_id)).status == status
