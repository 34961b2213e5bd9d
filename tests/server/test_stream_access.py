"""A stream's reader is authenticated and authorised again for as long as they read."""

import asyncio
import uuid
from contextlib import asynccontextmanager

import pytest
from starlette.exceptions import HTTPException

from helix_dbos import Helix
from helix_dbos.store.database import Database
from tests.server.desk import desk, released, site_of
from tests.support.waiting import PATIENCE, eventually

CUT_SHORT = "transport_stream_drop"


class Login:
    """An app's callbacks, whose verdicts a test can change."""

    def __init__(self):
        self.user = "u1"
        self.actions = {"start", "read"}
        self.checks = 0

    async def authenticate(self, request):
        self.checks += 1
        if isinstance(self.user, Exception):
            raise self.user
        return self.user

    async def authorize(self, access):
        return access.action in self.actions

    async def passes_more_checks(self):
        """A check begins only once the one before it has let the reader stay."""
        wanted = self.checks + 2
        await eventually(lambda: self.checks >= wanted)


@asynccontextmanager
async def reading(helix, route, login, **options):
    """Open a stream on a reply that is half written. Yields functions to finish that reply, and to read the rest."""
    session_id = str(uuid.uuid4())
    text = f"wait {session_id}"
    async with site_of(helix.asgi(authenticate=login.authenticate, heartbeat=0.02, **options)) as site:
        if route == "/chat":
            message = {"id": "m1", "role": "user", "parts": [{"type": "text", "text": text}]}
            opened = site.http.stream("POST", route, json={"id": session_id, "messages": [message]})
        else:
            await helix.start(desk, text, session_id=session_id, user_id="u1")
            opened = site.http.stream("GET", route.replace("ID", session_id))
        async with opened as response:
            lines = response.aiter_lines()
            while "first" not in await anext(lines):
                pass

            async def rest():
                async with asyncio.timeout(PATIENCE):
                    return "".join([line async for line in lines])

            yield released[session_id].set, rest
    released[session_id].set()


@pytest.mark.asyncio(loop_scope="module")
class TestWhileTheDatabaseIsThere:
    @pytest.mark.parametrize(
        "route", ["/sse?sessionId=ID", "/sse?sessionId=ID&follow=true", "/chat", "/chat/ID/stream"]
    )
    async def test_signing_out_ends_every_kind_of_stream(self, helix, route):
        login = Login()
        async with reading(helix, route, login) as (_, rest):
            await login.passes_more_checks()
            login.user = None
            assert CUT_SHORT in await rest()

    @pytest.mark.parametrize("verdict", ["u2", HTTPException(302), ValueError("The token has expired.")])
    async def test_any_other_verdict_than_the_same_user_ends_it(self, helix, verdict):
        login = Login()
        async with reading(helix, "/sse?sessionId=ID", login) as (_, rest):
            login.user = verdict
            assert CUT_SHORT in await rest()

    @pytest.mark.parametrize("route", ["/sse?sessionId=ID", "/chat"])
    async def test_losing_the_right_ends_it(self, helix, route):
        login = Login()
        async with reading(helix, route, login, authorize=login.authorize) as (_, rest):
            login.actions = set()
            assert CUT_SHORT in await rest()

    @pytest.mark.parametrize("left", ["start", "read"])
    async def test_a_chats_reply_goes_on_for_one_who_may_still_send_or_still_read(self, helix, left):
        login = Login()
        async with reading(helix, "/chat", login, authorize=login.authorize) as (finish, rest):
            login.actions = {left}
            await login.passes_more_checks()
            finish()
            assert "second" in await rest()

    async def test_the_default_rule_is_checked_without_reading_the_session(self, helix, monkeypatch):
        login, reads, execute = Login(), [], Database.execute

        async def counted(self, statement, parameters):
            reads.append("brief" in parameters)
            return await execute(self, statement, parameters)

        monkeypatch.setattr(Database, "execute", counted)
        async with reading(helix, "/sse?sessionId=ID", login):
            assert any(reads)
            reads.clear()
            await login.passes_more_checks()
            assert not any(reads)


async def test_an_outage_ends_no_stream_but_a_refusal_during_one_does(url, proxy, serve):
    await serve(desk)
    login = Login()
    async with (
        Helix(proxy.url, agents=[desk], worker=False) as web,
        reading(web, "/sse?sessionId=ID", login, authorize=login.authorize) as (_, rest),
    ):
        web._service.reads.db._pool.timeout = 0.1  # Or each check would wait five seconds for a connection.
        proxy.refuse()
        proxy.cut_all()
        await login.passes_more_checks()
        login.user = OSError("The app's own table of logins is away too.")
        await login.passes_more_checks()
        login.user, login.actions = "u1", set()
        assert CUT_SHORT in await rest()
        proxy.restore()
