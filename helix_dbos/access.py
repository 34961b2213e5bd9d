"""Who is calling a route, and what they ask to do."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias

from helix_dbos.results import PendingCall, SessionInfo
from helix_dbos.values.json import JsonObject

if TYPE_CHECKING:
    from starlette.requests import Request

Action: TypeAlias = Literal["start", "resume", "retry", "read", "answer", "stop"]


@dataclass(frozen=True)
class Principal:
    """An authenticated caller. Each turn that they begin in a session of their own gets their `context`."""

    user_id: str
    context: Mapping[str, object] | None = None
    tenant_id: str | None = None
    """A caller who has a tenant reaches no session outside it, whatever `authorize` says."""


@dataclass(frozen=True, kw_only=True)
class Access:
    """One thing that a caller asks to do, as `authorize` sees it.

    `session` is `None` for a `start` that would create the session.
    """

    principal: Principal | None
    action: Action
    agent: str
    session: SessionInfo | None
    call: PendingCall | None = None
    """For an `answer`: the call, if it is still pending."""
    arguments: JsonObject | None = None
    """For an `answer` that edits the call: the caller's arguments. The model's are in `call.arguments`."""


def owns(principal: Principal, session: SessionInfo | None) -> bool:
    """The default rule: a session is the caller's own, or does not exist yet and would be."""
    return session is None or (session.tenant_id, session.user_id) == (principal.tenant_id, principal.user_id)


def is_outside_tenant(principal: Principal | None, session: SessionInfo | None) -> bool:
    """Whether the caller has a tenant, and the session does not belong to it."""
    return bool(principal and session and principal.tenant_id not in (None, session.tenant_id))


_Identity: TypeAlias = str | Principal | None
Authenticate: TypeAlias = Callable[["Request"], _Identity | Awaitable[_Identity]]
Authorize: TypeAlias = Callable[[Access], bool | Awaitable[bool]]
