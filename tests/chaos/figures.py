"""Counts what a chaos run has exercised, and lays its figures out."""

from collections import Counter

from tests.chaos.customer import DEEDS
from tests.chaos.provider import OF_FIRST_RELEASE
from tests.chaos.statements import OF_RUNS, OTHER, UPKEEP
from tests.chaos.storm import KINDS
from tests.support.sql import execute

_STORED = {
    "runs": "helix.agent_runs",
    "replies by the first release": (
        f"helix.agent_messages WHERE role = 'assistant' AND strpos(body::text, '{OF_FIRST_RELEASE}') > 0"
    ),
    "runs taken over": "helix.agent_runs WHERE claims > 1",
    "writes voided by a read-back": "helix.agent_checkpoints WHERE kind = 'void'",
    "transactional effects": "effects",
    "results stored once": "helix.agent_chunk_rows WHERE excerpt IS NOT NULL",
    "sub-agents": "helix.agent_sessions WHERE parent IS NOT NULL AND companion IS NULL",
    "companions": "helix.agent_sessions WHERE companion IS NOT NULL",
    "companions' notices": "helix.agent_facts WHERE kind = 'notice'",
    "summaries": "(SELECT DISTINCT session, base FROM helix.agent_compactions WHERE base > 0) summaries",
    "files saved": "helix.agent_files",
    "exact ledger rows": "helix.agent_ledger WHERE NOT estimated",
    "estimated ledger rows": "helix.agent_ledger WHERE estimated",
    "runs refused by a budget": "helix.agent_runs WHERE strpos(outcome::text, 'framework_budget_exceeded') > 0",
    "results delivered": "reports",
}


def exercised(url, customers):
    """How often each feature was used. A run fails if any of these is 0."""
    [counts] = execute(
        url, "SELECT " + ", ".join(f"(SELECT count(*) FROM {rows})" for rows in _STORED.values())
    )
    did = sum((each.did for each in customers), Counter())
    return {
        "conversations": len(customers),
        "messages acknowledged": sum(len(each.told.messages) for each in customers),
        "answers accepted": sum(len(each.told.answers) for each in customers),
        "chunks read live": sum(len(each.told.heard) for each in customers),
        **{deed: did[deed] for deed in DEEDS},
        **dict(zip(_STORED, counts, strict=True)),
    }


def never_struck(fired):
    """The purposes and the kinds of fault that no statement of a run has met."""
    met = {name for names in fired if names[0] in OF_RUNS for name in names}
    return [name for name in (*OF_RUNS, *KINDS.values()) if name not in met]


def lines_of(report):
    def row(title, purposes):
        counts = [sum(report.fired[purpose, kind] for purpose in purposes) for kind in KINDS.values()]
        return f"  {title:<34}" + "".join(f"{count:>12,}" for count in (*counts, sum(counts)))

    yield f"{'Faults on statements':<36}" + "".join(f"{kind:>12}" for kind in (*KINDS.values(), "all"))
    yield from (row(purpose, [purpose]) for purpose in OF_RUNS)
    yield row("ALL STATEMENTS OF RUNS", OF_RUNS)
    yield from (row(f"{purpose} (not counted)", [purpose]) for purpose in (UPKEEP, OTHER))
    sections = {
        "Faults on processes": report.dealt,
        "Exercised": report.exercised,
        "Typed errors that customers got": report.errors,
        "Seconds": report.seconds,
    }
    for title, counts in sections.items():
        yield title
        yield from (f"  {name:<34}{count:>12,}" for name, count in counts.items())
