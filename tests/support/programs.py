"""Programs beyond Postgres that some tests need."""

import fcntl
import hashlib
import os
import shutil
import subprocess

import pytest


def require(name, *alternatives):
    """The path of the first of these programs that is installed. With none, skip the test and say why."""
    # Debian keeps servers in sbin, which is not on an ordinary user's PATH.
    path = os.pathsep.join([*os.get_exec_path(), "/usr/local/sbin", "/usr/sbin", "/sbin"])
    for candidate in (name, *alternatives):
        if found := shutil.which(candidate, path=path):
            return found
    pytest.skip(f"This test needs {name}, which is not installed")


def install_node_packages(folder):
    """Install a folder's locked packages, once however many test processes ask."""
    npm, lock, stamp = require("npm"), folder / "package-lock.json", folder / "node_modules" / ".installed"
    wanted = hashlib.sha256(lock.read_bytes()).hexdigest()
    with (folder / "package.json").open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != wanted:
            subprocess.run([npm, "ci", "--ignore-scripts", "--loglevel=error"], cwd=folder, check=True)
            stamp.write_text(wanted)
