"""Running `helix-dbos` as a user does: in a process of its own, on pipes or on a terminal."""

import os
import pty
import re
import select
import subprocess
import sys
import unicodedata
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.waiting import PATIENCE, eventually_sync

ROOT = Path(__file__).parents[2]
DESK = f"{Path(__file__).with_name('agents.py')}:desk"
COMMAND = [sys.executable, "-m", "helix_dbos"]
_COLOR = re.compile(r"\x1b\[(?:0|2|22|3[1-6])m")
# Run as a session leader, this makes stdin the controlling terminal, so that Ctrl-C becomes a signal.
_ON_A_TERMINAL = (
    "import fcntl, os, signal, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0); "
    "signal.signal(signal.SIGINT, signal.SIG_DFL); os.execv(sys.argv[1], sys.argv[1:])"
)


def environment(url=None, **more):
    """This process's environment, without whatever would name a real database or model."""
    ours = ("HELIX_DATABASE_URL", "DATABASE_URL", "HELIX_MODEL")
    kept = {name: value for name, value in os.environ.items() if name not in ours}
    return kept | ({"HELIX_DATABASE_URL": url} if url else {}) | {name: str(more[name]) for name in more}


def helix_dbos(*arguments, url=None, stdin="", code=0, **variables):
    """Run the command to its end, and check its exit code and that it printed no traceback."""
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        input=stdin.encode(),
        capture_output=True,
        env=environment(url, **variables),
        timeout=PATIENCE,
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()  # Text mode would hide a "\r".
    assert done.returncode == code, done.stderr
    assert "Traceback" not in done.stderr
    return done


def controls_in(text):
    return {character for character in text if unicodedata.category(character) in ("Cc", "Cf")} - {"\n"}


class Terminal:
    def __init__(self, process, screen):
        self._process = process
        self._screen = screen
        self._raw = b""
        self._seen = 0

    @property
    def text(self):
        """All that has been printed, less the command's own colours."""
        with suppress(OSError):  # How Linux says that the other end has closed.
            while select.select([self._screen], [], [], 0)[0] and (more := os.read(self._screen, 65536)):
                self._raw += more
        return _COLOR.sub("", self._raw.decode(errors="replace").replace("\r\n", "\n"))

    def expect(self, wanted):
        """Wait for text after whatever was last expected."""

        def printed():
            assert wanted in self.text[self._seen :], self.text
            return True

        eventually_sync(printed)
        self._seen = self.text.index(wanted, self._seen) + len(wanted)

    def type(self, keys):
        os.write(self._screen, keys.encode())

    def exit_code(self):
        eventually_sync(lambda: self.text and self._process.poll() is not None)
        return self._process.returncode


@contextmanager
def on_a_terminal(*arguments, url):
    screen, device = pty.openpty()
    process = subprocess.Popen(
        [sys.executable, "-c", _ON_A_TERMINAL, *COMMAND, *arguments],
        stdin=device,
        stdout=device,
        stderr=device,
        env=environment(url),
        start_new_session=True,
    )
    os.close(device)
    try:
        yield Terminal(process, screen)
    finally:
        process.kill()
        process.wait()
        os.close(screen)
