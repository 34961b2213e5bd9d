"""What is measured, at which sizes, and in which order."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from benchmarks.meter import Figures
from benchmarks.peers import ALL_OURS, FASTEST, FLOOR, OURS, PEERS, RIVALS
from benchmarks.states import RECORDS, STATE_TYPES
from benchmarks.trial import run_trial
from helix_dbos.testing.databases import temporary_database

Trials = Iterator[tuple[str, Figures]]
"""Each trial's subject, such as a peer, and its figures."""

SMALL, LARGE = 100, 100_000
STATE_KILOBYTES = [1, 100, 1000]
CALLS = [200, 2000]
ORDERS = ("parallel", "sequential")
STREAMS = [50, 100, 200]
REPLICAS = [1, 2, 4]
PLACES = [10, 400, 1000]
RUN_MARKS = [5000, 10_000, 15_000, 20_000]
TRANSACTION_SECONDS = [36, 300]
IDLE_REPLICAS = {
    "2 agents": {"agents": 2, "queues": False},
    "6 agents": {"agents": 6, "queues": False},
    "400 agents": {"agents": 400, "queues": False},
    "400 agents with `QueueLimits`": {"agents": 400, "queues": True},
}
TIMERS_TOGETHER = 1000
SDKS = {"anthropic": "Anthropic", "openai": "OpenAI"}
LONG_TASK = 5000
BILLS = {
    f"{SDKS[sdk]}: {title}": {"sdk": sdk, "runtime": runtime, "caching": caching}
    for sdk, title, runtime, caching in [
        ("anthropic", "helix-dbos", "helix", False),
        ("anthropic", "LangGraph", "langgraph", False),
        ("anthropic", "LangGraph, with its caching middleware", "langgraph", True),
        ("anthropic", "Pydantic AI", "pydantic-ai", False),
        ("anthropic", "Pydantic AI, with `cache`", "pydantic-ai", True),
        ("openai", "helix-dbos", "helix", False),
        ("openai", "LangGraph", "langgraph", False),
        ("openai", "Pydantic AI", "pydantic-ai", False),
    ]
}
LEDGER_ROWS = [10_000, 1_000_000]
IDLE_READERS = "1,000 waiting readers"


@dataclass(frozen=True)
class Lab:
    """A server, a migrated database on it to copy, and what a run has asked for."""

    server_url: str
    template_url: str
    rounds: int
    peers: Sequence[str]

    @property
    def few_rounds(self) -> int:
        return min(self.rounds, 3)

    def trial(self, workload: str, **options: Any) -> Figures:
        ours = options.get("peer", OURS) in ALL_OURS
        with temporary_database(self.server_url, copy_of=self.template_url if ours else None) as url:
            return run_trial(workload, url, **options)

    def compare(
        self, workload: str, among: Sequence[str], rounds: int | None = None, **options: Any
    ) -> Trials:
        """Each round runs every peer once, and begins one peer further on."""
        peers = [peer for peer in among if peer in self.peers]
        for number in range(rounds or self.rounds):
            for place in range(len(peers)):
                peer = peers[(number + place) % len(peers)]
                yield peer, self.trial(workload, peer=peer, **options)

    def repeat(self, workload: str, rounds: int | None = None, **options: Any) -> Trials:
        for _ in range(rounds or self.rounds):
            yield OURS, self.trial(workload, **options)


def _length(lab: Lab) -> Trials:
    yield from lab.repeat("workloads:long_turn", peer=OURS, places=PLACES)
    yield from lab.compare("workloads:long_turn", [FASTEST], 1, places=PLACES[:-1])


def _through_sdk(peers: Sequence[str], lab: Lab, **options: Any) -> Trials:
    return lab.compare("workloads:through_sdk", peers, **options)


def _replicas(lab: Lab) -> Trials:
    for _ in range(lab.few_rounds):
        for count in REPLICAS:
            yield str(count), lab.trial("replicas:throughput", replicas=count, sessions=200, steps=20)


def _streaming(lab: Lab) -> Trials:
    for _ in range(lab.rounds):
        for runs in STREAMS:
            yield str(runs), lab.trial("streaming:streams", runs=runs, seconds=5, spread=1)


