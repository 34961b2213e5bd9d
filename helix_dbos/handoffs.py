"""The tools with which an agent gives its session to another, and which state types can share a session."""

from dataclasses import dataclass
from itertools import combinations
from typing import Protocol

from helix_dbos.errors import InvalidInputError
from helix_dbos.tools import Tool
from helix_dbos.values.json import Json, JsonObject
from helix_dbos.values.shapes import Shape

_LONGEST_TOOL_NAME = 64
_NO_ARGUMENTS = Shape({"type": "object", "properties": {}}, "A handoff's arguments")
_DESCRIPTIVE_KEYWORDS = ("title", "description", "default", "examples")


class _Agent(Protocol):
    name: str
    _state: Shape


@dataclass(frozen=True, kw_only=True, eq=False)
class Handoff(Tool):
    """A tool that gives the session to `agent_name`, from the next step on."""

    agent_name: str

    @staticmethod
    def to(agent_name: str, description: str) -> "Handoff":
        return Handoff(
            name=handoff_tool_name(agent_name),
            description=f"Hand this conversation over to the '{agent_name}' agent. {description}".strip(),
            arguments=_NO_ARGUMENTS,
            sequential=True,
            agent_name=agent_name,
        )


def handoff_tool_name(agent_name: str) -> str:
    return f"transfer_to_{agent_name}"[:_LONGEST_TOOL_NAME]


def check_can_take_over(source: _Agent, target: _Agent) -> None:
    """Refuse a handoff to an agent whose state requires a field that the source's state lacks."""
    known = source._state.schema.get("properties", {})
    for name in target._state.schema.get("required", ()):
        if name not in known:
            raise InvalidInputError(
                f"Agent '{source.name}' cannot hand off to '{target.name}', whose state_type requires the field "
                f"'{name}'. Give that a default, or give both agents one state_type."
            )


def check_can_share(*agents: _Agent) -> None:
    """Refuse agents whose state types give one field different types.

    The types may differ otherwise, because a stored state keeps the fields that its agent's type does not know.
    """
    for one, other in combinations(agents, 2):
        first, second = _field_types(one._state.schema), _field_types(other._state.schema)
        for name in sorted(first.keys() & second.keys()):
            if first[name] != second[name]:
                raise InvalidInputError(
                    f"Agents '{one.name}' and '{other.name}' cannot share a session by handoffs: their state types "
                    f"disagree about the field '{name}'. Rename it in one, or give both one state_type."
                )


def _field_types(schema: JsonObject) -> JsonObject:
    """Each field's schema, with references resolved and descriptive keywords removed, so that two can be compared."""

    def bare(node: Json, above: tuple[str, ...]) -> Json:
        if isinstance(node, list):
            return [bare(item, above) for item in node]
        if not isinstance(node, dict):
            return node
        if (name := str(node.get("$ref", "")).rpartition("/")[2]) in schema.get("$defs", {}):
            return above.index(name) if name in above else bare(schema["$defs"][name], (*above, name))
        kept: JsonObject = {}
        for key, value in node.items():
            if key == "properties":  # Its keys are the names of fields, and not keywords.
                kept[key] = {name: bare(one, above) for name, one in value.items()}
            elif key not in (*_DESCRIPTIVE_KEYWORDS, "$defs"):
                kept[key] = bare(value, above)
        return kept

    types: JsonObject = bare(schema, ()).get("properties", {})
    return types
