"""Storing a large result apart from its message, which keeps only its beginning."""

from dataclasses import replace

from helix_dbos.compaction import READ_RESULT
from helix_dbos.messages import LARGE_RESULT, OUTPUT
from helix_dbos.runtime.memory import release_freed_memory
from helix_dbos.runtime.run.scope import Scope
from helix_dbos.runtime.run.stages import CallInfo
from helix_dbos.session.contents import Content, large_result_of, result_text
from helix_dbos.session.effects.files import KeepContents
from helix_dbos.session.outcomes import Outcome
from helix_dbos.session.tokens import beginning, tokens_in

_MOST_SHOWN_TOKENS = 1000


def plug_in(scope: Scope) -> None:
    sizes: list[int] = []

    async def shape_result(info: CallInfo, outcome: Outcome) -> Outcome:
        outcome = _by_reference(outcome, scope.agent.token_budget.result)
        if whole := large_result_of(outcome.message):
            sizes.append(whole.size)
        return outcome

    async def before_request(forced: bool) -> None:
        freed, sizes[:] = sum(sizes), []
        await release_freed_memory(freed)

    if scope.agent.definition.compaction is not None:
        scope.stages.shape_result.append(shape_result)
        scope.stages.before_request.append(before_request)


def _by_reference(outcome: Outcome, limit: int) -> Outcome:
    message, result = outcome.message, outcome.message.tool_result
    if result.failed or OUTPUT in message.metadata or result.tool_name == READ_RESULT:
        return outcome
    if tokens_in(text := result_text(message, {})) <= limit:
        return outcome
    is_json = not isinstance(result.result, str)
    content = Content.of(result.text.encode(), "application/json" if is_json else "text/plain")
    shown = beginning(text, min(limit / 2, _MOST_SHOWN_TOKENS))
    note = (
        f"[These are the first {len(shown)} of {len(text)} characters. "
        f'To read on or to search, call {READ_RESULT} with the handle "{result.tool_call_id}".]'
    )
    whole = {"digest": content.file.digest, "size": content.file.size, "json": is_json}
    stored = replace(
        message,
        parts=(replace(result, result=f"{shown}\n{note}"), *message.parts[1:]),
        metadata=message.metadata | {LARGE_RESULT: whole},
    )
    return replace(outcome, message=stored, effects=[*outcome.effects, KeepContents([content])])
