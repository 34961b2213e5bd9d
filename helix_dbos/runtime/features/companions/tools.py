"""The six tools through which a parent manages its companions. Each is safe to run again after a crash."""

from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from helix_dbos.agent import Agent
from helix_dbos.errors import (
    AgentAlreadyRunningError,
    CommitStoppedError,
    HelixError,
    InvalidInputError,
    NotFoundError,
)
from helix_dbos.runtime.calls.executor import Finished, Result, ToolExecutor
from helix_dbos.runtime.calls.open_call import OpenCall
from helix_dbos.runtime.features.children import check_parent_goes_on, too_deep
from helix_dbos.runtime.features.companions.roster import Roster
from helix_dbos.runtime.service import Service
from helix_dbos.session import outcomes, stream
from helix_dbos.session.stream import Child
from helix_dbos.session.window import SPAWN_COMPANION
from helix_dbos.store.family import Companion
from helix_dbos.tools import Tool, check_name
from helix_dbos.values.json import Json, JsonObject
from helix_dbos.values.shapes import Shape

_END_SECONDS = 5


class _Command(BaseModel, ABC):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    @abstractmethod
    async def run(self, roster: Roster, call: OpenCall) -> Json: ...


class _Spawn(_Command):
    agent: str
    name: str
    message: str

    async def run(self, roster: Roster, call: OpenCall) -> Json:
        scope = call.scope
        check_name(self.name, "A companion's name")
        if self.agent not in (kinds := [kind.name for kind in scope.agent.definition.companions]):
            raise InvalidInputError(
                f"There is no companion agent {self.agent!r}. The agents are: {', '.join(kinds)}."
            )
        if refusal := too_deep(scope):
            raise refusal
        child = Child(scope.session.child_id(call.call), self.agent, self.name)
        with suppress(NotFoundError):
            if (await roster.named(self.name)).session_id != child.session_id:
                raise InvalidInputError(
                    f"There is already a companion named {self.name!r}. Message it, or end it first."
                )
        return await _give_turn(roster, call, child, self.message)


class _Message(_Command):
    name: str
    message: str

    async def run(self, roster: Roster, call: OpenCall) -> Json:
        try:
            return await _give_turn(roster, call, (await roster.named(self.name)).child, self.message)
        except AgentAlreadyRunningError as error:
            raise AgentAlreadyRunningError(
                f"Companion '{self.name}' is still working, so the message was not sent. Wait for it first."
            ) from error


class _End(_Command):
    name: str

    async def run(self, roster: Roster, call: OpenCall) -> Json:
        namesakes = [companion for companion in await roster.all() if companion.name == self.name]
        companion = namesakes[-1] if namesakes else await roster.named(self.name)
        await roster.end(companion)
        await roster.wait(companion, _END_SECONDS)  # So that its last notice comes before a namesake's first.
        return {"name": self.name, "status": "ended"}


class _List(_Command):
    async def run(self, roster: Roster, call: OpenCall) -> Json:
        return [await _summary(roster, companion) for companion in await roster.present()]


class _Check(_Command):
    name: str

    async def run(self, roster: Roster, call: OpenCall) -> Json:
        return await _summary(roster, await roster.named(self.name))


class _Wait(_Command):
    name: str
    timeout_seconds: Annotated[float, Field(gt=0, le=86400)] = 600

    async def run(self, roster: Roster, call: OpenCall) -> Json:
        await roster.wait(await roster.named(self.name), self.timeout_seconds)
        return await _summary(roster, await roster.named(self.name))


async def _give_turn(roster: Roster, call: OpenCall, child: Child, message: str) -> JsonObject:
    await roster.link(child).start(message, key=call.secret("effect"))
    call.scope.journal.push(stream.subagent_start(call.scope.session.progress.step, call.call, child))
    return {"name": child.companion, "agent": child.agent, "status": "active"}


async def _summary(roster: Roster, companion: Companion) -> JsonObject:
    if companion.status in ("failed", "interrupted"):
        await check_parent_goes_on(roster.scope)
    return {"name": companion.name, "agent": companion.agent, "status": companion.status}


@dataclass(frozen=True, kw_only=True, eq=False)
class CompanionTool(Tool):
    """Its arguments load as a command that can run itself."""


def companion_tools(agent: Agent[Any, Any]) -> list[Tool]:
    if not agent.companions:
        return []
    kinds = "; ".join(
        f"'{kind.name}'" + (f" ({kind.description})" if kind.description else "") for kind in agent.companions
    )
    spawn = (
        "Start a named companion that works in the background and lasts across turns. Its result comes to "
        f"you in a notice. The agents are: {kinds}."
    )
    message = "Give a companion that has finished its last task another. It remembers the earlier ones."
    check = "See how a companion stands, without waiting. `paused` means that it waits for a person."
    wait = "Wait until a companion stops working. Its result then comes to you in a notice."
    return [
        _tool(SPAWN_COMPANION, spawn, _Spawn, sequential=True),
        _tool("message_companion", message, _Message, sequential=True),
        _tool("end_companion", "Stop a companion for good, and free its name.", _End, sequential=True),
        _tool("list_companions", "List your companions and how each stands.", _List),
        _tool("check_companion", check, _Check),
        _tool("wait_for_companion", wait, _Wait),
    ]


def _tool(name: str, description: str, command: type[_Command], *, sequential: bool = False) -> Tool:
    arguments = Shape(command, f"The arguments of tool '{name}'")
    return CompanionTool(
        name=name, description=description, arguments=arguments, idempotent=True, sequential=sequential
    )


class CompanionExecutor(ToolExecutor[CompanionTool]):
    starts_with_reply = True

    def __init__(self, service: Service) -> None:
        self._service = service

    def handles(self, tool: Tool) -> bool:
        return isinstance(tool, CompanionTool)

    async def run(self, call: OpenCall, tool: CompanionTool, arguments: _Command) -> Result:
        await call.mark()
        try:
            return Finished(
                outcomes.succeeded(call.call, await arguments.run(Roster(self._service, call.scope), call))
            )
        except CommitStoppedError:  # The parent's run is ending, which is no result of this call.
            raise
        except HelixError as error:
            return Finished(outcomes.raised(call.call, error))
