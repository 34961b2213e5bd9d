"""Planning a fork: a new session that copies another as it stood at a checkpoint."""

from collections.abc import Sequence

from helix_dbos.errors import InvalidInputError, NotFoundError
from helix_dbos.messages import APPENDED
from helix_dbos.results import RunResult
from helix_dbos.session import outcomes
from helix_dbos.session.checkpoints import StoredCheckpoint, point_after
from helix_dbos.session.commits import Commit, append_messages
from helix_dbos.session.contents import stored_apart
from helix_dbos.session.effects.history import CopyCheckpoints, Inherit
from helix_dbos.session.effects.runs import EndRun, OpenRun
from helix_dbos.session.effects.state import SetAttributes
from helix_dbos.session.model import Progress, Session
from helix_dbos.session.planners.completion import conclusion
from helix_dbos.session.window import opens_turn


def checkpoints_up_to(
    source: Session, checkpoints: Sequence[StoredCheckpoint], checkpoint_id: str
) -> Sequence[StoredCheckpoint]:
    for count, checkpoint in enumerate(checkpoints, 1):
        if checkpoint.id == checkpoint_id and not checkpoint.message_count:
            raise InvalidInputError(
                f"Session '{source.id}' had no message yet at that checkpoint. Choose a later one."
            )
        if checkpoint.id == checkpoint_id:
            return checkpoints[:count]
    raise NotFoundError(
        f"Session '{source.id}' has no checkpoint {str(checkpoint_id)[:60]!r}: it is another session's, "
        "or a rewind has retired it. Choose one from checkpoints()."
    )


def run_that_ends_at(source: Session, count: int) -> str | None:
    """The run whose last message is the history's `count`th, if that is a reply."""
    last, later = source.history.at(count - 1), source.history.messages[count:]
    own = (message for message in later if not message.metadata.get(APPENDED))
    ends_here = last.role == "assistant" and all(message.run_id != last.run_id for message in own)
    return last.run_id if ends_here else None


def ending_at(source: Session, count: int, result: RunResult | None) -> EndRun:
    """How a session would stand with only its first `count` messages. `result` is that of `run_that_ends_at`.

    A reply in plain text does not end the turn of an agent that owes an output. The agent need not be defined
    here, so that is told from what followed the reply: a demand for the output, or a run that did not complete.
    """
    messages = source.history.messages
    ending = conclusion(messages[:count], None, forced=False) or EndRun("interrupted")
    if ending.status != "completed" or messages[count - 1].role != "assistant":
        return ending
    if run_that_ends_at(source, count):
        # Native structured output is the reply's text. The run's result has it parsed.
        return (
            EndRun("completed", result.output)
            if result and result.status == "completed"
            else EndRun("interrupted")
        )
    return ending if opens_turn(messages[count]) else EndRun("interrupted")


def plan_fork(
    source: Session, kept: Sequence[StoredCheckpoint], new_id: str, opening: OpenRun, ending: EndRun
) -> tuple[Session, Commit]:
    """The fork, and the commit that creates it. Calls that were open are closed, so that none runs twice."""
    point = point_after(kept)
    fork = Session.new(new_id, source.agent)
    fork.tenant_id, fork.user_id = source.tenant_id, source.user_id
    fork.state, fork.progress = point.state, Progress(step=kept[-1].step)
    messages = source.history.messages[: point.message_count]
    messages += [outcomes.left_in_source(call).message for call in messages[-1].calls]
    copy, attributes = (
        CopyCheckpoints(source.key, point.version),
        SetAttributes(source.context, source.metadata),
    )
    digests = [file.digest for message in messages for file in stored_apart(message)]
    inherit = Inherit(source.key, point.version, point.message_count, digests)
    return fork, append_messages("fork", messages, copy, inherit, opening, attributes, ending)
