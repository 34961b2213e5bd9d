"""Reading one request's events from a model, and deciding when a failed request is worth another try."""

import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from helix_dbos.errors import HelixError, ProviderError, describe
from helix_dbos.limits import Usage
from helix_dbos.models import CallDelta, Delta, Model, ModelReply, ModelRequest
from helix_dbos.runtime.tasks import must_propagate
from helix_dbos.session.sizes import SizeCheck
from helix_dbos.values.json import clean_text, dumps

T = TypeVar("T")

_LONGEST_STREAM_BYTES = 4_000_000
"""The limit on a reply if `max_message_bytes` is not set. It is about a million tokens."""
_FIRST_BACKOFF_SECONDS = 0.5
_LONGEST_BACKOFF_SECONDS = 30
_LONGEST_RETRY_AFTER_SECONDS = 300


class Asking:
    """One request to a model. `billed` is the usage that the provider has reported, even if the request failed."""

    def __init__(self, model: Model, session_id: str, max_bytes: int | None = None) -> None:
        self.billed: Usage | None = None
        self._model = model
        self._session_id = session_id
        self._max_bytes = max_bytes or _LONGEST_STREAM_BYTES
        self._bytes = 0

    async def reply_to(
        self, request: ModelRequest, on_delta: Callable[[str, bool], None] = lambda text, reasoning: None
    ) -> ModelReply:
        """Return the finished reply. Every failure is a `HelixError`."""
        reply = events = None
        try:
            events = self._model.stream(request)
            async for event in events:
                match event:
                    case Delta():
                        on_delta(self._measured(event.text), event.reasoning)
                    case CallDelta():
                        self._measured(event.text)
                    case Usage():
                        self.billed = event
                    case _:
                        reply = event
                        self.billed = replace(reply.usage, requests=reply.usage.requests or 1)
        except HelixError:
            raise
        except BaseException as error:
            if must_propagate(error):
                raise
            if isinstance(error, ConnectionError | TimeoutError):
                raise ProviderError(f"The model could not be reached: {describe(error)}") from error
            raise HelixError(f"The model raised {describe(error)}") from error
        finally:
            if close := getattr(events, "aclose", None):
                await close()
        if reply is None:
            raise ProviderError("The model's stream ended before its reply did.")
        return reply

    def _measured(self, piece: str) -> str:
        """Clean a delta's text for storage and count its bytes. Raises if the reply is now over its limit."""
        text = clean_text(piece)
        self._bytes += len(dumps(text)) - len('""')
        if self._bytes > self._max_bytes:
            self.billed = Usage(requests=1)  # The provider reports the tokens only at the end.
            SizeCheck("The model's reply so far", "step", self._session_id).check(
                self._bytes, self._max_bytes
            )
        return text


async def first_to_answer(
    models: Sequence[Model],
    ask: Callable[[Model], Awaitable[T]],
    before_next: Callable[[HelixError], None] = lambda failure: None,
) -> T:
    """Ask each model in turn, moving on to the next after a retryable failure.

    If every model fails in that way, this raises the failure that allows the soonest retry.
    """
    failures: list[HelixError] = []
    for model in models:
        if failures:
            before_next(failures[-1])
        try:
            return await ask(model)
        except HelixError as failure:
            if not failure.retryable:
                raise
            failures.append(failure)
    raise min(failures, key=asked_to_wait)


def asked_to_wait(failure: HelixError) -> float:
    """The seconds of a provider's `Retry-After`, or 0."""
    return (failure.retry_after or 0) if isinstance(failure, ProviderError) else 0


def wait_after(failure: HelixError, retries: int) -> float | None:
    """The seconds to wait before the next try, or `None` if there should be none."""
    if not failure.retryable:
        return None
    if asked := asked_to_wait(failure):
        return asked if asked <= _LONGEST_RETRY_AFTER_SECONDS else None
    return backoff(retries)


def backoff(retries: int) -> float:
    seconds: float = _FIRST_BACKOFF_SECONDS * 2 ** min(retries, 32)  # Capped, or the float would overflow.
    return min(seconds, _LONGEST_BACKOFF_SECONDS) * random.uniform(0.5, 1)
