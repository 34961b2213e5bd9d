"""Telling a parent's model of each turn that a companion has finished, once."""

from collections.abc import Iterator, Set
from contextlib import suppress
from functools import partial

from helix_dbos.errors import NotFoundError, StateSizeExceededError
from helix_dbos.limits import Usage
from helix_dbos.messages import COMPANION, COMPANION_FAILED, HIDDEN, Message, Text
from helix_dbos.results import RunResult
from helix_dbos.runtime.features.children import answer_of
from helix_dbos.runtime.features.companions.roster import Roster
from helix_dbos.runtime.run.scope import Scope
from helix_dbos.runtime.service import Service
from helix_dbos.runtime.tasks import through_outages
from helix_dbos.session import stream
from helix_dbos.session.commits import Commit, append_messages
from helix_dbos.session.sizes import excess
from helix_dbos.store import family
from helix_dbos.store.family import Companion
from helix_dbos.store.loading import find_facts
from helix_dbos.values.json import dumps


def plug_in(service: Service, scope: Scope) -> None:
    if any(agent.definition.companions for agent in (scope.agent, *scope.earlier_agents)):
        roster = Roster(service, scope)
        scope.stages.begin_run.append(partial(_retry_aborted, roster))
        scope.stages.before_request.append(lambda forced: _deliver_notices(roster))


async def _retry_aborted(roster: Roster) -> None:
    """The abort of a parent ends its companions too, so its retry has those go on."""
    scope = roster.scope
    error = await through_outages(partial(family.retried_error, scope.db, scope.session.run_id))
    if error is None or error.code != "framework_cancelled":
        return
    for companion in await roster.present():
        link = roster.link(companion.child)
        if await link.was_aborted():
            run_id = (await link.result()).run_id
            if not await _delivered(scope, [run_id]):  # Otherwise the model has heard of it, and moved on.
                await link.retry()


async def _delivered(scope: Scope, run_ids: list[str]) -> set[str]:
    """Those of these runs that have a notice. A notice is named after its run, so the history is the record."""
    names = {_notice_id(run_id): run_id for run_id in run_ids}
    found = await through_outages(partial(find_facts, scope.db, scope.session, "notice", names))
    return {names[name] for name in found}


def _notice_id(run_id: str) -> str:
    return f"notice-{run_id}"


async def _deliver_notices(roster: Roster) -> None:
    companions = await roster.all()
    delivered = await _delivered(roster.scope, [run.run_id for one in companions for run in one.ended_runs])
    for companion in companions:
        for run_id, usage in _untold_turns(companion, delivered):
            with suppress(NotFoundError):
                read = partial(roster.service.reads.json_result, companion.session_id, run_id)
                await _deliver(roster.scope, companion, await through_outages(read), usage)


def _untold_turns(companion: Companion, delivered: Set[str]) -> Iterator[tuple[str, Usage]]:
    """Each run that ended a turn and has no notice, with the usage of the whole turn."""
    usage = Usage()
    for run in companion.ended_runs:
        usage += run.usage
        if run.run_id in delivered:
            usage = Usage()
        elif run.status != "paused" and not run.retried:
            yield run.run_id, usage
            usage = Usage()


async def _deliver(scope: Scope, companion: Companion, result: RunResult, usage: Usage) -> None:
    success = result.status == "completed"
    ended = stream.companion_end(scope.session.progress.step, companion.child, usage, success=success)
    metadata = {HIDDEN: True, COMPANION: companion.name} | ({COMPANION_FAILED: True} if result.error else {})

    def notice(news: str) -> Commit:
        message = Message(
            "user", (Text(f"Sub-agent '{companion.name}' {news}"),), metadata, _notice_id(result.run_id)
        )
        return append_messages("notice", [message], chunks=[ended])

    try:
        await scope.journal.commit(commit := notice(_news(result)))
    except StateSizeExceededError as refusal:
        size = excess(refusal.size_bytes, refusal.limit_bytes)
        commit = notice(f"{result.status}, but its result was too large to record: {size}. Ask it for less.")
        await scope.journal.commit(commit)
    await scope.after_commit(commit)


def _news(result: RunResult) -> str:
    if result.error is not None:
        return f"failed ({result.error.code}): {result.error.message}"
    if result.status != "completed":
        return "was interrupted before it finished."
    return f"completed. Its result:\n{answer_of(result) if result.output is None else dumps(result.output).decode()}"
