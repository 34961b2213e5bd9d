"""The storm counts a fault only when it has struck, under what the statement was for."""

import re

import psycopg
import pytest

from helix_dbos.store.queries import load_queries
from tests.chaos.statements import UPKEEP, purpose_of
from tests.chaos.storm import Storm, StormProxy
from tests.support.waiting import eventually_sync


def test_the_counts_are_what_the_client_and_the_server_saw(url, sql):
    sql("CREATE TABLE effects (number integer)")
    storm, failures = Storm(chance=0.5), 0
    with StormProxy(storm, lambda: url) as proxy:
        for number in range(40):
            with psycopg.connect(proxy.url, autocommit=True) as connection:
                try:
                    connection.execute("INSERT INTO effects VALUES (%s)", [number])
                except psycopg.OperationalError:
                    failures += 1
        assert storm.fired_in_runs == storm.fired.total() == failures > 0
        landed = 40 - storm.fired["tools' transactions", "cut"]
        eventually_sync(lambda: sql("SELECT count(*) FROM effects") == [(landed,)])


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("ownership", "beat"),
        ("ownership", "owned"),
        ("results", "take"),
        ("mail", "take_sessions"),
        ("stream_log", "news"),
    ],
)
def test_a_poll_does_not_count_as_a_statement_of_a_run(file, name):
    assert purpose_of(re.sub(r"%\(\w+\)s", "$1", load_queries(file)[name]).encode()) == UPKEEP


@pytest.mark.parametrize(
    ("file", "name", "purpose"),
    [
        ("writes", "commit", "commits"),
        ("loading", "session", "session reads"),
        ("stream_log", "read", "stream reads"),
    ],
)
def test_the_commonest_statements_of_a_run_are_recognised(file, name, purpose):
    assert purpose_of(re.sub(r"%\(\w+\)s", "$1", load_queries(file)[name]).encode()) == purpose
