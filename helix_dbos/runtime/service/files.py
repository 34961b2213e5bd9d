"""Reading a session's files and attachments."""

from collections.abc import Sequence
from dataclasses import dataclass

from helix_dbos.errors import NotFoundError
from helix_dbos.messages import File, Message
from helix_dbos.results import MAX_PAGE
from helix_dbos.session.contents import without_bytes
from helix_dbos.store import files, listing
from helix_dbos.store.database import Database
from helix_dbos.values.json import check_id, check_session_id


@dataclass
class StoredFiles:
    db: Database

    async def named(self, session_id: str, name: str) -> File:
        """A file that a tool has put."""
        session_id = check_session_id(session_id)
        try:
            return await files.read_file(self.db, session_id, check_id(name, "A file's name"))
        except NotFoundError:
            # If the session itself is missing, this raises the error that says so.
            await listing.session_info(self.db, session_id, brief=True)
            raise

    async def linked(self, session_id: str, digest: str) -> File:
        """The attachment or large result that a link names by its digest."""
        found = await files.find_content(self.db, session_id, digest) or await self._inline(
            session_id, digest
        )
        if found is None:
            raise NotFoundError(f"Session '{session_id}' has no such attachment.")
        return found

    async def _inline(self, session_id: str, digest: str) -> File | None:
        """Search the history for an attachment. Release 0.1 kept an attachment's bytes in its message."""
        cursor, more = None, True
        while more:
            page = await listing.messages(
                self.db, session_id, listing.Paging(cursor, MAX_PAGE), with_bytes=False
            )
            for file, data in (content for message in page for content in without_bytes(message)[1]):
                if file.digest == digest:
                    return File(media_type=file.media_type, data=data, filename=file.filename)
            cursor, more = page.next_cursor, page.next_cursor is not None
        return None

    async def attached(self, session_id: str, messages: Sequence[Message]) -> list[Message]:
        """Stored messages with their files' bytes."""
        return await files.made_whole(self.db, session_id, messages, results=False)
