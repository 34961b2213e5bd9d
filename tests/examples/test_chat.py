"""The example page, in a real browser. These tests share one server."""

from functools import partial

import pytest
import pytest_asyncio
from playwright.async_api import expect

from helix_dbos.testing import Call, CuttingProxy, Reply
from helix_dbos.testing.databases import temporary_database
from tests.examples.chat_pages import EXAMPLE, PHONE, Shop, build_page, tabs_of
from tests.support.agents import end_all_runs
from tests.support.browser import browser_page
from tests.support.sql import execute
from tests.support.waiting import eventually

# The first run installs the page's packages.
pytestmark = [pytest.mark.timeout(300), pytest.mark.asyncio(loop_scope="module")]

REFUNDED = "Done. The money will be back on your card in about three working days."
MISSED = "The chat changed where you pressed, so nothing was done. Please look again."
SHORT = {"width": 1000, "height": 400}

by_mouse_and_touch = pytest.mark.parametrize("touch", [False, True], ids=["mouse", "touch"])


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def _served(_helix_server_url, _helix_template_url):
    build_page()
    with temporary_database(_helix_server_url, copy_of=_helix_template_url) as url:
        async with Shop().served(url) as shop, browser_page() as page:
            yield shop, page.context.browser


@pytest_asyncio.fixture(loop_scope="module")
async def shop(_served):
    shop, _ = _served
    shop.reset()
    yield shop
    await end_all_runs(shop.helix)


@pytest_asyncio.fixture(loop_scope="module")
async def open_at(_served, shop):
    async with tabs_of(_served[1]) as open_at:
        yield open_at


@pytest.fixture
def open_tab(open_at, shop):
    return partial(open_at, shop.url, shop.id)


@pytest.fixture
def link(shop):
    """A way to the server that a test can break."""
    with CuttingProxy(shop.url) as proxy:
        yield proxy


async def test_a_stale_tab_can_neither_regenerate_nor_edit_later_turns_away(shop, open_tab):
    first, stale = await open_tab(), await open_tab()
    await first.send("say one")
    await stale.shows("say one", "one")
    await stale.rests()
    async with stale.behind():
        await first.send("Refund order 1100")
        await first.button("Approve").click()
        await first.says(REFUNDED)
        await first.rests()
        before = await shop.stored()

        await stale.button("Regenerate").click()
        await expect(stale.alert).to_have_text("Regenerate: not done. The chat has moved on since then.")
        await stale.button("Dismiss").click()
        await stale.edit("say uno")
    # The later turns arrive while the edit is being typed, and may well be out of sight.
    await stale.says(REFUNDED)
    await stale.button("Save").click()
    await expect(stale.alert).to_contain_text("Your edit: not done")
    await stale.button("Take back").click()
    await expect(stale.box).to_have_value("say uno")
    assert await shop.stored() == before


async def test_an_order_is_refunded_once_though_its_reply_is_regenerated(shop, open_tab):
    tab = await open_tab()
    await tab.send("Refund order 1101")
    await tab.button("Approve").click()
    await tab.says(REFUNDED)
    await tab.button("Regenerate").click()
    await tab.button("Approve").click()
    await tab.says("That did not go through. Order 1101 has been refunded already.")
    await expect(tab.page.locator(".tool .badge")).to_have_text(["Done", "Did not finish"])
    assert execute(shop.database_url, "SELECT * FROM shop_refunds WHERE order_id = 1101") == [(1101,)]


async def test_an_approval_that_another_tab_has_denied_says_that_it_was_not_used(shop, open_tab):
    first, stale = await open_tab(), await open_tab()
    await first.send("Refund order 1102")
    await expect(stale.button("Approve")).to_be_enabled()
    async with stale.behind():
        await first.button("Deny").click()
        await first.says("Denied")
        await stale.button("Approve").click()
        await expect(stale.alert).to_have_text("Approve: not done. It had already been answered or closed.")
    await stale.says("Denied")


async def test_an_approval_that_has_only_just_appeared_takes_no_click(open_tab):
    tab = await open_tab()
    await tab.page.add_style_tag(content="* { animation-play-state: paused !important }")
    await tab.send("Refund order 1105")
    await expect(tab.button("Approve")).to_be_enabled()
    await expect(tab.button("Approve")).to_have_css("pointer-events", "none")


