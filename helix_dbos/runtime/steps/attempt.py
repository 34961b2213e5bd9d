"""One request to the model: streaming its reply to readers, and taking that back if it does not finish."""

from dataclasses import replace
from functools import partial

from helix_dbos.errors import HelixError, ProviderError, describe
from helix_dbos.limits import Usage
from helix_dbos.messages import Message, Reasoning
from helix_dbos.models import CallDelta, Delta, ModelReply, ModelRequest
from helix_dbos.runtime import tracing
from helix_dbos.runtime.run.scope import Scope
from helix_dbos.runtime.tasks import must_propagate, through_outages
from helix_dbos.session import stream
from helix_dbos.session.planners.replies import reply_message
from helix_dbos.session.sizes import SizeCheck
from helix_dbos.store.loading import find_facts
from helix_dbos.values.json import clean_text, dumps

_LONGEST_STREAM_BYTES = 4_000_000
"""The bound when `max_message_bytes` sets none. It is about a million tokens."""


class Attempt:
    """One try at a reply."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._step = scope.session.progress.step + 1
        self._streamed = False
        self._thought = False
        self._bytes = 0
        self._billed: Usage | None = None

    async def run(self, request: ModelRequest) -> Message:
        """Return the finished reply. After a failure the stream has been rewound, and the usage counted."""
        scope = self._scope
        name, content = str(getattr(scope.agent.model, "name", "")), scope.settings.trace_content
        with tracing.chat(name, request, scope.session.id, content=content) as span:
            try:
                reply = await self._stream(request)
                message = await _storable(scope, reply)
                span.replied(reply, message)
                _check_finished(reply, message)
            except HelixError:
                self._rewind(self._billed)
                raise
            finally:
                span.used(self._billed)
        self._reconcile(message)
        return message

    async def _stream(self, request: ModelRequest) -> ModelReply:
        reply = events = None
        try:
            events = self._scope.agent.model.stream(request)
            async for event in events:
                match event:
                    case Delta():
                        self._push(self._measured(event.text), reasoning=event.reasoning)
                    case CallDelta():
                        self._measured(event.text)
                    case Usage():
                        self._billed = event
                    case _:
                        reply = event
                        self._billed = replace(reply.usage, requests=reply.usage.requests or 1)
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
        """Return a piece as it is stored, or raise if it takes the reply over its limit."""
        text = clean_text(piece)
        self._bytes += len(dumps(text)) - len('""')
        limit = self._scope.settings.limits.max_message_bytes or _LONGEST_STREAM_BYTES
        if self._bytes > limit:
            self._billed = Usage(requests=1)  # The provider tells the tokens only at the end.
            SizeCheck("The model's reply so far", "step", self._scope.session.id).check(self._bytes, limit)
        return text

    def _push(self, text: str, *, reasoning: bool = False) -> None:
        if text:
            self._streamed = True
            self._thought |= reasoning
            if not reasoning:
                self._scope.text_so_far.append(text)
            self._scope.journal.push(stream.delta(self._step, text, reasoning=reasoning))

    def _rewind(self, billed: Usage | None = None) -> None:
        if self._streamed or billed:
            self._scope.journal.push(stream.reply_rewound(self._scope.session, billed))
        self._scope.text_so_far.clear()
        self._streamed = self._thought = False

    def _reconcile(self, message: Message) -> None:
        """Stream what a model left out of its deltas, or start over if they disagree with its reply."""
        if not message.text.startswith("".join(self._scope.text_so_far)):
            self._rewind()
        if not self._thought:
            self._push(
                "".join(part.text for part in message.parts if isinstance(part, Reasoning)), reasoning=True
            )
        self._push(message.text[sum(map(len, self._scope.text_so_far)) :])


async def _storable(scope: Scope, reply: ModelReply) -> Message:
    """The reply as a message whose call ids are new to the whole history, and not only to its window."""
    used = scope.session.used_call_ids()
    while True:
        message = reply_message(reply, used)
        call_ids = [call.tool_call_id for call in message.calls]
        if not (
            taken := await through_outages(partial(find_facts, scope.db, scope.session, "call", call_ids))
        ):
            return message
        used = used | taken


def _check_finished(reply: ModelReply, message: Message) -> None:
    if reply.finish_reason == "content_filter":
        raise ProviderError("The provider's content filter stopped the reply.", code="provider_rejected")
    if reply.finish_reason == "length" and not (message.text.strip() or message.calls):
        raise ProviderError(
            "The model reached its token limit before it began to answer. "
            "Raise max_tokens in model_settings, or let the model think less.",
            code="provider_output_exceeded",
        )
