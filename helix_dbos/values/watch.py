"""Telling whether anyone has changed a Python value, or still refers to a part of it.

A `Watch` lists every container, model and dataclass in the value, and what each of them holds. To find a change,
it reads them all again and compares by identity. To find a reference from outside, it compares each object's
reference count with the references that it knows of. Both run over flat lists at C speed, which costs far less
than copying the value or converting it to JSON.
"""

import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from itertools import chain
from operator import attrgetter, is_
from pathlib import PurePath
from typing import Any, NamedTuple
from uuid import UUID

from pydantic import AnyUrl, BaseModel

_IMMUTABLE = {type(None), bool, int, float, str, bytes, date, datetime, time, timedelta, Decimal, UUID}
_EMPTY_TUPLE = ()  # There is only one, which everyone refers to.

_Group = list[Any]
"""Objects of one class, at one depth of the value."""
_Reader = Callable[[_Group], Iterable[Any]]


class _Reading(NamedTuple):
    """What a reader found in a group when the watch began."""

    read: _Reader
    group: _Group
    found: list[Any]


class Watch:
    """Remembers every object in `value` and what it holds. Make one with `Watch.of`."""

    def __init__(self, value: Any) -> None:
        self._top = [value]
        self._groups: list[_Group] = []
        self._contents: list[_Reading] = []
        self._outlines: list[_Reading] = []

    @staticmethod
    def of(value: Any) -> "Watch | None":
        """`None` unless the value is a tree of containers, models and dataclasses, with immutable leaves."""
        watch, seen = Watch(value), set[int]()
        levels = [watch._top]
        while levels:
            for group in _groups_in(levels.pop()):
                expected = len(seen) + len(group)
                seen.update(map(id, group))
                if len(seen) < expected or (readers := _readers(group)) is None:
                    return None
                try:
                    contents, outlines = (
                        [_Reading(read, group, list(read(group))) for read in some] for some in readers
                    )
                except AttributeError:  # A slot that was never set.
                    return None
                watch._groups.append(group)
                watch._contents += contents
                watch._outlines += outlines
                levels += [reading.found for reading in contents]
        return watch

    @property
    def value(self) -> Any:
        return self._top[0]

    def unchanged(self) -> bool:
        """Whether every object holds the very objects that it held, in the same order."""
        try:
            return all(list(read(group)) == found for read, group, found in self._outlines) and all(
                all(map(is_, read(group), found)) for read, group, found in self._contents
            )
        except (AttributeError, RuntimeError):  # A slot was deleted, or a thread is changing it now.
            return False

    def unshared(self) -> bool:
        """Whether nobody else refers to any part of it. The answer holds only if it is then found `unchanged`.

        A reference can lead only downwards, and parents are counted first, so no thread can slip past the count.
        """
        return all(
            _most_references(group) <= _OWN_REFERENCES + (group[0] is not self.value)
            and not any(map(weakref.getweakrefcount, group))
            for group in self._groups
        )


def _most_references(group: _Group) -> int:
    return max(map(sys.getrefcount, group))


_OWN_REFERENCES = _most_references([[]]) + 1
"""The top object's count: its group's reference and the watch's. Any other object also has its parent's.

It is measured, because Python's versions differ in how many references the counting itself adds.
"""


def _groups_in(items: list[Any]) -> Iterable[_Group]:
    """The items that can be changed, or can hold something that can, by class."""
    kinds = {
        kind for kind in set(map(type, items)) - _IMMUTABLE if not issubclass(kind, Enum | PurePath | AnyUrl)
    }
    groups = defaultdict(list)
    for item in items if kinds else ():
        if type(item) in kinds and item is not _EMPTY_TUPLE:
            groups[type(item)].append(item)
    return groups.values()


def _readers(group: _Group) -> tuple[list[_Reader], list[_Reader]] | None:
    """How to read a group's contents, and its outline: sizes, classes and text keys. `None` for other classes.

    Contents are compared by identity, since `1 == 1.0 == True`. An outline need only be equal, which is quicker.
    """
    kind, items = type(group[0]), chain.from_iterable
    if kind is dict:
        text_keys = set(map(type, items(group))) <= {str}
        return ([_values], [_sizes, items]) if text_keys else ([_values, items], [_sizes])
    if kind in (list, tuple, set, frozenset):
        return [items], [_sizes]
    if (issubclass(kind, BaseModel) or is_dataclass(kind)) and not issubclass(kind, dict | list | set):
        names = {name for base in kind.__mro__ for name in vars(base).get("__slots__", ())} - {"__weakref__"}
        return list(map(_attribute, names | {"__dict__"} if kind.__dictoffset__ else names)), [_classes]
    return None


def _values(group: _Group) -> Iterable[Any]:
    return chain.from_iterable(map(dict.values, group))


def _sizes(group: _Group) -> Iterable[int]:
    return map(len, group)


def _classes(group: _Group) -> Iterable[type]:
    return map(type, group)


def _attribute(name: str) -> _Reader:
    return lambda group: map(attrgetter(name), group)
