"""What mypy makes of a user's program."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = Path(__file__).with_name("typed_program.py")


@pytest.mark.timeout(600)
def test_mypy_rejects_the_marked_lines_of_a_program_and_no_others():
    pytest.importorskip("mypy", reason="mypy is in the lint dependency group")
    # With the options of `make lint`, mypy takes the package and its dependencies from that run's cache.
    command = [sys.executable, "-m", "mypy", "--strict", PROGRAM]
    said = subprocess.run(command, cwd=PROGRAM.parents[1], capture_output=True, text=True)
    rejected = {int(line) for line in re.findall(rf"{PROGRAM.name}:(\d+): error", said.stdout)}
    lines = enumerate(PROGRAM.read_text().splitlines(), start=1)
    marked = {number for number, line in lines if line.endswith("# rejected")}
    assert rejected == marked, said.stdout + said.stderr
