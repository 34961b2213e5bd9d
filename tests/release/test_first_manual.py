"""Every Python sample in the first release's manual runs against this release."""

import os
import sys

import pytest

from tests.docs import run_page
from tests.release.first_release import CHECKOUT, COMMIT, git, run

NAMES = git("ls-tree", "--name-only", COMMIT, "README.md", "examples/README.md", "docs/").split()
PAGES = {name: git("show", f"{COMMIT}:{name}") for name in NAMES if name.endswith(".md")}


def samples(text):
    return [block.partition("\n```")[0] for block in text.split("```python\n")[1:]]


def left_to_run(name):
    """`tests/docs` runs today's pages, and so any whose samples have only been added to."""
    then, today = samples(PAGES[name]), CHECKOUT / name
    return then != (samples(today.read_text())[: len(then)] if today.exists() else [])


@pytest.mark.parametrize("name", [name for name in PAGES if left_to_run(name)])
def test_a_page_of_the_first_manual_still_runs(name, helix_database_url, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(PAGES[name])
    environment = os.environ | {"HELIX_DATABASE_URL": helix_database_url}
    run(sys.executable, run_page.__file__, page, cwd=tmp_path, env=environment, timeout=110)
