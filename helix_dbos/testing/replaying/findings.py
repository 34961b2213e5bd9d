"""What a replay can find: a difference, or something that it cannot check."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from helix_dbos.errors import HelixError

Kind: TypeAlias = Literal[
    "instructions", "tools", "arguments", "approval", "guard", "output", "state", "steps"
]


@dataclass(frozen=True, slots=True, kw_only=True)
class Difference:
    """Where today's agent differs from a recorded session. `position` is an index into that session's messages."""

    kind: Kind
    session_id: str
    agent: str
    position: int
    detail: str

    def __str__(self) -> str:
        place = f"message {self.position} of session '{self.session_id}', agent '{self.agent}'"
        return f"Difference in {self.kind} at {place}: {self.detail}"


class Differs(Exception):
    """Ends a replay, however deep in a session's children it is."""

    def __init__(self, difference: Difference) -> None:
        super().__init__(str(difference))
        self.difference = difference


def cannot_replay(message: str) -> HelixError:
    return HelixError(message, code="framework_replay_unsupported")
