"""The first release, taken from this repository's history."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.programs import require

CHECKOUT = Path(__file__).parents[2]
COMMIT = "89f8c312d773ec0c18c7e3ca4889b2f979484d10"
OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(*arguments):
    run(sys.executable, "-m", "pip", *arguments, *OFFLINE)


def git(*arguments):
    """Run git on the checkout. If that lacks the first release, skip and say why."""
    command = [require("git"), "-C", CHECKOUT]
    found = subprocess.run([*command, "cat-file", "-t", COMMIT], capture_output=True, text=True)
    if found.returncode:
        reason = f"This needs commit {COMMIT[:7]}, so use a full clone. Git says: {found.stderr.strip()}"
        pytest.skip(reason, allow_module_level=True)
    return run(*command, *arguments)


def install(folder):
    """Install it under `folder`, and return the path to import it from. It shares our dependencies."""
    git("archive", "--prefix=source/", "--output", folder / "source.tar", COMMIT)
    pip("install", folder / "source.tar", "--target", folder / "site")
    return folder / "site"
