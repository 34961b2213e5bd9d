"""The arithmetic of ticks, with no clock and no database."""

from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helix_dbos import InvalidInputError
from helix_dbos.values.cron import Cron

NEW_YORK = "America/New_York"
# Clocks that change by an hour at night, by half an hour, by two hours, at midnight, and in the south.
ZONES = [NEW_YORK, "Australia/Lord_Howe", "Antarctica/Troll", "America/Havana", "America/Santiago"]


def ticks(expression, zone, after, count):
    cron, moment, found = Cron.of(expression, zone), datetime.fromisoformat(after), []
    for _ in range(count):
        found.append(moment := cron.next_after(moment))
    return found


def shown(expression, after, count):
    return [
        f"{tick.astimezone(ZoneInfo(NEW_YORK)):%d %H:%M %Z}"
        for tick in ticks(expression, NEW_YORK, after, count)
    ]


def test_a_time_that_the_clocks_skip_ticks_as_they_jump():
    assert shown("30 2 * * *", "2027-03-13T00:00-05:00", 3) == [
        "13 02:30 EST",
        "14 03:00 EDT",
        "15 02:30 EDT",
    ]


def test_a_time_that_the_clocks_repeat_ticks_the_first_time_only():
    assert shown("30 1 * * *", "2027-11-06T00:00-04:00", 3) == [
        "06 01:30 EDT",
        "07 01:30 EDT",
        "08 01:30 EST",
    ]


def test_a_repeated_time_does_not_tick_again_when_asked_from_within_the_repeat():
    assert shown("30 1 * * *", "2027-11-07T01:10-05:00", 1) == ["08 01:30 EST"]


def test_an_expression_for_every_hour_keeps_its_pace_through_both_changes():
    assert shown("30 * * * *", "2027-03-14T01:00-05:00", 2) == ["14 01:30 EST", "14 03:30 EDT"]
    assert shown("30 * * * *", "2027-11-07T01:00-04:00", 3) == [
        "07 01:30 EDT",
        "07 01:30 EST",
        "07 02:30 EST",
    ]


@pytest.mark.parametrize("zone", ZONES)
@pytest.mark.parametrize(
    "time", ["0 0", "30 0", "0 1", "30 1", "45 1", "0 2", "15 2", "30 2", "0 3", "30 23"]
)
def test_a_daily_expression_ticks_once_on_each_day_of_a_year(zone, time):
    days = [
        tick.astimezone(ZoneInfo(zone)).date()
        for tick in ticks(f"{time} * * *", zone, "2027-01-01T00:00Z", 365)
    ]
    assert {later - earlier for earlier, later in pairwise(days)} == {timedelta(days=1)}


@pytest.mark.parametrize("zone", ZONES)
def test_every_half_hour_is_half_an_hour_apart_all_year(zone):
    cron, clocks = Cron.of("*/30 * * * *", zone), ZoneInfo(zone)
    year = [datetime(2027, 1, 1, tzinfo=UTC) + timedelta(minutes=30 * n) for n in range(365 * 48)]
    near_a_change = [
        moment
        for moment in year
        if len({(moment + timedelta(hours=h)).astimezone(clocks).utcoffset() for h in (-4, 4)}) == 2
    ]
    assert len(near_a_change) == 32
    for moment in near_a_change:
        for late in (0, 0.5, 1799.9):
            assert cron.next_after(moment + timedelta(seconds=late)) == moment + timedelta(minutes=30)


def test_six_fields_begin_with_the_second():
    assert [f"{tick:%M:%S}" for tick in ticks("*/20 5 * * * *", "UTC", "2027-01-01T00:05:20.5Z", 2)] == [
        "05:40",
        "05:00",
    ]


def test_a_rare_date_is_found():
    assert [tick.year for tick in ticks("0 0 29 2 *", "UTC", "2093-01-01T00:00Z", 2)] == [2096, 2104]


@pytest.mark.parametrize(
    ("pasted", "zone", "stored"),
    [
        ("  0   9\t* *\u00a0MON-FRI\n", " europe/oslo\n", ("0 9 * * MON-FRI", "Europe/Oslo")),
        (" @daily ", "utc", ("@daily", "UTC")),
        ("@Hourly", ZoneInfo(NEW_YORK), ("@Hourly", NEW_YORK)),
        ("0 9 * mar thu", UTC, ("0 9 * mar thu", "UTC")),
    ],
)
def test_pasted_input_is_tidied(pasted, zone, stored):
    assert Cron.of(pasted, zone) == Cron(*stored)


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("", "has 0 fields"),
        ("every day", "has 2 fields"),
        ("0 0 0 1 1 * 2099", "has 7 fields"),
        ("61 * * * *", "not a cron expression"),
        ("*/0 * * * *", "not a cron expression"),
        ("0 9 * * \x00", "not a cron expression"),
        ("@reboot", "not a cron expression"),
        ("0 0 30 2 *", "never ticks"),
        ("0 0 31 4,6 *", "never ticks"),
        ("R * * * *", "random field"),
        ("1," * 600 + "1 * * * *", "characters long"),
        (None, "must be text"),
    ],
)
def test_a_bad_expression_is_refused_with_its_cause(expression, cause):
    with pytest.raises(InvalidInputError, match=cause):
        Cron.of(expression, "UTC")


@pytest.mark.parametrize(
    "zone", ["Mars/Olympus", "", "America", "localtime", "../UTC", "+02:00", "\x00", None, 2]
)
def test_an_unknown_zone_is_refused(zone):
    with pytest.raises(InvalidInputError, match="IANA name"):
        Cron.of("@daily", zone)


PIECES = ["*", "*", "*", "0", "1", "5", "7", "31", "60", "-", "/", ",", "#", "?", "L", "W", "mon", "feb", "²"]


@settings(max_examples=500, deadline=None)
@given(
    st.lists(st.lists(st.sampled_from(PIECES), min_size=1, max_size=3).map("".join), min_size=1, max_size=2),
    st.data(),
)
def test_any_expression_is_refused_or_ticks(odd_fields, data):
    fields = data.draw(st.permutations([*odd_fields, "*", "*", "*", "1"]))
    try:
        cron = Cron.of(" ".join(fields), NEW_YORK)
    except InvalidInputError:
        return
    moment = datetime(2027, 11, 7, 6, 10, tzinfo=UTC)
    assert cron.next_after(moment) > moment
