"""Walking one recorded session from its first message to its last, and its children's as they come."""

from collections import deque
from dataclasses import replace

from helix_dbos.agent import checked_tools
from helix_dbos.errors import InvalidInputError
from helix_dbos.messages import APPENDED, ASKED_WITH, HIDDEN, INTERRUPTED, Message, ToolCall
from helix_dbos.runtime.agents import LoadedAgent, Toolbox
from helix_dbos.runtime.features.guards.chain import REFUSED
from helix_dbos.session import outcomes
from helix_dbos.session.fingerprints import of_tools
from helix_dbos.session.ids import child_id
from helix_dbos.session.model import Progress, Session
from helix_dbos.session.planners.steps import parallel_groups
from helix_dbos.session.window import SPAWN_COMPANION
from helix_dbos.testing.replaying.agents import Agents
from helix_dbos.testing.replaying.calls import RecordedCall, check_call
from helix_dbos.testing.replaying.place import Place
from helix_dbos.testing.replaying.recording import AskedWith, Point, Recording
from helix_dbos.testing.replaying.replies import check_ending, check_refusal, check_reply_guards
from helix_dbos.testing.replaying.requests import check_request_guards, compare_digests, todays_request
from helix_dbos.tools import FINISH, Delegate, Tool
from helix_dbos.values.state import normalize

_KINDS_THAT_RESET_STEPS = ("start", "resume", "retry", "fork")
"""After a checkpoint of one of these kinds, the model may have `max_steps` more."""


