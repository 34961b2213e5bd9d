import functools
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from helix_dbos import (
    Agent,
    File,
    Helix,
    Hooks,
    InvalidInputError,
    StoreLimits,
    ToolContext,
    client_tool,
    tool,
)
from helix_dbos import trim_history as trim
from helix_dbos.history import history_problem
from helix_dbos.messages import HIDDEN, Message, Text, ToolCall, ToolResult
from helix_dbos.testing import ScriptedModel

MODEL = ScriptedModel([])
URL = "postgresql://nobody@127.0.0.1/unused"


def test_a_tools_schema_comes_from_its_hints_and_docstring():
    @tool
    def search(
        ctx: ToolContext, query: str, json: Literal["a", "b"] = "a", top: Annotated[int, Field(le=9)] = 3
    ):
        """Search the catalogue.

        Args:
            query: What to look for.
        """

    assert (search.name, search.description) == ("search", "Search the catalogue.")
    assert search.parameters == {
        "type": "object",
        "additionalProperties": False,
        "required": ["query"],
        "properties": {
            "query": {"type": "string", "description": "What to look for."},
            "json": {"type": "string", "enum": ["a", "b"], "default": "a"},
            "top": {"type": "integer", "maximum": 9, "default": 3},
        },
    }


def test_quoted_hints_of_local_types_methods_and_partials_all_make_tools():
    class Address(BaseModel):
        city: str

    class Desk:
        def ship(self, ctx: "ToolContext[dict]", to: "Address", fast: bool):
            """Ship it."""

    assert list(tool(Desk().ship).parameters["properties"]) == ["to", "fast"]
    rush = tool(functools.partial(Desk().ship, fast=True), name="rush")
    assert list(rush.parameters["properties"]) == ["to"]
    with pytest.raises(InvalidInputError, match="fast"):
        rush.arguments.load({"to": {"city": "Oslo"}, "fast": False})


def test_a_tool_can_still_be_called_as_a_function():
    assert tool(lambda a, b: a + b, name="add")(1, 2) == 3


def noop():
    pass


@pytest.mark.parametrize(
    ("define", "named"),
    [
        (lambda: tool(noop, transactional=True), "async"),
        (lambda: tool(noop, timeout=0), "timeout"),
        (lambda: tool(noop, idempotant=True), "idempotant"),
        (lambda: tool(noop, name="has space"), "name"),
        (lambda: tool(lambda *rest: 0, name="x"), "rest"),
        (lambda: client_tool("x", description="", input=int), "object"),
        (lambda: Agent("a", model=MODEL, tools=[noop, noop]), "already taken"),
        (lambda: Agent("a", model=MODEL, tools=[Agent("b", model=MODEL)]), "as_tool"),
        (lambda: Agent("a", model=MODEL, max_steps=0), "max_steps"),
        (lambda: Agent("", model=MODEL), "name"),
        (lambda: Agent("a", model=MODEL, tools=tool(noop)), "tools must be a list"),
        (lambda: Agent("a", model=MODEL, companions=Agent("b", model=MODEL)), "companions must be a list"),
        (lambda: Agent("a", model=MODEL, model_settings="hot"), "model_settings"),
        (lambda: tool(noop, approval_timeout=2**63), "approval_timeout"),
        (lambda: Helix(URL, agents="support", worker=False), "agents must be a list"),
        (lambda: Helix(URL, drain_timeout=None), "drain_timeout"),
        (lambda: Helix(URL, session_factory=3), "session_factory"),
        (lambda: client_tool("x", description="", input=dict, output={"type": "nonsense"}), "JSON Schema"),
        (lambda: Hooks(on_message="print"), "on_message"),
        (lambda: File(media_type="image/png"), "exactly one"),
        (lambda: trim(), "max_messages"),
        (lambda: Helix(URL, agents=[Agent("a", model=MODEL), Agent("a", model=MODEL)]), "Two agents"),
        (lambda: Helix(URL, limits=StoreLimits(max_state_bytes=10), max_result_bytes=11), "max_result_bytes"),
    ],
)
def test_a_bad_definition_is_refused_with_its_cause(define, named):
    with pytest.raises(InvalidInputError, match=named):
        define()


def exchange(*ids):
    calls = Message("assistant", tuple(ToolCall(call, "t", {}) for call in ids))
    return [calls, *(Message("tool", (ToolResult(call, "t", "x" * 300),)) for call in ids)]


def said(role, text):
    return Message(role, (Text(text),))


HISTORY = [
    said("user", "one"),
    said("assistant", "hi"),
    said("user", "two"),
    *exchange("a", "b"),
    *exchange("c"),
]


@pytest.mark.parametrize("limit", range(1, 9))
def test_no_trimming_limit_parts_a_call_from_its_result(limit):
    for kept in (trim(max_messages=limit)(HISTORY), trim(max_tokens=limit * 80)(HISTORY)):
        assert history_problem(kept) is None
        assert kept[-2:] == HISTORY[-2:] and HISTORY[2] in kept
    assert len(trim(max_messages=limit)(HISTORY)) == {6: 6, 7: 6, 8: 8}.get(limit, 3)


def test_a_hidden_message_does_not_crowd_out_the_newest_exchange():
    demand = Message("user", (Text("Finish now."),), {HIDDEN: True})
    assert trim(max_messages=1)([*HISTORY, demand]) == [HISTORY[2], *HISTORY[-2:], demand]
