"""The named points in a run at which features plug in."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from helix_dbos.errors import HelixError
from helix_dbos.limits import Usage
from helix_dbos.messages import Message, ToolCall
from helix_dbos.models import Model, ModelRequest
from helix_dbos.results import RunResult
from helix_dbos.session.commits import Commit
from helix_dbos.session.effects.runs import EndRun
from helix_dbos.session.outcomes import Outcome
from helix_dbos.tools import Tool
from helix_dbos.values.json import JsonObject


@dataclass(frozen=True, slots=True)
class CallInfo:
    """A call of the open step, with the state that it starts from. `tool` is `None` if there is no such tool."""

    call: ToolCall
    tool: Tool | None
    state: JsonObject


class SentBack(Exception):
    """Raised in `screen_reply` to reject a reply. The request is then rebuilt, and the model is asked again."""


@dataclass(slots=True)
class Stages:
    """One run's functions for each stage, in the order in which a run meets the stages.

    A function that raises fails the run, unless its stage says otherwise.

    Where no function has to run between two commits, the step joins them into one. The properties at the end say
    where it may.
    """

    begin_run: list[Callable[[], Awaitable[None]]] = field(default_factory=list)
    """This process has begun to execute the run: at the run's start, or after a takeover or a handoff."""

    before_request: list[Callable[[bool], Awaitable[None]]] = field(default_factory=list)
    """The model is about to be asked, and a feature may add to the history. Gets whether an output is forced."""

    check_usage: list[Callable[[Usage], HelixError | None]] = field(default_factory=list)
    """Gets what the run has used or is about to use, and returns the error that ends it, if any."""

    prepare_request: list[Callable[[ModelRequest], Awaitable[ModelRequest]]] = field(default_factory=list)
    """Returns the request to send."""

    wrap_model: list[Callable[[Model], Model]] = field(default_factory=list)
    """Returns the model to ask in this one's place. Every request goes through it, a summariser's too."""

    before_retry: list[Callable[[HelixError], Awaitable[None]]] = field(default_factory=list)
    """Every model has failed with a retryable error. Unless a function raises, this process waits and tries again."""

    mend_request: list[Callable[[HelixError], Awaitable[bool]]] = field(default_factory=list)
    """Retrying the same request will not help. Returns whether a rebuilt one may succeed, which is then tried once."""

    screen_reply: list[Callable[[Message], Awaitable[Message]]] = field(default_factory=list)
    """Returns the reply to keep, or raises `SentBack`. Until then none of it is streamed, traced or stored."""

    note_reply: list[Callable[[], JsonObject]] = field(default_factory=list)
    """Returns keys to add to the metadata of the reply that is about to be stored."""

    check_reply: list[Callable[[Message], Awaitable[None]]] = field(default_factory=list)
    """The reply is stored, and none of its calls has begun. After a crash or a retry at this point, it runs again."""

    before_call: list[Callable[[CallInfo], Awaitable[None]]] = field(default_factory=list)
    """A call is about to run. Raising fails that call alone."""

    shape_result: list[Callable[[CallInfo, Outcome], Awaitable[Outcome]]] = field(default_factory=list)
    """Returns the outcome to store. Raising `StateSizeExceededError` fails that call alone."""

    after_call: list[Callable[[CallInfo, Outcome], Awaitable[None]]] = field(default_factory=list)
    """A call's outcome is stored. If a function raises, the run fails once the calls that are running have ended."""

    after_commit: list[Callable[[Commit], Awaitable[None]]] = field(default_factory=list)
    """Messages have joined the history, and the run goes on."""

    check_output: list[Callable[[EndRun, JsonObject], Awaitable[JsonObject]]] = field(default_factory=list)
    """The run is about to complete. Gets the state, and returns the one to store with the completion."""

    after_run: list[Callable[[RunResult, Commit], Awaitable[None]]] = field(default_factory=list)
    """The run has ended, with this commit. A failure is only logged."""

    let_go: list[Callable[[], object]] = field(default_factory=list)
    """This process is done with the run, even if the run has not ended. A function here must not wait or raise."""

    @property
    def calls_may_start_with_reply(self) -> bool:
        return not (self.check_reply or self.after_commit or self.before_call)

    @property
    def run_may_end_with_results(self) -> bool:
        return not (self.after_commit or self.check_output)

    @property
    def run_may_end_with_reply(self) -> bool:
        return self.run_may_end_with_results and not self.check_reply

    @property
    def last_result_may_skip_staging(self) -> bool:
        return not self.after_call
