"""A user's messages and decisions in other people's sessions: finding them, and taking the user out."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from helix_dbos.messages import APPROVAL, AUTHOR
from helix_dbos.session.formats import decoding
from helix_dbos.store.database import Database, Row, query
from helix_dbos.store.locks import repeat_until_known
from helix_dbos.store.queries import load_queries
from helix_dbos.values.json import JsonObject, dumps, loads

SQL = load_queries("mentions")
ERASED = "[Erased]"
"""Takes the place of a message's parts. The message itself stays, because a history has no gaps."""
_SESSIONS_PER_SEARCH = 100


@dataclass
class Mentions:
    """Where one session names a user, and the rows that it would have without them."""

    user_id: str
    key: int
    session_id: str
    version: int
    messages: list[JsonObject] = field(default_factory=list)
    mail: list[JsonObject] = field(default_factory=list)
    decisions: list[JsonObject] = field(default_factory=list)
    new_rows: dict[tuple[str, str], str] = field(default_factory=dict)

    def add(self, row: Row) -> None:
        """Examine a row whose text contains the user's id. The match may be a coincidence, which changes nothing."""
        lines = row.stored.split("\n") if row.kind == "chunks" else [row.stored]
        before = list(map(loads, lines))
        if (after := [self._without_user(row, body) for body in before]) != before:
            self.new_rows[row.kind, row.name] = b"\n".join(map(dumps, after)).decode()

    def _without_user(self, row: Row, body: JsonObject) -> JsonObject:
        match row.kind:
            case "mail" if self._wrote(body):
                self.mail.append(body)
            case "message" if self._wrote(body):
                self.messages.append(body)
                return _blanked(body)
            case "message" | "staged" if body.get("metadata", {}).get(APPROVAL, {}).get("by") == self.user_id:
                metadata = body["metadata"]
                return body | {"metadata": metadata | {APPROVAL: metadata[APPROVAL] | {"by": None}}}
            case "answer" if body["by"] == self.user_id:
                self.decisions.append({"toolCallId": row.name, **body})
                return body | {"by": None}
            case "compaction":
                return body | {"kept": [_blanked(one) if self._wrote(one) else one for one in body["kept"]]}
            case "chunks" if body.get("type") == "message_added" and body.get("author") == self.user_id:
                return _without(body, "author") | {"text": ERASED}
        return body

    def _wrote(self, message: JsonObject) -> bool:
        return bool(message.get("metadata", {}).get(AUTHOR) == self.user_id)


def _blanked(message: JsonObject) -> JsonObject:
    parts = [{"type": "text", "text": ERASED}]
    return message | {"parts": parts, "metadata": _without(message["metadata"], AUTHOR)}


def _without(body: JsonObject, name: str) -> JsonObject:
    return {key: value for key, value in body.items() if key != name}


async def search(db: Database, tenant_id: str | None, user_id: str) -> AsyncIterator[Mentions]:
    """The sessions of a tenant, or of none, that are not the user's own but name them."""
    named, after = {"tenant_id": tenant_id, "user_id": user_id, "limit": _SESSIONS_PER_SEARCH}, 0
    while found := await query(db, "search the sessions", SQL["next_sessions"], **named, after=after):
        after = found[-1].key
        for mentions in await find(db, user_id, [row.key for row in found]):
            yield mentions


async def find(db: Database, user_id: str, keys: list[int]) -> list[Mentions]:
    sessions: dict[int, Mentions] = {}
    quoted_id = dumps(user_id).decode()
    for row in await query(db, "search the sessions", SQL["find"], keys=keys, quoted_id=quoted_id):
        with decoding(f"Session '{row.id}'"):
            sessions.setdefault(row.key, Mentions(user_id, row.key, row.id, row.version)).add(row)
    return [mentions for mentions in sessions.values() if mentions.new_rows or mentions.mail]


async def rewrite(db: Database, mentions: Mentions) -> None:
    """Store the new rows, unless the session has changed since they were made or a process is running it."""
    parts = (part for message in mentions.messages for part in message["parts"])
    named = {
        "key": mentions.key,
        "version": mentions.version,
        "kinds": [kind for kind, _ in mentions.new_rows],
        "names": [name for _, name in mentions.new_rows],
        "texts": list(mentions.new_rows.values()),
        "digests": [part["digest"] for part in parts if "digest" in part],
    }
    await repeat_until_known(db, "erase the user from a session", SQL["rewrite"], named)
