"""SQLAlchemy definitions of the tables that an app may read, to join them with its own."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import BigInteger, Boolean, Column, DateTime, ForeignKey, Integer, MetaData, Table, Text, Uuid
from sqlalchemy.dialects.postgresql import ARRAY, JSON, JSONB

from helix_dbos.store.location import check_schema


@dataclass(frozen=True, slots=True)
class Tables:
    """For reading only: a write that goes round `Helix` breaks its guarantees.

    They have the columns that later releases will keep, and none of the runtime's own. Each table's `session`
    refers to `sessions.c.key`; the session id that `Helix` takes is `sessions.c.id`.
    """

    sessions: Table
    states: Table
    messages: Table
    runs: Table
    pending: Table


def tables(schema: str = "helix") -> Tables:
    """The tables in a schema. Their `MetaData` is their own, so the app's migrations never see them."""
    check_schema(schema)
    metadata = MetaData(schema=schema)
    sessions = Table(
        "agent_sessions",
        metadata,
        Column("key", BigInteger, primary_key=True),
        Column("id", Text, nullable=False),
        Column("parent", BigInteger, ForeignKey("agent_sessions.key")),
        Column("agent", Text, nullable=False),
        Column("status", Text, nullable=False),
        Column("run_id", Uuid(as_uuid=False), nullable=False),
        Column("tenant_id", Text),
        Column("user_id", Text),
        Column("context", JSONB, nullable=False),
        Column("metadata", JSONB, nullable=False),
        Column("usage", ARRAY(BigInteger), nullable=False),
        Column("message_count", Integer, nullable=False),
        Column("created_at", DateTime(timezone=True), nullable=False),
        Column("updated_at", DateTime(timezone=True), nullable=False),
    )

    def table(name: str, *columns: Column[Any], keyed: bool = True) -> Table:
        session = Column("session", BigInteger, ForeignKey(sessions.c.key), primary_key=keyed, nullable=False)
        return Table(name, metadata, session, *columns)

    return Tables(
        sessions=sessions,
        states=table("agent_states", Column("state", JSONB, nullable=False)),
        messages=table(
            "agent_messages",
            Column("position", Integer, primary_key=True),
            Column("run_id", Uuid(as_uuid=False), nullable=False),
            Column("role", Text, nullable=False),
            Column("body", JSON, nullable=False),
            Column("created_at", DateTime(timezone=True), nullable=False),
        ),
        runs=table(
            "agent_runs",
            Column("id", Uuid(as_uuid=False), primary_key=True),
            Column("entry", Text, nullable=False),
            Column("status", Text),
            Column("usage", ARRAY(BigInteger)),
            Column("outcome", JSON),
            Column("started_at", DateTime(timezone=True), nullable=False),
            Column("ended_at", DateTime(timezone=True)),
            keyed=False,
        ),
        pending=table(
            "agent_pending",
            Column("call_id", Text, primary_key=True),
            Column("kind", Text, nullable=False),
            Column("request", JSON, nullable=False),
            Column("answer", JSON),
            Column("listed", Boolean, nullable=False),
            Column("settled", Boolean, nullable=False),
            Column("created_at", DateTime(timezone=True), nullable=False),
            Column("expires_at", DateTime(timezone=True)),
        ),
    )
