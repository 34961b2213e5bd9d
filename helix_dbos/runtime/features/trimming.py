"""Letting an agent's `history` function choose the messages that its model is sent."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from helix_dbos.errors import HelixError, HistoryIncompleteError
from helix_dbos.history import History, Trimmer, history_problem
from helix_dbos.messages import Message
from helix_dbos.models import ModelRequest
from helix_dbos.runtime.run.scope import Scope
from helix_dbos.runtime.run.user_code import copy_message


def plug_in(scope: Scope) -> None:
    if (choose := scope.agent.definition.history) is not None:
        scope.stages.prepare_request.append(partial(_with_chosen_messages, scope, choose))


async def _with_chosen_messages(scope: Scope, choose: History, request: ModelRequest) -> ModelRequest:
    agent = scope.agent.name
    given = request.messages
    if not isinstance(choose, Trimmer):
        given = list(map(copy_message, await scope.made_whole(given, results=False)))
    chosen = await scope.call("history function", choose, given)
    if not isinstance(chosen, Sequence) or not all(isinstance(message, Message) for message in chosen):
        raise HelixError(f"The history function of agent '{agent}' must return a list of messages.")
    if problem := history_problem(chosen):
        raise HistoryIncompleteError(
            f"No provider would take the history that agent '{agent}' chose: {problem}."
        )
    omitted = max(_replies(request.messages) - _replies(chosen), 0)
    return replace(request, messages=chosen, omitted_replies=request.omitted_replies + omitted)


def _replies(messages: Sequence[Message]) -> int:
    return sum(message.role == "assistant" for message in messages)
