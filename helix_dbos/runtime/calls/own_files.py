"""`ctx.files`. What a tool writes is stored with its result, or not at all."""

import asyncio
import mimetypes
import threading
from collections.abc import Awaitable, Callable, Generator
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from helix_dbos.errors import InvalidInputError, NotFoundError
from helix_dbos.files import FileInfo
from helix_dbos.messages import File
from helix_dbos.results import MAX_PAGE
from helix_dbos.runtime.calls.open_call import OpenCall
from helix_dbos.runtime.tasks import through_outages
from helix_dbos.session.contents import Content
from helix_dbos.session.effects.base import LooseEffect
from helix_dbos.session.effects.files import KeepContents, WriteFile
from helix_dbos.session.sizes import SizeCheck
from helix_dbos.store import files, listing
from helix_dbos.values.json import check_id, clean_text


@dataclass(frozen=True)
class _Recorded:
    """What `put` and `delete` return to an async tool. The write counts even if the tool never awaits this."""

    check: Callable[[], Awaitable[object]]

    def __await__(self) -> Generator[Any, None, None]:
        yield from self.check().__await__()


class OwnFiles:
    """One call's `ctx.files`. An async tool gets awaitables from it. A sync tool, on its thread, gets plain values."""

    def __init__(self, call: OpenCall) -> None:
        self.open = True
        self._scope = call.scope
        self._call_id = call.call.tool_call_id
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self._written: dict[str, Content | None] = {}

    @property
    def effects(self) -> list[LooseEffect]:
        if not self._written:
            return []
        names = [
            WriteFile(self._call_id, name, content and content.file)
            for name, content in self._written.items()
        ]
        return [KeepContents([content for content in self._written.values() if content]), *names]

    def put(self, name: str, data: bytes | str, media_type: str | None = None) -> Any:
        name = check_id(name, "A file's name")
        if not isinstance(data, bytes | bytearray | memoryview | str):
            raise InvalidInputError(f"A file's data must be bytes or text, not {type(data).__name__}.")
        plain = "text/plain" if isinstance(data, str) else "application/octet-stream"
        guessed = mimetypes.guess_type(f"file{''.join(PurePosixPath(name).suffixes[-1:])}")[0] or plain
        encoded = clean_text(data).encode() if isinstance(data, str) else bytes(data)
        file = File(media_type=guessed if media_type is None else media_type, data=encoded)
        size = SizeCheck(f"The file {name!r}, in base64,", "step", self._scope.session.id, (), self._call_id)
        size.check(-(-len(encoded) // 3) * 4, self._scope.settings.limits.max_message_bytes)
        self._write(name, Content.of(encoded, check_id(file.media_type, "A file's media_type"), name))
        return _Recorded(partial(asyncio.sleep, 0)) if self._on_loop else None

    def get(self, name: str) -> Any:
        return self._for_tool(self._get(check_id(name, "A file's name")))

    def list(self) -> Any:
        return self._for_tool(self._list())

    def delete(self, name: str) -> Any:
        name = check_id(name, "A file's name")
        check = partial(self._check_existed, name, self._written.get(name, False))
        self._write(name, None)
        return _Recorded(check) if self._on_loop else self._for_tool(check())

    @property
    def _on_loop(self) -> bool:
        return threading.get_ident() == self._thread

    def _for_tool(self, work: Any) -> Any:
        return work if self._on_loop else asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def _write(self, name: str, content: Content | None) -> None:
        if not self.open:
            raise InvalidInputError(
                "The tool has returned, so this could no longer be stored with its result."
            )
        self._written[name] = content

    async def _check_existed(self, name: str, written: Content | bool | None) -> None:
        """Raise `NotFoundError` if the file that this call deleted did not exist.

        `written` is the call's earlier write to the file: its content, `None` for a delete, or `False` for no write.
        """
        if written is None:
            raise files.no_file(self._scope.session.id, name)
        if written is not False:
            return
        try:
            await through_outages(partial(files.find_file, self._scope.db, self._scope.session.id, name))
        except NotFoundError:
            if self._written.get(name, False) is None:
                del self._written[name]  # Otherwise it would delete a file that a parallel call puts.
            raise

    async def _get(self, name: str) -> File:
        if name not in self._written:
            return await through_outages(
                partial(files.read_file, self._scope.db, self._scope.session.id, name)
            )
        if (content := self._written[name]) is None:
            raise files.no_file(self._scope.session.id, name)
        return File(media_type=content.file.media_type, data=content.data, filename=name)

    async def _list(self) -> Any:
        found: dict[str, FileInfo] = {}
        cursor: str | None = "0"
        while cursor is not None:
            paging = listing.Paging(cursor, MAX_PAGE)
            page = await through_outages(
                partial(listing.files, self._scope.db, self._scope.session.id, paging)
            )
            found |= {file.name: file for file in page if file.name not in self._written}
            cursor = page.next_cursor
        for name, content in self._written.items():
            if content is not None:
                found[name] = FileInfo(name=name, size=content.file.size, media_type=content.file.media_type)
        return [found[name] for name in sorted(found)]
