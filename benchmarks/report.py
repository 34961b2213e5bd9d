"""The results as Markdown tables, and their places in docs/performance.md."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from benchmarks.peers import ALL_OURS, FLOOR, OURS, PEERS
from benchmarks.results import Results
from benchmarks.sections import (
    BILLS,
    CALLS,
    LARGE,
    LEDGER_ROWS,
    ORDERS,
    PLACES,
    REPLICAS,
    RUN_MARKS,
    SDKS,
    SMALL,
    STATE_KILOBYTES,
    STREAMS,
    TRANSACTION_SECONDS,
)
from benchmarks.states import STATE_TYPES
from benchmarks.targets import SCALE_CALLS, TARGETS, cpu_at_scale

Columns = Mapping[str, str]
"""A heading for each figure."""

_TIMES = {"cpu_ms": "Python CPU, ms", "postgres_ms": "Postgres CPU, ms", "wall_ms": "Wall time, ms"}
_COSTS = _TIMES | {"commits": "Commits", "stored_bytes": "Bytes stored", "wal_bytes": "Bytes of WAL"}
_COMPARED: Mapping[str, tuple[str, str, Columns]] = {
    "step": ("a tool step", "serial", {f"step.{name}": title for name, title in _COSTS.items()}),
    "turn": ("a chat turn", "serial", {f"turn.{name}": title for name, title in _COSTS.items()}),
    "concurrent": ("200 sessions", "concurrent", _TIMES | {"peak_mb": "Peak memory, MB"}),
    "sdk": ("30 steps through the OpenAI SDK", "sdk", _TIMES),
    "sdk_long": ("300 steps through the OpenAI SDK", "sdk_long", _TIMES),
    "sdk_anthropic": ("300 steps through the Anthropic SDK", "sdk_anthropic", _TIMES),
}
_STREAMING = {
    "p50_ms": "Median delay, ms",
    "p99_ms": "99th percentile, ms",
    "last_token_ms": "Latest last token, ms",
    "cpu_ms": "Python CPU per token, ms",
    "postgres_ms": "Postgres CPU per token, ms",
}
_BUSY = {"cpu_percent": "Python, % of a core", "postgres_percent": "Postgres, % of a core"}
_STATE_TYPES = {kind: title for kind, (title, _) in STATE_TYPES.items()}
_FIELDS = {
    "small.cpu_ms": "Beside 1 KB, ms",
    "large.cpu_ms": "Beside 1 MB, ms",
    "large.first_ms": "A run's first step beside 1 MB, ms",
}
_CALLS = {
    f"calls{calls}.{side}": f"{calls:,} calls: {_TIMES[side]}"
    for side in ("cpu_ms", "postgres_ms")
    for calls in CALLS
}
_LONG_TASK = {
    f"{place}.{figure}": f"{step}: {title}"
    for figure, title in (("wall_ms", "wall time, ms"), ("cpu_ms", "Python CPU, ms"), ("mb", "memory, MB"))
    for place, step in (("first", "Step 500"), ("last", "Step 5,000"))
} | {"summaries": "Summaries", "refused": "Requests refused"}
_COLD = {
    f"{way}.at{length}_ms": f"`{title}` on {length:,} messages, ms"
    for way, title in (("run", "run"), ("chat", "/chat"))
    for length in (SMALL, LARGE)
}
_LEDGER = {name: _COSTS[name] for name in ("cpu_ms", "postgres_ms", "commits", "wal_bytes")}
_BUDGET = {
    "without.steps": "Steps a second, no budget",
    "with.steps": "Under one budget",
    "spent_percent": "Spent of a budget that runs out, %",
}
_REPLICAS = {"steps_per_second": "Steps a second"} | {
    name: _COSTS[name] for name in ("cpu_ms", "postgres_ms", "commits", "wal_bytes")
}
_SPEND = {"ms": "Wall time, ms", "requests": "The month's requests"}
_MARKED = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- /\2 -->)", re.DOTALL)


def number(value: float) -> str:
    """Three significant digits, or all of the whole ones."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _table(headings: Sequence[str], rows: Iterable[Sequence[str | float]]) -> str:
    cells = [[cell if isinstance(cell, str) else number(cell) for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, ["---"] * len(headings), *cells])


