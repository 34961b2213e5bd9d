"""Sending a run's model the compacted history, and compacting it when a request would be too large."""

from dataclasses import replace
from functools import partial

from helix_dbos.errors import HelixError, ProviderError
from helix_dbos.limits import Usage
from helix_dbos.models import ModelRequest
from helix_dbos.runtime.features.compaction.compactor import Compactor, SummaryFailure
from helix_dbos.runtime.features.compaction.summariser import Summariser
from helix_dbos.runtime.features.guards.requests import guarded_in_run
from helix_dbos.runtime.run.scope import Scope
from helix_dbos.session import stream
from helix_dbos.session.commits import commit_state
from helix_dbos.session.compacted import NOT_COMPACTED, Compacted
from helix_dbos.session.effects.compaction import Compact
from helix_dbos.session.planners.compaction import Size
from helix_dbos.session.tokens import MAX_FILE_BYTES, TokenBudget, tokens_in
from helix_dbos.values.json import dumps

_GROWTH_BEFORE_ANOTHER_TRY = 1.1


def plug_in(scope: Scope) -> None:
    """A summary that exists is used even by an agent that makes none itself."""
    enabled = scope.agent.definition.compaction is not None
    if enabled or scope.session.compacted is not NOT_COMPACTED:
        compacting = _Compacting(scope, enabled)
        scope.stages.prepare_request.append(compacting.prepare_request)
        scope.stages.mend_request += [compacting.mend_request] if enabled else []


class _Compacting:
    def __init__(self, scope: Scope, enabled: bool) -> None:
        self._scope = scope
        self._enabled = enabled
        self._summariser = Summariser(
            scope.agent,
            scope.session.id,
            trace_content=scope.settings.trace_content,
            wrap=scope.wrapped,
            guard=partial(guarded_in_run, scope),
            check_usage=scope.overrun,
        )
        self._compactor = Compactor(scope.db, scope.session, self._summariser, self._commit)
        self._overhead = 0
        self._gave_up_at = 0.0
        """The size at which compacting last changed nothing."""

    async def prepare_request(self, request: ModelRequest) -> ModelRequest:
        added = request.messages[len(self._scope.session.history.messages) :]
        if self._enabled:
            tools = [[tool.name, tool.description, tool.parameters] for tool in request.tools]
            self._overhead = tokens_in(request.instructions + dumps(tools).decode())
            await self._compact_if_near_the_limit()
        view = await self._compactor.view()
        omitted = request.omitted_replies + view.compacted.replies
        return replace(request, messages=[*view.compacted.head, *view.tail, *added], omitted_replies=omitted)

    async def _compact_if_near_the_limit(self) -> None:
        """The window has room to spare, so the request goes ahead even if no summary can be had."""
        scope, view = self._scope, await self._compactor.view()
        size, budget = view.measure(self._overhead), scope.agent.token_budget
        too_large = size.exceeds(budget) or view.file_bytes > MAX_FILE_BYTES
        if not too_large or size.tokens <= self._gave_up_at * _GROWTH_BEFORE_ANOTHER_TRY:
            return
        if error := await self._compact(size, budget):
            scope.log.warning("The history could not be summarised, and is sent as it is: %s", error)
        self._gave_up_at = size.tokens if error or scope.session.compacted is view.compacted else 0
        if overrun := scope.overrun(Usage(requests=1)):
            raise overrun

    async def mend_request(self, failure: HelixError) -> bool:
        if failure.code != "provider_context_exceeded":
            return False
        view = await self._compactor.view()
        size = view.measure(self._overhead)
        if error := await self._compact(size, self._scope.agent.token_budget.within(size.tokens * 0.6)):
            await self._scope.before_retry(error)
            raise ProviderError(
                f"The history is too long, and could not be summarised. {error} {failure}",
                code="provider_context_exceeded",
            ) from error
        return self._scope.session.compacted is not view.compacted

    async def _compact(self, size: Size, budget: TokenBudget) -> HelixError | None:
        """Returns why a summary failed, if one did. What that cost is counted all the same."""
        try:
            await self._compactor.compact(size, budget, due=True)
        except SummaryFailure as failure:
            return failure.error
        finally:
            used, self._summariser.unbilled = self._summariser.unbilled, Usage()
            if used.requests:
                self._scope.journal.push(stream.reply_rewound(self._scope.session, used))
        return None

    async def _commit(self, compacted: Compacted, used: Usage) -> None:
        chunk = stream.compacted(self._scope.session.progress.step, compacted.base, compacted.cleared, used)
        await self._scope.journal.commit(commit_state("compact", Compact(compacted), chunks=[chunk]))
