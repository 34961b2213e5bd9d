"""An agent in another service, as a tool."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from helix_dbos.client.remote_address import Headers, RemoteService, checked_headers, origin_of
from helix_dbos.context import CallContext
from helix_dbos.errors import InvalidInputError
from helix_dbos.limits import check_count
from helix_dbos.tools import RequiresApproval, Tool, check_name
from helix_dbos.wire.child import ChildLink, RemoteDelegate

if TYPE_CHECKING:
    import httpx


@dataclass(frozen=True, kw_only=True, eq=False)
class RemoteAgent(RemoteDelegate):
    """What `remote_agent` returns."""

    service: RemoteService = field(repr=False)

    def link(self, session_id: str, call: CallContext, *, depth: int) -> ChildLink:
        from helix_dbos.client.remote_link import RemoteLink

        return RemoteLink(self.service, session_id, call, depth)


def remote_agent(
    name: str,
    url: str,
    *,
    description: str | None = None,
    agent: str | None = None,
    headers: Headers | None = None,
    timeout: float | None = None,
    requires_approval: RequiresApproval = False,
    sequential: bool = False,
    max_retries: int = 20,
    http_client: "httpx.AsyncClient | None" = None,
) -> Tool:
    """Return a tool that gives a `message` to an agent of another service, which works on it in a session there.

    Args:
        name: The tool's name and, unless `agent` is given, the remote agent's.
        url: Where that service mounts `helix.asgi()`.
        headers: Credentials, or a sync or async function of the call that gives them before each request.
        timeout: Seconds that the child may work without a pause before it is aborted.
        max_retries: How many times in a row a read or a stop is tried again. The default lasts about a minute.
        http_client: An `httpx.AsyncClient` to send through, as for client certificates. It is left open.
    """
    check_name(name, "A tool's name")
    check_name(agent := name if agent is None else agent, "An agent's name")
    origin_of(url, f"The URL of remote agent '{name}'")
    if "?" in url or "#" in url:
        raise InvalidInputError(f"The URL of remote agent '{name}' takes no query. Put keys in headers.")
    check_count(max_retries, "max_retries", minimum=0)
    checked = headers if callable(headers) else checked_headers(headers or {}, f"remote agent '{name}'")
    return RemoteAgent(
        name=name,
        description=description or f"Hand a task to the '{agent}' agent.",
        agent_name=agent,
        service=RemoteService(url, agent, checked, max_retries, http_client),
        timeout=timeout,
        requires_approval=requires_approval,
        sequential=sequential,
    )