def _by_peer(section: str, columns: Columns, results: Results) -> str:
    def cell(peer: str, figure: str) -> str | float:
        with suppress(KeyError):
            return results.median(section, peer, figure)
        return "not run"

    peers = [peer for peer in PEERS if peer in results.subjects(section)]
    rows = [[PEERS[peer].title, *(cell(peer, figure) for figure in columns)] for peer in peers]
    return _table(["", *columns.values()], rows)


def _targets(results: Results) -> str:
    rows = []
    for target in TARGETS:
        with suppress(KeyError):
            value = target.read(results)
            met = "yes" if target.met(value) else "**no**"
            rows.append([target.title, value, f"{target.relation} {target.bound}", met])
    return _table(["", "Measured", "Target", "Met"], rows)


def _ahead(results: Results) -> str:
    """Every figure on which another agent runtime's median is lower than ours."""
    rows = []
    for title, section, columns in _COMPARED.values():
        others = [peer for peer in results.subjects(section) if peer not in (*ALL_OURS, FLOOR, "dbos")]
        for figure, heading in columns.items():
            ours = results.median(section, OURS, figure)
            shares = {peer: results.median(section, peer, figure) / ours for peer in others}
            if ahead := [
                f"{PEERS[peer].title} ({share:.2f})" for peer, share in shares.items() if share < 0.99
            ]:
                rows.append([f"{heading.partition(',')[0]}, {title}", "; ".join(ahead)])
    return _table(["Figure", "Who is ahead (theirs over ours)"], rows)


def _scale(results: Results) -> str:
    rows = [
        [title, *(cpu_at_scale(results, stored, call) for stored in (SMALL, LARGE))]
        for call, title in SCALE_CALLS.items()
    ]
    return _table(["Python and Postgres CPU, ms", f"{SMALL} sessions", f"{LARGE:,} sessions"], rows)


def _capacity(results: Results) -> str:
    """What the step's cost with the most replicas comes to, on servers that are kept half busy."""
    cost = partial(results.median, "replicas", str(max(REPLICAS)))
    rows = []
    for cores in (2, 8, 32):
        steps = cores / 2 * 1000 / cost("postgres_ms")
        rows.append([cores, steps, steps * cost("commits"), steps * cost("wal_bytes") / 1e6])
    return _table(["Cores", "Steps a second", "Commits a second", "WAL, MB a second"], rows)


def _streaming(results: Results) -> str:
    rows = [
        [runs, *(results.median("streaming", str(runs), figure) for figure in _STREAMING)] for runs in STREAMS
    ]
    return _table(["Runs", *_STREAMING.values()], rows)


def _state(results: Results) -> str:
    rows = [
        [f"{size:,} KB", *(results.median("state", OURS, f"kb{size}.{figure}") for figure in _COSTS)]
        for size in STATE_KILOBYTES
    ]
    return _table(["State", *_COSTS.values()], rows)


def _by_case(section: str, cases: Mapping[str, str], columns: Columns, results: Results) -> str:
    """One trial that measured several cases, each under its own prefix."""
    rows = [
        [title, *(results.median(section, OURS, f"{case}.{figure}") for figure in columns)]
        for case, title in cases.items()
    ]
    return _table(["", *columns.values()], rows)


def _idle(results: Results) -> str:
    columns = _BUSY | {"statements": "Statements a second", "threads": "Threads"}
    rows = [
        [subject, *(results.median("idle", subject, figure) for figure in columns)]
        for subject in results.subjects("idle")
    ]
    return _table(["", *columns.values()], rows)


def _by_subject(section: str, titles: Mapping[str, str], columns: Columns, results: Results) -> str:
    rows = [
        [title, *(results.median(section, subject, figure) for figure in columns)]
        for subject, title in titles.items()
    ]
    return _table(["", *columns.values()], rows)


def _machine(results: Results) -> str:
    """What the sections ran on. They can be run apart, so a fact that differs from the first names its sections."""
    sections_of: dict[str, dict[str, list[str]]] = {}
    for section, stored in results.sections.items():
        for fact, value in stored["machine"].items():
            sections_of.setdefault(fact, {}).setdefault(value, []).append(f"`{section}`")
    lines = []
    for fact, values in sections_of.items():
        first, *others = values
        lines.append(f"- {fact}: {first}.")
        lines += [f"- {fact} for {', '.join(values[other])}: {other}." for other in others]
    load = max((stored["others_busy"] for stored in results.sections.values()), default=0)
    return "\n".join([*lines, f"- Other work on the machine: at most {load:.2f} cores in any section."])


