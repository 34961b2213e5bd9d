"""Every failure that the library raises or records, and its JSON form."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, NotRequired

from typing_extensions import TypedDict  # Before Python 3.12, pydantic can describe only this one.

ABANDONED = "its parent no longer waits for it"
"""The reason that a stopped child is given."""
OUTCOME_UNKNOWN_HINT = "Commit outcome unknown; re-read the session, do not resend"
MAX_MESSAGE_CHARS = 4000
EXTRAS = {
    "openai": ["pydantic-ai-slim[openai]>=2.82,<3"],
    "anthropic": ["pydantic-ai-slim[anthropic]>=2.82,<3"],
    "google": ["pydantic-ai-slim[google]>=2.82,<3"],
    "mcp": ["mcp>=2.4,<3"],
    "otel": ["opentelemetry-api>=1.30"],
    "dev": ["py-rattler>=0.30", "uvicorn>=0.30"],
}
"""The extras of pyproject.toml. A copy that runs from a checkout has no metadata to read them from."""

SizeOperation = Literal["stage", "step", "state", "append"]


class ErrorDetail(TypedDict):
    """What a caller needs in order to act on a failure: the wire's `errorDetail`."""

    message: str
    code: str
    category: str
    retryable: bool


class ErrorRecord(ErrorDetail):
    """An error's detail with its class and that class's own fields."""

    type: NotRequired[str]
    fields: NotRequired[dict[str, Any]]


class HelixError(Exception):
    """The base of every failure.

    `code` says what happened. `retryable` says whether the same call can succeed if you make it again.
    """

    code: str = "framework_internal_error"
    retryable: bool = False
    _fields: ClassVar[tuple[str, ...]] = ()

    def __init__(self, message: str, *, code: str | None = None, retryable: bool | None = None) -> None:
        self.message = printable(message)
        super().__init__(self.message)
        if code is not None:
            self.code = code
        if retryable is not None:
            self.retryable = retryable

    @property
    def category(self) -> str:
        """The code's family: `validation`, `state`, `transport`, `provider`, `framework` and so on."""
        return self.code if self.code == "not_found" else self.code.partition("_")[0]

    @property
    def detail(self) -> ErrorDetail:
        """The message, code, category and retryability, as they travel on the wire."""
        return ErrorDetail(
            message=self.message, code=self.code, category=self.category, retryable=self.retryable
        )

    def to_json(self) -> ErrorRecord:
        """Return a JSON object from which `from_json` rebuilds this error."""
        fields = {name: getattr(self, name) for name in self._fields}
        return {**self.detail, "type": type(self).__name__, "fields": fields}

    @staticmethod
    def from_json(record: Mapping[str, Any]) -> "HelixError":
        """Rebuild an error from `to_json`'s result or from a bare `detail`. Nothing is imported."""
        code = str(record.get("code", HelixError.code))
        message = str(record.get("message", ""))
        kind = _BY_NAME.get(str(record.get("type"))) or _class_for(code, message)
        fields = record.get("fields") or {}
        known = {name: fields.get(name) for name in kind._fields}
        retryable = bool(record.get("retryable", kind.retryable))
        return _restore(kind, {"message": printable(message), "code": code, "retryable": retryable, **known})

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (type(self), self.__dict__)


def _restore(kind: type[HelixError], attributes: dict[str, Any]) -> HelixError:
    error = kind.__new__(kind)
    error.args = (attributes["message"],)
    error.__dict__.update(attributes)
    return error


class InvalidInputError(HelixError):
    """An argument, a definition or a request is wrong. Nothing was written."""

    code = "validation_error"


class SetupError(HelixError):
    """The installation or the database is not ready. The message names the fix."""

    code = "framework_setup"


class CompletionUnsupportedError(HelixError):
    """The agent has an `output_type` that its model cannot be made to produce."""

    code = "framework_completion_strategy_unavailable"


class NotFoundError(HelixError):
    """There is no such session, run, checkpoint or agent."""

    code = "not_found"


class ResultTimeoutError(HelixError, TimeoutError):
    """The wait for a result timed out. The run goes on; wait again."""

    code = "framework_result_timeout"
    retryable = True


class AgentAlreadyRunningError(HelixError):
    """The session has a run in progress. Wait for it or interrupt it."""

    code = "state_already_running"


class StaleStateError(HelixError):
    """Another writer changed the session first. Read it again."""

    code = "state_stale"


class RunStartRejectedError(HelixError):
    """The session, as it stands, cannot begin this run. It was left unchanged."""

    code = "state_run_start_rejected"


class MailboxFullError(HelixError):
    """The session's mailbox is at its limit of messages or of timers. Let it read some, or withdraw some."""

    code = "state_mailbox_full"


class RunSupersededError(HelixError):
    """The run now belongs to another process, so this one may not write."""

    code = "state_run_superseded"


class CommitStoppedError(HelixError):
    """The run was asked to stop before this commit."""

    code = "state_commit_stopped"


class HistoryIncompleteError(HelixError):
    """The session's history cannot be read whole, so it is not sent to the model."""

    code = "state_history_incomplete"


class CorruptRowError(HelixError):
    """A stored row cannot be decoded, or is in a format newer than this release."""

    code = "state_corrupt_row"


