"""Storing bytes, and naming them as a session's files."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass

from helix_dbos.limits import StoreLimits
from helix_dbos.messages import StoredFile
from helix_dbos.session.contents import Content
from helix_dbos.session.effects.base import LooseEffect
from helix_dbos.values.json import Json, dumps


@dataclass(frozen=True)
class KeepContents(LooseEffect):
    """Stores bytes, unless the session has them already."""

    name = "keep"

    contents: Sequence[Content]

    def arguments(self, session_id: str, limits: StoreLimits) -> Json:
        return [
            {
                "digest": file.digest,
                "label": dumps({"mediaType": file.media_type, "filename": file.filename}).decode(),
                "data": base64.b64encode(data).decode(),
            }
            for file, data in self.contents
        ]


@dataclass(frozen=True)
class WriteFile(LooseEffect):
    """Gives a name to bytes that are kept or, with no `file`, deletes that name."""

    name = "file"

    call_id: str
    file_name: str
    file: StoredFile | None

    def arguments(self, session_id: str, limits: StoreLimits) -> Json:
        file, named = self.file, {"call": self.call_id, "name": self.file_name}
        return (
            {**named, "mediaType": file.media_type, "size": file.size, "digest": file.digest}
            if file
            else named
        )


@dataclass(frozen=True)
class UndoFileWrites(LooseEffect):
    """Takes back what some calls have written, when their step turns their results into failures."""

    name = "unfile"

    call_ids: Sequence[str]

    def arguments(self, session_id: str, limits: StoreLimits) -> Json:
        return list(self.call_ids) or None
