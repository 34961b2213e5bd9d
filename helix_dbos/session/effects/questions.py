"""Asking, answering and closing the calls that wait for a person or a client."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from helix_dbos.answers import Answer
from helix_dbos.session.effects.base import Effect, Encoding
from helix_dbos.session.model import Question, Session
from helix_dbos.session.sizes import SizeCheck
from helix_dbos.values.json import Json, dumps


@dataclass(frozen=True)
class AskQuestions(Effect):
    name = "ask"

    questions: Sequence[Question]

    def encode(self, encoding: Encoding) -> Json:
        requests = [question.request() for question in self.questions]
        together = SizeCheck("The pending calls' input", "state", encoding.session.id)
        together.check(sum(map(len, requests)), encoding.limits.max_state_bytes)
        return [
            {"id": asked.call_id, "kind": asked.kind, "request": request.decode()}
            | {"at": asked.created_at, "until": asked.expires_at, "signal": asked.signal_key}
            for asked, request in zip(self.questions, requests, strict=True)
        ]

    def apply(self, session: Session) -> None:
        session.questions |= {question.call_id: question for question in self.questions}
        session.asked.update(session.questions)


@dataclass(frozen=True)
class StoreAnswers(Effect):
    name = "answer"

    answers: Mapping[str, Answer]

    def encode(self, encoding: Encoding) -> Json:
        return {call_id: dumps(answer.to_json()).decode() for call_id, answer in self.answers.items()}

    def apply(self, session: Session) -> None:
        for call_id, answer in self.answers.items():
            session.questions[call_id] = replace(session.questions[call_id], answer=answer)


class RequireFormat2(Effect):
    """Keeps the first release from the session. It would ignore an edit, and run the model's own arguments."""

    name = "format2"

    def encode(self, encoding: Encoding) -> Json:
        return True

    def apply(self, session: Session) -> None:
        pass


@dataclass(frozen=True)
class CloseQuestions(Effect):
    """These questions can no longer be answered."""

    name = "close"

    call_ids: Sequence[str]

    def encode(self, encoding: Encoding) -> Json:
        return list(self.call_ids) or None

    def apply(self, session: Session) -> None:
        for call_id in self.call_ids:
            session.questions.pop(call_id, None)