def _places(unit: str) -> Columns:
    return {f"at{place}.wall_ms": f"{unit} {place:,}, ms" for place in PLACES}


TABLES: Mapping[str, Callable[[Results], str]] = {
    "targets": _targets,
    "ahead": _ahead,
    **{name: partial(_by_peer, section, columns) for name, (_, section, columns) in _COMPARED.items()},
    "retained": partial(
        _by_peer, "retained", {"vacuumed_bytes": "After `VACUUM`", "compacted_bytes": "After `VACUUM FULL`"}
    ),
    "length": partial(_by_peer, "length", _places("Step")),
    "replicas": partial(_by_subject, "replicas", {str(count): str(count) for count in REPLICAS}, _REPLICAS),
    "capacity": _capacity,
    "streaming": _streaming,
    "stopping": partial(_by_peer, "stopping", {"median_ms": "Median, ms", "longest_ms": "Slowest, ms"}),
    "transaction": partial(
        _by_case,
        "transaction",
        {"at0": "No transaction open", **{f"at{age}": f"Open for {age} s" for age in TRANSACTION_SECONDS}},
        _BUSY | {"p50_ms": "Median delay, ms"},
    ),
    "bystander": partial(
        _by_case,
        "bystander",
        {"alone": "Alone", "locked": "Beside locked sessions", "backlog": "Beside a backlog"},
        {"median_ms": "Median turn, ms", "longest_ms": "Slowest, ms"},
    ),
    "attributes": partial(
        _by_case,
        "attributes",
        {"none": "Neither", "metadata": "A large `metadata`", "context": "A large `context`"},
        _TIMES | {"wal_bytes": "Bytes of WAL"},
    ),
    "flood": partial(
        _by_peer, "flood", {"added_mb": "Memory added, MB", "largest_row_kb": "Largest row, KB"}
    ),
    "idle": _idle,
    "mailbox": partial(_by_peer, "mailbox", {"statements": "Statements a step"}),
    "sending": partial(_by_peer, "sending", {"p50_ms": "Median, ms", "p99_ms": "99th percentile, ms"}),
    "timers": partial(_by_subject, "timers", {"0": "No timers", str(LARGE): f"{LARGE:,} timers"}, _BUSY),
    "together": partial(
        _by_peer, "together", {"once": "Started once", "first_ms": "The first, ms", "last_ms": "The last, ms"}
    ),
    "scale": _scale,
    "state": _state,
    "fields": partial(_by_subject, "fields", _STATE_TYPES, _FIELDS),
    "call_memory": partial(_by_subject, "call_memory", _STATE_TYPES, {"peak_mb": "Peak memory, MB"}),
    "call_cpu": partial(_by_subject, "call_cpu", {order: order.title() for order in ORDERS}, _CALLS),
    "turns": partial(_by_peer, "turns", _places("Turn") | {"added_mb": "Memory added, MB"}),
    "memory": partial(_by_peer, "memory", {f"at{mark}.mb": f"{mark:,} runs, MB" for mark in RUN_MARKS}),
    "ledger": partial(_by_case, "ledger", {"with": "With the ledger", "without": "Without"}, _LEDGER),
    "budget": partial(_by_peer, "budget", _BUDGET),
    "spend": partial(_by_subject, "spend", {str(rows): f"{rows:,} rows" for rows in LEDGER_ROWS}, _SPEND),
    "long_task": partial(_by_subject, "long_task", SDKS, _LONG_TASK),
    "cold": partial(_by_subject, "cold", SDKS, _COLD),
    "attachments": partial(
        _by_subject,
        "attachments",
        SDKS,
        {"before_mb": "Before, MB", "after_mb": "After, MB", "peak_mb": "Peak, MB"},
    ),
    "bills": partial(
        _by_subject,
        "bills",
        {subject: subject for subject in BILLS},
        {"input": "Input tokens", "cached_percent": "Read from the cache, %", "dollars": "Bill, $"},
    ),
    "machine": _machine,
}


def tables(results: Results) -> dict[str, str]:
    """The tables whose sections have been measured."""
    made = {}
    for name, make in TABLES.items():
        with suppress(KeyError):
            made[name] = make(results)
    return made


def fill(page: str, results: Results) -> str:
    """Put each table between its `<!-- name -->` and `<!-- /name -->`."""
    made = tables(results)
    return _MARKED.sub(lambda found: f"{found[1]}\n{made.get(found[2], 'Not measured.')}\n\n{found[3]}", page)
