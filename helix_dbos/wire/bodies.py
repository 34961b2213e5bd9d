"""The JSON bodies of the routes, each beside the function that reads it back."""

import binascii
from dataclasses import dataclass, replace
from datetime import datetime

from helix_dbos.errors import InvalidInputError
from helix_dbos.limits import Usage
from helix_dbos.messages import (
    COMPANION,
    File,
    Message,
    Part,
    Text,
    ToolResult,
    UserInput,
    is_from_client,
    part_from_json,
    part_to_json,
    user_parts,
)
from helix_dbos.results import Page, PendingCall, RunResult, Snapshot, Status
from helix_dbos.values.json import Json, JsonObject
from helix_dbos.wire.failures import (
    run_error_from_json,
    run_error_to_json,
    with_public_detail,
    with_public_error,
)
from helix_dbos.wire.scrubbing import scrub


@dataclass(frozen=True, slots=True)
class SessionStatus:
    """How one run of a session stands. It has a `result` once it is neither queued nor active."""

    session_id: str
    run_id: str
    status: Status
    result: RunResult | None

    @property
    def pending(self) -> list[PendingCall]:
        """The calls that wait for an answer."""
        return self.result.pending if self.result else []


def present(**values: Json) -> JsonObject:
    """An object of the values that are not `None`."""
    return {key: value for key, value in values.items() if value is not None}


def input_to_json(message: UserInput) -> Json:
    """A caller's message: text, or a list of text and file parts."""
    parts = [part_to_json(part) for part in user_parts(message)]
    return parts[0]["text"] if isinstance(message, str) else parts


def input_from_json(value: Json, *, urls: bool) -> UserInput:
    """Read a message that an untrusted caller sent. A file may be a URL only if `urls`."""
    if isinstance(value, str):
        return value
    if not isinstance(value, list):
        raise InvalidInputError("message must be text, or a list of text and file parts.")
    return [_input_part(part, urls) for part in value]


def _input_part(part: Json, urls: bool) -> str | File:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case {"type": "file", "mediaType": str(media_type), "url": str(url)} if "data" not in part:
            if not urls:
                raise InvalidInputError(
                    "Send the file's data. The app can allow URLs with allow_file_urls=True."
                )
            # A provider would read gs:// or s3:// with the app's own credentials.
            if not url.lower().startswith(("https://", "http://")):
                raise InvalidInputError("A file's url must be an http or https one.")
            return File(media_type=media_type, url=url, filename=part.get("filename"))
        case {"type": "file", "mediaType": str(media_type), "data": str(data)} if "url" not in part:
            try:
                content = binascii.a2b_base64(data, strict_mode=True)
            except ValueError:
                raise InvalidInputError("A file's data must be base64.") from None
            return File(media_type=media_type, data=content, filename=part.get("filename"))
    raise InvalidInputError(
        "Each part of a message is text, {type: 'text', text}, or {type: 'file', mediaType, data or url}."
    )


def message_to_json(message: Message) -> JsonObject:
    """One message of a history."""
    return {
        "id": message.id,
        "role": message.role,
        "parts": [_public_part(part, message) for part in message.parts],
        "metadata": with_public_detail(message.metadata, "errorDetail"),
        "runId": message.run_id,
        "createdAt": message.created_at.isoformat(),
    }


def _public_part(part: Part, message: Message) -> JsonObject:
    companion = message.metadata.get(COMPANION)
    if isinstance(part, ToolResult) and part.failed and not is_from_client(message):
        part = replace(part, result=with_public_error(part.result))
    elif companion and isinstance(part, Text) and part.text.startswith(f"Sub-agent '{companion}' failed"):
        part = replace(part, text=scrub(part.text))
    return part_to_json(part)


def _message_from_json(body: JsonObject) -> Message:
    parts = tuple(part_from_json(part) for part in body["parts"])
    created_at = datetime.fromisoformat(body["createdAt"])
    return Message(body["role"], parts, body["metadata"], body["id"], body["runId"], created_at)


