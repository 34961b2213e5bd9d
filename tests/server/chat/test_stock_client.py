"""Every flow, driven by the real `ai` package at 6.0.0, the latest 6 and the latest 7."""

import json
from datetime import timedelta

import pytest

from helix_dbos import File, ProviderError
from helix_dbos.client import HelixClient
from helix_dbos.testing import Call, Reply
from tests.server.chat.desk import calls
from tests.server.chat.pages import CLASSES, comparable, said, tools

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.parametrize("client", CLASSES)]


def delegating(task):
    return Call("clerk", {"message": task})


async def assert_agrees_with_the_history(desk, view):
    assert (view["status"], view["error"]) == ("ready", None)
    assert comparable(view["messages"]) == comparable(await desk.history())


def rejections(view):
    return [part["data"]["reason"] for part in view["data"] if part["type"] == "data-resume-rejected"]


async def test_reasoning_text_and_server_tools_make_one_message(desk, open_page):
    first = Reply(
        "Looking. ", [Call("look_up"), Call("close_case"), Call("missing")], reasoning="Let me see."
    )
    desk.scripts["Where?"] = [first, Reply("It has shipped.")]
    view = await (await open_page()).say("Where?")

    await assert_agrees_with_the_history(desk, view)
    assert [(part["type"], part.get("state")) for part in view["messages"][1]["parts"]] == [
        ("step-start", None),
        ("reasoning", "done"),
        ("text", "done"),
        ("tool-look_up", "output-available"),
        ("tool-close_case", "output-available"),
        ("tool-missing", "output-error"),
        ("step-start", None),
        ("text", "done"),
    ]
    assert tools(view, "close_case")[0]["output"] is None
    assert (view["posts"], view["toolCalls"], view["finishReason"]) == (1, [], "stop")
    data = {part["type"]: part["data"] for part in view["data"]}
    assert (data["data-progress"], data["data-state"]) == ({"order": 7}, {"seen": [7]})
    assert data["data-state-patch"][0]["path"].startswith("/seen")


async def test_only_a_last_reply_at_the_token_limit_finishes_with_length(desk, open_page):
    desk.scripts["Tell"] = [Reply("Once upon", finish_reason="length")]
    desk.scripts["Look"] = [Reply(calls=[Call("look_up")], finish_reason="length"), Reply("Done.")]
    page = await open_page()
    assert [(await page.say(text))["finishReason"] for text in ("Tell", "Look")] == ["length", "stop"]


async def test_three_turns_a_regeneration_and_an_edit_leave_only_the_live_branch(desk, open_page):
    page = await open_page()
    for text in ("one", "two", "three"):
        view = await page.say(text)
    assert await desk.stored() == ["one", "Re: one", "two", "Re: two", "three", "Re: three"]

    desk.scripts["three"] = [Reply("Again")]
    again = await page.do("regenerate")
    await assert_agrees_with_the_history(desk, again)
    assert await desk.stored() == ["one", "Re: one", "two", "Re: two", "three", "Again"]
    assert again["messages"][-1]["id"] != view["messages"][-1]["id"]

    view = await page.do("regenerate", {"messageId": view["messages"][3]["id"]})
    assert await desk.stored() == said(view["messages"]) == ["one", "Re: one", "two", "Re: two"]

    view = await page.say("uno", messageId=view["messages"][0]["id"])
    await assert_agrees_with_the_history(desk, view)
    assert await desk.stored() == ["uno", "Re: uno"]
    assert [message.text for message in desk.model.requests[-1].messages] == ["uno"]


async def test_an_attachment_reaches_the_model_and_survives_a_reload_and_a_regeneration(desk, open_page):
    file = {
        "type": "file",
        "mediaType": "image/png",
        "filename": "å.png",
        "url": "data:image/png;base64,AAH/",
    }
    await assert_agrees_with_the_history(desk, await (await open_page()).say("See", files=[file]))
    await assert_agrees_with_the_history(desk, await (await open_page()).do("regenerate"))
    sent = desk.model.requests[-1].messages[0].parts[0]
    assert sent == File(media_type="image/png", data=b"\x00\x01\xff", filename="å.png")


