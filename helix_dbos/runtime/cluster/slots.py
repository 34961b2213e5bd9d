"""The slots that bound how many root runs a worker holds."""

from collections import Counter
from collections.abc import Hashable


class Slots:
    """One tenant or user gets at most `share`, so an eighth is left for others however long their runs hang."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.share = size - size // 8
        self.by_lane: Counter[str] = Counter()
        self._lanes: dict[Hashable, str | None] = {}

    @property
    def free(self) -> int:
        return self.size - len(self._lanes)

    def take(self, holder: Hashable, lane: str | None) -> bool:
        if not self.free or (lane is not None and self.by_lane[lane] >= self.share):
            return False
        self._lanes[holder] = lane
        if lane is not None:
            self.by_lane[lane] += 1
        return True

    def give_back(self, holder: Hashable) -> None:
        if (lane := self._lanes.pop(holder, None)) is not None:
            self.by_lane[lane] -= 1
            if not self.by_lane[lane]:
                del self.by_lane[lane]
