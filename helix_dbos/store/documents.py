"""Turning stored rows into the JSON of an export. `docs/reference/privacy.md` describes it.

Messages stay JSON all the way, so that a part or a key which this release does not know is exported too.
"""

import base64
from collections import defaultdict
from dataclasses import asdict
from operator import attrgetter

from helix_dbos.messages import HANDOFF, LARGE_RESULT
from helix_dbos.session.checkpoints import fold_changes
from helix_dbos.session.codec import from_jsonb, moment
from helix_dbos.session.formats import check_row_format, check_session_format, decoding, usage_from
from helix_dbos.session.subject import Subject
from helix_dbos.store.database import Database, Row, query
from helix_dbos.store.subjects import SQL, Root
from helix_dbos.values.dollars import plain
from helix_dbos.values.json import Json, JsonObject, loads


async def read_tree(db: Database, root: Root) -> JsonObject | None:
    """A session with all beneath it, at one instant, or `None` if it has been deleted."""
    found = await query(db, "export the session", SQL["export_tree"], roots=[root.key])
    sessions: dict[int, _StoredSession] = defaultdict(_StoredSession)
    with decoding(f"Session '{root.session_id}'"):
        for row in sorted(found, key=attrgetter("session", "place")):
            sessions[row.session].add(row)
        if root.key not in sessions:
            return None
        exported = {key: session.to_json() for key, session in sessions.items()}
        for key, session in sessions.items():
            if key != root.key:
                exported[session.rows["session"][0]["parent"]]["children"].append(exported[key])
        shared = sessions[root.key].rows
        return {
            "session": exported[root.key],
            "signals": [_picked(row, "key", "payload", "created_at") for row in shared["signal"]],
            "schedules": list(map(_schedule, shared["schedule"])),
        }


async def read_schedules(db: Database, subject: Subject) -> list[JsonObject]:
    """A user's or a tenant's schedules, apart from those that go to a session of theirs."""
    found = await query(
        db, "export the schedules", SQL["export_schedules"], **asdict(subject), session_ids=[]
    )
    with decoding("A schedule"):
        return [_schedule(loads(row.fields)) for row in found]


async def read_spend(db: Database, subject: Subject) -> list[JsonObject]:
    return [
        {"day": row.day, "agent": row.agent, "model": row.model, "requests": row.requests}
        | {"inputTokens": int(row.input_tokens), "outputTokens": int(row.output_tokens)}
        | {"cost": None if row.cost is None else plain(row.cost)}
        for row in await query(db, "export the ledger", SQL["export_spend"], **asdict(subject))
    ]


