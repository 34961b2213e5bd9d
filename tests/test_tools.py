"""What the model is shown of a function, and how the function is then called."""

import functools
from dataclasses import dataclass
from typing import Annotated, Literal, Optional

import pytest
from pydantic import BaseModel, Field
from typing_extensions import Doc, TypeAliasType

from helix_dbos import Agent, InvalidInputError, ToolContext, tool
from helix_dbos.testing import Call
from tests.support.agents import agent_calling, tool_rows

CONTEXT = object()


def call(made, **arguments):
    """Call a tool as the runtime does, with what a model sent."""
    return made.function(**made.keywords(made.arguments.load(arguments), CONTEXT))


def properties(made):
    return made.parameters["properties"]


@dataclass
class Desk:
    city: str

    @tool
    def greet(self, name: str) -> str:
        """Say hello."""
        return f"Hello {name}, from {self.city}"

    @tool(name="book_room", sequential=True)
    async def book(self, ctx: ToolContext, room: int) -> str:
        ctx.state["booked"] = f"{self.city} {room}"
        return "booked"

    @classmethod
    @tool
    def kind(cls, loud: bool) -> str:
        return cls.__name__

    @tool
    @classmethod
    def kind_again(cls, loud: bool) -> str:
        return cls.__name__

    @staticmethod
    @tool
    def double(number: int) -> int:
        return 2 * number

    @tool
    @staticmethod
    def double_again(number: int) -> int:
        return 2 * number


class Kiosk(Desk):
    pass


async def test_a_method_is_bound_to_the_instance_that_it_is_taken_from(serve):
    oslo, rome = Desk("Oslo"), Desk("Rome")
    calls = Call("greet", {"name": "Ada"}), Call("book_room", {"room": 7})
    helix = await serve(agent := agent_calling(*calls, tools=[oslo.greet, rome.book]))
    assert (await helix.run(agent, "go", session_id="s")).state == {"booked": "Rome 7"}
    assert [row.text for row in await tool_rows(helix, "s")] == ["Hello Ada, from Oslo", "booked"]
    assert [list(spec.parameters["properties"]) for spec in agent.model.requests[0].tools] == [
        ["name"],
        ["room"],
    ]
    assert rome.greet("Bo") == Desk.greet(rome, "Bo") == "Hello Bo, from Rome"


@pytest.mark.parametrize("owner", [Kiosk, Kiosk("Oslo")], ids=["class", "instance"])
def test_class_and_static_methods_make_tools_under_either_order_of_decorators(owner):
    methods = [owner.kind, owner.kind_again, owner.double, owner.double_again]
    kind, kind_again, double, double_again = agent_calling(tools=methods).tools
    assert call(kind, loud=True) == call(kind_again, loud=True) == "Kiosk"
    assert call(double, number=2) == call(double_again, number=2) == 4


def test_a_parameter_named_cls_is_the_models_unless_it_takes_a_class():
    class Page:
        @staticmethod
        def find(cls: Literal["header", "type"]):
            return cls

        @classmethod
        @tool
        def title(cls: "type[Page]"):
            return cls.__name__

    find, title = agent_calling(tools=[Page.find, Page.title]).tools
    assert (call(find, cls="header"), call(title)) == ("header", "Page")


def test_a_method_without_an_instance_is_refused():
    class Plain:
        def greet(self, name: str): ...

    for method in (Desk.greet, Plain.greet):
        with pytest.raises(InvalidInputError, match=r"'greet' is a method\. Take it from an instance"):
            Agent("a", model="openai:gpt-5", tools=[method])


def test_a_static_method_whose_first_parameter_is_self_is_told_to_rename_it():
    class Links:
        @staticmethod
        def fetch(self: str): ...

    with pytest.raises(InvalidInputError, match="static method, rename its parameter 'self'"):
        Agent("a", model="openai:gpt-5", tools=[Links.fetch])
    with pytest.raises(InvalidInputError, match="'fetch' is a static method, so rename its parameter 'self'"):
        tool(vars(Links)["fetch"])  # What `@tool` gets when it is written above `@staticmethod`.


def test_a_tool_made_again_keeps_what_it_is_not_given_anew():
    gated = tool(Desk("Oslo").book, requires_approval=True)
    assert (gated.name, gated.sequential, gated.requires_approval) == ("book_room", True, True)
    assert list(properties(gated)) == ["room"]


def test_a_callable_object_and_a_wrapped_function_are_read_through():
    class Search:
        def __call__(self, query: str):
            """Search."""
            return query

    def find(query: str):
        """Search."""
        return query

    @functools.wraps(find)
    def logged(*args, **kwargs):
        return find(*args, **kwargs)

    for function in (Search(), logged, functools.cache(find)):
        made = tool(function, name="search")
        assert (made.description, call(made, query="tea")) == ("Search.", "tea")


GOOGLE = """Find an order.

Args:
    order: Its number,
        as printed.
    full (bool): Whether to list the items.

Never guess a number.

Returns:
    The order, or null.

Raises:
    LookupError: If it is archived.
"""
NUMPY = """Find an order.

Parameters
----------
order : int
    Its number,
    as printed.
full : bool
    Whether to list the items.

Notes
-----
Never guess a number.

Returns
-------
dict
    The order, or null.
"""
SPHINX = """Find an order.

Never guess a number.

:param int order: Its number,
    as printed.
:param full: Whether to list the items.
:type full: bool
:returns: The order, or null.
"""


