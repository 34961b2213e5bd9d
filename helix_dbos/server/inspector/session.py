"""One session as the page reads it: its summary, its history a page at a time, and the text being streamed."""

from contextlib import aclosing
from dataclasses import replace

from helix_dbos.errors import CorruptRowError, HistoryIncompleteError
from helix_dbos.messages import Message, ToolCall, ToolResult
from helix_dbos.runtime.service import Service
from helix_dbos.server.gate import Caller
from helix_dbos.server.inspector.calls import asked_record
from helix_dbos.server.inspector.lists import PAGE
from helix_dbos.server.inspector.records import record
from helix_dbos.server.parsing import CountText, Id
from helix_dbos.server.requests import SessionRequest
from helix_dbos.session.contents import without_bytes
from helix_dbos.values.json import Json, JsonObject
from helix_dbos.wire.frames import CaughtUp, ChunkFrame

_ONLY_IN_STREAM = ("text_delta", "thinking", "custom", "rewound")
_CHUNKS_AT_ONCE = 5000


class ReadingRequest(SessionRequest):
    stamp: str = ""
    """The stamp of the page's last reading. If the session still has it, the `detail` is not read again."""
    after: Id | None = None
    """The last checkpoint that the page has."""
    mail: CountText = PAGE
    files: CountText = PAGE


class HistoryRequest(SessionRequest):
    through: CountText


class LiveRequest(SessionRequest):
    after: CountText


async def session(caller: Caller, request: ReadingRequest) -> Json:
    """Read a session. Its mail, children and owed results can change without a commit, so they are always read."""
    service, session_id = caller.service, request.session_id
    # Read first, so that a change during the other reads gives the next request another stamp.
    standing = await service.inspection.standing(session_id)
    info = await service.lists.session(session_id)
    # The answers to a paused sub-agent's calls are on its root.
    known = request.stamp == standing.stamp and not (standing.delegated and info.status == "paused")
    return {
        "session": {**record(info), **record(standing)},
        "detail": None if known else await _detail(service, session_id, standing.version, request.after),
        "children": record(await service.lists.sessions(parent=session_id, limit=PAGE)),
        "mailbox": record(await service.lists.mailbox(session_id, limit=request.mail)),
        "files": record(await service.lists.files(session_id, limit=request.files)),
        "owed": record(await service.lists.owed_results(parked=False, id=session_id, limit=PAGE)),
    }


async def _detail(service: Service, session_id: str, version: int, after: str | None) -> JsonObject:
    """Damage is reported as a `problem`, beside what can still be read."""
    detail: JsonObject = {"state": {}, "staged": [], "questions": [], "history": None, "problem": None}
    try:
        step = await service.inspection.open_step(session_id)
        version = step.version
        detail |= {
            "state": step.state,
            "staged": record(step.staged),
            "questions": [asked_record(session_id, asked) for asked in step.questions],
            "streamSequence": step.stream_sequence,
            "runUsage": record(step.run_usage),
            "rootId": step.root_id,
            "compaction": record(await service.inspection.compaction(session_id)),
        }
    except (CorruptRowError, HistoryIncompleteError) as damage:
        detail["problem"] = record(damage)
    try:
        detail["history"] = await _page(service, session_id, version, after)
    except CorruptRowError as damage:
        detail["problem"] = record(damage)
    return detail


async def history(caller: Caller, request: HistoryRequest) -> Json:
    """An earlier page of the history."""
    return await _page(caller.service, request.session_id, request.through, None)


async def _page(service: Service, session_id: str, through: int, after: str | None) -> JsonObject:
    page = await service.inspection.history(session_id, through=through, after=after)
    parts = (part for commit in page.commits for message in commit.messages for part in message.parts)
    call_ids = {part.tool_call_id for part in parts if isinstance(part, ToolCall | ToolResult)}
    questions = await service.inspection.questions(session_id, call_ids)
    commits = [replace(commit, messages=list(map(_linkable, commit.messages))) for commit in page.commits]
    return {
        **record(replace(page, commits=commits)),
        "questions": [asked_record(session_id, asked) for asked in questions],
    }


def _linkable(message: Message) -> Message:
    """The first release kept an attachment in its message. This gives it the digest that a link needs."""
    return without_bytes(message)[0]


async def live(caller: Caller, request: LiveRequest) -> Json:
    """The chunks after a sequence that the history will never show. `committed` says that there were others too.

    The page polls, and holds no stream open: a browser has only six connections for all its tabs.
    """
    chunks: list[JsonObject] = []
    cursor, committed = request.after, False
    frames = await caller.service.reads.frames(request.session_id, from_sequence=cursor)
    async with aclosing(frames):
        async for frame in frames:
            if not isinstance(frame, ChunkFrame):
                committed |= not isinstance(frame, CaughtUp)
                break
            cursor = frame.sequence
            if frame.chunk["type"] in _ONLY_IN_STREAM:
                chunks.append({**frame.chunk, "sequence": cursor})
            else:
                committed = True
            if cursor - request.after >= _CHUNKS_AT_ONCE:
                break
    return {"chunks": chunks, "cursor": cursor, "committed": committed}
