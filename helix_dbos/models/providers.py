"""Building pydantic-ai's models, and reading and adjusting their profiles."""

import os
import sys
from typing import Any, cast

from pydantic_ai.exceptions import UserError
from pydantic_ai.models import Model, infer_model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.profiles import ModelProfile
from pydantic_ai.providers import Provider, infer_provider, infer_provider_class

from helix_dbos.errors import SetupError, describe
from helix_dbos.models.encoding import with_own_encoding
from helix_dbos.models.fitting import FittedModel
from helix_dbos.models.protocol import ModelCapabilities


def build_model(provider: str, name: str) -> Model | None:
    """Build a model from the environment's keys and URLs, or return `None` for an unknown provider."""
    if provider == "openai-compatible":
        return _compatible_model(name)
    try:
        provider_class = infer_provider_class(provider)
    except ValueError:
        return None
    try:
        return infer_model(f"{provider}:{name}", _build_provider)
    except ImportError:
        raise
    except Exception as error:
        reason = describe(error)
        missing = [variable for variable in provider_class.credential_env_vars if variable in reason]
        fix = f"Set {missing[0]} to your API key." if missing else reason
        raise SetupError(f"The model '{provider}:{name}' is not set up. {fix}") from error


def _build_provider(name: str) -> Provider[Any]:
    if name == "openrouter":
        from pydantic_ai.providers.openrouter import OpenRouterProvider

        return OpenRouterProvider(base_url=os.environ.get("OPENROUTER_BASE_URL"))
    provider = infer_provider(name)
    if name == "bedrock":
        # boto3 cannot be told for one request not to retry. The first handler to answer decides.
        provider.client.meta.events.register_first("needs-retry.bedrock-runtime", lambda **_: False)
    return provider


def _compatible_model(name: str) -> Model:
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai_compatible import OpenAICompatibleProvider

    base_url = os.environ.get("OPENAI_BASE_URL", "")
    if not base_url.startswith(("http://", "https://")):
        raise SetupError(
            f"The model 'openai-compatible:{name}' is not set up. "
            "Set OPENAI_BASE_URL to the server's address, such as http://localhost:8080/v1."
        )
    key = os.environ.get("OPENAI_API_KEY")
    return OpenAIChatModel(
        name, provider=OpenAICompatibleProvider("openai-compatible", base_url=base_url, api_key=key)
    )


def serving_models(model: Model) -> list[Model]:
    """The models that may answer a request, with wrappers and fallback chains opened."""
    if isinstance(model, FallbackModel):
        return [leaf for member in model.models for leaf in serving_models(member)]
    return serving_models(model.wrapped) if isinstance(model, WrapperModel) else [model]


def guarded(model: Model) -> Model:
    """Return a model whose every member has its requests fitted and its streams checked.

    The caller's objects are not changed: these are shallow copies that share their clients.
    """
    if isinstance(model, FallbackModel):
        return _copy(model, type(model), models=[guarded(member) for member in model.models])
    if isinstance(model, WrapperModel):
        return _copy(model, type(model), wrapped=guarded(model.wrapped))
    if model.provider is None:
        return FittedModel(model)
    profile = {
        "openai_chat_streaming_requires_finish_reason": True,
        **model.profile,
        # A server that sends usage more than once sends running totals.
        "openai_chat_streaming_repeats_usage_totals": True,
        # An agent asks for these only if its capabilities allow, and those may overrule the profile.
        "supports_json_schema_output": True,
        "supports_forced_tool_choice": True,
    }
    return FittedModel(_copy(model, with_own_encoding(_repairing_class(model)), profile=profile))


def _repairing_class(model: Model) -> type[Model]:
    # The OpenAI SDK may be absent, and is slow to import. A model that uses it has imported it already.
    if isinstance(model, getattr(sys.modules.get("pydantic_ai.models.openai"), "OpenAIChatModel", ())):
        from helix_dbos.models.compatible import with_repairs

        return with_repairs(type(model))
    return type(model)


def _copy(model: Model, kind: type[Model], **changes: object) -> Model:
    copy = object.__new__(kind)
    vars(copy).update(vars(model), **changes)
    return copy


def capabilities_of(model: Model) -> ModelCapabilities:
    """What every model that may answer can do, according to its profile."""
    profiles = [leaf.profile for leaf in serving_models(model)]
    return ModelCapabilities(
        forced_tool_choice=all(map(_forces_tools, profiles)),
        native_output=all(profile.get("supports_json_schema_output", False) for profile in profiles),
        recursive_schemas=all(map(_takes_recursive_schemas, profiles)),
    )


def _forces_tools(profile: ModelProfile) -> bool:
    return profile.get("supports_tools", True) and profile.get("supports_forced_tool_choice", True)


def _takes_recursive_schemas(profile: ModelProfile) -> bool:
    if cast(dict[str, Any], profile).get("anthropic_enforces_strict_schema_limits"):
        return _forces_tools(profile)  # Anthropic takes them in a tool, but not as native output.
    transformer = profile.get("json_schema_transformer")
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}}}
    try:
        if transformer:
            transformer({**node, "$defs": {"Node": node}}).walk()
    except UserError:
        return False
    return True
