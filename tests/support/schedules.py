"""What the tests of schedules share."""

from tests.support.sql import execute
from tests.support.waiting import eventually

EVERY_SECOND = "* * * * * *"
NOT_SOON = "0 0 29 2 mon#5"
"""It next ticks in 2044, so a test decides when it is due."""


def fall_due(url, name, ago="0"):
    """Leave a schedule as if its tick had come so long ago, and return that tick."""
    [(tick,)] = execute(
        url,
        "UPDATE helix.agent_schedules SET next_tick = now() - %(ago)s::interval, due_at = now() - %(ago)s::interval "
        "WHERE name = %(name)s RETURNING next_tick",
        {"name": name, "ago": ago},
    )
    return tick


async def listed(helix, name):
    return next(schedule for schedule in await helix.schedules() if schedule.name == name)


async def moved_past(helix, name, tick):
    """Wait until a worker has started or skipped a tick, and return the schedule."""

    async def moved():
        schedule = await listed(helix, name)
        return schedule.next_tick > tick and schedule

    return await eventually(moved)


async def tick(helix, url, name, ago="0"):
    return await moved_past(helix, name, fall_due(url, name, ago))


def user_messages(url):
    """The text of every user message in the database, oldest first."""
    said = (
        "SELECT body->'parts'->0->>'text' FROM helix.agent_messages WHERE role = 'user' ORDER BY created_at"
    )
    return [text for (text,) in execute(url, said)]
