import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.docs import run_page
from tests.support.programs import require
from tests.support.waiting import eventually_sync

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
TUTORIAL = ROOT / "docs" / "tutorial.md"
PAGES = [README, ROOT / "examples" / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if run_page.blocks(page, "python")], ids=name)
def test_a_pages_samples_run(page, helix_database_url, tmp_path):
    environment = os.environ | {"HELIX_DATABASE_URL": helix_database_url}
    command = [sys.executable, run_page.__file__, page]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=110)
    assert done.returncode == 0, done.stdout + done.stderr


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_a_pages_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[2:] if f"({name(page)})" not in README.read_text()] == []


def shell(script, folder, database_url):
    """Run commands as a reader does, with this environment's programs first on the path."""
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "HELIX_DATABASE_URL": database_url,
        "HELIX_TEST_DATABASE_URL": database_url,
    }
    command = ["sh", "-ec", script]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=110)


def test_the_tutorials_commands_print_what_it_shows(helix_database_url, tmp_path):
    run_page.save_named(TUTORIAL, tmp_path)
    transcript = "".join(source for _, source in run_page.blocks(TUTORIAL, "console"))
    steps = [step.split("\n", 1) for step in re.split(r"^\$ ", transcript, flags=re.MULTILINE)[1:]]
    assert steps
    for command, shown in steps:
        done = shell(command, tmp_path, helix_database_url)
        killed = done.returncode in (-signal.SIGKILL, 128 + signal.SIGKILL)
        assert killed or done.returncode == 0, done.stderr
        assert done.stdout + ("Killed\n" if killed else "") == shown, done.stderr


def test_the_tutorials_app_pauses_and_is_approved_by_its_own_commands(helix_database_url, tmp_path):
    require("curl")
    run_page.save_named(TUTORIAL, tmp_path)
    [requests] = [source for _, source in run_page.blocks(TUTORIAL, "sh") if "curl" in source]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        server = subprocess.Popen(
            [sys.executable, "-m", "uvicorn", "app:app", "--fd", str(listener.fileno())],
            cwd=tmp_path,
            env=os.environ | {"HELIX_DATABASE_URL": helix_database_url},
            pass_fds=[listener.fileno()],
        )
    try:
        eventually_sync(lambda: httpx.get(f"http://{address}/agents/status", timeout=60).status_code == 401)
        script = requests.replace("127.0.0.1:8000", address)
        said = subprocess.run(
            ["sh", "-ec", script], capture_output=True, text=True, timeout=60, check=True
        ).stdout
    finally:
        server.terminate()
        server.wait(30)
    marks = ["tool_approval_request", '"paused"', '"accepted"', '"completed"', '"refunded":[7]']
    assert re.search(".*".join(map(re.escape, marks)), said, re.DOTALL), said


def test_a_session_is_exported_and_replayed_by_the_how_tos_commands(helix_database_url, tmp_path):
    page = ROOT / "docs" / "how-to" / "test-from-a-session.md"
    run_page.save_named(page, tmp_path)
    done = shell("".join(source for _, source in run_page.blocks(page, "sh")), tmp_path, helix_database_url)
    assert done.returncode == 0 and "3 passed" in done.stdout, done.stdout + done.stderr
