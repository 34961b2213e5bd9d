import subprocess
import sys

import pytest

from helix_dbos.cli import main
from helix_dbos.cli.loading import load_agent
from helix_dbos.errors import HelixError
from tests.cli.commands import DESK, helix_dbos

AGENT = "from helix_dbos import Agent\none = Agent('one', model='openai:x')\n"


@pytest.mark.parametrize("command", main.commands.values(), ids=main.commands)
def test_every_command_has_an_example_in_its_help(command):
    assert f"helix-dbos {command.name}" in command.help.partition("Examples:")[2]


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "helix_dbos", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in loaded
    assert not loaded & {"dbos", "psycopg", "sqlalchemy", "starlette", "uvicorn", "httpx", "pydantic_ai"}
    assert "Exit codes" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["migrate"], "No database was named"),
        (["migrate", "--check", "--sql"], "cannot be combined"),
        (["migrate", "--database-url", "mysql://app:hunter2@db/app"], "Only PostgreSQL"),
        (["run", DESK], "Give a PROMPT"),
        (["run", DESK, "hello", "--context", "[1]"], "Write a JSON object"),
        (["prune", "--older-than", "30"], "such as 30d"),
    ],
)
def test_wrong_arguments_exit_with_2_and_name_the_fix(arguments, complaint):
    stderr = helix_dbos(*arguments, code=2).stderr
    assert complaint in stderr
    assert "hunter2" not in stderr


def test_an_unreachable_database_is_one_line_and_exits_with_4(proxy):
    proxy.refuse()
    [line] = helix_dbos("migrate", "--check", url=proxy.url, code=4).stderr.splitlines()
    assert line.startswith("Error [framework_setup]: ")


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    for name in ("my_bot", "my_neighbour"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("target", ["my_bot.py:one", "my_bot.py", "my_bot:one"])
def test_an_agent_is_found_by_file_or_module_and_may_import_its_neighbours(project, target):
    (project / "my_neighbour.py").write_text(AGENT)
    (project / "my_bot.py").write_text("from my_neighbour import one")
    agent = load_agent(target, "anthropic:y")
    assert (agent.name, agent.model) == ("one", "anthropic:y")


@pytest.mark.parametrize(
    ("source", "target", "complaint"),
    [
        (AGENT, "missing.py:one", "There is no Python file 'missing.py'"),
        (AGENT, "my_bot.py:two", "no Agent named 'two'. Choose one of: my_bot.py:one"),
        (AGENT + "two = Agent('two', model='openai:x')", "my_bot.py", "several agents"),
        ("one = 1", "my_bot.py:one", "has no Agent at its top level"),
        ("import json\njson.loads('')", "my_bot.py:one", r"JSONDecodeError: .*\(my_bot.py, line 2\)"),
        ("one = (", "my_bot.py:one", "SyntaxError: .*line 1"),
    ],
)
def test_a_target_that_cannot_be_loaded_says_why(project, source, target, complaint):
    (project / "my_bot.py").write_text(source)
    with pytest.raises(HelixError, match=complaint):
        load_agent(target, None)
