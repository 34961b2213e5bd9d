"""A page that names its last message acts on nothing that it has not seen."""

import asyncio

import pytest

from helix_dbos.runtime.service.committer import Committer
from helix_dbos.runtime.service.stops import Stops
from helix_dbos.testing import Reply
from tests.server.chat.desk import APPROVED, answering, assert_refused, calls, chunks_of, text_of, user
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


async def view(desk):
    return (await desk.http.get(f"/desk/chat/{desk.id}/view")).json()


async def stop(desk, run_id):
    return await desk.http.post(f"/desk/chat/{desk.id}/stop", headers={"X-Run-Id": run_id})


async def test_a_stop_ends_only_the_run_that_it_names(desk):
    await first_reply(desk)
    earlier = (await view(desk))["runId"]
    desk.scripts["Two"] = [desk.gated("Wait", ".")]
    run = await desk.helix.resume(desk.id, "Two")
    for stale in (earlier, "no-such-run"):
        assert_refused(await stop(desk, stale), 409, "state_stale")
    assert (await view(desk))["stopping"] is False
    for _ in range(2):
        assert (await stop(desk, run.run_id)).is_success
    assert (await run.result()).status == "interrupted"


async def test_a_repeated_stop_spares_the_continuation_of_its_reply(desk):
    request = await desk.lingering()
    seen = (await view(desk))["runId"]
    desk.scripts["Go"][1] = desk.gated("More", ".")
    assert (await stop(desk, seen)).is_success
    await request
    run = await desk.helix.resume(desk.id)
    assert_refused(await stop(desk, seen), 409, "state_stale")
    desk.gate.set()
    assert (await run.result()).status == "completed"


@pytest.mark.parametrize("turn", ["the same", "a later", "one that joined it"])
async def test_a_stop_follows_its_run_through_an_answer_only_in_the_same_turn(desk, turn, monkeypatch):
    monkeypatch.setattr("helix_dbos.paging.MAX_PAGE", 1)
    desk.scripts["One"] = desk.scripts["Two"] = [calls("refund"), calls("linger"), Reply("Done.")]
    desk.scripts["Also"] = [calls("linger"), Reply("Done.")]
    chunks = chunks_of(await desk.post(user("One")))
    seen = (await view(desk))["runId"]
    if turn == "a later":
        chunks = chunks_of(await desk.post(user("Two", "u2")))
    elif turn == "one that joined it":
        await desk.helix.send(desk.agents["desk"], "Also", session_id=desk.id, mode="steer")
    request = asyncio.create_task(desk.post(answering(chunks, APPROVED)))
    await eventually(lambda: desk.ran["linger"])
    if turn == "the same":
        assert (await stop(desk, seen)).is_success
        assert (await desk.helix.result(desk.id)).status == "interrupted"
    else:
        assert_refused(await stop(desk, seen), 409, "state_stale")
        desk.gate.set()
        assert (await desk.helix.result(desk.id)).status == "completed"
    await request


async def test_a_turn_that_begins_just_after_a_stops_check_is_not_stopped(desk, monkeypatch):
    await first_reply(desk)
    request, seen = Stops.request, (await view(desk))["runId"]
    desk.scripts["Two"] = [desk.gated("Wait", ".")]

    async def overtaken(*arguments, **options):
        monkeypatch.undo()
        await desk.helix.resume(desk.id, "Two")
        await request(*arguments, **options)

    monkeypatch.setattr(Stops, "request", overtaken)
    await stop(desk, seen)
    desk.gate.set()
    assert (await desk.helix.result(desk.id)).status == "completed"


async def test_a_busy_chat_is_refused_in_words_for_a_customer(desk):
    request = await desk.lingering()
    text = assert_refused(await desk.post(user("Two", "u2")), 409, "state_already_running")
    assert text == "A reply is still being written. Wait for it, or stop it."
    desk.gate.set()
    await request
