"""Whom an export or an erasure is about."""

from dataclasses import dataclass

from helix_dbos.errors import InvalidInputError
from helix_dbos.values.json import JsonObject, check_session_id, optional_id


@dataclass(frozen=True, slots=True)
class Subject:
    """A session, or else a user, or else a tenant. The wider ids say whose the narrowest has to be."""

    session_id: str | None
    user_id: str | None
    tenant_id: str | None

    @staticmethod
    def of(session_id: object, user_id: object, tenant_id: object) -> "Subject":
        if session_id is None and user_id is None and tenant_id is None:
            raise InvalidInputError("Name the subject: give a session_id, a user_id or a tenant_id.")
        return Subject(
            None if session_id is None else check_session_id(session_id),
            optional_id(user_id, "The user id"),
            optional_id(tenant_id, "The tenant id"),
        )

    @property
    def user(self) -> str | None:
        """The user's id, if the subject is a user and not only one session of theirs."""
        return self.user_id if self.session_id is None else None

    def to_json(self) -> JsonObject:
        return {"sessionId": self.session_id, "userId": self.user_id, "tenantId": self.tenant_id}