@by_mouse_and_touch
async def test_an_approval_that_takes_the_place_of_another_ignores_the_first_press(shop, open_tab, touch):
    tab, other = await open_tab(viewport=SHORT, has_touch=touch), await open_tab()
    order = 1110 + touch
    await other.send("Refund order 1109")
    press = await tab.aim(tab.button("Approve"), touch=touch)
    await other.send(f"Refund order {order}")
    await expect(tab.page.locator("[data-state=approval-requested]")).to_contain_text(str(order))
    await press("Approve")
    await expect(tab.alert).to_have_text(MISSED)
    await expect(tab.outgoing).to_have_count(0)
    assert (await shop.helix.session(shop.id)).status == "paused"

    await tab.button("Approve").click()  # A tap, so soon and in the same place, could count as a double one.
    await tab.says(REFUNDED)
    await expect(tab.alert).to_have_count(0)


@by_mouse_and_touch
async def test_a_withdraw_that_slides_into_the_place_of_another_ignores_the_press(shop, open_tab, touch):
    tab, other = await open_tab(viewport=SHORT, has_touch=touch), await open_tab()
    await other.send("slow " + "long " * 200)
    await tab.says("long begins")
    await other.send("say keep")
    await other.send("say drop")
    await expect(tab.waiting).to_have_text(["say keep", "say drop"])
    press = await tab.aim(tab.button("Withdraw").last, touch=touch)
    await expect(other.waiting).to_have_count(2)
    await other.button("Withdraw").last.click()
    await expect(tab.waiting).to_have_text(["say keep"])
    await press("Withdraw")
    await expect(tab.alert).to_have_text(MISSED)
    await expect(tab.outgoing).to_have_count(0)
    assert [mail.text for mail in await shop.helix.mailbox(shop.id)] == ["say keep"]


async def test_a_stop_for_a_later_run_ignores_a_mouse_until_it_is_aimed_afresh(shop, open_tab):
    tab = await open_tab()

    async def another_run(name):
        await shop.helix.interrupt(shop.id)
        await shop.helix.result(shop.id)
        await shop.helix.send(shop.agent, f"slow {name}", session_id=shop.id)
        await tab.says(f"{name} begins")

    await tab.send("slow one")
    await tab.says("one begins")
    press = await tab.aim(tab.button("Stop"), touch=False)
    await another_run("two")
    await press("Stop")
    await expect(tab.alert).to_have_text(MISSED)
    await another_run("three")
    await tab.box.hover()
    await tab.button("Stop").click()
    await expect(tab.button("Continue")).to_be_enabled()


async def test_what_is_typed_during_a_reply_waits_in_every_tab_and_can_be_withdrawn(shop, open_tab):
    first, second = await open_tab(), await open_tab()
    await first.send("slow one")
    await second.shows("slow one", "one begins")
    await first.send("say never")
    await expect(second.waiting).to_have_text(["say never"])
    await second.send("say two")
    await first.box.fill("half a thought")
    await first.page.reload()
    await expect(first.box).to_have_value("half a thought")
    await first.shows("slow one", "one begins")
    await expect(first.waiting).to_have_text(["say never", "say two"])

    await first.button("Withdraw").first.click()
    await expect(second.waiting).to_have_text(["say two"])
    shop.gate.set()
    for tab in (first, second):
        await tab.shows("slow one", "one begins and ends", "say two", "two")
        await expect(tab.waiting).to_have_count(0)


async def test_a_stop_keeps_the_text_and_holds_what_waits(shop, open_tab):
    tab = await open_tab()
    await tab.send("slow one")
    await tab.shows("slow one", "one begins")
    await tab.send("say two")
    await expect(tab.waiting).to_have_text(["say two"])
    await tab.button("Stop").click()
    await tab.says("Stopped")
    await tab.says("Held by Stop")
    await tab.shows("slow one", "one begins")
    await tab.send("say three")
    await tab.shows("slow one", "one begins", "say two", "say three", "three")


async def test_two_idle_tabs_that_each_send_both_show_the_conversation(open_tab):
    first, second = await open_tab(), await open_tab()
    async with second.behind():
        await first.send("say one")
        await first.shows("say one", "one")
        await second.send("say two")
        await first.shows("say one", "one", "say two", "two")
    await second.shows("say one", "one", "say two", "two")


async def test_a_reply_that_a_timer_begins_appears_by_itself(open_tab):
    tab = await open_tab()
    await tab.send("Remind me in 1 second")
    await tab.says("Here is the reminder that you asked for.")
    await expect(tab.page.locator(".user.other")).to_have_text(["A reminder is due."])


