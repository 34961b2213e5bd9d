"""Reading an exported document. Whatever a replay uses is checked here, since the document may have been edited."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel

from helix_dbos.errors import HelixError, InvalidInputError, describe
from helix_dbos.history import history_problem
from helix_dbos.messages import APPROVAL, ASKED_WITH, HANDOFF, SYNTHETIC, Message, Reasoning, Text
from helix_dbos.session.codec import message_from
from helix_dbos.session.compacted import Compacted
from helix_dbos.session.formats import EXPORT_FORMAT
from helix_dbos.values.json import JsonObject
from helix_dbos.values.patches import apply


class _Record(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, frozen=True)


class AskedWith(_Record):
    instructions: str
    tools: str | None
    context: str | None = None


class Failure(_Record):
    code: str
    message: str


class Run(_Record):
    run_id: str
    status: str | None
    reply_position: int | None
    output: Any
    error: Failure | None


class _Answer(_Record):
    arguments: JsonObject | None = None


class Question(_Record):
    tool_call_id: str
    kind: Literal["approval", "client", "signal"]
    answer: _Answer | None


class _Checkpoint(_Record):
    run_id: str
    kind: str
    step: int
    message_count: int
    retired: bool
    changes: list[JsonObject]


class _Staged(_Record):
    tool_call_id: str
    starts: int
    result: JsonObject | None


class _Compaction(_Record):
    base: int
    cleared: int
    made_at: int
    summary: str
    replies: int
    kept: list[JsonObject]


class _Session(_Record):
    session_id: str
    agent: str
    tenant_id: str | None
    user_id: str | None
    context: JsonObject
    messages: list[JsonObject]
    staged: list[_Staged]
    pending: list[Question]
    runs: list[Run]
    checkpoints: list[_Checkpoint]
    compactions: list[_Compaction]
    children: list["_Session"]


@dataclass(frozen=True, slots=True)
class Point:
    """A live checkpoint, with the state that it left."""

    run_id: str
    kind: str
    step: int
    message_count: int
    state: JsonObject


class Recording:
    """One exported session."""

    def __init__(self, given: _Session) -> None:
        self.session_id = given.session_id
        self.agent = given.agent
        self.tenant_id = given.tenant_id
        self.user_id = given.user_id
        self.context = given.context
        self.messages = list(map(_message, given.messages))
        self.runs = {run.run_id: run for run in given.runs}
        self.questions = {question.tool_call_id: question for question in given.pending}
        self.begun = {staged.tool_call_id for staged in given.staged if staged.starts}
        """The calls of the open step that have a start mark."""
        staged = [_message(one.result) for one in given.staged if one.result]
        self.results = {
            one.tool_result.tool_call_id: one for one in staged + self.messages if one.role == "tool"
        }
        bodies = [*given.messages, *(one.result for one in given.staged if one.result)]
        self.whole_results = {
            body["id"]: part["result"] for body in bodies for part in body["parts"] if "shortened" in part
        }
        """Each large result, by the id of the message that has its beginning."""
        self.points = _points(given.checkpoints)
        self.compactions = list(map(_compacted, given.compactions))
        self.children = {child.session_id: Recording(child) for child in given.children}
        self._check_whole()

    def _check_whole(self) -> None:
        stored = self.points[-1].message_count if self.points else 0
        if stored != len(self.messages):
            raise ValueError(f"session '{self.session_id}' has {len(self.messages)} of its {stored} messages")
        turns = [position for position, message in enumerate(self.messages) if message.role == "user"]
        if turns and (problem := history_problem(self.messages[: turns[-1] + 1])):
            raise ValueError(problem)


def read_document(document: object) -> Recording:
    """Raises `InvalidInputError` for anything but a document that `export` has yielded."""
    if not isinstance(document, Mapping) or type(found := document.get("format")) is not int:
        raise InvalidInputError(
            "This is not an exported document. Give one of the dicts that export() yields."
        )
    if found != EXPORT_FORMAT:
        raise InvalidInputError(f"The document is in format {found}, and this release reads {EXPORT_FORMAT}.")
    if document.get("session") is None:
        raise InvalidInputError("The document has no session.")
    try:
        return Recording(_Session.model_validate(document["session"]))
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, first['loc'])) or 'session'}: {first['msg']}"
    except (LookupError, TypeError, ValueError, AttributeError, HelixError) as error:
        problem = describe(error)
    raise InvalidInputError(f"The document is damaged ({problem}). Export the session again.")


def _message(given: JsonObject) -> Message:
    """A message as its model was sent it: of a large result, only the beginning."""
    parts = [part | {"result": part["shortened"]} if "shortened" in part else part for part in given["parts"]]
    message = message_from(given | {"parts": parts}, given["role"], given.get("runId"))
    for part in message.parts:
        _check_type(part.text if isinstance(part, Text | Reasoning) else "", str, "a part's text")
    for call in message.calls:
        _check_type(call.tool_call_id, str, "a call's id")
        _check_type(call.tool_name, str, "a tool's name")
        _check_type(call.arguments, dict, "a call's arguments")
    for key, kind in ((APPROVAL, dict), (SYNTHETIC, dict), (HANDOFF, str)):
        _check_type(message.metadata.get(key, kind()), kind, key)
    if ASKED_WITH in message.metadata:
        AskedWith.model_validate(message.metadata[ASKED_WITH])
    return message


def _check_type(value: object, kind: type, what: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{what} cannot be a {type(value).__name__}")


def _points(checkpoints: list[_Checkpoint]) -> list[Point]:
    points: list[Point] = []
    state: JsonObject = {}
    for one in checkpoints:
        if not one.retired:
            state = apply(state, one.changes) if one.changes else state
            points.append(Point(one.run_id, one.kind, one.step, one.message_count, state))
    return points


def _compacted(given: _Compaction) -> Compacted:
    kept = tuple(map(_message, given.kept))
    return Compacted(**given.model_dump(exclude={"kept"}), kept=kept)
