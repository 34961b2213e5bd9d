"""Storing a compaction, and what it cost."""

from dataclasses import dataclass

from helix_dbos.limits import StoreLimits, Usage
from helix_dbos.session.codec import message_body
from helix_dbos.session.compacted import Compacted
from helix_dbos.session.effects.base import Effect, Encoding, LooseEffect
from helix_dbos.session.formats import split_usage
from helix_dbos.session.model import Session
from helix_dbos.values.json import Json, dumps, loads


@dataclass(frozen=True)
class Compact(Effect):
    name = "compact"

    compacted: Compacted

    def encode(self, encoding: Encoding) -> Json:
        made = self.compacted
        kept = [loads(message_body(message)) for message in made.kept]
        body = dumps({"summary": made.summary, "kept": kept, "replies": made.replies})
        return {"start": made.start, "base": made.base, "cleared": made.cleared, "body": body.decode()}

    def apply(self, session: Session) -> None:
        session.compacted = self.compacted


@dataclass(frozen=True)
class AddUsage(LooseEffect):
    """Counts, in the session's total, what was used outside any run."""

    name = "use"

    usage: Usage

    def arguments(self, session_id: str, limits: StoreLimits) -> Json:
        counts, more = split_usage(self.usage.to_json())
        return {"usage": counts, "moreUsage": more}
