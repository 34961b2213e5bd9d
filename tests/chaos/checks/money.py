"""The ledger against what the provider billed, and each budget against the ledger."""

from collections import Counter

from helix_dbos import Usage
from tests.chaos import app

ROWS = "SELECT user_id, estimated, input_tokens, reasoning_tokens, cost FROM helix.agent_ledger"
UNSETTLED = """
    SELECT DISTINCT s.user_id, held.request, r.status, extract(epoch FROM r.ended_at)::float
    FROM helix.agent_reservations held
    JOIN helix.agent_runs r ON r.id = held.run_id JOIN helix.agent_sessions s ON s.key = r.session
    WHERE NOT held.settled AND held.epoch = r.epochs
"""
"""The reservations of owners that saw their runs to the end. That of an owner that was lost counts as spent."""
_LAST_SECONDS = 15
"""How long before a process's end a write may have begun that it has still not made."""


def ledger(root, rows, began, billed, lost_owners, ends):
    """`rows` are the user's of `ROWS`. `began` and `billed` are the provider's notes, and `ends` the cluster's."""
    exact = Counter((sent, reasoning) for _, estimated, sent, reasoning, _ in rows if not estimated)
    if extra := exact - Counter(tuple(each["tokens"]) for each in billed):
        yield f"it has {list(extra)} more often than the provider billed them"
    if any(cost != app.REQUEST_COST for _, estimated, _, _, cost in rows if not estimated):
        yield "a request has the wrong price"
    used = [Usage.from_json(each.metadata.get("usage")) for one in root.tree for each in one.messages]
    if (
        missing := Counter((one.input_tokens, one.reasoning_tokens) for one in used if one.input_tokens)
        - exact
    ):
        yield f"the stored replies that used {list(missing)} are not in it"
    cut_off, estimates = len(began) - exact.total(), len(rows) - exact.total()
    # A kill just before a request cannot be told from one just after, so each lost owner may add an estimate.
    if not cut_off - _unstorable(began, ends) <= estimates <= cut_off + lost_owners:
        yield f"{cut_off} requests were cut off and {lost_owners} owners lost, and it has {estimates} estimates"


def _unstorable(began, ends):
    """A process that ends in an outage cannot store the bill of a request that it has given up: one a session."""
    ended = {end["replica"]: end["at"] for end in ends if end["in_outage"]}
    last = [
        each for each in began if each["pid"] in ended and ended[each["pid"]] - each["at"] < _LAST_SECONDS
    ]
    return len({(each["pid"], each["session"]) for each in last})


def budget(root, rows, lost_owners):
    """The last request that fits gets whatever is left, so spending may pass the limit by less than one request."""
    limit = app.budget_of(root.id)
    spent = sum(cost for _, estimated, _, _, cost in rows if not estimated)
    if spent >= limit + app.REQUEST_COST:
        yield f"${spent} was spent of ${limit}"
    codes = {run.error.code for one in root.tree for run in one.runs if run.error}
    refused_early = (len(rows) + 1) * app.REQUEST_COST <= limit
    if "framework_budget_exceeded" in codes and refused_early and not lost_owners:
        yield f"a request was refused after only {len(rows)} under ${limit}"


def reservations(unsettled, ends):
    """A run that is stopped as it reserves gives that back just after its end, if its process lives to do so."""
    deaths = [end["at"] for end in ends if end["killed"] or end["in_outage"]]
    for _, request, status, ended in unsettled:
        if status != "interrupted" or not any(0 <= at - ended < _LAST_SECONDS for at in deaths):
            yield f"the one for {request} outlived its run"
