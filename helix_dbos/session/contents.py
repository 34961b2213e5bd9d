"""Taking bytes out of messages, to be stored apart, and putting them back."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from helix_dbos.files import is_text, mention
from helix_dbos.messages import LARGE_RESULT, File, Message, Part, StoredFile
from helix_dbos.values.json import loads


class Content(NamedTuple):
    """Bytes that are about to be stored, and the part that will stand for them."""

    file: StoredFile
    data: bytes

    @staticmethod
    def of(data: bytes, media_type: str, filename: str | None = None) -> "Content":
        digest = hashlib.sha256(data).hexdigest()
        return Content(
            StoredFile(media_type=media_type, filename=filename, digest=digest, size=len(data)), data
        )


def without_bytes(message: Message) -> tuple[Message, list[Content]]:
    """A message as it is stored, and the contents of its files."""
    parts: list[Part] = []
    contents: list[Content] = []
    for part in message.parts:
        if isinstance(part, File) and part.data is not None:
            contents.append(Content.of(part.data, part.media_type, part.filename))
            part = contents[-1].file
        parts.append(part)
    return replace(message, parts=tuple(parts)) if contents else message, contents


def text_of(file: File, contents: Mapping[str, bytes]) -> str:
    """A file as words: its mention and, if it is text, what it says. `contents` has stored bytes by digest."""
    data = contents.get(file.digest) if isinstance(file, StoredFile) else file.data
    return f"{mention(file)}\n{data.decode(errors='replace')}" if data and is_text(file) else mention(file)


def result_text(message: Message, contents: Mapping[str, bytes]) -> str:
    """A tool's result, followed by what its text files say."""
    return "\n".join(
        [message.tool_result.text, *(text_of(file, contents) for file in message.files if is_text(file))]
    )


def large_result_of(message: Message) -> StoredFile | None:
    """If a stored message has only the beginning of its result, the file that holds all of it."""
    if (whole := message.metadata.get(LARGE_RESULT)) is None:
        return None
    media_type = "application/json" if whole["json"] else "text/plain"
    return StoredFile(media_type=media_type, digest=whole["digest"], size=whole["size"])


def stored_apart(message: Message, *, results: bool = True) -> list[StoredFile]:
    """What a stored message lacks: its files' bytes and, with `results`, the rest of a large result."""
    files = [part for part in message.parts if isinstance(part, StoredFile)]
    return [*files, whole] if results and (whole := large_result_of(message)) else files


def with_bytes(message: Message, contents: Mapping[str, bytes], *, results: bool = True) -> Message:
    """Make a stored message whole again, given the bytes of `stored_apart` by digest."""
    parts = [
        File(media_type=part.media_type, data=contents[part.digest], filename=part.filename)
        if isinstance(part, StoredFile)
        else part
        for part in message.parts
    ]
    metadata = dict(message.metadata)
    if results and (whole := metadata.pop(LARGE_RESULT, None)):
        text = contents[whole["digest"]].decode()
        parts[0] = replace(message.tool_result, result=loads(text) if whole["json"] else text)
    return replace(message, parts=tuple(parts), metadata=metadata)
