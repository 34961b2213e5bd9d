"""RFC 6902 patches on JSON state: making them, applying them, and folding parallel ones.

Nothing here changes its input, and results share every part that did not change.
"""

import json
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from helix_dbos.values.json import Json, JsonObject

Patch: TypeAlias = list[JsonObject]

_MISSING: Any = object()


def diff(before: Json, after: Json) -> Patch:
    """Return the operations that turn `before` into `after`. Items added to a list's end are appends."""
    return list(_changes(before, after, ""))


def _changes(before: Json, after: Json, path: str) -> Iterator[JsonObject]:
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before:
            if key not in after:
                yield {"op": "remove", "path": _child(path, key)}
        for key, value in after.items():
            if key not in before:
                yield {"op": "add", "path": _child(path, key), "value": value}
            elif not same(before[key], value):
                yield from _changes(before[key], value, _child(path, key))
    elif isinstance(before, list) and isinstance(after, list) and _grew_in_place(before, after):
        for index, (old, new) in enumerate(zip(before, after, strict=False)):
            if not same(old, new):
                yield from _changes(old, new, f"{path}/{index}")
        for value in after[len(before) :]:
            yield {"op": "add", "path": f"{path}/-", "value": value}
    elif not same(before, after):
        yield {"op": "replace", "path": path, "value": after}


def same(left: Json, right: Json) -> bool:
    """Equality that tells `1` from `1.0` and `True`."""
    if left is right:
        return True
    if type(left) is not type(right) or left != right:
        return False
    if isinstance(left, dict):
        return all(same(value, right[key]) for key, value in left.items())
    return not isinstance(left, list) or all(map(same, left, right))


def _grew_in_place(before: list[Json], after: list[Json]) -> bool:
    """Whether each old item kept its index, so that an index still means the same item."""
    if len(after) < len(before):
        return False
    changed = _changed(before, after)
    if not changed or len(changed) + len(after) - len(before) == 1:
        return True  # Only appends, or one edit: no item has anywhere to have moved to.
    arrived = [after[index] for index in changed] + after[len(before) :]
    return {_identity(before[index]) for index in changed}.isdisjoint(map(_identity, arrived))


def _changed(before: list[Json], after: list[Json]) -> set[int]:
    return {index for index, (old, new) in enumerate(zip(before, after, strict=False)) if old != new}


def _identity(item: Json) -> str:
    return json.dumps(item, sort_keys=True)


def _child(path: str, key: str) -> str:
    return f"{path}/{key.replace('~', '~0').replace('/', '~1')}"


def _keys(path: str) -> list[str]:
    return [key.replace("~1", "/").replace("~0", "~") for key in path.split("/")[1:]]


def changed_keys(patch: Iterable[JsonObject]) -> list[str]:
    """The top-level keys that a patch touches, in order."""
    return list(dict.fromkeys(key for operation in patch for key in _keys(operation["path"])[:1]))


def apply(state: Json, patch: Iterable[JsonObject]) -> Json:
    """Return `state` with a patch from `diff` applied. Raises `LookupError` or `TypeError` if it does not fit."""
    root: Any = [state]
    owned = {id(root): root}  # Containers already copied, so a long patch copies each one once.
    for operation in patch:
        parent: Any = root
        slot: Any = 0
        for key in _keys(operation["path"]):
            node = parent[slot]
            if id(node) not in owned:
                node = parent[slot] = dict(node) if isinstance(node, dict) else [*node]
                owned[id(node)] = node
            parent, slot = node, int(key) if isinstance(node, list) and key.isdigit() else key
        if operation["op"] == "remove":
            del parent[slot]
        elif slot == "-" and isinstance(parent, list):
            parent.append(operation["value"])
        else:
            parent[slot] = operation["value"]
    return root[0]


def fold(state: Json, patches: Sequence[Patch], conflicts: list[str]) -> Json:
    """Combine patches that were each made against `state`, in order.

    Appends all survive and different keys merge. Where two set one value, the later wins and its
    path is added to `conflicts`, once. Two patches that set the same new value conflict too: each may be an
    `n += 1`, and then one is lost.
    """
    folded = state
    found: list[str] = []
    for patch in patches:
        folded = _merge(state, folded, apply(state, patch), "", found)
    conflicts.extend(dict.fromkeys(found))
    return folded


def _merge(base: Json, earlier: Json, later: Json, path: str, conflicts: list[str]) -> Json:
    if later is base:
        return earlier
    if earlier is base:
        return later
    if isinstance(earlier, dict) and isinstance(later, dict):
        old = base if isinstance(base, dict) else {}
        merged = dict(earlier)
        # Not the keys that only earlier calls added, of which there may be thousands.
        for key in old | later:
            if (was := old.get(key, _MISSING)) is not (second := later.get(key, _MISSING)):
                merged[key] = _merge(was, earlier.get(key, _MISSING), second, _child(path, key), conflicts)
                if merged[key] is _MISSING:
                    del merged[key]
        return merged
    if isinstance(earlier, list) and isinstance(later, list):
        return _merge_lists(base if isinstance(base, list) else [], earlier, later, path, conflicts)
    if _loses_a_write(base, earlier, later):
        conflicts.append(path)
    return later


