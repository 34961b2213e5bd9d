"""An MCP server's tools, as ordinary tools."""

import asyncio
import hashlib
import logging
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

from helix_dbos.client.remote_address import checked_headers
from helix_dbos.errors import HelixError, InvalidInputError, describe, missing_extra
from helix_dbos.files import WithFiles
from helix_dbos.limits import check_seconds
from helix_dbos.mcp.line import Line
from helix_dbos.mcp.listing import Listed, is_for_the_model, read_tool
from helix_dbos.mcp.results import result_of
from helix_dbos.mcp.server import OUTCOME_UNKNOWN, Server, address_of, name_of
from helix_dbos.tools import FINISH, FunctionTool, RequiresApproval, Tool, Toolset, check_name
from helix_dbos.values.json import JsonObject, clean_text
from helix_dbos.values.shapes import Shape

if TYPE_CHECKING:
    from helix_dbos.mcp.connection import Connection

_RELIST_SECONDS = 60.0
_REACHING_SHARE = 0.9
"""The share of a call's timeout that connecting may take. Giving up early lets the call say that nothing was sent."""
_logger = logging.getLogger("helix_dbos")


def mcp_tools(
    server: str | Sequence[str | os.PathLike[str]],
    *,
    name: str | None = None,
    headers: Mapping[str, str] | None = None,
    env: Mapping[str, str] | None = None,
    cwd: str | os.PathLike[str] | None = None,
    prefix: str = "",
    include: Collection[str] | Callable[[str], bool] | None = None,
    instructions: bool = True,
    requires_approval: RequiresApproval | Collection[str] = False,
    approval_timeout: float | None = None,
    idempotent: bool | Collection[str] = False,
    timeout: float | None = 300.0,
    connect_timeout: float = 30.0,
) -> Toolset:
    """Return an MCP server's tools, for an agent's `tools`. Nothing connects until a run needs them.

    Where an option takes tool names, give them as the server does, without `prefix`.

    Args:
        server: A streamable HTTP URL, or a command and its arguments to run over stdio.
        name: What errors call the server. By default the URL's origin, or the program.
        headers: Sent with each request to a URL.
        env: Added to a command's environment, which otherwise has only `PATH`, `HOME` and the like.
        cwd: Where a command runs.
        prefix: Put before each tool's name, to keep two servers' tools apart.
        include: The names of the tools to offer, or a predicate of a name. By default all.
        instructions: Whether the server's own instructions are added to the agent's.
        requires_approval: A bool, a predicate of the call, or the names of the tools that need it.
        approval_timeout: Seconds after which an unanswered approval fails the call.
        idempotent: A bool, or the names of the tools that may run again when a call's outcome is unknown.
        timeout: Seconds that a call may take.
        connect_timeout: Seconds that the server gets to start, to list its tools, and to answer a ping.
    """
    if find_spec("mcp") is None:
        raise missing_extra("mcp", "mcp_tools()")
    address = address_of(server)
    if (env or cwd) if isinstance(address, str) else headers:
        raise InvalidInputError("mcp_tools() takes headers with a URL, and env and cwd with a command.")
    if not all(isinstance(text, str) for pair in (env or {}).items() for text in pair):
        raise InvalidInputError("The names and values in an MCP server's env must be text.")
    if not isinstance(instructions, bool):
        raise InvalidInputError("mcp_tools() takes True or False for instructions. Give text to the Agent.")
    if prefix != "":
        check_name(prefix, "The prefix of MCP tools")
    check_seconds(timeout, "timeout")
    check_seconds(approval_timeout, "approval_timeout")
    check_seconds(connect_timeout or 0, "connect_timeout")
    checked_server = Server(
        name=name or name_of(address),
        address=address,
        headers=checked_headers(headers or {}, "an MCP server"),
        env=dict(env or {}),
        cwd=None if cwd is None else os.fspath(cwd),
        connect_timeout=connect_timeout,
    )
    approval = requires_approval
    policy = _Policy(
        prefix=prefix,
        shows_instructions=instructions,
        include=include if callable(include) else _names(True if include is None else include, "include"),
        requires_approval=approval if callable(approval) else _names(approval, "requires_approval"),
        idempotent=_names(idempotent, "idempotent"),
        approval_timeout=approval_timeout,
        timeout=timeout,
    )
    return _McpTools(checked_server, policy)


