"""The `helix-dbos` command. Each command imports DBOS, the driver and the server only when it runs."""

from typing import Any

import click

from helix_dbos.cli import terminal
from helix_dbos.cli.background import results, schedules
from helix_dbos.cli.dev import dev
from helix_dbos.cli.dev_db import dev_db
from helix_dbos.cli.exits import Exit, exit_for
from helix_dbos.cli.migrate import migrate
from helix_dbos.cli.operate import prune, sessions, show, stop
from helix_dbos.cli.privacy import erase, export
from helix_dbos.cli.retry import retry
from helix_dbos.cli.run import run
from helix_dbos.cli.send import send
from helix_dbos.cli.spend import spend
from helix_dbos.errors import HelixError

__all__ = ["main"]


class _Commands(click.Group):
    """Ends every command alike on a typed error and on Ctrl-C: one line, and a documented exit code."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except HelixError as error:
            terminal.report(error)
            ctx.exit(exit_for(error))
        except KeyboardInterrupt:
            terminal.note("Interrupted.")
            ctx.exit(Exit.INTERRUPTED)


@click.group(
    cls=_Commands,
    commands=[
        dev,
        dev_db,
        erase,
        export,
        migrate,
        prune,
        results,
        retry,
        run,
        schedules,
        send,
        sessions,
        show,
        spend,
        stop,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="helix-dbos")
def main() -> None:
    """Run and operate durable LLM agents on Postgres.

    The database is --database-url, else HELIX_DATABASE_URL, else DATABASE_URL.

    \b
    Examples:
      helix-dbos run shop.py:support "Refund order 7"
      helix-dbos dev shop.py:support
      helix-dbos migrate --grant app
      helix-dbos sessions --status failed

    \b
    Exit codes:
      0    done
      1    an error, a failed run, or migrations that are due
      2    wrong arguments
      3    the run is paused, and waits for an answer
      4    a passing failure, such as an unreachable database: try again
      130  interrupted
    """
    terminal.take_over_logging()
