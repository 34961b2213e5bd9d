"""Posting, withdrawing and reading mail."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Literal

from helix_dbos.limits import StoreLimits
from helix_dbos.mail import MAX_TIMERS, MAX_WAITING
from helix_dbos.session.codec import message_body
from helix_dbos.session.effects.base import Effect, Encoding, LooseEffect, Phase
from helix_dbos.session.mail import Mail
from helix_dbos.session.model import Session
from helix_dbos.session.sizes import SizeCheck
from helix_dbos.values.json import Json, JsonObject


@dataclass(frozen=True)
class PostMail(LooseEffect):
    """Puts a message in the mailbox. Only a caller's counts as a message that arrives from outside."""

    name = "post"
    phase = Phase.SET_UP

    mail: Mail
    origin: Literal["caller", "tool", "retry"]
    call_id: str | None = None

    def arguments(self, session_id: str, limits: StoreLimits) -> Json:
        mail, body = self.mail, message_body(self.mail.message)
        bounds = {}
        if self.origin != "retry":  # What a retry puts back was accepted once, and nothing may refuse it now.
            SizeCheck("The message", "append", session_id).check(len(body), limits.max_message_bytes)
            bounds = {"maxMessages": MAX_WAITING, "maxTimers": MAX_TIMERS}
        attributes = {
            name: SizeCheck(f"The {name}", "state", session_id).jsonb(value, limits.max_state_bytes).decode()
            for name, value in (("context", mail.context), ("metadata", mail.metadata))
            if value is not None
        }
        return {
            "origin": "schedule" if mail.scheduled else self.origin,
            "call": self.call_id,
            "id": mail.message.id,
            "role": mail.message.role,
            "body": body.decode(),
            "mode": mail.mode,
            "at": mail.at.astimezone(UTC).isoformat() if isinstance(mail.at, datetime) else None,
            "after": mail.at.total_seconds() if isinstance(mail.at, timedelta) else None,
            "name": mail.key,
            "unlessMessage": mail.unless_message,
            "key": mail.idempotency_key,
            "fingerprint": mail.fingerprint,
            **attributes,
            **bounds,
        }


@dataclass(frozen=True)
class WithdrawMail(LooseEffect):
    name = "withdraw"

    message_id: str | None
    key: str | None

    def arguments(self, session_id: str, limits: StoreLimits) -> Json:
        return {"id": self.message_id, "name": self.key}


@dataclass(frozen=True)
class UnsendMail(LooseEffect):
    """Takes back what some calls have sent, when their step turns their results into failures."""

    name = "unsend"

    call_ids: Sequence[str]

    def arguments(self, session_id: str, limits: StoreLimits) -> Json:
        return list(self.call_ids) or None


@dataclass(frozen=True)
class ReadMail(Effect):
    """Takes out of the mailbox the messages that this commit appends, and gives the session their attributes."""

    name = "read"
    phase = Phase.SET_UP

    mail: Sequence[Mail]
    none_due: bool = False
    """The commit is planned on the belief that no mail is due, and is refused if some is."""
    unheld: bool = False
    """The commit starts a turn only because of this mail. It is refused if a stop has held the mail meanwhile."""

    def precondition(self) -> JsonObject:
        if not (self.mail or self.none_due):
            return {}
        return {"mailbox": [mail.message.id for mail in self.mail]} | (
            {"unheld": True} if self.unheld else {}
        )

    def encode(self, encoding: Encoding) -> Json:
        ids = [mail.message.id for mail in self.mail]
        encoding.measured.update(ids)
        return ids or None

    def apply(self, session: Session) -> None:
        for mail in self.mail:
            session.context = session.context if mail.context is None else mail.context
            session.metadata = None if mail.metadata else session.metadata
