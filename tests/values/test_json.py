import dataclasses
import enum
import io
import itertools
import math
import pickle
import sqlite3
from contextlib import closing
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Annotated
from uuid import UUID

import asyncpg
import pytest
from pydantic import BaseModel, ConfigDict, PlainSerializer, TypeAdapter
from sqlalchemy import NullPool, create_engine, text

import helix_dbos
from helix_dbos import HelixError, InvalidInputError, StoreLimits
from helix_dbos.errors import describe
from helix_dbos.store.location import sqlalchemy_url_of
from helix_dbos.values.json import check_id, dumps, loads, to_json_value


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Point:
    x: float


class Order(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64")
    placed: date
    blob: bytes = b"\xff"
    anything: object = None


class Card(BaseModel):
    number: Annotated[str, PlainSerializer(lambda number: f"****{number[-4:]}", when_used="json")]
    rate: float = math.nan
    tags: set[int] = {8, 1}

    def __eq__(self, other):
        return self.number == other.number


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ([Card(number="4111111111111111")], [{"number": "****1111", "rate": "NaN", "tags": [1, 8]}]),
        (
            Card.model_construct(number="12345", rate=1.5, tags=[]),
            {"number": "****2345", "rate": 1.5, "tags": []},
        ),
        ("ok \ud83d", "ok \ufffd"),
        ("\ud83d\ude00", "😀"),
        ({"\udc00": ["\ud800"]}, {"\ufffd": ["\ufffd"]}),
        ([math.nan, math.inf, -math.inf], ["NaN", "Infinity", "-Infinity"]),
        ([1.5] * 20 + [math.nan], [1.5] * 20 + ["NaN"]),
        ([1] * 20 + [10**400, 0.5], [1] * 20 + [10**400, 0.5]),
        (datetime(2030, 1, 2, tzinfo=UTC), "2030-01-02T00:00:00Z"),
        ({1: Decimal("1.10"), Colour.RED: UUID(int=1)}, {"1": "1.10", "red": str(UUID(int=1))}),
        ((Colour.RED, Point(math.nan), {2, 1}), ["red", {"x": "NaN"}, [1, 2]]),
        (
            Order(placed=date(2030, 1, 2), anything=math.nan),
            {"placed": "2030-01-02", "blob": "_w==", "anything": "NaN"},
        ),
    ],
)
def test_values_convert_as_pydantic_converts_them(value, expected):
    assert to_json_value(value, "result", shown=True) == expected


def test_numpy_values_are_stored_as_the_plain_values_that_they_hold():
    np = pytest.importorskip("numpy", reason="numpy is in the test dependency group")
    value = {
        np.int64(7): [np.int64(2**62 + 1), np.float32(0.5), np.bool_(True), np.str_("a"), np.float64("nan")],
        "table": np.array([[1, 2], [3, 4]]),
        "day": np.datetime64("2030-01-02T03:04:05.000000006"),
        "inside": Order(placed=date(2030, 1, 2), anything=np.uint8(3)),
        "set": {np.int64(1)},
    }
    assert dumps(to_json_value(value, "result", shown=True)) == dumps(
        {
            "7": [2**62 + 1, 0.5, True, "a", "NaN"],
            "table": [[1, 2], [3, 4]],
            "day": "2030-01-02T03:04:05.000000006",
            "inside": {"placed": "2030-01-02", "blob": "_w==", "anything": 3},
            "set": [1],
        }
    )


def test_a_sqlalchemy_row_is_stored_as_its_mapping(url):
    with create_engine(sqlalchemy_url_of(url), poolclass=NullPool).connect() as connection:
        [row] = connection.execute(text("SELECT 7 AS id, 1.10 AS price, DATE '2030-01-02' AS day"))
        [twins] = connection.execute(text("SELECT 1 AS id, 2 AS id"))
    mapping = {"id": 7, "price": "1.10", "day": "2030-01-02"}
    assert to_json_value([row, row._mapping, twins], "result", shown=True) == [mapping, mapping, [1, 2]]


async def test_the_rows_of_other_drivers_are_stored_as_mappings_too(url):
    postgres = await asyncpg.connect(url)
    rows = await postgres.fetch("SELECT 7 AS id")
    await postgres.close()
    with closing(sqlite3.connect(":memory:")) as sqlite:
        sqlite.row_factory = sqlite3.Row
        rows += sqlite.execute("SELECT 8 AS id")
    assert to_json_value(rows, "result", shown=True) == [{"id": 7}, {"id": 8}]


