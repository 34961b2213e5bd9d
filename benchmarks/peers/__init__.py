"""The runtimes that are compared. Each is imported only in its own process, so that memory is its own."""

import pkgutil
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

from benchmarks.fake import Fake

POOL = 20
"""Connections for every other peer. It is DBOS's default, and more than ours."""

Turn = Callable[[str, int], Awaitable[object]]
"""Runs one user turn, given a session id and a number of tool steps."""


@dataclass(frozen=True)
class Peer:
    title: str
    opener: str


OURS, FASTEST, FLOOR = "helix", "langgraph-delta", "floor"
KEYED, CHAT = "helix-keyed", "helix-chat"
ALL_OURS = (OURS, KEYED, CHAT)
PEERS = {
    OURS: Peer("helix-dbos", "helix:helix"),
    KEYED: Peer("helix-dbos, with an idempotency key", "helix:with_keys"),
    CHAT: Peer("helix-dbos, through `/chat`", "helix:through_chat"),
    FASTEST: Peer("LangGraph, delta channel", "langgraph:delta"),
    "langgraph": Peer("LangGraph, default", "langgraph:default"),
    "pydantic-ai": Peer("Pydantic AI on DBOS", "pydantic_ai:on_dbos"),
    "openai-agents": Peer("OpenAI Agents SDK", "openai_agents:with_sessions"),
    "dbos": Peer("Bare DBOS", "dbos:bare"),
    FLOOR: Peer("Two bare commits", "floor:floor"),
}
RIVALS = (FASTEST, "langgraph", "pydantic-ai")
"""The other agent runtimes that survive a crash in the middle of a turn."""


def open_peer(name: str, url: str, fake: Fake) -> AbstractAsyncContextManager[Turn]:
    return pkgutil.resolve_name(f"{__name__}.{PEERS[name].opener}")(url, fake)
