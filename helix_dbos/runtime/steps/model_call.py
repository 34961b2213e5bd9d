"""Asking the model: building the request, streaming the reply, and trying again."""

import asyncio
import random
from dataclasses import replace
from functools import partial

from helix_dbos.context import RunContext
from helix_dbos.errors import HelixError, ProviderError, describe
from helix_dbos.history import without_unread_files
from helix_dbos.messages import Message, Reasoning
from helix_dbos.models import Delta, ModelReply, ModelRequest
from helix_dbos.runtime import tracing
from helix_dbos.runtime.agents import Toolbox
from helix_dbos.runtime.run.scope import Scope
from helix_dbos.runtime.tasks import must_propagate, through_outages
from helix_dbos.session import stream
from helix_dbos.session.planners.replies import reply_message
from helix_dbos.store.loading import find_facts
from helix_dbos.tools import FINISH
from helix_dbos.values.json import clean_text

_FIRST_BACKOFF_SECONDS = 0.5
_LONGEST_WAIT_SECONDS = 300


async def ask_model(scope: Scope, toolbox: Toolbox, demand: Message | None) -> Message:
    """Get the next reply. By the time it returns, the buffered stream shows that reply's text and no other."""
    request = await _request(scope, toolbox, demand)
    retries = 0
    while True:
        attempt = _Attempt(scope)
        try:
            return await attempt.run(request)
        except HelixError as error:
            attempt.rewind()
            if error.code == "provider_rejected" and (lighter := without_unread_files(request.messages)):
                scope.log.warning("The request is made again without an earlier turn's files: %s", error)
                request = replace(request, messages=lighter)
                continue
            backoff = _FIRST_BACKOFF_SECONDS * 2**retries * random.uniform(0.5, 1)
            wait = getattr(error, "retry_after", None) or backoff
            if (
                not error.retryable
                or retries >= scope.agent.definition.model_retries
                or wait > _LONGEST_WAIT_SECONDS
            ):
                raise
            scope.log.warning("The model call failed, and is tried again in %.1f s: %s", wait, error)
        retries += 1
        await asyncio.sleep(wait)


async def _request(scope: Scope, toolbox: Toolbox, demand: Message | None) -> ModelRequest:
    agent, completion = scope.agent.definition, scope.agent.completion
    instructions = agent.instructions
    if not isinstance(instructions, str):
        instructions = await scope.call("instructions function", instructions, scope.context(RunContext))
        if not isinstance(instructions, str):
            raise HelixError(f"The instructions function of agent '{agent.name}' must return text.")
    native = completion if demand and completion and completion.native else None
    request = ModelRequest(
        instructions=clean_text(instructions),
        messages=[*scope.session.history.messages, *([demand] if demand else [])],
        tools=() if native else toolbox.specs,
        settings=agent.model_settings,
        force_tool=FINISH if demand and not native else None,
        output_schema=native.tool.arguments.schema if native else None,
    )
    for prepare in scope.stages.prepare_request:
        request = await prepare(request)
    return request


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


class _Attempt:
    """One try at a reply."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._step = scope.session.progress.step + 1
        self._streamed = False
        self._thought = False

    async def run(self, request: ModelRequest) -> Message:
        scope = self._scope
        name = str(getattr(scope.agent.model, "name", ""))
        provider, _, model = name.partition(":")
        attributes = {
            "gen_ai.provider.name": provider if model else None,
            "gen_ai.request.model": model or name or None,
            "gen_ai.conversation.id": scope.session.id,
        }
        with tracing.span("chat", model or name, attributes, content=scope.settings.trace_content) as span:
            span.content("gen_ai.input.messages", lambda: tracing.conversation(request.messages))
            reply = await self._stream(request)
            message = await _storable(scope, reply)
            span.content("gen_ai.output.messages", lambda: tracing.conversation([message]))
            span.set(
                {
                    "gen_ai.usage.input_tokens": reply.usage.input_tokens,
                    "gen_ai.usage.output_tokens": reply.usage.output_tokens,
                    "gen_ai.response.finish_reasons": [reply.finish_reason],
                }
            )
        self._reconcile(message)
        return message

    async def _stream(self, request: ModelRequest) -> ModelReply:
        reply = events = None
        try:
            events = self._scope.agent.model.stream(request)
            async for event in events:
                if isinstance(event, Delta):
                    self._push(clean_text(event.text), reasoning=event.reasoning)
                elif isinstance(event, ModelReply):
                    reply = event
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
        if reply.finish_reason == "content_filter":
            raise ProviderError("The provider's content filter stopped the reply.", code="provider_rejected")
        return reply

    def _push(self, text: str, *, reasoning: bool = False) -> None:
        if text:
            self._streamed = True
            self._thought |= reasoning
            if not reasoning:
                self._scope.text_so_far.append(text)
            self._scope.journal.push(stream.delta(self._step, text, reasoning=reasoning))

    def rewind(self) -> None:
        if self._streamed:
            self._scope.journal.push(stream.reply_rewound(self._scope.session))
        self._scope.text_so_far.clear()
        self._streamed = self._thought = False

    def _reconcile(self, message: Message) -> None:
        """Stream what a model left out of its deltas, or start over if they disagree with its reply."""
        if not message.text.startswith("".join(self._scope.text_so_far)):
            self.rewind()
        if not self._thought:
            self._push(
                "".join(part.text for part in message.parts if isinstance(part, Reasoning)), reasoning=True
            )
        self._push(message.text[sum(map(len, self._scope.text_so_far)) :])
