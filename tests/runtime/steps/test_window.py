"""A run that has only its current turn in memory finds the rest of its history through the stored facts."""

import pytest

from helix_dbos import Agent
from helix_dbos.store import loading
from helix_dbos.testing import Call, Reply, ScriptedModel
from tests.runtime.features.test_companions import Office, notices, spawn, verb
from tests.support.agents import forget, history
from tests.support.scripts import plan, results


@pytest.fixture(autouse=True)
def only_the_turn(monkeypatch):
    monkeypatch.setattr(loading, "FOR_A_RUN", "turn")


async def test_a_call_id_from_before_the_window_is_not_used_again(serve):
    model = ScriptedModel(
        lambda messages: Reply("done" if messages[-1].role == "tool" else "", calls(messages))
    )

    def calls(messages):
        return [] if messages[-1].role == "tool" else [Call("missing", id="same")]

    helix = await serve(Agent("agent", model=model))
    for turn in "abcd":
        forget(helix, "s")
        await helix.run("agent", turn, session_id="s")
    assert model.requests[-1].messages[0].text == "c"
    assert len({call.tool_call_id for message in await history(helix, "s") for call in message.calls}) == 4


async def test_a_companion_from_before_the_window_lives_on_and_is_not_reported_again(serve):
    office = Office()
    helix = await serve(office.boss)
    turns = [
        plan(spawn("east", "one"), verb("wait_for", "east")),
        plan(),
        plan(),
        plan(("list_companions", {})),
    ]
    for turn in turns:
        forget(helix, "s")
        await helix.run(office.boss, turn, session_id="s")
    assert (await results(helix, "s"))[-1] == [{"name": "east", "agent": "aide", "status": "completed"}]
    assert len(await notices(helix, "s")) == 1


async def test_an_index_that_is_behind_is_rebuilt_from_the_whole_history(serve, sql):
    helix = await serve(Agent("agent", model=ScriptedModel(lambda messages: Reply("ok"))))
    for turn in "ab":
        await helix.run("agent", turn, session_id="s")
    sql("DELETE FROM helix.agent_facts; UPDATE helix.agent_sessions SET indexed_version = NULL")
    forget(helix, "s")
    await helix.run("agent", "c", session_id="s")
    assert sql("SELECT position FROM helix.agent_facts WHERE kind = 'turn' ORDER BY 1") == [(0,), (2,), (4,)]
    assert sql("SELECT indexed_version = version FROM helix.agent_sessions") == [(True,)]
