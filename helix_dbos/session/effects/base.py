"""The base classes of effects, and the state that a commit's effects share while they are encoded."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from enum import IntEnum
from typing import ClassVar

from helix_dbos.errors import SizeOperation
from helix_dbos.limits import StoreLimits
from helix_dbos.messages import Message
from helix_dbos.session.model import Progress, Session
from helix_dbos.session.sizes import SizeCheck
from helix_dbos.values.json import Json, JsonObject


class Phase(IntEnum):
    """When an effect takes its turn in a commit. Within a phase, effects go in the order given."""

    SET_UP = 0
    WRITE = 1
    FINISH = 2


@dataclass(slots=True, kw_only=True)
class Encoding:
    """A commit while its effects encode themselves, one after the other.

    Values that can be large travel beside the effects' arguments, so that Postgres parses each of them only once.
    """

    session: Session
    limits: StoreLimits
    kind: str
    operation: SizeOperation
    progress: Progress
    """The counters as the commit leaves them."""
    needs_exact_state: bool
    state_check: SizeCheck
    state_lag: int
    state_size: int
    added: list[Message] = field(default_factory=list)
    measured: set[str] = field(default_factory=set)
    """The ids of messages that met the size limits when they were sent, and so cannot be refused now."""
    messages: bytes = b""
    changes: bytes = b""
    state: bytes = b""


class Effect(ABC):
    """One thing that a commit does. The database refuses a commit with an effect that it does not know."""

    name: ClassVar[str]
    """What `agent_commit_v2` calls it."""
    phase: ClassVar[Phase] = Phase.WRITE
    needs_exact_state: ClassVar[bool] = False
    """Whether the state's row must be up to date after it. Within a run, a large state's row may lag."""

    def precondition(self) -> JsonObject:
        """What to check, beside the session's own row, before anything is written."""
        return {}

    @abstractmethod
    def encode(self, encoding: Encoding) -> Json:
        """Return the arguments of its SQL function, or `None` if there is nothing for that to do.

        Users' JSON goes in as encoded text, because the arguments are `jsonb`, which holds no NUL.
        Raises `StateSizeExceededError` for a value that cannot fit.
        """

    @abstractmethod
    def apply(self, session: Session) -> None:
        """Do in memory what its SQL function did in the database."""


class LooseEffect(Effect):
    """An effect that changes nothing in memory, and so can also be stored with a call's result."""

    @abstractmethod
    def arguments(self, session_id: str, limits: StoreLimits) -> Json:
        """See `Effect.encode`."""

    def encode(self, encoding: Encoding) -> Json:
        return self.arguments(encoding.session.id, encoding.limits)

    def apply(self, session: Session) -> None:
        pass
