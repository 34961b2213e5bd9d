"""What helix-dbos aims at, and whether the results reach it."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from benchmarks.peers import CHAT, FASTEST, FLOOR, KEYED, OURS, RIVALS
from benchmarks.results import Results
from benchmarks.sections import (
    CALLS,
    IDLE_READERS,
    LARGE,
    LEDGER_ROWS,
    ORDERS,
    RUN_MARKS,
    SDKS,
    SMALL,
    STREAMS,
    TIMERS_TOGETHER,
)
from benchmarks.states import STATE_TYPES

Reading = Callable[[Results], float]

_RELATIONS = {"at most": operator.le, "at least": operator.ge, "under": operator.lt}


@dataclass(frozen=True)
class Target:
    title: str
    read: Reading
    relation: str
    bound: float

    def met(self, value: float) -> bool:
        return _RELATIONS[self.relation](value, self.bound)


def _streaming(figure: str) -> Reading:
    return lambda results: results.median("streaming", str(max(STREAMS)), figure)


def _against(section: str, figure: str, *peers: str, ours: str = OURS) -> Reading:
    """Ours over the least of these peers'."""
    return lambda r: r.median(section, ours, figure) / min(r.median(section, peer, figure) for peer in peers)


def _within(section: str, figure: str, base: str) -> Reading:
    return lambda r: r.median(section, OURS, figure) / r.median(section, OURS, base)


def cpu_at_scale(results: Results, stored: int, call: str) -> float:
    return sum(results.median("scale", str(stored), f"{call}.{side}") for side in ("cpu_ms", "postgres_ms"))


def _scaling(call: str) -> Reading:
    return lambda results: cpu_at_scale(results, LARGE, call) / cpu_at_scale(results, SMALL, call)


def _idle(subject: str, *figures: str) -> Reading:
    return lambda results: sum(results.median("idle", subject, figure) for figure in figures)


def _idle_growth(results: Results) -> float:
    few, many = (_idle(subject, "cpu_percent", "postgres_percent") for subject in ("2 agents", "400 agents"))
    return many(results) / few(results)


def _ours(section: str, figure: str) -> Reading:
    return lambda results: results.median(section, OURS, figure)


def _beside_timers(results: Results) -> float:
    none, many = (
        sum(results.median("timers", str(timers), figure) for figure in ("cpu_percent", "postgres_percent"))
        for timers in (0, LARGE)
    )
    return many / none


def _worst(section: str, subjects: Iterable[str], figure: str, base: str | None = None) -> Reading:
    """The highest of these subjects' figures, each over its own `base` if there is one."""
    return lambda r: max(
        r.median(section, subject, figure) / (r.median(section, subject, base) if base else 1)
        for subject in subjects
    )


SCALE_CALLS = {
    "entry": "An entry",
    "snapshot": "A snapshot",
    "lists": "Five lists",
    "sweep": "A second of sweeping",
}


def _ledger_commits(results: Results) -> float:
    """Heartbeats are counted too, and fall into either kind of turn by chance."""
    further = results.median("ledger", OURS, "with.commits") - results.median(
        "ledger", OURS, "without.commits"
    )
    return max(0, round(further, 1))


