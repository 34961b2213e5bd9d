"""Records a database as this release stores it: `python -m tests.release.record`.

Run it once when a release adds a migration, and keep every earlier file in `stored/` as it is.
"""

import asyncio
import multiprocessing
import os
import signal
import subprocess
from datetime import timedelta
from pathlib import Path

from helix_dbos import File, Helix, migrate
from helix_dbos.store.migration_plan import our_migrations
from helix_dbos.testing import CuttingProxy
from helix_dbos.testing.postgres import ThrowawayPostgres
from tests.release import app
from tests.support.waiting import eventually

STORED = Path(__file__).parent / "stored"


async def until(run, kind):
    async for chunk in run.stream():
        if chunk.type == kind:
            return


async def fill_and_die(url):
    app.hanging |= {"slow", "model"}
    proxy = CuttingProxy(url)
    async with Helix(proxy.url, agents=[*app.AGENTS, "elsewhere"]) as helix:
        await helix.run("scorer", "go", session_id="expired")
        await helix._runtime.retention.expire(timedelta(0))
        proxy.cut(b"agent_commit_v1")
        files = [
            File(data=b"\x00\xff", media_type="image/png"),
            File(url="https://example.com/a", media_type="a/b"),
        ]
        owner = {"user_id": "u1", "context": app.AWKWARD, "metadata": app.AWKWARD}
        await helix.run("desk", ["finish", *files], session_id="completed", idempotency_key="k", **owner)
        await helix.fork(
            "completed", (await helix.checkpoints("completed")).items[2].id, new_session_id="forked"
        )
        await helix.run("desk", "fail", session_id="failed")
        await (await helix.retry("failed")).result()
        await until(await helix.start("desk", "talk", session_id="interrupted"), "text_delta")
        await helix.interrupt("interrupted")
        await helix.run("desk", "spawn", session_id="companions")
        await helix.run("desk", "pause", session_id="paused")
        await helix.approve("paused", "own", by="manager-4")
        await helix.start("elsewhere", "hello", session_id="queued")
        await until(await helix.start("desk", "talk", session_id="mid-reply"), "text_delta")
        await until(await helix.start("desk", "crash", session_id="mid-tool"), "tool_end")
        await eventually(lambda: app.ran["slow"] == 2)
        os.kill(os.getpid(), signal.SIGKILL)


def _child(url):
    asyncio.run(fill_and_die(url))


def record():
    with ThrowawayPostgres() as server:
        migrate(server.url)
        child = multiprocessing.get_context("spawn").Process(target=_child, args=(server.url,))
        child.start()
        child.join()
        assert child.exitcode == -signal.SIGKILL
        options = ["--data-only", "--column-inserts", "--exclude-table=helix.*_migrations", server.url]
        dump = subprocess.check_output([Path(server.binaries) / "pg_dump", *options], text=True)
    lines = [line for line in dump.split("\n") if line and not line.startswith(("--", "SET ", "\\"))]
    STORED.mkdir(exist_ok=True)
    (STORED / our_migrations()[-1].name).write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    record()