def _scale(lab: Lab) -> Trials:
    with ExitStack() as stack:
        fresh = partial(temporary_database, lab.server_url, copy_of=lab.template_url)
        urls = {stored: stack.enter_context(fresh()) for stored in (SMALL, LARGE)}
        for stored, url in urls.items():
            run_trial("seed:seed", url, stored=stored, paused=stored // 10)
        for _ in range(lab.few_rounds):
            for stored, url in urls.items():
                yield str(stored), run_trial("scale:calls", url, stored=stored, count=80, idle_seconds=2)


def _idle(lab: Lab) -> Trials:
    for subject, options in IDLE_REPLICAS.items():
        yield subject, lab.trial("idle:replica", seconds=10, **options)
    yield IDLE_READERS, lab.trial("idle:readers", count=1000, seconds=10)


def _timers(lab: Lab) -> Trials:
    for _ in range(lab.few_rounds):
        for timers in (0, LARGE):
            yield str(timers), lab.trial("mail:waiting_timers", timers=timers, seconds=10)


def _fields(lab: Lab) -> Trials:
    for _ in range(lab.few_rounds):
        for kind in STATE_TYPES:
            yield kind, lab.trial("states:small_change", kind=kind, records=RECORDS, steps=60)


def _readers(lab: Lab) -> Trials:
    for kind in STATE_TYPES:
        yield kind, lab.trial("states:many_readers", kind=kind, records=RECORDS, calls=CALLS[0])


def _writers(lab: Lab) -> Trials:
    for _ in range(lab.few_rounds):
        for order in ORDERS:
            yield order, lab.trial("states:many_writers", sequential=order == "sequential", counts=CALLS)


def _each_sdk(workload: str, lab: Lab, **options: Any) -> Trials:
    for sdk in SDKS:
        yield sdk, lab.trial(workload, sdk=sdk, **options)


def _bills(lab: Lab) -> Trials:
    for subject, options in BILLS.items():
        yield subject, lab.trial("bills:bill", steps=200, **options)


def _spend(lab: Lab) -> Trials:
    for _ in range(lab.few_rounds):
        for rows in LEDGER_ROWS:
            yield str(rows), lab.trial("money:one_month", rows=rows, own=5000, calls=200)


SECTIONS: dict[str, Callable[[Lab], Trials]] = {
    "serial": lambda lab: lab.compare("workloads:serial", list(PEERS), 3 * lab.rounds, steps=100, turns=100),
    "concurrent": lambda lab: lab.compare(
        "workloads:concurrent", [OURS, *RIVALS, FLOOR], sessions=200, steps=5
    ),
    "retained": lambda lab: lab.compare("workloads:retained", [OURS, FLOOR], 1, steps=1000),
    "length": _length,
    "sdk": partial(_through_sdk, [OURS, FASTEST, "pydantic-ai", "openai-agents"], sdk="openai", steps=30),
    "sdk_long": partial(_through_sdk, [OURS, FASTEST], sdk="openai", steps=300),
    "sdk_anthropic": partial(_through_sdk, [OURS, FASTEST], sdk="anthropic", steps=300),
    "replicas": _replicas,
    "streaming": _streaming,
    "transaction": lambda lab: lab.repeat(
        "neighbours:beside_transaction", 1, runs=100, seconds=TRANSACTION_SECONDS, reply_seconds=10
    ),
    "bystander": lambda lab: lab.repeat("neighbours:bystander", 1, locked=12, backlog=5000, turns=100),
    "attributes": lambda lab: lab.repeat("neighbours:large_attributes", 1, numbers=1_000_000, turns=20),
    "flood": lambda lab: lab.repeat("neighbours:flood", 1, events=100_000, readers=30, seconds=3),
    "idle": _idle,
    "mailbox": lambda lab: lab.repeat("mail:step_statements", 1, steps=100),
    "sending": lambda lab: lab.repeat("mail:latency", 1, messages=200),
    "timers": _timers,
    "together": lambda lab: lab.repeat("mail:timers_together", 1, timers=TIMERS_TOGETHER, lead_seconds=15),
    "stopping": lambda lab: lab.repeat("stopping:stops", 1, runs=40),
    "scale": _scale,
    "state": lambda lab: lab.repeat(
        "growth:large_states", lab.few_rounds, kilobytes=STATE_KILOBYTES, steps=30
    ),
    "fields": _fields,
    "call_memory": _readers,
    "call_cpu": _writers,
    "turns": lambda lab: lab.repeat("growth:long_session", lab.few_rounds, places=PLACES),
    "long_task": partial(_each_sdk, "context:long_task", steps=LONG_TASK, large_every=500),
    "cold": partial(_each_sdk, "context:cold_turns", lengths=[SMALL, LARGE], turns=15),
    "attachments": partial(_each_sdk, "context:attachments", count=20),
    "bills": _bills,
    "ledger": lambda lab: lab.repeat("money:ledger_step", steps=100, pairs=12),
    "budget": lambda lab: lab.repeat(
        "money:one_budget", lab.few_rounds, runs=200, replicas=3, steps=10, pairs=2
    ),
    "spend": _spend,
    "memory": lambda lab: lab.repeat("growth:many_runs", 1, marks=RUN_MARKS),
}
