"""Reading a tool's parameters and description from a Python function."""

import functools
import inspect
import typing
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Annotated, Any

import docstring_parser
from pydantic import ConfigDict, Field, PydanticUserError, create_model

from helix_dbos.context import RunContext, ToolContext
from helix_dbos.errors import InvalidInputError
from helix_dbos.values.shapes import Shape


@dataclass(frozen=True)
class Signature:
    """How to describe a function to a model, and how to call it with what the model sent."""

    description: str
    arguments: Shape
    names: tuple[str, ...]
    context_name: str | None

    def keywords(self, arguments: Any, context: ToolContext) -> dict[str, Any]:
        """Turn a value that `self.arguments` loaded into the function's keyword arguments."""
        keywords = {name: getattr(arguments, f"field{index}") for index, name in enumerate(self.names)}
        return keywords if self.context_name is None else keywords | {self.context_name: context}


def is_async(function: Callable[..., Any]) -> bool:
    """Whether calling this gives a coroutine, also for a partial or a callable object."""
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def read_signature(function: Callable[..., Any], name: str, local_names: Mapping[str, Any]) -> Signature:
    """Read hints and docstring. `local_names` resolves quoted hints of types defined inside a function."""
    source = inspect.unwrap(function.func if isinstance(function, functools.partial) else function)
    docs = docstring_parser.parse(inspect.getdoc(source) or "")
    notes = {note.arg_name: note.description for note in docs.params}
    names: list[str] = []
    fields: dict[str, Any] = {}
    context_name = None
    bound = function.keywords if isinstance(function, functools.partial) else {}
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name in bound:
            continue  # The app has chosen it, so the model neither sees nor sets it.
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise InvalidInputError(
                f"Tool '{name}' cannot take '{parameter}': each parameter needs a keyword."
            )
        if _is_context(parameter, ChainMap(dict(local_names), getattr(source, "__globals__", {}))):
            context_name = parameter.name
            continue
        # Fields are numbered and aliased, so that a parameter may be named `json`, `copy` or `_id`.
        note: dict[str, Any] = {"description": notes[parameter.name]} if notes.get(parameter.name) else {}
        hint = Annotated[_hint(parameter, source, name, local_names), Field(alias=parameter.name, **note)]  # type: ignore[valid-type]
        fields[f"field{len(names)}"] = (
            hint,
            ... if parameter.default is parameter.empty else parameter.default,
        )
        names.append(parameter.name)
    try:
        model = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)
    except PydanticUserError as error:
        raise InvalidInputError(
            f"Tool '{name}' has a parameter that JSON cannot fill: {error.message}"
        ) from error
    description = "\n\n".join(text for text in (docs.short_description, docs.long_description) if text)
    return Signature(description, Shape(model, f"The input of tool '{name}'"), tuple(names), context_name)


def _is_context(parameter: inspect.Parameter, names: Mapping[str, Any]) -> bool:
    hint = parameter.annotation
    if isinstance(hint, str):
        hint = names.get(hint, hint)  # It may be an alias of the context's type.
    if hint is parameter.empty:
        return parameter.name == "ctx"
    if isinstance(hint, str):
        return hint.strip("'\"").partition("[")[0].rpartition(".")[2] in ("ToolContext", "RunContext")
    return (typing.get_origin(hint) or hint) in (ToolContext, RunContext)


def _hint(parameter: inspect.Parameter, source: Any, name: str, local_names: Mapping[str, Any]) -> Any:
    if parameter.annotation is parameter.empty:
        return Any
    holder = SimpleNamespace(__annotations__={"hint": parameter.annotation})
    try:
        hints = typing.get_type_hints(holder, getattr(source, "__globals__", {}), dict(local_names), True)
    except NameError as error:
        raise InvalidInputError(
            f"Tool '{name}': the type of '{parameter.name}' is unknown: {error}"
        ) from error
    return hints["hint"]
