"""Decoding the rows that several queries select as JSON objects."""

from typing import Any

from helix_dbos.answers import Answer
from helix_dbos.errors import HelixError
from helix_dbos.messages import Message
from helix_dbos.results import RunResult, finish_reason_of
from helix_dbos.session.codec import from_jsonb, message_from, moment
from helix_dbos.session.formats import check_row_format, decoding, usage_from
from helix_dbos.session.model import Question, StagedCall, Wait
from helix_dbos.values.json import Json, JsonObject, loads


def stored_message(session_id: str, row: JsonObject) -> Message:
    with decoding(f"Message {row['position']} of session '{session_id}'"):
        check_row_format(row["format"])
        return message_from(row["body"], row["role"], row["run_id"], row["created_at"])


def staged_call(row: JsonObject) -> StagedCall:
    check_row_format(row["format"])
    return StagedCall(
        starts=row["starts"],
        result=row["result"] and message_from(row["result"], "tool"),
        writes=from_jsonb(row["writes"]) if row["writes"] else [],
        group=row["wave"],
        final=row["final"],
        wait=row["wait"] and Wait.from_json(row["wait"]),
    )


def question(row: JsonObject) -> Question:
    check_row_format(row["format"])
    request = row["request"]
    return Question(
        call_id=row["call_id"],
        kind=row["kind"],
        tool_name=request["toolName"],
        arguments=request["arguments"],
        created_at=moment(row["created_at"]),
        expires_at=row["expires_at"] and moment(row["expires_at"]),
        result_schema=request["resultSchema"],
        signal_key=row["signal_key"],
        edit_schema=request.get("editSchema"),
        edit_error=request.get("editError"),
        via=request["via"] and tuple(request["via"]),
        answer=row["answer"] and Answer.from_json(row["answer"]),
    )


def run_result(session_id: str, row: Any, state: JsonObject) -> RunResult:
    """An ended run, from its own row or from the copy that is owed to `on_result`."""
    check_row_format(row.format)
    output, error = output_and_error(row.outcome and loads(row.outcome))
    reply = stored_message(session_id, loads(row.reply)) if row.reply else None
    return RunResult(
        session_id=session_id,
        run_id=row.run_id,
        status=row.status,
        text=reply.text if reply else "",
        output=output,
        state=state,
        usage=usage_from(row.usage, row.more_usage),
        pending=[question(asked).public(session_id) for asked in loads(row.questions or "[]")],
        error=error,
        finish_reason=finish_reason_of(reply),
    )


def output_and_error(outcome: JsonObject | None) -> tuple[Json, HelixError | None]:
    """Decode a run's `outcome` column."""
    outcome = outcome or {}
    return outcome.get("output"), HelixError.from_json(outcome["error"]) if "error" in outcome else None