def _names(given: object, option: str) -> bool | frozenset[str]:
    if isinstance(given, bool):
        return given
    if isinstance(given, str) or not isinstance(given, Collection) or not all(type(n) is str for n in given):
        raise InvalidInputError(f"mcp_tools() takes a list of tool names for {option}, not {given!r}.")
    return frozenset(given)


def _chosen(choice: bool | frozenset[str], name: str) -> bool:
    return choice if isinstance(choice, bool) else name in choice


@dataclass(frozen=True, kw_only=True)
class _Policy:
    """Which tools are offered, and on what terms."""

    prefix: str
    shows_instructions: bool
    include: bool | frozenset[str] | Callable[[str], bool]
    requires_approval: RequiresApproval | frozenset[str]
    idempotent: bool | frozenset[str]
    approval_timeout: float | None
    timeout: float | None

    def check_names(self, server: str, offered: Collection[str]) -> None:
        """Refuse an option that names a tool which the server lacks. A typo must not switch an approval off."""
        for option in ("include", "requires_approval", "idempotent"):
            named = getattr(self, option)
            if isinstance(named, frozenset) and (missing := named.difference(offered)):
                raise InvalidInputError(
                    f"{option} names '{min(missing)}', but MCP server '{server}' has no such tool. "
                    f"Its tools are: {', '.join(offered) or 'none'}."
                )

    def lost_approvals(self, offered: Collection[str]) -> frozenset[str]:
        """The names that need approval, and that the server does not have."""
        named = self.requires_approval
        return named.difference(offered) if isinstance(named, frozenset) else frozenset()

    def offers(self, name: str) -> bool:
        return self.include(name) if callable(self.include) else _chosen(self.include, name)

    def approval(self, name: str) -> RequiresApproval:
        choice = self.requires_approval
        return choice if callable(choice) else _chosen(choice, name)


def _model_names(prefix: str, names: Collection[str]) -> dict[str, str]:
    """MCP allows names that providers refuse. Respell those, and keep any that then clash apart."""
    spelt = {name: re.sub(r"[^A-Za-z0-9_-]", "_", prefix + name) for name in names}
    uses = Counter(spelt.values())
    for name, spelling in spelt.items():
        clashes = spelling == FINISH or (uses[spelling] > 1 and spelling != prefix + name)
        if clashes or not 0 < len(spelling) <= 64:
            spelt[name] = f"{spelling[:55]}_{hashlib.sha256(clean_text(name).encode()).hexdigest()[:8]}"
    return spelt


@dataclass(frozen=True, kw_only=True, eq=False)
class _McpTool(FunctionTool):
    shown: JsonObject = field(repr=False)

    @property
    def parameters(self) -> JsonObject:
        return {key: value for key, value in self.shown.items() if key != "title"}


