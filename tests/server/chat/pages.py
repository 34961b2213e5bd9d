"""Pages on the real `ai` package, in a Node process that the tests install for and drive."""

import asyncio
import json
import subprocess
import uuid
from contextlib import asynccontextmanager
from pathlib import Path

from tests.support.programs import install_node_packages, require
from tests.support.waiting import eventually

FOLDER = Path(__file__).with_name("node")
CLASSES = ["ai-6-first", "ai-6", "ai-7"]
HOOKS = ["hook-6-first", "hook-6", "hook-7"]


@asynccontextmanager
async def node_process():
    """Yields a function that sends one command to `pages.mjs`, and returns its result."""
    node = require("node")
    await asyncio.to_thread(install_node_packages, FOLDER)
    process = await asyncio.create_subprocess_exec(
        node, FOLDER / "pages.mjs", stdin=subprocess.PIPE, stdout=subprocess.PIPE, limit=2**24
    )

    async def command(do, **fields):
        process.stdin.write(json.dumps({"do": do, **fields}).encode() + b"\n")
        answer = json.loads(await process.stdout.readline())
        assert "failure" not in answer, answer["failure"]
        return answer["result"]

    try:
        yield command
    finally:
        process.stdin.close()
        await process.wait()


class Page:
    """One browser tab. It sends answers by the two stock predicates, and runs the client tools in `outputs`."""

    def __init__(self, command):
        self._command = command
        self._name = uuid.uuid4().hex

    async def command(self, do, **fields):
        return await self._command(do, page=self._name, **fields)

    async def begin(self, method, *args):
        """Call a method of the chat, without waiting for what follows."""
        await self.command("call", method=method, args=args)

    async def do(self, method, *args):
        """Call a method of the chat, and return the page once it has come to rest."""
        await self.begin(method, *args)
        return await self.rest()

    async def say(self, text, **more):
        return await self.do("sendMessage", {"text": text, **more})

    async def decide(self, tool, approved, **more):
        asked = [part for part in tools(await self.rest(), tool) if part["state"] == "approval-requested"]
        return await self.do(
            "addToolApprovalResponse", {"id": asked[0]["approval"]["id"], "approved": approved, **more}
        )

    async def until(self, check):
        async def page_is_as_expected():
            view = await self.command("view")
            return view if check(view) else None

        return await eventually(page_is_as_expected, interval=0.005)

    async def rest(self):
        """Twice the same, since a resumed stream's request ends a moment before the status moves."""
        while True:
            view = await self.until(lambda view: not view["busy"])
            if view == await self.command("view"):
                return view


def said(messages):
    """Each message's text."""
    return ["".join(part["text"] for part in m["parts"] if part["type"] == "text") for m in messages]


def tools(view, name):
    return [
        part for message in view["messages"] for part in message["parts"] if part["type"] == f"tool-{name}"
    ]


def comparable(messages):
    """Messages without what only some clients keep: a reasoning part's id, and a decision that they did not make."""

    def part_of(part):
        kept = {key: value for key, value in part.items() if key != "approval"}
        return {**kept, "id": None} if part["type"] == "reasoning" else kept

    return [{**message, "parts": [part_of(part) for part in message["parts"]]} for message in messages]