async def test_the_page_follows_a_run_past_messages_that_the_app_adds(shop, open_tab):
    shop.scripts["look"] = Reply("Looking.", [Call("refund", {"order_id": 1103})])
    tab = await open_tab()
    await tab.send("look")
    await expect(tab.button("Approve")).to_be_enabled()
    await shop.helix.append(shop.id, "On it.", role="assistant", author="manager")
    await shop.helix.send(shop.agent, "slow two", session_id=shop.id, author="courier")
    await tab.button("Approve").click()
    await tab.shows("look", "Looking.", "On it.", "slow two", "two begins")
    shop.gate.set()
    await tab.shows("look", "Looking.", "On it.", "slow two", "two begins and ends")
    await expect(tab.page.locator(".author")).to_have_text(["manager", "courier"])


async def test_each_action_is_marked_as_not_delivered_until_the_server_is_back(shop, open_at, link):
    tab = await open_at(link.url, shop.id)

    async def is_cut_off():
        link.cut_all()  # Again each time, for a connection that was still being made.
        return await tab.banner.is_visible()

    async def while_away(action, name, *still_shown):
        link.refuse()
        await eventually(is_cut_off)
        link.cut_all()
        await action
        await expect(tab.outgoing).to_contain_text(f"{name}: not delivered yet")
        await expect(tab.banner).to_contain_text("may be out of date")
        await tab.shows(*still_shown)
        link.restore()
        await expect(tab.outgoing).to_have_count(0)
        await expect(tab.banner).to_have_count(0)

    await tab.says("How can we help?")
    await while_away(tab.send("say one"), "Your message")
    await tab.shows("say one", "one")

    shop.scripts["say one"] = Reply("one again")
    await tab.rests()
    await while_away(tab.button("Regenerate").click(), "Regenerate", "say one", "one")
    await tab.shows("say one", "one again")

    await tab.edit("slow two")
    await while_away(tab.button("Save").click(), "Your edit", "say one", "one again")
    await tab.shows("slow two", "two begins")

    await while_away(tab.button("Stop").click(), "Stop", "slow two", "two begins")
    await tab.says("Stopped")

    await while_away(tab.button("Continue").click(), "Continue", "slow two", "two begins")
    so_far = ["slow two", "two begins", "the rest"]
    await tab.shows(*so_far)

    shop.scripts["pay"] = Reply("May I?", [Call("refund", {"order_id": 1104})])
    await tab.send("pay")
    await expect(tab.button("Approve")).to_be_enabled()
    await while_away(tab.button("Approve").click(), "Approve", *so_far, "pay", "May I?")
    await tab.shows(*so_far, "pay", "May I?", REFUNDED)


async def test_a_message_whose_answer_is_lost_outlives_a_reload_and_is_stored_once(shop, open_tab):
    tab = await open_tab()

    async def lose_the_answer(route):
        await route.fetch()
        await route.abort()

    async with tab.behind():
        await tab.page.route("**/api/chat", lambda route: route.abort())
        await tab.page.route("**/api/chat", lose_the_answer, times=1)
        await tab.send("say one")
        await expect(tab.outgoing).to_contain_text("not delivered yet")
        await tab.page.reload()
        await expect(tab.outgoing).to_contain_text("say one")
        await tab.page.unroute("**/api/chat")
        await expect(tab.outgoing).to_have_count(0)
    await tab.shows("say one", "one")
    assert await shop.stored() == ["say one", "one"]


async def test_a_message_that_is_taken_back_during_a_try_says_that_it_may_arrive(shop, open_tab):
    tab = await open_tab()
    tries = await tab.hold("**/api/chat")
    await tab.send("say one")
    await (await tries.get()).abort()
    under_way = await tries.get()
    await tab.button("Take back").click()
    await expect(tab.box).to_have_value("say one")
    await expect(tab.alert).to_contain_text("it may have arrived")
    await under_way.fetch()
    await under_way.abort()
    await expect(tab.alert).to_contain_text("it arrived all the same")
    await tab.page.reload()
    await tab.shows("say one", "one")
    await expect(tab.alert).to_contain_text("it arrived all the same")
    await tab.button("Dismiss").click()
    await tab.rests()
    assert tries.empty()


