"""Taking answers to pending calls. The one that completes the set starts the next run in the same commit."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from helix_dbos.agent import Agent
from helix_dbos.answers import Answer
from helix_dbos.errors import (
    CommitStoppedError,
    HelixError,
    InvalidInputError,
    StaleStateError,
    TransportError,
)
from helix_dbos.limits import Usage
from helix_dbos.results import AnswerResult
from helix_dbos.runtime.service.entries import MAX_RIVALS, before_any_write
from helix_dbos.runtime.settings import Settings
from helix_dbos.runtime.tasks import log_for
from helix_dbos.session.commits import Commit, Opening, commit_state
from helix_dbos.session.model import Question, Session
from helix_dbos.session.planners.closing import folded_state
from helix_dbos.session.sizes import Measured
from helix_dbos.store.loading import load_existing
from helix_dbos.tools import ClientTool
from helix_dbos.values.json import check_id, dumps
from helix_dbos.values.shapes import Shape

if TYPE_CHECKING:
    from helix_dbos.runtime.wiring import Runtime


@dataclass(frozen=True, slots=True)
class Submitted:
    """With a `refusal`, the answer is stored but the run that it should have started was refused."""

    result: AnswerResult
    refusal: HelixError | None = None


def check_answer(session: Session, question: Question, answer: Answer, settings: Settings) -> None:
    """Refuse an answer of the wrong kind, the wrong shape, or too large a size."""
    what = f"Call '{question.call_id}' of tool '{question.tool_name}'"
    if question.kind == "approval" and answer.kind in ("result", "error"):
        raise InvalidInputError(f"{what} waits for an approval or a denial, not for a result.")
    if question.kind == "client" and answer.kind in ("approved", "denied"):
        raise InvalidInputError(f"{what} waits for a result or an error, not for a decision.")
    if answer.value is not None:
        size = len(dumps(answer.value))
        Measured("The answer", "state", session.id, (), question.call_id).check(size, settings.result_limit)
        size += sum(
            len(dumps(other.answer.value))
            for other in session.questions.values()
            if other.answer and other.answer.value
        )
        together = Measured(
            "With this one, the pending answers' size", "state", session.id, (), question.call_id
        )
        together.check(size, settings.limits.max_state_bytes)
    if answer.kind == "result" and question.result_schema is not None:
        Shape(question.result_schema, f"The result of tool '{question.tool_name}'").load(answer.value)


def check_result_type(agents: Iterable[Agent[Any, Any]], question: Question, answer: Answer) -> None:
    """A schema cannot say all that a type does. Where the tool is defined, refuse what its type would."""
    shapes = [
        tool.output
        for agent in agents
        for tool in agent.tools
        if isinstance(tool, ClientTool) and tool.name == question.tool_name and tool.output
        if tool.output.schema == question.result_schema
    ]
    if answer.kind == "result" and shapes and all(shape.declared == shapes[0].declared for shape in shapes):
        shapes[0].load(answer.value)


class Answers:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    async def submit(
        self, session_id: str, call_id: str, answer: Answer, *, from_parent: bool = False
    ) -> Submitted:
        """Store an answer. If this raises, it was not stored, unless the error says that that is unknown."""
        given = check_id(call_id, "The tool call id"), answer
        work = self._until_settled(check_id(session_id, "The session id"), given, from_parent)
        return await asyncio.shield(self._runtime.errands.spawn(work, context=contextvars.copy_context()))

    async def expire(self, session_id: str) -> None:
        """Answer a session's overdue calls with a timeout."""
        if refusal := (await self._until_settled(session_id, None, False)).refusal:
            log_for(session_id, "").warning("A call timed out, but the session cannot go on: %s", refusal)

    async def _until_settled(
        self, session_id: str, given: tuple[str, Answer] | None, from_parent: bool
    ) -> Submitted:
        for _ in range(MAX_RIVALS):
            with suppress(StaleStateError, CommitStoppedError):
                session = await self._read(session_id, history=False)
                if session.stop is None or session.status != "paused":
                    return await self._answer(session, given, from_parent)
                await self._runtime.stops.carry_out(session_id)
        raise StaleStateError(f"Session '{session_id}' kept changing. Read it again.")

    async def _read(self, session_id: str, *, history: bool) -> Session:
        with before_any_write():
            return (await load_existing(self._runtime.db, session_id, history=history)).session

    async def _answer(
        self, session: Session, given: tuple[str, Answer] | None, from_parent: bool
    ) -> Submitted:
        if session.delegated and not from_parent:
            raise InvalidInputError(
                f"Session '{session.id}' is a sub-agent's. Answer its calls on its root session."
            )
        waiting = {question.call_id: question for question in session.unanswered()}
        # A sub-agent's deadlines are kept by its root, which took this answer in time.
        answers = {} if from_parent else _timeouts(list(waiting.values()))
        result = AnswerResult("already_completed")
        if given is not None and given[0] not in session.call_ids:
            return Submitted(AnswerResult("unknown_tool_call"))
        if given is not None and given[0] in waiting and given[0] not in answers:
            check_answer(session, waiting[given[0]], given[1], self._runtime.settings)
            if not from_parent:  # The root has taken it, so a child can only record it as a failure.
                check_result_type(self._runtime.catalog.agents.values(), waiting[given[0]], given[1])
            answers[given[0]] = given[1]
            result = AnswerResult("accepted")
        if not answers:
            return Submitted(result)
        if answers.keys() >= waiting.keys():
            return await self._wake(session, answers, result)
        await self._runtime.entries.commit(session, commit_state("answer", session, answers=answers))
        return Submitted(result)

    async def _wake(self, seen: Session, answers: dict[str, Answer], result: AnswerResult) -> Submitted:
        entries = self._runtime.entries
        try:
            session = await self._read(seen.id, history=True)
            known = await entries.prepared(session.agent)
            if known is not None:
                known.upgraded(session.id, folded_state(session))
        except TransportError:
            raise
        except HelixError as refusal:
            await entries.commit(seen, commit_state("answer", seen, answers=answers))
            return Submitted(result, refusal)
        if (session.key, session.version) != (seen.key, seen.version):
            raise StaleStateError("Another answer came first.")

        def planner(opening: Opening) -> Commit:
            return commit_state(
                "answer", session, answers=answers, opening=opening, counters={"usage": Usage()}
            )

        started = await entries.open_run(session, "answer", known, planner)
        return Submitted(AnswerResult(result.status, started.run_id if result.status == "accepted" else None))


def _timeouts(waiting: list[Question]) -> dict[str, Answer]:
    now = datetime.now(UTC)
    return {
        asked.call_id: Answer("timeout") for asked in waiting if asked.expires_at and asked.expires_at <= now
    }
