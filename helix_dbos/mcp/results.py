"""Turning a server's answer to a call into the value that the model gets, with nothing lost or repeated."""

import base64
import re
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress

from helix_dbos.errors import HelixError, InvalidInputError
from helix_dbos.files import TEXT_TYPE, WithFiles, mention
from helix_dbos.messages import File, clean_file
from helix_dbos.values.json import Json, JsonObject, dumps, loads
from helix_dbos.values.shapes import Shape

_DATA_URL = re.compile(r"data:([^,;]*)(?:;[^,;]*)*;base64,([\w+/=\r\n-]*)", re.ASCII)
_LONGEST_NAME = 200
_SHORTEST_COPY = 64
"""Base64 that is shorter than this could equal some other text by chance."""
_LONG_BASE64 = re.compile(rf"[A-Za-z0-9+/=\r\n]{{{_SHORTEST_COPY},}}")
_ANSWER_FIELDS = {"structuredContent", "isError", "resultType", "_meta"}
_BLOCK_FIELDS = {"type", "data", "mimeType", "resource", "uri", "blob", "annotations", "_meta"}


def result_of(answer: JsonObject, tool: str, output: Shape | None) -> WithFiles:
    """Return a call's result. Raises `HelixError` with the server's reason if it says that the call failed."""
    content, sent = answer.get("content") or [], answer.get("structuredContent")
    if sent is None and "content" not in answer:  # Some servers put their value in the answer itself.
        sent = {key: value for key, value in answer.items() if key not in _ANSWER_FIELDS} or None
    blocks = content if isinstance(content, list) else [content]
    files = {} if answer.get("isError") else dict(filter(None, map(_file, blocks)))
    words = _Words(blocks, files)
    texts = [words.for_block(block) for block in blocks]
    whole = words.without_binary(sent)
    structured = _unwrapped(whole)
    if sent is not None:
        known = {_comparable(part) for part in _repeatable(whole)}
        texts = [text for text in texts if text not in known and _comparable(words.parsed(text)) not in known]
    text = "\n".join(texts)

    if answer.get("isError"):
        reasons = [text, "" if sent is None else _as_text(structured)]
        raise HelixError("\n".join(filter(None, reasons)) or f"Tool '{tool}' failed.", code="tool_failed")
    value: Json = text if sent is None else structured
    if sent is not None and text.strip():
        value = {"content": text, "structuredContent": structured}
    if output is not None and (problem := _schema_problem(answer, output)):
        warning = f"The tool ran, but its result does not match its output schema. {problem}"
        value = {"warning": warning, "result": value}
    return WithFiles(value, list(files.values()))


def _file(block: Json) -> tuple[str, File] | None:
    """An image, a sound or a document, with the base64 that it came as."""
    match block:
        case {"type": "image" | "audio", "data": str(encoded), "mimeType": str(media_type)}:
            name = None
        case {
            "type": "resource",
            "resource": {"uri": str(uri), "blob": str(encoded), "mimeType": str(media_type)},
        }:
            name = None if uri.startswith("data:") else uri[:_LONGEST_NAME]
        case _:
            return None
    # What is not base64, or has no type, is described in words.
    with suppress(ValueError, InvalidInputError):
        if (data := base64.b64decode(encoded.rpartition(",")[2])) and not TEXT_TYPE.match(media_type):
            return encoded, clean_file(File(media_type=media_type, data=data, filename=name))
    return None


def in_words(value: Json) -> str:
    """Any JSON from a server as text, with its binary content described."""
    return _Words([], {}).for_block(value)


def _as_text(value: Json) -> str:
    return value if isinstance(value, str) else dumps(value).decode()


def _schema_problem(answer: JsonObject, output: Shape) -> str | None:
    if "structuredContent" not in answer:
        return "It has no structured content."
    try:
        output.load(answer["structuredContent"])
    except InvalidInputError as error:
        return _LONG_BASE64.sub("...", error.message)  # It quotes the value.
    return None


def _unwrapped(structured: Json) -> Json:
    """Servers wrap a value that is not an object in one."""
    is_wrapped = isinstance(structured, dict) and [*structured] == ["result"]
    return structured["result"] if is_wrapped else structured


