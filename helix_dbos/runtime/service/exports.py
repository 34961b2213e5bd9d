"""Exporting all that is stored about a subject, one session tree at a time."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass

from helix_dbos.errors import no_session
from helix_dbos.messages import part_to_json
from helix_dbos.session.codec import message_from
from helix_dbos.session.formats import EXPORT_FORMAT, decoding
from helix_dbos.session.subject import Subject
from helix_dbos.store import documents, mentions, subjects
from helix_dbos.store.database import Database
from helix_dbos.store.files import made_whole
from helix_dbos.values.json import JsonObject

_ROOTS_PER_READ = 500


@dataclass
class Exports:
    db: Database

    async def documents(self, subject: Subject) -> AsyncGenerator[JsonObject, None]:
        """Yield one document for each session tree.

        Data that belongs to no session goes in the first document. If there is no session, it gets one of its own.
        """
        heading = {"format": EXPORT_FORMAT, "subject": subject.to_json()}
        rest, exported = await self._outside_sessions(subject), False
        async for tree in self._trees(subject):
            yield heading | rest | tree | {"schedules": rest["schedules"] + tree["schedules"]}
            rest, exported = _nothing_more(), True
        if subject.session_id is not None and not exported:
            raise no_session(subject.session_id)
        if any(rest.values()):
            yield heading | rest | {"session": None, "signals": []}

    async def _trees(self, subject: Subject) -> AsyncGenerator[JsonObject, None]:
        after = 0
        while roots := await subjects.roots(self.db, subject, after=after, limit=_ROOTS_PER_READ):
            after = roots[-1].key
            for root in roots:
                if tree := await documents.read_tree(self.db, root):
                    yield tree

    async def _outside_sessions(self, subject: Subject) -> JsonObject:
        if subject.session_id is not None:
            return _nothing_more()
        return {
            "schedules": await documents.read_schedules(self.db, subject),
            "spend": await documents.read_spend(self.db, subject),
            "owedStops": await subjects.child_stops(self.db, subject, []),
            "elsewhere": await self._elsewhere(subject.tenant_id, subject.user) if subject.user else [],
        }

    async def _elsewhere(self, tenant_id: str | None, user_id: str) -> list[JsonObject]:
        return [
            {
                "sessionId": found.session_id,
                "messages": [await self._whole(found.session_id, one) for one in found.messages + found.mail],
                "decisions": found.decisions,
            }
            async for found in mentions.search(self.db, tenant_id, user_id)
        ]

    async def _whole(self, session_id: str, body: JsonObject) -> JsonObject:
        with decoding(f"A message of session '{session_id}'"):
            stored = message_from(body, "user")
        [message] = await made_whole(self.db, session_id, [stored])
        return body | {"parts": list(map(part_to_json, message.parts))}


def _nothing_more() -> JsonObject:
    return {"schedules": [], "spend": [], "owedStops": [], "elsewhere": []}
