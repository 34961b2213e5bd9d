"""What the open step's calls wrote to the state, and commits that change the state while those are staged."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from helix_dbos.errors import CorruptRowError
from helix_dbos.messages import ToolCall
from helix_dbos.session import stream
from helix_dbos.session.commits import Commit, commit_state
from helix_dbos.session.effects.base import Effect
from helix_dbos.session.effects.staging import RebaseWrites
from helix_dbos.session.effects.state import SaveState
from helix_dbos.session.model import Session
from helix_dbos.values.json import JsonObject
from helix_dbos.values.patches import Patch, diff, fold
from helix_dbos.values.state import normalize


def changes_between(before: JsonObject, after: JsonObject) -> Patch:
    return [] if before is after else diff(before, after)


def folded_state(
    session: Session, *, before_group: int | None = None, conflicts: list[str] | None = None
) -> JsonObject:
    """The state with the open step's writes: group by group, and within a group in call order."""
    state = session.state
    for group, writes in _writes_by_group(session, session.open_calls()):
        if before_group is not None and group >= before_group:
            break
        state = _with_writes(session, state, list(writes.values()), conflicts)
    return state


class GroupStates:
    """What `folded_state` gives before each group in turn, without folding the earlier groups again."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._state = session.state
        self._writers: defaultdict[int, list[ToolCall]] = defaultdict(list)
        self._positions = {call.tool_call_id: at for at, call in enumerate(session.open_calls())}
        self.add(session.open_calls())

    def add(self, calls: Sequence[ToolCall]) -> None:
        """Take in the writes that these calls have staged."""
        for call in calls:
            if (staged := self._session.staged.get(call.tool_call_id)) and staged.writes:
                self._writers[staged.group].append(call)

    def before(self, group: int) -> JsonObject:
        """Ask for each group, in order."""
        calls = sorted(self._writers.pop(group - 1, ()), key=lambda call: self._positions[call.tool_call_id])
        if patches := [self._session.staged[call.tool_call_id].writes for call in calls]:
            self._state = _with_writes(self._session, self._state, patches, None)
        return self._state


def _with_writes(
    session: Session, state: JsonObject, patches: Sequence[Patch], conflicts: list[str] | None
) -> JsonObject:
    try:
        state = fold(state, patches, [] if conflicts is None else conflicts)
    except (LookupError, TypeError) as error:
        message = "A tool's stored write no longer fits the state. Send a new message to go on without it."
        raise CorruptRowError(message) from error
    # Each write was valid when it was made, but may not be beside another, or after a deploy.
    if session.shape is not None and (len(patches) > 1 or session.inherited_writes):
        state = normalize(session.shape, state, session.spares)
    return state


def rebased_writes(
    session: Session, calls: Sequence[ToolCall], before: JsonObject, after: JsonObject
) -> dict[str, Patch]:
    """The calls' staged writes, which were made against `before`, rewritten so that they apply to `after`."""
    rebased: dict[str, Patch] = {}
    with suppress(LookupError, TypeError):  # `folded_state` reports a write that does not fit.
        for _, writes in _writes_by_group(session, calls):
            if not (change := diff(before, after)):
                break
            restated = {
                call: diff(after, fold(before, [change, patch], [])) for call, patch in writes.items()
            }
            before, after = fold(before, [*writes.values()], []), fold(after, [*restated.values()], [])
            rebased |= restated
    return rebased


def _writes_by_group(session: Session, calls: Sequence[ToolCall]) -> list[tuple[int, dict[str, Patch]]]:
    groups: dict[int, dict[str, Patch]] = {}
    for call in calls:
        if (staged := session.staged.get(call.tool_call_id)) and staged.writes:
            groups.setdefault(staged.group, {})[call.tool_call_id] = staged.writes
    return sorted(groups.items())


def state_commit(
    kind: str,
    session: Session,
    state: JsonObject,
    *effects: Effect,
    counters: Mapping[str, Any] | None = None,
) -> Commit:
    """Store `state` if it differs, announce the difference, and rebase the staged writes onto it."""
    if changes := changes_between(session.state, state):
        rebased = rebased_writes(session, session.open_calls(), session.state, state)
        effects = (SaveState(state, changes), RebaseWrites(rebased), *effects)
    chunks = stream.state_patches(session.progress.step, changes)
    return commit_state(kind, *effects, chunks=chunks, counters=counters or {})
