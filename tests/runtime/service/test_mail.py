import asyncio
from contextlib import aclosing
from datetime import UTC, datetime, timedelta

import psycopg
import pytest
from pydantic import BaseModel

from helix_dbos import (
    Agent,
    AgentAlreadyRunningError,
    File,
    Helix,
    Hooks,
    InvalidInputError,
    MailboxFullError,
    NotFoundError,
    ResultTimeoutError,
    RunStartRejectedError,
    StateSizeExceededError,
    StoreLimits,
)
from helix_dbos.history import history_problem
from helix_dbos.testing import Reply, ScriptedModel
from tests.support.agents import history
from tests.support.desks import Desk, said, settled, waiting
from tests.support.scripts import Team, ask, children, plan
from tests.support.waiting import eventually

DAY = timedelta(days=1)


@pytest.fixture
def desk():
    return Desk()


@pytest.fixture
async def helix(serve, desk):
    return await serve(desk.agent)


def send(helix, message, **options):
    return helix.send("desk", message, **{"session_id": "s", **options})


async def test_a_message_to_a_new_or_idle_session_has_started_a_turn_when_send_returns(helix, web):
    first = await send(web, "one", user_id="u", context={"plan": "pro"}, metadata={"a": 1})
    assert (await first.result()).text == "re: one"
    second = await send(web, "two", metadata={"b": 2})
    assert (await web.result("s")).text == "re: two"
    assert [(await sent.result()).text for sent in (first, second)] == ["re: one", "re: two"]
    assert [m.id for m in await history(web, "s")][::2] == [first.message_id, second.message_id]
    info = await web.session("s")
    assert (info.user_id, info.context, info.metadata) == ("u", {"plan": "pro"}, {"a": 1, "b": 2})


async def test_steers_join_before_the_next_request_and_cancel_no_tool(helix, web, desk):
    run = await desk.busy(helix)
    sent = [await send(web, text) for text in ("one", "two")]
    with pytest.raises(AgentAlreadyRunningError):
        await web.start("desk", "three", session_id="s")
    assert await waiting(web) == ["one", "two"]
    desk.gate.set()
    assert (await run.result()).text == "re: work, one, two"
    assert {(await one.result()).run_id for one in sent} == {run.run_id}
    assert (desk.worked, await waiting(web)) == (1, [])
    assert [c.text async for c in run.stream() if c.type == "message_added"] == ["one", "two"]


async def test_queued_messages_wait_for_the_turns_end_and_get_one_reply(helix, web, desk):
    await desk.busy(helix)
    for text, mode in (("one", "queue"), ("now", "steer"), ("two", "queue")):
        await send(web, text, mode=mode)
    desk.gate.set()
    assert await settled(web) == ["work", "now", "re: work, now", "one", "two", "re: one, two"]


@pytest.mark.parametrize(("doing", "status"), [("think", "completed"), ("fail", "failed")])
async def test_a_steer_that_the_run_ends_without_starts_the_next_turn(helix, web, desk, doing, status):
    run = await desk.busy(helix, doing)
    sent = await send(web, "late")
    desk.gate.set()
    assert (await run.result()).status == status
    result = await sent.result()
    assert result.run_id != run.run_id and result.text.endswith("late")


async def test_many_senders_at_once_are_each_read_once_and_in_their_order(helix, web):
    async def sender(name, through):
        return [await send(through, f"{name}{n}") for n in range(15)]

    sent = await asyncio.gather(*map(sender, "abcd", (helix, web, helix, web)))
    texts = [text for text in await settled(web) if not text.startswith("re:")]
    for name in "abcd":
        assert [text for text in texts if text[0] == name] == [f"{name}{n}" for n in range(15)]
    assert {(await one.result()).status for some in sent for one in some} == {"completed"}


@pytest.mark.parametrize("stop", ["interrupt", "abort"])
@pytest.mark.parametrize("next_verb", ["send", "start"])
async def test_a_stop_holds_waiting_mail_until_the_next_message(helix, web, desk, sql, stop, next_verb):
    run = await desk.busy(helix)
    await send(web, "one", mode="queue")
    await getattr(web, stop)("s")
    await run.result()
    assert [(mail.text, mail.held) for mail in await web.mailbox("s")] == [("one", True)]
    assert sql("SELECT mail_due_at FROM helix.agent_sessions") == [(None,)]
    await getattr(web, next_verb)("desk", "two", session_id="s")
    assert await settled(web) == ["work", "one", "two", "re: work, one, two"]


async def test_a_message_sent_after_a_stop_was_asked_for_is_not_held(serve, web, sql, desk):
    await web.start("desk", "work", session_id="s")
    sql("""UPDATE helix.agent_sessions SET stop = '["interrupt", null]'""")
    sent = await send(web, "instead")
    await serve(desk.agent)
    assert (await sent.result()).text == "re: work, instead"
    assert [run.status for run in await web.runs("s")] == ["interrupted", "completed"]


