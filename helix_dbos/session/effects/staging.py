"""Changing the staged calls of the open step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from helix_dbos.session.codec import to_jsonb
from helix_dbos.session.effects.base import Effect, Encoding, Phase
from helix_dbos.session.model import Session, StagedCall
from helix_dbos.values.json import Json
from helix_dbos.values.patches import Patch


@dataclass(frozen=True)
class StartCalls(Effect):
    """Gives calls their first start mark."""

    name = "start"

    call_ids: Sequence[str]

    def encode(self, encoding: Encoding) -> Json:
        return list(self.call_ids) or None

    def apply(self, session: Session) -> None:
        session.staged |= dict.fromkeys(self.call_ids, StagedCall(starts=1))


@dataclass(frozen=True)
class Unstage(Effect):
    """Removes calls from staging, after any messages have been promoted from it."""

    name = "unstage"
    phase = Phase.FINISH

    call_ids: Sequence[str]

    def encode(self, encoding: Encoding) -> Json:
        return list(self.call_ids) or None

    def apply(self, session: Session) -> None:
        for call_id in self.call_ids:
            session.staged.pop(call_id, None)


@dataclass(frozen=True)
class RebaseWrites(Effect):
    """Gives staged calls new writes, because this commit changes the state that theirs were made against."""

    name = "rebase"

    writes: Mapping[str, Patch]

    def encode(self, encoding: Encoding) -> Json:
        return {call_id: to_jsonb(writes).decode() for call_id, writes in self.writes.items()} or None

    def apply(self, session: Session) -> None:
        for call_id, writes in self.writes.items():
            session.staged[call_id] = replace(session.staged[call_id], writes=writes)
