"""Messages that reach a chat during a run: through `on_busy`, and from the app."""

import asyncio
from datetime import timedelta

import pytest

from helix_dbos import InvalidInputError, ProviderError, StaleStateError
from helix_dbos.server.chat import streams
from helix_dbos.testing import Reply
from tests.server.chat.desk import (
    APPROVED,
    answering,
    assert_refused,
    calls,
    chunks_of,
    error_in,
    output,
    text_of,
    user,
)
from tests.server.chat.pages import said
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")
either_mode = pytest.mark.parametrize("mode", ["queue", "steer"])


@pytest.fixture(params=["keeps up", "lags"])
def either_pace(request, desk, monkeypatch):
    """A stream that meets mail reads the history again. One that lags does so only after the run has ended."""
    read_turns = streams.read_turns

    async def read_late(*args):
        await desk.helix.result(desk.id)
        return await read_turns(*args)

    if request.param == "lags":
        monkeypatch.setattr(streams, "read_turns", read_late)


def statuses(history):
    return [message.get("metadata", {}).get("status") for message in history]


def summary(response):
    """The id that a page ends up with for a reply, its text and its status."""
    chunks = chunks_of(response)
    ids = [chunk["messageId"] for chunk in chunks if chunk["type"] == "start"]
    return ids[-1], text_of(chunks), chunks[-1]["messageMetadata"]["status"]


def summaries(history):
    replies = [message for message in history if "status" in message.get("metadata", {})]
    return list(zip([reply["id"] for reply in replies], said(replies), statuses(replies), strict=True))


async def test_on_busy_must_be_one_of_its_three_values(desk):
    with pytest.raises(InvalidInputError, match="on_busy must be"):
        desk.helix.asgi(allow_unauthenticated=True, on_busy="wait")


async def test_by_default_a_message_during_a_run_is_refused_and_not_kept(desk):
    first = await desk.lingering()
    assert_refused(await desk.post(user("Also", "u2")), 409, "state_already_running")
    desk.gate.set()
    await first
    assert said(await desk.history()) == ["Go", "Wait. Done."]


@pytest.mark.parametrize(("mode", "reply"), [("queue", "Wait. Done."), ("steer", "Wait. ")])
@pytest.mark.usefixtures("either_pace")
async def test_each_request_streams_the_reply_that_the_history_gives_its_message(desk, mode, reply):
    first = await desk.lingering(mode)
    second = await desk.mailed(user("Also", "u2"), agent=mode)
    assert said(await desk.history()) == ["Go"]
    desk.gate.set()

    streamed = [summary(await first), summary(await second)]
    history = await desk.history()
    assert said(history) == ["Go", reply, "Also", "Re: Also"]
    assert [(message["id"], message["metadata"]) for message in history[::2]] == [
        ("u1", {"author": "customer"}),
        ("u2", {"author": "customer"}),
    ]
    assert streamed == summaries(history) == [summary(await desk.replay(id)) for id in ("u1", "u2")]
    assert statuses(history[1::2]) == ["completed", "completed"]


@either_mode
@pytest.mark.usefixtures("either_pace")
async def test_messages_of_two_people_that_wait_together_share_one_reply(desk, mode):
    desk.allow = lambda access: True
    first = await desk.lingering(mode)
    ada = await desk.mailed(user("One", "u2"), agent=mode, user="ada")
    bo = await desk.mailed(user("Two", "u3"), agent=mode, user="bo")
    desk.gate.set()
    await first

    assert summary(await ada) == summary(await bo) == summaries(history := await desk.history())[1]
    assert said(history[2:]) == ["One", "Two", "Re: Two"]
    assert [message["metadata"] for message in history[2:4]] == [{"author": "ada"}, {"author": "bo"}]
    assert (await desk.helix.session(desk.id)).user_id == "customer"


@either_mode
async def test_callers_that_open_a_chat_at_once_are_all_answered_and_a_repeat_is_stored_once(desk, mode):
    messages = [user(f"m{at}", f"u{at}") for at in range(3)]
    responses = await asyncio.gather(*(desk.post(message, agent=mode) for message in messages * 2))

    history = await desk.history()
    assert sorted(message["id"] for message in history if message["role"] == "user") == ["u0", "u1", "u2"]
    assert {summary(response) for response in responses} == set(summaries(history))
    assert [summary(response) for response in responses[:3]] == [summary(one) for one in responses[3:]]


