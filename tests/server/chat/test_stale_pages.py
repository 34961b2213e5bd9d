"""A page that names its last message acts on nothing that it has not seen."""

import asyncio

import pytest

from helix_dbos.runtime.service.committer import Committer
from helix_dbos.runtime.service.stops import Stops
from tests.server.chat.desk import assert_refused, chunks_of, text_of, user
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")

REWINDS = {
    "regenerate": lambda desk, reply, **said: desk.post(user("One"), trigger="regenerate-message", **said),
    "regenerate by id": lambda desk, reply, **said: desk.http.post(
        "/desk/chat", json={"id": desk.id, "trigger": "regenerate-message", "messageId": reply, **said}
    ),
    "edit": lambda desk, reply, **said: desk.post(user("Uno"), messageId="u1", **said),
}
CHANGES = {
    "a later turn": lambda desk: desk.post(user("Two", "u2")),
    "another reply": lambda desk: desk.post(user("One"), trigger="regenerate-message"),
    "an appended message": lambda desk: desk.helix.append(desk.id, "Noted", role="assistant"),
    "a message in its place": lambda desk: desk.post(user("Eins", "u3"), messageId="u1"),
}
rewinds = pytest.mark.parametrize("rewind", REWINDS.values(), ids=REWINDS)


async def first_reply(desk):
    return chunks_of(await desk.post(user("One")))[0]["messageId"]


@rewinds
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
async def test_a_rewind_from_a_stale_page_is_refused_and_deletes_nothing(desk, rewind, change):
    reply = await first_reply(desk)
    await change(desk)
    before = await desk.history()
    assert_refused(await rewind(desk, reply, lastMessageId=reply), 409, "state_stale")
    assert await desk.history() == before


@rewinds
@pytest.mark.parametrize("change", ["a later turn", "an appended message"])
@pytest.mark.parametrize("says", [True, False], ids=["up to date", "does not say"])
async def test_any_other_page_rewinds_past_later_messages(desk, rewind, change, says):
    reply = await first_reply(desk)
    await CHANGES[change](desk)
    said = {"lastMessageId": (await desk.history())[-1]["id"]} if says else {}
    assert text_of(chunks_of(await rewind(desk, reply, **said))) in ("Re: One", "Re: Uno")
    assert len(await desk.history()) == 2


def overtake_the_next_entry(desk, monkeypatch):
    """A whole turn comes between an entry's checks and its commit."""
    open_run = Committer.open_run

    async def overtaken(*arguments):
        monkeypatch.undo()
        chunks_of(await desk.post(user("Two", "u2")))
        return await open_run(*arguments)

    monkeypatch.setattr(Committer, "open_run", overtaken)


@rewinds
async def test_a_turn_that_lands_just_before_the_commit_is_not_deleted(desk, rewind, monkeypatch):
    reply = await first_reply(desk)
    overtake_the_next_entry(desk, monkeypatch)
    assert_refused(await rewind(desk, reply, lastMessageId=reply), 409, "state_stale")
    assert await desk.stored() == ["One", "Re: One", "Two", "Re: Two"]


async def test_a_retry_that_is_overtaken_does_not_retry_the_later_turn(desk, monkeypatch):
    def fail():
        raise ValueError("No reply")

    desk.scripts = {"One": [fail], "Two": [fail]}
    reply = {"id": await first_reply(desk), "role": "assistant", "parts": []}
    overtake_the_next_entry(desk, monkeypatch)
    assert_refused(await desk.post(reply), 409, "state_stale")


async def test_a_repeated_edit_is_replayed_and_a_message_that_never_arrived_is_new(desk):
    reply = await first_reply(desk)
    for _ in range(2):
        assert text_of(chunks_of(await REWINDS["edit"](desk, reply, lastMessageId=reply))) == "Re: Uno"
    chunks_of(await desk.post(user("Two", "u2"), trigger="regenerate-message", lastMessageId="u2"))
    assert await desk.stored() == ["Uno", "Re: Uno", "Two", "Re: Two"]


async def test_a_stop_ends_only_the_reply_that_it_names(desk):
    async def stop(message_id):
        return await desk.http.post(f"/desk/chat/{desk.id}/stop", headers={"X-Last-Message-Id": message_id})

    earlier = await first_reply(desk)
    desk.scripts["Two"] = [desk.gated("Wait", ".")]
    request = asyncio.create_task(desk.post(user("Two", "ü2")))

    async def is_active():
        return (await desk.helix.session(desk.id)).status == "active"

    await eventually(is_active)
    for stale in ("u1", earlier):
        assert_refused(await stop(stale), 409, "state_stale")
    assert (await desk.http.get(f"/desk/chat/{desk.id}/view")).json()["stopping"] is False
    assert await is_active()
    assert (await stop("%C3%BC2")).is_success
    assert chunks_of(await request)[-1]["messageMetadata"] == {"status": "interrupted"}


async def test_a_turn_that_begins_just_after_a_stops_check_is_not_stopped(desk, monkeypatch):
    request, reply = Stops.request, await first_reply(desk)
    desk.scripts["Two"] = [desk.gated("Wait", ".")]

    async def overtaken(*arguments, **options):
        monkeypatch.undo()
        await desk.helix.resume(desk.id, "Two")
        await request(*arguments, **options)

    monkeypatch.setattr(Stops, "request", overtaken)
    await desk.http.post(f"/desk/chat/{desk.id}/stop", headers={"X-Last-Message-Id": reply})
    desk.gate.set()
    assert (await desk.helix.result(desk.id)).status == "completed"


async def test_a_busy_chat_is_refused_in_words_for_a_customer(desk):
    request = await desk.lingering()
    text = assert_refused(await desk.post(user("Two", "u2")), 409, "state_already_running")
    assert text == "A reply is still being written. Wait for it, or stop it."
    desk.gate.set()
    await request
