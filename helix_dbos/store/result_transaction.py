"""The transaction behind `on_result`'s `ctx.db`, whose writes commit with the record of the delivery."""

from contextlib import suppress
from typing import Any

from sqlalchemy import Connection, event, exc
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session, SessionTransaction

from helix_dbos.errors import InvalidInputError, SetupError
from helix_dbos.store import results
from helix_dbos.store.app_transaction import AppTransaction
from helix_dbos.store.database import Database
from helix_dbos.store.results import Attempt
from helix_dbos.store.tool_transaction import SQL, driver_deadline


class ResultTransaction:
    """It takes a connection only if the handler uses it, since most handlers just call another service."""

    def __init__(self, db: Database, session: AsyncSession, attempt: Attempt, tag: str) -> None:
        self.session = session
        self._db = db
        self._attempt = attempt
        self._tag = f"helix-dbos {tag}"
        self._ours = False
        self._driver: object = None
        self._ended_early = False
        event.listen(session.sync_session, "after_begin", self._begun)
        event.listen(session.sync_session, "before_commit", self._refuse_commit)
        event.listen(session.sync_session, "after_transaction_end", self._ended)

    def _begun(self, session: Session, transaction: SessionTransaction, connection: Connection) -> None:
        if getattr(connection.connection.dbapi_connection, "autocommit", False):
            raise SetupError(
                "session_factory gives autocommit sessions; on_result's ctx.db needs a transaction."
            )
        self._driver = connection.connection.driver_connection
        if self._attempt.number > 1:
            connection.execute(SQL["end_earlier_try"], {"tag": self._tag})
        connection.execute(SQL["tag"], {"tag": self._tag})

    def _refuse_commit(self, session: Session) -> None:
        if not (self._ours or session.in_nested_transaction()):
            raise InvalidInputError(
                "Do not commit ctx.db: it commits once on_result has returned. Use flush()."
            )

    def _ended(self, session: Any, transaction: SessionTransaction) -> None:
        self._ended_early |= transaction.parent is None

    async def commit(self) -> None:
        """Record the delivery with the handler's writes. If another attempt has, these are dropped."""
        if self._ended_early:
            raise InvalidInputError(
                "ctx.db was closed or rolled back, so on_result's writes are gone. Use it without `async with`, "
                "and use begin_nested() to undo only a part."
            )
        if not self.session.in_transaction():
            await results.settle(self._db, self._attempt)
            return
        await self.session.flush()
        with driver_deadline(self._driver, self._db.timeout):
            await self.session.execute(SQL["limit_idling"])
            if await results.settle(AppTransaction(self._db, self.session), self._attempt):
                self._ours = True
                await self.session.commit()

    async def close(self) -> None:
        with suppress(exc.SQLAlchemyError, OSError), driver_deadline(self._driver, self._db.timeout):
            await self.session.close()
