"""The functions that DBOS knows: a run's workflow, an agent step, and an entry.

Their shape does not depend on users' agents, so no deploy breaks a replay. The workflow is a sync function that
hands each step to its worker's event loop. That takes half the thread hops of an async one, and leaves the host
loop's default executor alone.
"""

import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, TypeAlias

from dbos import DBOS, WorkflowSerializationFormat
from dbos._context import assert_current_dbos_context  # The number of the step to come has no public name.

from helix_dbos.errors import HelixError
from helix_dbos.runtime.tasks import logger
from helix_dbos.session.ids import digest
from helix_dbos.store.ownership import Lease
from helix_dbos.values.json import JsonObject

WORKFLOW = "helix.run"


class StepRecord(NamedTuple):
    """What DBOS keeps of a step. It is there for people and tools to read: recovery goes by our own tables."""

    session: str
    step: int | None
    """The number of the session's latest reply, or `None` if the run could not be taken up."""
    checkpoint: str | None
    """The last checkpoint that the step committed, if it committed any."""
    status: str
    """The run's status after the step, or `released` if another workflow has to go on with it."""

    @staticmethod
    def released(lease: Lease) -> "StepRecord":
        return StepRecord(lease.session_id, None, None, "released")


TakeStep: TypeAlias = Callable[[], StepRecord]
Work: TypeAlias = Callable[[], Awaitable[JsonObject]]


class Driver(Protocol):
    """A worker, as a workflow's thread sees it."""

    def holds(self, lease: Lease) -> bool: ...

    def can_take(self, agent: str) -> bool: ...

    def steps(self, lease: Lease, agent: str, child: bool) -> AbstractContextManager[Iterator[TakeStep]]:
        """Take a run up, and give a function for each step that it needs. Leaving lets go of the run."""
        ...


drivers: dict[str, list[Driver]] = {}
"""This process's workers, by their store's tag. DBOS is one per process, and may serve several."""


@DBOS.workflow(name=WORKFLOW, serialization_type=WorkflowSerializationFormat.PORTABLE)
def run_workflow(tag: str, session_id: str, run_id: str, epoch: int, agent: str, child: bool) -> None:
    """Step a run until it ends. If this process cannot, the sweep finds the run and dispatches it anew."""
    lease = Lease(session_id, run_id, epoch)
    if workers := drivers.get(tag):
        driver = max(workers, key=lambda worker: (worker.holds(lease), worker.can_take(agent)))
        with driver.steps(lease, agent, child) as steps:
            for take in steps:
                agent_step(take)


@DBOS.step(name="helix.step")
def agent_step(take: TakeStep) -> JsonObject:
    """One reply of the model, and its tools. DBOS records which step that was, and what it committed."""
    return take()._asdict()


@DBOS.step(name="helix.entry")
async def _entry(open_run: Work, checkpointed: bool) -> JsonObject:
    return await _outcome(open_run) if checkpointed else await open_run()


@DBOS.step(name="helix.result")
async def _result(read: Work) -> JsonObject:
    return await _outcome(read)


async def entry(open_run: Work) -> JsonObject:
    """Do something that may open a run. In the body of a host's workflow, DBOS checkpoints its outcome."""
    return _unless_error(await _entry(open_run, in_host_workflow()))


async def recorded_result(read: Work) -> JsonObject:
    """In the body of a host's workflow, read something of a run that a replay must find the same."""
    return _unless_error(await _result(read))


async def _outcome(work: Work) -> JsonObject:
    """A refusal is recorded as JSON, since the host's serializer may not be able to rebuild our errors."""
    try:
        return await work()
    except HelixError as error:
        return {"error": error.to_json()}


def _unless_error(record: JsonObject) -> JsonObject:
    if "error" in record:
        raise HelixError.from_json(record["error"])
    return record


def in_host_workflow() -> bool:
    return DBOS.workflow_id is not None and DBOS.step_id is None


def next_step_key() -> str | None:
    """In the body of a host's workflow, a key for its next step that is the same each time it is replayed.

    The host may crash after our commit and before DBOS records the step, so an entry must be safe to repeat.
    """
    if not in_host_workflow():
        return None
    return digest([DBOS.workflow_id, assert_current_dbos_context().function_id])


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """A log filter. DBOS logs an error when a queued workflow ends early, which for ours is routine."""
    if record.exc_info and (DBOS.workflow_id or "").startswith("helix."):
        logger.debug("Workflow %s ended early: %r", DBOS.workflow_id, record.exc_info[1])
        return False
    return True


logging.getLogger("dbos").addFilter(_is_worth_logging)
