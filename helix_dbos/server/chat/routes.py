"""The routes that a `useChat` page talks to."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import dropwhile

from helix_dbos.errors import AgentAlreadyRunningError, HelixError, StaleStateError
from helix_dbos.paging import read_all
from helix_dbos.results import RUNNING, RunInfo, SessionInfo
from helix_dbos.server.chat.bodies import (
    ChatStopRequest,
    ChatViewBody,
    HistoryRequest,
    PostRequest,
    ReplayRequest,
    UIMessage,
    ViewRequest,
)
from helix_dbos.server.chat.continuing import continue_reply
from helix_dbos.server.chat.history import ui_messages
from helix_dbos.server.chat.requests import Send, read_request
from helix_dbos.server.chat.sending import send_message
from helix_dbos.server.chat.streams import awaited, read_all_turns, read_turns, replayed
from helix_dbos.server.chat.view import check_view, read_view
from helix_dbos.server.files import with_links
from helix_dbos.server.gate import Caller
from helix_dbos.server.origins import check_origin
from helix_dbos.server.reading import sends_json
from helix_dbos.server.responses import EventStream, NoContent
from helix_dbos.server.routing import Route
from helix_dbos.session.model import Stop
from helix_dbos.session.turns import turn_answering
from helix_dbos.wire.bodies import SessionBody

_STOP_SECONDS = 2
_NEW = "new"
"""The revision of a chat that does not exist yet."""


async def chat(caller: Caller, request: PostRequest) -> EventStream:
    """Send a message or answers, and stream the reply."""
    asked = read_request(request)
    try:
        return await (
            send_message(caller, asked) if isinstance(asked, Send) else continue_reply(caller, asked)
        )
    except AgentAlreadyRunningError:  # A page may show this to a customer, who knows nothing of sessions.
        raise AgentAlreadyRunningError("A reply is still being written. Wait for it, or stop it.") from None


async def chat_stream(caller: Caller, request: ReplayRequest) -> EventStream | NoContent:
    """Replay and follow the reply that is under way."""
    session, wanted = await _readable(caller), request.replay
    if session is None or not (wanted or session.status in RUNNING):
        return NoContent()
    snapshot, turns = await read_turns(caller, wanted or None)
    if wanted and (turn := turn_answering(turns, wanted)):
        return replayed(caller, snapshot, turn)
    unread = all(turn.opening.id != wanted for turn in turns)
    if wanted and unread and await caller.service.mail.was_posted(caller.session_id, wanted):
        return awaited(caller, wanted)
    replies = [turn for turn in turns if turn.has_reply]
    # A run that ended since the first read is replayed too, as the page has not seen its reply.
    return replayed(caller, snapshot, replies[-1]) if replies and session.status in RUNNING else NoContent()


async def chat_messages(caller: Caller, request: HistoryRequest) -> list[UIMessage]:
    """The history as UI messages."""
    turns = (await read_all_turns(caller))[1] if await _readable(caller) else []
    stored = [turn.opening for turn in turns]
    if request.files == "link":
        openings = with_links(caller, stored)
    else:
        openings = await caller.service.files.attached(caller.session_id, stored)
    return ui_messages(
        [replace(turn, opening=opening) for turn, opening in zip(turns, openings, strict=True)]
    )


async def chat_view(caller: Caller, request: ViewRequest) -> ChatViewBody | NoContent:
    """The last turns of a chat, with its status, its waiting messages and its files."""
    check_view(request)
    if await _readable(caller) is None:
        return NoContent() if request.unless == _NEW else ChatViewBody(revision=_NEW)
    # Read first, so that a change during the other reads makes the page ask again.
    revision = await caller.service.reads.revision(caller.session_id)
    return (
        NoContent()
        if request.unless == revision.tag
        else await read_view(caller, request, revision.tag, stopping=revision.stopping)
    )


async def chat_stop(caller: Caller, request: ChatStopRequest) -> SessionBody:
    """Interrupt the reply."""
    if not sends_json(caller.request):
        check_origin(caller.request)
    session = await caller.admit("stop")
    run_id = request.run_id and await _run_to_stop(caller, request.run_id)
    await caller.service.stops.request(request.id, Stop("interrupt"), run_id=run_id)
    # Give the run a moment to end, so that the page's next message is not refused.
    with suppress(HelixError):
        await caller.service.reads.result(request.id, run_id=session.run_id, timeout=_STOP_SECONDS)
    return SessionBody(session_id=request.id)


async def _run_to_stop(caller: Caller, seen: str) -> str:
    """The run to stop, given the one that the page saw. The request may have been delayed, so that may have ended.

    If answers have continued the same turn since, it is that turn's latest run. Otherwise this raises.
    """
    snapshot, turns = await read_turns(caller)
    if snapshot.run_id == seen:
        return seen
    openers = {turn.opening.run_id for turn in turns}
    later = await _runs_after(caller, seen)
    if not later or any(run.entry != "answer" or run.run_id in openers for run in later):
        raise StaleStateError("That run has ended already, so nothing was stopped.")
    return later[-1].run_id


async def _runs_after(caller: Caller, run_id: str) -> list[RunInfo]:
    """The chat's runs that came after this one. The list is empty if the chat has no such run."""
    runs = await read_all(partial(caller.service.lists.runs, caller.session_id))
    return list(dropwhile(lambda run: run.run_id != run_id, runs))[1:]


async def _readable(caller: Caller) -> SessionInfo | None:
    """The session, once the caller is known to be allowed to read it.

    `None` if it does not exist. That is no error: a page makes up its chat's id, and reads before its first message.
    """
    if (session := await caller.find()) is not None:
        await caller.check("read", session.agent, session)
    return session


# A chat's id is its session's, and may hold a slash.
ROUTES = [
    Route("POST", "/chat", chat),
    Route("GET", "/chat/{id:path}/stream", chat_stream),
    Route("GET", "/chat/{id:path}/messages", chat_messages),
    Route("GET", "/chat/{id:path}/view", chat_view),
    Route("POST", "/chat/{id:path}/stop", chat_stop),
]
