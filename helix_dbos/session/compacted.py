"""What a session's model is sent in place of its older messages. The history itself never changes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from helix_dbos.compaction import READ_RESULT
from helix_dbos.files import is_text
from helix_dbos.history import SUMMARY_ID
from helix_dbos.messages import HIDDEN, LARGE_RESULT, Message, Text

_INTRODUCTION = "The earlier part of this conversation has been replaced by this summary of it:"
_SHORTEST_CLEARED = 200
"""A result of fewer characters costs no more than the note that would replace it."""


@dataclass(frozen=True, kw_only=True)
class Compacted:
    """Where a session's compaction stands. The numbers are positions in its history."""

    base: int = 0
    """The summary stands for the messages before this."""
    cleared: int = 0
    """The tool results from `base` up to this are left out."""
    start: int = 0
    """A run loads the history from here. That is before `base` if it would otherwise lack its latest reply."""
    made_at: int = 0
    """The replies from here on were asked for with this compaction, so their token counts reflect it."""
    summary: str = ""
    kept: tuple[Message, ...] = ()
    """The user's messages from before `base` that still say what the task is."""
    replies: int = 0
    """How many assistant messages come before `base`."""

    @cached_property
    def head(self) -> Sequence[Message]:
        """What is sent ahead of the messages from `base` on."""
        summary = Message("user", (Text(f"{_INTRODUCTION}\n\n{self.summary}"),), {HIDDEN: True}, SUMMARY_ID)
        return (summary, *self.kept) if self.base else ()


NOT_COMPACTED = Compacted()


def by_reference(message: Message) -> Message:
    """A recent message as it is sent. A large result loses its text files, which the model can read with a tool."""
    if LARGE_RESULT not in message.metadata:
        return message
    return replace(message, parts=tuple(part for part in message.parts if not is_text(part)))


def cleared(message: Message) -> Message:
    """A message as it is sent once it is old. Only a tool's result is cleared."""
    if message.role != "tool" or (len(message.parts) == 1 and len(message.text) < _SHORTEST_CLEARED):
        return message
    result = message.tool_result
    note = f'[Cleared to save room. {READ_RESULT} has it, under the handle "{result.tool_call_id}".]'
    brief = replace(result, result={"error": note} if result.failed else note)
    return replace(message, parts=(brief, *edit_notes(message)))


def edit_notes(message: Message) -> list[Text]:
    """What a tool message says of an approver's edit. Without it, the model would believe its own arguments."""
    return [part for part in message.parts if isinstance(part, Text)]