async def test_resume_releases_held_mail(helix, desk):
    run = await desk.busy(helix)
    await send(helix, "one")
    await helix.interrupt("s")
    await run.result()
    assert (await (await helix.resume("s")).result()).text == "re: work, one"


async def test_mail_waits_behind_a_pause_and_leaves_it_intact(helix, web):
    [call] = (await helix.run("desk", "pay", session_id="s")).pending
    sent = await send(web, "thanks!", author="ada")
    await web.append("s", "noted", role="assistant")
    assert (await web.snapshot("s")).pending == [call]
    assert [(m.text, m.author) for m in await web.mailbox("s")] == [("thanks!", "ada"), ("noted", None)]
    with pytest.raises(ResultTimeoutError, match="still in the mailbox"):
        await sent.result(timeout=0)
    answer = await web.approve("s", call.tool_call_id)
    assert (await sent.result()).run_id == answer.run_id
    assert [m.text for m in await history(web, "s")][2:5] == ["paid", "thanks!", "noted"]


async def test_a_repeated_key_returns_the_first_message_whether_it_waits_or_was_read(helix, web, desk):
    first, again = await asyncio.gather(*(send(h, "work", idempotency_key="k") for h in (helix, web)))
    await desk.began.wait()
    waits = await asyncio.gather(*(send(h, "more", idempotency_key="k2") for h in (helix, web) * 3))
    assert first == again and len(set(waits)) == 1
    with pytest.raises(InvalidInputError, match="different message"):
        await send(web, "other", idempotency_key="k")
    desk.gate.set()
    await first.result()
    assert await send(web, "more", idempotency_key="k2") == waits[0]
    assert await settled(web) == ["work", "more", "re: work, more"]


@pytest.mark.parametrize("exists", [False, True])
async def test_a_send_in_a_transaction_happens_if_and_only_if_that_commits(helix, web, url, exists):
    if exists:
        await helix.run("desk", "hello", session_id="s")
    async with await psycopg.AsyncConnection.connect(url) as connection:
        await send(web, "never", transaction=connection)
        await connection.rollback()
        await send(web, "one", transaction=connection)
        with pytest.raises(RunStartRejectedError):
            await web.send("other", "refused", session_id="s", transaction=connection)
        sent = await send(web, "two", transaction=connection)
        await connection.commit()
    assert (await sent.result()).text == "re: one, two"


async def test_withdraw_says_whether_the_message_still_waited(helix, web, desk):
    run = await desk.busy(helix)
    one, two = await send(web, "one"), await send(web, "two")
    both = await asyncio.gather(*(h.withdraw("s", message_id=one.message_id) for h in (helix, web)))
    assert sorted(both) == [False, True]
    with pytest.raises(NotFoundError, match="withdrawn"):
        await one.result()
    desk.gate.set()
    assert (await run.result()).text == "re: work, two"
    assert not await web.withdraw("s", message_id=two.message_id)
    with pytest.raises(NotFoundError):
        await web.withdraw("nobody", key="k")


async def test_a_message_withdrawn_while_its_commit_is_planned_stays_out(helix, web, desk, monkeypatch):
    from helix_dbos.runtime.features import steering

    async def due_mail(*arguments, read=steering.due_mail, **options):
        found = await read(*arguments, **options)
        await web.withdraw("s", key="one")
        return found

    monkeypatch.setattr(steering, "due_mail", due_mail)
    run = await desk.busy(helix)
    await send(web, "one", key="one")
    await send(web, "two")
    desk.gate.set()
    assert (await run.result()).text == "re: work, two"


async def test_a_timer_waits_as_rows_and_arrives_once_any_replica_is_up(web, serve, desk, sql):
    sent = await send(web, "wake", at=timedelta(seconds=0.2), user_id="u")
    [timer] = await web.mailbox("s")
    assert timer.at - timer.sent_at == timedelta(seconds=0.2)
    assert (await web.runs("s")).items == [] == sql("SELECT * FROM helix.workflow_status")
    await asyncio.gather(serve(desk.agent), serve(desk.agent))
    assert (await sent.result()).text == "re: wake"
    [run] = await web.runs("s")
    assert run.started_at >= timer.at and await said(web) == ["wake", "re: wake"]


async def test_the_same_key_replaces_a_timer_and_a_past_time_is_now(helix):
    await send(helix, "old", at=DAY, key="k")
    when = datetime.now(UTC) + 2 * DAY
    await send(helix, "new", at=when, key="k")
    assert [(mail.text, mail.at, mail.key) for mail in await helix.mailbox("s")] == [("new", when, "k")]
    sent = await send(helix, "overdue", at=datetime.min.replace(tzinfo=UTC), key="k")
    assert ((await sent.result()).text, await waiting(helix)) == ("re: overdue", [])