@pytest.mark.parametrize("size", [10, 6_000_000], ids=["kept", "too large to outlive a reload"])
async def test_taking_back_returns_an_attachment_or_says_that_it_cannot(open_tab, size, tmp_path):
    tab = await open_tab()
    (tmp_path / "note.pdf").write_bytes(bytes(size))
    await tab.page.route("**/api/chat", lambda route: route.abort())
    await tab.page.locator("input[type=file]").set_input_files(tmp_path / "note.pdf")
    await tab.button("Send").click()
    await expect(tab.outgoing).to_contain_text("note.pdf")
    await tab.page.reload()
    await tab.button("Take back").click()
    if size == 10:
        await tab.page.unroute_all(behavior="wait")
        await tab.button("Send").click()
        await expect(tab.page.locator(".bubble .file")).to_have_text("note.pdf")
    else:
        await tab.says("Please attach again: note.pdf.")


async def test_a_stop_that_arrives_late_spares_the_next_reply(shop, open_tab):
    tab = await open_tab()
    await tab.send("slow one")
    await tab.shows("slow one", "one begins")
    await tab.page.route("**/stop", lambda route: route.abort())
    await tab.button("Stop").click()
    await expect(tab.outgoing).to_contain_text("Stop: not delivered yet")
    await shop.helix.interrupt(shop.id)
    await shop.helix.result(shop.id)
    await shop.helix.send(shop.agent, "slow two", session_id=shop.id)
    await tab.shows("slow one", "one begins", "slow two", "two begins")
    await tab.page.unroute_all(behavior="wait")
    await expect(tab.alert).to_contain_text("The chat has moved on")
    shop.gate.set()
    await tab.shows("slow one", "one begins", "slow two", "two begins and ends")


async def test_a_stop_whose_answer_is_lost_spares_the_continuation(shop, open_tab):
    tab = await open_tab()
    await tab.send("slow one")
    await tab.shows("slow one", "one begins")
    tries = await tab.hold("**/stop")
    await tab.button("Stop").click()
    first = await tries.get()
    await first.fetch()
    await shop.helix.result(shop.id)
    continued = await shop.helix.resume(shop.id)
    await first.abort()
    await (await tries.get()).continue_()
    await expect(tab.alert).to_contain_text("unless an earlier try got through. The chat has moved on")
    assert (await continued.result()).status == "completed"


async def test_a_file_that_is_too_large_is_refused_before_sending_and_the_text_stays(
    shop, open_tab, tmp_path
):
    tab = await open_tab()
    await tab.box.fill("say thanks")
    for name, size in [("large.pdf", 9_000_000), ("fits.pdf", 7_700_000)]:
        (tmp_path / name).write_bytes(bytes(size))
    await tab.page.locator("input[type=file]").set_input_files(tmp_path / "large.pdf")
    await expect(tab.alert).to_have_text("Not attached: large.pdf. A message can carry 7.7 MB of files.")
    await expect(tab.box).to_have_value("say thanks")

    await tab.page.locator("input[type=file]").set_input_files(tmp_path / "fits.pdf")
    await expect(tab.button("Remove fits.pdf")).to_be_visible()
    await tab.button("Send").click()
    await expect(tab.page.locator(".bubble .file")).to_have_text("fits.pdf")
    await tab.rests()


async def test_a_double_click_on_send_sends_once_and_stops_nothing(shop, open_tab):
    tab = await open_tab()
    await tab.box.fill("slow one")
    await tab.button("Send").click()
    await tab.shows("slow one", "one begins")
    # The second click of the pair, as late as it can be: the page has changed under the pointer.
    await tab.page.mouse.down(click_count=2)
    await tab.page.mouse.up(click_count=2)
    await tab.box.fill("say two")
    await tab.button("Send").dblclick()
    await expect(tab.waiting).to_have_text(["say two"])
    await expect(tab.outgoing).to_have_count(0)
    shop.gate.set()
    await tab.shows("slow one", "one begins and ends", "say two", "two")

    await tab.box.fill("half a thought")
    await tab.edit("say three", at=1)
    await tab.button("Save").dblclick()  # Send takes its place.
    await tab.shows("slow one", "one begins and ends", "say three", "three")
    await expect(tab.box).to_have_value("half a thought")


async def test_a_phone_can_send_and_edit_a_message_with_a_long_file_name(shop, open_tab):
    tab, name = await open_tab(**PHONE), "a_very_long_name_" * 8 + ".png"
    picture = {"name": name, "mimeType": "image/png", "buffer": (EXAMPLE / "return-label.png").read_bytes()}

    async def fits(*buttons):
        for button in buttons:
            await expect(tab.button(button)).to_be_in_viewport(ratio=0.99)
        widths = "[document.documentElement, document.querySelector('main')].map((one) => one.scrollWidth)"
        assert await tab.page.evaluate(widths) == [360, 360]

    shop.scripts["hello"] = Reply("```\n" + "wide " * 40 + "\n```")
    await tab.page.locator("input[type=file]").set_input_files(picture)
    await tab.box.fill("hello")
    await fits(f"Remove {name}", "Send")
    await tab.button("Send").tap()
    await tab.rests()
    await fits("Edit")
    await expect(tab.button("Edit")).to_have_css("opacity", "1")
    await tab.edit("slow two")
    await fits("Cancel", "Save")
    await tab.button("Save").click()  # A tap, so soon and in the same place, could count as a double one.
    await tab.shows("slow two", "two begins")
    await fits("Stop", "Send")
    await expect(tab.page.locator(".bubble img")).to_have_js_property("naturalWidth", 256)


