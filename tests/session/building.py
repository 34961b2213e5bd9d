"""Sessions made in memory, by applying the same commits that the store would."""

from dataclasses import replace

from helix_dbos import Message, StoreLimits
from helix_dbos.messages import Text, ToolCall
from helix_dbos.session import outcomes
from helix_dbos.session.checkpoints import StoredCheckpoint
from helix_dbos.session.effects.runs import OpenRun
from helix_dbos.session.entry import Entry
from helix_dbos.session.ids import new_id
from helix_dbos.session.model import StagedCall
from helix_dbos.session.planners.opening import EntryPlanner, new_session
from helix_dbos.session.planners.steps import reply_commit
from helix_dbos.store.writes import encode_commit


class Desk:
    """A session with its first message, and its checkpoints."""

    def __init__(self, **options):
        entry = Entry.of("start", "s", agent="desk", message="hello", **options)
        self.session = new_session(entry, "s")
        self.checkpoints = []
        self.enter(entry)

    def enter(self, entry):
        planner = EntryPlanner(entry, self.session, list(self.checkpoints))
        return self.commit(planner.plan(OpenRun(entry=entry.kind, owner="here")))

    def commit(self, commit):
        session = self.session
        write = encode_commit(session, commit, StoreLimits())
        write.applied(1, new_id())
        self.checkpoints.append(
            StoredCheckpoint(
                id=session.checkpoint_id,
                kind=commit.kind,
                version=session.version,
                message_count=session.history.end,
                stream_head=session.head,
                step=session.progress.step,
                changes=write.values["changes"],
            )
        )
        return commit

    def reply(self, *call_ids, text="", effects=()):
        parts = [ToolCall(call_id, "tool", {}) for call_id in call_ids] or [Text(text)]
        return self.commit(
            reply_commit(self.session, Message("assistant", tuple(parts), {"usage": {}}), None, *effects)
        )

    def finish(self, call_id, result="ok", writes=(), **staged):
        message = outcomes.succeeded(ToolCall(call_id, "tool", {}), result).message
        self.session.staged[call_id] = replace(StagedCall(1, message, list(writes)), **staged)

    def begin(self, call_id):
        self.session.staged[call_id] = StagedCall(starts=1)

    @property
    def texts(self):
        return [message.text for message in self.session.history.messages]


def kinds(commit):
    return [chunk.body["type"] for chunk in commit.chunks]


def sets(key, value):
    return [{"op": "add", "path": f"/{key}", "value": value}]
