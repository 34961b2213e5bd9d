"""Taking answers to pending calls. The one that completes the set starts the next run in the same commit."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from helix_dbos.agent import checked_tools
from helix_dbos.answers import Answer
from helix_dbos.errors import (
    CommitStoppedError,
    HelixError,
    InvalidInputError,
    NotFoundError,
    StaleStateError,
    TransportError,
)
from helix_dbos.results import AnswerResult
from helix_dbos.runtime.engine import functions
from helix_dbos.runtime.run.user_code import ask_function
from helix_dbos.runtime.service import lifted
from helix_dbos.runtime.service.committer import MAX_CONFLICTS, Committer, before_any_write
from helix_dbos.runtime.service.stops import Stops
from helix_dbos.runtime.settings import Settings
from helix_dbos.runtime.tasks import Background, log_for
from helix_dbos.session.model import Question, Session
from helix_dbos.session.planners.answering import (
    answers_commit,
    check_answer,
    check_result_type,
    signalled,
    timeouts,
    withdrawals,
)
from helix_dbos.session.planners.editing import checked_edit
from helix_dbos.session.planners.opening import upgraded_state
from helix_dbos.session.planners.writes import folded_state
from helix_dbos.store import loading, signals
from helix_dbos.store.database import Database
from helix_dbos.store.runs import answer_under
from helix_dbos.tools import Tool, Toolset
from helix_dbos.values.json import JsonObject, check_id, check_session_id


@dataclass(frozen=True, slots=True)
class Submitted:
    """With a `refusal`, the answer is stored but the run that it should have started was refused."""

    result: AnswerResult
    refusal: HelixError | None = None

    def to_json(self) -> JsonObject:
        refusal = self.refusal and self.refusal.to_json()
        return {"answered": self.result.status, "runId": self.result.run_id, "refusal": refusal}

    @staticmethod
    def from_json(record: JsonObject) -> "Submitted":
        refusal = record["refusal"] and HelixError.from_json(record["refusal"])
        return Submitted(AnswerResult(record["answered"], record["runId"]), refusal)


class _Given(NamedTuple):
    call_id: str
    answer: Answer
    from_parent: bool


@dataclass
class Answers:
    db: Database
    settings: Settings
    committer: Committer
    stops: Stops
    background: Background

    def __post_init__(self) -> None:
        self.stops.before_sub_agent_stops.append(self.withdraw_abandoned)

    async def submit(
        self, session_id: str, call_id: str, answer: Answer, *, from_parent: bool = False
    ) -> Submitted:
        """Store an answer. If this raises anything but `CommitOutcomeUnknownError`, it was not stored.

        `from_parent` is for a parent that passes an answer down to its sub-agent.
        """
        answer = answer if from_parent else replace(answer, key=functions.next_step_key())
        given = _Given(check_id(call_id, "The tool call id"), answer, from_parent)
        return await self._enter(check_session_id(session_id), given)

    async def attend(self, session_id: str) -> None:
        """Answer a session's calls whose signals have come, that are overdue, or whose sub-agent was stopped."""
        if refusal := (await self._enter(session_id, None)).refusal:
            log_for(session_id, "").warning("A wait has ended, but the session cannot go on: %s", refusal)

    async def withdraw_abandoned(self, session: Session) -> None:
        """Close the root session's pending calls that stopped sub-agents asked. If no others wait, the root resumes."""

        async def withdraw() -> None:
            with suppress(NotFoundError):  # The whole tree has been deleted.
                root = await lifted.root_of(self.db, session)
                if root.stop is None and await lifted.abandoned(self.db, root, root.unanswered()):
                    await self.attend(root.id)

        # Outside the caller's context, so that a workflow which stops a sub-agent records no step for this.
        await asyncio.shield(self.background.spawn(withdraw()))

    async def _enter(self, session_id: str, given: _Given | None) -> Submitted:
        async def open_run() -> JsonObject:
            return (await self.background.shielded(self._until_settled(session_id, given))).to_json()

        return Submitted.from_json(await functions.entry(open_run))

    async def _until_settled(self, session_id: str, given: _Given | None) -> Submitted:
        if given is not None and (key := given.answer.key) is not None:
            with before_any_write():
                if first := await answer_under(self.db, session_id, given.call_id, key):
                    return Submitted(first)
        for _ in range(MAX_CONFLICTS):
            with suppress(StaleStateError, CommitStoppedError):
                session = await self._read(session_id, "none")
                if session.stop is None or session.status != "paused":
                    return await self._answer(session, given)
                await self.stops.carry_out(session_id)
        raise StaleStateError(f"Session '{session_id}' kept changing. Read it again.")

    async def _read(self, session_id: str, window: loading.Extent) -> Session:
        with before_any_write():
            return (await loading.load_existing(self.db, session_id, window)).session

    async def _answer(self, session: Session, given: _Given | None) -> Submitted:
        from_parent = given is not None and given.from_parent
        if session.delegated and not from_parent:
            raise InvalidInputError(
                f"Session '{session.id}' is a sub-agent's. Answer its calls on its root session."
            )
        if given is not None and given.call_id not in session.asked:
            return Submitted(AnswerResult("unknown_tool_call"))
        waiting = {question.call_id: question for question in session.unanswered()}
        # A sub-agent's deadlines are kept by its root, which took this answer in time.
        answers = {} if from_parent else await self._automatic_answers(session)
        result = AnswerResult("already_completed")
        if given is not None and given.call_id in waiting and given.call_id not in answers:
            answers[given.call_id] = await self._checked(session, waiting[given.call_id], given)
            result = AnswerResult("accepted")
        if not answers:
            return Submitted(result)
        if answers.keys() >= waiting.keys():
            return await self._commit_last_answers(session, answers, result)
        await self.committer.commit(session, answers_commit(answers))
        return Submitted(result)

    async def _automatic_answers(self, session: Session) -> dict[str, Answer]:
        """The answers that signals, the clock and the stops of sub-agents have given."""
        now = datetime.now(UTC)
        with before_any_write():
            came = await signals.find(
                self.db, {one.signal_key for one in session.unanswered() if one.signal_key}
            )
            abandoned = await lifted.abandoned(self.db, session, session.unanswered())
        return timeouts(session, now) | signalled(session, came) | withdrawals(abandoned)

    async def _checked(self, session: Session, question: Question, given: _Given) -> Answer:
        most, most_in_all = self.settings.result_limit, self.settings.limits.max_state_bytes
        check_answer(
            session,
            question,
            given.answer,
            max_bytes=most,
            max_total_bytes=most_in_all,
            passed_down=given.from_parent,
        )
        agents = [agent.definition for agent in self.committer.agents.values()]
        if not given.from_parent:  # The root has taken it, so a child can only record it as a failure.
            check_result_type(agents, question, given.answer)
        if given.answer.arguments is None:
            return given.answer
        tools = (
            [tool for agent in agents for tool in agent.tools]
            if question.via
            else await self._tools_of(session)
        )
        return checked_edit(tools, question, given.answer)

    async def _tools_of(self, session: Session) -> Sequence[Tool | Toolset]:
        """The tools of the session's active agent, as far as this process can tell."""
        if (agent := self.committer.agents.get(session.active_agent)) is None:
            return []
        if function := agent.definition._tools_function:
            with suppress(HelixError):  # A process that runs nothing may lack the deps.
                chosen = await ask_function("tools function", function, agent, session, self.settings.deps)
                return checked_tools(agent.definition, chosen)
        return agent.tools

    async def _commit_last_answers(
        self, seen: Session, answers: dict[str, Answer], result: AnswerResult
    ) -> Submitted:
        """Store the last answers, with the next run if it can be opened."""
        try:
            session = await self._read(seen.id, loading.FOR_A_RUN)
            if agent := await self.committer.prepared(session.agent):
                upgraded_state(agent.state, session.id, folded_state(session))
        except TransportError:
            raise
        except HelixError as refusal:
            await self.committer.commit(seen, answers_commit(answers))
            return Submitted(result, refusal)
        if (session.key, session.version) != (seen.key, seen.version):
            raise StaleStateError("Another answer came first.")
        started = await self.committer.open_run(session, "answer", partial(answers_commit, answers))
        return Submitted(AnswerResult(result.status, started.run_id if result.status == "accepted" else None))