async def test_another_user_cannot_mail_a_chat_or_wait_for_its_mail(desk):
    first = await desk.lingering()
    second = await desk.mailed(user("Also", "u2"), agent="queue")
    assert (await desk.post(user("Mine", "u3"), agent="queue", user="other")).status_code == 404
    replay = await desk.http.get(f"/queue/chat/{desk.id}/stream?replay=u2", headers={"x-user": "other"})
    assert replay.status_code == 404
    assert [mail.text for mail in await desk.helix.mailbox(desk.id)] == ["Also"]

    desk.allow = lambda access: False  # The right to read is asked for again after the wait.
    desk.gate.set()
    await first
    assert [chunk["type"] for chunk in chunks_of(await second)] == ["error", "finish"]


async def test_a_waiting_message_can_be_repeated_and_resumed_but_not_edited(desk):
    first = await desk.lingering()
    second = await desk.mailed(user("Also", "u2"), agent="queue")
    for edit in (user("Else", "u2"), user("Else", "u3")):
        refused = await desk.post(edit, agent="queue", messageId="u2")
        assert "cannot be edited" in assert_refused(refused, 409, StaleStateError.code)
    assert_refused(await desk.post(user("Og"), agent="queue", messageId="u1"), 409, "state_already_running")

    body = {"id": desk.id, "messages": [user("Also", "u2")]}
    async with (
        desk.http.stream("POST", "/queue/chat", json=body) as repeated,
        desk.http.stream("GET", f"/queue/chat/{desk.id}/stream?replay=u2") as resumed,
    ):
        desk.gate.set()
        await asyncio.gather(first, repeated.aread(), resumed.aread())
    assert summary(repeated) == summary(resumed) == summary(await second)
    assert said(await desk.history()) == ["Go", "Wait. Done.", "Also", "Re: Also"]


async def test_a_steer_can_be_edited_once_it_is_read_and_one_that_an_edit_removed_stays_removed(desk):
    first = await desk.lingering()
    second = await desk.mailed(user("Also", "u2"), agent="steer")
    desk.gate.set()
    await asyncio.gather(first, second)

    await desk.post(user("Else", "u2"), agent="steer", messageId="u2")
    history = await desk.history()
    assert (said(history), statuses(history[1::2])) == (
        ["Go", "Wait. ", "Else", "Re: Else"],
        ["completed"] * 2,
    )

    await desk.post(user("Anew"), agent="steer", messageId="u1")
    assert "removed" in error_in(chunks_of(await desk.post(user("Also", "u2"), agent="steer")))["error"]
    assert await desk.stored() == ["Anew", "Re: Anew"]


async def test_a_regeneration_keeps_the_author_and_an_edit_is_its_editors(desk):
    desk.allow = lambda access: True
    await desk.post(user("Hi"), agent="queue")
    again = {"id": desk.id, "trigger": "regenerate-message"}
    await desk.http.post("/queue/chat", json=again, headers={"x-user": "ada"})
    assert (await desk.history())[0]["metadata"] == {"author": "customer"}
    await desk.post(user("Hello"), agent="queue", user="ada", messageId="u1")
    assert (await desk.history())[0]["metadata"] == {"author": "ada"}
    assert len((await desk.helix.runs(desk.id)).items) == 3


async def test_a_withdrawn_message_ends_its_request_with_an_error(desk):
    first = await desk.lingering()
    second = await desk.mailed(user("Also", "u2"), agent="queue")
    assert await desk.helix.withdraw(desk.id, message_id="u2")
    assert "withdrawn" in error_in(chunks_of(await second))["error"]
    desk.gate.set()
    await first


@pytest.mark.parametrize("route", ["desk", "queue"])
@pytest.mark.usefixtures("either_pace")
async def test_a_stop_ends_a_waiting_request_and_its_message_goes_in_with_the_next(desk, route):
    first = await desk.lingering()
    second = await desk.mailed(user("Also", "u2"), agent="queue")
    await desk.stop()
    assert error_in(chunks_of(await second))["code"] == "state_run_start_rejected"

    streamed = [summary(await first), summary(await desk.post(user("Next", "u3"), agent=route))]
    history = await desk.history()
    assert (said(history), streamed) == (["Go", "Wait. ", "Also", "Next", "Re: Next"], summaries(history))


@pytest.mark.usefixtures("either_pace")
async def test_a_reply_that_is_taken_up_gives_way_to_held_mail_and_stays_stopped(desk):
    first = await desk.lingering()
    second = await desk.mailed(user("Also", "u2"), agent="steer")
    await desk.stop()
    await asyncio.gather(first, second)

    _, reply = await desk.history()
    assert summary(await desk.post(reply)) == (reply["id"], "", "interrupted")
    assert summary(await desk.replay("u2"))[1:] == ("Re: Also", "completed")
    assert statuses(await desk.history()) == [None, "interrupted", None, "completed"]


