"""Reloads and cut connections, through the real `useChat` hook as well as the class beneath it."""

import json
from datetime import timedelta
from itertools import count

import pytest

from helix_dbos import ProviderError
from helix_dbos.testing import Call, Reply
from tests.server.chat.pages import HOOKS, comparable, said, tools

pytestmark = [
    pytest.mark.asyncio(loop_scope="module"),
    pytest.mark.parametrize("client", [*HOOKS, "ai-6", "ai-7"]),
]


async def showing(page, *texts):
    return await page.until(lambda view: said(view["messages"]) == list(texts))


async def test_a_chat_with_nothing_to_resume_stays_as_it_is(desk, open_page):
    page = await open_page(resume=True)
    view = await page.rest()
    assert (view["requests"], view["error"], view["messages"]) == (1, None, [])

    await page.say("one")
    view = await (await open_page(resume=True)).rest()
    assert (view["requests"], view["error"], said(view["messages"])) == (1, None, ["one", "Re: one"])


async def test_a_reload_during_the_second_turn_shows_each_reply_once(desk, open_page):
    desk.scripts["two"] = [Reply("First. ", [Call("look_up")]), desk.gated("Hel", "lo")]
    page = await open_page()
    await page.say("one")
    await page.begin("sendMessage", {"text": "two"})
    await showing(page, "one", "Re: one", "two", "First. Hel")
    await page.do("stop")  # This only closes the socket, as leaving the page does.

    reloaded = await open_page(resume=True)
    await showing(reloaded, "one", "Re: one", "two", "First. Hel")
    desk.gate.set()
    view = await reloaded.rest()

    assert said(view["messages"]) == ["one", "Re: one", "two", "First. Hello"]
    assert comparable(view["messages"]) == comparable(await desk.history())


async def test_a_reload_replays_earlier_round_trips_after_their_chunks_have_expired(desk, open_page):
    desk.scripts["Go"] = [
        Reply("A. ", [Call("locate")]),
        Reply("B. ", [Call("refund")]),
        desk.gated("C", "."),
    ]
    page = await open_page(outputs={"locate": "Oslo"})
    [asked] = tools(await page.say("Go"), "refund")
    assert (await desk.helix._runtime.retention.expire(timedelta(0))).runs
    await page.begin("addToolApprovalResponse", {"id": asked["approval"]["id"], "approved": False})
    await showing(page, "Go", "A. B. C")

    reloaded = await open_page(resume=True, outputs={"locate": "Bergen"})
    await showing(reloaded, "Go", "A. B. C")
    desk.gate.set()
    view = await reloaded.rest()

    assert (view["toolCalls"], view["posts"]) == ([], 0)
    assert comparable(view["messages"]) == comparable(await desk.history())
    assert comparable((await page.rest())["messages"]) == comparable(view["messages"])


async def test_a_reload_never_shows_an_attempt_that_died(desk, open_page):
    async def dies():
        desk.scripts["Sky?"] = [desk.gated("Blue", " sky")]
        yield "Red"
        raise ProviderError("Cut.", retry_after=0.01)

    desk.scripts["Sky?"] = [dies]
    page = await open_page()
    await page.begin("sendMessage", {"text": "Sky?"})
    await page.until(lambda view: "".join(said(view["messages"])).endswith("Blue"))

    reloaded = await open_page(resume=True)
    await showing(reloaded, "Sky?", "Blue")
    desk.gate.set()
    assert comparable((await reloaded.rest())["messages"]) == comparable(await desk.history())


async def test_a_run_that_ends_between_the_history_and_the_stream_is_replayed_on_request(desk, open_page):
    desk.scripts["Go"] = [desk.gated("Hel", "lo")]
    run = await desk.helix.start("desk", "Go", session_id=desk.id, user_id="customer")
    page = await open_page()
    desk.gate.set()
    await run.result()

    [message] = (await page.rest())["messages"]
    await page.command("set", values={"replay": message["id"]})
    assert said((await page.do("resumeStream"))["messages"]) == ["Go", "Hello"]


async def test_a_connection_cut_after_each_chunk_in_turn_ends_in_the_same_message(desk, open_page, client):
    desk.scripts["Go"] = [Reply("Let's see. ", [Call("look_up")], reasoning="Hm."), Reply("It has shipped.")]
    endings = set()
    for cut in count():
        desk.id += "+"
        page = await open_page(ownChat=True)
        await page.command("set", values={"cut": cut})
        view = await page.say("Go")
        if view["error"] is None:
            break
        assert view["error"] == "network error"
        if client == "hook-6-first":  # It would add the replay to the part that it holds.
            await page.do("setMessages", view["messages"][:1])
        await page.command("set", values={"replay": view["messages"][0]["id"]})
        view = await page.do("resumeStream")

        assert (view["error"], comparable(view["messages"])) == (None, comparable(await desk.history()))
        endings.add(json.dumps(comparable(view["messages"])[1]["parts"], sort_keys=True))
    assert (cut > 20, len(endings)) == (True, 1)


async def test_ten_words_stay_after_a_stop_and_a_reload_and_the_next_turn_is_untouched(desk, open_page):
    words = "one two three four five six seven eight nine ten"
    desk.scripts["Count"] = [desk.gated(words, " eleven")]
    page = await open_page()
    await page.begin("sendMessage", {"text": "Count"})
    await showing(page, "Count", words)
    await page.do("stop")
    await desk.stop()

    reloaded = await open_page(resume=True)
    assert said((await reloaded.rest())["messages"]) == ["Count", words]
    view = await reloaded.say("Next")
    assert said(view["messages"]) == ["Count", words, "Next", "Re: Next"]
    assert [message["metadata"]["status"] for message in view["messages"][1::2]] == [
        "interrupted",
        "completed",
    ]
    assert comparable(view["messages"]) == comparable(await desk.history())


async def test_a_cut_reply_whose_run_has_since_paused_is_replayed_with_its_question(desk, open_page, client):
    desk.scripts["Go"] = [Reply("Let me see. ", [Call("refund")])]
    page = await open_page(ownChat=True)
    await page.command("set", values={"cut": 4})
    message, _ = (await page.say("Go"))["messages"]
    await desk.helix.result(desk.id)
    if client == "hook-6-first":
        await page.do("setMessages", [message])
    await page.command("set", values={"replay": message["id"]})
    assert [part["state"] for part in tools(await page.do("resumeStream"), "refund")] == [
        "approval-requested"
    ]