def _loses_a_write(base: Json, earlier: Json, later: Json) -> bool:
    """Whether keeping only `later` may lose a write. Nothing is lost if both only removed the value."""
    return not same(earlier, later) or not (later is _MISSING or same(base, later))


def _merge_lists(
    base: list[Json], earlier: list[Json], later: list[Json], path: str, conflicts: list[str]
) -> list[Json]:
    size = len(base)
    unmoved = [side for side in (earlier, later) if _grew_in_place(base, side)]
    apart = min(len(earlier), len(later)) >= size and not _changed(base, earlier) & _changed(base, later)
    if len(unmoved) == 2 or apart:
        kept = [
            _merge_item(base[at], earlier[at], later[at], f"{path}/{at}", conflicts) for at in range(size)
        ]
        return kept + earlier[size:] + later[size:]
    # Indexes no longer name items, as when a set has grown, so go by what each call took out and put in.
    taken, taken_later = _without(base, earlier), _without(base, later)
    if shared := _without(taken, _without(taken, taken_later)):
        added = _without(earlier, base) + _without(later, base)
        trimmed = not unmoved and max(len(taken), len(taken_later)) < size  # Neither replaced it or the list.
        if trimmed and not any(_are_versions_of(old, new) for old in shared for new in added):
            return _merge_lists(_without(base, shared), earlier, later, path, conflicts)
        if added or not same(earlier, later):
            conflicts.append(path)
        return later
    for side in unmoved:  # Its edits follow their items to wherever the other call moved them.
        edits = [(base[at], side[at]) for at in sorted(_changed(base, side))]
        base = _swapped(base, edits)
        earlier, later = (other if other is side else _swapped(other, edits) for other in (earlier, later))
        taken, taken_later = _without(base, earlier), _without(base, later)
    later_chose_an_order = not _without(later, base) and not same(later[:size], base)
    if later_chose_an_order or same(earlier[:size], base):
        return _without(later, taken) + _without(earlier, base)
    return _without(earlier, taken_later) + _without(later, base)


def _merge_item(base: Json, earlier: Json, later: Json, path: str, conflicts: list[str]) -> Json:
    """Two changes at one index merge only if something shows that both still mean the same item."""
    both_changed = base is not earlier and base is not later
    if isinstance(base, dict) and both_changed and not _are_versions_of(base, earlier, later):
        conflicts += [path] if _loses_a_write(base, earlier, later) else []
        return later
    return _merge(base, earlier, later, path, conflicts)


def _are_versions_of(old: Json, *versions: Json) -> bool:
    """Whether `versions` are all edits of the object `old`.

    They are if they all keep one of its identifying values, which are its texts and integers, or if it has none.
    """
    if not all(isinstance(item, dict) for item in (old, *versions)):
        return False
    marks = [key for key, value in old.items() if type(value) in (str, int) and (value or key == "id")]
    return not marks or any(all(new.get(key) == old[key] for new in versions) for key in marks)


def _swapped(items: list[Json], pairs: Iterable[tuple[Json, Json]]) -> list[Json]:
    """`items`, with one occurrence of each pair's first replaced by its second."""
    waiting: defaultdict[str, deque[Json]] = defaultdict(deque)
    for old, new in pairs:
        waiting[_identity(old)].append(new)
    return [found.popleft() if (found := waiting.get(_identity(item))) else item for item in items]


def _without(items: list[Json], unwanted: list[Json]) -> list[Json]:
    """`items`, less one occurrence of each of `unwanted`."""
    counts = Counter(map(_identity, unwanted))
    kept = []
    for item in items:
        counts[text := _identity(item)] -= 1
        if counts[text] < 0:
            kept.append(item)
    return kept


def overlay(stored: Json, known: Json) -> Json:
    """Return `known`, plus whatever keys of `stored` it lacks at any depth."""
    if stored is known:
        return known
    if isinstance(stored, dict) and isinstance(known, dict):
        return stored | {key: overlay(stored.get(key), value) for key, value in known.items()}
    if isinstance(stored, list) and isinstance(known, list) and len(stored) == len(known):
        return [
            overlay(old, new) if _agree(old, new) else new for old, new in zip(stored, known, strict=True)
        ]
    return known


def apply_beneath(stored: Json, seen: Json, patch: Patch) -> Json:
    """Apply a patch that was made against `seen`, a view of `stored` without the keys that its type has lost.

    Those keys stay, also on the items that a replaced list still has.
    """
    whole = overlay(stored, seen)

    def restored(operation: JsonObject) -> JsonObject:
        if operation["op"] == "replace" and isinstance(items := operation["value"], list):
            old, full = (_at(state, operation["path"]) for state in (seen, whole))
            if isinstance(old, list):
                return operation | {"value": _swapped(items, zip(old, full, strict=True))}
        return operation

    return apply(whole, map(restored, patch))


def _at(state: Json, path: str) -> Json:
    for key in _keys(path):
        state = state[int(key) if isinstance(state, list) else key]
    return state


def _agree(old: Json, new: Json) -> bool:
    """Whether two items at one index are the same item. A validator may have sorted their list."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return True
    return all(
        old[key] == new[key] for key in old.keys() & new.keys() if not isinstance(new[key], dict | list)
    )