async def test_client_tools_run_once_each_and_are_posted_once_a_step(desk, open_page):
    desk.scripts["Go"] = [calls("locate", "look_up", "locate", "close_case"), calls("locate"), Reply("Oslo.")]
    view = await (await open_page(outputs={"locate": "Oslo"})).say("Go")

    await assert_agrees_with_the_history(desk, view)
    assert (view["toolCalls"], view["posts"], rejections(view)) == (["locate"] * 3, 3, [])
    assert [part["output"] for part in tools(view, "locate")] == ["Oslo"] * 3


async def test_a_client_tools_error_reaches_the_model(desk, open_page):
    desk.scripts["Go"] = [calls("locate"), Reply("No matter.")]
    page = await open_page()
    [asked] = tools(await page.say("Go"), "locate")
    answer = {
        "tool": "locate",
        "toolCallId": asked["toolCallId"],
        "state": "output-error",
        "errorText": "No GPS",
    }

    await assert_agrees_with_the_history(desk, await page.do("addToolOutput", answer))
    assert desk.model.requests[-1].messages[-1].tool_result.result == {"error": "No GPS"}


async def test_one_call_is_approved_and_one_denied_after_a_reload(desk, open_page):
    desk.scripts["Go"] = [calls("refund", "look_up", "refund"), Reply("Half done.")]
    paused = await (await open_page()).say("Go")
    await assert_agrees_with_the_history(desk, paused)
    assert paused["finishReason"] == "tool-calls"

    page = await open_page(resume=True)
    await page.decide("refund", True)
    view = await page.decide("refund", False, reason="Once is enough")

    await assert_agrees_with_the_history(desk, view)
    assert (view["posts"], desk.ran) == (1, {"refund": 1, "look_up": 1})
    assert [part["state"] for part in tools(view, "refund")] == ["output-available", "output-denied"]
    stored = tools({"messages": await desk.history()}, "refund")
    assert [part["approval"] for part in stored] == [part["approval"] for part in tools(view, "refund")]


@pytest.mark.parametrize("reload", [False, True])
async def test_an_approval_is_sent_though_a_later_call_waits_on_it(desk, open_page, reload):
    desk.scripts["Go"] = [calls("refund", "close_case", "locate"), Reply("Closed.")]
    page = await open_page(outputs={"locate": "Oslo"})
    await page.say("Go")
    page = await open_page(outputs={"locate": "Oslo"}) if reload else page
    view = await page.decide("refund", False)

    await assert_agrees_with_the_history(desk, view)
    assert (said(view["messages"])[-1], desk.ran) == ("Closed.", {"close_case": 1})


async def test_a_sub_agents_questions_are_answered_and_its_text_stays_out_of_the_reply(desk, open_page):
    desk.scripts["Go"] = [Reply(calls=[delegating("Task")]), Reply("All done.")]
    desk.scripts["Task"] = [
        Reply("Hm. ", [Call("refund")]),
        calls("locate"),
        calls("refund"),
        Reply("Settled."),
    ]
    page = await open_page(outputs={"locate": "Oslo"})
    await page.say("Go")
    await page.decide("refund", False)
    view = await page.decide("refund", True)

    assert (view["error"], said(view["messages"]), rejections(view)) == (None, ["Go", "All done."], [])
    assert [part["state"] for part in tools(view, "refund")] == ["output-denied", "output-available"]
    assert (tools(view, "clerk")[0]["output"], desk.ran) == ("Settled.", {"refund": 1})
    heard = [part["data"] for part in view["data"] if part["type"] == "data-subagent"]
    assert "".join(chunk.get("delta", "") for chunk in heard) == "Hm. Settled."


