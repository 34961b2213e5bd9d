"""When a turn is over, and how an agent with an `output_type` is made to end one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from helix_dbos.agent import Agent
from helix_dbos.errors import CompletionUnsupportedError, HelixError, InvalidInputError
from helix_dbos.limits import ModelCapabilities
from helix_dbos.messages import HIDDEN, INTERRUPTED, OUTPUT, Message, Text
from helix_dbos.session.effects.runs import EndRun
from helix_dbos.session.model import Progress
from helix_dbos.session.planners.replies import parse_model_json
from helix_dbos.tools import FINISH, Tool
from helix_dbos.values.json import Json, JsonObject, to_json_value
from helix_dbos.values.shapes import Shape

MAX_FORCED = 3


@dataclass(frozen=True, kw_only=True, eq=False)
class FinishTool(Tool):
    """`__finish__`. An output that is not an object is passed as its argument `result`."""

    output: Shape
    wrapped: bool

    def output_of(self, arguments: Json) -> Json:
        """Check what the model gave, and return the output as it is stored."""
        if self.wrapped and not (isinstance(arguments, dict) and "result" in arguments):
            raise InvalidInputError("The output must be given as the argument 'result'.")
        return self.normalized(arguments["result"] if self.wrapped else arguments)

    def normalized(self, output: Json) -> Json:
        stored = self.output.store(self.output.restore(output, aliases=True), "output")
        try:
            self.output.restore(stored)
        except InvalidInputError as error:
            raise InvalidInputError(
                f"The output_type cannot read back what it stores; an excluded field needs a default. {error}"
            ) from error
        return stored


@dataclass(frozen=True)
class Completion:
    """The finishing tool, and whether it is forced by native output rather than by tool choice."""

    tool: FinishTool
    native: bool

    def demand(self) -> Message:
        """The hidden message that goes with a forced request."""
        how = "Reply with only that JSON." if self.native else f"Call {FINISH} with it."
        return Message(
            "user", (Text(f"Give your final output now, in the required form. {how}"),), {HIDDEN: True}
        )


def completion_for(agent: Agent[Any, Any], capabilities: ModelCapabilities) -> Completion | None:
    """Choose how an agent is made to finish, or refuse one that cannot be."""
    if agent.output_type is None:
        return None
    if not (capabilities.forced_tool_choice or capabilities.native_output):
        raise CompletionUnsupportedError(
            f"Agent '{agent.name}' has an output_type, but its model can neither be forced to call a tool nor "
            "give native structured output. Choose another model, or declare capabilities=."
        )
    try:
        output = Shape(agent.output_type, "The output")
        if _is_recursive(output.schema) and not capabilities.recursive_schemas:
            raise InvalidInputError("It refers to itself.")
    except InvalidInputError as error:
        raise CompletionUnsupportedError(
            f"The model of agent '{agent.name}' cannot take the schema of its output_type. {error}",
            code="framework_completion_schema_unsupported",
        ) from error
    wrapped = output.schema.get("type") != "object"
    tool = FinishTool(
        name=FINISH,
        description="End the task by giving its final output.",
        arguments=Shape(_wrap(output.schema) if wrapped else output.schema, "The output"),
        finishes=True,
        output=output,
        wrapped=wrapped,
    )
    return Completion(tool, native=not capabilities.forced_tool_choice)


def _wrap(schema: JsonObject) -> JsonObject:
    inner = {key: value for key, value in schema.items() if key != "$defs"}
    shared = {"$defs": schema["$defs"]} if "$defs" in schema else {}
    return {"type": "object", "properties": {"result": inner}, "required": ["result"], **shared}


def _is_recursive(schema: JsonObject) -> bool:
    cleared: set[str] = set()

    def visit(node: Json, above: tuple[str, ...]) -> bool:
        if isinstance(node, dict) and isinstance(node.get("$ref"), str):
            name = node["$ref"].rpartition("/")[2]
            if name in cleared:
                return False
            if name in above or visit(schema.get("$defs", {}).get(name), (*above, name)):
                return True
            cleared.add(name)
            return False
        children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
        return any(visit(child, above) for child in children)

    return visit(schema, ())


def conclusion(latest: Sequence[Message], completion: Completion | None, *, forced: bool) -> EndRun | None:
    """The run's completion, if a history that ends with the messages `latest` has finished its turn."""
    for message in reversed(latest):
        if message.role != "tool":
            break
        if message.metadata.get(OUTPUT):
            return EndRun("completed", message.tool_result.result)
    last = latest[-1]
    if last.role != "assistant" or last.calls or last.metadata.get(INTERRUPTED):
        return None
    if completion is None:
        return EndRun("completed")
    if forced and completion.native:
        try:
            given = to_json_value(parse_model_json(last.text), "output")
            return EndRun("completed", completion.tool.output_of(given))
        except (ValueError, InvalidInputError):
            return None
    return None


def demand_due(
    agent: Agent[Any, Any], completion: Completion | None, last: Message, progress: Progress
) -> Message | None:
    """The hidden message that demands the output, if the next request must force it.

    Raises if the turn has used up its steps, or its tries at forcing.
    """
    out_of_steps = progress.turn_steps >= agent.max_steps
    if completion is None:
        if out_of_steps:
            raise HelixError(
                f"Agent '{agent.name}' used its {agent.max_steps} steps without finishing. "
                "Retry to give it as many again, or raise max_steps.",
                code="framework_max_steps",
            )
        return None
    if progress.forced >= MAX_FORCED:
        raise HelixError(
            f"Agent '{agent.name}' gave no valid output when forced to, {MAX_FORCED} times. "
            "Retry, or simplify its output_type.",
            code="framework_forced_completion_exhausted",
        )
    return completion.demand() if out_of_steps or progress.forced or last.role == "assistant" else None
