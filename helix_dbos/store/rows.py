"""Decoding the rows that several queries select as JSON objects."""

from helix_dbos.answers import Answer
from helix_dbos.errors import HelixError
from helix_dbos.messages import Message
from helix_dbos.session.codec import from_jsonb, message_from, moment
from helix_dbos.session.formats import check_row_format, decoding
from helix_dbos.session.model import Question, StagedCall
from helix_dbos.values.json import Json, JsonObject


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
        via=request["via"] and tuple(request["via"]),
        answer=row["answer"] and Answer.from_json(row["answer"]),
    )


def output_and_error(outcome: JsonObject | None) -> tuple[Json, HelixError | None]:
    """Decode a run's `outcome` column."""
    outcome = outcome or {}
    return outcome.get("output"), HelixError.from_json(outcome["error"]) if "error" in outcome else None