async def test_its_own_and_a_sub_agents_approval_are_answered_together_after_a_reload(desk, open_page):
    desk.scripts["Go"] = [Reply(calls=[delegating("Task"), Call("refund")]), Reply("All done.")]
    desk.scripts["Task"] = [calls("refund"), Reply("Settled.")]
    await (await open_page()).say("Go")
    page = await open_page()
    await page.decide("refund", True)
    view = await page.decide("refund", True)

    assert (said(view["messages"]), view["posts"], desk.ran) == (["Go", "All done."], 1, {"refund": 2})


@pytest.mark.parametrize(
    ("agent", "steps"),
    [
        ("judge", [Reply(calls=[Call("__finish__", {"fair": True})])]),
        ("native", [Reply("Hm."), Reply('{"fair": true}')]),
    ],
)
async def test_structured_output_is_a_data_part_also_of_an_earlier_turn(desk, open_page, agent, steps):
    desk.scripts["Fair?"] = steps
    page = await open_page(agent=agent)
    await page.say("Fair?")
    view = await page.say("Fair?")

    await assert_agrees_with_the_history(desk, view)
    output = {"type": "data-output", "id": "output", "data": {"fair": True}}
    assert [message["parts"][-1] for message in view["messages"][1::2]] == [output, output]
    assert view["posts"] == 2


async def test_a_tab_whose_call_was_answered_elsewhere_catches_up(desk, open_page):
    desk.scripts["Go"] = [calls("refund"), calls("locate"), Reply("Done.")]
    stale = await open_page()
    await stale.say("Go")
    await (await open_page(outputs={"locate": "Oslo"})).decide("refund", True)
    view = await stale.decide("refund", False)

    assert (rejections(view), view["posts"], view["toolCalls"]) == (["already_completed"], 2, ["refund"])
    assert (said(view["messages"]), tools(view, "refund")[0]["output"]) == (["Go", "Done."], "refunded 7")


@pytest.mark.parametrize("tool", ["refund", "locate"])
@pytest.mark.parametrize(
    ("overtaken_by", "reason"),
    [(("sendMessage", {"text": "Never mind"}), "already_completed"), (("regenerate",), "unknown_tool_call")],
)
async def test_a_late_answer_starts_nothing_and_is_posted_once(desk, open_page, tool, overtaken_by, reason):
    desk.scripts["Go"] = [calls(tool), Reply("Done.")]
    stale = await open_page()
    [asked] = tools(await stale.say("Go"), tool)
    await (await open_page()).do(*overtaken_by)
    before = await desk.helix.session(desk.id)

    output = {"tool": tool, "toolCallId": asked["toolCallId"], "output": "Oslo"}
    view = await (stale.decide(tool, True) if tool == "refund" else stale.do("addToolOutput", output))

    assert (view["error"], view["posts"], rejections(view)) == (None, 2, [reason])
    assert tools(view, tool)[0]["state"] == "output-error"
    assert (await desk.helix.session(desk.id), desk.ran) == (before, {})


async def test_an_untyped_failure_is_posted_once_and_can_be_sent_again(desk, open_page, monkeypatch):
    async def broken(*args):
        raise RuntimeError("A bug.")

    desk.scripts["Go"] = [calls("locate"), Reply("Done.")]
    page = await open_page(outputs={"locate": "Oslo"})
    with monkeypatch.context() as patch:
        patch.setattr(desk.helix._service.answers, "submit", broken)
        view = await page.say("Go")
    assert (view["error"], view["posts"], rejections(view)) == (None, 2, ["internal_error"])

    view = await page.do("sendMessage")
    assert (said(view["messages"]), view["posts"], view["toolCalls"]) == (["Go", "Done."], 3, ["locate"])


async def test_a_refused_answer_is_an_error_with_a_code(desk, open_page):
    desk.scripts["Go"] = [calls("locate")]
    view = await (await open_page(outputs={"locate": "x" * 20_000})).say("Go")
    assert (view["status"], view["posts"]) == ("error", 2)
    assert json.loads(view["error"])["code"] == "state_size_exceeded"


