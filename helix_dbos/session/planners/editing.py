"""Checking an approver's edit of a call's arguments, before it is stored."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from helix_dbos.answers import Answer
from helix_dbos.errors import InvalidInputError
from helix_dbos.session.model import Question
from helix_dbos.tools import Tool, Toolset
from helix_dbos.values.json import JsonObject
from helix_dbos.values.patches import diff
from helix_dbos.values.shapes import Shape


def checked_edit(tools: Iterable[Tool | Toolset], question: Question, answer: Answer) -> Answer:
    """The answer with only the arguments that it changes. Raises `InvalidInputError` if it may not change them so.

    The question has the schema that this needs. `tools` are those that may have asked, as far as they are known.
    """
    if answer.arguments is None:
        return answer
    proposed = question.arguments
    changes = {
        name: value
        for name, value in answer.arguments.items()
        if name not in proposed or _differs(question, name, value)
    }
    check_editable(question.tool_name, question.editable, changes)
    if not changes:
        return replace(answer, arguments=None)
    Shape(question.edit_schema, f"The edited input of tool '{question.tool_name}'").load(changes)
    _check_type(tools, question, proposed | changes)
    return replace(answer, arguments=changes)


def _differs(question: Question, name: str, value: object) -> bool:
    """Whether the approver changed an argument.

    A form may send every argument back, and JavaScript turns 2.0 into 2. That counts as a change only in an editable
    argument, so that it never gets an approval refused.
    """
    before = question.arguments[name]
    return bool(diff({name: before}, {name: value})) if name in question.editable else before != value


def check_editable(tool_name: str, editable: Iterable[str], changes: JsonObject) -> None:
    if fixed := changes.keys() - set(editable):
        raise InvalidInputError(
            f"The argument {min(fixed)[:100]!r} of tool '{tool_name}' is not editable. "
            f"The editable ones are: {', '.join(editable) or 'none'}."
        )


def _check_type(tools: Iterable[Tool | Toolset], question: Question, edited: JsonObject) -> None:
    """Check an edit against the tool's type, which may be stricter than its schema.

    Several known tools may match the question. The edit is refused only if all of them refuse it.
    """
    refusal = None
    for tool in tools:
        if isinstance(tool, Tool) and _may_have_asked(tool, question):
            try:
                tool.arguments.load(edited)
                return
            except InvalidInputError as error:
                refusal = error
    if refusal is not None:
        raise refusal


def _may_have_asked(tool: Tool, question: Question) -> bool:
    if tool.name == question.tool_name and tool._edit_schema == question.edit_schema:
        with suppress(InvalidInputError):
            tool.arguments.load(question.arguments)
            return True
    return False
