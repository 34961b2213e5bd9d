"""Holding a reply until the guards have passed it, and sending it back to the model when they ask for that."""

from dataclasses import replace

from helix_dbos.errors import InvalidInputError
from helix_dbos.messages import (
    HIDDEN,
    REVISIONS,
    REWRITTEN,
    File,
    Message,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
)
from helix_dbos.models import ModelRequest
from helix_dbos.runtime.features.guards.chain import Chain, Revision, failing_the_run
from helix_dbos.runtime.features.guards.outputs import with_guarded_output
from helix_dbos.runtime.features.guards.parts import check_parts
from helix_dbos.runtime.run.scope import Scope
from helix_dbos.runtime.run.stages import SentBack
from helix_dbos.runtime.run.user_code import copy_message
from helix_dbos.session import outcomes


class ReplyScreen:
    """A reply that is sent back is never stored, and nor is the feedback, which may quote it.

    So after a crash the step begins again, with a new reply for the guards.
    """

    def __init__(self, scope: Scope, chain: Chain) -> None:
        self._scope = scope
        self._chain = chain
        self._forced = False
        self._revisions = 0

    async def before_request(self, forced: bool) -> None:
        self._forced, self._revisions = forced, 0
        self._scope.sent_back.clear()

    async def prepare_request(self, request: ModelRequest) -> ModelRequest:
        # Counting the replies that earlier steps sent back keeps a scripted model in its place.
        omitted = sum(message.metadata.get(REVISIONS, 0) for message in self._scope.session.history.messages)
        return replace(
            request,
            messages=[*request.messages, *self._scope.sent_back],
            omitted_replies=request.omitted_replies + omitted,
        )

    async def screen_reply(self, reply: Message) -> Message:
        try:
            with failing_the_run():
                passed = await guarded_reply(self._chain, reply, forced=self._forced)
        except Revision as revision:
            revision.check_allowed(self._revisions)
            self._revisions += 1
            self._scope.sent_back += _with_feedback(reply, revision.feedback, self._revisions)
            raise SentBack from None
        revised = {REVISIONS: self._revisions} if self._revisions else {}
        rewritten = {REWRITTEN: True} if passed.parts != reply.parts else {}
        return replace(passed, metadata=passed.metadata | revised | rewritten)


async def guarded_reply(chain: Chain, reply: Message, *, forced: bool) -> Message:
    passed = await chain.run("reply", reply, copy_message, _taken)
    return await with_guarded_output(chain, passed, forced=forced)


def _taken(before: Message, returned: object) -> Message:
    """Only the parts are the guard's to change. The metadata says what was billed."""
    if not isinstance(returned, Message) or returned.role != "assistant":
        kind = f"{returned.role} message" if isinstance(returned, Message) else type(returned).__name__
        raise InvalidInputError(f"It must be an assistant Message, not a {kind}.")
    check_parts(returned)
    parts = []
    for part in returned.parts:
        if part not in before.parts:
            if isinstance(part, File | ToolResult):
                raise InvalidInputError(f"A reply cannot be given a {type(part).__name__}.")
            if isinstance(part, Reasoning):  # Its provider would refuse the signature of the old text.
                part = Reasoning(part.text)
        parts.append(part)
    return replace(before, parts=tuple(parts))


def _with_feedback(reply: Message, feedback: str, number: int) -> list[Message]:
    """The reply and its answer, as a provider takes them: each call has a result, and an id that no other has."""
    parts = tuple(
        replace(part, tool_call_id=f"revised_{number}_{index}") if isinstance(part, ToolCall) else part
        for index, part in enumerate(reply.parts)
    )
    draft = replace(reply, parts=parts)
    results = [outcomes.not_executed(call, "the reply was sent back").message for call in draft.calls]
    text = (
        f"Your last reply was not accepted, and nobody has seen it. Give a new one in its place. {feedback}"
    )
    return [draft, *results, Message("user", (Text(text),), {HIDDEN: True})]
