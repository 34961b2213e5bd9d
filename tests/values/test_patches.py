import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helix_dbos.values.patches import apply, changed_keys, diff, fold, overlay

keys = st.sampled_from(["a", "b", "-", "0", "a/b", "~1", ""])
values = st.recursive(
    st.sampled_from([None, True, False, 0, 1, 1.0, "x", "y"]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(keys, inner, max_size=4),
    max_leaves=12,
)
states = st.dictionaries(keys, values, max_size=4)


def exact(value):
    return json.dumps(value, sort_keys=True)


def folded(base, *results):
    conflicts = []
    return fold(base, [diff(base, result) for result in results], conflicts), conflicts


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(states, states)
def test_a_diff_applied_gives_the_new_state_and_changes_neither(before, after):
    kept = copy.deepcopy([before, after])
    assert exact(apply(before, diff(before, after))) == exact(after)
    assert exact([before, after]) == exact(kept)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(states, states)
def test_a_call_that_writes_nothing_does_not_disturb_one_that_does(base, written):
    for results in ([written, base], [base, written]):
        state, conflicts = folded(base, *results)
        assert (exact(state), conflicts) == (exact(written), [])


def test_an_append_is_stored_as_the_new_item_alone():
    patch = diff({"log": ["old"] * 100}, {"log": ["old"] * 100 + ["new"]})
    assert patch == [{"op": "add", "path": "/log/-", "value": "new"}]
    assert changed_keys(patch) == ["log"]


@pytest.mark.parametrize(
    ("base", "first", "second", "expected"),
    [
        ({"c": [0]}, {"c": [0, 1]}, {"c": [0, 2]}, {"c": [0, 1, 2]}),
        ({"c": []}, {"c": [1]}, {"c": [1]}, {"c": [1, 1]}),
        ({}, {"c": [1]}, {"c": [2]}, {"c": [1, 2]}),
        ({"d": {}}, {"d": {"a": 1}}, {"d": {"b": 2}}, {"d": {"a": 1, "b": 2}}),
        ({"a": 1, "b": 1}, {"b": 1}, {"a": 1, "b": 2}, {"b": 2}),
        ({"c": [1, 2]}, {"c": [1, 2, 3]}, {"c": [2]}, {"c": [2, 3]}),
        ({"c": [1, 2]}, {"c": [2]}, {"c": [1, 2, 3]}, {"c": [2, 3]}),
        (
            {"c": [{"id": 7}]},
            {"c": [{"id": 7, "x": 1}]},
            {"c": [{"id": 7, "y": 2}]},
            {"c": [{"id": 7, "x": 1, "y": 2}]},
        ),
        ({"set": ["m"]}, {"set": ["a", "m"]}, {"set": ["b", "m"]}, {"set": ["a", "m", "b"]}),
        ({"c": [1, 2, 3]}, {"c": [2, 3]}, {"c": [1, 2]}, {"c": [2]}),
        ({"c": [1, 2, 3]}, {"c": [2, 3, 8]}, {"c": [1, 3, 9]}, {"c": [3, 8, 9]}),
        ({"c": [1, 2]}, {"c": [2, 8]}, {"c": [2, 9]}, {"c": [2, 8, 9]}),
        ({"c": [0, 1, 0]}, {"c": [1, 2, 0]}, {"c": [0, 1, 5]}, {"c": [1, 2, 5]}),
        ({"c": ["a", "b"]}, {"c": ["h", "a", "b"]}, {"c": ["a!", "b"]}, {"c": ["h", "a!", "b"]}),
        (
            {"c": [{"id": 1}, {"id": 2}]},
            {"c": [{"id": 2}, {"id": 3}]},
            {"c": [{"id": 1}, {"id": 2, "done": True}]},
            {"c": [{"id": 2, "done": True}, {"id": 3}]},
        ),
        *(
            (
                {"c": [item]},
                {"c": [item | {"x": 1}]},
                {"c": [item | {"y": 2}]},
                {"c": [item | {"x": 1, "y": 2}]},
            )
            for item in ({"id": 0}, {"open": True})
        ),
    ],
)
def test_parallel_appends_all_survive_and_different_keys_merge(base, first, second, expected):
    assert folded(base, first, second) == (expected, [])


@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(st.data())
def test_calls_that_touch_different_items_of_a_list_lose_and_double_none(data):
    base = [{"id": number} for number in range(data.draw(st.integers(0, 6)))]
    # Each item is left alone, or is removed or edited by one of three calls.
    fates = [data.draw(st.tuples(st.integers(0, 3), st.sampled_from(["remove", "edit"]))) for _ in base]
    added = [[{"id": f"{call}.{n}"} for n in range(data.draw(st.integers(0, 2)))] for call in range(3)]

    def after(calls):
        fated = [
            (item, fate if call in calls else None) for item, (call, fate) in zip(base, fates, strict=True)
        ]
        kept = [item | {"done": True} if fate else item for item, fate in fated if fate != "remove"]
        return kept + [item for call in calls for item in added[call]]

    state, conflicts = folded({"c": base}, *({"c": after([call])} for call in range(3)))
    assert (sorted(map(exact, state["c"])), conflicts) == (sorted(map(exact, after([0, 1, 2]))), [])


def test_on_one_value_the_later_call_wins_and_the_key_is_named():
    assert folded({"d": {"n": 0}}, {"d": {"n": 1}}, {"d": {"n": 2}}) == ({"d": {"n": 2}}, ["/d/n"])
    assert folded({"c": [1, 2]}, {"c": [5]}, {"c": [6]}) == ({"c": [6]}, ["/c"])


@pytest.mark.parametrize(
    ("base", "written", "named"),
    [
        ({"n": 0}, {"n": 1}, ["/n"]),
        ({}, {"n": 1}, ["/n"]),
        ({"c": [0, 0]}, {"c": [0, 1]}, ["/c/1"]),
        ({"c": [{"id": 7, "n": 0}]}, {"c": [{"id": 7, "n": 1}]}, ["/c/0/n"]),
        ({"n": 0, "m": 0}, {"m": 0}, []),
    ],
)
def test_calls_that_set_one_value_alike_are_named_too_since_each_may_have_added_one(base, written, named):
    assert folded(base, written, written, written) == (written, named)


def test_an_edit_by_index_never_lands_on_an_item_that_another_call_moved_there():
    base = {"c": [{"id": "a"}, {"id": "b"}]}
    edited = {"c": [{"id": "a", "paid": True}, {"id": "b"}]}
    assert folded(base, {"c": [{"id": "b"}, {"id": "a"}]}, edited) == ({"c": edited["c"][::-1]}, [])
    assert folded(base, {"c": [{"id": "new"}, {"id": "b"}]}, edited) == (edited, ["/c/0"])
    assert folded(base, {"c": [{"id": "b"}]}, edited) == (edited, ["/c"])


def test_an_overlay_keeps_unknown_keys_at_any_depth():
    stored = {"old": 1, "items": [{"sku": "a", "old": 2}]}
    known = {"items": [{"sku": "a", "new": 0}], "new": None}
    assert overlay(stored, known) == {"old": 1, "items": [{"sku": "a", "old": 2, "new": 0}], "new": None}
