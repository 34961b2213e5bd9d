"""Where an MCP server is, and how errors speak of it without giving its credentials away."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from urllib.parse import urlsplit

from helix_dbos.client.remote_address import origin_of
from helix_dbos.errors import HelixError, InvalidInputError

OUTCOME_UNKNOWN = "transport_mcp_outcome_unknown"
_LAUNCHER = re.compile(r"(python[\d.]*|node|npx|bunx?|deno|uvx?|pipx)(\.exe)?")
_SHORTEST_SECRET = 6


@dataclass(frozen=True, kw_only=True)
class Server:
    """An MCP server, and the errors about it. `address` is a URL, or a command and its arguments."""

    name: str
    address: str | tuple[str, ...] = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    env: dict[str, str] = field(repr=False)
    cwd: str | None
    connect_timeout: float

    def unreachable(self, problem: str, *, retryable: bool = True) -> HelixError:
        return HelixError(
            f"MCP server '{self.name}' is unreachable: {self._scrubbed(problem)}. Nothing was called. "
            "Check that it runs, and its address and credentials.",
            code="transport_mcp_unreachable",
            retryable=retryable,
        )

    def cut(self, tool: str) -> HelixError:
        return HelixError(
            f"The connection to MCP server '{self.name}' was lost while tool '{tool}' ran, so its outcome "
            "is unknown. Check whether it took effect before calling it again.",
            code=OUTCOME_UNKNOWN,
        )

    def unreadable(self, tool: str, problem: str) -> HelixError:
        return HelixError(
            f"MCP server '{self.name}' answered the call of '{tool}', but the answer cannot be read "
            f"({self._scrubbed(problem)}). The tool may have run. Check before calling it again.",
            code="tool_failed",
        )

    def failed(self, tool: str, problem: str) -> HelixError:
        return HelixError(
            f"MCP server '{self.name}' failed the call of '{tool}': {self._scrubbed(problem)}",
            code="tool_failed",
        )

    def _scrubbed(self, text: str) -> str:
        secrets = [word for value in (*self.headers.values(), *self.env.values()) for word in value.split()]
        if isinstance(self.address, str):
            url = urlsplit(self.address)
            secrets += [url.password or "", *url.path.split("/"), *re.split("[&=]", url.query)]
        for secret in sorted(secrets, key=len, reverse=True):
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "***")
        return text


def address_of(server: object) -> str | tuple[str, ...]:
    """Check a URL or a command."""
    if isinstance(server, str):
        origin_of(server, "An MCP server's URL (a command is given as a list)")
        return server
    if isinstance(server, Sequence) and server and all(isinstance(w, str | os.PathLike) for w in server):
        return tuple(map(str, server))
    raise InvalidInputError("An MCP server is a URL, or a list of a command and its arguments.")


def name_of(address: str | tuple[str, ...]) -> str:
    """A URL's origin, or a command's program. Paths, queries and arguments often hold keys."""
    if isinstance(address, str):
        return origin_of(address, "An MCP server's URL")
    program = PurePath(address[0]).name
    launched = next((word for word in address[1:] if word not in ("-m", "-u", "-y", "run")), "-")
    if _LAUNCHER.fullmatch(program) and not launched.startswith("-") and "://" not in launched:
        return f"{program} {PurePath(launched).name}"
    return program