class SessionReplay:
    """The replay of one session. `requests` counts the model requests that it has compared."""

    def __init__(
        self, recording: Recording, agent: LoadedAgent, agents: Agents, unchecked: list[str]
    ) -> None:
        session = Session.new(recording.session_id, agent.name)
        session.tenant_id, session.user_id = recording.tenant_id, recording.user_id
        session.context = recording.context
        self.requests = 0
        self._recording = recording
        self._session = session
        self._agents = agents
        self._place = Place(
            recording=recording,
            session=session,
            agent=agent,
            deps=agents.deps,
            unchecked=unchecked,
        )
        self._points = deque(recording.points)
        self._asked_with: AskedWith | None = None
        self._tools_chosen_in: str | None = None
        self._turn_steps = 0

    async def run(self) -> None:
        messages, history = self._recording.messages, self._session.history
        for position, message in enumerate(messages):
            await self._pass_points()
            if position + 1 < len(messages) and self._is_demand(message):
                continue  # It was stored with its reply, and joins the history with that.
            demand = messages[history.end] if history.end < position else None
            if message.role == "assistant" and not message.metadata.keys() & {APPENDED, INTERRUPTED}:
                await self._check_step(message, demand)
            for one in messages[history.end : position + 1]:
                history.append(one)
        await self._pass_points()

    def _is_demand(self, message: Message) -> bool:
        """Whether this is the hidden message with which the runtime demanded an output."""
        with_its_reply = (
            self._points[0].kind == "reply" and self._points[0].message_count == self._session.history.end + 2
        )
        return with_its_reply and message.role == "user" and HIDDEN in message.metadata

    async def _pass_points(self) -> None:
        """Bring the session up to the last checkpoint that has no more messages than it."""
        session = self._session
        while self._points and self._points[0].message_count <= session.history.end:
            point = self._points.popleft()
            session.state, session.run_id = point.state, point.run_id
            session.progress = Progress(step=point.step)
            if point.kind in _KINDS_THAT_RESET_STEPS:
                self._turn_steps = 0
            if point.kind == "failed":
                await self._check_failure(point)

    async def _check_failure(self, point: Point) -> None:
        run = self._recording.runs.get(point.run_id)
        if run and run.error and run.error.code == REFUSED and not self._refused_finish():
            self.requests += 1
            request = await todays_request(self._place, await self._prepare_agent())
            await check_refusal(self._place, request, run.error)

    def _refused_finish(self) -> bool:
        """Whether the last step's `__finish__` was stopped. Its output is stored, and was checked with the call."""
        reply = self._session.history.latest_reply_message()
        return any(
            (result := self._recording.results.get(call.tool_call_id)) is not None
            and result.parts[0] == outcomes.withheld(call).message.parts[0]
            for call in (reply.calls if reply else ())
            if call.tool_name == FINISH
        )

    async def _prepare_agent(self) -> Toolbox:
        """Do what a run does as it begins, or as it is handed over. Returns the tools of the next request."""
        place, session = self._place, self._session
        if session.active_agent != place.agent.name:
            if (taker := self._agents.named(session.active_agent)) is None:
                place.differs(
                    "tools", f"The session was handed to '{session.active_agent}', which is not defined."
                )
            place.earlier_agents = list(filter(None, map(self._agents.named, session.earlier_agents)))
            place.agent, self._tools_chosen_in = taker, None
        agent = place.agent
        try:
            session.state = normalize(agent.state, session.state)
        except InvalidInputError as error:
            place.differs("state", f"The recorded state does not fit the state_type. {error.message}")
        try:
            if self._tools_chosen_in != session.run_id:
                tools, self._tools_chosen_in = agent.tools, session.run_id
                if function := agent.definition._tools_function:
                    tools = checked_tools(
                        agent.definition, await place.ask("tools", "tools function", function)
                    )
                await self._agents.use_tools(agent, tools)
            return await agent.toolbox()
        except InvalidInputError as error:
            place.differs("tools", error.message)

    async def _check_step(self, reply: Message, demand: Message | None) -> None:
        place, toolbox = self._place, await self._prepare_agent()
        self.requests += 1
        self._check_forcing(demand)
        if ASKED_WITH in reply.metadata:
            self._asked_with = AskedWith.model_validate(reply.metadata[ASKED_WITH])
        if self._asked_with and self._asked_with.tools not in (None, of_tools(toolbox.specs)):
            self._tools_chosen_in = None  # The run may have been taken up again here, and have chosen anew.
            toolbox = await self._prepare_agent()
        request = await todays_request(place, toolbox, demand)
        same = self._asked_with is not None and compare_digests(place, request, toolbox, self._asked_with)
        await check_request_guards(place, request, reply, compare=same)
        if demand is not None:
            self._session.history.append(demand)
        await check_reply_guards(place, reply, forced=demand is not None)
        self._session.progress = Progress(step=self._session.progress.step + 1)
        if reply.calls:
            await self._check_calls(reply, toolbox)
        else:
            check_ending(place, reply, forced=demand is not None)

    def _check_forcing(self, demand: Message | None) -> None:
        agent = self._place.agent
        if demand is None and self._turn_steps >= agent.definition.max_steps:
            self._place.differs(
                "steps", f"The turn would have used its {agent.definition.max_steps} steps by now."
            )
        self._turn_steps += 1
        if demand is None:
            return
        if agent.completion is None:
            self._place.differs(
                "output", "An output was demanded here, and the agent has no output_type now."
            )
        # How an output was demanded followed from the recording's model, which today's need not be.
        native = replace(agent.completion, native=True)
        agent.completion = replace(native, native=native.demand().text == demand.text)

    async def _check_calls(self, reply: Message, toolbox: Toolbox) -> None:
        before, position = self._session.state, self._session.history.end
        closing = (point for point in self._points if point.message_count > position + 1)
        after = next(closing, self._recording.points[-1]).state
        for number, group in enumerate(parallel_groups(reply.calls, toolbox.by_name)):
            for call in group:
                tool, recorded = toolbox.by_name.get(call.tool_name), RecordedCall.of(self._recording, call)
                await check_call(self._place, recorded, tool, [before, after] if number else [before], after)
                await self._replay_child(reply, call, tool)

    async def _replay_child(self, reply: Message, call: ToolCall, tool: Tool | None) -> None:
        """Replay the call's child, if the document has it. It lacks remote children, and those of a fork's source."""
        place = self._place
        child = self._recording.children.get(child_id(self._session.id, reply, call.tool_call_id))
        if child is None:
            return
        companions = [one.name for one in place.agent.definition.companions]
        if isinstance(tool, Delegate):
            name = tool.agent_name
        elif call.tool_name == SPAWN_COMPANION and child.agent in companions:
            name = child.agent
        else:
            place.differs("tools", f"Tool '{call.tool_name}' no longer leads to agent '{child.agent}'.")
        if (agent := self._agents.named(name)) is None:
            place.cannot_check(f"Its child ran agent '{child.agent}', and '{name}' is not defined here.")
        else:
            await SessionReplay(child, agent, self._agents, place.unchecked).run()
