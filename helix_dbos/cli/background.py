"""`schedules` and `results`: the work that workers do with no caller."""

from typing import Any

import click

from helix_dbos.cli import listings, terminal
from helix_dbos.cli.connecting import with_helix
from helix_dbos.cli.options import database_options, json_option, page_options
from helix_dbos.errors import NotFoundError


@click.command()
@click.option("--remove", "name", metavar="NAME", help="Remove this schedule, and list nothing.")
@click.option("--tenant", "tenant_id", metavar="ID", help="List only this tenant's.")
@page_options
@json_option
@database_options
def schedules(name: str | None, as_json: bool, url: str | None, schema: str, **query: Any) -> None:
    """List the cron schedules, with each one's next and last tick.

    \b
    Examples:
      helix-dbos schedules
      helix-dbos schedules --remove daily-report
    """
    from helix_dbos.server.inspector.records import record

    if name is not None and query["tenant_id"] is not None:
        raise click.UsageError("--tenant filters the list, and does not go with --remove.")
    if name is None:
        page = record(with_helix(url, schema, lambda helix: helix.schedules(**query)))
        (terminal.print_json if as_json else listings.print_schedules)(page)
    elif not with_helix(url, schema, lambda helix: helix.unschedule(name)):
        raise NotFoundError(f"There is no schedule '{name}'.")
    elif as_json:
        terminal.print_json({"removed": name})
    else:
        terminal.say(f"Removed schedule {name}.")


@click.command()
@click.option("--parked", is_flag=True, help="Only those that are no longer tried.")
@click.option("--session", "session_id", metavar="ID", help="Only this session's.")
@click.option("--tenant", "tenant_id", metavar="ID", help="List only this tenant's.")
@click.option("--redeliver", is_flag=True, help="Try the parked ones again, and list nothing.")
@page_options
@json_option
@database_options
def results(
    session_id: str | None, redeliver: bool, as_json: bool, url: str | None, schema: str, **query: Any
) -> None:
    """List the results that on_result has yet to take, oldest first.

    \b
    Examples:
      helix-dbos results --parked
      helix-dbos results --redeliver --session ticket-1
    """
    from helix_dbos.server.inspector.records import record

    if redeliver and query["tenant_id"] is not None:
        raise click.UsageError("--tenant filters the list, and does not go with --redeliver.")
    if not redeliver:
        page = record(
            with_helix(url, schema, lambda helix: helix.owed_results(session_id=session_id, **query))
        )
        (terminal.print_json if as_json else listings.print_owed_results)(page)
        return
    count = with_helix(url, schema, lambda helix: helix.redeliver(session_id))
    if as_json:
        terminal.print_json({"redelivered": count})
    else:
        terminal.say(f"{listings.count(count, 'parked result')} will be tried again.")