def page_to_json(page: Page[Message]) -> JsonObject:
    """The body of `/messages`."""
    return {"items": [message_to_json(message) for message in page], "nextCursor": page.next_cursor}


def page_from_json(body: JsonObject) -> Page[Message]:
    """Read what `page_to_json` wrote."""
    return Page([_message_from_json(item) for item in body["items"]], body["nextCursor"])


def pending_to_json(call: PendingCall, *, full: bool) -> JsonObject:
    """A call that waits. If `full`, with its times and the schema of its result."""
    body = {
        "toolCallId": call.tool_call_id,
        "toolName": call.tool_name,
        "arguments": call.arguments,
        "kind": call.kind,
    }
    if not full:
        return body
    return body | present(
        createdAt=call.created_at.isoformat(),
        expiresAt=call.expires_at and call.expires_at.isoformat(),
        resultSchema=call.result_schema,
    )


def _pending_from_json(session_id: str, body: JsonObject) -> PendingCall:
    return PendingCall(
        session_id=session_id,
        tool_call_id=body["toolCallId"],
        tool_name=body["toolName"],
        arguments=body["arguments"],
        kind=body["kind"],
        created_at=datetime.fromisoformat(body["createdAt"]),
        expires_at=datetime.fromisoformat(body["expiresAt"]) if "expiresAt" in body else None,
        result_schema=body.get("resultSchema"),
    )


def _outcome_to_json(source: RunResult | Snapshot, full: bool) -> JsonObject:
    body = {"pending": [pending_to_json(call, full=full) for call in source.pending]}
    error = run_error_to_json(source.error, full=full) if source.error else {}
    return body | present(output=source.output) | error


def _shared_fields(body: JsonObject) -> JsonObject:
    """What a result and a snapshot have in common."""
    return {
        "session_id": body["sessionId"],
        "run_id": body["runId"],
        "status": body["status"],
        "pending": [_pending_from_json(body["sessionId"], call) for call in body["pending"]],
        "output": body.get("output"),
        "error": run_error_from_json(body),
        "state": body["state"],
    }


def status_to_json(run: SessionStatus, *, full: bool) -> JsonObject:
    """The body of `/status`. If `full`, a run that has ended comes with the rest of its result."""
    body: JsonObject = {"sessionId": run.session_id, "status": run.status, "runId": run.run_id, "pending": []}
    if run.result is None:
        return body
    body |= _outcome_to_json(run.result, full)
    if full:
        body |= {"text": run.result.text, "state": run.result.state, "usage": run.result.usage.to_json()}
    return body


def status_from_json(body: JsonObject) -> SessionStatus:
    """Read a full status body."""
    result: RunResult | None = None
    if "usage" in body:
        result = RunResult(**_shared_fields(body), text=body["text"], usage=Usage.from_json(body["usage"]))
    return SessionStatus(body["sessionId"], body["runId"], body["status"], result)


def snapshot_to_json(snapshot: Snapshot, *, full: bool) -> JsonObject:
    """The body of `/snapshot`. If `full`, with the results that have arrived for an open step."""
    return {
        "sessionId": snapshot.session_id,
        "status": snapshot.status,
        "runId": snapshot.run_id,
        **_outcome_to_json(snapshot, full),
        "messages": [message_to_json(message) for message in snapshot.messages],
        "state": snapshot.state,
        "streamSequence": snapshot.stream_sequence,
        **present(staged=[message_to_json(message) for message in snapshot.staged] if full else None),
    }


def snapshot_from_json(body: JsonObject) -> Snapshot:
    """Read a full snapshot body."""
    return Snapshot(
        **_shared_fields(body),
        messages=[_message_from_json(message) for message in body["messages"]],
        stream_sequence=body["streamSequence"],
        staged=[_message_from_json(message) for message in body["staged"]],
    )
