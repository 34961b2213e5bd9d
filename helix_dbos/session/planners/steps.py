"""The commits of a step that goes well, and the order in which its calls run."""

from collections.abc import Mapping, Sequence
from datetime import datetime

from helix_dbos.messages import INTERRUPTED, Message, ToolCall
from helix_dbos.session import stream
from helix_dbos.session.commits import Commit, append_messages, commit_state
from helix_dbos.session.effects.base import Effect
from helix_dbos.session.effects.questions import AskQuestions, CloseQuestions
from helix_dbos.session.effects.runs import EndRun
from helix_dbos.session.effects.staging import RebaseWrites
from helix_dbos.session.effects.state import SaveState
from helix_dbos.session.model import Question, Session
from helix_dbos.session.planners.closing import ClosedStep
from helix_dbos.session.planners.writes import changes_between, folded_state
from helix_dbos.tools import Tool


def reply_commit(session: Session, reply: Message, demand: Message | None, *effects: Effect) -> Commit:
    """Store a reply, after the hidden message that demanded an output, if there was one."""
    progress = session.progress
    step = progress.step + 1
    chunks = [stream.reply_committed(step, reply)]
    chunks += [stream.tool_start(step, call) for call in reply.calls] or [stream.step_committed(step)]
    counters = {"step": step, "turn_steps": progress.turn_steps + 1, "forced": progress.forced + bool(demand)}
    messages = [demand, reply] if demand else [reply]
    return append_messages("reply", messages, *effects, chunks=chunks, counters=counters)


def unchecked_reply(session: Session) -> Message | None:
    """The last reply, if nothing stored shows that it has passed its checks: no call has begun or is pending."""
    last = session.history.last
    passed = session.staged or session.questions or last.metadata.get(INTERRUPTED)
    return last if last.role == "assistant" and not passed else None


def results_commit(session: Session, closed: ClosedStep, *effects: Effect) -> Commit:
    """Store a step whose calls all have their results."""
    return closed.commit(
        "step",
        list(session.staged),
        CloseQuestions(list(session.questions)),
        *effects,
        counters={"cursors": {}, "unfinished": {}},
    )


def pause_commit(session: Session, questions: Sequence[Question], now: datetime) -> Commit:
    """End the run until these questions are answered. The step stays open."""
    asked = [question.asked_at(now) for question in questions]
    chunks = [stream.question_asked(session.progress.step, question) for question in asked]
    effects = AskQuestions(asked), EndRun("paused")
    if not any(staged.wait and staged.writes for staged in session.staged.values()):
        return commit_state("paused", *effects, chunks=chunks)
    # A wait may last for days, so what its tool wrote is shown now, and not when the step closes.
    state = folded_state(session)
    changes = changes_between(session.state, state)
    folded = RebaseWrites({call_id: [] for call_id, staged in session.staged.items() if staged.writes})
    chunks = [*stream.state_patches(session.progress.step, changes), *chunks]
    return commit_state("paused", SaveState(state, changes), folded, *effects, chunks=chunks)


def parallel_groups(calls: Sequence[ToolCall], tools: Mapping[str, Tool]) -> list[list[ToolCall]]:
    """Split calls into groups that run one after the other.

    A sequential call is a group of its own. So is a finishing call, which comes after all the rest.
    """
    groups: list[list[ToolCall]] = [[]]
    last: list[list[ToolCall]] = []
    for call in calls:
        tool = tools.get(call.tool_name)
        if tool is not None and tool.finishes:
            last.append([call])
        elif tool is not None and tool.sequential:
            groups += [[call], []]
        else:
            groups[-1].append(call)
    return [group for group in groups if group] + last
