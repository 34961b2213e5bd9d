"""From an agent's `model=` to something that follows the `Model` protocol."""

from typing import cast

from helix_dbos.errors import HelixError, InvalidInputError, SetupError, missing_extra
from helix_dbos.model_spec import check_model, is_pydantic_ai
from helix_dbos.models.protocol import Model

_EXTRA_OF_PROVIDER = {
    "openai": "openai",
    "openai-chat": "openai",
    "openai-responses": "openai",
    "openai-compatible": "openai",
    "anthropic": "anthropic",
    "google": "google",
    "google-cloud": "google",
}


def resolve_model(spec: object) -> Model:
    """Return the model for a `"provider:name"` string, a pydantic-ai model or a `Model`.

    A `Model` comes back as it is. Anything else comes back as an adapter, whose `aclose()` closes
    the clients made for it. The first adapter takes seconds to import; a thread may make this call.
    """
    check_model(spec)
    if isinstance(spec, str):
        return _from_string(spec)
    if is_pydantic_ai(spec):
        from helix_dbos.models.adapter import ProviderModel

        return ProviderModel(spec, owned=False)  # type: ignore[arg-type]
    return cast(Model, spec)


def _from_string(spec: str) -> Model:
    provider, _, name = spec.partition(":")
    try:
        from helix_dbos.models.adapter import ProviderModel
        from helix_dbos.models.providers import build_model

        model = build_model(provider, name)
    except ImportError as error:
        raise _not_installed(spec, provider, error) from error
    if model is None:
        raise InvalidInputError(
            f"The model {spec!r} names an unknown provider. Use {_known_providers()}, "
            "or another of pydantic-ai's."
        )
    return ProviderModel(model, owned=True)


def _not_installed(spec: str, provider: str, error: ImportError) -> HelixError:
    module = str(getattr(error.__cause__, "name", None) or error.name).partition(".")[0]
    if extra := _EXTRA_OF_PROVIDER.get(provider) or _EXTRA_OF_PROVIDER.get(module):
        return missing_extra(extra, f"The model {spec!r}")
    if module == "pydantic_ai":
        return InvalidInputError(
            f"The model {spec!r} names an unknown provider. Use {_known_providers()}, "
            "or install pydantic-ai for its other providers."
        )
    return SetupError(f"The model {spec!r} needs a package that is not installed. {error}")


def _known_providers() -> str:
    return ", ".join(_EXTRA_OF_PROVIDER)
