"""What the tests of operation share."""

import asyncio
from pathlib import Path

import psycopg

from helix_dbos import Agent, ToolContext, tool
from helix_dbos.testing import Reply, ScriptedModel
from tests.support.agents import agent_calling, tool_rows

ROOT = Path(__file__).parents[2]


def sql(url, statement, *values):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement, values or None)
        return cursor.fetchall() if cursor.description else None


def column(url, statement, *values):
    return [row[0] for row in sql(url, statement, *values)]


def count(url, rows):
    return sql(url, f"SELECT count(*) FROM {rows}")[0][0]


def echo(name="echo", **options):
    return Agent(name, model=ScriptedModel(lambda messages: Reply(f"echo {messages[-1].text}")), **options)


class Gate:
    """An agent whose one tool waits until the gate is opened."""

    def __init__(self, name="gated", *, idempotent=True, **options):
        self.entered = []
        self.inside = self.most_inside = 0
        self._opened = asyncio.Event()

        @tool(idempotent=idempotent)
        async def wait(ctx: ToolContext) -> str:
            """Wait at the gate."""
            self.entered.append(ctx.session_id)
            self.inside += 1
            self.most_inside = max(self.most_inside, self.inside)
            try:
                await self._opened.wait()
            finally:
                self.inside -= 1
            return "passed"

        self.agent = agent_calling("wait", name=name, tools=[wait], **options)

    def open(self):
        self._opened.set()


async def takeovers(helix, run):
    return next(info.takeovers for info in await helix.runs(run.session_id) if info.run_id == run.run_id)


async def tool_results(helix, session_id):
    return [row.tool_result.result for row in await tool_rows(helix, session_id)]
