"""What an untrusted caller sent: a message, as text or a list of text and file parts, and metadata."""

import binascii
from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import Field, SkipValidation, ValidationError, WrapValidator
from typing_extensions import TypeAliasType

from helix_dbos.errors import InvalidInputError
from helix_dbos.messages import File, UserInput
from helix_dbos.server.parsing import Received
from helix_dbos.values.json import JsonObject, dumps
from helix_dbos.wire.failures import RequestRefused

_NO_MESSAGE = "message must be text, or a list of text and file parts."
_NO_PART = "Each part of a message is text, {type: 'text', text}, or {type: 'file', mediaType, data or url}."


class TextPart(Received):
    """Some of a message's text."""

    type: Literal["text"]
    text: str


class FilePart(Received):
    """An attachment, with exactly one of `data` and `url`."""

    type: Literal["file"]
    media_type: str
    data: str | None = Field(default=None, json_schema_extra={"contentEncoding": "base64"})
    url: str | None = None
    filename: SkipValidation[str | None] = None  # `File` checks it.

    def read(self, *, urls: bool) -> File:
        if (self.data is None) == (self.url is None):
            raise InvalidInputError(_NO_PART)
        if self.url is not None:
            check_file_url(self.url, allowed=urls)
        try:
            data = None if self.data is None else binascii.a2b_base64(self.data, strict_mode=True)
        except ValueError:
            raise InvalidInputError("A file's data must be base64.") from None
        return File(media_type=self.media_type, data=data, url=self.url, filename=self.filename)


def _with_plain_errors(value: object, inner: Callable[[object], object]) -> object:
    try:
        return inner(value)
    except ValidationError:
        raise ValueError(_NO_PART if isinstance(value, list) else _NO_MESSAGE) from None


Input = TypeAliasType(
    "Input",
    Annotated[
        str | Annotated[list[str | TextPart | FilePart], Field(fail_fast=True)],
        WrapValidator(_with_plain_errors),
    ],
)


def read_input(message: Input, *, urls: bool) -> UserInput:
    """Decode a message's files. One may be a URL only if `urls`."""
    if isinstance(message, str):
        return message
    return [_read_part(part, urls) for part in message]


def _read_part(part: str | TextPart | FilePart, urls: bool) -> str | File:
    if isinstance(part, FilePart):
        return part.read(urls=urls)
    return part if isinstance(part, str) else part.text


def check_metadata(metadata: JsonObject | None, *, max_bytes: int) -> None:
    if metadata and (size := len(dumps(metadata))) > max_bytes:
        raise RequestRefused(
            413,
            f"metadata is {size} bytes, over the limit of {max_bytes}. "
            "The app can raise it with max_metadata_bytes=.",
        )


def check_file_url(url: str, *, allowed: bool) -> None:
    """Refuse a file by URL unless the app has `allowed` those, and this one is on the web."""
    if not allowed:
        raise InvalidInputError("Send the file's data. The app can allow URLs with allow_file_urls=True.")
    # A provider would read gs:// or s3:// with the app's own credentials.
    if not url.lower().startswith(("https://", "http://")):
        raise InvalidInputError("A file's url must be an http or https one.")