def test_a_dicts_keys_and_values_are_stored_as_lists():
    stock = {"tea": 3}
    assert to_json_value([stock.keys(), stock.values(), stock.items()], "result", shown=True) == [
        ["tea"],
        [3],
        [["tea", 3]],
    ]


def test_a_value_that_is_read_back_is_not_masked():
    assert to_json_value(Card(number="12345"), "state")["number"] == "12345"


def test_the_strings_for_nan_and_infinity_read_back_as_floats():
    low, odd = TypeAdapter(list[float]).validate_json(dumps(to_json_value([-math.inf, math.nan], "x")))
    assert low == -math.inf and math.isnan(odd)


@pytest.mark.parametrize(
    "bad", [object(), io.StringIO("text"), itertools.count(), b"\xff", 10**5000], ids=type
)
def test_anything_else_is_refused_by_its_path(bad):
    with pytest.raises(InvalidInputError, match=r"result\.rows\[1\]\.x "):
        to_json_value({"rows": [0, {"x": bad}]}, "result")


def test_a_refused_file_is_left_unread():
    file = io.StringIO("line\n")
    with pytest.raises(InvalidInputError, match="anything"):
        to_json_value(Order(placed=date(2030, 1, 2), anything=file), "result")
    assert file.read() == "line\n"


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def test_json_may_nest_one_hundred_deep_and_no_deeper():
    assert to_json_value(nested(100), "x") == nested(100)
    circular = []
    circular.append(circular)
    for value in (nested(101), nested(5000), circular):
        with pytest.raises(InvalidInputError, match="100 levels"):
            to_json_value(value, "x")


@pytest.mark.parametrize("bad", ["", " ", "\u3000", "a\x00", "a\n", "a\x85", "x" * 257, "é" * 129, 7, None])
def test_a_bad_id_is_refused(bad):
    with pytest.raises(InvalidInputError, match="The id"):
        check_id(bad, "The id")


@pytest.mark.parametrize("good", ["x" * 256, "a b/c?'\"%s", "👩‍💻", "\ufdd0"])
def test_any_other_text_is_an_id(good):
    assert check_id(good, "The id") == good


@pytest.mark.parametrize("bad", [0, -1, 1.5, True, "1", math.inf])
def test_a_limit_is_a_positive_integer_or_none(bad):
    with pytest.raises(InvalidInputError, match="max_message_bytes") as refusal:
        StoreLimits(max_message_bytes=bad)
    assert refusal.value.code == "validation_error"


REMOTE = {"message": "m", "code": "provider_unavailable", "category": "provider", "retryable": True}
WITH_FIELDS = {
    "StateSizeExceededError": lambda kind: kind(
        "m",
        operation="stage",
        session_id="s",
        limit_bytes=1,
        size_bytes=2,
        changed_keys=["k"],
        tool_call_id="c",
    ),
    "StreamTruncatedError": lambda kind: kind("m", floor=3),
    "RemoteAgentFailedError": lambda kind: kind("helper", REMOTE),
    "ProviderError": lambda kind: kind("m", code="provider_rate_limited", retry_after=2.5),
}


@pytest.mark.parametrize("name", [name for name in helix_dbos.__all__ if name.endswith("Error")])
def test_every_error_survives_pickling_and_json_with_its_fields(name):
    kind = getattr(helix_dbos, name)
    error = WITH_FIELDS.get(name, lambda kind: kind("m"))(kind)
    for copy in (pickle.loads(pickle.dumps(error)), HelixError.from_json(loads(dumps(error.to_json())))):
        assert (type(copy), str(copy), copy.to_json()) == (kind, str(error), error.to_json())
    assert set(error.detail) == {"message", "code", "category", "retryable"}


def test_a_bare_detail_tells_an_unknown_outcome_from_a_commit_that_was_not_applied():
    for error in (helix_dbos.CommitOutcomeUnknownError("x"), helix_dbos.CommitNotAppliedError("x")):
        assert type(HelixError.from_json(error.detail)) is type(error)


def test_any_exception_can_be_described():
    class Unspeakable(Exception):
        def __str__(self):
            raise RuntimeError

    assert describe(Unspeakable()) == "Unspeakable"
    assert len(dumps(describe(ValueError("\ud800\x00" * 10**6)))) < 30_000


def test_a_group_of_exceptions_is_described_by_what_it_holds():
    closed = ValueError("order 7 is closed")
    inner = ExceptionGroup("unhandled errors in a TaskGroup", [closed, closed])
    assert describe(inner) == "ValueError: order 7 is closed"
    assert describe(ExceptionGroup("The import failed", [inner, KeyError("sku")])) == (
        "The import failed: ValueError: order 7 is closed; KeyError: 'sku'"
    )
