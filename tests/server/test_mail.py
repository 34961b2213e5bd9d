import asyncio
from contextlib import aclosing
from datetime import UTC, datetime, timedelta

import pytest

from helix_dbos import (
    HelixError,
    InvalidInputError,
    MailboxFullError,
    NotFoundError,
    RemoteEntryOutcomeUnknownError,
    ResultTimeoutError,
    RunStartRejectedError,
)
from helix_dbos.testing import CuttingProxy
from tests.server.desk import authenticate, released, site_of, visiting
from tests.server.routes import SEND, SUBMIT, WITHDRAW, refusal
from tests.support.serving import ServerProcess

pytestmark = pytest.mark.asyncio(loop_scope="module")
DAY = timedelta(days=1)


async def written(helix, sid):
    return [(m.author, m.text) for m in await helix.messages(sid) if m.role == "user"]


async def until_run_ends(chunks):
    seen = []
    async for chunk in chunks:
        seen.append(chunk)
        if chunk.type == "run_ended":
            break
    return seen


async def test_a_send_creates_the_session_for_its_author(site, helix, sid):
    sent = await site.client.send("desk", "hello", session_id=sid, metadata={"topic": "tea"})
    assert await sent.result() == await helix.result(sid)
    await SEND.send(site, sid, author="the-board", metadata={"topic": "other"})
    await (await site.client.send("desk", "last", session_id=sid, mode="queue")).result()
    assert await written(helix, sid) == [("u1", "hello"), ("u1", "again"), ("u1", "last")]
    session = await helix.session(sid)
    assert (session.user_id, session.metadata) == ("u1", {"topic": "tea"})


async def test_a_busy_session_keeps_mail_until_it_is_read_or_withdrawn(site, helix, sid):
    client = site.client
    await client.start("desk", f"wait {sid}", session_id=sid)
    kept, dropped = [await client.send("desk", text, session_id=sid, mode="queue") for text in "ab"]
    await client.send("desk", "later", session_id=sid, at=DAY, key="k", unless_message=True)
    await client.send("desk", "then", session_id=sid, at=datetime(2090, 1, 1, tzinfo=UTC))
    page = await client.mailbox(sid, limit=3)
    assert page == await helix.mailbox(sid, limit=3)
    assert [mail.at.year for mail in await client.mailbox(sid, cursor=page.next_cursor)] == [2090]
    for timeout in (0, 0.05):
        with pytest.raises(ResultTimeoutError, match="still in the mailbox"):
            await kept.result(timeout)

    assert await client.withdraw(sid, message_id=dropped.message_id)
    assert [await client.withdraw(sid, key="k") for _ in range(2)] == [True, False]
    with pytest.raises(NotFoundError, match="withdrawn"):
        await dropped.result()
    released[sid].set()
    assert (await kept.result()).text == 'You said: [From "u1"] a'


async def test_first_messages_that_race_through_two_replicas_all_go_in_once(site, helix, database_url, sid):
    environment = {"HELIX_DATABASE_URL": database_url}
    async with (
        ServerProcess("tests.server.desk:replica", factory=True, env=environment) as replica,
        visiting(replica.url) as other,
    ):
        sent = await asyncio.gather(
            *(
                where.client.send("desk", text, session_id=sid, idempotency_key=text)
                for text in "abcd"
                for where in (site, other)
            )
        )
        assert [one.message_id for one in sent[::2]] == [one.message_id for one in sent[1::2]]
        assert {(await one.result()).status for one in sent} == {"completed"}
    assert sorted(await written(helix, sid)) == [("u1", text) for text in "abcd"]


async def test_of_two_users_who_race_to_create_a_session_one_is_kept_out(site, helix, sid):
    for session_id in (f"{sid}-{n}" for n in range(8)):
        replies = await asyncio.gather(
            *(SEND.send(site, session_id, headers={"x-user": user}) for user in ("u1", "u2"))
        )
        assert sorted(reply.status_code for reply in replies) == [200, 404]
        await helix.result(session_id)
        assert await written(helix, session_id) == [((await helix.session(session_id)).user_id, "again")]


async def test_a_guest_writes_under_their_own_name_and_keys_and_changes_no_context(helix, sid):
    async with site_of(helix.asgi(authenticate=authenticate, authorize=lambda access: True)) as site:
        for user in ("u1", "u2", "u2"):
            sent = await site.client_at(user=user).send("desk", "hi", session_id=sid, idempotency_key="1")
            await sent.result()
    assert await written(helix, sid) == [("u1", "hi"), ("u2", "hi")]
    session = await helix.session(sid)
    assert (session.user_id, session.context) == ("u1", {"tenant": "tenant-of-u1"})


async def test_an_approver_reads_the_mail_behind_the_call_and_no_more(helix, sid):
    def authorize(access):
        return access.principal.user_id == "u1" or access.action == "answer"

    async with site_of(helix.asgi(authenticate=authenticate, authorize=authorize)) as site:
        manager = site.client_at(user="manager")
        await site.client.run("desk", "refund", session_id=sid)
        sent = await site.client.send("desk", "Never mind.", session_id=sid)
        assert [mail.text for mail in await manager.mailbox(sid)] == ["Never mind."]
        assert (await WITHDRAW.send(site, sid, headers={"x-user": "manager"})).status_code == 404
        await manager.deny(sid, "call_0_0")
        await sent.result()
        with pytest.raises(NotFoundError):
            await manager.mailbox(sid)


