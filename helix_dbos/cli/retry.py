"""`helix-dbos retry`."""

from __future__ import annotations

from datetime import timedelta
from typing import TYPE_CHECKING, Any

import click

from helix_dbos.cli import terminal
from helix_dbos.cli.connecting import with_helix
from helix_dbos.cli.exits import Exit
from helix_dbos.cli.listings import count
from helix_dbos.cli.options import database_options, duration, json_option
from helix_dbos.values.json import JsonObject

if TYPE_CHECKING:
    from helix_dbos.helix import Helix


@click.command()
@click.argument("session_id", metavar="[ID]", required=False)
@click.option("--failed", is_flag=True, help="Retry every failed root session that the filters match.")
@click.option("--code", metavar="CODE", help="Only those that failed with this error code.")
@click.option(
    "--since", type=duration, metavar="AGE", help="Only those that failed within this long, such as 1h."
)
@click.option("--agent", metavar="NAME", help="Only this agent's sessions.")
@click.option("--tenant", "tenant_id", metavar="ID", help="Only this tenant's sessions.")
@json_option
@database_options
def retry(
    session_id: str | None, failed: bool, as_json: bool, url: str | None, schema: str, **filters: Any
) -> None:
    """Retry a failed session, or many. The app's own workers run them.

    It is safe to interrupt and run again, and safe beside a second caller: each failure is retried once.

    \b
    Examples:
      helix-dbos retry ticket-1
      helix-dbos retry --failed --code provider_unavailable --since 1h
    """
    if failed == (session_id is not None):
        raise click.UsageError("Give a session's ID, or --failed.")
    if session_id is None:
        return _retry_many(url, schema, as_json=as_json, **filters)
    if any(filters[name] is not None for name in ("code", "since", "agent")):
        raise click.UsageError("--code, --since and --agent go with --failed.")
    run = with_helix(url, schema, lambda helix: helix.retry(session_id, tenant_id=filters["tenant_id"]))
    if as_json:
        return terminal.print_json({"sessionId": run.session_id, "runId": run.run_id})
    return terminal.say(f"Retried session {run.session_id}.")


def _retry_many(
    url: str | None, schema: str, *, as_json: bool, since: timedelta | None, **filters: Any
) -> None:
    retried: list[str] = []
    skipped: list[str] = []
    refused: list[JsonObject] = []

    async def work(helix: Helix) -> None:
        retries = helix._service.retries
        failures = await retries.find(within=since, **filters)
        terminal.note(f"Found {count(len(failures), 'failed session')}.")
        with terminal.progress(lambda: f"Retried {len(retried):,} of {len(failures):,}"):
            for failure in failures:
                outcome = await retries.retry(failure)
                if isinstance(outcome, bool):
                    (retried if outcome else skipped).append(failure.session_id)
                else:
                    refused.append({"sessionId": failure.session_id, "error": outcome.detail})
                    terminal.note(f"Session {failure.session_id} was not retried:", color="red")
                    terminal.report(outcome)

    with_helix(url, schema, work)
    if as_json:
        terminal.print_json({"retried": retried, "skipped": skipped, "refused": refused})
    else:
        sentences = [f"Retried {count(len(retried), 'session')}."]
        sentences += [f"Skipped {len(skipped):,} that someone else had seen to."] if skipped else []
        sentences += [f"Could not retry {len(refused):,}."] if refused else []
        terminal.say(" ".join(sentences))
    if refused:
        raise SystemExit(Exit.FAILED)
