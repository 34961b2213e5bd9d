"""Where another service is, and checks on its URL and headers. Those can hold secrets, so no error quotes them."""

import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias
from urllib.parse import urlsplit

from helix_dbos.context import CallContext
from helix_dbos.errors import InvalidInputError

if TYPE_CHECKING:
    import httpx

Headers: TypeAlias = (
    Mapping[str, str] | Callable[[CallContext], Mapping[str, str] | Awaitable[Mapping[str, str]]]
)

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"([!-~]+([ \t]+[!-~]+)*)?")


@dataclass(frozen=True, repr=False)
class RemoteService:
    """How a remote agent is reached. See `remote_agent`."""

    url: str
    agent_name: str
    headers: Headers
    max_retries: int
    http_client: "httpx.AsyncClient | None"


def origin_of(url: object, what: str) -> str:
    """Check an HTTP URL, and return its scheme, host and port: the part that is safe to show."""
    problem = InvalidInputError(f"{what} must begin with http:// or https://, and name a host.")
    if not isinstance(url, str) or not url.isprintable():
        raise problem
    try:
        parts = urlsplit(url)
        _ = parts.port
    except ValueError:
        raise problem from None
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise problem
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"


def checked_headers(headers: object, whose: str) -> dict[str, str]:
    """Refuse what HTTP cannot carry, such as a token with a newline at its end."""
    if not isinstance(headers, Mapping):
        raise InvalidInputError(f"The headers of {whose} must be a mapping, not {type(headers).__name__}.")
    for name, value in headers.items():
        if not (isinstance(name, str) and _HEADER_NAME.fullmatch(name)):
            raise InvalidInputError(f"One of the headers of {whose} has a name that HTTP does not allow.")
        if not (isinstance(value, str) and _HEADER_VALUE.fullmatch(value)):
            raise InvalidInputError(
                f"Header '{name}' of {whose} must be ASCII text, with no line break and no space at its ends."
            )
    return dict(headers)
