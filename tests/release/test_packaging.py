"""The package as users get it. Builds are offline, and dependencies are those already installed."""

import json
import shutil

import pytest

from tests.cli.commands import ROOT, environment
from tests.release.first_release import pip, run
from tests.support.programs import require

PACKAGED = ["helix_dbos", "migrations", "pyproject.toml", "README.md", "LICENSE", ".gitignore"]
AGENT = """
import helix_dbos
from helix_dbos.testing import Reply, ScriptedModel

agent = helix_dbos.Agent("installed", model=ScriptedModel([Reply(helix_dbos.__file__)]))
"""


def as_wheel(source):
    pip("wheel", source, "--wheel-dir", source.parent / "dist")
    [wheel] = (source.parent / "dist").iterdir()
    return wheel


def as_git_url(source):
    git = [require("git"), "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Everything"]):
        run(*git, *step)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("published", [as_wheel, as_git_url])
def test_installed_outside_the_checkout_it_migrates_and_runs_an_agent(
    published, empty_database_url, tmp_path
):
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    for name in PACKAGED:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    pip("install", published(source), "--target", site, "--no-compile")
    shutil.rmtree(source)

    shipped = {path.relative_to(ROOT) for path in (ROOT / "helix_dbos").glob("**/static/*")}
    assert shipped and all((site / path).is_file() for path in [*shipped, "helix_dbos/py.typed"])

    (tmp_path / "bot.py").write_text(AGENT)
    there = {"cwd": tmp_path, "env": environment(empty_database_url, PYTHONPATH=site)}
    assert "Applied " in run(site / "bin/helix-dbos", "migrate", **there)
    result = json.loads(
        run(site / "bin/helix-dbos", "run", "bot.py:agent", "Where are you?", "--json", **there)
    )
    assert (result["status"], result["text"]) == ("completed", str(site / "helix_dbos/__init__.py"))
