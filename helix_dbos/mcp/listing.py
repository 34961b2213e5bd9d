"""What a server says of its tools, read one tool at a time so that an odd one spoils no other."""

from contextlib import suppress
from dataclasses import dataclass

from helix_dbos.errors import InvalidInputError
from helix_dbos.mcp import schemas
from helix_dbos.values.json import Json, JsonObject, clean_text, dumps, to_json_value
from helix_dbos.values.shapes import Shape


@dataclass(frozen=True, kw_only=True)
class Listed:
    """A tool that a model can use."""

    entry: JsonObject
    """What the server sent."""
    description: str
    schema: JsonObject
    parameters: JsonObject
    """The schema that the model is shown, which may allow more than `schema` does."""
    output: Shape | None
    was_mended: bool


@dataclass(frozen=True, slots=True)
class Listing:
    """A server's tools by name, as it sent them, and its advice on using them."""

    entries: dict[str, JsonObject]
    instructions: str


def named_entries(page: JsonObject) -> dict[str, JsonObject]:
    """The tools on one page of a list. An entry without a name cannot be called, so it is no tool."""
    return {
        entry["name"]: entry
        for entry in page["tools"] or ()
        if isinstance(entry, dict) and isinstance(entry.get("name"), str)
    }


def is_for_the_model(entry: JsonObject) -> bool:
    """A server with a user interface of its own may keep some tools for that interface."""
    match entry:
        case {"_meta": {"ui": {"visibility": list(audiences)}}}:
            return "model" in audiences
    return True


def read_tool(entry: JsonObject) -> Listed:
    """Raises `InvalidInputError`, with the reason, for a tool that no model could use."""
    match entry:
        case {"execution": {"taskSupport": "required"}}:
            raise InvalidInputError("It runs only as an MCP task, and those are not supported.")
    sent = to_json_value(entry.get("inputSchema"), "Its inputSchema")
    schema = schemas.checked(schemas.mended(sent), "Its inputSchema").schema
    if schema["type"] != "object":
        raise InvalidInputError("Its inputSchema does not describe an object.")
    parameters, rules = schemas.for_providers(schema)
    paragraphs = [_description(entry)]
    if rules:
        paragraphs.append(f"The arguments must also match this JSON Schema: {dumps(rules).decode()}")
    return Listed(
        entry=entry,
        description="\n\n".join(filter(None, paragraphs)),
        schema=schema,
        parameters=parameters,
        output=_output(entry.get("outputSchema")),
        was_mended=schema != sent,
    )


def _description(entry: JsonObject) -> str:
    match entry:
        case {"description": str(text)} if text:
            return clean_text(text)
        case {"title": str(text)} | {"annotations": {"title": str(text)}}:
            return clean_text(text)
    return ""


def _output(schema: Json) -> Shape | None:
    """A tool works without an output schema, so one that is broken is only ignored."""
    if schema:
        with suppress(Exception):
            return schemas.checked(schema, "Its structured content")
    return None
