"""When a session needs compacting, and what to clear or summarise."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from helix_dbos.files import is_text
from helix_dbos.history import tasks_of
from helix_dbos.messages import File, Message, Text
from helix_dbos.session.compacted import Compacted, by_reference, cleared, edit_notes
from helix_dbos.session.contents import result_text, text_of
from helix_dbos.session.tokens import (
    MAX_FILE_BYTES,
    TokenBudget,
    beginning,
    estimate,
    file_bytes,
    latest_count,
    tokens_in,
)
from helix_dbos.session.window import Window
from helix_dbos.values.json import dumps

_LEAST_SCALE = 0.5
"""A provider that counts less than this share of the estimate is not believed."""
_MOST_SCALE_OF_TEXT = 1.5
"""What a provider counts beyond this is put down to a request's files, if it has any."""
_CLEARING_MUST_LEAVE = 0.6
"""Clearing results is chosen only if the history then takes at most this share of its room.

Every compaction invalidates the provider's cache, so one that frees little is not worth it.
"""
_CUT_SHORT = "\n[The rest was left out to save room.]"
_SHORTEST_KEPT_TOKENS = 50


class View:
    """A history in the form that is sent to the model. It caches messages and sizes until the next compaction."""

    def __init__(self, history: Window, compacted: Compacted) -> None:
        self.history = history
        self.compacted = compacted
        self.base = max(compacted.base, history.base)
        self.tail: list[Message] = []
        """The messages from `base` on."""
        self.totals = [sum(map(estimate, compacted.head))]
        """The estimated tokens of all that comes before each message of the tail, and then of the whole."""
        self.file_bytes = sum(map(file_bytes, compacted.head))
        self.catch_up()

    def catch_up(self) -> None:
        for position in range(self.base + len(self.tail), self.history.end):
            message = self.history.at(position)
            self.tail.append(cleared(message) if position < self.compacted.cleared else by_reference(message))
            self.totals.append(self.totals[-1] + estimate(self.tail[-1]))
            self.file_bytes += file_bytes(self.tail[-1])

    def measure(self, overhead: int) -> "Size":
        """The next request's size. `overhead` is an estimate of its instructions and tools."""
        if (count := latest_count(self.tail, self.compacted.made_at - self.base)) is None:
            return Size(overhead + self.totals[-1], overhead, 1.0)
        index, counted = count
        before = overhead + self.totals[index]
        scale, per_file = max(counted / max(before, 1), _LEAST_SCALE), 0.0
        sent = [*self.compacted.head, *self.tail[:index]] if scale > _MOST_SCALE_OF_TEXT else []
        if files := sum(len(message.files) for message in sent):
            scale, per_file = _MOST_SCALE_OF_TEXT, (counted - _MOST_SCALE_OF_TEXT * before) / files
        since = self.totals[-1] - self.totals[index]
        return Size(max(counted, scale * before) + scale * since, scale * overhead, scale, per_file)


@dataclass(frozen=True, slots=True)
class Size:
    """A request's size in tokens.

    `overhead` is the part that no compaction can save. `scale` is the provider's count divided by our estimate.
    """

    tokens: float
    overhead: float
    scale: float
    per_file: float = 0.0
    """What each file seems to cost beyond its estimate. A document may have any number of pages."""

    def room(self, budget: TokenBudget) -> float:
        """What the history may take. It gets some even if the tools alone are over the budget."""
        return max(budget.at - self.overhead, budget.at / 4)

    def exceeds(self, budget: TokenBudget) -> bool:
        return self.tokens - self.overhead > self.room(budget)


@dataclass(frozen=True, slots=True, kw_only=True)
class Piece:
    """One summary to write and commit. It takes in the summary before it, and each of `transcripts` in turn."""

    compacted: Compacted
    """The compaction to commit, once its summary has been filled in."""
    transcripts: Sequence[str]
    replaces: int
    """The estimated tokens of its messages."""
    longest: int
    """The estimated tokens that its summary should stay under."""


