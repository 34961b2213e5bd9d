"""Typed copies of a state's large fields, kept so that a step need not make them again.

Making 10,000 models from JSON costs far more than a step. So when a caller has finished with its copy of such a
field, and has left it as it was, the next caller gets that same copy.
"""

from dataclasses import dataclass

from helix_dbos.values.json import Json, JsonObject
from helix_dbos.values.shapes import Shape
from helix_dbos.values.watch import Watch

Copies = dict[str, Watch]
"""For some fields of a state, a watched value whose stored form is what the state has there."""


@dataclass(frozen=True, slots=True)
class _Spare:
    shape: Shape
    stored: Json
    watch: Watch

    def serves(self, shape: Shape, stored: Json) -> bool:
        same = self.shape is shape and self.stored is stored
        return same and self.watch.unshared() and self.watch.unchanged()


class Spares:
    """The latest copy of each large field, for one run.

    A copy goes to another caller only if it is unchanged, and nobody refers to any part of it. It is then as
    private as a new one.
    """

    def __init__(self) -> None:
        self._spares: dict[str, _Spare] = {}

    def take(self, shape: Shape, stored: JsonObject) -> Copies:
        """The copies that can serve this state. They leave here, so that two threads never get the same one."""
        return {
            name: spare.watch
            for name in list(self._spares)
            if (spare := self._spares.pop(name, None)) and spare.serves(shape, stored.get(name))
        }

    def keep(self, shape: Shape, stored: JsonObject, copies: Copies) -> None:
        """Keep copies for later callers. Whoever is to use one now must already hold its value."""
        self._spares.update({name: _Spare(shape, stored[name], watch) for name, watch in copies.items()})

    def clear(self) -> None:
        self._spares.clear()
