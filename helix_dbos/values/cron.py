"""When a cron expression ticks in a time zone.

croniter only matches clock readings here, and never sees the zone: given one, it ticks twice at 01:30 on the night
that the clocks go back.
"""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from croniter import CroniterBadDateError, croniter

from helix_dbos.errors import InvalidInputError

_SECOND = timedelta(seconds=1)
_MAX_LENGTH = 1000
_RANDOM_FIELD = re.compile(r"\b[rh]\b", re.IGNORECASE)
_FORM = (
    "Give five fields (minute, hour, day, month, weekday) such as '30 9 * * mon-fri', "
    "six with the second first, or a name such as '@daily'."
)


@dataclass(frozen=True, slots=True)
class Cron:
    """An expression and its zone. Build one from a caller's arguments with `Cron.of`."""

    expression: str
    timezone: str

    @staticmethod
    def of(expression: object, timezone: object) -> "Cron":
        """Raises `InvalidInputError` for an expression that is malformed or never ticks, or an unknown zone."""
        return Cron(_checked_expression(expression), _checked_zone(timezone))

    def next_after(self, moment: datetime) -> datetime:
        """The first tick after a moment, in UTC.

        An expression for every hour keeps its pace when the clocks change. One that names its hours ticks once
        for each: as the clocks jump over that time, or the first time that they show it.
        """
        zone = ZoneInfo(self.timezone)
        local = moment.astimezone(zone).replace(microsecond=0)
        reading = local.replace(tzinfo=None, fold=0)
        change = _ClockChange.around(reading, zone)
        if change is None:
            return self._first_showing(reading, zone)
        if not local.fold:  # The clocks are about to go back.
            ticks = [self._first_showing(reading, zone)]
            repeat = _next_match(self.expression, change.start - _SECOND)
        else:
            ticks = [self._first_showing(change.end - _SECOND, zone)]
            repeat = _next_match(self.expression, reading)
        if self._every_hour and repeat < change.end:
            ticks.append(repeat.replace(tzinfo=zone, fold=1).astimezone(UTC))
        return min(ticks)

    def _first_showing(self, after: datetime, zone: ZoneInfo) -> datetime:
        """When the clocks first reach the next matching reading."""
        reading = _next_match(self.expression, after)
        change = _ClockChange.around(reading, zone)
        if change is None or not change.forward:
            return reading.replace(tzinfo=zone).astimezone(UTC)
        return self._first_showing(change.end - _SECOND, zone) if self._every_hour else change.at

    @property
    def _every_hour(self) -> bool:
        hours = croniter(self.expression, second_at_beginning=True).expanded[1]
        return hours == ["*"] or len(hours) == 24


@dataclass(frozen=True, slots=True)
class _ClockChange:
    """The clocks skip the readings from `start` up to `end` if they go `forward`, and otherwise show them twice."""

    at: datetime
    start: datetime
    end: datetime
    forward: bool

    @staticmethod
    def around(reading: datetime, zone: ZoneInfo) -> "_ClockChange | None":
        """The change that skips or repeats a reading, if one does."""
        before, after = (
            reading.replace(tzinfo=zone, fold=fold).utcoffset() or timedelta() for fold in (0, 1)
        )
        if before == after:
            return None
        early, late = sorted((reading - offset).replace(tzinfo=UTC) for offset in (before, after))
        while late - early > _SECOND:
            middle = (early + (late - early) / 2).replace(microsecond=0)
            early, late = (middle, late) if middle.astimezone(zone).utcoffset() == before else (early, middle)
        start, end = sorted(late.replace(tzinfo=None) + offset for offset in (before, after))
        return _ClockChange(late, start, end, forward=after > before)


def _next_match(expression: str, reading: datetime) -> datetime:
    match: datetime = croniter(expression, reading, second_at_beginning=True).get_next(datetime)
    return match


def _checked_expression(given: object) -> str:
    if not isinstance(given, str):
        raise InvalidInputError(f"cron must be text, not {type(given).__name__}. {_FORM}")
    fields = given.split()
    expression = " ".join(fields)
    refusal = f"cron={expression[:100]!r}"
    if len(expression) > _MAX_LENGTH:
        raise InvalidInputError(f"{refusal} is over {_MAX_LENGTH} characters long.")
    if len(fields) not in (5, 6) and not expression.startswith("@"):
        raise InvalidInputError(f"{refusal} has {len(fields)} fields. {_FORM}")
    if _RANDOM_FIELD.search(expression):
        raise InvalidInputError(
            f"{refusal} has a random field, on which replicas would not agree. Give a number."
        )
    try:
        _next_match(expression, datetime.now(UTC).replace(tzinfo=None))
    except CroniterBadDateError:
        raise InvalidInputError(f"{refusal} never ticks: no date has that day in that month.") from None
    except ValueError as error:
        cause = "" if expression.startswith("@") else f": {str(error)[:200].rstrip('.')}"
        raise InvalidInputError(f"{refusal} is not a cron expression{cause}. {_FORM}") from None
    return expression


def _checked_zone(given: object) -> str:
    name = str(given) if isinstance(given, str | ZoneInfo) or given is UTC else ""
    if (zone := _zones().get(name.strip().lower())) is None:
        raise InvalidInputError(
            f"timezone={repr(given)[:100]} is not a known zone. Give an IANA name such as 'America/New_York' or 'UTC'."
        )
    return zone


@cache
def _zones() -> dict[str, str]:
    """The zones by their lower-case names. `localtime` is left out, since it differs from machine to machine."""
    return {name.lower(): name for name in available_timezones() - {"localtime"}}
