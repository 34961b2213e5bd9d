"""The DBOS workflow and its steps. Their shape does not depend on users' agents, so no deploy breaks a replay.

The workflow is a sync function that hands each step to its worker's event loop. That takes half the thread
hops of an async one, and leaves the host loop's default executor alone.
"""

import hashlib
import logging
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from dbos import DBOS, SetWorkflowID, WorkflowSerializationFormat
from dbos import error as dbos_errors

from helix_dbos.runtime.tasks import logger
from helix_dbos.store.ownership import Lease
from helix_dbos.values.json import JsonObject

WORKFLOW = "helix.run"


class Driver(Protocol):
    """A worker, as a workflow's thread sees it."""

    def fitness(self, lease: Lease, agent: str) -> tuple[bool, bool]:
        """Whether it already holds the run, and whether it could take it."""
        ...

    def drive(
        self, lease: Lease, agent: str, child: bool, step: Callable[[Callable[[], bool]], bool]
    ) -> None:
        """Take the run up, and pass each of its steps through `step` until that returns false."""


drivers: dict[str, list[Driver]] = {}
"""This process's workers, by their store's tag. DBOS is one per process, and may serve several."""


def store_tag(identity: str) -> str:
    return hashlib.sha256(identity.encode()).hexdigest()[:8]


def workflow_id(tag: str, run_id: str, epoch: int) -> str:
    return f"helix.{tag}.{run_id}.{epoch}"


def ours(tag: str) -> dict[str, Any]:
    """Keywords under which `list_workflows` finds one store's workflows, and never a host's."""
    return {
        "name": WORKFLOW,
        "workflow_id_prefix": f"helix.{tag}.",
        "load_input": False,
        "load_output": False,
    }


def run_and_epoch(workflow: str) -> tuple[str, int]:
    run_id, epoch = workflow.split(".")[2:]
    return run_id, int(epoch)


@DBOS.step(name="helix.step")
def _step(take: Callable[[], bool]) -> bool:
    return take()


@DBOS.workflow(name=WORKFLOW, serialization_type=WorkflowSerializationFormat.PORTABLE)
def run_workflow(tag: str, session_id: str, run_id: str, epoch: int, agent: str, child: bool) -> None:
    """Step a run until it ends. If this process cannot, the sweep finds the run and dispatches it anew."""
    lease = Lease(session_id, run_id, epoch)
    if driver := max(drivers.get(tag, ()), key=lambda driver: driver.fitness(lease, agent), default=None):
        driver.drive(lease, agent, child, _step)


def arguments(tag: str, lease: Lease, agent: str, child: bool) -> tuple[str, str, str, int, str, bool]:
    return tag, lease.session_id, lease.run_id, lease.epoch, agent, child


def run_here(tag: str, lease: Lease, agent: str, child: bool) -> None:
    """Run a workflow to its end on this thread, without a queue."""
    try:
        with SetWorkflowID(workflow_id(tag, lease.run_id, lease.epoch)):
            run_workflow(*arguments(tag, lease, agent, child))
    except (Exception, dbos_errors.DBOSBaseException) as error:
        # A takeover, a delete or a shutdown. Our tables hold the run's outcome, so none of them fails it.
        logger.debug("The workflow of run %s ended early: %r", lease.run_id, error)


def _is_news(record: logging.LogRecord) -> bool:
    """DBOS logs an error when a queued workflow ends early. For ours that is routine, as in `run_here`."""
    if record.exc_info and (DBOS.workflow_id or "").startswith("helix."):
        logger.debug("Workflow %s ended early: %r", DBOS.workflow_id, record.exc_info[1])
        return False
    return True


logging.getLogger("dbos").addFilter(_is_news)


def place_in_host_workflow() -> tuple[str, int | None] | None:
    """The workflow and step number at which the caller stands, if it is in the body of a host's workflow."""
    if DBOS.workflow_id is None or DBOS.step_id is not None:
        return None
    from dbos._context import (
        assert_current_dbos_context,  # The number of the step to come has no public name.
    )

    return DBOS.workflow_id, assert_current_dbos_context().function_id


@DBOS.step(name="helix.entry")
async def entry_step(enter: Callable[[], Awaitable[JsonObject]]) -> JsonObject:
    """Checkpoint an entry in a host's workflow. It returns tagged JSON, never an exception."""
    return await enter()
