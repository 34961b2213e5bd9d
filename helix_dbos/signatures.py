"""Reading a tool's parameters and description from a Python function."""

import functools
import inspect
import re
import sys
import typing
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace, UnionType
from typing import Annotated, Any

from pydantic import ConfigDict, Field, PydanticUserError, create_model
from pydantic_core import SchemaError
from typing_extensions import Doc

from helix_dbos.context import RunContext, ToolContext
from helix_dbos.docstrings import split_docstring
from helix_dbos.errors import InvalidInputError
from helix_dbos.values.shapes import Shape, why_not_json

_CLASS_HINT = re.compile(r"(<class ')?(\w+\.)?[tT]ype\b")
"""The beginning of `type`, `type[X]` or `typing.Type[X]` as text, whether or not the hint was quoted."""


@dataclass(frozen=True)
class Signature:
    """How to describe a function to a model, and how to call it with what the model sent."""

    description: str
    arguments: Shape
    names: tuple[str, ...]
    context_names: tuple[str, ...]

    def keywords(self, arguments: Any, context: ToolContext) -> dict[str, Any]:
        """Turn a value that `self.arguments` loaded into the function's keyword arguments."""
        keywords = {name: getattr(arguments, f"field{index}") for index, name in enumerate(self.names)}
        return keywords | dict.fromkeys(self.context_names, context)


def is_async(function: Callable[..., Any]) -> bool:
    """Whether calling this gives a coroutine, also for a partial or a callable object."""
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def can_take(function: Callable[..., Any], count: int) -> bool:
    """Whether a function can be called with so many positional arguments."""
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):
        return True  # Some built-in functions do not say what they take.
    try:
        signature.bind(*[None] * count)
    except TypeError:
        return False
    return True


def check_takes_one(function: Callable[..., Any], what: str, argument: str) -> None:
    """Refuse a function that cannot be called with one positional argument."""
    if not can_take(function, 1):
        raise InvalidInputError(f"{what} must take one argument, {argument}.")


def receiver_of(function: Callable[..., Any]) -> str | None:
    """`"self"` or `"cls"` for a function of a class body that is not yet bound, and otherwise `None`."""
    owner = getattr(function, "__qualname__", "").rpartition(".")[0]
    if not inspect.isfunction(function) or not owner or owner.endswith("<locals>"):
        return None
    match list(inspect.signature(function).parameters.values()):
        case [inspect.Parameter(name="self"), *_]:
            return "self"
        case [inspect.Parameter(name="cls", annotation=hint), *_]:
            # A static method's `cls: str` is a parameter like any other.
            return (
                "cls"
                if hint is inspect.Parameter.empty or _CLASS_HINT.match(str(hint).lstrip("'\""))
                else None
            )
    return None


def read_signature(function: Callable[..., Any], name: str, local_names: Mapping[str, Any]) -> Signature:
    """Read hints and docstring. `local_names` resolves quoted hints of types defined inside a function."""
    source = inspect.unwrap(function.func if isinstance(function, functools.partial) else function)
    code = source if inspect.isroutine(source) or inspect.isclass(source) else source.__call__
    global_names = getattr(code, "__globals__", {})
    parameters = _parameters(function, name)
    docstring = inspect.getdoc(code if code.__doc__ else source) or ""
    description, notes = split_docstring(docstring, parameters)
    # What the app has bound, the model neither sees nor sets.
    bound = {receiver_of(function), *(function.keywords if isinstance(function, functools.partial) else ())}
    fields: dict[str, Any] = {}
    context_names = []
    for parameter in parameters.values():
        if parameter.name in bound:
            continue
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise InvalidInputError(
                f"Tool '{name}' cannot take '{parameter}': each parameter needs a keyword."
            )
        hint = _hint(parameter, name, global_names, local_names)
        if any(_is_context(member) for member in _members(hint)):
            context_names.append(parameter.name)
        else:
            fields[parameter.name] = _field(hint, parameter.default, notes.get(parameter.name))
    return Signature(description, _arguments(name, fields), tuple(fields), tuple(context_names))


def _parameters(function: Callable[..., Any], name: str) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError) as error:
        raise InvalidInputError(
            f"Tool '{name}' does not say what parameters it takes. Wrap it in a function of your own."
        ) from error


