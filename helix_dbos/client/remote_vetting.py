"""What another service sends is stored in our session and read by our readers, so it is checked first."""

import re
from dataclasses import replace
from datetime import UTC
from typing import get_args

from helix_dbos.chunks import parse_chunk
from helix_dbos.errors import ErrorDetail, HelixError, InvalidInputError, RemoteAgentFailedError, printable
from helix_dbos.results import PendingCall, PendingKind, RunResult, RunStatus
from helix_dbos.values.dollars import to_dollars
from helix_dbos.values.json import Json, JsonObject, check_id, to_json_object, to_json_value

_CODE = re.compile(r"[\w.-]{1,100}", re.ASCII)
# These are more than any reply or turn uses, and too little for a sum to outgrow what can be stored.
_MOST_TOKENS = 10**10
_MOST_DOLLARS = 10**6


def vetted_chunk(body: JsonObject) -> JsonObject | None:
    """A chunk with each field of the type that readers expect, or `None` if it is malformed."""
    try:
        body = to_json_object(body, "A chunk")
        check_id(body.get("agentId"), "agentId")
        if "usage" in body and not _is_usage(body["usage"]):
            return None
        typed = parse_chunk(0, body)
    except (InvalidInputError, ValueError, TypeError):
        return None
    declared = type(typed).model_fields.keys() - {"sequence", "type", "usage"}
    return body | typed.model_dump(by_alias=True, exclude_unset=True, include=declared)


def _is_usage(usage: Json) -> bool:
    """Whether each count, and the cost, is in range. Raises `InvalidInputError` if the cost is no amount."""
    if not isinstance(usage, dict) or to_dollars(usage.get("cost", 0), "A usage's cost") > _MOST_DOLLARS:
        return False
    counts = (count for name, count in usage.items() if name != "cost")
    return all(type(count) is int and 0 <= count <= _MOST_TOKENS for count in counts)


def vetted_detail(error: HelixError) -> ErrorDetail:
    """An error's detail, with a code that is fit to store and to match on."""
    code = error.code if _CODE.fullmatch(error.code) else HelixError.code
    return HelixError(error.message, code=code, retryable=error.retryable).detail


def vetted_result(agent: str, result: RunResult) -> RunResult:
    """A result as the parent may record it. Raises `ValueError` or `InvalidInputError` if it is malformed."""
    if result.status not in get_args(RunStatus) or not isinstance(result.text, str):
        raise ValueError("The status or the text is malformed.")
    error = result.error or (HelixError("It gave no reason.") if result.status == "failed" else None)
    return replace(
        result,
        output=to_json_value(result.output, "output"),
        pending=[_vetted_call(call) for call in result.pending],
        error=error and RemoteAgentFailedError(agent, vetted_detail(error)),
    )


def _vetted_call(call: PendingCall) -> PendingCall:
    if call.kind not in get_args(PendingKind) or (call.expires_at and call.expires_at.tzinfo is None):
        raise ValueError("A pending call is malformed.")
    if call.edit_schema is not None and not isinstance(call.edit_schema.get("properties"), dict):
        raise ValueError("The schema of an edit is malformed.")
    schema = call.result_schema
    return replace(
        call,
        tool_call_id=check_id(call.tool_call_id, "toolCallId"),
        tool_name=check_id(call.tool_name, "toolName"),
        arguments=to_json_object(call.arguments, "arguments"),
        expires_at=call.expires_at and call.expires_at.astimezone(UTC),
        result_schema=None if schema is None else to_json_object(schema, "resultSchema"),
        edit_schema=call.edit_schema and to_json_object(call.edit_schema, "editSchema"),
        edit_error=call.edit_error and printable(call.edit_error),
    )
