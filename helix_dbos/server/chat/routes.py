"""The four routes that a `useChat` page talks to."""

from contextlib import suppress

from starlette.responses import Response
from starlette.routing import Route

from helix_dbos.errors import HelixError
from helix_dbos.results import RUNNING, SessionInfo
from helix_dbos.server.chat.continuing import continue_reply
from helix_dbos.server.chat.history import ui_messages
from helix_dbos.server.chat.requests import Send, read_request
from helix_dbos.server.chat.sending import send_message
from helix_dbos.server.chat.streams import read_turns, replayed
from helix_dbos.server.gate import Caller, Gate
from helix_dbos.server.origins import check_origin
from helix_dbos.server.reading import sends_json
from helix_dbos.server.responses import json_response
from helix_dbos.values.json import check_id

_STOP_SECONDS = 2


def routes(gate: Gate) -> list[Route]:
    """A chat's id is its session's, and may hold a slash."""
    return [
        gate.route("POST", "/chat", chat),
        gate.route("GET", "/chat/{id:path}/stream", chat_stream),
        gate.route("GET", "/chat/{id:path}/messages", chat_messages),
        gate.route("POST", "/chat/{id:path}/stop", chat_stop),
    ]


async def chat(caller: Caller) -> Response:
    # A page sends its whole history back, with each stored value a few levels deeper than it was stored.
    body = await caller.body(storable=False)
    _about(caller, body.get("id"))
    request = read_request(body)
    if isinstance(request, Send):
        return await send_message(caller, request)
    return await continue_reply(caller, request)


async def chat_stream(caller: Caller) -> Response:
    """Replay the reply that is under way or, with `?replay=` and a message's id, that turn's in any state."""
    session, wanted = await _readable(caller), caller.request.query_params.get("replay")
    if session is not None and (wanted or session.status in RUNNING):
        snapshot, turns = await read_turns(caller)
        for turn in turns:
            # A run that ended since the first read is replayed too, as the page has not seen its reply.
            if wanted in (turn.user.id, turn.reply_id) or (turn is turns[-1] and session.status in RUNNING):
                return replayed(caller, snapshot, turn)
    return Response(status_code=204, headers={"Cache-Control": "no-store"})


async def chat_messages(caller: Caller) -> Response:
    turns = (await read_turns(caller))[1] if await _readable(caller) else []
    return json_response(ui_messages(turns))


async def chat_stop(caller: Caller) -> Response:
    """Interrupt the run, and give it a moment to end, so that the page's next message is not refused."""
    _about(caller, caller.request.path_params["id"])
    if not sends_json(caller.request):
        check_origin(caller.request)
    session = await caller.admit("stop")
    await caller.gate.helix.interrupt(caller.session_id)
    with suppress(HelixError):
        await caller.gate.helix.result(caller.session_id, run_id=session.run_id, timeout=_STOP_SECONDS)
    return json_response({"sessionId": caller.session_id})


def _about(caller: Caller, chat_id: object) -> None:
    caller.about(check_id(chat_id, "The chat's id"))


async def _readable(caller: Caller) -> SessionInfo | None:
    """A page makes up its chat's id, and reads it before the first message has created it."""
    _about(caller, caller.request.path_params["id"])
    if (session := await caller.find()) is not None:
        await caller.check("read", session.agent, session)
    return session
