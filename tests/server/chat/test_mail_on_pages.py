"""Mail and signals, as the real `ai` package and its hook show them."""

import pytest

from helix_dbos.testing import Call, Reply
from tests.server.chat.desk import calls
from tests.server.chat.pages import HOOKS, comparable, said, tools
from tests.support.waiting import eventually

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.parametrize("client", HOOKS)]


async def lingering(desk, page):
    desk.scripts["Go"] = [Reply("Wait. ", [Call("linger")]), Reply("Done.")]
    await page.begin("sendMessage", {"text": "Go"})
    await eventually(lambda: desk.ran["linger"])
    await page.until(lambda view: tools(view, "linger"))


def replies(messages):
    return comparable([message for message in messages if message["role"] == "assistant"])


@pytest.mark.parametrize(("mode", "reply"), [("queue", "Wait. Done."), ("steer", "Wait. ")])
async def test_two_tabs_each_get_the_reply_to_their_own_message(desk, open_page, mode, reply):
    await lingering(desk, first := await open_page(agent=mode))
    second = await open_page(agent=mode)
    await second.begin("sendMessage", {"text": "Also"})
    await desk.until_waiting("Also")
    desk.gate.set()

    one, two, history = await first.rest(), await second.rest(), await desk.history()
    assert said(history) == ["Go", reply, "Also", "Re: Also"]
    assert replies(one["messages"]) + replies(two["messages"]) == replies(history)
    assert (one["error"], two["error"], one["posts"], two["posts"]) == (None, None, 1, 1)
    added = [part["data"]["messageId"] for part in one["data"] if part["type"] == "data-message-added"]
    assert added == ([history[2]["id"]] if mode == "steer" else [])


@pytest.mark.parametrize("mode", ["queue", "steer"])
async def test_one_tab_sends_again_while_its_reply_is_streaming(desk, open_page, client, mode):
    await lingering(desk, page := await open_page(agent=mode))
    if lets_go := client == "hook-6-first":  # It would show the first reply a second time.
        await page.do("stop")
    await page.begin("sendMessage", {"text": "Also"})
    await desk.until_waiting("Also")
    desk.gate.set()

    await page.until(lambda view: "Re: Also" in said(view["messages"]))
    view, whole = await page.rest(), mode == "queue" and not lets_go
    assert (view["error"], view["posts"]) == (None, 2)
    assert said(view["messages"]) == ["Go", "Wait. Done." if whole else "Wait. ", "Also", "Re: Also"]


@pytest.mark.parametrize("role", ["user", "assistant"])
async def test_a_reload_after_an_append_in_mid_run_shows_the_rest_as_a_new_reply(desk, open_page, role):
    await lingering(desk, page := await open_page())
    await desk.helix.append(desk.id, "On it.", role=role, author="bo")
    desk.scripts["Go"][1] = desk.gated("Do", "ne.")
    desk.scripts["On it."] = [desk.gated("Do", "ne.")]
    desk.gate.set()  # For the tool alone.
    desk.gate.clear()
    assert (await page.rest())["messages"][-1]["metadata"]["status"] == "completed"

    reloaded = await open_page(resume=True)
    await reloaded.until(lambda view: said(view["messages"])[-1] == "Do")
    desk.gate.set()
    view = await reloaded.rest()
    assert said(view["messages"]) == ["Go", "Wait. ", "On it.", "Done."]
    assert comparable(view["messages"]) == comparable(await desk.history())


@pytest.mark.parametrize("names", [["ship"], ["pay"], ["ship", "refund"]], ids="+".join)
async def test_a_page_rests_while_a_call_waits_for_a_signal(desk, open_page, names):
    desk.scripts["Go"] = [calls(*names), Reply("Sent.")]
    page = await open_page()
    view = await page.say("Go")
    if approves := names != ["ship"]:
        view = await page.decide(names[-1], True)
    assert (view["error"], view["posts"]) == (None, 1 + approves)
    assert view["messages"][-1]["metadata"]["status"] == "paused"
    assert [call.kind for call in (await desk.helix.snapshot(desk.id)).pending] == ["signal"]
    reloaded = await (await open_page(resume=True)).rest()
    [call] = tools(reloaded, names[0])
    assert (call["state"], call["providerExecuted"], reloaded["posts"]) == ("input-available", True, 0)

    await desk.helix.signal(desk.id, "gone")
    await eventually(lambda: finished(desk))
    await page.do("setMessages", view["messages"][:1])
    await page.command("set", values={"replay": view["messages"][0]["id"]})
    view = await page.do("resumeStream")
    assert (tools(view, names[0])[0]["output"], said(view["messages"])) == ("gone", ["Go", "Sent."])
    assert comparable(view["messages"]) == comparable(await desk.history())


async def finished(desk):
    return (await desk.helix.snapshot(desk.id)).status == "completed"
