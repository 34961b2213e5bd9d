"""What a parent needs of a child, whether that runs in this app or in another service."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Protocol

from helix_dbos.answers import Answer
from helix_dbos.context import CallContext
from helix_dbos.results import PendingKind, RunResult
from helix_dbos.tools import Delegate
from helix_dbos.wire.frames import Frame


class ChildLink(Protocol):
    """One child session. A `HelixError` from any method becomes the call's failed result."""

    async def start(self, message: str) -> None:
        """See that the child exists. An earlier try may already have started it."""

    async def was_aborted(self) -> bool:
        """Wait for the abort that the parent's failure sent, and say whether that ended a child."""
        ...

    async def retry(self) -> None:
        """Have an aborted child go on."""

    async def answer(self, tool_call_id: str, kind: PendingKind, answer: Answer) -> None:
        """Pass on an answer that the root took. It may have been passed on before."""

    def frames(self, after: int) -> AsyncGenerator[Frame, None]:
        """Follow the child's stream to the end of its current run, attaching again after any drop."""
        ...

    async def result(self) -> RunResult:
        """How that run ended, with its output as JSON. A failed child's `error` is what the parent records."""
        ...

    async def stop(self, *, abort: bool) -> None:
        """Interrupt or abort the child, if there is one."""

    async def aclose(self) -> None:
        """Let go of any connection. The child goes on."""


@dataclass(frozen=True, kw_only=True, eq=False)
class RemoteDelegate(Delegate, ABC):
    """A tool whose child runs elsewhere."""

    @abstractmethod
    def link(self, session_id: str, call: CallContext, *, depth: int) -> ChildLink:
        """Return a link to the child with this id, without any I/O. `depth` counts the child's ancestors."""
