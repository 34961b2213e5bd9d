"""Checking answers to pending calls, and planning the commit that stores them and may open the next run."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any

from helix_dbos.agent import Agent
from helix_dbos.answers import Answer
from helix_dbos.errors import InvalidInputError
from helix_dbos.limits import Usage
from helix_dbos.session.commits import Commit, commit_state
from helix_dbos.session.effects.questions import RequireFormat2, StoreAnswers
from helix_dbos.session.effects.runs import OpenRun
from helix_dbos.session.model import Question, Session
from helix_dbos.session.sizes import SizeCheck
from helix_dbos.tools import ClientTool
from helix_dbos.values.json import dumps
from helix_dbos.values.shapes import Shape

WITHDRAWN = "withdrawn"
"""The value of the answer that closes a question whose sub-agent was stopped."""


def check_answer(
    session: Session,
    question: Question,
    answer: Answer,
    *,
    max_bytes: int,
    max_total_bytes: int | None,
    passed_down: bool = False,
) -> None:
    """Refuse an answer of the wrong kind, the wrong shape, or too large a size."""
    what = f"Call '{question.call_id}' of tool '{question.tool_name}'"
    if question.kind == "signal" and not passed_down:
        raise InvalidInputError(f"{what} waits for a signal, which only the app can give, with signal().")
    if question.kind == "approval" and answer.kind in ("result", "error"):
        raise InvalidInputError(f"{what} waits for an approval or a denial, not for a result.")
    if question.kind == "client" and answer.kind in ("approved", "denied"):
        raise InvalidInputError(f"{what} waits for a result or an error, not for a decision.")
    if size := _size(answer):
        SizeCheck("The answer", "state", session.id, (), question.call_id).check(size, max_bytes)
        stored = (other.answer for other in session.questions.values() if other.answer)
        size += sum(_size(other) for other in stored if other.value or other.arguments)
        total = SizeCheck(
            "With this one, the pending answers' size", "state", session.id, (), question.call_id
        )
        total.check(size, max_total_bytes)
    if answer.kind == "result" and question.result_schema is not None:
        Shape(question.result_schema, f"The result of tool '{question.tool_name}'").load(answer.value)


def _size(answer: Answer) -> int:
    return sum(len(dumps(given)) for given in (answer.value, answer.arguments) if given is not None)


def check_result_type(agents: Iterable[Agent[Any, Any]], question: Question, answer: Answer) -> None:
    """If the client tool is defined here, check a result against its type. That may be stricter than its schema."""
    shapes = [
        tool.output
        for agent in agents
        for tool in agent.tools
        if isinstance(tool, ClientTool) and tool.name == question.tool_name and tool.output
        if tool.output.schema == question.result_schema
    ]
    if answer.kind == "result" and shapes and all(shape.declared == shapes[0].declared for shape in shapes):
        shapes[0].load(answer.value)


def timeouts(session: Session, now: datetime) -> dict[str, Answer]:
    """An answer for each question whose time has run out."""
    overdue = (asked for asked in session.unanswered() if asked.expires_at and asked.expires_at <= now)
    return {asked.call_id: Answer("timeout") for asked in overdue}


def signalled(session: Session, signals: Mapping[str, Answer]) -> dict[str, Answer]:
    """An answer for each question whose signal came in time, however late anyone has noticed."""
    return {
        asked.call_id: signal
        for asked in session.unanswered()
        if asked.signal_key and (signal := signals.get(asked.signal_key))
        if asked.expires_at is None or signal.at <= asked.expires_at
    }


def withdrawals(questions: Iterable[Question]) -> dict[str, Answer]:
    """An answer for each question that nobody waits for any more.

    It is stored as a timeout, which every release can pass down, and which runs nothing.
    """
    return {asked.call_id: Answer("timeout", WITHDRAWN) for asked in questions}


def answers_commit(answers: Mapping[str, Answer], opening: OpenRun | None = None) -> Commit:
    """Store answers. Those that complete the set open the next run."""
    edited = any(answer.arguments for answer in answers.values())
    effects = [StoreAnswers(answers), *([RequireFormat2()] if edited else [])]
    if opening is None:
        return commit_state("answer", *effects)
    key = next((answer.key for answer in answers.values() if answer.key), None)
    return commit_state(
        "answer", *effects, replace(opening, idempotency_key=key), counters={"usage": Usage()}
    )
