"""Turns as UI messages: what a client would hold after reading each one's replay."""

import base64
from collections.abc import Sequence

from helix_dbos.messages import APPENDED, APPROVAL, File, Message, Text
from helix_dbos.server.chat.bodies import UIMessage
from helix_dbos.server.chat.feeding import write_ending, write_steps
from helix_dbos.server.chat.writer import Writer
from helix_dbos.session.turns import Turn
from helix_dbos.values.json import JsonObject


def ui_messages(turns: Sequence[Turn]) -> list[UIMessage]:
    """A reply that is under way is left out, as the page gets all of it from the stream.

    An empty one stays: it says how its turn ended, and a page needs its id to take the turn up again.
    """
    messages = []
    for turn in turns:
        messages.append(ui_opening(turn.opening))
        if turn.has_reply and not turn.running:
            messages.append(ui_reply(turn))
        elif turn.running and turn.opening.role == "assistant":
            # Older clients would resume into a copy of the appended message, so they get an empty one to fill.
            metadata = {"status": "active", "error": None}
            messages.append({"id": turn.reply_id, "role": "assistant", "metadata": metadata, "parts": []})
    return [UIMessage.model_validate(message) for message in messages]


def ui_opening(message: Message) -> JsonObject:
    parts = [ui_part(part) for part in message.parts if isinstance(part, Text | File)]
    facts = {"author": message.author, "appended": message.metadata.get(APPENDED)}
    known = {name: fact for name, fact in facts.items() if fact}
    return {"id": message.id, "role": message.role, **({"metadata": known} if known else {}), "parts": parts}


def ui_part(part: Text | File) -> JsonObject:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    url = part.url or f"data:{part.media_type};base64,{base64.b64encode(part.data or b'').decode()}"
    named = {"filename": part.filename} if part.filename else {}
    return {"type": "file", "mediaType": part.media_type, "url": url, **named}


def ui_reply(turn: Turn) -> JsonObject:
    """A turn's reply or, while it is under way, the steps that are stored."""
    writer = Writer(turn.reply_id)
    write_steps(writer, turn)
    if not turn.running:
        write_ending(writer, turn)
    metadata: JsonObject = {}
    parts: list[JsonObject] = []
    calls: dict[str, JsonObject] = {}
    for chunk in writer.take():
        metadata |= chunk.get("messageMetadata", {})
        if "toolCallId" not in chunk:
            _add_content(parts, chunk)
            continue
        if (call_id := chunk["toolCallId"]) not in calls:
            calls[call_id] = {"type": f"tool-{chunk['toolName']}", "toolCallId": call_id}
            parts.append(calls[call_id])
        calls[call_id] |= _call_fields(chunk)
    for call_id, row in turn.results.items():
        if call_id in calls and (decision := row.metadata.get(APPROVAL)):
            reason = {"reason": decision["reason"]} if decision["reason"] else {}
            calls[call_id]["approval"] = {"id": call_id, "approved": decision["approved"], **reason}
    return {"id": turn.reply_id, "role": "assistant", "metadata": metadata, "parts": parts}


def _add_content(parts: list[JsonObject], chunk: JsonObject) -> None:
    match chunk["type"]:
        case "start-step":
            parts.append({"type": "step-start"})
        case "text-start" | "reasoning-start":
            parts.append({"type": chunk["type"].removesuffix("-start"), "text": "", "state": "done"})
        case "text-delta" | "reasoning-delta":
            parts[-1]["text"] += chunk["delta"]
        case "data-output":
            parts.append(chunk)


def _call_fields(chunk: JsonObject) -> JsonObject:
    if chunk["type"] == "tool-approval-request":
        return {"state": "approval-requested", "approval": {"id": chunk["approvalId"]}}
    carried: JsonObject = {
        key: chunk[key] for key in ("input", "output", "errorText", "providerExecuted") if key in chunk
    }
    return {"state": chunk["type"].removeprefix("tool-"), **carried}