async def test_a_send_whose_reply_is_lost_is_repeated_under_one_key(site, helix, sid):
    with CuttingProxy(site.url) as link:
        fault = link.drop_reply(b"POST /send", times=2)
        await (await site.client_at(link.url).send("desk", "one", session_id=sid)).result()
        link.drop_reply(b"POST /send", times=None)
        with pytest.raises(RemoteEntryOutcomeUnknownError, match="idempotency_key='two'"):
            await site.client_at(link.url, max_retries=1).send(
                "desk", "two", session_id=sid, idempotency_key="two"
            )
    await (await site.client.send("desk", "two", session_id=sid, idempotency_key="two")).result()
    assert (fault.fired, await written(helix, sid)) == (2, [("u1", "one"), ("u1", "two")])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"mode": "append"}, "mode"),
        ({"at": "2030-01-01T09:00"}, "with a zone"),
        ({"at": 7}, "with a zone"),
        ({"at": "9999-12-31T23:59:59-23:00"}, "100 years"),
        ({"at": "2030-01-01T09:00Z", "afterSeconds": 1}, "at most one"),
        ({"afterSeconds": -1}, "afterSeconds"),
        ({"afterSeconds": 1e13}, "100 years"),
        ({"afterSeconds": 1e300}, "afterSeconds"),
        ({"unlessMessage": True}, "timer"),
        ({"key": ""}, "key"),
        ({"message": " "}, "message"),
    ],
    ids=str,
)
async def test_a_bad_send_names_its_cause_and_writes_nothing(site, helix, sid, fields, cause):
    response = await SEND.send(site, sid, **fields)
    assert refusal(response, sid) == (400, "validation_error") and cause in response.text
    with pytest.raises(NotFoundError):
        await helix.session(sid)


async def test_the_client_raises_the_refusals_that_helix_does(site, helix, sid):
    with pytest.raises(InvalidInputError, match="naive"):
        await site.client.send("desk", "hi", session_id=sid, at=datetime(2030, 1, 1))
    for _ in range(100):
        await helix.send("desk", "later", session_id=sid, user_id="u1", at=DAY)
    with pytest.raises(MailboxFullError, match="100"):
        await site.client.send("desk", "one more", session_id=sid, at=DAY)
    await site.client.run("desk", "delegate", session_id=sid)
    [child] = await helix.sessions(parent_session_id=sid)
    with pytest.raises(RunStartRejectedError):
        await site.client.send("desk", "hi", session_id=child.session_id)


async def test_a_signal_is_neither_named_nor_answered_over_http(site, helix, sid):
    [call] = (await site.client.run("desk", "ship", session_id=sid)).pending
    assert (call.kind, call.signal_key) == ("signal", None)
    for path in ("/status", "/snapshot", "/sse", "/messages"):
        assert "secret" not in (await site.http.get(path, params={"sessionId": sid, "full": True})).text
    forged = await SUBMIT.send(site, sid, approved=None, result="forged")
    assert refusal(forged, sid) == (400, "validation_error")
    assert (await helix.session(sid)).status == "paused"


async def test_a_reader_follows_from_run_to_run_across_cut_connections(site, helix, sid):
    await site.client.send("desk", "later", session_id=sid, at=DAY)
    with CuttingProxy(site.url) as link:
        async with (
            aclosing(site.client_at(link.url).stream(sid, follow=True)) as remote,
            aclosing(helix.stream(sid, follow=True)) as local,
        ):
            for text, status in [("note", "completed"), ("fail", "failed"), ("refund", "paused")]:
                reading = asyncio.gather(until_run_ends(remote), until_run_ends(local))
                await asyncio.sleep(0.2)
                sent = await helix.send("desk", text, session_id=sid)
                theirs, ours = await reading
                assert theirs == ours
                assert (theirs[-1].status, theirs[-1].run_id) == (status, (await sent.result()).run_id)
                link.cut_all()


async def test_a_follower_sees_each_run_since_its_cursor_and_the_stop_of_a_paused_one(site, helix, sid):
    await site.client.run("desk", "hello", session_id=sid)
    cursor = (await helix.snapshot(sid)).stream_sequence
    for text in ("one", "fail", "refund"):
        await (await helix.send("desk", text, session_id=sid)).result()
    async with (
        aclosing(site.client.stream(sid, from_sequence=cursor, follow=True)) as remote,
        aclosing(helix.stream(sid, from_sequence=cursor, follow=True)) as local,
    ):
        for chunks in (remote, local):
            assert [(await until_run_ends(chunks))[-1].status for _ in range(3)] == [
                "completed",
                "failed",
                "paused",
            ]
        await helix.interrupt(sid)
        for chunks in (remote, local):
            *closing, ended = await until_run_ends(chunks)
            assert ([chunk.type for chunk in closing], ended.status) == (
                ["tool_end", "step_committed"],
                "interrupted",
            )


async def test_a_follower_who_loses_access_gets_no_later_run(helix, sid):
    readers = {"u2"}
    await helix.run("desk", "hello", session_id=sid, user_id="u1")
    app = helix.asgi(authenticate=authenticate, authorize=lambda access: access.principal.user_id in readers)
    async with site_of(app) as site, aclosing(site.client_at(user="u2").stream(sid, follow=True)) as chunks:
        await until_run_ends(chunks)
        readers.clear()
        await helix.run("desk", "private", session_id=sid)
        with pytest.raises(HelixError) as raised:
            await anext(chunks)
    assert isinstance(raised.value, NotFoundError)
