"""`GET /chat/{id}/view`: a chat from its end, and whether it has changed."""

from datetime import timedelta

import pytest

from helix_dbos.testing import Reply
from tests.server.chat.desk import assert_refused, calls, user
from tests.server.chat.long_chats import lengthen, rows_read, statements_about
from tests.support.sql import execute

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def ask(desk, **query):
    return await desk.http.get(f"/desk/chat/{desk.id}/view", params=query)


async def view(desk, **query):
    return (await ask(desk, **query)).raise_for_status().json()


async def eventful_chat(desk):
    """Turns that end in every way, with hidden and appended messages among them."""

    def fail():
        raise ValueError("No reply")

    desk.scripts = {"Fail": [fail], "Ask": [calls("refund")], "Look": [calls("look_up"), Reply("Found.")]}
    await desk.post(user('Hi "helixHidden" \0', "hi"))
    await desk.post(user("Fail", "fail"))
    await desk.helix.append(desk.id, "Anyone?", role="user")
    await desk.helix.append(desk.id, "Sorry.", role="assistant")
    await desk.post(user("Ask", "ask"))
    await desk.post(user("Look", "look"))
    request = await desk.lingering()
    await desk.stop()
    await request
    await desk.helix.result(desk.id)
    await desk.post(user("Fail", "last"))
    await desk.helix.append(desk.id, "Hello?", role="user")


async def test_pages_of_any_size_add_up_to_the_whole_history(desk):
    await eventful_chat(desk)
    whole = await desk.history()
    for turns, count in [(1, 6), (2, 3), (4, 2), (6, 1), (200, 1)]:
        pages = [await view(desk, turns=turns)]
        while pages[0]["earlier"]:
            pages.insert(0, await view(desk, turns=turns, before=pages[0]["earlier"]))
        assert [message for page in pages for message in page["messages"]] == whole
        assert len(pages) == count


async def test_a_chat_of_20000_messages_is_opened_by_reading_about_as_few_rows_as_one_of_20(
    desk, monkeypatch
):
    async def cost(**query):
        with statements_about(desk.id, monkeypatch) as statements:
            page = await view(desk, turns=10, **query)
        assert len(page["messages"]) == 20
        return page, statements

    await desk.post(user("Hi"))
    lengthen(desk.database_url, desk.id, 10)
    _, statements = await cost()
    short = rows_read(desk.database_url, statements)

    desk.reset()
    await desk.post(user("Hi"))
    lengthen(desk.database_url, desk.id, 10_000)
    for statistics in ("SELECT", "ANALYZE"):  # Postgres may or may not know how long the chat is.
        execute(desk.database_url, statistics)
        last, statements = await cost()
        assert last["messages"][-2]["id"] == "user9999"
        assert 20 <= rows_read(desk.database_url, statements) < short + 500
        _, statements = await cost(before=last["earlier"])
        assert rows_read(desk.database_url, statements) < short + 500


async def test_the_revision_changes_with_all_that_a_page_shows_but_not_with_a_timer(desk):
    seen = [(await view(desk))["revision"]]

    async def changed():
        page = await view(desk, unless=seen[-1])
        seen.append(page["revision"])
        assert (await ask(desk, unless=seen[-1])).status_code == 204
        return page

    assert (await ask(desk, unless=seen[0])).status_code == 204
    request = await desk.lingering()
    page = await changed()
    assert (page["status"], page["messages"][1]["metadata"]["status"]) == ("active", "active")
    assert [part["type"] for part in page["messages"][1]["parts"]] == ["step-start", "text", "tool-linger"]

    await desk.helix.send("desk", "Later", session_id=desk.id, at=timedelta(days=1))
    assert (await ask(desk, unless=seen[-1])).status_code == 204
    sent = await desk.helix.send("desk", "Next", session_id=desk.id, mode="queue", author="customer")
    waiting = {"id": sent.message_id, "text": "Next", "files": [], "author": "customer", "held": False}
    assert (await changed())["waiting"] == [waiting]

    await desk.stop()
    await request
    page = await changed()
    assert (page["status"], page["waiting"]) == ("interrupted", [waiting | {"held": True}])
    await desk.helix.withdraw(desk.id, message_id=sent.message_id)
    assert (await changed())["waiting"] == []


async def test_a_page_that_an_edit_has_removed_a_bad_size_and_a_stranger_are_refused(desk):
    for name in ("u1", "u2"):
        await desk.post(user("Hi", name))
    before = (await view(desk, turns=1))["earlier"]
    await desk.post(user("Hello"), messageId="u1")
    for gone in (before, 1, 10**17):
        assert_refused(await ask(desk, before=gone), 409, "state_stale")
    for turns in (0, 201, "many"):
        assert_refused(await ask(desk, turns=turns), 400, "validation_error")
    strangers = await desk.http.get(f"/desk/chat/{desk.id}/view", headers={"x-user": "stranger"})
    assert_refused(strangers, 404, "not_found")
