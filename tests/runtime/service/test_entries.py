"""Entries that meet another writer."""

import psycopg
import pytest

from helix_dbos import Agent, AgentAlreadyRunningError, NotFoundError, ProviderError, RunStartRejectedError
from helix_dbos.store import loading
from helix_dbos.testing import Reply, ScriptedModel


async def test_a_repeated_key_does_not_wait_for_a_locked_session(serve, url):
    helix = await serve(Agent("agent", model=ScriptedModel(lambda messages: Reply("ok"))))
    first = await helix.run("agent", "go", session_id="s", idempotency_key="k")
    async with await psycopg.AsyncConnection.connect(url) as connection:
        await connection.execute("SELECT FROM helix.agent_sessions FOR UPDATE")
        assert (await helix.start("agent", "go", session_id="s", idempotency_key="k")).run_id == first.run_id


@pytest.fixture
async def failed(serve):
    """A `Helix` whose session `s` has failed at its first request."""
    failures = [ProviderError("No.", code="provider_rejected")]

    def script(messages):
        if failures:
            raise failures.pop()
        return Reply("ok")

    helix = await serve(Agent("agent", model=ScriptedModel(script)))
    assert (await helix.run("agent", "go", session_id="s")).status == "failed"
    return helix


@pytest.fixture
def before_checkpoints_are_read(monkeypatch):
    """Rivals that act, each once, after an entry has loaded its session."""
    rivals, read = [], loading.live_checkpoints

    async def after_a_rival(*arguments):
        if rivals:
            await rivals.pop()()
        return await read(*arguments)

    monkeypatch.setattr(loading, "live_checkpoints", after_a_rival)
    return rivals


async def test_a_retry_that_another_overtakes_is_refused(failed, before_checkpoints_are_read):
    before_checkpoints_are_read.append(lambda: failed.retry("s"))
    with pytest.raises((AgentAlreadyRunningError, RunStartRejectedError)):
        await failed.retry("s")
    assert (await failed.result("s")).text == "ok"


async def test_a_retry_that_its_own_repeat_overtakes_gets_that_run(failed, before_checkpoints_are_read):
    before_checkpoints_are_read.append(lambda: failed.retry("s", idempotency_key="k"))
    run = await failed.retry("s", idempotency_key="k")
    assert [each.run_id for each in await failed.runs("s") if each.entry == "retry"] == [run.run_id]


async def test_a_retry_of_a_session_that_is_deleted_meanwhile_finds_none(failed, before_checkpoints_are_read):
    before_checkpoints_are_read.append(lambda: failed.delete("s"))
    with pytest.raises(NotFoundError):
        await failed.retry("s")
