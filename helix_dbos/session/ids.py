"""Making ids: random ones, and those that follow from a stored reply."""

import hashlib
import os
import re
import time
from typing import TypeGuard

from helix_dbos.messages import Message
from helix_dbos.values.json import dumps


def new_id() -> str:
    """A version 7 UUID. Being ordered by time, such ids keep an index dense."""
    digits = f"{time.time_ns() // 1_000_000:012x}7{os.urandom(10).hex()}"
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-a{digits[17:20]}-{digits[20:32]}"


def is_uuid(value: object) -> TypeGuard[str]:
    """Whether a caller's run or checkpoint id could be one of ours."""
    return (
        isinstance(value, str)
        and re.fullmatch(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", value) is not None
    )


def digest(value: object) -> str:
    """32 hex digits that stand for a JSON value."""
    return hashlib.sha256(dumps(value)).hexdigest()[:32]


def call_secret(purpose: str, session_id: str, reply: Message, call_id: str) -> str:
    """An id for a call that cannot be guessed. It follows from the stored reply, so it never changes."""
    return digest([purpose, session_id, reply.id, call_id])


def child_id(session_id: str, reply: Message, call_id: str) -> str:
    """The id of the session that a call starts."""
    return f"sub_{call_secret('child', session_id, reply, call_id)}"


def lane_of(tenant_id: str | None, user_id: str | None) -> str | None:
    """A session's lane: its tenant, or else its user. Lanes take turns for slots. This must match `agent_lane_v1`."""
    return user_id if tenant_id is None else f"\t{tenant_id}"


def result_key(run_id: str, end_version: int) -> str:
    """The idempotency key of a run's result. A paused run that is stopped ends twice, and so has two."""
    return digest(["result", run_id, end_version])


def lifted_id(call_id: str, child_call_id: str) -> str:
    """What a child's call is named in its parent. A model's own ids have no dot, so none can collide."""
    name = f"{call_id}.{child_call_id}"
    if len(name) <= 200 and name.isascii() and name.isprintable():
        return name
    return f"{call_id}.{hashlib.sha256(child_call_id.encode()).hexdigest()[:32]}"
