"""Storing signals, and finding them for the calls that wait."""

from collections.abc import Collection

from helix_dbos.answers import Answer
from helix_dbos.session.codec import moment
from helix_dbos.session.formats import check_row_format, decoding
from helix_dbos.session.ids import new_id
from helix_dbos.store.database import Database, Queryable, query
from helix_dbos.store.locks import repeat_until_known
from helix_dbos.store.queries import load_queries
from helix_dbos.values.json import loads

SQL = load_queries("signals")


async def add(db: Database, key: str, payload: str) -> bool:
    """Store a signal, and return whether this is the key's first payload."""
    named = {"key": key, "payload": payload, "attempt": new_id()}
    return bool(await repeat_until_known(db, "store the signal", SQL["add"], named))


async def add_in(transaction: Queryable, key: str, payload: str) -> bool:
    named = {"key": key, "payload": payload, "attempt": new_id()}
    return bool(await query(transaction, "store the signal", SQL["add_in_transaction"], **named))


async def announce(db: Database, key: str, limit: int) -> tuple[list[str], list[str]]:
    """Make the sessions that wait for a key due, and return the ids of up to `limit` of them, in two lists.

    The first has those that are now due. The second has those that were passed over, because another transaction
    had locked the session or the key.
    """
    [row] = await query(db, "announce the signal", SQL["announce"], key=key, limit=limit)
    due = row.due[:limit]
    return due, [one for one in row.waiting if one not in row.due][: limit - len(due)]


async def announce_all(db: Database, limit: int) -> None:
    """Announce up to `limit` of the signals that are not announced yet, such as those from an app's transaction."""
    await query(db, "announce signals", SQL["announce_all"], limit=limit)


async def find(db: Database, keys: Collection[str]) -> dict[str, Answer]:
    """The stored signals with these keys, each in the form of an answer to a call that waits for it."""
    found = await query(db, "read the signals", SQL["payloads"], keys=list(keys)) if keys else []
    with decoding("A signal"):
        check_row_format(max((row.format for row in found), default=0))
        return {row.key: Answer("result", loads(row.payload), at=moment(row.created_at)) for row in found}
