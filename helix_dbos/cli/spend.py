"""`helix-dbos spend`."""

from datetime import UTC, date, datetime
from typing import Any, get_args

import click
from pydantic.alias_generators import to_camel

from helix_dbos.cli import terminal
from helix_dbos.cli.connecting import with_helix
from helix_dbos.cli.options import database_options, duration, json_option, moment
from helix_dbos.money import Spend, SpendKey
from helix_dbos.values.dollars import plain

_KEYS: dict[str, SpendKey] = {key.removesuffix("_id"): key for key in get_args(SpendKey)}


def _parse_time(text: str) -> date:
    """Read a day, a time with a zone, or how long ago."""
    for read in (date.fromisoformat, moment, lambda age: datetime.now(UTC) - duration(age)):
        try:
            return read(text)
        except (ValueError, OverflowError):
            continue
    raise ValueError(f"{text!r} is not a time. Write one such as 2030-01-31, 2030-01-31T09:00Z or 30d.")


def _parse_keys(text: str) -> list[SpendKey]:
    names = [name.strip().removesuffix("_id") for name in text.split(",")]
    if unknown := [name for name in names if name not in _KEYS]:
        raise ValueError(f"{unknown[0]!r} is not one of: {', '.join(_KEYS)}.")
    return [_KEYS[name] for name in names]


@click.command()
@click.option(
    "--since", type=_parse_time, metavar="TIME", help="From a day, a time with a zone, or an age such as 30d."
)
@click.option("--until", type=_parse_time, metavar="TIME", help="Up to this, and not including it.")
@click.option("--tenant", "tenant_id", metavar="ID", help="Only this tenant's requests.")
@click.option("--user", "user_id", metavar="ID", help="Only this user's requests.")
@click.option("--agent", metavar="NAME", help="Only this agent's requests.")
@click.option(
    "--group-by",
    "groups",
    type=_parse_keys,
    multiple=True,
    metavar="KEYS",
    help=f"Any of {', '.join(_KEYS)}.",
)
@json_option
@database_options
def spend(
    groups: tuple[list[SpendKey], ...], as_json: bool, url: str | None, schema: str, **filters: Any
) -> None:
    """Print what model requests have cost, from the ledger.

    \b
    Examples:
      helix-dbos spend --since 30d --group-by tenant,model
      helix-dbos spend --tenant acme --since 2030-01-01 --until 2030-02-01 --json
    """
    from helix_dbos.server.inspector.records import record

    keys = list(dict.fromkeys(key for group in groups for key in group))
    rows = with_helix(url, schema, lambda helix: helix.spend(group_by=keys, **filters))
    if as_json:
        ungrouped = {to_camel(key) for key in _KEYS.values() if key not in keys}
        items = [
            {name: value for name, value in row.items() if name not in ungrouped} for row in record(rows)
        ]
        return terminal.print_json({"items": items})
    if not rows:
        return terminal.note("No requests match.")
    headings = [
        *(key.removesuffix("_id").upper() for key in keys),
        "REQUESTS",
        "TOKENS IN",
        "TOKENS OUT",
        "COST",
    ]
    terminal.table(headings, [_cells(row, keys) for row in rows])
    if any(map(_has_unpriced, rows)):
        terminal.note("A cost with + leaves out requests whose model has no known price.")
    if estimated := sum(row.estimated_requests for row in rows):
        terminal.note(f"Requests that were cut off, and so are estimates: {estimated:,}.")
    return None


def _cells(row: Spend, keys: list[SpendKey]) -> list[str]:
    counts = row.usage.requests, row.usage.input_tokens, row.usage.output_tokens
    cost = f"${plain(row.known_cost)}{'+' if _has_unpriced(row) else ''}"
    return [*(str(getattr(row, key) or "-") for key in keys), *(f"{number:,}" for number in counts), cost]


def _has_unpriced(row: Spend) -> bool:
    return row.usage.cost is None and row.usage.requests > 0
