"""What an operator would alert on."""

import opentelemetry.metrics
import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from helix_dbos import CommitOutcomeUnknownError, Helix
from tests.support.deployments import FAST, agents, app, hanging
from tests.support.operating import echo
from tests.support.waiting import eventually


@pytest.fixture
def measured(monkeypatch):
    """Gives the latest point of a metric that has these attribute values. A process can set a provider only once."""
    reader, latest = InMemoryMetricReader(), {}
    provider = MeterProvider(metric_readers=[reader])
    monkeypatch.setattr(opentelemetry.metrics, "get_meter_provider", lambda: provider)

    def measured(name, *values):
        data = reader.get_metrics_data()
        for resource in data.resource_metrics if data else ():
            for metric in resource.scope_metrics[0].metrics:
                latest.update(
                    {(metric.name, frozenset(p.attributes.values())): p for p in metric.data.data_points}
                )
        return latest.get((name, frozenset(values)))

    yield measured
    provider.shutdown()


async def test_runs_the_backlog_and_pool_waits(measured, web, serve):
    for _ in range(3):
        await web.start("unknown", "go")
    helix = await serve(echo())
    await helix.run("echo", "hi")
    await helix.abort((await helix.sessions(agent="unknown")).items[0].session_id)

    await eventually(lambda: (point := measured("helix.backlog.runs", "unknown")) and point.value == 2)
    assert measured("helix.backlog.age", "unknown").value > 0 == measured("helix.backlog.runs", "echo").value
    assert measured("helix.runs.ended", "echo", "completed").value == 1
    assert measured("helix.runs.ended", "unknown", "failed", "framework_cancelled").value == 1
    assert measured("helix.runs.active", "echo").value == 0
    assert measured("helix.pool.wait", "store").count > 0


async def test_a_takeover_and_the_call_that_it_left_unknown(measured, replicas, url, web):
    victim = await replicas.start(app, url, only=["mailer"], env=hanging("mail"))
    run = await web.start("mailer", "go")
    await replicas.ledger.wait("mail")
    victim.kill()
    async with Helix(url, agents=[agent for agent in agents(1, 1) if agent.name == "mailer"], **FAST):
        await run.result(60)
    assert measured("helix.runs.takeovers", "mailer").value == 1
    assert measured("helix.outcomes.unknown", "tool", "mailer").value == 1


async def test_a_commit_that_cannot_be_read_back(measured, proxy):
    async with Helix(proxy.url, worker=False) as web:
        proxy.drop_reply(proxy.COMMIT)
        proxy.cut(b"agent_read_back", times=None)
        with pytest.raises(CommitOutcomeUnknownError):
            await web.start("echo", "hi")
    assert measured("helix.outcomes.unknown", "commit", "echo").value >= 1
