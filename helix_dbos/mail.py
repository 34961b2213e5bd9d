"""What `send` returns, and what a mailbox lists."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Generic, Literal, Protocol, TypeAlias

from helix_dbos.messages import Message
from helix_dbos.results import Output, RunResult, State

SendMode: TypeAlias = Literal["steer", "queue"]
OnBusy: TypeAlias = Literal["reject", "queue", "steer"]
MailMode: TypeAlias = Literal["steer", "queue", "append"]

MAX_WAITING = 1000
MAX_TIMERS = 100


@dataclass(frozen=True, slots=True, kw_only=True)
class WaitingMessage:
    """A message in a session's mailbox, which has not joined the history yet."""

    session_id: str
    message: Message
    mode: MailMode
    sent_at: datetime
    at: datetime | None = None
    """For a timer: when it is due."""
    key: str | None = None
    unless_message: bool = False
    held: bool = False
    """Whether `interrupt` or `abort` has held it back, so that it starts no run by itself."""

    @property
    def message_id(self) -> str:
        return self.message.id

    @property
    def text(self) -> str:
        return self.message.text

    @property
    def author(self) -> str | None:
        return self.message.author


class SentSource(Protocol):
    """Where a `Sent` reads from."""

    async def __call__(self, session_id: str, message_id: str, timeout: float | None, /) -> RunResult: ...


@dataclass(frozen=True, slots=True)
class Sent(Generic[State, Output]):
    """A message that `send` has stored. Dropping this handle does not withdraw it."""

    session_id: str
    message_id: str
    _source: SentSource = field(repr=False, compare=False)

    async def result(self, timeout: float | None = None) -> RunResult[State, Output]:
        """Wait for the run that reads the message. Raises `NotFoundError` if the message is withdrawn."""
        return await self._source(self.session_id, self.message_id, timeout)
