"""Noting on a reply which instructions and tools it was asked for with, whenever those change."""

from collections.abc import Sequence
from functools import lru_cache

from helix_dbos.messages import ASKED_WITH
from helix_dbos.models import ModelRequest, ToolSpec
from helix_dbos.runtime.run.scope import Scope
from helix_dbos.session.fingerprints import fingerprint, of_tools
from helix_dbos.values.json import JsonObject

_CACHED = 256
_of_instructions = lru_cache(_CACHED)(fingerprint)
_by_identity: dict[int, tuple[Sequence[ToolSpec], str]] = {}
"""An agent sends the same list of tools with every request. Holding the list keeps its `id` from being reused."""


def plug_in(scope: Scope) -> None:
    noting = _Noting(scope)
    scope.stages.prepare_request.append(noting.prepare_request)
    scope.stages.note_reply.append(noting.note_reply)


class _Noting:
    def __init__(self, scope: Scope) -> None:
        self._session = scope.session
        self._uses_context = not isinstance(scope.agent.definition.instructions, str) or bool(
            scope.agent.definition._tools_function
        )
        notes = (
            one.metadata for one in reversed(scope.session.history.messages) if ASKED_WITH in one.metadata
        )
        self._latest: JsonObject = next(notes, {}).get(ASKED_WITH, {})
        self._instructions = self._latest.get("instructions")
        self._tools = self._latest.get("tools")
        self._context: tuple[JsonObject, str] | None = None

    async def prepare_request(self, request: ModelRequest) -> ModelRequest:
        self._instructions = _of_instructions(request.instructions)
        if request.output_schema is None:  # A request for native output has no tools, though the agent does.
            self._tools = _of_tools(request.tools)
        return request

    def note_reply(self) -> JsonObject:
        latest = self._latest
        if self._instructions == latest.get("instructions") and self._tools == latest.get("tools"):
            return {}
        self._latest = {"instructions": self._instructions, "tools": self._tools}
        if self._uses_context:
            # Only a session's latest context is stored. This digest tells a replay if the request had another.
            self._latest["context"] = self._of_context()
        return {ASKED_WITH: self._latest}

    def _of_context(self) -> str:
        if self._context is None or self._context[0] is not self._session.context:
            self._context = self._session.context, fingerprint(self._session.context)
        return self._context[1]


def _of_tools(tools: Sequence[ToolSpec]) -> str:
    if (known := _by_identity.get(id(tools))) is None:
        if len(_by_identity) >= _CACHED:
            _by_identity.clear()
        known = _by_identity[id(tools)] = tools, of_tools(tools)
    return known[1]
