"""How large a request may be, and how large its messages are, without a tokenizer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from helix_dbos.compaction import Compaction
from helix_dbos.files import TEXT_TYPE
from helix_dbos.history import BYTES_PER_TOKEN, TOKENS_PER_FILE
from helix_dbos.limits import Usage
from helix_dbos.messages import File, Message, Part, Reasoning, StoredFile, Text, ToolResult, part_to_json
from helix_dbos.values.json import dumps

ASSUMED_WINDOW = 128_000
MAX_FILE_BYTES = 20_000_000
"""Providers refuse a request by its bytes too. In base64, these stay under Anthropic's 32 MB."""

SMALLEST_WINDOW = 400
"""A refusal of fewer tokens than this is not mended by sending fewer still."""

_MOST_RESULT_TOKENS = 20_000
_TOKENS_PER_MESSAGE = 4


@dataclass(frozen=True, kw_only=True)
class TokenBudget:
    """A `Compaction` with every size filled in. `piece` is the most that a summariser reads and writes at once."""

    at: int
    keep: int
    result: int
    piece: int

    @staticmethod
    def of(options: Compaction, window: int | None, summariser_window: int | None) -> "TokenBudget":
        """A third of the window is left for the reply, and for what an estimate may miss."""
        at = options.at_tokens or (window or ASSUMED_WINDOW) * 2 // 3
        return TokenBudget(
            at=at,
            keep=at // 4 if options.keep_tokens is None else options.keep_tokens,
            result=options.max_result_tokens or max(min(at // 8, _MOST_RESULT_TOKENS), 100),
            piece=summariser_window * 5 // 6 if summariser_window else at * 5 // 4,
        )

    def within(self, tokens: float) -> "TokenBudget":
        """This budget, for a model that has shown that it takes no more than `tokens`."""
        tokens = max(tokens, SMALLEST_WINDOW)
        at = min(self.at, int(tokens))
        return replace(self, at=at, keep=self.keep * at // self.at, piece=min(self.piece, int(tokens)))


def tokens_in(text: str) -> int:
    return len(text.encode()) // BYTES_PER_TOKEN


def beginning(text: str, tokens: float) -> str:
    """As much of a text as has about so many tokens."""
    size = max(int(tokens * BYTES_PER_TOKEN), 1)
    return text[:size].encode()[:size].decode(errors="ignore") or text[:1]


def file_bytes(message: Message) -> int:
    return sum(map(_size, message.files))


def estimate(message: Message) -> int:
    return _TOKENS_PER_MESSAGE + sum(map(_estimate_part, message.parts))


def _size(file: File) -> int:
    return file.size if isinstance(file, StoredFile) else len(file.data or file.url or "")


def _estimate_part(part: Part) -> int:
    match part:
        case File():
            return _size(part) // BYTES_PER_TOKEN if TEXT_TYPE.match(part.media_type) else TOKENS_PER_FILE
        case Text() | Reasoning() | ToolResult():
            return tokens_in(part.text)
    return len(dumps(part_to_json(part))) // BYTES_PER_TOKEN


def latest_count(messages: Sequence[Message], first: int) -> tuple[int, int] | None:
    """The index of the latest reply from `first` on whose request a provider has counted, and that count."""
    for index in reversed(range(max(first, 0), len(messages))):
        if counted := Usage.from_json(messages[index].metadata.get("usage")).input_tokens:
            return index, counted
    return None
