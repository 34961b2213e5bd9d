"""`export` and `erase`."""

from __future__ import annotations

import json
import sys
from typing import TYPE_CHECKING

import click

from helix_dbos.cli import terminal
from helix_dbos.cli.connecting import with_helix
from helix_dbos.cli.exits import Exit
from helix_dbos.cli.listings import count
from helix_dbos.cli.options import Command, database_options, json_option
from helix_dbos.session.subject import Subject

if TYPE_CHECKING:
    from helix_dbos.helix import Helix


def _subject_options(command: Command) -> Command:
    session = click.option("--session", "session_id", metavar="ID", help="This session, with its children.")
    user = click.option(
        "--user", "user_id", metavar="ID", help="This user: of --tenant, or else of no tenant."
    )
    tenant = click.option("--tenant", "tenant_id", metavar="ID", help="This tenant, with all its users.")
    return session(user(tenant(command)))


def _subject(ids: dict[str, str | None]) -> Subject:
    if all(value is None for value in ids.values()):
        raise click.UsageError("Give --session, --user or --tenant.")
    return Subject.of(**ids)


def _described(subject: Subject) -> str:
    if subject.session_id is not None:
        return f"session '{subject.session_id}'"
    tenant = "no tenant" if subject.tenant_id is None else f"tenant '{subject.tenant_id}'"
    return tenant if subject.user_id is None else f"user '{subject.user_id}' of {tenant}"


@click.command()
@_subject_options
@json_option
@database_options
def export(as_json: bool, url: str | None, schema: str, **ids: str | None) -> None:
    """Print all that is stored about a session, a user or a tenant.

    Each session tree is one JSON document: indented or, with --json, on one line.

    \b
    Examples:
      helix-dbos export --session ticket-1 > ticket-1.json
      helix-dbos export --tenant acme --user ann --json > ann.jsonl
    """
    subject, exported = _subject(ids), 0

    async def work(helix: Helix) -> None:
        nonlocal exported
        with terminal.progress(lambda: f"Exported {count(exported, 'session')} so far"):
            async for document in helix.export(**ids):
                click.echo(json.dumps(document, indent=None if as_json else 2))
                exported += document["session"] is not None

    with_helix(url, schema, work)
    terminal.note(f"Exported {count(exported, 'session')} for {_described(subject)}.")


@click.command()
@_subject_options
@click.option("--yes", is_flag=True, help="Do not ask first.")
@json_option
@database_options
def erase(yes: bool, as_json: bool, url: str | None, schema: str, **ids: str | None) -> None:
    """Remove all that is stored about a session, a user or a tenant, for good.

    Their runs are aborted. The ledger keeps its totals. It is safe to interrupt and run again.

    \b
    Examples:
      helix-dbos erase --tenant acme --user ann
      helix-dbos erase --session ticket-1 --yes
    """
    subject, so_far = _subject(ids), 0
    if not (yes or _confirmed(subject)):
        terminal.note("Nothing was erased. Answer y, or add --yes.")
        raise SystemExit(Exit.FAILED)

    def advance(total: int) -> None:
        nonlocal so_far
        so_far = total

    async def work(helix: Helix) -> int:
        with terminal.progress(lambda: f"Erased {count(so_far, 'session')} so far"):
            return await helix._service.erasure.erase(subject, advance)

    erased = with_helix(url, schema, work)
    if as_json:
        terminal.print_json({"sessions": erased})
    else:
        terminal.say(f"Erased {count(erased, 'session')} for {_described(subject)}.")


def _confirmed(subject: Subject) -> bool:
    terminal.write(f"Erase {_described(subject)}? This cannot be undone. [y/N] ", err=True)
    answer = sys.stdin.buffer.readline()
    if not (sys.stdin.isatty() and answer):
        terminal.write("\n", err=True)
    return answer.strip().lower() in (b"y", b"yes")
