"""Recording what a request to a model cost."""

from dataclasses import dataclass

from helix_dbos.limits import StoreLimits, Usage
from helix_dbos.session.effects.base import LooseEffect
from helix_dbos.values.json import Json, JsonObject


@dataclass(frozen=True, kw_only=True, eq=False)
class Bill(LooseEffect):
    """A request that has ended. With no `usage` it was not billed, and only gives its reservation back."""

    name = "bill"

    request_id: str
    agent: str
    model: str
    usage: Usage | None
    estimated: bool = False
    reserved: bool = False
    after: tuple[str, int] | None = None
    """For the first bill of a run's new owner: the run, and how many epochs it has had before."""

    def to_json(self) -> JsonObject:
        body: JsonObject = {"id": self.request_id, "agent": self.agent, "model": self.model}
        if self.usage is not None:
            body["usage"] = self.usage.to_json()
        if self.estimated:
            body["estimated"] = True
        if self.reserved:
            body["reserved"] = True
        if self.after is not None:
            body["after"] = {"run": self.after[0], "epochs": self.after[1]}
        return body

    def arguments(self, session_id: str, limits: StoreLimits) -> Json:
        return self.to_json()
