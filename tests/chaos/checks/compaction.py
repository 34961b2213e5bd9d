"""Each compaction has one summary, which follows from the one before and is not asked for again."""

from itertools import pairwise

from tests.chaos.provider import SUMMARY

STORED = """
    SELECT s.id, c.base, c.body::text FROM helix.agent_compactions c JOIN helix.agent_sessions s ON s.key = c.session
    ORDER BY c.version
"""


def summaries(root, stored, written, lost_owners):
    """`stored` are the session's rows of `STORED`, and `written` the provider's notes of its summaries."""
    earlier = {each["summary"]: each["earlier"] for each in written}
    steps = [(0, []), *((base, SUMMARY.findall(body)[:1]) for _, base, body in stored)]
    kept = 0
    for (last_base, last), (base, summary) in pairwise(steps):
        if (base, summary) == (last_base, last):  # It only cleared old results.
            continue
        kept += 1
        if base <= last_base or not summary or earlier.get(summary[0]) != last:
            yield f"{summary} of {base} messages does not follow from {last} of {last_base}"
    cut_short = lost_owners + sum(run.status in ("interrupted", "failed") for run in root.runs)
    if len(written) > kept + cut_short:
        yield f"{len(written)} summaries were written and {kept} stored, though only {cut_short} runs were cut short"
