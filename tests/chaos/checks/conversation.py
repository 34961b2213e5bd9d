"""What a customer was told, and what is found of that conversation afterwards."""

from collections import defaultdict
from dataclasses import dataclass, field

from helix_dbos.results import MAX_PAGE
from tests.chaos import app
from tests.faults.audit import Promises


@dataclass
class Conversation(Promises):
    """Its user has the session's name, and no other session."""

    attachments: list[str] = field(default_factory=list)
    answers_to_children: dict[str, str] = field(default_factory=dict)
    """As `answers`, under the ids that the calls had on the root."""
    ended_children: list[str] = field(default_factory=list)
    """Those that had ended before `last_message` was sent."""
    last_message: str | None = None

    def __post_init__(self):
        if self.session_id.startswith(app.THRIFTY):
            self.may_fail_with += ("framework_budget_exceeded",)


@dataclass(frozen=True)
class Found:
    """One session, as the public API gives it."""

    id: str
    agent: str
    status: str
    messages: list
    runs: list
    children: list

    @staticmethod
    async def read(helix, session):
        name = session.session_id
        snapshot = await helix.snapshot(name)
        runs = (await helix.runs(name, limit=MAX_PAGE)).items
        below = (
            [] if session.parent_session_id else await helix.sessions(parent_session_id=name, limit=MAX_PAGE)
        )
        children = [await Found.read(helix, child) for child in below]
        return Found(
            name, session.agent, snapshot.status, [*snapshot.messages, *snapshot.staged], runs, children
        )

    @property
    def tree(self):
        return [self, *self.children]

    @property
    def calls(self):
        return [call for message in self.messages for call in message.calls]

    @property
    def results(self):
        """By the id of the call."""
        return {
            each.tool_result.tool_call_id: each.tool_result for each in self.messages if each.role == "tool"
        }


def grouped(rows, key):
    groups = defaultdict(list)
    for row in rows:
        groups[row[key]].append(row)
    return groups