async def test_a_message_that_waits_when_the_run_fails_is_answered(desk):
    async def fails():
        desk.ran["model"] += 1
        await desk.gate.wait()
        raise ProviderError("No.", code="provider_rejected")
        yield

    desk.scripts["Go"] = [fails]
    first = asyncio.create_task(desk.post(user("Go"), agent="queue"))
    await eventually(lambda: desk.ran["model"])
    second = await desk.mailed(user("Also", "u2"), agent="queue")
    desk.gate.set()

    assert error_in(chunks_of(await first))["code"] == "provider_rejected"
    assert summary(await second)[1] == "Re: Also"
    assert statuses(await desk.history()) == [None, "failed", None, "completed"]


@pytest.mark.parametrize(("mode", "rest"), [("queue", "Refunded."), ("steer", "")])
async def test_mail_waits_behind_an_approval_that_comes_after_it(desk, mode, rest):
    async def asks():
        desk.ran["model"] += 1
        await desk.gate.wait()
        yield calls("refund")

    desk.scripts["Go"] = [asks, Reply("Refunded.")]
    first = asyncio.create_task(desk.post(user("Go"), agent=mode))
    await eventually(lambda: desk.ran["model"])
    second = await desk.mailed(user("Thanks", "u2"), agent=mode)
    desk.gate.set()

    answered = await desk.post(answering(chunks_of(await first), APPROVED), agent=mode)
    assert [summary(answered), summary(await second)] == summaries(history := await desk.history())
    assert (said(history), desk.ran["refund"]) == (["Go", rest, "Thanks", "Re: Thanks"], 1)


@either_mode
async def test_a_message_to_a_chat_that_waits_for_a_person_is_left_to_on_pending(desk, mode):
    desk.scripts["Go"] = [calls("refund")]
    await desk.post(user("Go"), agent=mode)
    assert summary(await desk.post(user("Never mind", "u2"), agent=mode))[1] == "Re: Never mind"
    assert (statuses((await desk.history())[1::2]), desk.ran["refund"]) == (["interrupted", "completed"], 0)


async def test_a_call_that_waits_for_a_signal_takes_no_answer_and_mail_waits_behind_it(desk):
    desk.scripts["Go"] = [calls("ship"), Reply("Shipped.")]
    assert summary(await desk.post(user("Go"), agent="queue"))[2] == "paused"
    _, reply = await desk.history()
    [_, call] = reply["parts"]
    assert (call["state"], call["providerExecuted"]) == ("input-available", True)
    forged = reply | {"parts": [call | output("sent") | {"providerExecuted": False}]}
    assert "waits for a signal" in assert_refused(await desk.post(forged), 400, "validation_error")

    second = await desk.mailed(user("Well?", "u2"), agent="queue")
    await desk.helix.signal(desk.id, "sent")
    await second
    assert said(await desk.history()) == ["Go", "Shipped.", "Well?", "Re: Well?"]


async def test_appended_messages_stand_alone_in_the_history(desk):
    await desk.post(user("one"))
    note = await desk.helix.append(desk.id, "Noted.", role="user", author="ada")
    await desk.helix.append(desk.id, "I am on it.", role="assistant", author="bo")
    assert (await desk.replay(note)).status_code == 204
    await desk.post(user("two", "u2"))

    history = await desk.history()
    assert said(history) == ["one", "Re: one", "Noted.", "I am on it.", "two", "Re: two"]
    assert [(message["role"], message["metadata"]) for message in history[2:4]] == [
        ("user", {"author": "ada", "appended": True}),
        ("assistant", {"author": "bo", "appended": True}),
    ]
    assert statuses(history) == [None, "completed", None, None, None, "completed"]


@pytest.mark.parametrize("route", ["desk", "queue"])
async def test_a_chat_that_a_timer_created_is_empty_and_takes_a_first_message(desk, route):
    await desk.helix.send("desk", "Later", session_id=desk.id, user_id="customer", at=timedelta(days=1))
    assert (await desk.history(), (await desk.replay("")).status_code) == ([], 204)
    await desk.stop()
    regenerate = await desk.http.post(f"/{route}/chat", json={"id": desk.id, "trigger": "regenerate-message"})
    assert regenerate.status_code == 404
    assert (await desk.post({"id": "r", "role": "assistant", "parts": []}, agent=route)).status_code == 409

    assert summary(await desk.post(user("Hi"), agent=route)) == summaries(history := await desk.history())[0]
    assert said(history) == ["Hi", "Re: Hi"]
