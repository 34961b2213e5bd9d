"""State types with a large field, and the plain way to read and write a state, which the quick way must match."""

from dataclasses import dataclass, field
from datetime import date
from typing import Annotated, Any

import pydantic.dataclasses
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PrivateAttr,
    field_serializer,
    field_validator,
    model_validator,
)
from pydantic.alias_generators import to_pascal
from typing_extensions import TypedDict

from helix_dbos.values.patches import apply_beneath, diff, overlay
from helix_dbos.values.state import load

RECORDS = 12


def stored_state():
    """Its `records` and its `text` are each large enough to be reused."""
    records = [
        {"id": n, "price": 1.0, "note": "n" * 700, "tags": ["a"], "sizes": {"1": 1}, "day": "2025-01-01"}
        for n in range(RECORDS)
    ]
    return {"count": 0, "records": records, "total": 0, "text": "t" * 9000}


def parts(value):
    """The fields of a model, a dataclass or a dict, by name."""
    if isinstance(value, dict):
        return value
    return {name: getattr(value, name) for name in getattr(value, "__dict__", None) or value.__slots__}


def put(value, name, part):
    if isinstance(value, dict):
        value[name] = part
    else:
        setattr(value, name, part)


class WholeCopy:
    """A draft that copies, converts and validates every field each time."""

    def __init__(self, shape, stored):
        self.shape, self.stored, self.value = shape, stored, load(shape, stored)
        self.before = shape.store(self.value, "state")

    def replace(self, value):
        self.value = value

    def writes(self):
        shape, stored, before = self.shape, self.stored, self.before
        after = shape.store(self.value, "state")
        patch = diff(before, after)
        if patch and (checked := shape.store(shape.restore(after), "state")) != after:
            patch = diff(before, checked)
        return diff(stored, apply_beneath(stored, before, patch)) if patch and before != stored else patch


def normalized_whole(shape, stored):
    return overlay(stored, shape.store(load(shape, stored), "state"))


Count = Annotated[int, Field(ge=0)]


class Record(BaseModel):
    id: Count
    price: float
    note: str
    tags: list[str]
    sizes: dict[int, int]
    day: date
    _mark: int = PrivateAttr(0)


class Model(BaseModel):
    count: Count
    records: list[Record]
    total: int
    text: str


class Configured(Model):
    model_config = ConfigDict(
        alias_generator=to_pascal, validate_assignment=True, str_to_upper=True, extra="forbid"
    )


class Totalled(Model):
    @model_validator(mode="after")
    def add_up(self):
        self.total = sum(record.id for record in self.records)
        if self.count % 7 == 6 and self.total % 2:
            raise ValueError("the count and the total disagree")
        return self


class Rewriting(Model):
    """Its validator changes the large field, in what is stored and in what is not."""

    @model_validator(mode="after")
    def rewrite(self):
        if self.count % 4 == 3:
            self.records.sort(key=lambda record: -record.id)
        if self.count % 3 == 0:
            self.records[0]._mark += 1
        return self


class Replacing(Model):
    def model_post_init(self, context):
        if self.count % 2:
            self.records = [record for record in self.records if record.id != self.count]


class SortedField(Model):
    @field_validator("records")
    @classmethod
    def by_id(cls, records):
        return sorted(records, key=lambda record: record.id)


class ReadsRecords(Model):
    @field_validator("total")
    @classmethod
    def count_records(cls, total, info):
        return len(info.data.get("records", ()))


class ReadsCount(Model):
    @field_validator("records")
    @classmethod
    def hold_count(cls, records, info):
        if info.data.get("count", 0) % 5 == 4:
            raise ValueError("not at this count")
        return records


class NosyRecord(Record):
    @model_validator(mode="before")
    @classmethod
    def price_by_count(cls, data, info):
        return data | {"price": (info.data or {}).get("count", 0)} if isinstance(data, dict) else data


class NosyRecords(Model):
    records: list[NosyRecord]


class Before(Model):
    @model_validator(mode="before")
    @classmethod
    def count_records(cls, data):
        return data | {"total": len(data["records"])}


class Serializing(Model):
    @field_serializer("text")
    def with_count(self, text):
        return f"{text[:9000]}{self.count}"


@dataclass
class DataRecord:
    id: Count
    price: float
    note: str
    tags: list[str]
    sizes: dict[int, int]
    day: date


@dataclass
class Data:
    count: Count
    records: list[DataRecord]
    total: int
    text: str

    def __post_init__(self):
        self.total = len(self.records)


@dataclass(slots=True)
class SlotRecord:
    id: Count
    price: float
    note: str
    tags: list[str]
    sizes: dict[int, int]
    day: date


@pydantic.dataclasses.dataclass(slots=True)
class Slots:
    count: Count
    records: list[SlotRecord]
    total: int
    text: str
    added: list[int] = field(default_factory=list)


class DictRecord(TypedDict):
    """It lacks the stored `day`, as after a deploy."""

    id: Count
    price: float
    note: str
    tags: list[str]
    sizes: dict[int, int]


class Retired(TypedDict):
    count: Count
    records: list[DictRecord]
    total: int
    text: str


class DatedRecord(DictRecord):
    day: date


class Typed(TypedDict):
    count: Count
    records: list[DatedRecord]
    total: int
    text: str


def _total_by_order(state):
    return state | {"total": list(state).index("records")}


REUSING = {
    "model": Model,
    "configured": Configured,
    "totalled": Totalled,
    "rewriting": Rewriting,
    "replacing": Replacing,
    "sorted_field": SortedField,
    "reads_records": ReadsRecords,
    "serializing": Serializing,
    "dataclass": Data,
    "slots": Slots,
    "typed_dict": Typed,
    "dict": None,
    "dict_of_unions": dict[str, int | str | list[DatedRecord]],
}
"""The types whose `records` can go from one caller to the next."""

COPYING = {
    "reads_count": ReadsCount,
    "nosy_records": NosyRecords,
    "before": Before,
    "retired": Retired,
    "validated_dict": Annotated[dict[str, Any], AfterValidator(_total_by_order)],
}
"""Those whose `records` must be copied for every caller."""
