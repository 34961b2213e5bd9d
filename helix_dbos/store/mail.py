"""Reading and changing mailboxes. Mail leaves one for the history only in a commit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from helix_dbos.errors import no_session
from helix_dbos.limits import StoreLimits
from helix_dbos.session.codec import from_jsonb, message_from
from helix_dbos.session.effects.mail import PostMail
from helix_dbos.session.formats import SESSION_FORMAT, check_row_format, check_session_format, decoding
from helix_dbos.session.ids import new_id
from helix_dbos.session.mail import Mail
from helix_dbos.session.model import Session
from helix_dbos.session.sizes import SizeCheck
from helix_dbos.session.stream import Batch
from helix_dbos.store.database import Database, Queryable, Row, query
from helix_dbos.store.locks import repeat_until_known
from helix_dbos.store.queries import load_queries
from helix_dbos.store.sending import Write
from helix_dbos.values.json import loads

SQL = load_queries("mail")
_BYTES_PER_COMMIT = 32_000_000


@dataclass(frozen=True, slots=True)
class Addressee:
    """As much of a session as a sender needs. `earlier` is the id and fingerprint of mail that was sent before."""

    session: Session
    earlier: tuple[str, str | None] | None


class Awaited(NamedTuple):
    session_id: str
    message_id: str
    unless_held: bool


class Fate(NamedTuple):
    """What became of a message. If no run read it, either a stop has `held` it, or it is gone."""

    run_id: str | None
    held: bool


async def find_addressee(db: Queryable, session_id: str, mail: Mail) -> Addressee | None:
    named = {"message_id": mail.message.id, "key": mail.idempotency_key, "metadata": bool(mail.metadata)}
    if not (found := await query(db, "read the session", SQL["addressee"], id=session_id, **named)):
        return None
    [row] = found
    check_session_format(session_id, row.format)
    session = Session.new(session_id, row.agent)
    session.key, session.delegated = row.key, row.delegated
    session.tenant_id, session.user_id = row.tenant_id, row.user_id
    session.metadata = row.metadata and from_jsonb(row.metadata)
    return Addressee(session, row.message_id and (row.message_id, row.fingerprint))


def encode_post(session: Session, mail: Mail, limits: StoreLimits) -> Write:
    """Encode the write that posts mail. It neither checks nor changes the session's version, so no run is affected."""
    if mail.metadata and session.metadata is not None:
        merged = SizeCheck("The metadata", "state", session.id)
        merged.jsonb(session.metadata | mail.metadata, limits.max_state_bytes)
    effect = PostMail(mail, "caller")
    arguments = effect.arguments(session.id, limits)
    return Write(
        session=session,
        statement=SQL["post"],
        header={"session": session.key, "key": mail.idempotency_key, "effects": [{effect.name: arguments}]},
        values={},
        batch=Batch(0, [], session.progress),
        largest=(SizeCheck("The message", "append", session.id), len(arguments["body"])),
        applied=lambda key, attempt: None,
        checkpointed=False,
    )


async def due_mail(db: Queryable, key: int, *, steering: bool = False, released: bool = False) -> list[Mail]:
    """The mail that can join a session's history now, in order.

    `steering` leaves out the mail that waits for the turn's end. `released` includes the mail that a stop has held.
    """
    named = {"session": key, "steering": steering, "released": released, "bytes": _BYTES_PER_COMMIT}
    found = await query(db, "read the mailbox", SQL["due"], **named)
    with decoding("The mailbox"):
        return list(map(_mail, found))


def _mail(row: Row) -> Mail:
    check_row_format(row.format)
    return Mail(
        message=message_from(loads(row.body), row.role),
        mode=row.mode,
        unless_message=row.unless_message,
        context=row.context and from_jsonb(row.context),
        metadata=row.metadata and from_jsonb(row.metadata),
    )


async def withdraw(db: Database, session_id: str, message_id: str | None, key: str | None) -> bool:
    """Withdraw a message, and return whether it was waiting.

    The message's row records this attempt, so repeating it after a lost reply gives the same answer.
    """
    named = {"id": session_id, "message_id": message_id, "name": key, "attempt": new_id()}
    [row] = await repeat_until_known(db, "withdraw the message", SQL["withdraw"], named)
    if row.withdrawn is None:
        raise no_session(session_id)
    return bool(row.withdrawn)


async def take_sessions(db: Database, agents: Sequence[str], *, again: float, limit: int) -> list[str]:
    """The ids of some idle sessions whose mail is due. Nobody else is given them for `again` seconds."""
    named = {"agents": " ".join(agents), "again": float(again), "limit": limit, "format": SESSION_FORMAT}
    return [row.id for row in await query(db, "find due mail", SQL["take_sessions"], **named)]


async def was_posted(db: Database, session_id: str, message_id: str) -> bool:
    return bool(await query(db, "read the mailbox", SQL["posted"], id=session_id, message_id=message_id))


async def fates(db: Database, awaited: Sequence[Awaited]) -> dict[int, Fate]:
    """The fate of each of these messages, by index. Those that are still to be waited for are left out."""
    named = dict(
        zip(("sessions", "messages", "unless_held"), map(list, zip(*awaited, strict=True)), strict=True)
    )
    found = await query(db, "read the mailbox", SQL["fates"], **named)
    return {row.place: Fate(row.run_id, row.held) for row in found}
