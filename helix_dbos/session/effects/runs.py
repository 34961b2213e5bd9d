"""Opening a run, ending it, and putting it off."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from helix_dbos.errors import HelixError
from helix_dbos.results import RunStatus
from helix_dbos.session.effects.base import Effect, Encoding, Phase
from helix_dbos.session.formats import split_usage
from helix_dbos.session.ids import new_id
from helix_dbos.session.model import ParentRun, Session
from helix_dbos.session.sizes import SizeCheck
from helix_dbos.values.json import Json, JsonObject, dumps

EntryKind: TypeAlias = Literal["start", "resume", "retry", "answer", "fork", "create"]
"""A `create` run is empty. It makes a session for a timer to wait in, and no list shows it."""


@dataclass(frozen=True, kw_only=True)
class OpenRun(Effect):
    """With an `owner` the run is active at once. Without one, it waits for a worker."""

    name = "open"
    phase = Phase.SET_UP
    needs_exact_state = True

    entry: EntryKind
    owner: str | None = None
    run_id: str = field(default_factory=new_id)
    idempotency_key: str | None = None
    fingerprint: str | None = None
    parent: ParentRun | None = None
    said: bool = False
    """Whether its entry brings a message of its own."""

    def precondition(self) -> JsonObject:
        checks: JsonObject = {}
        if parent := self.parent:
            checks["parent"] = {"key": parent.key, "run": parent.run_id, "epoch": parent.epoch}
        if self.idempotency_key is not None:
            checks["unusedKey"] = self.idempotency_key
        return checks

    def encode(self, encoding: Encoding) -> Json:
        run = {"id": self.run_id, "entry": self.entry, "owner": self.owner, "after": encoding.session.head}
        return run | {"key": self.idempotency_key, "fingerprint": self.fingerprint, "said": self.said}

    def apply(self, session: Session) -> None:
        session.run_id, session.owner, session.epoch = self.run_id, self.owner, 1
        session.status = "active" if self.owner else "queued"


@dataclass(frozen=True)
class EndRun(Effect):
    """Ends the current run, and adds its usage to the session's."""

    name = "end"
    phase = Phase.FINISH
    needs_exact_state = True

    status: RunStatus
    output: Json = None
    error: HelixError | None = None

    def encode(self, encoding: Encoding) -> Json:
        counts, more = split_usage(encoding.progress.usage.to_json())
        return {
            "status": self.status,
            "usage": "{" + ",".join(map(str, counts)) + "}",
            "moreUsage": more or None,
            "reply": encoding.session.history.latest_reply(encoding.added),
            "outcome": self._outcome(encoding),
        }

    def _outcome(self, encoding: Encoding) -> str | None:
        if self.error is not None:
            return dumps({"error": self.error.to_json()}).decode()
        if self.output is None:
            return None
        size = len(dumps(self.output))
        SizeCheck("The output", "state", encoding.session.id).check(size, encoding.limits.max_state_bytes)
        return dumps({"output": self.output}).decode()

    def apply(self, session: Session) -> None:
        session.status, session.owner, session.stop = self.status, None, None


@dataclass(frozen=True)
class DeferRun(Effect):
    """Gives the current run up, for any worker to go on with after some seconds."""

    name = "defer"
    phase = Phase.FINISH

    seconds: float

    def encode(self, encoding: Encoding) -> Json:
        return self.seconds

    def apply(self, session: Session) -> None:
        session.status, session.owner = "queued", None
