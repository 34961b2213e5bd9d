"""Encoding a request's body ourselves, for the OpenAI and Anthropic SDKs.

Both SDKs walk every message of every request in Python, to turn models, dates and files into JSON values. In a long
turn that walk is a third of a step's CPU, and pydantic-ai's messages are nearly always JSON values already.
So such a body is given to the SDK as bytes, through its public `post(content=...)`. Any other body takes the SDK's
own way, as does every request that a tracer or a middleware may want to read.
"""

import copy
import inspect
import json
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from operator import attrgetter
from types import FunctionType
from typing import Any

import orjson
from opentelemetry import trace
from pydantic_ai.models import Model

_ONLY_JSON_VALUES = (
    orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_PASSTHROUGH_DATETIME | orjson.OPT_PASSTHROUGH_SUBCLASS
)


@dataclass(frozen=True, slots=True)
class _Endpoint:
    """Where one of pydantic-ai's model classes sends its requests. All are names, since either SDK may be absent."""

    sdk: str
    client_class: str
    model_class: str
    resource: str
    large_arguments: tuple[str, ...]
    """Those that `create` would walk before `post` is reached. It does not walk `extra_body`."""


_ENDPOINTS = (
    _Endpoint("openai", "AsyncOpenAI", "OpenAIChatModel", "chat.completions", ("messages", "tools")),
    _Endpoint("openai", "AsyncOpenAI", "OpenAIResponsesModel", "responses", ("input",)),
    _Endpoint("anthropic", "AsyncAnthropic", "AnthropicModel", "beta.messages", ("messages",)),
)


def with_own_encoding(model_class: type[Model]) -> type[Model]:
    """Return a subclass whose client encodes in our way, or the class itself if it uses neither SDK."""
    for endpoint in _ENDPOINTS:
        module = sys.modules.get(f"pydantic_ai.models.{endpoint.sdk}")
        if issubclass(model_class, getattr(module, endpoint.model_class, ())):
            return _subclass(model_class, endpoint)
    return model_class


@cache
def _subclass(model_class: Any, endpoint: _Endpoint) -> type[Model]:
    def client(model: Model) -> Any:
        theirs = model_class.client.fget(model)
        # The clients for Azure, Bedrock and Vertex read the body to route a request, and so may a caller's subclass.
        if type(theirs) is not getattr(sys.modules[endpoint.sdk], endpoint.client_class):
            return theirs
        ours = copy.copy(theirs)
        ours.with_options = partial(_client_for_request, theirs, endpoint)
        return ours

    if not isinstance(inspect.getattr_static(model_class, "client"), property):
        return model_class  # type: ignore[no-any-return]
    return type(model_class.__name__, (model_class,), {"client": property(client)})


def _client_for_request(theirs: Any, endpoint: _Endpoint, **options: Any) -> Any:
    """pydantic-ai asks for a new client for each request, to turn its retries off. So this one is ours to change."""
    client = theirs.with_options(**options)
    if not _is_observed(theirs, endpoint):
        client.post = partial(_post_as_bytes, client.post, sys.modules[endpoint.sdk])
        resource = attrgetter(endpoint.resource)(client)
        resource.create = partial(_create_without_walk, resource.create, endpoint.large_arguments)
    return client


def _is_observed(client: Any, endpoint: _Endpoint) -> bool:
    """Whether something reads requests on their way through the SDK. It would find no messages in ours."""
    methods = [(attrgetter(endpoint.resource)(client), "create"), (client, "post"), (client, "request")]
    if any(_is_patched(owner, name, endpoint.sdk) for owner, name in methods):
        return True
    if endpoint.sdk != "anthropic":
        return False
    has_tracer = not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
    # Early releases of the SDK have neither of these.
    middleware, telemetry = getattr(client, "middleware", ()), getattr(client, "open_telemetry", {})
    return has_tracer or bool(middleware or telemetry.get("tracer_provider"))


def _is_patched(owner: object, name: str, sdk: str) -> bool:
    """Tracers replace an SDK's methods. A replacement may copy a function's name, but not its globals."""
    method = inspect.getattr_static(type(owner), name)
    return type(method) is not FunctionType or method.__globals__["__name__"].partition(".")[0] != sdk


async def _create_without_walk(
    create: Callable[..., Any], names: tuple[str, ...], /, **arguments: Any
) -> Any:
    extra = arguments.get("extra_body") or {}
    moved = {name: arguments[name] for name in names if isinstance(arguments.get(name), list)}
    if isinstance(extra, Mapping) and _encoded(moved) is not None:
        arguments |= {name: [] for name in moved} | {"extra_body": {**moved, **extra}}
    return await create(**arguments)


async def _post_as_bytes(post: Callable[..., Any], sdk: Any, path: str, /, **arguments: Any) -> Any:
    options = dict(arguments.get("options", {}))
    body, extra = arguments.get("body"), options.pop("extra_json", {})
    if isinstance(body, Mapping) and isinstance(extra, Mapping):
        absent = (sdk.Omit, sdk.NotGiven)
        fields = {name: value for name, value in {**body, **extra}.items() if not isinstance(value, absent)}
        if _has_plain_settings(fields) and (content := _encoded(fields)) is not None:
            arguments |= {"body": None, "content": content, "options": options}
    return await post(path, **arguments)


def _has_plain_settings(body: Mapping[str, object]) -> bool:
    """The SDK refuses a NaN, which orjson would send as `null`. A history is stored JSON, and so has none."""
    try:
        json.dumps(
            [value for name, value in body.items() if name not in ("messages", "input")], allow_nan=False
        )
    except (TypeError, ValueError):
        return False
    return True


def _encoded(value: object) -> bytes | None:
    """`None` if the value holds anything that the SDK would have to convert."""
    try:
        return orjson.dumps(value, option=_ONLY_JSON_VALUES)
    except orjson.JSONEncodeError:
        return None
