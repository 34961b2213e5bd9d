"""What may be given as a model."""

import sys
from collections.abc import AsyncIterator, Sequence
from typing import Any, Protocol, TypeAlias

from helix_dbos.errors import InvalidInputError


class _Model(Protocol):
    """`helix_dbos.models.Model`, which belongs to a layer above this one."""

    def stream(self, request: Any, /) -> AsyncIterator[Any]: ...


class _PydanticAIModel(Protocol):
    """pydantic-ai's `Model`, which may not be installed."""

    def request_stream(self, *args: Any, **kwargs: Any) -> Any: ...


ModelSpec: TypeAlias = str | _Model | _PydanticAIModel
Models: TypeAlias = ModelSpec | Sequence[ModelSpec]
"""A model, or several that are tried in order."""


def is_model_function(given: object) -> bool:
    """Whether this is a function that chooses the model, and not a model that happens to be callable."""
    return callable(given) and not (isinstance(given, type) or _is_model_object(given))


def checked_models(given: object) -> list[object]:
    """A model or a list of them, as a list."""
    models = list(given) if isinstance(given, list | tuple) else [given]
    if not models:
        raise InvalidInputError("A list of models must have at least one.")
    for model in models:
        check_model(model)
    return models


def check_model(model: object) -> None:
    """Refuse what cannot be a model. Whether its provider exists is known only when it is first used."""
    if isinstance(model, str):
        provider, _, name = model.partition(":")
        if not provider or not name.strip():
            raise InvalidInputError(
                f"The model {model!r} must be written 'provider:name', as in 'anthropic:claude-sonnet-4-6'."
            )
    elif isinstance(model, type) or not _is_model_object(model):
        found = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise InvalidInputError(
            "model must be a 'provider:name' string, a pydantic-ai Model or an object with a "
            f"stream(request) method, not {found}."
        )


def _is_model_object(model: object) -> bool:
    return callable(getattr(model, "stream", None)) or is_pydantic_ai(model)


def is_pydantic_ai(model: object) -> bool:
    """Whether this is a pydantic-ai model. One can exist only if that package is already imported."""
    return isinstance(model, getattr(sys.modules.get("pydantic_ai.models"), "Model", ()))
