"""Records a database as this release stores it: `python -m tests.release.record`.

Run it again whenever unreleased work changes what is stored. It replaces the dump of that work, even if the
migrations have been renamed, and keeps those of the migrations in `dumps.RELEASED` as they are.
"""

import asyncio
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

from helix_dbos import migrate
from helix_dbos.store.migration_plan import our_migrations
from helix_dbos.testing import CuttingProxy
from helix_dbos.testing.postgres import ThrowawayPostgres
from tests.release import app, shop
from tests.release.dumps import DUMPS, RELEASED, STORED
from tests.release.recording import desk_sessions, shop_sessions


async def fill_and_die(url):
    logging.disable(logging.ERROR)  # It fails things on purpose.
    app.hanging |= {"slow", "model", "on_result", "far"}
    proxy = CuttingProxy(url)
    async with shop.opened(proxy.url, "elsewhere", failover_after=60, drain_timeout=0) as helix:
        await desk_sessions.fill(helix, proxy)
        await shop_sessions.fill(helix, url)
        os.kill(os.getpid(), signal.SIGKILL)


def _child(url):
    asyncio.run(fill_and_die(url))


def record():
    name = our_migrations()[-1].name
    if name in RELEASED:
        sys.exit(f"{name} has been released, so its dump stays as it is.")
    with ThrowawayPostgres() as server:
        migrate(server.url)
        child = multiprocessing.get_context("spawn").Process(target=_child, args=(server.url,))
        child.start()
        child.join()
        assert child.exitcode == -signal.SIGKILL
        options = ["--data-only", "--column-inserts", "--exclude-table=helix.*_migrations", server.url]
        dumped = subprocess.run([Path(server.binaries) / "pg_dump", *options], capture_output=True, text=True)
        assert dumped.returncode == 0, dumped.stderr
    lines = [line for line in dumped.stdout.split("\n") if line and not line.startswith(("--", "SET ", "\\"))]
    for earlier in DUMPS:
        if earlier.name not in RELEASED:
            earlier.unlink()
    (STORED / name).write_text("\n".join(lines) + "\n")
    print(f"Recorded {name}.")


if __name__ == "__main__":
    record()
