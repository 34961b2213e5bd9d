"""Reading a session's stored bytes. Every query names the session, so a digest cannot reach another's files."""

from collections.abc import Sequence
from operator import attrgetter

from helix_dbos.errors import CorruptRowError, NotFoundError
from helix_dbos.files import is_text
from helix_dbos.messages import File, Message, StoredFile
from helix_dbos.session.contents import stored_apart, with_bytes
from helix_dbos.session.formats import check_row_format, decoding
from helix_dbos.store.database import Database, query
from helix_dbos.store.queries import load_queries
from helix_dbos.values.json import loads

SQL = load_queries("files")


def no_file(session_id: str, name: str) -> NotFoundError:
    return NotFoundError(f"Session '{session_id}' has no file named {name!r}.")


async def find_content(db: Database, session_id: str, digest: str) -> File | None:
    """Some bytes, with the type and the name that they were first stored under."""
    if not (found := await query(db, "read the file", SQL["content"], id=session_id, digest=digest)):
        return None
    slices = sorted(found, key=attrgetter("place"))
    with decoding("A file"):
        check_row_format(slices[0].format)
        label, data = loads(slices[0].label), b"".join(row.data for row in slices)
        return File(media_type=label["mediaType"], data=data, filename=label["filename"])


async def read_bytes(db: Database, session_id: str, file: StoredFile) -> bytes:
    if (content := await find_content(db, session_id, file.digest)) is None or content.data is None:
        raise CorruptRowError(
            f"The bytes of {file.filename or file.media_type!r} in session '{session_id}' are not stored. "
            "Unless the session has just been deleted, restore agent_contents and agent_blobs."
        )
    return content.data


async def read_texts(db: Database, session_id: str, messages: Sequence[Message]) -> dict[str, bytes]:
    """The bytes of these messages' text files, by digest."""
    files = (file for message in messages for file in stored_apart(message, results=False))
    return {file.digest: await read_bytes(db, session_id, file) for file in files if is_text(file)}


async def find_file(db: Database, session_id: str, name: str) -> StoredFile:
    """A file that a tool has put, without its bytes. Raises `NotFoundError`."""
    for row in await query(db, "read the file", SQL["file"], id=session_id, name=name):
        with decoding("A file"):
            check_row_format(row.format)
        if row.digest is not None:
            return StoredFile(media_type=row.media_type, filename=name, digest=row.digest, size=row.size)
    raise no_file(session_id, name)


async def read_file(db: Database, session_id: str, name: str) -> File:
    file = await find_file(db, session_id, name)
    return File(media_type=file.media_type, data=await read_bytes(db, session_id, file), filename=name)


async def made_whole(
    db: Database, session_id: str, messages: Sequence[Message], *, results: bool = True
) -> list[Message]:
    """Stored messages with their files' bytes and, with `results`, the whole of each large result."""
    contents: dict[str, bytes] = {}
    whole = []
    for message in messages:
        lacking = stored_apart(message, results=results)
        for file in lacking:
            if file.digest not in contents:
                contents[file.digest] = await read_bytes(db, session_id, file)
        whole.append(with_bytes(message, contents, results=results) if lacking else message)
    return whole
