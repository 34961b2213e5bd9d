"""This package is on no index. Its name there could be anyone's, so nothing may tell a user to install it."""

import re
import shlex
import tomllib

import pytest

from helix_dbos.errors import EXTRAS, missing_extra
from tests.release.test_checkout import CHECKOUT

NAME = r"""["']?helix[-_]dbos(?![\w/-]|\.\w|(?:\[[^\]]*\])? ?@)"""  # Unless a path or a URL goes with it.
COMMAND = r"\b(?:pip3?|pipx|uv|uv tool|poetry|pdm) (?:install|add) (?:[^\s#&;`]+ )*?"
BY_NAME = re.compile(rf"(?:{COMMAND}|install |uvx |pipx run ){NAME}|{NAME}\[", re.IGNORECASE)
READ_BY_USERS = ["README.md", "docs/**/*.md", "examples/*.md", "examples/*/*.md", "examples/*/*.py"]


@pytest.mark.parametrize(
    ("line", "by_name"),
    [
        ("pip install helix-dbos", True),
        ("pip install -U fastapi helix_dbos", True),
        ("uv add 'helix-dbos[mcp]'", True),
        ("pip install 'helix-dbos[{extra}]'", True),
        ("pip install helix-dbos fastapi", True),
        ("It needs helix-dbos[mcp].", True),
        ("Reinstall helix-dbos.", True),
        ("pip install . && helix-dbos migrate", False),
        ("uvx helix-dbos migrate", True),
        ("pip install '.[dev]' ./helix-dbos", False),
        ("pip install 'helix-dbos[mcp] @ git+https://example.com/helix-dbos'", False),
        ("Install it, and then run helix-dbos migrate", False),
    ],
)
def test_the_search_tells_an_install_by_name_from_one_by_path(line, by_name):
    assert bool(BY_NAME.search(line)) is by_name


def test_no_message_readme_or_page_installs_this_package_by_name():
    patterns = [*READ_BY_USERS, "helix_dbos/**/*.py", "helix_dbos/**/static/*"]
    files = [file for pattern in patterns for file in CHECKOUT.glob(pattern)]
    assert {file.parent.name for file in files} >= {"docs", "chat", "models", "static"}
    assert [(str(file), found) for file in files for found in BY_NAME.findall(file.read_text())] == []


def test_a_missing_extra_names_the_packages_that_the_extra_declares():
    declared = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert declared == EXTRAS
    for extra, packages in declared.items():
        command = missing_extra(extra, "It").message.partition("Run: ")[2]
        assert shlex.split(command) == ["pip", "install", *packages]
