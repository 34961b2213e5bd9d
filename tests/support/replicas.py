"""Real worker processes to kill, freeze and drain, and a ledger that tools in any process can write to."""

import atexit
import fcntl
import functools
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.support.waiting import PATIENCE, eventually, eventually_sync

LEDGER_VARIABLE = "HELIX_TEST_LEDGER"
QUICK_FAILOVER = {"failover_after": 1.0, "drain_timeout": 1.0}
_CHECKOUT = Path(__file__).parents[2]


class Ledger:
    """A file of events, which outlives the process that wrote them."""

    def __init__(self, path):
        self.path = Path(path)
        self.path.touch()

    def append(self, event, **facts):
        """Add an event, without the cost of reading the others."""
        with self.path.open("a") as file:
            file.write(json.dumps({"event": event, "pid": os.getpid(), **facts}) + "\n")

    def record(self, event, **facts):
        """Add an event. Returns how often it has been recorded with these facts, this time included."""
        with self.path.open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self.append(event, **facts)
            return self.count(event, **facts)

    def events(self, event=None, **facts):
        """The matching events, oldest first: each a dict of `event`, `pid` and its facts."""
        wanted = (facts if event is None else {"event": event, **facts}).items()
        *lines, _unfinished = self.path.read_text().split("\n")
        return [entry for entry in map(json.loads, lines) if wanted <= entry.items()]

    def count(self, event, **facts):
        return len(self.events(event, **facts))

    async def wait(self, event, *, times=1, **facts):
        """Wait until an event has been recorded `times` times, and return that occurrence."""
        return (await eventually(lambda: self.events(event, **facts)[times - 1 :]))[0]


def ledger():
    """The current test's ledger, for a tool or a model in the test's process or in a replica."""
    return Ledger(os.environ[LEDGER_VARIABLE])


def die():
    """`kill -9` the calling process."""
    os.kill(os.getpid(), signal.SIGKILL)


class _ForkServer:
    def __init__(self, site):
        self._lock = threading.Lock()
        path = os.pathsep.join(str(folder) for folder in (site, _CHECKOUT) if folder)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "tests.support.fork_server"],
            cwd=_CHECKOUT,
            env=os.environ | {"PYTHONPATH": path},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # Ctrl-C goes to the tests alone, which then clean up through it.
        )
        atexit.register(self._process.communicate)

    def ask(self, **request):
        with self._lock:
            print(json.dumps(request), file=self._process.stdin, flush=True)
            return json.loads(self._process.stdout.readline())


_fork_server = functools.cache(_ForkServer)


class Replica:
    """One worker process. `kill`, `freeze`, `thaw` and `terminate` only signal, and suit any thread."""

    def __init__(self, folder, builder, url, options, env, site):
        folder.mkdir(parents=True)
        self._log, self._opened = folder / "log", folder / "opened"
        self._log.touch()
        self._lock = threading.RLock()
        self._code = None
        self._server = _fork_server(site)
        self.pid = self._server.ask(
            builder=builder, url=url, options=options, env=env, log=str(self._log), opened=str(self._opened)
        )

    @property
    def log(self):
        """All that the process has logged and printed."""
        return self._log.read_text(errors="replace")

    @property
    def returncode(self):
        """`None` while it lives; minus the signal, if one ended it."""
        with self._lock:
            if self._code is None:
                self._code = self._server.ask(poll=self.pid)
            return self._code

    @property
    def has_opened(self):
        return self._opened.exists()

    def kill(self):
        self._signal(signal.SIGKILL)

    def freeze(self):
        self._signal(signal.SIGSTOP)

    def thaw(self):
        self._signal(signal.SIGCONT)

    def terminate(self):
        """Begin a graceful shutdown."""
        self._signal(signal.SIGTERM)

    def dump_threads(self):
        """Write each thread's stack to the log."""
        self._signal(signal.SIGUSR1)

    def _signal(self, number):
        with self._lock:  # An unreaped pid cannot belong to another process.
            if self._code is None:
                os.kill(self.pid, number)

    async def opened(self):
        """Wait until its Helix is open. A run may have killed it since, but a failure to open raises."""
        await eventually(lambda: self.has_opened or self.returncode is not None)
        if not self.has_opened and self.returncode != -signal.SIGKILL:
            raise RuntimeError(f"Replica {self.pid} ended with {self.returncode}:\n{self.log}")
        return self

    async def exited(self, timeout=PATIENCE):
        """Wait for the process to end, and return its `returncode`."""
        await eventually(lambda: self.returncode is not None, timeout=timeout)
        return self.returncode

    async def drain(self):
        """`terminate`, and wait for a clean exit."""
        self.terminate()
        assert await self.exited() == 0, self.log


class Replicas:
    """Starts replicas, and kills those that are left when it closes.

    `builder` is a function or its "module:name". The replica calls `builder(url, **options)` and
    holds the result, a `Helix` or any async context manager, open until SIGTERM. Options are JSON.
    """

    def __init__(self, folder):
        self._folder = Path(folder)
        self._folder.mkdir(parents=True, exist_ok=True)
        self.ledger = Ledger(self._folder / "ledger")
        self.started = []

    def spawn(self, builder, url, *, env=None, site=None, **options):
        """Start a replica without waiting for it. `env` is added to this process's environment.

        `site` is a folder with another release installed in it, to run in place of this one.
        """
        name = builder if isinstance(builder, str) else f"{builder.__module__}:{builder.__qualname__}"
        env = {**os.environ, LEDGER_VARIABLE: str(self.ledger.path), **(env or {})}
        folder = self._folder / f"replica-{len(self.started)}"
        self.started.append(Replica(folder, name, url, options, env, site))
        return self.started[-1]

    async def start(self, builder, url, *, env=None, **options):
        """`spawn`, and wait until the replica is open."""
        return await self.spawn(builder, url, env=env, **options).opened()

    def logs(self):
        return "".join(f"--- replica {each.pid} ---\n{each.log}" for each in self.started if each.log)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for replica in self.started:
            replica.kill()
        eventually_sync(lambda: all(replica.returncode is not None for replica in self.started))


@pytest.fixture
def replicas(helix_database_url, tmp_path, monkeypatch):
    """`Replicas` that end before the test's database does. A failed test shows their logs."""
    with Replicas(tmp_path / "replicas") as replicas:
        monkeypatch.setenv(LEDGER_VARIABLE, str(replicas.ledger.path))
        yield replicas
    print(replicas.logs())
