"""Finding a subject's sessions, and removing the rows that belong to the subject."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

from helix_dbos.results import Status
from helix_dbos.session.subject import Subject
from helix_dbos.store.database import Database, query
from helix_dbos.store.locks import repeat_until_known
from helix_dbos.store.queries import load_queries
from helix_dbos.values.json import JsonObject, loads

SQL = load_queries("subjects")
_LEDGER_ROWS = 5000


@dataclass(frozen=True, slots=True)
class Root:
    key: int
    session_id: str
    parent_id: str | None


@dataclass(frozen=True, slots=True)
class Tree:
    """Each session's status by its id, and how many epochs each of their runs has had."""

    root: Root
    statuses: dict[str, Status] = field(default_factory=dict)
    epochs: dict[str, int] = field(default_factory=dict)


async def roots(db: Database, subject: Subject, *, after: int = 0, limit: int) -> list[Root]:
    named = asdict(subject) | {"after": after, "limit": limit}
    return [Root(*row) for row in await query(db, "find the sessions", SQL["roots"], **named)]


async def trees(db: Database, of: Sequence[Root]) -> list[Tree]:
    """The trees of those roots that still exist."""
    by_key = {root.key: Tree(root) for root in of}
    for row in await query(db, "read the sessions' children", SQL["members"], roots=list(by_key)):
        by_key[row.root].statuses[row.id] = row.status
        by_key[row.root].epochs.update(row.epochs or {})
    return [tree for tree in by_key.values() if tree.statuses]


async def delete_tree(db: Database, tree: Tree, *, only_as_read: bool) -> bool:
    """Whether this call deleted it. With `only_as_read`, a tree that has gained a run or an epoch stays."""
    named = {"roots": [tree.root.key], "epochs": sum(tree.epochs.values()) if only_as_read else None}
    return bool(await repeat_until_known(db, "erase the session", SQL["delete_tree"], named))


async def delete_signals(db: Database, subject: Subject, of: Sequence[Root]) -> None:
    """Delete the signals that these trees waited for, unless someone else's session did too."""
    keys = [root.key for root in of]
    await query(db, "erase the signals", SQL["delete_signals"], **asdict(subject), roots=keys)


async def delete_schedules(db: Database, subject: Subject, session_ids: Sequence[str]) -> None:
    named = asdict(subject) | {"session_ids": list(session_ids)}
    await query(db, "erase the schedules", SQL["delete_schedules"], **named)
    await query(db, "erase the schedules", SQL["clear_schedules"], **named)


async def child_stops(db: Database, subject: Subject, session_ids: Sequence[str]) -> list[JsonObject]:
    """The stops that the subject, or these sessions, still owe to children in other services."""
    named = asdict(subject) | {"session_ids": list(session_ids)}
    return [
        loads(row.request) for row in await query(db, "read the stops", SQL["export_child_stops"], **named)
    ]


async def delete_child_stops(db: Database, subject: Subject, session_ids: Sequence[str]) -> list[str]:
    """Returns the ids of the children that will now never be told."""
    named = asdict(subject) | {"session_ids": list(session_ids)}
    return [row.child_id for row in await query(db, "erase the stops", SQL["delete_child_stops"], **named)]


async def clear_ledger(db: Database, subject: Subject) -> None:
    """Take a user's id out of the ledger, or a tenant's together with its users'."""
    named = asdict(subject) | {"limit": _LEDGER_ROWS}
    while (await query(db, "erase the ledger's ids", SQL["clear_ledger"], **named))[0].cleared:
        pass