def _repeatable(value: Json, *, top: bool = True) -> Iterator[Json]:
    """The parts of structured content that servers repeat as text: all of it, a field, or a list's items."""
    yield value
    if isinstance(value, list):
        for item in value:
            yield from _repeatable(item, top=False)
    elif isinstance(value, dict) and top:
        for item in value.values():
            yield from _repeatable(item, top=False)


def _comparable(value: Json) -> Hashable:
    """A form to compare by. Key order and null fields do not count, since serializers differ in those."""
    if isinstance(value, dict):
        return frozenset((key, _comparable(item)) for key, item in value.items() if item is not None)
    if isinstance(value, list):
        return tuple(map(_comparable, value))
    return (bool, value) if isinstance(value, bool) else value  # To Python, True equals 1.


class _Words:
    """Puts one answer's content into words. Base64 tells a model nothing, so a file is only mentioned."""

    def __init__(self, blocks: list[Json], files: Mapping[str, File]) -> None:
        self._files = files
        found = filter(None, map(self._binary, blocks))
        self._copies = {encoded: words for encoded, words in found if len(encoded) >= _SHORTEST_COPY}

    def _binary(self, value: Json) -> tuple[str, str] | None:
        found = _binary(value)
        return (found[0], mention(self._files[found[0]])) if found and found[0] in self._files else found

    def for_block(self, block: Json) -> str:
        match block:
            case {"type": "text", "text": str(text)}:
                return _as_text(self.without_binary(text))
            case {"type": "resource", "resource": {"text": str(text)} as resource}:
                return f"[resource: {self._facts(resource, 'uri', 'mimeType')}]\n{text}"
            case {"type": "resource_link"}:
                facts = self._facts(block, "uri", "name", "title", "mimeType", "size", "description")
                return f"[resource link: {facts}]"
        return _as_text(self.without_binary(block))

    def _facts(self, source: JsonObject, *keys: str) -> str:
        return _as_text(
            {key: self.without_binary(source[key]) for key in keys if source.get(key) is not None}
        )

    def parsed(self, text: str) -> Json:
        """The value that a text spells, or the text itself if it is not JSON."""
        try:
            return self.without_binary(loads(text))
        except ValueError:
            return text

    def without_binary(self, value: Json) -> Json:
        if binary := self._binary(value):
            encoded, description = binary
            if isinstance(value, str) or value.keys() <= _BLOCK_FIELDS:
                return description
            value = {key: description if item == encoded else item for key, item in value.items()}
        if isinstance(value, dict):
            return {key: self.without_binary(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.without_binary(item) for item in value]
        if isinstance(value, str):
            for encoded, description in self._copies.items():
                value = value.replace(encoded, description)
        return value


def _binary(value: Json) -> tuple[str, str] | None:
    """If a value is marked as binary content, its base64 and the words that stand for it."""
    match value:
        case {"type": "image" | "audio" as kind, "data": str(encoded), "mimeType": media_type}:
            return encoded, _left_out(kind, media_type, encoded)
        case {"data": str(encoded)} if _LONG_BASE64.fullmatch(encoded) and (
            "mimeType" in value or value.get("type") in ("image", "audio")
        ):
            return encoded, _left_out("data", value.get("mimeType"), encoded)
        case {"type": "resource", "resource": {"blob": str()} as resource}:
            return _binary(resource)
        case {"uri": str(uri), "blob": str(encoded)}:
            return encoded, _blob(uri, value.get("mimeType"), encoded)
        case str() if url := _DATA_URL.fullmatch(value):
            return url[2], _left_out("data", url[1], url[2])
    return None


def _blob(uri: str, media_type: Json, encoded: str) -> str:
    if TEXT_TYPE.match(str(media_type)):
        with suppress(ValueError):
            text = base64.b64decode(encoded).decode()
            return f"[resource: {_as_text({'uri': uri, 'mimeType': media_type})}]\n{text}"
    return _left_out("resource" if uri.startswith("data:") else f"resource {uri}", media_type, encoded)


def _left_out(what: str, media_type: Json, encoded: str) -> str:
    size = len("".join(encoded.rpartition(",")[2].split()).rstrip("=")) * 3 // 4
    return f"[{what} left out: {media_type or 'unknown type'}, {size:,} bytes]"
