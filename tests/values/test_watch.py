"""A watch notices any change to a value, and any reference into it, on this Python's reference counts."""

from collections import deque
from dataclasses import dataclass

import pytest
from pydantic import BaseModel, PrivateAttr

from helix_dbos.values.watch import Watch


class Model(BaseModel, extra="allow"):
    items: list[int]
    _notes: list[str] = PrivateAttr(default_factory=list)


@dataclass
class Data:
    items: list[int]


@dataclass(slots=True)
class Slots:
    items: list[int]


def watched():
    return Watch.of(
        {
            "model": Model(items=[1], more=[1]),
            "data": Data([1]),
            "slots": Slots([1]),
            "lists": [[1, 2], [3], ()],
            "tuple": ([1], 2),
            "set": {1},
            "numbered": {1: "one"},
        }
    )


PARTS = {
    "top": lambda value: value,
    "view": lambda value: value.keys(),
    "iterator": lambda value: iter(value["lists"]),
    "method": lambda value: value["lists"][1].append,
    "model": lambda value: value["model"],
    "model_field": lambda value: value["model"].items,
    "model_vars": lambda value: vars(value["model"]),
    "model_extra": lambda value: value["model"].more,
    "model_private": lambda value: value["model"]._notes,
    "model_fields_set": lambda value: value["model"].model_fields_set,
    "data": lambda value: value["data"],
    "data_field": lambda value: value["data"].items,
    "data_vars": lambda value: vars(value["data"]),
    "slots": lambda value: value["slots"],
    "slots_field": lambda value: value["slots"].items,
    "tuple": lambda value: value["tuple"],
    "in_tuple": lambda value: value["tuple"][0],
    "set": lambda value: value["set"],
}


@pytest.mark.parametrize("part", PARTS)
def test_one_reference_to_any_part_is_noticed_until_it_is_dropped(part):
    watch = watched()
    assert watch.unshared()
    kept = PARTS[part](watch.value)
    assert not watch.unshared()
    del kept
    assert watch.unshared() and watch.unchanged()


def test_a_part_that_only_a_running_function_refers_to_is_noticed():
    watch = watched()
    assert not (lambda part: watch.unshared())(watch.value["lists"][0])
    assert [watch.unshared() for _ in watch.value["lists"][1]] == [False]


CHANGES = {
    "equal_float": lambda value: value["lists"][0].__setitem__(0, 1.0),
    "equal_bool": lambda value: value["model"].items.__setitem__(0, True),
    "equal_key": lambda value: value["numbered"].update({True: value["numbered"].pop(1)}),
    "equal_member": lambda value: value["set"].add(float(value["set"].pop())),
    "moved_to_neighbour": lambda value: value["lists"][1].insert(0, value["lists"][0].pop()),
    "renamed_key": lambda value: value.update(other=value.pop("numbered")),
    "reordered_keys": lambda value: value.update(model=value.pop("model")),
    "private": lambda value: value["model"]._notes.append("x"),
    "extra": lambda value: setattr(value["model"], "other", 1),
    "data_field": lambda value: setattr(value["data"], "items", [1]),
    "new_attribute": lambda value: setattr(value["data"], "other", 1),
    "slot": lambda value: setattr(value["slots"], "items", [1]),
    "deleted_slot": lambda value: delattr(value["slots"], "items"),
    "in_tuple": lambda value: value["tuple"][0].clear(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_is_noticed(change):
    watch = watched()
    assert watch.unchanged()
    CHANGES[change](watch.value)
    assert not watch.unchanged()


@pytest.mark.parametrize("value", [[deque()], [bytearray()], [object()], [[]] * 2, {object(): 1}])
def test_unknown_objects_and_shared_parts_cannot_be_watched(value):
    assert Watch.of(value) is None