async def test_failures_are_told_in_plain_words(shop, open_tab):
    tab = await open_tab()
    await tab.send("Where is order 7?")
    await tab.says("That did not go through. There is no order 7.")
    await expect(tab.page.locator(".tool")).to_have_text("look_up_orderorder_id: 7Did not finish")
    await tab.send("Please fail")
    await expect(tab.alert).to_have_text("This reply failed. The model refused the request.")
    await expect(tab.button("Try again")).to_be_enabled()
    async with tab.behind():
        await shop.helix.send(shop.agent, "slow one", session_id=shop.id)
        await tab.button("Regenerate").click()
        await expect(tab.outgoing).to_contain_text("Regenerate: not done. A reply is still being written.")
    shown = await tab.page.locator("body").inner_text()
    assert "Error" not in shown and shop.id not in shown


async def test_files_from_tools_are_shown_and_downloaded(open_tab):
    tab = await open_tab()
    await tab.send("Send me a label for order 1043")
    await expect(tab.page.locator(".tool img")).to_have_js_property("naturalWidth", 256)
    await tab.rests()
    contents = {
        "return-label.png": (EXAMPLE / "return-label.png").read_bytes(),
        "packing-slip-1043.txt": b"Order 1043: Linen cushion cover",
    }
    for name, data in contents.items():
        async with tab.page.expect_download() as started:
            await tab.page.get_by_role("link", name=name).click()
        download = await started.value
        assert (download.suggested_filename, (await download.path()).read_bytes()) == (name, data)


async def test_markdown_is_rendered_without_raw_html_images_or_script_links(shop, open_tab):
    shop.scripts["show"] = Reply(
        f"**Bold** <b>raw</b> <img src='{shop.url}/raw.png'> ![a chart]({shop.url}/chart.png) "
        f"[run](javascript:void(0)) [help]({shop.url}/help)\n\n| Item |\n|---|\n| Lamp |"
    )
    tab = await open_tab()
    await tab.send("show")
    reply = tab.page.locator(".markdown")
    await expect(reply.locator("td")).to_have_text("Lamp")
    await expect(reply.locator("strong")).to_have_text("Bold")
    await expect(reply).to_contain_text("<b>raw</b>")
    await expect(reply).to_contain_text("a chart")
    await expect(reply.locator("b, img")).to_have_count(0)
    await expect(reply.locator("a")).to_have_text(["help"])


async def test_a_long_chat_opens_at_its_end_and_keeps_the_earlier_pages_that_were_asked_for(shop, open_tab):
    for number in range(23):
        await shop.helix.run(shop.agent, f"say {number}", session_id=shop.id, user_id="demo-customer")
    everything = [text for number in range(24) for text in (f"say {number}", str(number))]
    tab = await open_tab()
    await tab.shows(*everything[6:46])
    await expect(tab.button("Regenerate")).to_be_in_viewport()
    await tab.button("Show earlier messages").click()
    await tab.shows(*everything[:46])
    await tab.send("say 23")
    await tab.shows(*everything)
    await expect(tab.button("Regenerate")).to_be_in_viewport()
    await expect(tab.button("Show earlier messages")).to_have_count(0)


async def test_a_hidden_tab_gives_up_its_stream_and_catches_up_when_it_is_shown(shop, open_tab):
    tab, closed = await open_tab(), []
    set_hidden = """(value) => {
        Object.defineProperty(document, "hidden", { value, configurable: true });
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    await tab.send("slow one")
    await tab.shows("slow one", "one begins")
    tab.page.on("requestfailed", lambda request: closed.append(request.url))
    await tab.page.evaluate(set_hidden, True)
    await eventually(lambda: any("/stream?" in url for url in closed))
    shop.gate.set()
    await shop.helix.result(shop.id)
    await tab.page.evaluate(set_hidden, False)
    await tab.shows("slow one", "one begins and ends")
