"""Guessing a request's usage: before it is made, and when it is cut off."""

from dataclasses import replace

from helix_dbos.limits import Usage
from helix_dbos.models import ModelRequest
from helix_dbos.session.tokens import estimate, latest_count, tokens_in
from helix_dbos.values.json import dumps

_GUESSED_OUTPUT_TOKENS = 500
_WEIGHT_OF_LATEST = 0.2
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


class Typical:
    """What this process has seen of each agent's requests to each model, as moving averages.

    A reply's `max_tokens` says nothing of its size: it may be a thousand times that.
    """

    def __init__(self) -> None:
        self._output: dict[tuple[str, str], float] = {}
        self._missed_input: dict[tuple[str, str], float] = {}
        """By how many tokens a provider's count passes ours, in a session's first request."""

    def expected(self, key: tuple[str, str], request: ModelRequest) -> tuple[Usage, Usage]:
        """What a request will probably use, and the part of that which is more than a guess."""
        sent, counted = input_of(request)
        missed = 0 if counted else max(round(self._missed_input.get(key, 0)), -sent.input_tokens)
        sent = replace(sent, input_tokens=sent.input_tokens + missed)
        if key in self._output:
            usual = replace(sent, output_tokens=round(self._output[key]))
            return usual, usual
        return replace(sent, output_tokens=_GUESSED_OUTPUT_TOKENS), sent

    def learn(self, key: tuple[str, str], request: ModelRequest, used: Usage) -> None:
        _average_in(self._output, key, used.output_tokens)
        if latest_count(request.messages, 0) is None:
            _average_in(self._missed_input, key, used.input_tokens - input_of(request)[0].input_tokens)


def _average_in(averages: dict[tuple[str, str], float], key: tuple[str, str], latest: int) -> None:
    before = averages.pop(key, latest)
    averages[key] = before + _WEIGHT_OF_LATEST * (latest - before)
    if len(averages) > _MOST_REMEMBERED:
        del averages[next(iter(averages))]