async def test_a_failed_run_is_an_error_with_a_code_and_can_be_retried(desk, open_page):
    def refuse():
        raise ProviderError("No.", code="provider_rejected")

    desk.scripts["Go"] = [calls("look_up"), refuse]
    page = await open_page()
    view = await page.say("Go")
    failure = {"error": "No.", "code": "provider_rejected"}
    assert (view["status"], json.loads(view["error"])) == ("error", failure)
    assert view["messages"][1]["metadata"] == {"status": "failed", "error": failure}
    assert comparable(view["messages"]) == comparable(await desk.history())

    desk.scripts["Go"][1] = Reply("Found.")
    view = await page.do("sendMessage")
    await assert_agrees_with_the_history(desk, view)
    assert (said(view["messages"]), desk.ran) == (["Go", "Found."], {"look_up": 1})


async def test_a_stopped_reply_keeps_its_text_and_can_be_continued(desk, open_page):
    desk.scripts["Go"] = [desk.gated("Once upon ", "never"), Reply("a time.")]
    page = await open_page()
    await page.begin("sendMessage", {"text": "Go"})
    await page.until(lambda view: said(view["messages"]) == ["Go", "Once upon "])
    await desk.stop()
    view = await page.rest()
    await assert_agrees_with_the_history(desk, view)
    assert (view["messages"][1]["metadata"]["status"], view["finishReason"]) == ("interrupted", "other")

    view = await page.do("sendMessage")
    await assert_agrees_with_the_history(desk, view)
    assert said(view["messages"]) == ["Go", "Once upon a time."]


async def test_a_dead_attempt_is_taken_back_or_marked_and_late_readers_never_see_it(desk, open_page, client):
    async def dies():
        desk.scripts["Sky?"] = [Reply("Blue sky")]
        yield "Red"
        await desk.gate.wait()
        raise ProviderError("Cut.", retry_after=0.01)

    desk.scripts["Sky?"] = [dies]
    page = await open_page(headers={"X-AI-SDK-Version": client.split("-")[1]})
    await page.begin("sendMessage", {"text": "Sky?"})
    await page.until(lambda view: said(view["messages"]) == ["Sky?", "Red"])
    desk.gate.set()

    parts = [part.get("text", part["type"]) for part in (await page.rest())["messages"][1]["parts"]]
    marked = [] if client == "ai-7" else ["step-start", "Red", "data-discarded"]
    assert parts == [*marked, "step-start", "Blue sky"]
    assert said(await desk.history()) == ["Sky?", "Blue sky"]


@pytest.mark.parametrize("call", [Call("refund"), delegating("Task")], ids=["own", "a sub-agent's"])
async def test_a_pause_that_outlasted_its_chunks_is_read_and_answered(desk, open_page, call):
    desk.scripts["Go"] = [Reply(calls=[call]), Reply("Done.")]
    desk.scripts["Task"] = [calls("refund"), Reply("Refunded.")]
    await (await open_page()).say("Go")
    assert (await desk.helix._runtime.retention.expire(timedelta(0))).runs
    assert (await HelixClient(f"{desk.url}/desk", http_client=desk.http).result(desk.id)).pending

    view = await (await open_page()).decide("refund", True)
    assert (view["error"], said(view["messages"]), desk.ran) == (None, ["Go", "Done."], {"refund": 1})


@pytest.mark.parametrize("ending", ["failed", "interrupted"])
async def test_a_reply_that_ended_before_its_first_word_is_taken_up_after_a_reload(desk, open_page, ending):
    def refuse():
        raise ProviderError("No.", code="provider_rejected")

    desk.scripts["Go"] = [refuse if ending == "failed" else desk.gated("", "Never.")]
    run = await desk.helix.start("desk", "Go", session_id=desk.id, user_id="customer")
    if ending == "interrupted":
        await desk.stop()
    await run.result()
    page = await open_page(resume=True)
    assert (await page.rest())["messages"][-1]["metadata"]["status"] == ending

    desk.scripts["Go"] = [Reply("Found.")]
    await assert_agrees_with_the_history(desk, await page.do("sendMessage"))
    assert await desk.stored() == ["Go", "Found."]