def _hint(
    parameter: inspect.Parameter, name: str, global_names: dict[str, Any], local_names: Mapping[str, Any]
) -> Any:
    written = parameter.annotation
    if written is parameter.empty:
        return ToolContext if parameter.name == "ctx" else Any
    if _is_written_as_context(written, {**global_names, **local_names}):
        return ToolContext
    try:
        hint = _resolved(written, global_names, local_names)
    except (NameError, AttributeError, SyntaxError, TypeError) as error:
        raise InvalidInputError(
            f"Tool '{name}': the type of '{parameter.name}' is unknown: {error}"
        ) from error
    return _without_type_statement(hint)


def _is_written_as_context(written: Any, names: Mapping[str, Any]) -> bool:
    """Whether a hint names the context. It is not resolved, as its types may be imported for type checkers only."""
    if isinstance(written, str):
        head = written.strip("'\"").partition("[")[0].partition("|")[0].strip()
        if head.rpartition(".")[2] in ("ToolContext", "RunContext"):
            return True
        written = names.get(head)
    return any(map(_is_context, _members(written)))


def _resolved(hint: Any, global_names: dict[str, Any], local_names: Mapping[str, Any]) -> Any:
    holder = SimpleNamespace(__annotations__={"hint": hint})
    return typing.get_type_hints(holder, global_names, dict(local_names), include_extras=True)["hint"]


def _without_type_statement(hint: Any) -> Any:
    """Unwrap a `type` statement's alias, because pydantic ignores a default or a field alias inside one."""
    value = getattr(hint, "__value__", None) if typing.get_origin(hint) is None else None
    if _is_context(value):
        return value
    if typing.get_origin(value) is Annotated:
        with suppress(NameError):  # Its quoted names belong to its own module, and may include itself.
            home = getattr(sys.modules.get(hint.__module__), "__dict__", {})
            return _resolved(value, home, {hint.__name__: hint})
    return hint


def _members(hint: Any) -> list[Any]:
    """A hint, and what it holds under `Annotated` and `| None`."""
    origin, inner = typing.get_origin(hint), typing.get_args(hint)
    is_optional = origin in (typing.Union, UnionType) and len(inner) == 2 and type(None) in inner
    if origin is Annotated:
        return [hint, *_members(inner[0])]
    return [member for each in inner for member in _members(each)] if is_optional else [hint]


def _is_context(hint: Any) -> bool:
    return (typing.get_origin(hint) or hint) in (ToolContext, RunContext)


def _field(hint: Any, default: Any, note: str | None) -> Any:
    """A field for `create_model`.

    Its description comes from the docstring, or else from its `Field`, or else from text in its `Annotated`.
    """
    remarks = [
        remark.documentation if isinstance(remark, Doc) else remark
        for member in _members(hint)
        for remark in getattr(member, "__metadata__", ())
        if isinstance(remark, str | Doc)
    ]
    is_described = any(getattr(each, "description", None) for each in getattr(hint, "__metadata__", ()))
    if description := note or (remarks[-1] if remarks and not is_described else None):
        hint = Annotated[hint, Field(description=description)]
    return hint if default is inspect.Parameter.empty else (hint, default)


def _arguments(name: str, fields: Mapping[str, Any]) -> Shape:
    try:
        model = _model(name, fields)
    except (PydanticUserError, SchemaError, TypeError, ValueError) as error:
        raise InvalidInputError(
            f"Tool '{name}': a model cannot fill in {_unfillable(name, fields)}. {why_not_json(error)} "
            "Pass a live object through ctx.deps."
        ) from error
    shown = Counter(str(field.validation_alias) for field in model.model_fields.values())
    if repeated := [alias for alias, count in shown.items() if count > 1]:
        raise InvalidInputError(f"Tool '{name}' has two parameters that are both called '{repeated[0]}'.")
    return Shape(model, f"The input of tool '{name}'")


def _model(name: str, fields: Mapping[str, Any]) -> Any:
    # Fields are numbered and aliased, so that a parameter may be named `json`, `copy` or `_id`.
    names = {f"field{index}": parameter for index, parameter in enumerate(fields)}
    config = ConfigDict(extra="forbid", alias_generator=names.__getitem__)
    model = create_model(name, __config__=config, **{key: fields[names[key]] for key in names})
    model.model_json_schema()  # Some types, such as a function, can be checked but not described.
    return model


def _unfillable(name: str, fields: Mapping[str, Any]) -> str:
    """Name the first parameter whose type has no JSON form, for an error's message."""
    for parameter, field in fields.items():
        try:
            _model(name, {parameter: field})
        except Exception:
            return f"'{parameter}'"
    return "its parameters"
