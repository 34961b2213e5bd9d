"""The benchmarks still run, at tiny sizes, and the published page is what their results make."""

import json
import os
import sys

import pytest

from benchmarks import (
    bills,
    context,
    growth,
    idle,
    mail,
    money,
    neighbours,
    replicas,
    report,
    states,
    stopping,
    streaming,
    workloads,
)
from benchmarks.__main__ import CHART, PAGE, PUBLISHED
from benchmarks.chart import chart
from benchmarks.peers import ALL_OURS, FASTEST, OURS
from benchmarks.results import Results
from benchmarks.trial import run_trial

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="The benchmarks read Linux's /proc.")


@pytest.fixture(autouse=True)
def _no_wait_for_quiet(monkeypatch):
    """Other tests may be committing on the same server."""

    async def settle(self):
        pass

    monkeypatch.setattr("benchmarks.meter.Meter.settle", settle)


@on_linux
@pytest.mark.parametrize("peer", ALL_OURS)
async def test_steps_and_turns_are_measured(helix_database_url, peer):
    figures = await workloads.serial(helix_database_url, peer=peer, steps=12, turns=3)
    assert figures["step.commits"] >= 2
    assert min(figures["step.stored_bytes"], figures["step.wal_bytes"]) > 1024
    assert min(figures["turn.cpu_ms"], figures["turn.postgres_ms"]) > 0


@on_linux
@pytest.mark.parametrize("sdk", ["anthropic", "openai"])
async def test_steps_are_measured_through_each_sdk(helix_database_url, monkeypatch, sdk):
    monkeypatch.setattr("os.environ", os.environ | {"no_proxy": "127.0.0.1"})
    figures = await workloads.through_sdk(helix_database_url, peer=OURS, sdk=sdk, steps=3)
    assert figures["commits"] >= 2


@on_linux
async def test_replicas_share_the_sessions_whose_throughput_is_measured(helix_database_url, sql):
    figures = await replicas.throughput(helix_database_url, replicas=2, sessions=4, steps=1)
    assert min(figures["steps_per_second"], figures["cpu_ms"]) > 0
    finished = sql(
        "SELECT id FROM helix.agent_sessions WHERE status = 'completed' AND id !~ 'warm' ORDER BY id"
    )
    assert finished == [("0-0",), ("0-1",), ("1-0",), ("1-1",)]


@on_linux
async def test_every_streamed_token_reaches_the_reader(helix_database_url):
    figures = await streaming.streams(helix_database_url, runs=3, seconds=0.2, spread=0)
    assert figures["tokens"] == 30
    assert 0 < figures["p50_ms"] <= figures["p99_ms"]


@on_linux
async def test_a_step_is_measured_with_and_without_the_ledger(helix_database_url, sql):
    figures = await money.ledger_step(helix_database_url, steps=3, pairs=1)
    assert min(figures["with.cpu_ms"], figures["without.cpu_ms"]) > 0
    assert sql("SELECT count(*) FROM helix.agent_ledger") == [
        (8,)
    ]  # The warm-up and one turn, of four replies.


async def test_runs_are_measured_under_a_budget(helix_database_url):
    figures = await money.one_budget(helix_database_url, runs=4, replicas=1, steps=9, pairs=1)
    assert min(figures["with.steps"], figures["without.steps"]) > 0
    assert 80 < figures["spent_percent"] < 120


async def test_spend_is_timed_on_one_tenants_month(helix_database_url):
    figures = await money.one_month(helix_database_url, rows=730, own=365, calls=1)
    assert figures["requests"] == 31


async def test_stops_are_timed_in_a_model_and_in_a_tool(helix_database_url):
    figures = await stopping.stops(helix_database_url, runs=2)
    assert 0 < figures["median_ms"] <= figures["longest_ms"]


@on_linux
async def test_a_large_state_is_not_stored_again_by_each_step(helix_database_url):
    figures = await growth.large_states(helix_database_url, kilobytes=[200], steps=20)
    assert 0 < figures["kb200.stored_bytes"] < 200_000 / 2


@pytest.mark.parametrize("kind", states.STATE_TYPES)
async def test_a_small_change_is_measured_beside_each_type_of_field(helix_database_url, kind):
    figures = await states.small_change(helix_database_url, kind=kind, records=100, steps=3)
    assert figures.keys() == {f"{size}.{ms}" for size in ("small", "large") for ms in ("first_ms", "cpu_ms")}
    assert min(figures.values()) > 0


@on_linux
async def test_the_memory_of_many_readers_is_measured(helix_database_url):
    assert (await states.many_readers(helix_database_url, kind="models", records=100, calls=3))["peak_mb"] > 0


@on_linux
@pytest.mark.parametrize("sequential", [False, True])
async def test_the_cpu_of_many_writers_is_measured(helix_database_url, sequential):
    figures = await states.many_writers(helix_database_url, sequential=sequential, counts=[2, 5])
    assert min(figures["calls2.cpu_ms"], figures["calls5.cpu_ms"]) > 0


