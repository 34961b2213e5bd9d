"""Turning a failure of pydantic-ai or of an SDK into a `ProviderError`."""

import os
import re
from collections.abc import Iterable

from pydantic_ai import exceptions as ai
from pydantic_ai.models import Model

from helix_dbos.errors import ProviderCode, ProviderError

_SHORTEST_SECRET = 8  # Anything shorter is a placeholder, and hiding it would garble the message.
_CREDENTIAL = re.compile(r"\bsk-[\w*-]{8,}|\bAIza[\w-]{20,}|(?<=Bearer )[\w.~+/=-]{8,}|(?<=://)[^/\s@]+(?=@)")
# Compatible servers share no error code for this, only a turn of phrase.
_TOO_LONG = re.compile(r"exceeds? the [\w' ]{0,30}context (size|length|window)", re.IGNORECASE)
# llama.cpp and Ollama answer 500 to an attachment that the model cannot take.
_CANNOT_TAKE = re.compile(r"input is not supported|missing data required for image input", re.IGNORECASE)
_TRANSPORT_CLASSES = {"TransportError", "StreamError", "DecodingError", "ConnectionError", "TimeoutError"}


def provider_error(error: Exception, name: str, secrets: Iterable[str]) -> ProviderError:
    """Classify a failed request. The message has the provider's words, and no credentials."""
    if isinstance(error, ExceptionGroup):
        # A fallback chain is worth another try as soon as any of its models is.
        members = [provider_error(member, name, secrets) for member in error.exceptions]
        return min(members, key=lambda member: (not member.retryable, member.retry_after or 0))
    text = f"The model '{name}' failed: {_reason(error)}"
    for secret in secrets:
        text = text.replace(secret, "***")
    return ProviderError(_CREDENTIAL.sub("***", text), code=_code(error), retry_after=_retry_after(error))


def secrets_of(model: Model) -> list[str]:
    """The keys that a model's client sends, which a server may echo in an error."""
    client = getattr(model.provider, "client", None)
    holders = (client, getattr(client, "_api_client", None))  # Google's client keeps its key in the second.
    keys = [getattr(holder, name, None) for holder in holders for name in ("api_key", "auth_token")]
    if model.system == "bedrock":  # AWS quotes the whole request when it refuses a signature.
        keys += map(os.environ.get, ("AWS_SESSION_TOKEN", "AWS_BEARER_TOKEN_BEDROCK"))
    return [key for key in keys if isinstance(key, str) and len(key) >= _SHORTEST_SECRET]


def _code(error: Exception) -> ProviderCode:
    match error:
        case ai.ModelContextWindowExceededError():
            return "provider_context_exceeded"
        case ai.ModelAPIError() if _TOO_LONG.search(error.message):
            return "provider_context_exceeded"
        case ai.ModelAPIError(provider_error_code="tool_use_failed"):
            return "provider_unavailable"  # Groq's 400 for a call that the model garbled.
        case ai.ModelHTTPError(status_code=501):
            return "provider_rejected"
        case ai.ModelHTTPError(status_code=500) if _CANNOT_TAKE.search(error.message):
            return "provider_rejected"
        case ai.ModelQuotaExceededError() | ai.ModelRequestRejectedError() | ai.ContentFilterError():
            return "provider_rejected"
        case ai.ModelRateLimitError() | ai.ModelHTTPError(status_code=429):
            return "provider_rate_limited"
        case ai.ModelHTTPError(status_code=status) if 300 <= status < 500 and status not in (408, 409):
            return "provider_rejected"
        case ai.ModelAPIError() | ai.UnexpectedModelBehavior():
            return "provider_unavailable"
        case RuntimeError(args=("Event loop is closed",)):
            return "provider_unavailable"  # A caller's client kept a dead connection, and has now dropped it.
    # By name, since the SDKs use several HTTP libraries and any of them may be absent.
    if any(kind.__name__ in _TRANSPORT_CLASSES for kind in type(error).__mro__):
        return "provider_unavailable"
    return "provider_rejected"


def _reason(error: Exception) -> str:
    if isinstance(error, ai.ModelHTTPError):
        return f"HTTP {error.status_code}: {_words(error.body)}"
    return f"{type(error).__name__}: {error}"


def _words(body: object) -> object:
    match body:
        case {"error": inner} | {"message": inner} | {"Error": inner} | {"Message": inner} if inner:
            return _words(inner)
    return body or "no reason given"


def _retry_after(error: Exception) -> float | None:
    if not isinstance(error, ai.ModelAPIError):
        return None
    if error.retry_after is None and isinstance(error, ai.ModelHTTPError):
        header = (error.headers or {}).get("retry-after", "")
        return float(header) if re.fullmatch(r"\d{1,9}\.\d+", header) else None
    return error.retry_after
