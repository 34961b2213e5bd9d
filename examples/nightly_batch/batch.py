"""Label a night's reviews, and write the labels to a CSV file.

Run it again after a crash, or with a larger budget, and it does only what is left:

    python examples/nightly_batch/batch.py 2027-03-01 labels.csv
"""

import asyncio
import csv
import os
import sys
from collections import Counter
from datetime import date
from pathlib import Path
from typing import Literal

import click
from batch_data import PRICES, reviews_of, scripted
from pydantic import BaseModel

from helix_dbos import Agent, Budget, Helix, QueueLimits


class Label(BaseModel):
    topic: Literal["delivery", "quality", "price"]
    happy: bool


def labeller(usd: float) -> Agent:
    return Agent(
        "labeller",
        model=os.getenv("HELIX_MODEL") or scripted,
        instructions="Label the review that you are given.",
        output_type=Label,
        budget=lambda ctx: Budget(f"labels:{ctx.user_id}", usd=usd, period="total"),
        # The batch has a queue of its own, so it takes no slots from the app's chats.
        queue=QueueLimits(concurrency=100),
    )


async def retry_failures(helix: Helix, batch: str) -> None:
    """A repeated key starts nothing, even if its run failed. So earlier failures need a `retry`."""
    async for session in (await helix.sessions(user_id=batch, status="failed")).all():
        await helix.retry(session.session_id)


async def submit(helix: Helix, batch: str, reviews: dict[int, str]) -> dict[int, str]:
    """Start a session for each review that has none yet, and return every review's session id."""
    sessions = {}
    for number, text in reviews.items():
        run = await helix.start("labeller", text, user_id=batch, idempotency_key=f"review-{number}")
        sessions[number] = run.session_id
    return sessions


async def show_progress(helix: Helix, batch: str, total: int) -> None:
    """The counts come from Postgres, so they include earlier attempts and other replicas."""
    with click.progressbar(length=total, label="Labelling", show_pos=True) as bar:
        while bar.pos < total:
            counts = await helix.counts(user_id=batch)
            bar.update(counts["completed"] + counts["failed"] + counts["interrupted"] - bar.pos)
            await asyncio.sleep(0.25)


def write_labels(path: Path, labels: dict[int, Label]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["review", "topic", "happy"])
        writer.writerows([number, label.topic, label.happy] for number, label in labels.items())


async def print_cost(helix: Helix, batch: str) -> None:
    for row in await helix.spend(user_id=batch, group_by=["model"]):
        tokens = f"{row.usage.input_tokens} tokens in, {row.usage.output_tokens} out"
        requests = f"{row.usage.requests} requests ({row.estimated_requests} estimated)"
        print(f"{row.model or 'Cut off by a crash'}: {requests}, {tokens}, ${row.known_cost:.4f}")


async def run_batch(url: str, night: date, count: int, usd: float, path: Path) -> bool:
    """Return whether every review has its label."""
    batch = f"night-{night}"  # It is the sessions' user id, which both `counts` and `spend` can filter by.
    reviews = reviews_of(night, count)
    async with Helix(url, agents=[labeller(usd)], prices=PRICES) as helix:
        await retry_failures(helix, batch)
        sessions, _ = await asyncio.gather(
            submit(helix, batch, reviews), show_progress(helix, batch, len(reviews))
        )
        results = {number: await helix.result(id) for number, id in sessions.items()}
        labels = {number: result.output for number, result in results.items() if result.output}
        write_labels(path, labels)
        print(f"{len(labels)} of {len(reviews)} reviews are labelled.")
        for code, times in Counter(result.error.code for result in results.values() if result.error).items():
            print(f"{times} failed with {code}. The next run tries them again.")
        await print_cost(helix, batch)
    return len(labels) == len(reviews)


@click.command(help="Label the reviews of NIGHT, and write the labels to PATH.")
@click.argument("night", type=date.fromisoformat)
@click.argument("path", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--count", default=2000, show_default=True, help="How many reviews to make up.")
@click.option("--budget", type=float, default=1.0, show_default=True, help="Dollars for the whole night.")
def main(night: date, path: Path, count: int, budget: float) -> None:
    if not asyncio.run(run_batch(os.environ["HELIX_DATABASE_URL"], night, count, budget, path)):
        sys.exit(1)


if __name__ == "__main__":
    main()
