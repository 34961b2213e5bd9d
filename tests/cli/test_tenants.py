"""`retry`, `spend`, `export`, `erase`, and `--tenant` on the other commands."""

import asyncio
import json
from datetime import timedelta

import pytest

from helix_dbos import Agent, Helix, Price, ProviderError, Usage
from helix_dbos.testing import Call, Reply, ScriptedModel, replay
from tests.cli.agents import desk
from tests.cli.commands import DESK, helix_dbos
from tests.support.scripts import ask, obedient, plan


def failing(name):
    def script(messages):
        raise ProviderError("No.", code=messages[-1].text)

    return Agent(name, model=ScriptedModel(script), model_retries=0)


async def fail(url, *sessions):
    """Leave failed sessions behind, and no worker to run their retries."""
    async with Helix(url, agents=[failing("a"), failing("b")]) as helix:
        for session_id, agent, code, tenant_id in sessions:
            await helix.run(agent, code, session_id=session_id, tenant_id=tenant_id)


async def queued(web):
    return sorted(session.session_id for session in await web.sessions(status="queued"))


async def test_retry_takes_only_the_failures_that_its_filters_match(url, web, command, sql):
    down = "provider_unavailable"
    await fail(
        url,
        ("wanted", "a", down, "acme"),
        ("old", "a", down, "acme"),
        ("rejected", "a", "provider_rejected", "acme"),
        ("other-agent", "b", down, "acme"),
        ("other-tenant", "a", down, "globex"),
    )
    old = (await web.session("old")).run_id
    sql("UPDATE helix.agent_runs SET ended_at = now() - interval '2 hours' WHERE id = %s", old)

    done = await command(
        "retry", "--failed", "--code", down, "--since", "1h", "--agent", "a", "--tenant", "acme"
    )

    assert (done.stdout, await queued(web)) == ("Retried 1 session.\n", ["wanted"])
    assert "Found 1 failed session." in done.stderr
    assert "another tenant" in (await command("retry", "old", "--tenant", "globex", code=1)).stderr
    one = json.loads((await command("retry", "old", "--json")).stdout)
    assert one == {"sessionId": "old", "runId": (await web.session("old")).run_id}


async def test_retry_goes_on_past_a_refusal_and_leaves_children_to_their_parents(url, web, command, sql):
    async with Helix(url, agents=[obedient("lead", tools=[failing("a").as_tool()])]) as helix:
        await helix.run("lead", plan(ask("a")))
    await fail(url, *((name, "a", "provider_rejected", None) for name in ("newer", "fine")))
    sql("UPDATE helix.agent_sessions SET format = 99 WHERE id = 'newer'")

    done = await command("retry", "--failed", "--json", code=1)

    outcome = json.loads(done.stdout)
    assert (outcome["retried"], [one["sessionId"] for one in outcome["refused"]]) == (["fine"], ["newer"])
    assert "Session newer was not retried" in done.stderr


async def test_two_callers_retry_each_failure_once(url, web, command):
    names = [f"s{number}" for number in range(8)]
    await fail(url, *((name, "a", "provider_rejected", None) for name in names))
    both = await asyncio.gather(*(command("retry", "--failed", "--json") for _ in range(2)))
    assert sorted(name for done in both for name in json.loads(done.stdout)["retried"]) == names


async def test_a_failure_that_was_retried_and_has_failed_again_is_not_retried_by_a_slower_caller(serve):
    helix = await serve(failing("a"))
    await helix.run("a", "provider_rejected", session_id="s")
    retries = helix._service.retries
    [failure] = await retries.find(within=timedelta(days=1))
    assert await retries.retry(failure) is True
    await helix.result("s")
    assert (await retries.retry(failure), len((await helix.runs("s")).items)) == (False, 2)


async def test_spend_sessions_and_show_tell_tenants_costs_and_handoffs(serve, command):
    used = Usage(requests=1, input_tokens=1500)
    script = ScriptedModel(
        [Reply(calls=[Call("transfer_to_billing")], usage=used), Reply("Done.", usage=used)]
    )
    front = Agent("front", model=script, handoffs=[Agent("billing", model=script)])
    helix = await serve(front, prices={"scripted": Price(input=1000, output=0)})
    for tenant_id in ("acme", "globex"):
        await helix.run(front, "Hello", session_id=f"{tenant_id}-1", tenant_id=tenant_id, user_id="ann")

    table = (await command("spend", "--since", "1d", "--tenant", "acme", "--group-by", "user,agent")).stdout
    assert [line.split() for line in table.splitlines()[1:]] == [
        ["ann", agent, "1", "1,500", "0", "$1.5"] for agent in ("billing", "front")
    ]
    items = json.loads((await command("spend", "--group-by", "tenant_id", "--json")).stdout)["items"]
    assert [(item["tenantId"], item["usage"]["cost"]) for item in items] == [("acme", "3"), ("globex", "3")]
    _, row = (await command("sessions", "--tenant", "acme")).stdout.splitlines()
    assert row.split()[:8] == ["acme-1", "front>billing", "completed", "acme", "ann", "4", "3,000", "$3"]
    shown = (await command("show", "acme-1")).stdout
    assert all(line in shown for line in ("Now with  billing", "Tenant    acme", "0 out, $3"))


async def test_run_and_send_give_a_session_its_tenant(web, command):
    ran = await command("run", DESK, "hello", "--session", "ran", "--tenant", "acme", "--user", "ann")
    assert "Session ran of tenant acme is completed" in ran.stderr
    await command("send", "sent", "hello", "--agent", "desk", "--tenant", "acme", "--user", "ann")
    assert [session.session_id for session in await web.sessions(tenant_id="acme")] == ["sent", "ran"]


async def test_export_prints_documents_that_replay_and_erase_asks_first(helix, command):
    for name, tenant_id in (("one", "acme"), ("two", "acme"), ("kept", None)):
        await helix.run("desk", "delegate hello", session_id=name, tenant_id=tenant_id, user_id="ann")
    ann = ["--tenant", "acme", "--user", "ann"]

    lines = (await command("export", *ann, "--json")).stdout.splitlines()
    assert [json.loads(line)["session"]["sessionId"] for line in lines] == ["one", "two"]
    assert await replay(helix, json.loads((await command("export", "--session", "one")).stdout), desk) is None

    for answer in ("", "n\n"):
        assert (
            "Erase user 'ann' of tenant 'acme'?"
            in (await command("erase", *ann, stdin=answer, code=1)).stderr
        )
    assert json.loads((await command("erase", "--session", "one", "--yes", "--json")).stdout) == {
        "sessions": 1
    }
    assert (await command("erase", *ann, stdin="y\n")).stdout.startswith("Erased 1 session")
    assert [session.session_id for session in await helix.sessions()] == ["kept"]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["retry"], "or --failed"),
        (["retry", "s", "--code", "x"], "go with --failed"),
        (["spend", "--group-by", "colour"], "not one of"),
        (["spend", "--since", "yesterday"], "is not a time"),
        (["erase", "--yes"], "Give --session, --user or --tenant"),
        (["erase", "--yes", "--tenant", "acme", "--user", ""], "must not be blank"),
    ],
)
def test_wrong_arguments_exit_with_2(arguments, complaint):
    assert complaint in helix_dbos(*arguments, code=2).stderr