async def test_mail_is_timed_from_another_process_and_timers_are_counted(
    helix_database_url, lab_database_url
):
    assert (await mail.step_statements(helix_database_url, steps=3))["statements"] == 2
    assert (await mail.latency(helix_database_url, messages=2))["p50_ms"] > 0
    assert (await mail.timers_together(lab_database_url, timers=3, lead_seconds=0))["once"] == 3


@on_linux
async def test_a_replica_is_measured_beside_waiting_timers(helix_database_url, sql):
    assert (await mail.waiting_timers(helix_database_url, timers=5, seconds=0.3))["cpu_percent"] > 0
    assert sql("SELECT count(DISTINCT session) FROM helix.agent_mail WHERE body IS NOT NULL") == [(5,)]


@on_linux
async def test_streaming_is_measured_with_and_without_an_open_transaction(helix_database_url):
    figures = await neighbours.beside_transaction(helix_database_url, runs=2, seconds=[1], reply_seconds=2)
    assert figures.keys() >= {"at0.postgres_percent", "at1.postgres_percent", "at1.p50_ms"}
    assert min(figures.values()) > 0


async def test_a_bystander_is_timed_beside_locks_and_beside_a_backlog(helix_database_url):
    figures = await neighbours.bystander(helix_database_url, locked=2, backlog=50, turns=2)
    for case in ("alone", "locked", "backlog"):
        assert 0 < figures[f"{case}.median_ms"] <= figures[f"{case}.longest_ms"]


@on_linux
async def test_turns_are_measured_with_large_attributes(helix_database_url):
    figures = await neighbours.large_attributes(helix_database_url, numbers=1000, turns=2)
    assert min(figures[f"{case}.wal_bytes"] for case in ("none", "metadata", "context")) > 0


@on_linux
async def test_a_flood_is_measured_beside_stalled_readers(helix_database_url):
    figures = await neighbours.flood(helix_database_url, events=2000, readers=2, seconds=0)
    assert 30 < figures["largest_row_kb"] < 70


@on_linux
async def test_a_replica_and_its_readers_are_measured_at_rest(helix_database_url):
    replica = await idle.replica(helix_database_url, agents=2, queues=True, seconds=1)
    readers = await idle.readers(helix_database_url, count=3, seconds=1)
    assert min(replica["statements"], replica["threads"], readers["statements"]) > 0


@on_linux
@pytest.mark.parametrize("sdk", ["anthropic", "openai"])
async def test_long_sessions_are_measured_through_each_sdk(
    helix_database_url, lab_database_url, monkeypatch, sdk
):
    monkeypatch.setattr(
        "os.environ", os.environ | {"no_proxy": "127.0.0.1"}
    )  # The trials point the SDKs at a server.
    monkeypatch.setattr(context, "SMALL_WINDOW", 4000)
    task = await context.long_task(helix_database_url, sdk=sdk, steps=60, large_every=60)
    assert task["summaries"] > 0 == task["refused"]
    assert (await context.attachments(helix_database_url, sdk=sdk, count=1))["after_mb"] > 0
    assert len(await context.cold_turns(lab_database_url, sdk=sdk, lengths=[20], turns=1)) == 2
    bill = await bills.bill(helix_database_url, runtime="helix", sdk=sdk, steps=30, caching=False)
    assert 85 < bill["cached_percent"] < 100 and bill["dollars"] > 0


@on_linux
def test_a_trial_runs_in_its_own_process(helix_database_url):
    assert run_trial("growth:many_runs", helix_database_url, marks=[2, 4]).keys() == {"at2.mb", "at4.mb"}


def test_a_section_replaces_only_itself_and_is_judged_by_its_medians(tmp_path):
    path, facts = tmp_path / "results.json", {"machine": {}, "others_busy": 0}
    Results(path).store("serial", {OURS: [{"step.cpu_ms": 100}]}, **facts)
    Results(path).store("streaming", {"200": [{"p99_ms": 101}]}, **facts)
    rounds = {OURS: [{"step.cpu_ms": ms} for ms in (1, 2, 90)], FASTEST: [{"step.cpu_ms": 5}]}
    Results(path).store("serial", rounds, **facts)
    assert list(json.loads(path.read_text())) == ["serial", "streaming"]
    page = report.fill("Kept.\n<!-- targets -->\nold\n<!-- /targets -->\n", Results(path))
    assert "| 0.4 | at most 0.45 | yes |" in page
    assert "| 101 | at most 100 | **no** |" in page
    assert page.startswith("Kept.") and "old" not in page


def test_sections_that_ran_on_another_machine_are_named(tmp_path):
    results = Results(tmp_path / "results.json")
    for section, hardware in {"serial": "old", "cold": "new", "sdk": "old", "idle": "new"}.items():
        results.store(section, {}, machine={"Hardware": hardware, "System": "Linux"}, others_busy=0)
    page = report.fill("<!-- machine -->\nold\n<!-- /machine -->\n", results)
    assert "- Hardware: old.\n- Hardware for `cold`, `idle`: new.\n- System: Linux.\n- Other work" in page


def test_the_page_and_the_chart_show_the_published_results():
    results, page = Results(PUBLISHED), PAGE.read_text()
    assert [name for name in report.TABLES if f"<!-- {name} -->" not in page] == []
    assert page == report.fill(page, results)
    assert CHART.read_text() == chart(results)
