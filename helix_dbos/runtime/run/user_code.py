"""Calling user code. It gets copies, so that it cannot change the session that the runtime holds."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any, TypeVar

from helix_dbos.context import RunContext
from helix_dbos.errors import HelixError, describe
from helix_dbos.messages import Message, Part
from helix_dbos.runtime.agents import LoadedAgent
from helix_dbos.runtime.tasks import call_user, must_propagate
from helix_dbos.session.model import Session
from helix_dbos.values.json import JsonObject, dumps, loads
from helix_dbos.values.shapes import Shape
from helix_dbos.values.state import StateDraft

Context = TypeVar("Context", bound=RunContext)


async def ask_function(
    what: str, function: Callable[..., Any], agent: LoadedAgent, session: Session, deps: object
) -> Any:
    """Call one of `agent`'s functions. Its `RunContext` names that agent, even if another has the session now."""
    context = context_of(RunContext, session, agent.state, deps, session.state, agent_name=agent.name)
    return await call_typed(what, agent.name, function, context)


async def call_typed(what: str, agent: str, function: Callable[..., Any], *arguments: object) -> Any:
    """Call one of an agent's functions, and turn any exception into a `HelixError` that names the function.

    If the function raised a `HelixError`, the new one keeps its code.
    """
    try:
        return await call_user(function, *arguments)
    except BaseException as raised:
        if must_propagate(raised):
            raise
        message = f"The {what} of agent '{agent}' raised {describe(raised)}"
        if isinstance(raised, HelixError):
            raise HelixError.from_json({**raised.to_json(), "message": message}) from raised
        raise HelixError(message) from raised


def copy_json(value: Any) -> Any:
    return loads(dumps(value)) if isinstance(value, dict | list) else value


def copy_message(message: Message) -> Message:
    return replace(message, parts=tuple(map(_copy_part, message.parts)), metadata=copy_json(message.metadata))


def _copy_part(part: Part) -> Part:
    values = ((name, getattr(part, name)) for name in part.__dataclass_fields__)
    copies = {name: copy_json(value) for name, value in values if isinstance(value, dict | list)}
    return replace(part, **copies) if copies else part


class _CopiedOnRead(Mapping[str, Any]):
    """A session's context may be large, so only the values that are read get copied."""

    def __init__(self, stored: JsonObject) -> None:
        self._stored = stored
        self._copies: JsonObject = {}

    def __getitem__(self, key: str) -> Any:
        if key not in self._copies:
            self._copies[key] = copy_json(self._stored[key])
        return self._copies[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)

    def copy(self) -> JsonObject:
        return dict(self)

    def __or__(self, other: Mapping[str, Any]) -> JsonObject:
        return {**self, **other}

    def __ror__(self, other: Mapping[str, Any]) -> JsonObject:
        return {**other, **self}

    def __repr__(self) -> str:
        return repr(dict(self))


def context_of(
    kind: type[Context],
    session: Session,
    shape: Shape,
    deps: object,
    state: JsonObject,
    *,
    agent_name: str | None = None,
    **fields: Any,
) -> Context:
    """Build a context or a hook's event, with its own draft of `state`."""
    return kind(
        session_id=session.id,
        run_id=session.run_id,
        agent_name=agent_name or session.active_agent,
        step=session.progress.step,
        tenant_id=session.tenant_id,
        user_id=session.user_id,
        context=MappingProxyType(_CopiedOnRead(session.context)),
        deps=deps,
        _draft=StateDraft(shape, state, session.spares),
        **fields,
    )
