"""The tool with which a model reads or searches a result that was too large, or has been cleared."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from helix_dbos.agent import Agent, reached_by_handoffs
from helix_dbos.compaction import READ_RESULT
from helix_dbos.errors import InvalidInputError, NotFoundError
from helix_dbos.files import is_text
from helix_dbos.messages import Message
from helix_dbos.runtime.calls.executor import Finished, Result, ToolExecutor
from helix_dbos.runtime.calls.open_call import OpenCall
from helix_dbos.runtime.tasks import in_thread, through_outages
from helix_dbos.session import outcomes
from helix_dbos.session.contents import result_text
from helix_dbos.session.outcomes import Outcome
from helix_dbos.session.tokens import beginning, tokens_in
from helix_dbos.store.database import Database
from helix_dbos.store.files import made_whole
from helix_dbos.store.loading import find_result
from helix_dbos.tools import Tool
from helix_dbos.values.shapes import Shape

_SEARCH_SECONDS = 2
_MOST_REPEATS = 100_000
_AROUND_A_MATCH = 100
_ARGUMENTS = {
    "type": "object",
    "properties": {
        "handle": {"type": "string", "maxLength": 100, "description": "As given in the shortened result."},
        "offset": {"type": ["integer", "null"], "minimum": 0, "description": "The character to begin at."},
        "pattern": {
            "type": ["string", "null"],
            "maxLength": 500,
            "description": "A regular expression. With one, you get its matches and their offsets.",
        },
    },
    "required": ["handle"],
    "additionalProperties": False,
}


@dataclass(frozen=True, kw_only=True, eq=False)
class ReadResultTool(Tool):
    pass


def result_tools(agent: Agent[Any, Any], known: Mapping[str, Agent[Any, Any]]) -> list[Tool]:
    """An agent that is handed a session needs the tool too, for the results that were shortened before."""
    takers = (reached_by_handoffs(one, known) for one in known.values() if one.compaction and one.handoffs)
    if agent.compaction is None and all(one.name != agent.name for reached in takers for one in reached):
        return []
    description = "Read or search an earlier tool result that was shortened or cleared."
    return [
        ReadResultTool(name=READ_RESULT, description=description, arguments=Shape(_ARGUMENTS, "The input"))
    ]


class ReadResultExecutor(ToolExecutor[ReadResultTool]):
    """Reading has no effect, so it needs no start mark."""

    def handles(self, tool: Tool) -> bool:
        return isinstance(tool, ReadResultTool)

    async def run(self, call: OpenCall, tool: ReadResultTool, arguments: Any) -> Result:
        handle, offset = arguments["handle"].strip(" \"'"), int(arguments.get("offset") or 0)
        return Finished(await call.attempt(partial(_read, call, handle, offset, arguments.get("pattern"))))


async def _read(call: OpenCall, handle: str, offset: int, pattern: str | None) -> Outcome:
    db, session, tokens = call.scope.db, call.scope.session, call.scope.agent.token_budget.result
    message = (
        await through_outages(partial(find_result, db, session, handle)) if handle.isprintable() else None
    )
    if message is None:
        raise NotFoundError(f"No result in this conversation has the handle {handle!r}.")
    text = await through_outages(partial(_whole_text, db, session.id, message))
    if offset > len(text):
        raise InvalidInputError(f"The offset is past the result's end. It has {len(text)} characters.")
    if pattern:
        return outcomes.succeeded(call.call, await in_thread(_matches, text, pattern, offset, tokens))
    page = beginning(text[offset:], tokens)
    end = offset + len(page)
    note = f"Go on at offset {end} of {len(text)}." if end < len(text) else "That is the end of the result."
    files = [] if offset else [file for file in message.files if not is_text(file)]
    return outcomes.succeeded(call.call, f"{page}\n[{note}]", files=files)


async def _whole_text(db: Database, session_id: str, message: Message) -> str:
    readable = replace(message, parts=(message.tool_result, *filter(is_text, message.files)))
    [whole] = await made_whole(db, session_id, [readable])
    return result_text(whole, {})


def _matches(text: str, pattern: str, offset: int, tokens: int) -> str:
    import regex  # Unlike `re`, it can give up, and lets other threads run meanwhile.

    _check_cheap_to_compile(pattern)
    lines: list[str] = []
    left, shown_to = tokens, 0
    try:
        compiled = regex.compile(pattern, regex.MULTILINE, cache_pattern=False)
        for match in compiled.finditer(text, offset, concurrent=True, timeout=_SEARCH_SECONDS):
            if match.end() < shown_to:
                continue
            if left <= 0:
                return "\n".join([*lines, f"[There are more matches from offset {match.start()}.]"])
            first, shown_to = max(match.start() - _AROUND_A_MATCH, 0), match.end() + _AROUND_A_MATCH
            lines.append(f"[Offset {first}] {beginning(text[first:shown_to], tokens / 2 + _AROUND_A_MATCH)}")
            left -= tokens_in(lines[-1])
    except regex.error as error:
        raise InvalidInputError(f"The pattern is not a regular expression: {error}.") from None
    except (TimeoutError, MemoryError, RecursionError):
        raise InvalidInputError(
            "The search was given up, because it took too long. Use a simpler pattern."
        ) from None
    return "\n".join(lines) or "[Nothing matches.]"


def _check_cheap_to_compile(pattern: str) -> None:
    """Compiling has no timeout, and unrolls counted repeats. In verbose mode, those could not be counted here."""
    in_a_row = sum(map(int, re.findall(r"(?<![)}?+*])\{(\d+)", pattern)))
    maybe_nested = math.prod(max(int(count), 1) for count in re.findall(r"(?<=[)}?+*])\{(\d+)", pattern))
    if max(in_a_row, 1) * maybe_nested > _MOST_REPEATS or re.search(r"\(\?[\w-]*x[\w-]*[:)]", pattern):
        raise InvalidInputError("The pattern would take too long. Use smaller counts, and no verbose flag.")
