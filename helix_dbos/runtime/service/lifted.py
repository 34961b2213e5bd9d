"""Following a question between the sub-agent that asked it and the root session on which it is answered.

When a sub-agent pauses, its parent shows the sub-agent's questions as its own. Those copies are called *lifted*.
"""

from collections.abc import Collection
from contextlib import suppress

from helix_dbos.answers import Answer
from helix_dbos.errors import CorruptRowError
from helix_dbos.session.ids import child_id
from helix_dbos.session.model import Question, Session
from helix_dbos.store import listing, loading
from helix_dbos.store.database import Database


async def parent_of(db: Database, session: Session) -> Session:
    """A sub-agent's parent, without its history."""
    parent_id = (await listing.session_info(db, session.id, brief=True)).parent_session_id
    assert parent_id is not None
    return (await loading.load_existing(db, parent_id, "none")).session


async def root_of(db: Database, session: Session) -> Session:
    """The session on which this one's calls are answered. That is itself, unless it is a sub-agent's."""
    while session.delegated:
        session = await parent_of(db, session)
    return session


async def abandoned(db: Database, session: Session, questions: Collection[Question]) -> list[Question]:
    """Those of a session's questions whose sub-agent has been stopped, so that no answer could take effect."""
    found: list[Question] = []
    with suppress(CorruptRowError):  # The run that reads the damaged row will report it.
        for asker_id, lifted in (await _by_asker(db, session, questions)).items():
            if (loaded := await loading.load(db, asker_id, "none")) is None:  # It is in another service.
                continue
            child = loaded.session
            if child.stop is not None or child.status in ("interrupted", "failed"):
                found += lifted.values()
            else:
                deeper = await abandoned(db, child, child.unanswered())
                found += [lifted[question.call_id] for question in deeper if question.call_id in lifted]
    return found


async def answers_above(db: Database, session: Session) -> dict[str, Answer]:
    """The answers to a sub-agent's questions that its root has taken, and has yet to pass down."""
    if not (session.delegated and session.unanswered()):
        return {}
    parent = await parent_of(db, session)
    higher = await answers_above(db, parent)
    lifted = (await _by_asker(db, parent, parent.questions.values())).get(session.id, {})
    return {
        call_id: answer
        for call_id, question in lifted.items()
        if (answer := question.answer or higher.get(question.call_id))
    }


async def _by_asker(
    db: Database, session: Session, questions: Collection[Question]
) -> dict[str, dict[str, Question]]:
    """The lifted ones among these questions, by their child's session and then by their id there."""
    if not any(question.via for question in questions):
        return {}
    # A child's id follows from the reply that called it, which is the last message while the step is open.
    before_last = session.history.base + len(session.history.messages) - 2
    last = await listing.messages(db, session.id, listing.Paging(str(before_last), 1), with_bytes=False)
    askers: dict[str, dict[str, Question]] = {}
    for reply in last:
        for question in questions:
            if question.via:
                call_id, childs_call_id = question.via
                askers.setdefault(child_id(session.id, reply, call_id), {})[childs_call_id] = question
    return askers