class CompactionPlanner:
    """Plans for one view as it stands. A cut is an index in the view's tail, and never that of a tool message.

    If a request is `due`, even the newest exchange may be summarised, should it not fit by itself.
    `texts` has the bytes of the view's text files, by digest.
    """

    def __init__(
        self,
        view: View,
        size: Size,
        budget: TokenBudget,
        *,
        due: bool,
        texts: Mapping[str, bytes] | None = None,
    ) -> None:
        self._texts = texts or {}
        self._view, self._tail, self._budget, self._scale = view, view.tail, budget, size.scale
        self._room, self._per_file = size.room(budget), size.per_file
        self._said = [*view.compacted.kept, *view.tail]
        self._tasks = tasks_of(self._said)
        self._longest = self._room / 8
        self._cuts = [index for index, message in enumerate(view.tail) if message.role != "tool"]
        self._totals = [0.0, *accumulate(map(self._cost, view.tail))]
        self._cut = self._choose_cut(due)

    def _cost(self, message: Message) -> float:
        return max(self._tokens(message), self._file_share(message))

    def _tokens(self, message: Message) -> float:
        return self._scale * estimate(message) + self._per_file * len(message.files)

    def _file_share(self, message: Message) -> float:
        """Its files' share of the bytes that one request can carry, as that share of the room."""
        return min(file_bytes(message) / MAX_FILE_BYTES, 0.5) * self._room

    def _cost_from(self, cut: int) -> float:
        return self._totals[-1] - self._totals[cut]

    def _choose_cut(self, due: bool) -> int:
        keep, end = min(self._budget.keep, self._room / 2), len(self._tail)
        earliest = next((cut for cut in self._cuts if self._cost_from(cut) <= keep), end)
        # What the model has yet to read stays even if it is more than `keep`, as far as there is room.
        choices = [cut for cut in self._cuts if cut >= min(earliest, self._unread())]
        fitting = filter(self._leaves_room_for_the_task, choices)
        return next(fitting, choices[-1] if choices and (not due or self._is_about_files()) else end)

    def _is_about_files(self) -> bool:
        """Whether the user has just sent files that no summary could stand for, with words that fit."""
        last = self._tail[-1]
        words = replace(
            last, parts=tuple(part for part in last.parts if isinstance(part, Text) or is_text(part))
        )
        return last.role == "user" and words.parts != last.parts and self._tokens(words) <= self._room / 2

    def _leaves_room_for_the_task(self, cut: int, freed: float = 0) -> bool:
        task = min(sum(map(self._cost, self._task_before(cut))), self._room / 2)
        return self._longest + task + self._cost_from(cut) - freed <= self._room

    def _task_before(self, cut: int) -> list[Message]:
        """What the user has said, before a cut, of the task that goes on after it."""
        place = len(self._view.compacted.kept) + cut
        return [self._said[index] for index in self._tasks[min(place, len(self._said) - 1)] if index < place]

    def _unread(self) -> int:
        """Where the newest exchange begins."""
        for index in reversed(self._cuts):
            if (message := self._tail[index]).role == "assistant":
                return index if message.calls or index == self._cuts[-1] else index + 1
        return 0

    def fits(self) -> bool:
        return sum(map(self._cost, self._view.compacted.head)) + self._cost_from(0) <= self._room

    def clearing_of_unread(self) -> Compacted | None:
        """If the newest results do not fit together, clear the first of them. The model can ask for those again."""
        view, cut, freed = self._view, self._unread(), 0.0
        results = [index for index in range(cut, len(self._tail)) if self._tail[index].role == "tool"]
        for index in results[:-1] if self._cut > cut else ():
            freed += self._cost(self._tail[index]) - self._cost(cleared(self._tail[index]))
            if self._leaves_room_for_the_task(cut, freed) and view.base + index >= view.compacted.cleared:
                return replace(view.compacted, cleared=view.base + index + 1, made_at=view.history.end)
        return None

    def clearing(self) -> Compacted | None:
        """A compaction that needs no summary, if one frees enough. It clears old results, or trims the kept task."""
        if not self._cut and (kept := self._fitted(self._task_before(0))) != self._view.compacted.kept:
            return replace(self._view.compacted, kept=kept, made_at=self._view.history.end)
        view, cut = self._view, min(self._cut, self._unread())
        left = sum(
            map(self._cost, [*view.compacted.head, *map(cleared, self._tail[:cut])])
        ) + self._cost_from(cut)
        if view.base + cut <= view.compacted.cleared or left > _CLEARING_MUST_LEAVE * self._room:
            return None
        return replace(view.compacted, cleared=view.base + cut, made_at=view.history.end) if cut else None

    def pieces(self) -> list[Piece]:
        """The summaries to write, in order. There are none if they could save nothing."""
        view, tail, end = self._view, self._tail, self._cut
        if not end or self._fitted(self._task_before(end)) == (*view.compacted.kept, *tail[:end]):
            return []
        lines = [self._line(message) for message in tail[:end]]
        limit = max(self._budget.piece - min(self._longest, self._budget.piece / 4) * 2, 1) / self._scale
        longest = int(min(self._longest, self._budget.piece / 4) / self._scale)
        latest_reply = view.history.latest_reply()
        pieces, replies = [], view.compacted.replies
        for first, cut in pairwise(self._boundaries(lines, limit)):
            base = view.base + cut
            replies += sum(message.role == "assistant" for message in tail[first:cut])
            compacted = Compacted(
                base=base,
                cleared=max(base, view.compacted.cleared),
                start=min(base, view.history.end - 1 if latest_reply is None else latest_reply),
                made_at=view.history.end,
                kept=self._fitted(self._task_before(cut)),
                replies=replies,
            )
            transcripts = _split("\n\n".join(lines[first:cut]), limit)
            replaces = view.totals[cut] - view.totals[first]
            pieces.append(
                Piece(compacted=compacted, transcripts=transcripts, replaces=replaces, longest=longest)
            )
        return pieces

    def _boundaries(self, lines: Sequence[str], limit: float) -> list[int]:
        """Cuts that share the lines out evenly, among as few pieces as will mostly stay under the limit."""
        totals = [0, *accumulate(map(tokens_in, lines))]
        count = 1 if totals[-1] <= limit else math.ceil(totals[-1] / (0.8 * limit))
        cuts = [*(cut for cut in self._cuts if cut < len(lines)), len(lines)]
        shares = (totals[-1] * number / count for number in range(1, count))
        return sorted(
            {0, len(lines), *(cuts[bisect_left(cuts, share, key=totals.__getitem__)] for share in shares)}
        )

    def _fitted(self, task: Sequence[Message]) -> tuple[Message, ...]:
        """As much of a task as there is room for: its first message, and then the newest."""
        room = self._room - self._longest - self._cost_from(self._cut)
        left = left_for_files = min(room, self._room / 2)
        fitted = {}
        for index in [0, *reversed(range(1, len(task)))][: len(task)]:
            if self._tokens(task[index]) <= left and self._file_share(task[index]) <= left_for_files:
                fitted[index] = task[index]
            elif left / self._scale >= 2 * _SHORTEST_KEPT_TOKENS:
                # Half is left for the others, if there are any.
                fitted[index] = self._shortened(task[index], left / self._scale / min(len(task), 2))
            if index in fitted:
                left -= self._tokens(fitted[index])
                left_for_files -= self._file_share(fitted[index])
        return tuple(fitted[index] for index in sorted(fitted))

    def _line(self, message: Message) -> str:
        """A message in the transcript that a summariser reads."""
        if message.role == "tool":
            result, whole = message.tool_result, result_text(message, self._texts)
            text = beginning(whole, self._budget.result)
            rest = _CUT_SHORT if len(text) < len(whole) else ""
            rest += "".join(note.text for note in edit_notes(message))
            return f'Result of {result.tool_name} (handle "{result.tool_call_id}"): {text}{rest}'
        author = f" {dumps(message.author).decode()}" if message.author else ""
        said = [f"{message.role.title()}{author}: {words}"] if (words := self._words(message)) else []
        calls = [
            f"Assistant called {call.tool_name} with {dumps(call.arguments).decode()}"
            for call in message.calls
        ]
        return "\n".join([*said, *calls])

    def _words(self, message: Message) -> str:
        parts = (part for part in message.parts if isinstance(part, Text | File))
        return "\n".join(
            part.text if isinstance(part, Text) else text_of(part, self._texts) for part in parts
        )

    def _shortened(self, message: Message, tokens: float) -> Message:
        """What the user typed comes first, so that a long file cannot push the question out."""
        typed_first = sorted(message.parts, key=lambda part: isinstance(part, File))
        words = self._words(replace(message, parts=tuple(typed_first))).removesuffix(_CUT_SHORT)
        return replace(
            message, parts=(Text(beginning(words, tokens - _SHORTEST_KEPT_TOKENS / 2) + _CUT_SHORT),)
        )


def _split(text: str, limit: float) -> list[str]:
    """Parts of one size, as few as are each within the limit."""
    share = tokens_in(text) / max(math.ceil(tokens_in(text) / limit), 1) + 2
    parts, place = [], 0
    while place < len(text):
        parts.append(beginning(text[place : place + int(share * 4)], share))
        place += len(parts[-1])
    return parts
