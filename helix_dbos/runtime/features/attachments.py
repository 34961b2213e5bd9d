"""Storing a tool's files apart from its message, and reading a file only for a request that sends it."""

from collections.abc import Sequence
from dataclasses import replace

from helix_dbos.history import refused_files, without_files
from helix_dbos.messages import Message
from helix_dbos.models import ModelRequest
from helix_dbos.results import RunResult
from helix_dbos.runtime.memory import release_freed_memory
from helix_dbos.runtime.run.scope import Scope
from helix_dbos.runtime.run.stages import CallInfo
from helix_dbos.session.commits import Commit
from helix_dbos.session.contents import stored_apart, without_bytes
from helix_dbos.session.effects.files import KeepContents
from helix_dbos.session.outcomes import Outcome
from helix_dbos.session.tokens import file_bytes


def plug_in(scope: Scope) -> None:
    files = _SentFiles(scope)
    scope.stages.prepare_request.append(files.prepare_request)
    scope.stages.shape_result.append(_stored_apart)
    scope.stages.after_run.append(files.after_run)


class _SentFiles:
    """Holds the bytes of a run's last request, which the next one mostly sends again."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._sent: dict[int, tuple[Message, Message]] = {}
        """Each message that has files, as stored and as sent, by the former's identity."""

    async def prepare_request(self, request: ModelRequest) -> ModelRequest:
        if not self._scope.session.history.had_files:
            return request
        request = replace(request, messages=without_files(request.messages, refused_files(request.messages)))
        stored = [message for message in request.messages if stored_apart(message, results=False)]
        await self._hold_only(stored)
        sent = self._sent
        new = [message for message in stored if id(message) not in sent]
        for message, whole in zip(new, await self._scope.made_whole(new, results=False), strict=True):
            sent[id(message)] = message, whole
        return replace(
            request, messages=[sent[id(one)][1] if id(one) in sent else one for one in request.messages]
        )

    async def after_run(self, result: RunResult, commit: Commit) -> None:
        """Otherwise the bytes would wait for the garbage collector, which goes by objects and not by size."""
        await self._hold_only([])

    async def _hold_only(self, messages: Sequence[Message]) -> None:
        gone = self._sent.keys() - set(map(id, messages))
        await release_freed_memory(sum(file_bytes(self._sent.pop(key)[0]) for key in gone))


async def _stored_apart(info: CallInfo, outcome: Outcome) -> Outcome:
    message, contents = without_bytes(outcome.message)
    return (
        replace(outcome, message=message, effects=[*outcome.effects, KeepContents(contents)])
        if contents
        else outcome
    )
