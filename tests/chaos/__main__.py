"""`python -m tests.chaos`: exits 1 if a promise was broken."""

import asyncio
import logging
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

import click

from tests.chaos.figures import lines_of
from tests.chaos.nemesis import FAULTS
from tests.chaos.run import Plan, run_chaos

_SHOWN = 20


@click.command(context_settings={"show_default": True})
@click.option("--seed", default=Plan.seed, help="Fixes the messages and the faults, but not their timing.")
@click.option("--goal", default=Plan.goal, type=click.IntRange(1), help="Faults on the statements of runs.")
@click.option("--chance", default=Plan.chance, type=click.FloatRange(0, 1), help="That a write is struck.")
@click.option("--replicas", default=Plan.replicas, type=click.IntRange(2))
@click.option("--customers", default=Plan.customers, type=click.IntRange(1), help="Conversations at once.")
@click.option("--fault", "faults", default=FAULTS, multiple=True, type=click.Choice(FAULTS))
@click.option("--spacing", default=Plan.spacing, help="Faults on statements between two on processes.")
@click.option("--failover-after", default=Plan.failover_after, help="Seconds. Faults scale with it.")
@click.option("--pace", default=Plan.pace, help="The most seconds that a reply or a tool takes.")
@click.option("--max-seconds", default=Plan.max_seconds, help="Give up on the goal after this long.")
@click.option("--fence/--no-fence", default=True, help="Without the fence, the audit should fail.")
@click.option("--keep-logs", is_flag=True, help="Keep the replicas' logs even if nothing went wrong.")
def main(keep_logs, **options):
    """Put replicas and a private Postgres through faults, and audit every session."""
    logging.getLogger("psycopg").setLevel(logging.ERROR)  # Its pool warns of each outage that is dealt.
    folder = Path(tempfile.mkdtemp(prefix="helix-chaos-"))
    plan = Plan(**options)
    click.echo(f"Dealing {plan.goal:,} faults with seed {plan.seed}. Logs are in {folder}")
    report = asyncio.run(run_chaos(plan, folder, click.echo))
    for line in (*lines_of(report), *report.problems[:_SHOWN]):
        click.echo(line)
    if report.problems:
        (folder / "problems").write_text("\n".join(report.problems))
        kinds = Counter(problem.partition(":")[0] for problem in report.problems)
        sys.exit(f"Promises were broken: {dict(kinds)}")
    click.echo("No promise was broken.")
    if not keep_logs:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
