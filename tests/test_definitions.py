import functools
import re
import socket
from collections.abc import Callable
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
from helix_dbos.testing import Reply, ScriptedModel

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


def test_an_option_may_come_from_the_environment():
    made = tool(noop, idempotent="true", sequential="")
    assert made.idempotent and not made.sequential


async def test_a_companions_description_may_be_a_lazy_translation(serve):
    lazystr = pytest.importorskip("django.utils.functional").lazystr
    clerk = Agent("clerk", model=MODEL, description=lazystr("Files things"))
    boss = Agent("boss", model=ScriptedModel([Reply("Hi")]), companions=[clerk])
    await (await serve(boss)).run(boss, "Hello")
    assert "Files things" in str(boss.model.requests[0].tools)


def noop():
    pass


def connected(connection: socket.socket): ...
def called_back(then: Callable[[], None]): ...
def misspelt(when: "Dtae"): ...  # noqa: F821
def clashing(a: Annotated[int, Field(alias="b")], b: int): ...
def overconstrained(code: Annotated[str, Field(pattern="(")]): ...


def yielding():
    yield


class Order(BaseModel):
    number: int = 0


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
        (lambda: tool("search"), r"tool\(name=...\)"),
        (lambda: tool(lambda: 0), "no name"),
        (lambda: tool(yielding), "never run"),
        (lambda: tool(connected), "'connection'. socket has no JSON form"),
        (lambda: tool(called_back), "'then'"),
        (lambda: tool(misspelt), "'when' is unknown"),
        (lambda: tool(clashing), "both called 'b'"),
        (lambda: tool(overconstrained), "'code'"),
        (lambda: tool(noop, description=3), "description"),
        (lambda: tool(noop, requires_approval=noop), "requires_approval must take one argument"),
        (lambda: tool(noop, idempotent="no"), "idempotent must be True or False"),
        (lambda: tool(noop, finishes=lambda call: False), "finishes must be True or False"),
        (lambda: Agent("a", model=MODEL, description=3).as_tool(), "description"),
        (lambda: client_tool("x", description="", input=socket.socket), "socket has no JSON form"),
        (lambda: Agent("a", model=42), "not int"),
        (lambda: Agent("a", model=ScriptedModel), "the class ScriptedModel"),
        (lambda: Agent("a", model="gpt-5"), "provider:name"),
        (lambda: Agent("a", model=MODEL).override(model=None), "not NoneType"),
        (lambda: Agent("a", model=MODEL, instructions=noop), "instructions must take one argument"),
        (lambda: Agent("a", model=MODEL, history=trim), "history must take one argument"),
        (lambda: Agent("a", model=MODEL, state_type=list[str]), "must be a model, a dataclass"),
        (lambda: Agent("a", model=MODEL, state_type=Order()), "as a class"),
        (lambda: Agent("a", model=MODEL, state_type=socket.socket), "socket has no JSON form"),
        (lambda: Agent("a", model=MODEL, output_type=Order()), "output_type of agent 'a' must be given as"),
        (lambda: Agent("a", model=MODEL, output_type=socket.socket), "socket has no JSON form"),
        (lambda: Agent("a", model=MODEL, tools=[3]), "must be a function"),
        (lambda: Hooks(on_message=noop), "on_message must take one argument"),
    ],
)
def test_a_bad_definition_is_refused_with_its_cause(define, named):
    with pytest.raises(InvalidInputError, match=named) as refusal:
        define()
    assert not re.search("errors.pydantic.dev|arbitrary_types_allowed|field[0-9]", str(refusal.value))
