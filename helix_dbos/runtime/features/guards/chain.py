"""Passing a value through an agent's guards in order, and naming the one that stops it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias, TypeVar

from helix_dbos.context import RunContext
from helix_dbos.errors import HelixError, InvalidInputError, describe
from helix_dbos.guards import Refuse, Revise
from helix_dbos.runtime.agents import LoadedAgent
from helix_dbos.runtime.run.scope import RunFailure, Scope
from helix_dbos.runtime.run.user_code import context_of
from helix_dbos.runtime.tasks import call_user, must_propagate
from helix_dbos.session.model import Session
from helix_dbos.values.json import JsonObject

REFUSED = "framework_guard_refused"
MAX_REVISIONS = 3

Kind: TypeAlias = Literal["request", "reply", "output"]
Value = TypeVar("Value")


class Revision(Exception):
    """A guard has raised `Revise`. `guard` is how an error names it."""

    def __init__(self, guard: str, feedback: str) -> None:
        super().__init__(guard)
        self.guard = guard
        self.feedback = feedback

    def check_allowed(self, earlier: int) -> None:
        """Fail the run if the model has had all its revisions."""
        if earlier >= MAX_REVISIONS:
            message = f"{self.guard} still objected after {MAX_REVISIONS} revisions: {self.feedback}"
            raise RunFailure(HelixError(message, code=REFUSED))


@dataclass(frozen=True)
class Chain:
    """One agent's guards, for one session.

    After a handoff, the request guards of the `earlier_agents` follow them. What those keep from a provider is still
    in the history.
    """

    agent: LoadedAgent
    earlier_agents: Sequence[LoadedAgent]
    session: Session
    deps: object

    @staticmethod
    def of(scope: Scope) -> "Chain":
        return Chain(scope.agent, scope.earlier_agents, scope.session, scope.settings.deps)

    def has(self, kind: Kind) -> bool:
        return bool(self._functions(kind))

    def _functions(self, kind: Kind) -> list[tuple[LoadedAgent, Callable[..., Any]]]:
        found = [(self.agent, function) for function in _functions_of(self.agent, kind)]
        for agent in self.earlier_agents if kind == "request" else ():
            known = [function for _, function in found]
            found += [(agent, function) for function in _functions_of(agent, kind) if function not in known]
        return found

    async def run(
        self,
        kind: Kind,
        value: Value,
        give: Callable[[Value], object],
        take: Callable[[Value, Any], Value],
        state: JsonObject | None = None,
    ) -> Value:
        """Return the value as the last guard leaves it. Raises `Revision`, or the `HelixError` that ends the run.

        `give` makes a guard's own copy. `take` gets the value and what the guard returned for it, and raises
        `InvalidInputError` if that cannot take its place.
        """
        state = self.session.state if state is None else state
        for agent, function in self._functions(kind):
            guard = f"The {kind} guard '{_name_of(function)}' of agent '{agent.name}'"
            context, given = (
                context_of(RunContext, self.session, agent.state, self.deps, state, agent_name=agent.name),
                give(value),
            )
            with _failures_named(guard, kind):
                returned = await call_user(function, context, given)
            if returned is None and given is not None:
                raise HelixError(f"{guard} returned None. It must return the {kind}, changed or not.")
            try:
                value = take(value, returned)
            except (InvalidInputError, LookupError, TypeError, ValueError, AttributeError) as error:
                raise HelixError(
                    f"{guard} returned something that cannot be used. {describe(error)}"
                ) from error
        return value


def _functions_of(agent: LoadedAgent, kind: Kind) -> list[Callable[..., Any]]:
    return list(filter(None, (getattr(guard, kind) for guard in agent.definition.guards)))


@contextmanager
def _failures_named(guard: str, kind: Kind) -> Iterator[None]:
    try:
        yield
    except Refuse as refusal:
        raise HelixError(f"{guard} refused: {refusal.reason}", code=REFUSED) from refusal
    except Revise as revise:
        if kind == "request":
            raise HelixError(
                f"{guard} raised Revise, but there is no reply to revise. Change the request, or raise Refuse."
            ) from revise
        raise Revision(guard, revise.feedback) from revise
    except BaseException as raised:
        if must_propagate(raised):
            raise
        message = f"{guard} raised {describe(raised)}"
        if isinstance(raised, HelixError):  # As from a hook, a typed error keeps its code.
            raise HelixError.from_json({**raised.to_json(), "message": message}) from raised
        raise HelixError(message) from raised


@contextmanager
def failing_the_run() -> Iterator[None]:
    """Keep a guard's error from being taken for the model's or the summariser's, which are tried again or let pass."""
    try:
        yield
    except HelixError as error:
        raise RunFailure(error) from error


def _name_of(function: object) -> str:
    if isinstance(function, partial):
        return _name_of(function.func)
    return str(getattr(function, "__name__", type(function).__name__))