@pytest.mark.parametrize("verb", ["send", "start", "append"])
async def test_unless_message_is_withdrawn_by_a_message_but_not_by_a_timer(helix, verb):
    await send(helix, "nudge", at=DAY, unless_message=True)
    await send(helix, "renewal", at=DAY)
    await (await send(helix, "tick", at=timedelta())).result()
    assert await waiting(helix) == ["nudge", "renewal"]
    await (
        helix.append("s", "hi") if verb == "append" else getattr(helix, verb)("desk", "hi", session_id="s")
    )
    assert await waiting(helix) == ["renewal"]


async def test_a_stop_does_not_hold_a_timer_that_is_not_yet_due(helix, desk, sql):
    run = await desk.busy(helix)
    await send(helix, "later", at=DAY)
    await helix.interrupt("s")
    await run.result()
    [timer] = await helix.mailbox("s")
    assert not timer.held and sql("SELECT mail_due_at FROM helix.agent_sessions") == [(timer.at,)]


async def test_a_full_mailbox_and_a_101st_timer_are_refused_and_change_nothing(web, url):
    await web.start("desk", "hello", session_id="s")
    async with await psycopg.AsyncConnection.connect(url) as connection:
        for n in range(100):
            await send(web, "timer", at=DAY, key=str(n), unless_message=True, transaction=connection)
        with pytest.raises(MailboxFullError, match="100 timers"):
            await send(web, "timer", at=DAY, transaction=connection)
        await send(web, "replaced", at=DAY, key="7", transaction=connection)
        for _ in range(999):
            await send(web, "mail", transaction=connection)
    with pytest.raises(MailboxFullError, match="1000 messages"):
        await send(web, "one more")
    assert await waiting(web) == ["replaced", *["mail"] * 999]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"at": datetime(2030, 1, 1)}, "naive"),
        ({"at": 60}, "aware datetime or a timedelta"),
        ({"at": timedelta.max}, "100 years"),
        ({"mode": "now"}, "mode"),
        ({"unless_message": True}, "needs at="),
        ({"author": " "}, "author"),
        ({"session_id": None}, "session id"),
        ({"state": {}}, "no option 'state'"),
    ],
)
async def test_a_wrong_argument_is_named_and_nothing_is_written(web, options, cause):
    with pytest.raises(InvalidInputError, match=cause):
        await send(web, "hello", **options)
    assert (await web.sessions()).items == []


async def test_size_limits_apply_at_send_and_never_to_mail_that_was_accepted(serve, web, desk):
    strict = await serve(desk.agent, limits=StoreLimits(max_message_bytes=2000))
    for session_id in ("new", "s"):
        with pytest.raises(StateSizeExceededError):
            await send(strict, "x" * 3000, session_id=session_id)
        if session_id == "new":
            await desk.busy(strict)
    assert ([s.session_id for s in await web.sessions()], await waiting(web)) == (["s"], [])
    await send(web, "y" * 3000)
    await send(web, "think")
    desk.gate.set()
    await strict.result("s")
    assert "y" * 3000 in await said(web)


async def test_only_the_sessions_own_agent_and_user_can_send_and_never_to_a_sub_agent(serve, web):
    helix = await serve(Team().root)
    await helix.run("root", plan(ask("mid")), session_id="s", user_id="ada")
    [child] = await children(helix, "s")
    for agent, session_id, user in (("mid", "s", None), ("root", "s", "bo"), ("mid", child.session_id, None)):
        with pytest.raises(RunStartRejectedError):
            await web.send(agent, "hello", session_id=session_id, user_id=user)


async def test_mail_that_the_agent_cannot_take_fails_a_run_and_is_not_stranded(serve, web, desk):
    class Needy(BaseModel):
        needed: int

    await send(web, "later", at=timedelta(seconds=0.05))
    await serve(Desk(state_type=Needy).agent)
    [run] = await eventually(lambda: _ended(web))
    assert run.error.code == "state_run_start_rejected" and await said(web) == ["later"]


async def _ended(helix):
    return [run for run in await helix.runs("s") if run.ended_at]


async def test_a_fork_takes_no_mail_a_rewind_returns_none_and_delete_removes_it(helix, desk, sql):
    desk.gate.set()
    assert (await (await send(helix, "fail")).result()).status == "failed"
    timer = await send(helix, "later", at=DAY)
    await (await helix.retry("s")).result()
    assert (await said(helix), await waiting(helix)) == (["fail"], ["later"])
    fork = await helix.fork("s", (await helix.checkpoints("s")).items[0].id)
    assert await waiting(helix, fork) == []
    result = asyncio.create_task(timer.result())
    await helix.delete("s")
    with pytest.raises(NotFoundError):
        await result
    assert sql("SELECT * FROM helix.agent_mail") == []


