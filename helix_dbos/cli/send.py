"""`helix-dbos send`."""

from __future__ import annotations

import sys
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

import click

from helix_dbos.cli import terminal
from helix_dbos.cli.connecting import with_helix
from helix_dbos.cli.exits import EXIT_FOR_STATUS
from helix_dbos.cli.options import database_options, duration, json_option, moment
from helix_dbos.errors import NotFoundError
from helix_dbos.mail import Sent
from helix_dbos.results import RunResult

if TYPE_CHECKING:
    from helix_dbos.helix import Helix


@click.command()
@click.argument("session_id", metavar="ID")
@click.argument("message")
@click.option("--agent", metavar="NAME", help="The agent of a session that does not exist yet.")
@click.option("--mode", type=click.Choice(["steer", "queue"]), default="steer", show_default=True)
@click.option("--at", type=moment, metavar="TIME", help="Arrive then, such as 2030-01-31T09:00Z.")
@click.option("--in", "delay", type=duration, metavar="SPAN", help="Arrive after this long, such as 3d.")
@click.option("--key", metavar="KEY", help="Replace the message that waits under this key.")
@click.option("--unless-message", is_flag=True, help="Withdraw this timer if another message comes first.")
@click.option("--author", metavar="NAME", help="Who wrote it. The model is shown this.")
@click.option("--tenant", "tenant_id", metavar="ID", help="The tenant whom the session belongs to.")
@click.option("--user", "user_id", metavar="ID", help="The user whom the session belongs to.")
@click.option("--idempotency-key", metavar="KEY", help="Make the command safe to repeat.")
@click.option("--wait", is_flag=True, help="Wait for the run that reads it, and print the reply.")
@json_option
@database_options
def send(
    session_id: str,
    message: str,
    agent: str | None,
    at: datetime | None,
    delay: timedelta | None,
    wait: bool,
    as_json: bool,
    url: str | None,
    schema: str,
    **options: Any,
) -> None:
    """Give a session a message, whatever it is doing. The app's own workers answer it.

    A steer is read before the model's next request, and a queued message when the turn ends.
    A MESSAGE of - is read from stdin.

    \b
    Examples:
      helix-dbos send ticket-1 "The parcel has been found." --author warehouse
      helix-dbos send ticket-2 "Hello" --agent support --wait
      helix-dbos send ticket-1 "Ask whether it came." --in 3d --key follow-up
    """
    if at is not None and delay is not None:
        raise click.UsageError("Give --at or --in, not both.")
    if options["unless_message"] and at is None and delay is None:
        raise click.UsageError("--unless-message goes with --at or --in.")
    if message == "-":
        message = sys.stdin.buffer.read().decode(errors="replace")

    async def work(helix: Helix) -> tuple[Sent, RunResult | None]:
        name = agent or await _agent_of(helix, session_id)
        sent = await helix.send(name, message, session_id=session_id, at=at or delay, **options)
        if not as_json:
            terminal.note(f"Sent message {sent.message_id} to session {session_id}.")
        if not wait:
            return sent, None
        with terminal.progress(lambda: f"Waiting for a worker of agent '{name}' to answer"):
            return sent, await sent.result()

    sent, result = with_helix(url, schema, work)
    if as_json:
        from helix_dbos.server.inspector.records import record

        terminal.print_json({"sessionId": session_id, "messageId": sent.message_id, "result": record(result)})
    if result is not None:
        _print_and_exit(result, quiet=as_json)


async def _agent_of(helix: Helix, session_id: str) -> str:
    try:
        return (await helix.session(session_id)).agent
    except NotFoundError:
        raise NotFoundError(f"There is no session '{session_id}'. To create it, add --agent NAME.") from None


def _print_and_exit(result: RunResult, *, quiet: bool) -> None:
    if not quiet:
        if reply := (result.text if result.output is None else terminal.compact(result.output)):
            terminal.write(f"{reply}\n")
        terminal.note(f"Session {result.session_id} is {result.status}.")
    if result.error is not None:
        terminal.report(result.error)
    raise SystemExit(EXIT_FOR_STATUS[result.status])