def documented(docstring):
    def find(order: int, full: bool = False): ...

    find.__doc__ = docstring
    return tool(find)


@pytest.mark.parametrize("docstring", [GOOGLE, NUMPY, SPHINX], ids=["google", "numpy", "sphinx"])
def test_the_model_sees_all_of_a_docstring_and_each_part_once(docstring):
    find = documented(docstring)
    assert [field["description"].replace("\n", " ") for field in properties(find).values()] == [
        "Its number, as printed.",
        "Whether to list the items.",
    ]
    assert find.description.startswith("Find an order.\n\n")
    assert "Never guess a number." in find.description and "The order, or null." in find.description
    assert "printed" not in find.description and "full" not in find.description


def test_the_rest_of_a_docstring_is_kept_as_it_was_written():
    assert documented(GOOGLE).description == (
        "Find an order.\n\nNever guess a number.\n\nReturns:\n    The order, or null.\n\n"
        "Raises:\n    LookupError: If it is archived."
    )


@pytest.mark.parametrize(
    "docstring",
    [
        "Find an order.\n\nExample:\n    find(7)\n\nNote: archived orders are slow.",
        "Find an order.\n\nArgs:\n    whatever the customer gave\n",
        "Find an order.\n\nArgs:\n    - order: Its number.\n    - full: All of it.",
        "Find an order.\n\nArgs:\n    order: Its number.\n    Never guess it.\n",
        "Args:\n    order: Its number.\n\nFind an order.",
        "Find an order.\n\nArgs:\n    number: Renamed since.\n    order: Its number.",
        ":param: \n:::\n@x",
    ],
)
def test_no_word_of_an_odd_docstring_is_lost(docstring):
    find = documented(docstring)
    notes = [f"{name}: {field.get('description')}" for name, field in properties(find).items()]
    assert set(docstring.split()) - {"Args:"} <= set(" ".join([find.description, *notes]).split())


def test_a_note_on_a_parameter_that_the_model_does_not_set_is_not_shown():
    def find(ctx: ToolContext, token: str, order: int):
        """Find an order.

        Args:
            ctx: The context.
            token: The shop's key.
            order: Its number.
        """

    assert tool(functools.partial(find, token="t"), name="find").description == "Find an order."


Top = TypeAliasType("Top", Annotated[int, Field(default=4, description="How many")])


@pytest.mark.parametrize(
    ("hint", "description"),
    [
        (Annotated[str, "What to look for"], "What to look for"),
        (Annotated[str, Doc("What to look for")], "What to look for"),
        (Annotated[str, "What to look for"] | None, "What to look for"),
        (Annotated[str, Field(min_length=1), "What to look for"], "What to look for"),
        (Annotated[str, "A remark", Field(description="What to look for")], "What to look for"),
        (Annotated[str, 3], None),
    ],
)
def test_text_in_an_annotation_describes_its_parameter(hint, description):
    def search(query: hint): ...

    assert properties(tool(search))["query"].get("description") == description


def test_a_default_is_honoured_wherever_it_is_written():
    @tool
    def search(
        a: Annotated[int, Field(default=4)],
        b: Top,
        c: Annotated[list[str], Field(default_factory=list)],
        d: int = Field(4, le=9, description="How many"),
        e: Annotated[int, Field(le=9)] = 4,
    ):
        return a, b, c, d, e

    assert "required" not in search.parameters
    assert call(search) == (4, 4, [], 4, 4)
    assert properties(search)["d"] == {
        "type": "integer",
        "default": 4,
        "maximum": 9,
        "description": "How many",
    }


def test_an_alias_is_the_name_that_the_model_sees_and_sends():
    @tool
    def route(
        from_: Annotated[str, Field(alias="from")],
        to: Annotated[str, Field(validation_alias="destination")],
        via: str = Field("", alias="by-way-of"),
    ):
        """Plan a route.

        Args:
            from_: Where it starts.
        """
        return from_, to, via

    assert list(properties(route)) == ["from", "destination", "by-way-of"]
    assert properties(route)["from"]["description"] == "Where it starts."
    assert call(route, **{"from": "Oslo", "destination": "Rome", "by-way-of": "Bern"}) == (
        "Oslo",
        "Rome",
        "Bern",
    )


class Cart(BaseModel):
    items: list[str] = []


ShopContext = ToolContext["OnlyForTypeCheckers"]


def test_a_named_type_may_refer_to_itself():
    Tree = TypeAliasType("Tree", Annotated[int | list["Tree"], "A number, or a list of trees"])

    def plant(tree: Tree):
        return tree

    assert properties(tool(plant))["tree"]["description"] == "A number, or a list of trees"
    assert call(tool(plant), tree=[1, [2]]) == [1, [2]]


@pytest.mark.parametrize(
    "hint",
    [
        ToolContext[Cart] | None,
        Optional[ToolContext],  # noqa: UP045
        Annotated[ToolContext, "Filled in"],
        TypeAliasType("Context", ToolContext[Cart]),
        "ToolContext[OnlyForTypeCheckers] | None",
        ToolContext["OnlyForTypeCheckers"],
        ToolContext["OnlyForTypeCheckers"] | None,
        "ShopContext",
    ],
    ids=str,
)
def test_the_context_is_recognised_however_its_type_is_written(hint):
    def peek(context: hint = None):
        return context

    assert (properties(tool(peek)), call(tool(peek))) == ({}, CONTEXT)