async def test_authors_are_kept_apart_from_the_text_and_shown_to_the_model(helix, desk):
    await (await send(helix, "hi\0", author='ada "the" admin', user_id="team")).result()
    await (await send(helix, [File(media_type="image/png", data=b"1")], author="bo")).result()
    stored = [(m.author, m.text) for m in await history(helix, "s") if m.role == "user"]
    assert stored == [('ada "the" admin', "hi\0"), ("bo", "")]
    shown = [m.text for m in desk.model.requests[-1].messages if m.role == "user"]
    assert shown == ['[From "ada \\"the\\" admin"] hi\0', '[From "bo"]']


async def test_append_adds_to_an_idle_history_with_no_run(helix, web, desk):
    await helix.run("desk", "hello", session_id="s")
    ids = [
        await web.append("s", "I am a human", role="assistant", author="bo", idempotency_key="k")
        for _ in "12"
    ]
    last = (await history(web, "s"))[-1]
    assert ids == [last.id, last.id] and (last.role, last.author) == ("assistant", "bo")
    assert (len(desk.model.requests), len((await web.runs("s")).items)) == (1, 1)
    assert (await web.result("s")).text == "re: hello"
    with pytest.raises(NotFoundError):
        await web.append("nobody", "hello")


@pytest.mark.parametrize("role", ["user", "assistant"])
@pytest.mark.parametrize("state", ["empty", "busy", "interrupted", "failed"])
async def test_append_keeps_every_history_valid(helix, desk, state, role):
    if state == "empty":
        await send(helix, "later", at=DAY)
    else:
        run = await desk.busy(helix)
    if state in ("interrupted", "failed"):
        await (helix.interrupt if state == "interrupted" else helix.abort)("s")
        await run.result()
    await helix.append("s", "aside", role=role)
    assert ("aside" in await said(helix)) == (state != "busy")
    desk.gate.set()
    if state != "busy":
        verbs = {"interrupted": helix.resume, "failed": helix.retry}
        run = await (verbs[state]("s") if state in verbs else helix.resume("s", "hello"))
    assert (await run.result()).text.startswith("re:")
    assert history_problem(desk.model.requests[-1].messages) is None
    assert [m.text for m in desk.model.requests[-1].messages].count("aside") == 1


async def test_append_does_not_release_what_a_stop_has_held(helix, desk):
    run = await desk.busy(helix)
    await send(helix, "held")
    await helix.append("s", "before")
    await helix.interrupt("s")
    await run.result()
    await helix.append("s", "after")
    assert (await said(helix), await waiting(helix)) == (["work", "before", "after"], ["held"])


async def test_hooks_see_mail_and_tools_get_its_context(serve):
    seen = []
    desk = Desk(hooks=Hooks(on_message=lambda e: seen.append((e.message.text, dict(e.context)))))
    helix = await serve(desk.agent)
    await desk.busy(helix)
    await send(helix, "one", context={"plan": "pro"})
    desk.gate.set()
    await settled(helix)
    assert ("work", {}) in seen and ("one", {"plan": "pro"}) in seen


async def test_a_reader_follows_a_session_from_one_run_into_the_next(helix, web):
    await send(web, "later", at=DAY)
    seen = []
    async with aclosing(web.stream("s", follow=True)) as chunks:
        reading = asyncio.ensure_future(anext(chunks))
        await send(web, "one")
        seen.append(await reading)
        async for chunk in chunks:
            seen.append(chunk)
            if chunk.type == "run_ended":
                if sum(c.type == "run_ended" for c in seen) == 2:
                    break
                await send(web, "two")
    told = [
        c.text if c.type == "message_added" else c.status
        for c in seen
        if c.type in ("message_added", "run_ended")
    ]
    assert told == ["one", "completed", "two", "completed"]
    assert [c.sequence for c in seen if c.type != "run_ended"] == list(range(1, len(seen) - 1))


async def test_a_session_with_a_timer_is_not_pruned(helix):
    await helix.run("desk", "hello", session_id="done")
    await send(helix, "later", at=DAY)
    assert (await helix._runtime.retention.prune(timedelta())).sessions == 1
    assert await waiting(helix) == ["later"]


def test_blocking_code_sends_in_its_own_transaction(url):
    agent = Agent("echo", model=ScriptedModel(lambda messages: Reply(messages[-1].text)))
    with Helix(url, agents=[agent]).blocking() as helix, psycopg.connect(url) as connection:
        sent = helix.send(agent, "hello", session_id="s", transaction=connection)
        assert helix.signal("k", transaction=connection)
        connection.commit()
        assert sent.result().text == "hello"
        helix.send(agent, "later", session_id="s", at=DAY, key="k")
        assert [mail.key for mail in helix.mailbox("s")] == ["k"] and helix.withdraw("s", key="k")
