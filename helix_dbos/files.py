"""The files that a session's tools keep, and that a tool returns."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeGuard

from helix_dbos.errors import InvalidInputError
from helix_dbos.messages import File, Part, clean_file
from helix_dbos.values.json import Json

TEXT_TYPE = re.compile(r"text/|application/(.*\+)?(json|xml|yaml)\b")
"""Matches the media type of a file that a model can read as text."""


@dataclass(frozen=True, slots=True, kw_only=True)
class FileInfo:
    """A file that a tool has put in a session. Its `size` is in bytes."""

    name: str
    size: int
    media_type: str


class Files(Protocol):
    """The session's named files, as `ctx.files`. An async tool awaits each method, and a sync tool just calls it.

    A call sees its own writes at once. They are stored with the call's result, and only if the call succeeds.
    """

    def put(self, name: str, data: bytes | str, media_type: str | None = None) -> Any:
        """Write or replace a file. Text is stored as UTF-8. By default, the type is guessed from the name."""

    def get(self, name: str) -> Any:
        """Return a `File`, or raise `NotFoundError`."""

    def list(self) -> Any:
        """Return a `FileInfo` for each file, in the order of their names."""

    def delete(self, name: str) -> Any:
        """Remove a file, or raise `NotFoundError`."""


@dataclass(frozen=True, slots=True)
class WithFiles:
    """A tool's result, and the files that go to the model with it."""

    value: Json
    files: Sequence[File] = ()

    @staticmethod
    def of(returned: object) -> "WithFiles":
        """Read what a tool returned. In a list of text and files, a line of text marks each file's place."""
        if isinstance(returned, WithFiles):
            return returned
        items: Sequence[Any] = returned if isinstance(returned, list | tuple) else [returned]
        if not (files := [clean_file(item) for item in items if isinstance(item, File)]):
            return WithFiles(returned)
        for item in items:
            if not isinstance(item, str | File):
                raise InvalidInputError(
                    f"Beside a File, a result may only list text, not {type(item).__name__}."
                )
        return WithFiles("\n".join(item if isinstance(item, str) else mention(item) for item in items), files)


def is_text(part: Part) -> TypeGuard[File]:
    """Whether this is a file of text, and not only a link to one."""
    return isinstance(part, File) and part.url is None and TEXT_TYPE.match(part.media_type) is not None


def mention(file: File) -> str:
    """The words that stand for a file in a text."""
    return f"[file: {', '.join(filter(None, (file.filename, file.media_type)))}]"
