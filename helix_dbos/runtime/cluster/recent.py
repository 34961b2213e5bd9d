"""Sessions whose last turn ended here, kept so that their next turn needs no read."""

from helix_dbos.session.model import Session

_MAX_SESSIONS = 256
_MAX_BYTES = 16_000_000


class RecentSessions:
    """A cache that may be out of date. An entry's commit checks the version, and the entry reads again if it moved."""

    def __init__(self) -> None:
        self._sessions: dict[str, Session] = {}
        self._bytes = 0

    def take(self, session_id: str) -> Session | None:
        if (session := self._sessions.pop(session_id, None)) is not None:
            self._bytes -= session.size
        return session

    def put(self, session: Session) -> None:
        self.take(session.id)
        if session.size <= _MAX_BYTES and not session.delegated:
            self._sessions[session.id] = session
            self._bytes += session.size
        while len(self._sessions) > _MAX_SESSIONS or self._bytes > _MAX_BYTES:
            self.take(next(iter(self._sessions)))
