"""The chaos run's audit: that of every fault test, on each session and its children, and a check for each feature."""

from helix_dbos import NotFoundError
from tests.chaos.checks import children, compaction, errors, files, money
from tests.chaos.checks.conversation import Found, grouped
from tests.faults.audit import audit
from tests.support.sql import execute

_LOST_OWNERS = """
    SELECT s.user_id, sum(r.epochs - 1) FROM helix.agent_runs r JOIN helix.agent_sessions s ON s.key = r.session
    GROUP BY s.user_id
"""


async def audit_conversations(helix, url, ledger, conversations):
    """Every broken promise, as a line of text that begins with its kind."""
    evidence, problems, sessions = _Evidence(url, ledger), [], list(conversations)
    for told in conversations:
        try:
            root = await Found.read(helix, await helix.session(told.session_id))
        except NotFoundError:  # `audit` reports this.
            continue
        sessions += children.promises_of(told, root)
        for kind, details in (await evidence.check(helix, told, root)).items():
            problems += [f"{kind}: session {root.id}: {detail}" for detail in details]
    return problems + await audit(helix, url, ledger, sessions)


class _Evidence:
    """What the public API does not give, read once for all users."""

    def __init__(self, url, ledger):
        events = grouped(ledger.events(), "event")
        self._notes = {
            name: grouped(events[name], "user") for name in ("began", "billed", "summarised", "torn")
        }
        self._reports = grouped(events["reported"], "session")
        self._ends = events["ended"]
        self._compactions = grouped(execute(url, compaction.STORED), 0)
        self._rows = grouped(execute(url, money.ROWS), 0)
        self._unsettled = grouped(execute(url, money.UNSETTLED), 0)
        self._lost_owners = dict(execute(url, _LOST_OWNERS))

    async def check(self, helix, told, root):
        user = root.id
        notes = {name: by_user[user] for name, by_user in self._notes.items()}
        rows, lost = self._rows[user], self._lost_owners[user]
        return {
            "child": children.children(root),
            "notice": children.notices(told, root),
            "summary": compaction.summaries(root, self._compactions[user], notes["summarised"], lost),
            "file": await files.files(helix, told, root, notes["torn"]),
            "ledger": money.ledger(root, rows, notes["began"], notes["billed"], lost, self._ends),
            "budget": money.budget(root, rows, lost),
            "reservation": money.reservations(self._unsettled[user], self._ends),
            "result": _keys(self._reports[user]),
            "untyped": errors.in_results(root),
        }


def _keys(reports):
    """`on_result` may be called again for a result, but only under the same key, which no other result has."""
    calls = {(each["run"], each["status"], each["key"]) for each in reports}
    if not len(calls) == len({call[:2] for call in calls}) == len({call[2] for call in calls}):
        yield f"its results were delivered under these keys: {sorted(calls)}"
