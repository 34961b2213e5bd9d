import json

import pytest

from helix_dbos import Agent
from helix_dbos.testing import Reply, ScriptedModel
from tests.cli.agents import CONTROLS
from tests.cli.commands import DESK, controls_in, helix_dbos
from tests.support.waiting import eventually


async def test_send_reaches_another_process_and_waits_for_its_reply(helix, command):
    missing = await command("send", "s", "hello", code=1)
    assert "--agent NAME" in missing.stderr
    first = ("send", "s", "-", "--agent", "desk", "--user", "u1", "--idempotency-key", "k", "--wait")
    assert (await command(*first, stdin="hello")).stdout == "Reply 1: hello\n"
    again = json.loads((await command(*first, "--json", stdin="hello")).stdout)
    assert again["messageId"] == (await helix.messages("s")).items[0].id
    assert again["result"]["text"] == "Reply 1: hello"

    await command("send", "s", "refund 7", "--wait", code=3)
    await command("send", "s", "thanks", "--author", "ada", "--mode", "queue")
    await command("send", "s", "wake up", "--in", "3d", "--key", "k", "--unless-message")
    thanks, timer = await helix.mailbox("s")
    assert (thanks.author, thanks.mode, timer.key, timer.unless_message) == ("ada", "queue", "k", True)
    assert round((timer.at - timer.sent_at).total_seconds() / 3600) == 72


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--at", "2030-01-31 09:00"], "with a zone"),
        (["--at", "2030-01-31T09:00Z", "--in", "1d"], "not both"),
        (["--unless-message"], "--at or --in"),
    ],
)
def test_a_bad_time_is_a_usage_error(options, cause):
    assert cause in helix_dbos("send", "s", "hello", *options, code=2).stderr


async def test_schedules_are_listed_and_removed(helix, command):
    await helix.schedule("daily", "desk", "hello", cron="0 9 1 1 *", timezone="Europe/Paris")
    row = (await command("schedules")).stdout.splitlines()[1]
    assert row.split()[:8] == ["daily", "desk", "0", "9", "1", "1", "*", "Europe/Paris"]
    [listed] = json.loads((await command("schedules", "--json")).stdout)["items"]
    assert listed["nextTick"].endswith("-01-01T08:00:00+00:00")
    await command("schedules", "--remove", "daily")
    assert "no schedule 'daily'" in (await command("schedules", "--remove", "daily", code=1)).stderr


async def test_a_parked_result_is_listed_and_redelivered(serve, sql, command):
    posted, problems = [], [CONTROLS]

    def post(ctx):
        if problems:
            raise RuntimeError(f"No such channel {problems[0]}")
        posted.append(ctx.result.text)

    helix = await serve(Agent("poster", model=ScriptedModel([Reply("Hello.")]), on_result=post))
    await helix.run("poster", "hi", session_id="s")
    sql("UPDATE helix.agent_results SET failing_since = now() - interval '25 hours'")

    async def listed():
        shown = (await command("results", "--parked")).stdout
        return "No such channel" in shown and shown

    assert not controls_in(await eventually(listed))
    problems.clear()
    assert json.loads((await command("results", "--redeliver", "--json")).stdout) == {"redelivered": 1}
    await eventually(lambda: posted == ["Hello."])


def test_run_names_the_signal_that_it_waits_for_and_asks_nothing(url):
    done = helix_dbos("run", DESK, "ship", url=url, stdin="y\n", code=3)
    assert 'ship waits for the signal "parcel-7"' in done.stderr and "?" not in done.stderr
