"""The page's lists, and what every view shows around them."""

import json

from helix_dbos.errors import InvalidInputError
from helix_dbos.server.gate import Caller
from helix_dbos.server.inspector.records import record
from helix_dbos.server.parsing import FlagText, RequestModel
from helix_dbos.values.json import Json, JsonObject

PAGE = 50


class TenantRequest(RequestModel):
    tenant_id: str = ""
    cursor: str = ""

    def filters(self) -> JsonObject:
        """The arguments of the list. An empty field filters nothing."""
        return {name: value or None for name, value in self} | {"limit": PAGE}


class ListRequest(TenantRequest):
    agent: str = ""
    user_id: str = ""
    metadata: str = ""

    def filters(self) -> JsonObject:
        try:
            metadata = json.loads(self.metadata or "null")
        except (ValueError, RecursionError):
            raise InvalidInputError(
                'The metadata filter must be a JSON object, such as {"plan": "pro"}.'
            ) from None
        return super().filters() | {"metadata": metadata}


class SessionsRequest(ListRequest):
    status: str = ""
    parent: str = ""


class ResultsRequest(ListRequest):
    parked: FlagText = False


async def frame(caller: Caller, request: RequestModel) -> Json:
    """Who is signed in, and how many approvals wait."""
    waiting = await caller.service.lists.pending(kind="approval", limit=PAGE)
    tally = {"waiting": len(waiting.items), "more": waiting.next_cursor is not None}
    return {"operator": caller.user_id, "chatAgent": caller.gate.chat_agent, **tally}


async def sessions(caller: Caller, request: SessionsRequest) -> Json:
    return record(await caller.service.lists.sessions(**request.filters()))


async def results(caller: Caller, request: ResultsRequest) -> Json:
    return record(await caller.service.lists.owed_results(**request.filters()))


async def schedules(caller: Caller, request: TenantRequest) -> Json:
    return record(await caller.service.schedules.page(**request.filters()))
