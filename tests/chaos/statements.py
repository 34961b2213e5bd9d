"""Tells what a statement is for, from its text as either release sends it."""

import re
from functools import lru_cache

UPKEEP = "heartbeats and polls"
"""Replicas send these whether or not a run is going, so their faults do not count toward a run's goal."""
OTHER = "other"
DBOS = "DBOS's steps and workflows"
READS = ("stream reads", "session reads")

_PURPOSES = {
    "commits": r"agent_commit_v",
    "staged results": r"agent_stage_v",
    "read-backs": r"agent_read_back_v",
    "token flushes": r"agent_flush_v",
    "ledger and budgets": r"agent_(bill|reserve)_v",
    "stops": r"agent_request_stop_v",
    "claims and releases": r"^WITH claimed AS|^UPDATE \S+agent_sessions\s+SET owner = NULL.*greatest\(claims",
    "mail": r"agent_(post|withdraw)_v|^WITH due AS \(|AS message_id, m\.fingerprint",
    "signals": r"^INSERT INTO \S+agent_signals|^SELECT \S+agent_announce_v|^SELECT key, format, payload",
    "on_result": r"^WITH settled AS|o\.outcome::text|^INSERT INTO reports",
    "tools' transactions": r"^INSERT INTO effects|pg_terminate_backend|^SET CONSTRAINTS",
    UPKEEP: r"agent_replicas|SKIP LOCKED|NOWAIT|AS number|WHERE owner = \$|due_at <= now|NOT announced|pg_class",
    DBOS: r"(INSERT INTO|UPDATE) \S+workflow_(status|input)|\.operation_outputs",
    "stream reads": r"string_agg\((body|CASE WHEN excerpt)",
    "session reads": r"(?i)agent_load_v|^(SELECT|WITH).*(\.id|\bid|\bkey|\bsession|\bparent) = (CAST\()?\$",
}
OF_RUNS = [purpose for purpose in _PURPOSES if purpose != UPKEEP]


@lru_cache(maxsize=2000)
def purpose_of(text):
    text = text.decode().strip()
    return next((name for name, sign in _PURPOSES.items() if re.search(sign, text, re.DOTALL)), OTHER)


class Statements:
    """Follows the requests on one connection."""

    def __init__(self):
        self.in_transaction = False
        self._prepared = {}
        self._purpose_of_transaction = OTHER

    def read(self, request):
        """The purpose of the next request, or `None` if it runs nothing. A COMMIT has its transaction's."""
        text = self._text(request)
        if text is None:
            return None
        if text.startswith(b"BEGIN"):
            self.in_transaction, self._purpose_of_transaction = True, OTHER
            return None
        if text in (b"COMMIT", b"ROLLBACK"):
            self.in_transaction = False
            return self._purpose_of_transaction if text == b"COMMIT" else None
        if (purpose := purpose_of(text)) != OTHER:
            self._purpose_of_transaction = purpose
        return purpose

    def _text(self, request):
        """A request is a Query, a Parse that a Bind may follow, or the Bind of a prepared statement."""
        end = 1 + int.from_bytes(request[1:5])
        match request[:1], request[5:end].split(b"\0", 2):
            case b"Q", [text, *_]:
                return text
            case b"P", [name, text, _]:
                self._prepared[name] = text
                return text if request[end : end + 1] == b"B" else None
            case b"B", [_, name, _]:
                return self._prepared.get(name)
        return None