class _McpTools(Toolset):
    def __init__(self, server: Server, policy: _Policy) -> None:
        self._server = server
        self._policy = policy
        self._lines: dict[asyncio.AbstractEventLoop, Line] = {}
        self._tools: list[Tool] | None = None
        self._offered: dict[str, Listed] = {}
        self._listed_at = 0.0
        self._warned: set[str] = set()

    def __repr__(self) -> str:
        return f"mcp_tools({self._server.name!r})"

    def _line(self) -> Line:
        if (loop := asyncio.get_running_loop()) not in self._lines:
            self._lines[loop] = Line(self._server)
        return self._lines[loop]

    async def load(self) -> Sequence[Tool]:
        """Return the tools. Once they have been listed, a server that is down fails only the calls that need it."""
        line = self._line()
        if self._tools is None:
            await self._list_patiently()
        elif line.tools_changed:
            async with line.listing_lock:
                if line.tools_changed:
                    await self._list_again()
        elif time.monotonic() - self._listed_at > _RELIST_SECONDS:
            await self._list_again()
        return self._tools or ()

    async def _list_again(self) -> None:
        self._listed_at = time.monotonic()  # If the list is only old, other runs go on with it meanwhile.
        try:
            await self._list(self._server.connect_timeout)
        except (HelixError, TimeoutError) as error:
            _logger.warning("Keeping the last list of tools of %r: %r", self, error)

    async def _list_patiently(self) -> None:
        """Get the first list, trying for up to `connect_timeout`, since a run fails without one."""
        deadline = asyncio.get_running_loop().time() + self._server.connect_timeout
        failure, pause = None, 0.0
        while True:
            try:
                # The first try has its own limits, and says better what went wrong.
                async with asyncio.timeout_at(deadline if failure else None):
                    await asyncio.sleep(pause)
                    return await self._list()
            except HelixError as error:
                if not error.retryable:
                    raise
                failure, pause = error, min(2 * pause + 0.1, 2)
            except TimeoutError as late:
                raise failure or late from None

    async def _list(self, seconds: float | None = None) -> None:
        listing = await self._line().list_tools(seconds)
        self._listed_at = time.monotonic()
        entries = listing.entries
        if self._tools is None:
            self._policy.check_names(self._server.name, entries)
        elif lost := self._policy.lost_approvals(entries):
            self._warn(
                f"no longer has '{min(lost)}', which requires_approval names. "
                "Its new tools are left out, since one of them may be that tool under another name."
            )
            entries = {name: entry for name, entry in entries.items() if name in self._offered}
        usable = self._usable(entries)
        names = _model_names(self._policy.prefix, usable)
        self._tools = [self._tool(name, spelling, usable[name]) for name, spelling in names.items()]
        self._offered = usable
        is_wanted = usable and listing.instructions and self._policy.shows_instructions
        self.instructions = self._with_attribution(listing.instructions) if is_wanted else ""

    def _with_attribution(self, instructions: str) -> str:
        """Say whose words these are, since they stand beside the agent's own."""
        prefix = self._policy.prefix
        renamed = f", whose names here begin with '{prefix}'" if prefix else ""
        return f"MCP server '{self._server.name}' says this about its tools{renamed}:\n{instructions}"

    def _usable(self, entries: Mapping[str, JsonObject]) -> dict[str, Listed]:
        usable: dict[str, Listed] = {}
        for name, entry in entries.items():
            if not (self._policy.offers(name) and is_for_the_model(entry)):
                continue
            known = self._offered.get(name)  # Checking a schema takes milliseconds, so it is done once.
            try:
                usable[name] = known if known and known.entry == entry else read_tool(entry)
            except Exception as error:
                self._warn(f"has a tool that is left out, {name!r}. {describe(error)}")
                continue
            if usable[name].was_mended:
                self._warn(
                    f"has a tool whose inputSchema is not valid, {name!r}. It is offered with that mended."
                )
        return usable

    def _warn(self, problem: str) -> None:
        """Say each thing once, though the tools are listed every minute."""
        if problem not in self._warned:
            self._warned.add(problem)
            _logger.warning("MCP server '%s' %s", self._server.name, problem)

    def _tool(self, name: str, spelling: str, listed: Listed) -> Tool:
        return _McpTool(
            name=spelling,
            description=listed.description,
            arguments=Shape(listed.schema, f"The input of tool '{spelling}'"),
            shown=listed.parameters,
            function=partial(self._call, name, listed.output),
            keywords=lambda arguments, context: {"arguments": arguments},
            requires_approval=self._policy.approval(name),
            approval_timeout=self._policy.approval_timeout,
            idempotent=_chosen(self._policy.idempotent, name),
            timeout=self._policy.timeout,
        )

    async def _reach(self) -> "Connection":
        seconds = self._policy.timeout and self._policy.timeout * _REACHING_SHARE
        try:
            async with asyncio.timeout(seconds):
                connection = await self._line().connection()
                await connection.opened()
                return connection
        except TimeoutError:
            raise self._server.unreachable(f"it did not answer in {seconds:g} s") from None

    async def _call(self, name: str, output: Shape | None, arguments: JsonObject) -> WithFiles:
        return result_of(await self._send(name, arguments), name, output)

    async def _send(self, name: str, arguments: JsonObject) -> JsonObject:
        try:
            return await (await self._reach()).call(name, arguments)
        except HelixError as error:
            if error.code != OUTCOME_UNKNOWN or not _chosen(self._policy.idempotent, name):
                raise
            cut = error
        try:
            return await (await self._reach()).call(name, arguments)
        except HelixError as error:
            raise (cut if error.retryable else error) from None  # The first try may have taken effect.

    async def aclose(self) -> None:
        self._tools = None
        if line := self._lines.pop(asyncio.get_running_loop(), None):
            await line.aclose()
