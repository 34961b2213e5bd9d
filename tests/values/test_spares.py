"""Reusing a large field's copy saves work, and changes no state, patch or error."""

import copy
import random
import weakref
from datetime import date

import pytest
from pydantic import BaseModel, field_validator, model_validator

from helix_dbos import InvalidInputError
from helix_dbos.values.json import dumps
from helix_dbos.values.patches import apply, fold
from helix_dbos.values.spares import Spares
from helix_dbos.values.state import StateDraft, normalize, state_shape
from tests.values.large_states import (
    COPYING,
    RECORDS,
    REUSING,
    Model,
    Record,
    WholeCopy,
    normalized_whole,
    parts,
    put,
    stored_state,
)


class Caller:
    """Makes random use of drafts. Two with one seed do the same things."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.kept = []

    def act(self, draft):
        pick, state = self.random.choice, draft.value
        records = parts(state)["records"]
        record = pick(records)
        tags, sizes = parts(record)["tags"], parts(record)["sizes"]
        harmless = [lambda: None, lambda: put(state, "count", pick(range(20)))]
        others = [
            lambda: put(state, "count", pick([-1, "3", 2.0, None])),
            lambda: put(state, "text", pick(["short", "u" * 9000])),
            lambda: put(state, "records", list(records)),
            lambda: put(record, "id", pick([-1, 1, True, "5", 40])),
            lambda: put(record, "price", pick([1, 1.0, True, 2.5, object])),
            lambda: put(record, "day", pick([date(2026, 1, 1), "never"])),
            lambda: put(record, "_mark", 9) if isinstance(record, BaseModel) else None,
            lambda: tags.append(pick(["b", 7])),
            lambda: parts(pick(records))["tags"].append(tags.pop()) if tags else None,
            lambda: sizes.update({pick([True, 1.0, 2]): sizes.popitem()[1]}),
            lambda: records.append(copy.deepcopy(record)),
            lambda: records.append(record),
            lambda: records.insert(0, records.pop()),
            lambda: records.pop() if len(records) > 8 else None,
            lambda: draft.replace(copy.copy(state)),
            lambda: draft.replace(dict(parts(state))),
            lambda: self.kept.append(pick([state, records, record, tags, sizes])),
        ]
        pick(pick([harmless, harmless, others]))()

    def meddle(self):
        """Change what an earlier call kept a reference to."""
        if self.kept and self.random.random() < 0.5:
            kept = self.kept.pop()
            if isinstance(kept, list | dict):
                kept.clear()
            else:
                put(kept, "id" if hasattr(kept, "id") else "count", 999)


def attempt(work, *arguments):
    try:
        return work(*arguments)
    except (InvalidInputError, ValueError, LookupError) as error:
        return type(error).__name__, str(error)


def described(value):
    """All that code could notice about a value: types, order, and what is never stored."""
    if isinstance(value, BaseModel):
        return type(value), described(vars(value)), value._mark if isinstance(value, Record) else None
    if isinstance(value, list):
        return [described(item) for item in value]
    if isinstance(value, dict):
        return [(repr(key), described(item)) for key, item in value.items()]
    return value if type(value) is str else repr(value)


def play(seed, draft_of, normalized):
    """Yield all that the calls of 30 random steps see and write, and each state that comes of it."""
    caller, stored = Caller(seed), normalized(stored_state())
    for _ in range(30):
        drafts, patches = [], []
        for _ in range(caller.random.choice([1, 1, 1, 2, 3])):
            drafts.append(draft_of(stored))
            yield described(drafts[-1].value)
            caller.meddle()
            yield attempt(caller.act, drafts[-1])
        while drafts:
            if caller.random.random() < 0.15:
                drafts.pop()  # The call failed.
                continue
            yield repr(patch := attempt(drafts.pop().writes))
            patches += [patch] if isinstance(patch, list) else []
        folded = fold(stored, patches, [])
        folded = attempt(normalized, folded) if len(patches) > 1 else folded
        stored = folded if isinstance(folded, dict) else stored
        yield dumps(folded)


@pytest.mark.parametrize("name", REUSING | COPYING)
def test_random_calls_see_write_and_fail_exactly_as_with_whole_copies(name, monkeypatch):
    shape, served, take = state_shape((REUSING | COPYING)[name], "The state"), [], Spares.take

    def counted_take(*arguments):
        served.extend(copies := take(*arguments))
        return copies

    monkeypatch.setattr(Spares, "take", counted_take)
    for seed in range(8):
        spares = Spares()
        quick = play(
            seed,
            lambda stored, spares=spares: StateDraft(shape, stored, spares),
            lambda stored, spares=spares: normalize(shape, stored, spares),
        )
        whole = play(
            seed, lambda stored: WholeCopy(shape, stored), lambda stored: normalized_whole(shape, stored)
        )
        for number, (got, expected) in enumerate(zip(quick, whole, strict=True)):
            assert got == expected, f"seed {seed}, event {number}"
    assert served.count("records") > 20 if name in REUSING else "records" not in served


def count_up(shape, stored, spares):
    draft = StateDraft(shape, stored, spares)
    draft.value.count += 1
    return apply(stored, draft.writes())


def test_an_unchanged_field_is_validated_once_and_the_whole_state_every_time():
    validated = []

    class Counted(Model):
        @field_validator("records")
        @classmethod
        def field(cls, records):
            validated.append("field")
            return records

        @model_validator(mode="after")
        def whole(self):
            validated.append(len(self.records))
            return self

    shape, stored, spares = state_shape(Counted, "The state"), stored_state(), Spares()
    for _ in range(10):
        stored = count_up(shape, stored, spares)
    assert stored == stored_state() | {"count": 10}
    assert validated == ["field", *[RECORDS] * 20]


def test_what_a_validator_drops_while_a_call_reads_is_not_that_calls_write():
    expired = set()

    class Expiring(Model):
        @model_validator(mode="after")
        def drop_expired(self):
            self.records[:] = [record for record in self.records if record.id not in expired]
            return self

    shape, spares = state_shape(Expiring, "The state"), Spares()
    stored = count_up(shape, stored_state(), spares)
    expired.add(0)
    draft = StateDraft(shape, stored, spares)
    assert (len(draft.value.records), draft.writes()) == (RECORDS - 1, [])


def test_a_number_that_reading_makes_a_float_is_not_a_write():
    shape, stored, spares = state_shape(Model, "The state"), stored_state(), Spares()
    stored["records"][0]["price"] = 1
    for draft in (StateDraft(shape, stored, spares), WholeCopy(shape, stored)):
        draft.value.records[1].note = "edited"
        assert draft.writes() == [{"op": "replace", "path": "/records/1/note", "value": "edited"}]


@pytest.mark.parametrize("keep", [lambda record: lambda: record, weakref.ref])
def test_a_record_that_one_call_kept_is_not_given_to_the_next(keep):
    shape, stored, spares = state_shape(Model, "The state"), stored_state(), Spares()
    kept = keep(StateDraft(shape, stored, spares).value.records[3])
    later = StateDraft(shape, stored, spares)
    assert isinstance(later.value.records[3], Record)
    assert later.value.records[3] is not kept()
