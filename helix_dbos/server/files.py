"""The routes that list and download files, and the links that lead to them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from urllib.parse import quote, urlencode

from helix_dbos.errors import InvalidInputError
from helix_dbos.messages import File, Message, Part, StoredFile
from helix_dbos.server.gate import Caller
from helix_dbos.server.requests import FileRequest, PageRequest
from helix_dbos.server.responses import Download
from helix_dbos.server.routing import Route
from helix_dbos.session.contents import large_result_of, without_bytes
from helix_dbos.values.json import check_id
from helix_dbos.wire.bodies import FilePageBody


async def files(caller: Caller, request: PageRequest) -> FilePageBody:
    """A page of the files that the session's tools have put."""
    await caller.admit("read")
    page = await caller.service.lists.files(request.session_id, cursor=request.cursor, limit=request.limit)
    return FilePageBody.of(page)


async def file(caller: Caller, request: FileRequest) -> Download:
    """Download a file, an attachment or a large result."""
    if (request.name is None) == (request.digest is None):
        raise InvalidInputError("Give exactly one of name and digest.")
    await caller.admit("read")
    if request.name is not None:
        return Download(await caller.service.files.named(request.session_id, request.name))
    return Download(await caller.service.files.linked(request.session_id, request.digest or ""))


def with_links(caller: Caller, messages: Iterable[Message]) -> list[Message]:
    """Stored messages with a URL for each file. A large result gets a last part, which links to the whole of it."""
    prefix, linked = _link_prefix(caller), []
    for message in messages:
        parts = [*without_bytes(message)[0].parts, *filter(None, [large_result_of(message)])]
        linked.append(replace(message, parts=tuple(_link(prefix, part) for part in parts)))
    return linked


async def without_links(caller: Caller, parts: Sequence[Part]) -> tuple[Part, ...]:
    """Parts that a page sends back, with the bytes in place of each link that this session gave it."""
    prefix, whole = _link_prefix(caller), []
    for part in parts:
        if isinstance(part, File) and part.url is not None and part.url.startswith(prefix):
            digest = check_id(part.url.removeprefix(prefix), "The link's digest")
            part = replace(
                part, url=None, data=(await caller.service.files.linked(caller.session_id, digest)).data
            )
        whole.append(part)
    return tuple(whole)


def _link_prefix(caller: Caller) -> str:
    """A link's URL up to its digest. It has no host, since a request's `Host` header cannot be trusted."""
    query = urlencode({"sessionId": caller.session_id, "digest": ""})
    return f"{quote(caller.request.scope.get('root_path', ''))}/file?{query}"


def _link(prefix: str, part: Part) -> Part:
    if not isinstance(part, StoredFile):
        return part
    return File(media_type=part.media_type, url=prefix + part.digest, filename=part.filename)


ROUTES = [Route("GET", "/files", files), Route("GET", "/file", file)]
