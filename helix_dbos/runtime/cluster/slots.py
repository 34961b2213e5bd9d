"""The slots that bound how many root runs a worker holds."""

from collections import Counter
from collections.abc import Hashable


class Slots:
    """One user gets at most `share` of them, so that an eighth is left for others however long their runs hang."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.share = size - size // 8
        self.by_user: Counter[str] = Counter()
        self._users: dict[Hashable, str | None] = {}

    @property
    def free(self) -> int:
        return self.size - len(self._users)

    def take(self, holder: Hashable, user_id: str | None) -> bool:
        if not self.free or (user_id is not None and self.by_user[user_id] >= self.share):
            return False
        self._users[holder] = user_id
        if user_id is not None:
            self.by_user[user_id] += 1
        return True

    def give_back(self, holder: Hashable) -> None:
        if (user_id := self._users.pop(holder, None)) is not None:
            self.by_user[user_id] -= 1
            if not self.by_user[user_id]:
                del self.by_user[user_id]
