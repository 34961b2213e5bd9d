"""Forking and deleting whole sessions."""

from __future__ import annotations

import asyncio
import uuid
from contextlib import suppress
from typing import TYPE_CHECKING

from helix_dbos.errors import NotFoundError, RunStartRejectedError, StaleStateError
from helix_dbos.runtime.engine.host import ask, delete_workflows
from helix_dbos.runtime.engine.workflow import workflow_id
from helix_dbos.runtime.tasks import logged
from helix_dbos.session import outcomes as rows
from helix_dbos.session.commits import Ending, Opening, append_messages
from helix_dbos.session.model import Progress, Session, Stop
from helix_dbos.session.planners.completion import conclusion
from helix_dbos.store import family
from helix_dbos.store.loading import live_checkpoints, load_existing, point_after
from helix_dbos.store.runs import find_run, read_run
from helix_dbos.values.json import check_id

if TYPE_CHECKING:
    from helix_dbos.runtime.wiring import Runtime

_STOP_SECONDS = 2


async def fork(runtime: Runtime, session_id: str, checkpoint_id: str, new_id: str | None) -> str:
    """Start a session from a live checkpoint of another. Calls open there are closed, not run a second time."""
    new_id = str(uuid.uuid4()) if new_id is None else check_id(new_id, "The new session's id")
    source = (await load_existing(runtime.db, check_id(session_id, "The session id"))).session
    marks = await live_checkpoints(runtime.db, source.key, source.version)
    if (index := next((at for at, mark in enumerate(marks) if mark.id == checkpoint_id), None)) is None:
        raise NotFoundError(
            f"Session '{source.id}' has no checkpoint {str(checkpoint_id)[:60]!r}: it is another session's, "
            "or a rewind has retired it. Choose one from checkpoints()."
        )
    point = point_after(marks[: index + 1])
    messages = source.messages[: point.message_count]
    ending = await _ending_at(runtime, source, point.message_count)
    messages += [rows.left_in_source(call).row for call in messages[-1].calls]
    session = Session(
        id=new_id,
        agent=source.agent,
        user_id=source.user_id,
        state=point.state,
        progress=Progress(step=marks[index].step),
    )
    commit = append_messages(
        "fork",
        messages,
        opening=Opening(entry="fork", context=source.context, metadata=source.metadata),
        ending=ending,
        copy_of=(source.key, point.version),
    )
    try:
        await asyncio.shield(runtime.errands.spawn(runtime.entries.commit(session, commit)))
    except StaleStateError as error:
        raise RunStartRejectedError(
            f"Session '{new_id}' already exists, or the checkpoint was retired just now."
        ) from error
    return new_id


async def _ending_at(runtime: Runtime, source: Session, count: int) -> Ending:
    """How a session would stand with only its first `count` messages."""
    ending = conclusion(source.messages[:count], None, forced=False) or Ending("interrupted")
    last, later = source.messages[count - 1], source.messages[count:]
    if (
        ending.status == "completed"
        and last.role == "assistant"
        and all(m.run_id != last.run_id for m in later)
    ):
        # Native structured output is a reply's text, and only its run has it parsed.
        result = (await read_run(runtime.db, source.id, last.run_id)).result
        return Ending("completed", result and result.output)
    return ending


async def delete(runtime: Runtime, session_id: str) -> None:
    """Abort a session's tree, and remove it with its DBOS rows."""
    db, session_id = runtime.db, check_id(session_id, "The session id")
    key = (await find_run(db, session_id)).key
    await runtime.stops.request(session_id, Stop("abort", "the session is being deleted"))
    with suppress(TimeoutError):  # Owners pass the stop on to other services. One that is late is fenced.
        async with asyncio.timeout(_STOP_SECONDS):
            while await family.tree_is_running(db, key):
                await asyncio.sleep(0.05)
    runs = await family.tree_workflows(db, key)
    await family.delete_tree(db, key)
    runtime.recent.take(session_id)
    ids = [
        workflow_id(runtime.tag, run_id, epoch) for run_id, epochs in runs for epoch in range(1, epochs + 1)
    ]
    if runtime.worker is not None:
        await runtime.worker.wait_for_workflows(set(ids), _STOP_SECONDS)
    # Retention removes whatever is left if this fails.
    await logged(
        "delete a session's workflows", ask(runtime.settings, delete_workflows, runtime.settings, ids)
    )
