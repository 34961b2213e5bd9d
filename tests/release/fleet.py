"""Processes of the first release and of this one on one database, and what their callers were told."""

import asyncio
import json
import os
import sys
from functools import partial

from helix_dbos import Helix, HelixError
from helix_dbos.messages import HIDDEN
from tests.faults import workload
from tests.faults.audit import Promises, audit, come_to_rest
from tests.release import office
from tests.release.first_release import CHECKOUT, run
from tests.support.sql import execute
from tests.support.waiting import eventually

OLD, NEW = "old", "new"


class Process:
    """A replica. Any verb of its `Helix` can be awaited, and gives its result's status or text."""

    def __init__(self, replica, port):
        self.replica, self.pid, self._port = replica, replica.pid, port

    def __getattr__(self, verb):
        return partial(self._call, verb)

    async def _call(self, verb, *arguments, **options):
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        try:
            writer.write(json.dumps([verb, arguments, options]).encode() + b"\n")
            answer = json.loads(await reader.read())
        finally:
            writer.close()
        if "error" in answer:
            raise HelixError.from_json(answer["error"])
        return answer["result"]

    async def kill(self):
        self.replica.kill()
        await self.replica.exited()


class Fleet:
    """The database begins as the first release's `migrate` leaves it."""

    def __init__(self, url, site, replicas):
        self.url, self.ledger, self._site, self._replicas = url, replicas.ledger, site, replicas
        self.promises = {}
        workload.create_effects(url)

    async def start(self, release, **options):
        site = self._site if release == OLD else None
        replica = await self._replicas.start(office.serve, self.url, site=site, **options)
        [listening] = self.ledger.events("listening", pid=replica.pid)
        assert listening["code"] == str((site or CHECKOUT) / "helix_dbos" / "__init__.py")
        return Process(replica, listening["port"])

    def sql(self, statement, *values):
        return execute(self.url, statement, values or None)

    def column(self, session_id, expression):
        [(value,)] = self.sql(f"SELECT {expression} FROM helix.agent_sessions s WHERE id = %s", session_id)
        return value

    def children(self, session_id):
        oldest_first = "SELECT id FROM helix.agent_sessions WHERE parent = s.key ORDER BY key"
        return self.column(session_id, f"ARRAY({oldest_first})")

    def pending(self, session_id):
        unanswered = (
            "SELECT call_id FROM helix.agent_pending WHERE session = s.key AND NOT settled AND answer IS NULL"
        )
        return self.column(session_id, f"ARRAY({unanswered} ORDER BY key)")

    def on_dbos_queue(self, session_id):
        waiting = "status = 'ENQUEUED' AND workflow_uuid LIKE 'helix.%%.' || s.run_id || '.' || s.epoch"
        return self.column(session_id, f"EXISTS (SELECT FROM helix.workflow_status WHERE {waiting})")

    def models_asked(self, tag):
        """The process of each request that a message led to."""
        return [event["pid"] for event in self.ledger.events("asked", tag=tag)]

    async def send(self, process, session_id, steps="", *, agent="desk"):
        """Begin a turn, and return its tag. A first turn's tag is its session's id."""
        sent = self.promises.setdefault(session_id, Promises(session_id)).messages
        tag = f"{session_id}-{len(sent)}" if sent else session_id
        await process.start(agent, f"{tag} {steps}", session_id=session_id)
        sent.append(f"{tag} {steps}")
        return tag

    async def mail(self, process, session_id, steps="", *, mode="steer"):
        """Send a message to a session that has had one, whatever it is doing, and return its tag."""
        told = self.promises[session_id]
        tag = f"{session_id}-{len(told.messages)}"
        await process.send("desk", message := f"{tag} {steps}", session_id=session_id, mode=mode)
        told.messages.append(message)
        told.modes[message] = mode
        return tag

    async def rest(self):
        async with Helix(self.url, worker=False, retention=None) as helix:
            await come_to_rest(helix, *self.promises.values())

    async def turn(self, process, session_id, steps="", *, ends="completed"):
        tag = await self.send(process, session_id, steps)
        assert await process.result(session_id) == ends
        return tag

    async def hang(self, process, session_id, steps, **options):
        """Begin a turn, and wait until it has reached its `!`."""
        tag = await self.send(process, session_id, steps, **options)
        await self.ledger.wait("reached", tag=tag)
        return tag

    async def approve(self, process, session_id):
        [call] = self.pending(session_id)
        assert await process.approve(session_id, call, by=f"p{process.pid}") == "accepted"
        if "." not in call:  # A sub-agent's answer is on its own row.
            self.promises.setdefault(session_id, Promises(session_id)).answers[call] = f"p{process.pid}"

    async def reach(self, status, *session_ids):
        """Wait until these sessions have this status."""

        def reached():
            found = {name: self.column(name, "status") for name in session_ids}
            assert found == dict.fromkeys(session_ids, status)
            return True

        await eventually(reached, interval=0.1)

    async def problems(self):
        """The audit of every session that was sent a message, and of their children."""
        async with Helix(self.url, worker=False, retention=None) as helix:
            children = []
            for child in (child for parent in self.promises for child in self.children(parent)):
                said = [
                    m.text
                    for m in await helix.messages(child)
                    if m.role == "user" and HIDDEN not in m.metadata
                ]
                children.append(Promises(child, doubtful=said))
            return await audit(helix, self.url, self.ledger, [*self.promises.values(), *children])


def migrate_with(site, url):
    """Run the `migrate` command of the release that is installed in `site`."""
    environment = os.environ | {"PYTHONPATH": str(site), "HELIX_DATABASE_URL": url}
    run(sys.executable, site / "bin" / "helix-dbos", "migrate", env=environment)
    assert execute(url, "SELECT count(*) FROM helix.agent_migrations") == [(1,)]
