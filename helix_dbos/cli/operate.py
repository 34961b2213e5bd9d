"""The operator's verbs: `sessions`, `show`, `stop` and `prune`. None of them executes a run."""

from __future__ import annotations

from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, get_args

import click

from helix_dbos.cli import listings, terminal
from helix_dbos.cli.connecting import with_helix
from helix_dbos.cli.options import database_options, duration, json_object, json_option, page_options
from helix_dbos.errors import ResultTimeoutError
from helix_dbos.paging import read_all
from helix_dbos.results import RUNNING, Status
from helix_dbos.values.json import JsonObject

if TYPE_CHECKING:
    from helix_dbos.helix import Helix

_STOPPABLE = (*RUNNING, "paused")


@click.command()
@click.option("--status", type=click.Choice(get_args(Status)), help="Only sessions with this status.")
@click.option("--agent", metavar="NAME", help="Only this agent's sessions.")
@click.option("--tenant", "tenant_id", metavar="ID", help="Only this tenant's sessions.")
@click.option("--user", "user_id", metavar="ID", help="Only this user's sessions.")
@click.option("--metadata", type=json_object, metavar="JSON", help="Only those whose metadata contains this.")
@page_options
@json_option
@database_options
def sessions(as_json: bool, url: str | None, schema: str, **query: Any) -> None:
    """List sessions, newest first. `show` lists a session's children.

    \b
    Examples:
      helix-dbos sessions --status paused --agent support
      helix-dbos sessions --metadata '{"channel": "email"}' --json
    """
    from helix_dbos.server.inspector.records import record

    page = record(with_helix(url, schema, lambda helix: helix.sessions(**query)))
    (terminal.print_json if as_json else listings.print_sessions)(page)


@click.command()
@click.argument("session_id", metavar="ID")
@click.option("--full", is_flag=True, help="Do not shorten long arguments, results and state.")
@json_option
@database_options
def show(session_id: str, full: bool, as_json: bool, url: str | None, schema: str) -> None:
    """Print a session's runs, messages, state and children.

    \b
    Examples:
      helix-dbos show ticket-1
      helix-dbos show ticket-1 --json | jq .state
    """
    from helix_dbos.server.inspector.timeline import read_session

    reading = with_helix(url, schema, lambda helix: read_session(helix._service, session_id))
    if as_json:
        terminal.print_json(reading)
    else:
        listings.print_session(reading, limit=None if full else terminal.VALUE_CHARS)


@click.command()
@click.argument("session_id", metavar="ID")
@click.option("--abort", is_flag=True, help="Fail the run with framework_cancelled.")
@click.option("--reason", metavar="TEXT", help="With --abort: the reason to record.")
@click.option(
    "--timeout",
    type=click.IntRange(min=0),
    default=30,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for the run to end.",
)
@json_option
@database_options
def stop(
    session_id: str,
    abort: bool,
    reason: str | None,
    timeout: int,
    as_json: bool,
    url: str | None,
    schema: str,
) -> None:
    """Interrupt a session's run and its children, wherever they run.

    An interrupted session can be resumed. Of one that has ended, only the companions are stopped.

    \b
    Examples:
      helix-dbos stop ticket-1
      helix-dbos stop ticket-1 --abort --reason "Duplicate ticket"
    """
    if reason is not None and not abort:
        raise click.UsageError("--reason goes with --abort.")

    async def work(helix: Helix) -> JsonObject:
        before = await helix.session(session_id)
        children = await read_all(partial(helix.sessions, parent_session_id=session_id))
        await (helix.abort(session_id, reason) if abort else helix.interrupt(session_id))
        with terminal.progress(lambda: "Waiting for the run's process to stop it"):
            status = await _status_once_ended(helix, session_id, timeout)
        stopped = before.status in _STOPPABLE and status != "completed"
        stopped |= any(child.status in _STOPPABLE for child in children)
        return {"sessionId": session_id, "status": status, "stopped": stopped}

    outcome = with_helix(url, schema, work)
    if as_json:
        terminal.print_json(outcome)
    elif outcome["stopped"]:
        terminal.say(f"Stopped. Session {session_id} is {outcome['status']}.")
    else:
        terminal.say(f"No run to stop. Session {session_id} is {outcome['status']}.")


async def _status_once_ended(helix: Helix, session_id: str, timeout: int) -> str:
    try:
        return (await helix.result(session_id, timeout=timeout)).status
    except ResultTimeoutError:
        raise ResultTimeoutError(
            f"The stop is stored, but no process has acted on it after {timeout} s. "
            "It takes effect as soon as a worker runs."
        ) from None


@click.command()
@click.option(
    "--older-than", "age", type=duration, required=True, metavar="AGE", help="Such as 12h, 30d or 8w."
)
@click.option("--dry-run", is_flag=True, help="Count the sessions, and delete nothing.")
@json_option
@database_options
def prune(age: timedelta, dry_run: bool, as_json: bool, url: str | None, schema: str) -> None:
    """Delete the sessions that ended long ago.

    Their children and DBOS rows go with them. It never takes a running or paused session. It works in
    small batches, so it is safe beside live traffic, and safe to interrupt and run again.

    \b
    Examples:
      helix-dbos prune --older-than 30d --dry-run
      helix-dbos prune --older-than 30d
    """
    from helix_dbos.runtime.cluster import retention

    so_far = retention.Pruned()

    def advance(total: retention.Pruned) -> None:
        nonlocal so_far
        so_far = total

    def summary(total: retention.Pruned) -> str:
        counts = f"{listings.count(total.sessions, 'session')} and {listings.count(total.children, 'child session')}"
        return f"{'Would delete' if dry_run else 'Deleted'} {counts}"

    async def work(helix: Helix) -> retention.Pruned:
        with terminal.progress(lambda: f"{summary(so_far)} so far"):
            return await helix._runtime.retention.prune(age, dry_run=dry_run, progress=advance)

    total = with_helix(url, schema, work)
    if as_json:
        terminal.print_json({"sessions": total.sessions, "children": total.children, "dryRun": dry_run})
    else:
        terminal.say(f"{summary(total)}.")