class StateSizeExceededError(HelixError):
    """A write is too large. None of it was stored, and repeating it cannot help."""

    code = "state_size_exceeded"
    _fields = ("operation", "session_id", "limit_bytes", "size_bytes", "changed_keys", "tool_call_id")

    def __init__(
        self,
        message: str,
        *,
        operation: SizeOperation,
        session_id: str,
        limit_bytes: int,
        size_bytes: int,
        changed_keys: Sequence[str] = (),
        tool_call_id: str | None = None,
    ) -> None:
        super().__init__(message)
        self.operation = operation
        self.session_id = session_id
        self.limit_bytes = limit_bytes
        self.size_bytes = size_bytes
        self.changed_keys = list(changed_keys)
        self.tool_call_id = tool_call_id


class TransportError(HelixError):
    """The database or the server could not be reached, and nothing changed. Try again."""

    code = "transport_error"
    retryable = True


class CommitNotAppliedError(TransportError):
    """The commit did not land and never will. Send it again."""


class CommitOutcomeUnknownError(HelixError):
    """The commit may have landed. Read the session before doing anything else."""

    code = "transport_error"

    def __init__(self, message: str = "") -> None:
        if not message.startswith(OUTCOME_UNKNOWN_HINT):
            message = f"{OUTCOME_UNKNOWN_HINT}. {message}".rstrip()
        super().__init__(message)


class StreamDropError(HelixError):
    """A stream ended before its run did. Attach again from the last sequence seen."""

    code = "transport_stream_drop"
    retryable = True


class StreamTruncatedError(HelixError):
    """The chunks after this cursor have expired. Take a snapshot and follow from its sequence."""

    code = "stream_truncated"
    _fields = ("floor",)

    def __init__(self, message: str, *, floor: int) -> None:
        super().__init__(message)
        self.floor = floor


class RemoteEntryOutcomeUnknownError(HelixError):
    """The server may have started the run. Read the session's status before sending again."""

    code = "transport_remote_entry_outcome_unknown"
    _fields = ("session_id",)

    def __init__(self, message: str, *, session_id: str | None = None) -> None:
        super().__init__(message)
        self.session_id = session_id


class RemoteAgentFailedError(HelixError):
    """A remote agent's run failed. The code and retryability are the remote failure's."""

    _fields = ("agent", "remote_detail")

    def __init__(self, agent: str, remote_detail: ErrorDetail) -> None:
        super().__init__(
            f"Remote agent '{agent}' failed: {remote_detail['message']}",
            code=remote_detail["code"],
            retryable=remote_detail["retryable"],
        )
        self.agent = agent
        self.remote_detail = remote_detail


ProviderCode = Literal[
    "provider_rate_limited",
    "provider_unavailable",
    "provider_context_exceeded",
    "provider_output_exceeded",
    "provider_rejected",
]


class ProviderError(HelixError):
    """A model call failed. Rate limits and outages are retryable; the other codes are not."""

    _fields = ("retry_after",)

    def __init__(
        self, message: str, *, code: ProviderCode = "provider_unavailable", retry_after: float | None = None
    ) -> None:
        super().__init__(
            message, code=code, retryable=code in ("provider_rate_limited", "provider_unavailable")
        )
        self.retry_after = retry_after


_BY_NAME: dict[str, type[HelixError]] = {
    name: kind
    for name, kind in list(globals().items())
    if isinstance(kind, type) and issubclass(kind, HelixError)
}
_BY_CODE: dict[str, type[HelixError]] = {
    **{kind.code: kind for kind in _BY_NAME.values() if "code" in vars(kind)},
    "framework_completion_schema_unsupported": CompletionUnsupportedError,
}


def _class_for(code: str, message: str) -> type[HelixError]:
    if code == TransportError.code:
        return (
            CommitOutcomeUnknownError if message.startswith(OUTCOME_UNKNOWN_HINT) else CommitNotAppliedError
        )
    return ProviderError if code.startswith("provider_") else _BY_CODE.get(code, HelixError)


def no_session(session_id: str) -> NotFoundError:
    return NotFoundError(f"There is no session '{session_id}'.")


def printable(text: str) -> str:
    """Bound a failure's text and make it valid Unicode, so that recording it cannot fail."""
    if len(text) > MAX_MESSAGE_CHARS:
        text = text[: MAX_MESSAGE_CHARS - 1] + "…"
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def describe(error: BaseException) -> str:
    """Name any exception in one line of safe text, even one whose `__str__` raises."""
    if isinstance(error, HelixError):
        return error.message
    if isinstance(error, BaseExceptionGroup):
        causes = "; ".join(dict.fromkeys(map(describe, error.exceptions)))
        says_nothing = error.message in ("", "unhandled errors in a TaskGroup")
        return printable(causes if says_nothing else f"{error.message}: {causes}")
    try:
        text = str(error)
    except Exception:
        text = ""
    return printable(f"{type(error).__name__}: {text}" if text else type(error).__name__)


def missing_extra(extra: str, purpose: str) -> SetupError:
    """The error for an optional dependency that is not installed.

    It names the packages to install, because helix-dbos itself is on no package index.
    """
    packages = shlex.join(EXTRAS[extra])
    return SetupError(f"{purpose} needs the '{extra}' extra. Run: pip install {packages}")
