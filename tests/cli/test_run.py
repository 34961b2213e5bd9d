import getpass
import json
import shutil
import subprocess
import tempfile
from datetime import timedelta
from pathlib import Path

import pytest

from helix_dbos import Helix
from helix_dbos.store.migrator import due_migrations
from helix_dbos.testing.postgres import PostgresServer
from tests.cli.agents import CONTROLS
from tests.cli.commands import COMMAND, DESK, controls_in, environment, helix_dbos, on_a_terminal
from tests.support.waiting import PATIENCE


def test_each_approval_is_asked_at_the_terminal_and_recorded_under_the_users_name(url):
    with on_a_terminal("run", DESK, "refund 7 8", "--session", "s", url=url) as terminal:
        terminal.expect('refund {"order_id": 7} needs approval')
        terminal.type("maybe\n")
        terminal.expect("Answer y or n.")
        terminal.type("y\n")
        terminal.expect('refund {"order_id": 8} needs approval')
        terminal.type("n out of warranty\n")
        terminal.expect("Reason: out of warranty")
        terminal.expect("Session s is completed: 2 model requests, 2,400 tokens in and 68 out.")
        assert terminal.exit_code() == 0
        assert terminal.text.count("Let me see.") == 1
    shown = helix_dbos("show", "s", url=url).stdout
    assert '{"refunded": [7]}' in shown
    assert f"approved by {getpass.getuser()}" in shown


def test_a_client_result_is_asked_for_again_until_it_fits(url):
    with on_a_terminal("run", DESK, "locate", url=url) as terminal:
        for typed, reply in [("Oslo", "not JSON"), ('{"town": 1}', "city"), ('{"city": "Oslo"}', "Done: ")]:
            terminal.expect("Result?")
            terminal.type(typed + "\n")
            terminal.expect(reply)
        terminal.expect("Oslo")
        assert terminal.exit_code() == 0


def test_ctrl_c_interrupts_a_streaming_reply_and_the_session_can_go_on(url, tmp_path):
    with on_a_terminal("run", DESK, f"wait {tmp_path}/go", "--session", "s", url=url) as terminal:
        terminal.expect("First half.")
        terminal.type("\x03")
        terminal.expect("Session s is interrupted")
        assert terminal.exit_code() == 130
    (tmp_path / "go").touch()
    assert "Second half." in helix_dbos("run", DESK, "--session", "s", url=url).stdout


@pytest.mark.parametrize(("key", "status", "code"), [("\x03", "interrupted", 130), ("\x04", "paused", 3)])
def test_a_question_can_be_left_unanswered(url, key, status, code):
    with on_a_terminal("run", DESK, "refund 7", "--session", "s", url=url) as terminal:
        terminal.expect("Approve?")
        terminal.type(key)
        terminal.expect(f"Session s is {status}")
        assert terminal.exit_code() == code
        assert "is refunded" not in terminal.text


def test_a_terminal_is_told_of_a_discarded_reply(url, tmp_path):
    with on_a_terminal("run", DESK, f"stumble {tmp_path}/mark", url=url) as terminal:
        terminal.expect("A false start")
        (tmp_path / "mark.seen").touch()
        terminal.expect("was discarded.\nReply 1: stumble")
        assert terminal.exit_code() == 0


def test_a_pipe_gets_only_the_reply_that_stands(url, tmp_path):
    (tmp_path / "mark.seen").touch()
    assert (
        helix_dbos("run", DESK, "-", stdin=f"stumble {tmp_path}/mark", url=url).stdout == "Reply 1: stumble\n"
    )


def test_with_a_silent_stdin_the_run_stays_paused_until_a_later_command_answers(url):
    command = [*COMMAND, "run", DESK, "refund 7", "--session", "s", "--json"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment(url)
    ) as process:
        assert process.wait(PATIENCE) == 3
        [call] = json.load(process.stdout)["pending"]
    assert (call["toolName"], call["arguments"], call["kind"]) == ("refund", {"order_id": 7}, "approval")
    result = json.loads(helix_dbos("run", DESK, "--session", "s", "--json", stdin="y\n", url=url).stdout)
    assert (result["status"], result["state"]) == ("completed", {"refunded": [7]})


def test_an_approval_may_come_with_an_edit_and_a_wrong_one_leaves_the_call_pending(url):
    wrong = helix_dbos("run", DESK, "refund 7", "--session", "s", stdin='y {"order": 8}\n', url=url, code=3)
    assert "To change order_id" in wrong.stderr and "is not editable" in wrong.stderr
    done = helix_dbos("run", DESK, "--session", "s", "--json", stdin='y {"order_id": 8}\n', url=url)
    assert json.loads(done.stdout)["state"] == {"refunded": [8]}


async def test_a_pause_that_outlasted_its_chunks_is_still_asked_about(url):
    helix_dbos("run", DESK, "refund 7 8", "--session", "s", url=url, code=3)
    async with Helix(url, worker=False) as helix:
        assert (await helix._runtime.retention.expire(timedelta(0))).runs
    done = helix_dbos("run", DESK, "--session", "s", stdin="y\ny\n", url=url)
    assert done.stdout == "Done: Order 8 is refunded.\n"


def test_a_failed_run_is_one_line_and_is_retried_by_naming_its_session(url, tmp_path):
    failed = helix_dbos("run", DESK, f"fail {tmp_path}/mended", "--session", "s", url=url, code=1)
    assert "Error [provider_rejected]: The model refused.\n" in failed.stderr
    assert (failed.stdout, failed.stderr.count("The model refused.")) == ("", 1)
    (tmp_path / "mended").touch()
    assert helix_dbos("run", DESK, "--session", "s", url=url).stdout == "Reply 1: fail\n"


def test_no_text_of_a_model_or_a_tool_can_control_the_terminal(url):
    with on_a_terminal("run", DESK, f"parrot {CONTROLS}", url=url) as terminal:
        assert terminal.exit_code() == 0
        assert not controls_in(terminal.text)
        assert "\\x1b[2J" in terminal.text
        assert "<- choke failed: ValueError: \\x1b[2J" in terminal.text


def test_json_is_alone_on_stdout_and_keeps_text_exactly(url):
    done = helix_dbos("run", DESK, f"parrot {CONTROLS}", "--json", url=url)
    assert "a tool's own print" in done.stderr
    assert not controls_in(done.stdout)
    assert json.loads(json.loads(done.stdout)["text"].removeprefix("Done: ")) == {
        "error": f"ValueError: {CONTROLS}"
    }


def test_with_no_url_a_development_postgres_is_made_and_keeps_its_sessions():
    home = Path(tempfile.mkdtemp(dir="/tmp"))  # Postgres's own account has to reach it.
    try:
        assert "No database was named" in helix_dbos("sessions", HELIX_DEV_HOME=home, code=2).stderr
        done = helix_dbos("run", DESK, "hello", "--session", "s", HELIX_DEV_HOME=home)
        assert (done.stdout, "development Postgres" in done.stderr) == ("Reply 1: hello\n", True)
        [url] = helix_dbos("dev-db", HELIX_DEV_HOME=home).stdout.splitlines()
        helix_dbos("dev-db", "--stop", HELIX_DEV_HOME=home)
        assert not (home / "development/data/postmaster.pid").exists()
        assert "Reply 1: hello" in helix_dbos("show", "s", HELIX_DEV_HOME=home).stdout
        assert due_migrations(url) == []
    finally:
        PostgresServer(home / "development").stop()
        shutil.rmtree(home)
