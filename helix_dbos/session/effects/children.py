"""Stopping the children that a session no longer waits for."""

from collections.abc import Sequence
from dataclasses import dataclass

from helix_dbos.messages import ToolCall
from helix_dbos.session.effects.base import Effect, Encoding
from helix_dbos.session.model import Session, Stop
from helix_dbos.values.json import Json, JsonObject, dumps, loads


@dataclass(frozen=True, kw_only=True)
class ChildStop:
    """A stop that is owed to a child in another service.

    It holds all that delivering it takes, because the parent may be rewound or deleted before then.
    """

    child_id: str
    abort: bool
    call: ToolCall
    agent: str
    session_id: str
    run_id: str
    step: int
    tenant_id: str | None
    user_id: str | None
    context: JsonObject

    @staticmethod
    def of(parent: Session, call: ToolCall, *, abort: bool) -> "ChildStop":
        return ChildStop(
            child_id=parent.child_id(call),
            abort=abort,
            call=call,
            agent=parent.active_agent,
            session_id=parent.id,
            run_id=parent.run_id,
            step=parent.progress.step,
            tenant_id=parent.tenant_id,
            user_id=parent.user_id,
            context=parent.context,
        )

    def to_row(self) -> JsonObject:
        call = {"id": self.call.tool_call_id, "name": self.call.tool_name, "arguments": self.call.arguments}
        parent = {"sessionId": self.session_id, "runId": self.run_id, "step": self.step}
        request = {
            "abort": self.abort,
            "call": call,
            **parent,
            "tenantId": self.tenant_id,
            "userId": self.user_id,
            "context": self.context,
        }
        return {"child_id": self.child_id, "agent": self.agent, "request": dumps(request).decode()}

    @staticmethod
    def from_row(child_id: str, agent: str, request: str) -> "ChildStop":
        body = loads(request)
        return ChildStop(
            child_id=child_id,
            abort=body["abort"],
            call=ToolCall(body["call"]["id"], body["call"]["name"], body["call"]["arguments"]),
            agent=agent,
            session_id=body["sessionId"],
            run_id=body["runId"],
            step=body["step"],
            tenant_id=body["tenantId"],
            user_id=body["userId"],
            context=body["context"],
        )


@dataclass(frozen=True)
class StopChildren(Effect):
    """Flags the session's local sub-agents to stop, and stores a `ChildStop` for each of `calls` that has none.

    A remote child is a root session, even if its service shares this database, so it gets a `ChildStop`.
    """

    name = "stopChildren"

    stop: Stop
    calls: Sequence[ToolCall]

    def encode(self, encoding: Encoding) -> Json:
        owed = (ChildStop.of(encoding.session, call, abort=self.stop.kind == "abort") for call in self.calls)
        return {"stop": self.stop.column, "owed": [stop.to_row() for stop in owed]}

    def apply(self, session: Session) -> None:
        """It changes only other sessions."""