TARGETS = [
    *(
        Target(
            f"Python CPU per step {how}, over LangGraph delta's",
            _against(section, "cpu_ms", FASTEST),
            "at most",
            bound,
        )
        for section, how, bound in (
            ("sdk", "through the OpenAI SDK, in 30 steps", 0.8),
            ("sdk_long", "through the OpenAI SDK, in 300 steps", 0.6),
            ("sdk_anthropic", "through the Anthropic SDK, in 300 steps", 0.6),
        )
    ),
    Target(
        "Python CPU per step on the fake model, over LangGraph delta's",
        _against("serial", "step.cpu_ms", FASTEST),
        "at most",
        0.45,
    ),
    *(
        Target(
            f"Python CPU per chat turn{how}, over LangGraph delta's",
            _against("serial", "turn.cpu_ms", FASTEST, ours=ours),
            "at most",
            0.55,
        )
        for ours, how in ((OURS, ""), (KEYED, " with an idempotency key"), (CHAT, " through `/chat`"))
    ),
    Target(
        "Steps a second in 200 sessions, over LangGraph delta's",
        _against("concurrent", "steps_per_second", FASTEST),
        "at least",
        2,
    ),
    Target(
        "Postgres CPU in 200 sessions, over LangGraph delta's",
        _against("concurrent", "postgres_ms", FASTEST),
        "at most",
        1.25,
    ),
    Target(
        "Peak memory in 200 sessions, over LangGraph delta's",
        _against("concurrent", "peak_mb", FASTEST),
        "at most",
        1,
    ),
    Target(
        "Bytes per step, over LangGraph delta's",
        _against("serial", "step.stored_bytes", FASTEST),
        "at most",
        0.35,
    ),
    Target(
        "Bytes per step after retention and `VACUUM FULL`, over the floor's",
        _against("retained", "compacted_bytes", FLOOR),
        "at most",
        2,
    ),
    Target("Step 400, over step 10", _within("length", "at400.wall_ms", "at10.wall_ms"), "at most", 1.1),
    Target("Step 1,000, over step 10", _within("length", "at1000.wall_ms", "at10.wall_ms"), "at most", 1.1),
    Target(
        "Wall time per step, over the best durable peer's",
        _against("serial", "step.wall_ms", *RIVALS),
        "under",
        1,
    ),
    Target(
        "Wall time per turn, over the best durable peer's",
        _against("serial", "turn.wall_ms", *RIVALS),
        "under",
        1,
    ),
    Target(
        "Wall time of 200 sessions, over the best durable peer's",
        _against("concurrent", "wall_ms", *RIVALS),
        "under",
        1,
    ),
    Target(
        "A token's delay at the 99th percentile with 200 runs, in ms", _streaming("p99_ms"), "at most", 100
    ),
    Target("Commits per token", _streaming("commits"), "under", 0.05),
    Target(
        "The slowest interrupt from another replica, in ms",
        _ours("stopping", "longest_ms"),
        "at most",
        1000,
    ),
    *(
        Target(f"{title} among {LARGE:,} sessions, over among {SMALL}", _scaling(call), "at most", 1.5)
        for call, title in SCALE_CALLS.items()
    ),
    Target(
        "A step on a 1 MB state, over on 100 KB",
        _within("state", "kb1000.wall_ms", "kb100.wall_ms"),
        "at most",
        10,
    ),
    Target(
        "Postgres CPU for streaming beside a five-minute transaction, over without one",
        _within("transaction", "at300.postgres_percent", "at0.postgres_percent"),
        "at most",
        2,
    ),
    Target(
        "A turn beside 12 locked sessions, over alone",
        _within("bystander", "locked.median_ms", "alone.median_ms"),
        "at most",
        2,
    ),
    Target(
        "A turn beside a 5,000-run backlog, over alone",
        _within("bystander", "backlog.median_ms", "alone.median_ms"),
        "at most",
        2,
    ),
    Target("An idle replica's CPU with 400 agents, over with 2", _idle_growth, "at most", 2),
    Target("An idle replica's statements a second", _idle("6 agents", "statements"), "at most", 10),
    Target(
        "Python CPU for 1,000 waiting readers, in % of a core",
        _idle(IDLE_READERS, "cpu_percent"),
        "at most",
        3.7,
    ),
    Target("Postgres CPU for them, in % of a core", _idle(IDLE_READERS, "postgres_percent"), "at most", 2.6),
    Target(
        "CPU of a step beside a 1 MB field, over beside 1 KB, for the worst state type",
        _worst("fields", STATE_TYPES, "large.cpu_ms", "small.cpu_ms"),
        "at most",
        10,
    ),
    Target(
        f"Peak MB when {CALLS[0]} calls read a 1 MB state, for the worst state type",
        _worst("call_memory", STATE_TYPES, "peak_mb"),
        "under",
        300,
    ),
    Target(
        f"CPU of {CALLS[1]:,} calls that write the state, over that of {CALLS[0]}",
        _worst("call_cpu", ORDERS, f"calls{CALLS[1]}.cpu_ms", f"calls{CALLS[0]}.cpu_ms"),
        "at most",
        12,
    ),
    Target("Statements of a step with an empty mailbox", _ours("mailbox", "statements"), "at most", 2),
    Target(
        "From `send` to the model at the 99th percentile, in ms", _ours("sending", "p99_ms"), "at most", 300
    ),
    Target(f"An idle replica's CPU with {LARGE:,} timers, over with none", _beside_timers, "at most", 1.5),
    Target(
        f"Of {TIMERS_TOGETHER:,} timers due together, those that start once",
        _ours("together", "once"),
        "at least",
        TIMERS_TOGETHER,
    ),
    Target(
        "Step 5,000 in a 32,000-token window, over step 500, for the worse SDK",
        _worst("long_task", SDKS, "last.wall_ms", "first.wall_ms"),
        "at most",
        1.1,
    ),
    Target("Memory then, over at step 500", _worst("long_task", SDKS, "last.mb", "first.mb"), "at most", 1.1),
    Target(
        "Input tokens read from the cache over 200 steps, in %",
        lambda results: min(
            results.median("bills", f"{sdk}: helix-dbos", "cached_percent") for sdk in SDKS.values()
        ),
        "at least",
        90,
    ),
    *(
        Target(
            f"A cold turn {how} on {LARGE:,} messages, over on {SMALL}",
            _worst("cold", SDKS, f"{way}.at{LARGE}_ms", f"{way}.at{SMALL}_ms"),
            "at most",
            1.5,
        )
        for way, how in (("run", "by `run`"), ("chat", "through `/chat`"))
    ),
    Target(
        "Memory after twenty 5 MB attachments, in MB", _worst("attachments", SDKS, "after_mb"), "under", 200
    ),
    Target(
        "CPU of a step with the ledger, over without",
        _within("ledger", "with.cpu_ms", "without.cpu_ms"),
        "at most",
        1.05,
    ),
    Target("Further commits a step for it", _ledger_commits, "at most", 0),
    Target(
        "Steps a second of 200 runs under one budget, over under none",
        _within("budget", "with.steps", "without.steps"),
        "at least",
        0.8,
    ),
    Target(
        "How far their spending ends from a budget that runs out, at worst, in %",
        lambda results: max(
            abs(percent - 100) for percent in results.rounds("budget", OURS, "spent_percent")
        ),
        "at most",
        5,
    ),
    Target(
        f"`spend` for a tenant's month among {LEDGER_ROWS[1]:,} rows, over among {LEDGER_ROWS[0]:,}",
        lambda results: (
            results.median("spend", str(LEDGER_ROWS[1]), "ms")
            / results.median("spend", str(LEDGER_ROWS[0]), "ms")
        ),
        "at most",
        2,
    ),
    Target("Turn 1,000, over turn 10", _within("turns", "at1000.wall_ms", "at10.wall_ms"), "at most", 1.5),
    Target(
        f"Memory after {RUN_MARKS[-1]:,} runs, over after {RUN_MARKS[0]:,}",
        _within("memory", f"at{RUN_MARKS[-1]}.mb", f"at{RUN_MARKS[0]}.mb"),
        "at most",
        1.05,
    ),
]
