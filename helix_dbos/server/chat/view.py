"""All that a page shows of a chat, at a cost that does not grow with its history."""

from dataclasses import asdict
from urllib.parse import quote, urlencode

from helix_dbos.errors import InvalidInputError
from helix_dbos.results import MAX_PAGE, finish_reason_of
from helix_dbos.server.chat.bodies import (
    MAX_TURNS,
    ChatFileBody,
    ChatMailBody,
    ChatViewBody,
    UIMessage,
    ViewRequest,
)
from helix_dbos.server.chat.history import ui_opening, ui_part, ui_reply
from helix_dbos.server.chat.streams import with_endings
from helix_dbos.server.files import with_links
from helix_dbos.server.gate import Caller
from helix_dbos.session.turns import Turn
from helix_dbos.values.json import JsonObject


def check_view(request: ViewRequest) -> None:
    if not 1 <= request.turns <= MAX_TURNS:
        raise InvalidInputError(f"turns must be from 1 to {MAX_TURNS}.")


async def read_view(caller: Caller, request: ViewRequest, revision: str, *, stopping: bool) -> ChatViewBody:
    reads = caller.service.reads
    # Read before the history, so that a message which moves from one to the other is not missed.
    waiting = await _waiting(caller)
    if request.before is None:
        snapshot, start = await reads.last_turns(caller.session_id, request.turns)
        turns = await with_endings(caller, snapshot)
    else:
        snapshot, start = await reads.turns_before(caller.session_id, request.turns, request.before)
        turns = (await with_endings(caller, snapshot))[:-1]  # The last only tells how the others ended.
    shown = {turn.opening.id for turn in turns}
    return ChatViewBody(
        revision=revision,
        status=snapshot.status,
        run_id=snapshot.run_id,
        stopping=stopping,
        messages=[UIMessage.model_validate(message) for turn in turns for message in _messages(caller, turn)],
        earlier=str(start) if start else None,
        waiting=[mail for mail in waiting if mail.id not in shown],
        files=await _files(caller),
    )


def _messages(caller: Caller, turn: Turn) -> list[JsonObject]:
    [opening] = with_links(caller, [turn.opening])
    return [ui_opening(opening), _reply(caller, turn)] if turn.has_reply else [ui_opening(opening)]


def _reply(caller: Caller, turn: Turn) -> JsonObject:
    """A turn's reply. Facts that a stream does not carry go in the metadata, so that the parts match a stream's."""
    reply = ui_reply(turn)
    rows = with_links(caller, (row for row in turn.results.values() if row.files))
    if files := {row.tool_result.tool_call_id: [ui_part(file) for file in row.files] for row in rows}:
        reply["metadata"]["files"] = files
    if turn.steps and finish_reason_of(turn.steps[-1]) == "length":
        reply["metadata"]["finishReason"] = "length"
    return reply


async def _waiting(caller: Caller) -> list[ChatMailBody]:
    """Timers and appended messages are the app's, and are not shown before their time."""
    return [
        ChatMailBody(
            id=mail.message_id,
            text=mail.text,
            files=[file.filename or file.media_type for file in mail.message.files],
            author=mail.author,
            held=mail.held,
        )
        for mail in await caller.service.lists.mailbox(caller.session_id, limit=MAX_PAGE)
        if mail.at is None and mail.mode != "append"
    ]


async def _files(caller: Caller) -> list[ChatFileBody]:
    route = f"{quote(caller.request.scope.get('root_path', ''))}/file"
    return [
        ChatFileBody(
            **asdict(file), url=f"{route}?{urlencode({'sessionId': caller.session_id, 'name': file.name})}"
        )
        for file in await caller.service.lists.files(caller.session_id, limit=MAX_PAGE)
    ]