class _StoredSession:
    """One session's rows by kind, and its bytes by digest."""

    def __init__(self) -> None:
        self.rows: dict[str, list[JsonObject]] = defaultdict(list)
        self._slices: dict[str, list[bytes]] = defaultdict(list)
        self._labels: dict[str, JsonObject] = {}
        self._used: set[str] = set()

    def add(self, row: Row) -> None:
        fields = loads(row.fields)
        if row.kind == "session":
            check_session_format(fields["id"], fields["format"])
        else:
            check_row_format(fields["format"])
        if row.kind == "slice":
            self._slices[fields["digest"]].append(row.data)
            self._labels[fields["digest"]] = fields["label"]
        else:
            self.rows[row.kind].append(fields)

    def to_json(self) -> JsonObject:
        rows, [own] = self.rows, self.rows["session"]
        messages = [self._stored_message(row) for row in rows["message"]]
        takers = [one["metadata"][HANDOFF] for one in messages if HANDOFF in one["metadata"]]
        exported = {
            "sessionId": own["id"],
            "parentSessionId": own["parent_id"],
            **_picked(own, "agent", "status", "tenant_id", "user_id", "companion", "stop"),
            "activeAgent": takers[-1] if takers else own["agent"],
            **_picked(own, "created_at", "updated_at"),
            **_decoded(own, "context", "metadata"),
            "usage": usage_from(own["usage"], own["more_usage"]).to_json(),
            "state": self._state(),
            "messages": messages,
            "staged": list(map(self._staged, rows["staged"])),
            "pending": list(map(_pending, rows["pending"])),
            "mail": list(map(self._mail, rows["mail"])),
            "files": self._files(),
            "runs": list(map(_run, rows["run"])),
            "checkpoints": list(map(_checkpoint, rows["checkpoint"])),
            "compactions": list(map(self._compaction, rows["compaction"])),
            "owedResults": list(map(self._owed_result, rows["result"])),
            "stream": [loads(line) for row in rows["chunks"] for line in row["body"].split("\n")],
        }
        unused = sorted(self._labels.keys() - self._used)
        earlier = [self._labels[digest] | {"data": self._base64(digest)} for digest in unused]
        return exported | {"earlierFiles": earlier, "children": []}

    def _state(self) -> JsonObject:
        """During a run, a large state's row may be behind the checkpoints."""
        [row] = self.rows["state"] or [{"version": 0, "state": "{}"}]
        later = (one for one in self.rows["checkpoint"] if one["version"] > row["version"])
        changes = (one["changes"] for one in later if one["changes"] and not one["retired"])
        return fold_changes(from_jsonb(row["state"]), changes)

    def _bytes(self, digest: str) -> bytes:
        if digest not in self._slices:
            raise ValueError("the bytes of one of its files are not stored")
        self._used.add(digest)
        return b"".join(self._slices[digest])

    def _base64(self, digest: str) -> str:
        return base64.b64encode(self._bytes(digest)).decode()

    def _message(self, body: JsonObject, role: str) -> JsonObject:
        parts, metadata = list(map(self._part, body["parts"])), body.get("metadata", {})
        if large := metadata.get(LARGE_RESULT):
            text = self._bytes(large["digest"]).decode()
            parts[0] |= {"result": loads(text) if large["json"] else text, "shortened": parts[0]["result"]}
        return body | {"role": role, "parts": parts, "metadata": metadata}

    def _part(self, part: JsonObject) -> JsonObject:
        if part.get("type") != "file" or "digest" not in part:
            return part
        kept = {key: value for key, value in part.items() if key not in ("digest", "size")}
        return kept | {"data": self._base64(part["digest"])}

    def _stored_message(self, row: JsonObject) -> JsonObject:
        return self._message(row["body"], row["role"]) | _picked(row, "run_id", "created_at")

    def _staged(self, row: JsonObject) -> JsonObject:
        result = row["result"] and self._message(row["result"], "tool")
        call = {"toolCallId": row["call_id"], "result": result}
        return call | _picked(row, "starts", "wait") | _decoded(row, "writes")

    def _mail(self, row: JsonObject) -> JsonObject:
        message = row["body"] and self._message(row["body"], row["role"])
        options = _picked(row, "mode", "idempotency_key", "timer", "unless_message", "held", "run_id")
        named = {"messageId": row["id"], "key": row["name"], "message": message}
        return named | options | _picked(row, "sent_at", "due_at") | _decoded(row, "context", "metadata")

    def _files(self) -> list[JsonObject]:
        latest = {row["name"]: row for row in self.rows["file"]}
        return [
            _picked(row, "name", "media_type", "size") | {"data": self._base64(row["digest"])}
            for row in latest.values()
            if row["digest"] is not None
        ]

    def _compaction(self, row: JsonObject) -> JsonObject:
        kept = [self._message(one, "user") for one in row["body"]["kept"]]
        return {**_picked(row, "base", "cleared", "made_at"), **row["body"], "kept": kept}

    def _owed_result(self, row: JsonObject) -> JsonObject:
        reply = row["reply"] and self._stored_message(row["reply"])
        delivery = {"parked": row["due_at"] is None, "deliveryError": row["error"], "reply": reply}
        facts = _picked(row, "run_id", "status", "attempts", "created_at")
        return facts | delivery | _outcome(row) | _decoded(row, "state", "context")


def _pending(row: JsonObject) -> JsonObject:
    facts = _picked(row, "kind", "signal_key", "answer", "settled", "created_at", "expires_at")
    return {"toolCallId": row["call_id"], **row["request"], **facts}


def _run(row: JsonObject) -> JsonObject:
    facts = _picked(row, "entry", "status", "idempotency_key", "reply_position", "started_at", "ended_at")
    usage = usage_from(row["usage"], row["more_usage"]).to_json()
    return {"runId": row["id"], **facts, "usage": usage, **_outcome(row)}


def _outcome(row: JsonObject) -> JsonObject:
    return {name: (row["outcome"] or {}).get(name) for name in ("output", "error")}


def _checkpoint(row: JsonObject) -> JsonObject:
    facts = _picked(row, "id", "run_id", "kind", "step", "message_count", "retired", "created_at")
    return facts | {"changes": from_jsonb(row["changes"] or "[]")}


def _schedule(row: JsonObject) -> JsonObject:
    check_row_format(row["format"])
    facts = _picked(row, "name", "cron", "timezone", "next_tick", "last_tick", "last_error")
    return {**facts, **row["request"]}


def _picked(row: JsonObject, *columns: str) -> JsonObject:
    """Some columns under camelCase names, with times in UTC."""
    return {_camel(column): _value(column, row[column]) for column in columns}


def _value(column: str, value: Json) -> Json:
    is_time = column.endswith(("_at", "_tick")) and isinstance(value, str)
    return moment(value).isoformat() if is_time else value


def _decoded(row: JsonObject, *columns: str) -> JsonObject:
    return {column: row[column] and from_jsonb(row[column]) for column in columns}


def _camel(column: str) -> str:
    first, *others = column.split("_")
    return first + "".join(map(str.title, others))
