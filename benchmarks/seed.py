"""Filling a database quickly: the runtime makes a finished session and a paused one, and SQL copies them."""

import asyncio
from collections.abc import Mapping
from datetime import timedelta

import psycopg

from benchmarks.fake import Fake
from benchmarks.meter import Figures
from benchmarks.peers.helix import FakeModel
from helix_dbos import Agent, Helix, tool

GROUP = 10
"""How many neighbouring sessions share a user, a `metadata` value and a `context` value."""

_RUN = "md5('run' || n)::uuid"
_WORKFLOW = f"replace(workflow_uuid, %(run)s, {_RUN}::text)"
_OF_SESSION, _OF_WORKFLOW = "session = %(key)s", "position(%(run)s IN workflow_uuid) > 0"
_SESSION = {
    "key": "n + 100",
    "id": "'session-' || n",
    "run_id": _RUN,
    "user_id": f"'user-' || n / {GROUP}",
    "metadata": f"jsonb_build_object('topic', n / {GROUP}, 'app', 'desk')",
    "context": f"jsonb_build_object('tenant', n / {GROUP}, 'region', 'north')",
}
_CHILD = {"session": _SESSION["key"], "run_id": _RUN}
_COPIES: Mapping[str, tuple[str, Mapping[str, str]]] = {
    "agent_sessions": ("key = %(key)s", _SESSION),
    "agent_states": (_OF_SESSION, _CHILD),
    "agent_filters": (
        _OF_SESSION,
        _CHILD
        | {"value": f"CASE kind WHEN 'metadata' THEN {_SESSION['metadata']} ELSE {_SESSION['context']} END"},
    ),
    "agent_messages": (_OF_SESSION, _CHILD),
    "agent_facts": (_OF_SESSION, _CHILD),
    "agent_checkpoints": (_OF_SESSION, _CHILD | {"id": "md5(id::text || n)::uuid"}),
    "agent_runs": (_OF_SESSION, _CHILD | {"id": _RUN}),
    "agent_pending": (_OF_SESSION, _CHILD | {"key": _SESSION["key"]}),
    "agent_mail": (_OF_SESSION, {"session": _SESSION["key"], "key": _SESSION["key"]}),
    "agent_chunk_rows": (_OF_SESSION, _CHILD),
    "workflow_status": (_OF_WORKFLOW, {"workflow_uuid": _WORKFLOW}),
    "operation_outputs": (_OF_WORKFLOW, {"workflow_uuid": _WORKFLOW}),
}


@tool(requires_approval=True)
async def fetch() -> str:
    """Fetch a document."""
    return "A document."


def seeded_agent() -> Agent:
    """The agent of every seeded session. The prompt "0" ends at once, and "1" pauses."""
    return Agent("agent", model=FakeModel(Fake()), tools=[fetch])


def _copy(connection: psycopg.Connection, original: str, numbers: str) -> None:
    found = connection.execute("SELECT key, run_id::text FROM helix.agent_sessions WHERE id = %s", [original])
    [(key, run)] = found.fetchall()
    for table, (where, changed) in _COPIES.items():
        names = [column.name for column in connection.execute(f"TABLE helix.{table} LIMIT 0").description]
        values = ", ".join(changed.get(name, f'"{name}"') for name in names)
        connection.execute(
            f"INSERT INTO helix.{table} OVERRIDING SYSTEM VALUE SELECT {values} FROM ({numbers}) numbers, "
            f"(SELECT * FROM helix.{table} WHERE {where}) original ORDER BY n",
            {"key": key, "run": run},
        )


def _multiply(url: str, stored: int, conditions: Mapping[str, str]) -> None:
    """Copy each original session to those of the numbers `n` below `stored` that meet its condition."""
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("SET session_replication_role = replica")  # Copies need no foreign key checks.
        for original, condition in conditions.items():
            _copy(connection, original, f"SELECT n FROM generate_series(0, {stored - 1}) n WHERE {condition}")
        for table in ("agent_sessions", "agent_pending", "agent_mail"):
            connection.execute(f"ALTER TABLE helix.{table} ALTER key RESTART {stored + 100}")
        connection.execute("VACUUM ANALYZE")
        connection.execute("CHECKPOINT")


async def seed(url: str, *, stored: int, paused: int) -> Figures:
    """Store `session-0` and up. Those whose numbers are multiples of `stored // paused` wait for approval."""
    agent, filtered = seeded_agent(), {"metadata": {"app": "desk"}, "context": {"region": "south"}}
    async with Helix(url, agents=[agent]) as helix:
        assert (await helix.run(agent, "0", session_id="finished", **filtered)).status == "completed"
        assert (await helix.run(agent, "1", session_id="paused", **filtered)).status == "paused"
    rest = f"mod(n, {stored // paused})"
    await asyncio.to_thread(_multiply, url, stored, {"finished": f"{rest} <> 0", "paused": f"{rest} = 0"})
    return {}


async def seed_timers(url: str, timers: int) -> None:
    """Store so many sessions, each with a timer for tomorrow."""
    if timers:
        async with Helix(url, worker=False) as helix:
            await helix.send("agent", "Wake up.", session_id="asleep", at=timedelta(days=1))
        await asyncio.to_thread(_multiply, url, timers - 1, {"asleep": "true"})
