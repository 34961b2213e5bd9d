"""Guessing a request's usage: before it is made, and when it is cut off."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from statistics import fmean

from helix_dbos.limits import Usage
from helix_dbos.models import ModelRequest
from helix_dbos.session.tokens import estimate, latest_count, tokens_in
from helix_dbos.values.json import dumps

_GUESSED_OUTPUT_TOKENS = 500
_SAMPLES = 10
_MOST_REMEMBERED = 1000


def input_of(request: ModelRequest) -> tuple[Usage, bool]:
    """A request's input, and whether that rests on a provider's count of an earlier request in the session."""
    messages = request.messages
    if (latest := latest_count(messages, 0)) is None:
        tools = dumps([[tool.name, tool.description, tool.parameters] for tool in request.tools]).decode()
        return Usage(1, tokens_in(request.instructions + tools) + sum(map(estimate, messages))), False
    index, counted = latest
    earlier = Usage.from_json(messages[index].metadata["usage"])
    cached = counted if earlier.cached_tokens or earlier.cache_write_tokens else 0
    return Usage(1, counted + sum(map(estimate, messages[index:])), cached_tokens=cached), True


def of_cut_request(request: ModelRequest, reported: Usage | None, streamed_tokens: int) -> Usage:
    known = reported if reported and reported.input_tokens else input_of(request)[0]
    return replace(known, output_tokens=max(known.output_tokens, streamed_tokens), cost=None)


@dataclass
class _Recent:
    output: deque[int] = field(default_factory=lambda: deque(maxlen=_SAMPLES))
    missed_input: deque[int] = field(default_factory=lambda: deque(maxlen=_SAMPLES))
    """By how many tokens a provider's count passed ours, in sessions' first requests."""


class Estimator:
    """What this process has seen of the latest requests of each kind.

    A reply's `max_tokens` says nothing of its size: it may be a thousand times that.
    """

    def __init__(self) -> None:
        self._recent: dict[Hashable, _Recent] = {}

    def expected(self, kind: Hashable, request: ModelRequest) -> tuple[Usage, Usage]:
        """What a request will probably use, and the least that it is likely to."""
        recent = self._recent.get(kind) or _Recent()
        sent, counted = input_of(request)
        missed = [0] if counted else recent.missed_input or [0]
        usual_output = round(fmean(recent.output or [_GUESSED_OUTPUT_TOKENS]))
        least_output = min(recent.output, default=0)
        if (
            len(recent.output) < _SAMPLES // 2
        ):  # A long reply or two must not have every later request refused.
            least_output = min(least_output, _GUESSED_OUTPUT_TOKENS)
        return _with(sent, round(fmean(missed)), usual_output), _with(sent, min(missed), least_output)

    def learn(self, kind: Hashable, request: ModelRequest, used: Usage) -> None:
        recent = self._recent[kind] = self._recent.pop(kind, _Recent())
        if len(self._recent) > _MOST_REMEMBERED:
            del self._recent[next(iter(self._recent))]
        recent.output.append(used.output_tokens)
        if latest_count(request.messages, 0) is None:
            recent.missed_input.append(used.input_tokens - input_of(request)[0].input_tokens)


def _with(sent: Usage, more_input: int, output: int) -> Usage:
    return replace(sent, input_tokens=max(sent.input_tokens + more_input, 0), output_tokens=output)
