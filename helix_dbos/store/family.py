"""A session's children: its companions, and deleting the whole tree."""

from dataclasses import dataclass

from helix_dbos.limits import Usage
from helix_dbos.results import Status
from helix_dbos.session.model import Session
from helix_dbos.store.database import Database, query

TREE = """
WITH RECURSIVE tree AS (
    SELECT key, status FROM {schema}.agent_sessions WHERE key = %(key)s
    UNION ALL SELECT s.key, s.status FROM {schema}.agent_sessions s JOIN tree ON s.parent = tree.key
)
"""
_WORKFLOWS = f"""{TREE}
SELECT r.id::text, CASE WHEN r.status IS NULL THEN s.epoch ELSE r.epochs END
FROM {{schema}}.agent_runs r JOIN {{schema}}.agent_sessions s ON s.key = r.session
WHERE r.session = ANY (ARRAY(SELECT key FROM tree))
"""
_COMPANIONS = """
SELECT s.companion, s.id, s.agent, s.status, s.dismissed, (
    SELECT json_agg(json_build_array(id, status, usage) ORDER BY start_version)
    FROM {schema}.agent_runs WHERE session = s.key AND status IS NOT NULL
) FROM {schema}.agent_sessions s WHERE s.parent = %(key)s AND s.companion IS NOT NULL
    AND EXISTS (SELECT FROM {schema}.agent_sessions WHERE key = %(key)s AND run_id = %(run)s AND epoch = %(epoch)s)
ORDER BY s.key
"""


@dataclass(frozen=True, slots=True)
class Companion:
    """A named child. `ended_runs` has the id, status and usage of each, oldest first."""

    name: str
    session_id: str
    agent: str
    status: Status
    dismissed: bool
    ended_runs: list[tuple[str, Status, Usage]]


async def companions(db: Database, parent: Session) -> list[Companion]:
    """A replaced owner of the parent's run sees none, so it cannot end one that its successor spawned."""
    found = []
    for name, session_id, agent, status, dismissed, runs in await query(
        db, "read companions", _COMPANIONS, key=parent.key, run=parent.run_id, epoch=parent.epoch
    ):
        ended = [(run_id, how, Usage(*counts)) for run_id, how, counts in runs or ()]
        found.append(Companion(name, session_id, agent, status, dismissed, ended))
    return found


async def dismiss(db: Database, session_id: str) -> None:
    """Free a companion's name. Its session stays, as a child like any other."""
    statement = "UPDATE {schema}.agent_sessions SET dismissed = true WHERE id = %(id)s"
    await query(db, "end the companion", statement, id=session_id)


async def tree_is_running(db: Database, key: int) -> bool:
    statement = f"{TREE} SELECT 1 FROM tree WHERE status IN ('queued', 'active') LIMIT 1"
    return bool(await query(db, "read the session's children", statement, key=key))


async def tree_workflows(db: Database, key: int) -> list[tuple[str, int]]:
    """Each run in a session's tree, and how many epochs it had."""
    return [(run_id, epochs) for run_id, epochs in await query(db, "read the runs", _WORKFLOWS, key=key)]


async def delete_tree(db: Database, key: int) -> None:
    """Delete a session. The foreign keys take its rows and its children with it."""
    await query(db, "delete the session", "DELETE FROM {schema}.agent_sessions WHERE key = %(key)s", key=key)
