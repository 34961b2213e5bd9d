"""Handles on the two MCP servers that the tests run."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

from helix_dbos import mcp_tools

SHOP = Path(__file__).with_name("shop.py")
ODD = Path(__file__).with_name("odd.py")
KEY = {"Authorization": "Bearer open-sesame"}


class Shop:
    """The server's log and, over HTTP, its process. The port outlives the process, so nobody else takes it."""

    def __init__(self, log):
        self.log = log
        self.command = [sys.executable, SHOP, log]
        self.socket = socket.create_server(("127.0.0.1", 0))
        self.origin = f"http://127.0.0.1:{self.socket.getsockname()[1]}"
        self.process = None
        log.touch()

    def serve(self, **env):
        self.kill()
        fd = self.socket.fileno()
        self.process = subprocess.Popen([*self.command, str(fd)], pass_fds=[fd], env=os.environ | env)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def pids(self, tool):
        """The process that took each call of a tool."""
        return [int(line.split()[0]) for line in self.log.read_text().splitlines() if line.endswith(tool)]


class Odd:
    """Writes the odd server's script, and makes toolsets on it."""

    def __init__(self, path):
        self._path = path
        self.script = {}
        self.made = []

    def set(self, **script):
        self.script |= script
        self._path.write_text(json.dumps(self.script))

    def offer(self, *tools):
        self.set(pages={"first": page(*tools)})

    def tools(self, **options):
        self.made.append(mcp_tools([sys.executable, ODD, self._path], name="odd", **options))
        return self.made[-1]


def entry(name, **fields):
    return {"name": name, "inputSchema": {"type": "object"}, **fields}


def page(*tools, **fields):
    """A page of tools. A bare name stands for an ordinary tool."""
    return {"tools": [entry(tool) if isinstance(tool, str) else tool for tool in tools], **fields}


async def names(tools):
    return [tool.name for tool in await tools.load()]
