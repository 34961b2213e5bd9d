import re

import pytest
from jsonschema import Draft202012Validator
from pydantic_ai.profiles import InlineDefsJsonSchemaTransformer
from pydantic_ai.profiles.google import GoogleJsonSchemaTransformer
from pydantic_ai.profiles.openai import OpenAIJsonSchemaTransformer

from helix_dbos import InvalidInputError
from helix_dbos.mcp.listing import read_tool
from helix_dbos.values.json import dumps
from tests.mcp.servers import entry
from tests.support.scripts import error_of, obedient, rows_of

TEXT = {"type": "string"}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


def having(**properties):
    return {"type": "object", "properties": properties}


def to(reference):
    return {"$ref": reference}


# Each schema, with arguments that fit it and arguments that do not.
VALID = {
    "a reference to another argument": (having(a=TEXT, b=to("#/properties/a")), {"b": "x"}, {"b": 1}),
    "a reference to the whole": (having(a=TEXT, b=to("#")), {"b": {"a": "x"}}, {"b": {"a": 1}}),
    "a reference at the top": (to("#/$defs/X") | {"$defs": {"X": having(a=TEXT)}}, {"a": "x"}, {"a": 1}),
    "a reference to an anchor": (
        having(a=to("#x")) | {"$defs": {"X": {"$anchor": "x", **TEXT}}},
        {"a": "x"},
        {"a": 1},
    ),
    "a reference into an alternative": (
        {"oneOf": [having(a=TEXT) | {"required": ["a"]}, having(b=to("#/oneOf/0/properties/a"))]},
        {"b": "x"},
        {"b": 1},
    ),
    "two references with one last word": (
        having(a=having(x=TEXT), x={"type": "integer"}, b=to("#/properties/a/properties/x"))
        | {"additionalProperties": to("#/properties/x")},
        {"b": "x", "c": 1},
        {"b": 1},
    ),
    "components, as in OpenAPI": (
        having(a=to("#/components/A%20B")) | {"components": {"A B": to("#/components/C"), "C": TEXT}},
        {"a": "x"},
        {"a": 1},
    ),
    "recursive definitions": (
        having(a=to("#/definitions/X")) | {"definitions": {"X": having(n=to("#/definitions/X"))}} | DRAFT_7,
        {"a": {"n": {}}},
        {"a": {"n": 1}},
    ),
    "a draft 7 tuple": (
        having(a={"type": "array", "items": [TEXT, to("#/properties/a/items/0")], "additionalItems": False})
        | DRAFT_7,
        {"a": ["x", "y"]},
        {"a": ["x", "y", "z"]},
    ),
    "a draft 4 bound": (
        having(a={"type": "number", "minimum": 0, "exclusiveMinimum": True}) | DRAFT_4,
        {"a": 1},
        {"a": 0},
    ),
}


@pytest.mark.parametrize(("schema", "fitting", "unfitting"), VALID.values(), ids=VALID)
def test_a_schema_is_shown_in_the_form_that_all_providers_read_and_means_the_same(schema, fitting, unfitting):
    shown = read_tool(entry("t", inputSchema=schema)).parameters
    Draft202012Validator.check_schema(shown)
    assert Draft202012Validator(shown).is_valid(fitting)
    assert not Draft202012Validator(shown).is_valid(unfitting)
    assert not shown.keys() & {"$ref", "$schema", "oneOf"}
    for transformer in (InlineDefsJsonSchemaTransformer, GoogleJsonSchemaTransformer):
        transformer(shown).walk()  # Each raises on a reference that it cannot follow.
    for_openai = OpenAIJsonSchemaTransformer(shown).walk()
    assert "anyOf" not in for_openai
    for name in re.findall(r'"\$ref":"([^"]*)"', dumps(for_openai).decode()):
        assert name.removeprefix("#/$defs/") in for_openai["$defs"]


async def test_alternatives_at_the_top_of_a_schema_are_told_in_words_and_still_checked(odd):
    by_id = {"properties": {"kind": {"const": "id"}, "ids": {"type": "array"}}, "required": ["ids"]}
    by_url = {"properties": {"kind": {"const": "url"}, "url": TEXT}, "required": ["url"]}
    schema = {"type": "object", "oneOf": [by_id, to("#/$defs/Url")], "$defs": {"Url": by_url}}
    odd.offer(entry("fetch", description="Fetch it.", inputSchema=schema))
    [tool] = await odd.tools().load()
    assert "oneOf" not in tool.parameters
    assert tool.parameters["properties"] == {
        "kind": {"anyOf": [{"const": "id"}, {"const": "url"}]},
        "ids": {"type": "array", "items": {}},
        "url": TEXT,
    }
    assert tool.description.startswith(
        'Fetch it.\n\nThe arguments must also match this JSON Schema: {"oneOf":'
    )
    assert tool.arguments.load({"url": "u"}) == {"url": "u"}
    with pytest.raises(InvalidInputError):
        tool.arguments.load({})


async def test_an_argument_whose_name_a_provider_refuses_is_told_in_words_and_keeps_its_name(app, odd):
    names = ["path", "$top", "tags[]", "x" * 65]
    closed = {"required": ["path", "$top"], "additionalProperties": False}
    odd.offer(entry("search", inputSchema=having(**dict.fromkeys(names, TEXT)) | closed))
    tools = odd.tools()
    agent = obedient("buyer", tools=[tools])
    async with app(agents=[agent]) as helix:
        [tool] = await tools.load()
        calls = [("search", {"path": "/", "$top": "3"}), ("search", {"path": "/"})]
        ran, unsent = await rows_of(helix, agent, calls)
    assert tool.parameters == having(path=TEXT) | {"required": ["path"], "additionalProperties": True}
    assert all(f'"{name}":' in tool.description for name in names[1:])
    assert '"required":["$top"]' in tool.description
    assert ran.tool_result.result == "search ran"
    assert "'$top' is a required property" in error_of(unsent)[1]
