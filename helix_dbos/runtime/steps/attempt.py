"""One request to the model: streaming its reply to readers, and rewinding the stream if it does not finish."""

from dataclasses import replace
from functools import partial

from helix_dbos.errors import HelixError, ProviderError
from helix_dbos.limits import Usage
from helix_dbos.messages import Message, Reasoning
from helix_dbos.models import Model, ModelReply, ModelRequest
from helix_dbos.runtime import tracing
from helix_dbos.runtime.agents import Toolbox
from helix_dbos.runtime.run.scope import Scope
from helix_dbos.runtime.steps.asking import Asking
from helix_dbos.runtime.tasks import through_outages
from helix_dbos.session import stream
from helix_dbos.session.planners.replies import reply_message
from helix_dbos.store.loading import find_facts


class Attempt:
    """One try at a reply."""

    def __init__(self, scope: Scope, toolbox: Toolbox, model: Model) -> None:
        self._scope = scope
        self._toolbox = toolbox
        self._model = model
        self._held = bool(scope.stages.screen_reply)  # Nothing is streamed until the reply has been screened.
        self._step = scope.session.progress.step + 1
        self._streamed = False
        self._thought = False

    async def run(self, request: ModelRequest) -> Message:
        """Return the finished reply. After a failure the stream has been rewound, and the usage counted."""
        scope = self._scope
        name, content = str(getattr(self._model, "name", "")), scope.settings.trace_content
        asking = Asking(scope.wrapped(self._model), scope.session.id, scope.settings.limits.max_message_bytes)
        # Rejected replies must stay out of the trace. A request guard may have moved or rebuilt them, so they cannot
        # be picked out, and all messages are left out.
        traced = replace(request, messages=[]) if scope.sent_back else request
        with tracing.chat(name, traced, scope.session.id, content=content) as span:
            try:
                reply = await asking.reply_to(request, self._push)
                message = await _storable(scope, reply)
                span.replied(reply, replace(message, parts=()) if self._held else message)
                _check_finished(reply, message)
            except HelixError:
                self._rewind(asking.billed)
                raise
            finally:
                span.used(asking.billed)
            if self._held:
                message = await self._screened(message, asking.billed)
                span.replied(reply, message)
        self._reconcile(message)
        return message

    async def _screened(self, message: Message, billed: Usage | None) -> Message:
        """Run the `screen_reply` stage. If that rejects the reply, or is stopped, the usage is still counted."""
        try:
            for stage in self._scope.stages.screen_reply:
                given = self._toolbox.decoded(message)
                if (message := await stage(given)).parts != given.parts:
                    cleaned = await _storable(self._scope, ModelReply(message.parts))
                    message = replace(message, parts=cleaned.parts)
        except BaseException:
            self._rewind(billed)
            raise
        self._held = False
        return message

    def _push(self, text: str, reasoning: bool = False) -> None:
        if text and not self._held:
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
    """Turn a reply into a message whose call ids are unique in the whole history, not only in the loaded part."""
    used = scope.session.used_call_ids()
    while True:
        message = reply_message(reply, used, scope.session.history.base)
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
