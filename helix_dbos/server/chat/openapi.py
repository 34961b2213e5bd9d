"""The chat routes' part of the OpenAPI description."""

from helix_dbos.server.chat.streams import CLIENT_VERSION
from helix_dbos.server.openapi import EVENTS, ID, TEXT, as_json, operation, parameter, record
from helix_dbos.values.json import JsonObject

_MESSAGE = record(
    {
        "id": ID,
        "role": {"type": "string", "enum": ["system", "user", "assistant"]},
        "parts": {"type": "array", "items": record({"type": TEXT})},
    },
    {"metadata": {}},
)
_MESSAGES = {"type": "array", "items": _MESSAGE}
_BODY = record(
    {"id": ID},
    {
        "messages": _MESSAGES,
        "message": _MESSAGE,
        "trigger": {"type": "string", "enum": ["submit-message", "regenerate-message"]},
        "messageId": ID,
    },
)
_CHAT = parameter("id", "path", ID, "The chat, which is a session.", required=True)
_VERSION = parameter(
    CLIENT_VERSION, "header", TEXT, "The client's major version. From 7, text is taken back."
)
_REPLAY = parameter("replay", "query", TEXT, "A message, whose turn's reply is sent even if it has ended.")

_STREAM = operation(
    "chatStream",
    "Replay and follow the reply that is under way.",
    EVENTS,
    parameters=[_CHAT, _REPLAY, _VERSION],
)
_STREAM["responses"]["204"] = {"description": "There is nothing to resume."}

PATHS: JsonObject = {
    "/chat": {
        "post": operation(
            "chat",
            "Send a message or answers, and stream the reply.",
            EVENTS,
            body=_BODY,
            parameters=[_VERSION],
        )
    },
    "/chat/{id}/stream": {"get": _STREAM},
    "/chat/{id}/messages": {
        "get": operation(
            "chatMessages", "The history as UI messages.", as_json(_MESSAGES), parameters=[_CHAT]
        )
    },
    "/chat/{id}/stop": {
        "post": operation(
            "chatStop", "Interrupt the reply.", as_json(record({"sessionId": ID})), parameters=[_CHAT]
        )
    },
}
