import json

from helix_dbos.cli import terminal
from tests.cli.agents import CONTROLS
from tests.cli.commands import controls_in
from tests.support.waiting import eventually_sync


async def test_sessions_are_listed_filtered_and_paged(helix, command):
    await helix.run("desk", "hello", session_id="first", user_id="u1", metadata={"plan": "pro"})
    await helix.run("desk", "refund 7", session_id="second", user_id="u2")
    await helix.run("desk", "hello", session_id="third", user_id="u1")

    page = await command("sessions", "--limit", "2")
    heading, third, second = page.stdout.splitlines()
    assert third.split()[:6] == ["third", "desk", "completed", "u1", "2", "1,234"]
    assert heading.index("USER") == third.index("u1") == second.index("u2")

    filters = ["--status", "completed", "--agent", "desk", "--user", "u1", "--metadata", '{"plan": "pro"}']
    rest = json.loads((await command("sessions", "--json", *filters, *page.stderr.split()[-2:])).stdout)
    assert ([item["sessionId"] for item in rest["items"]], rest["nextCursor"]) == (["first"], None)


async def test_show_tells_a_sessions_whole_story(helix, command, tmp_path):
    await helix.run("desk", "delegate hello", session_id="s", context={"tenant": "trusted-value"})
    await helix.run("desk", f"fail {tmp_path}/never", session_id="s")
    await helix.run("desk", "refund 7", session_id="s")

    shown = (await command("show", "s")).stdout
    story = ["Status    paused", "-> clerk", '<- clerk "Reply 1: hello"', "Run 2", "[provider_rejected]"]
    story += ["Run 3", 'waiting for approval: refund {"order_id": 7}', "Children"]
    assert (places := [shown.index(line) for line in story]) == sorted(places)

    as_json = (await command("show", "s", "--json")).stdout
    assert [child["agent"] for child in json.loads(as_json)["children"]] == ["clerk"]
    assert "trusted-value" not in shown + as_json
    missing = await command("show", "nobody", code=1)
    assert missing.stderr.startswith("Error [not_found]: ")


async def test_stored_text_cannot_control_the_terminal_or_forge_a_line(helix, command):
    session_id, text = "s\u202e", f"parrot {CONTROLS}\nRun 9: forged"
    await helix.run("desk", text, session_id=session_id, user_id="u\u2066", metadata={CONTROLS: CONTROLS})
    shown = (await command("show", session_id)).stdout
    assert "\\x1b[2J" in shown
    assert "\nRun 9" not in shown
    assert not controls_in(shown + (await command("sessions")).stdout)


def test_every_control_character_is_spelled_out_and_other_text_is_kept():
    bidi = [0x61C, 0x200E, 0x200F, *range(0x202A, 0x202F), *range(0x2066, 0x206A)]
    for code in [*range(0x20), *range(0x7F, 0xA0), *bidi, 0xD800, 0xE0041]:
        spelled = terminal.one_line(chr(code))
        assert spelled.isascii() and spelled.isprintable() and spelled.startswith("\\")
    assert terminal.safe("é 漢 שלום 👩‍👧\n\t") == "é 漢 שלום 👩‍👧\n\t"


def test_long_work_reports_its_progress(capsys):
    with terminal.progress(lambda: "Deleted 3 so far"):
        assert eventually_sync(lambda: capsys.readouterr().err).startswith("Deleted 3 so far (")


async def test_stop_reaches_a_run_in_another_process(helix, command, tmp_path):
    run = await helix.start("desk", f"wait {tmp_path}/never", session_id="s")
    assert (await command("stop", "s")).stdout == "Stopped. Session s is interrupted.\n"
    assert (await run.result()).status == "interrupted"
    assert "No run to stop" in (await command("stop", "s")).stdout

    await helix.run("desk", "refund 7", session_id="paused")
    aborted = await command("stop", "paused", "--abort", "--reason", "a duplicate", "--json")
    assert json.loads(aborted.stdout) == {"sessionId": "paused", "status": "failed", "stopped": True}
    assert "a duplicate" in (await helix.result("paused")).error.message


async def test_stop_tells_that_it_stopped_a_finished_sessions_companion(helix, command, tmp_path):
    await helix.run("desk", f"spawn wait {tmp_path}/never", session_id="s")
    [companion] = await helix.sessions(parent_session_id="s")
    told = json.loads((await command("stop", "s", "--json")).stdout)
    assert told == {"sessionId": "s", "status": "completed", "stopped": True}
    assert (await helix.result(companion.session_id)).status == "interrupted"


async def test_prune_takes_only_sessions_that_ended_long_enough_ago(helix, command, tmp_path):
    await helix.run("desk", "delegate hello", session_id="ended")
    await helix.run("desk", "refund 7", session_id="paused")
    await helix.start("desk", f"wait {tmp_path}/never", session_id="running")

    assert (
        await command("prune", "--older-than", "1h")
    ).stdout == "Deleted 0 sessions and 0 child sessions.\n"
    counted = await command("prune", "--older-than", "0s", "--dry-run", "--json")
    assert json.loads(counted.stdout) == {"sessions": 1, "children": 1, "dryRun": True}
    assert (await command("prune", "--older-than", "0s")).stdout == "Deleted 1 session and 1 child session.\n"
    assert [session.session_id for session in await helix.sessions()] == ["running", "paused"]
