"""A decision is made on the call that the operator read, and every page says what became of it."""

import re

import pytest
from playwright.async_api import expect

from tests.server.inspector.office import PHONE, button, freeze, notice, panel, point_at, status_becomes, thaw

pytestmark = pytest.mark.asyncio(loop_scope="module")


def card_of(page, order):
    return page.get_by_role("article").filter(has=page.locator("pre", has_text=f":{order}}}"))


async def waiting_orders(helix):
    return [call.arguments["order_id"] for call in await helix.pending()]


async def test_a_card_that_someone_else_decides_keeps_its_place_and_names_them(helix, office, page):
    for order in (101, 102):
        await helix.run("desk", f"refund {order}", session_id=f"s{order}")
    rival = await office.sign_in("manager-7")
    for tab in (page, rival):
        await tab.goto("#/inbox")
    await card_of(page, 101).get_by_label("Reason for denying").fill("a duplicate")
    click = await point_at(button(card_of(page, 101), "Approve"))
    place = await card_of(page, 102).bounding_box()

    await button(card_of(rival, 101), "Approve").click()
    await expect(notice(rival)).to_have_text('Approved refund {"order_id":101} in session s101.')
    await expect(card_of(page, 101)).to_contain_text("approved by manager-7")
    await expect(card_of(page, 101)).to_contain_text("Not sent: a duplicate")
    assert await card_of(page, 102).bounding_box() == place
    await click()
    await button(page, "Clear decided").click()
    await expect(page.get_by_role("article")).to_have_count(1)
    assert await waiting_orders(helix) == [102]


async def test_the_slower_of_two_operators_is_told_who_decided(helix, page):
    [call] = (await helix.run("desk", "refund 101", session_id="s")).pending
    await page.goto("#/inbox")
    await expect(button(page, "Approve")).to_be_visible()
    await freeze(page)
    await helix.deny("s", call.tool_call_id, by="manager-7", reason="fraud")
    await button(page, "Approve").click()
    await expect(notice(page)).to_have_text(
        re.compile(r"Nothing changed: .*101.* denied by manager-7: fraud")
    )


async def test_the_next_steps_call_does_not_take_the_place_of_the_one_pointed_at(helix, page):
    [call] = (await helix.run("serial", "go", session_id="s")).pending
    await page.set_viewport_size({"width": 1100, "height": 460})
    await page.goto("#/session?id=s")
    click = await point_at(button(page, "Approve"))
    await helix.approve("s", call.tool_call_id, by="manager-7")
    await expect(button(card_of(page, 102), "Approve")).to_be_attached()
    await expect(card_of(page, 101)).to_contain_text("approved by manager-7")
    await expect(page.locator("article:hover")).to_contain_text("approved by manager-7")
    await click()
    await button(card_of(page, 102), "Deny").click()
    await expect(notice(page)).to_contain_text('Denied refund {"order_id":102}')


async def test_a_button_that_comes_under_a_resting_pointer_takes_a_second_click(helix, page):
    for order in (101, 102):
        await helix.run("desk", f"refund {order}", session_id=f"s{order}")
    await page.goto("#/inbox")
    click = await point_at(button(card_of(page, 101), "Approve"))
    await click()
    await button(page, "Clear decided").and_(page.locator(":enabled")).press("Enter")
    await expect(page.get_by_role("article")).to_have_count(1)
    await click()
    await expect(notice(page)).to_contain_text("changed under the pointer")
    assert await waiting_orders(helix) == [102]
    await click()
    await expect(notice(page)).to_contain_text('Approved refund {"order_id":102}')


async def middle_of(target):
    box = await target.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


async def test_on_a_phone_a_closed_card_keeps_its_place_until_it_is_scrolled_away(helix, office):
    await helix.run("desk", "hello" + "\nline" * 60, session_id="s")
    await helix.run("desk", "refund 202", session_id="s")
    page = await office.sign_in("manager-4", **PHONE)
    await page.goto("#/session?id=s")
    await expect(button(page, "Approve")).to_be_in_viewport()
    aim, place = await middle_of(button(page, "Approve")), await card_of(page, 202).bounding_box()
    await freeze(page)
    await (await helix.resume("s", "refund 203")).result()
    await thaw(page)
    await expect(page.get_by_role("alert")).to_be_empty()
    await expect(button(card_of(page, 203), "Approve")).to_be_attached()
    await expect(card_of(page, 202)).to_contain_text("closed with no answer")
    assert await card_of(page, 202).bounding_box() == pytest.approx(place, abs=2)
    await page.touchscreen.tap(*aim)

    await page.evaluate("scrollTo(0, 0)")
    await expect(card_of(page, 202)).to_have_count(0)
    await button(card_of(page, 203), "Deny").press("Enter")
    await expect(notice(page)).to_contain_text('Denied refund {"order_id":203}')


async def test_a_button_that_comes_to_where_another_was_takes_a_second_tap(helix, office):
    for order in (101, 102, 103):
        await helix.run("desk", f"refund {order}", session_id=f"s{order}")
    page = await office.sign_in("manager-4", **PHONE | {"viewport": {"width": 360, "height": 1600}})
    await page.goto("#/inbox")
    await button(card_of(page, 101), "Approve").tap()
    await expect(button(page, "Clear decided")).to_be_enabled()
    aim = await middle_of(button(card_of(page, 102), "Approve"))
    await button(page, "Clear decided").tap()
    await expect(page.get_by_role("article")).to_have_count(2)
    await page.touchscreen.tap(*aim)
    await expect(notice(page)).to_contain_text("changed under the pointer")
    assert await waiting_orders(helix) == [102, 103]
    await button(card_of(page, 102), "Approve").tap()
    await expect(notice(page)).to_contain_text('Approved refund {"order_id":102}')


async def test_a_call_that_has_the_id_of_the_one_shown_is_not_approved_in_its_place(helix, page):
    await helix.run("desk", "refund 101", session_id="s")
    await page.goto("#/inbox")
    await expect(button(page, "Approve")).to_be_visible()
    await freeze(page)
    await helix.delete("s")
    await helix.run("desk", "refund 102", session_id="s")
    await button(page, "Approve").click()
    await expect(notice(page)).to_contain_text("Nothing changed")
    assert await waiting_orders(helix) == [102]


async def test_deciding_all_of_the_last_page_leads_back_to_the_rest(helix, page):
    await helix.run("desk", "refund " + " ".join(map(str, range(1, 52))), session_id="s")
    await page.goto("#/inbox")
    await page.get_by_role("link", name="Next page").click()
    await expect(page.get_by_role("article")).to_have_count(1)
    last_page = page.url
    await button(page, "Approve").click()
    await expect(page.locator(".pager")).to_have_text("This page has no more.Back to the first page")
    await page.get_by_role("link", name="Back to the first page").click()
    await expect(page.get_by_role("article")).to_have_count(50)
    await page.goto(last_page)
    await expect(page).to_have_url(re.compile("#/inbox$"))


async def test_one_decision_of_two_is_shown_at_once_on_the_root_and_on_the_child(helix, page):
    await helix.run("lead", "refund 101 102", session_id="s")
    [child] = await helix.sessions(parent_session_id="s")
    childs = await page.context.new_page()
    await childs.goto(f"#/session?id={child.session_id}")
    await page.goto("#/session?id=s")
    await button(card_of(page, 101), "Approve").click()
    for tab in (page, childs):
        await expect(card_of(tab, 101)).to_contain_text("approved by manager-4")
        await expect(tab.get_by_label("Timeline").locator(".outcome")).to_have_text(
            ["approved by manager-4", "needs approval"]
        )

    await button(card_of(page, 102), "Deny").click()
    await status_becomes(page, "completed")
    await page.reload()
    await expect(page.get_by_label("Call cashier").locator(".outcome")).to_have_text(
        ["approved by manager-4", "denied by manager-4"]
    )
    await expect(childs.get_by_label("Call refund")).to_have_text(
        [re.compile("101.*Order 101 is refunded"), re.compile("102.*was denied")]
    )


async def test_a_child_offers_only_what_can_work_and_stopping_it_withdraws_its_call(helix, page):
    await helix.run("lead", "refund 101", session_id="s")
    inbox = await page.context.new_page()
    await inbox.goto("#/inbox")
    await expect(button(inbox, "Approve")).to_be_visible()
    await page.goto("#/session?id=s")
    await panel(page, "Children").get_by_role("link").click()
    await expect(page.get_by_role("link", name="Answer this on the root session")).to_have_attribute(
        "href", "#/session?id=s"
    )
    controls = page.locator(".controls, article, footer").get_by_role("button")
    await expect(controls.filter(has_not_text="Go to the latest")).to_have_text(["Stop"])

    await button(page, "Stop").click()
    await status_becomes(page, "interrupted")
    await expect(controls.filter(has_not_text="Go to the latest")).to_have_count(0)
    await expect(page.get_by_text("This is a sub-agent.").get_by_role("link")).to_have_text("s")
    await expect(inbox.get_by_role("article")).to_contain_text("withdrawn, because its sub-agent was stopped")
    await expect(button(inbox, "Approve")).to_have_count(0)


async def test_a_card_has_enough_to_decide_by_and_the_inbox_filters_by_tenant(helix, page):
    owner = {"tenant_id": "acme", "user_id": "u1"}
    await helix.run("desk", "broken teapot", session_id="s", **owner)
    await helix.run("desk", "refund 101", session_id="s", **owner)
    await helix.run("desk", "refund 102", tenant_id="globex")
    await page.goto("#/inbox")
    await expect(page.get_by_role("article")).to_have_count(2)
    await page.get_by_label("Tenant").fill("acme ")
    await button(page, "Filter").click()
    await expect(page.get_by_role("article")).to_have_count(1)
    await expect(card_of(page, 101)).to_contain_text("Agent deskTenant acmeUser u1")
    await expect(page.get_by_label("Recent messages").locator("dd")).to_contain_text(
        ["broken teapot", "Reply 1: broken", "refund 101", "Let me see."]
    )


async def test_an_approval_is_edited_and_a_refused_edit_is_kept(helix, page):
    await helix.run("payer", "go", session_id="s")
    await page.goto("#/session?id=s")
    await button(page, "Edit").click()
    await expect(page.locator(".editor label")).to_have_text(["amount (JSON)", "note"])
    amount = page.get_by_label("amount")
    for typed, refusal in (("fifty", "must be JSON"), ('"fifty"', "validation_error")):
        await amount.fill(typed)
        await button(page, "Approve").click()
        await expect(notice(page)).to_contain_text(refusal)
    await page.reload()
    await expect(amount).to_have_value('"fifty"')

    await amount.fill("50")
    await page.get_by_label("note").fill("half a teapot")
    await button(page, "Approve").click()
    await expect(notice(page)).to_contain_text('"amount":50')
    await expect(page.get_by_label("Call pay")).to_contain_text(
        re.compile(r'by manager-4 with the edit \{"amount":50.*900.*Paid 50 for half a teapot')
    )


async def test_a_message_to_a_paused_session_cancels_no_call_unless_the_operator_says_so(helix, page):
    await helix.run("desk", "refund 101", session_id="s")
    await page.goto("#/session?id=s")
    box, warning = page.get_by_label("Send a message"), page.get_by_label("Calls are waiting")
    await box.fill("Please hurry")
    await box.press("Enter")
    await expect(warning).to_contain_text("paused for 1 call")
    assert (await helix.mailbox("s")).items == []
    await button(warning, "Wait behind them").click()
    await expect(box).to_have_value("")
    await expect(panel(page, "Waiting mail")).to_contain_text(re.compile("manager-4.*Please hurry"))
    assert await waiting_orders(helix) == [101]
    await button(page, "Withdraw").click()
    await expect(panel(page, "Waiting mail")).to_have_count(0)

    await box.fill("Never mind")
    await button(page, "Send").click()
    await button(warning, "Cancel the calls").click()
    await status_becomes(page, "completed")
    await expect(page.get_by_label("Call refund")).to_contain_text("closed with no answer")
    said = [(one.author, one.text) for one in await helix.messages("s") if one.role == "user"]
    assert said == [(None, "refund 101"), ("manager-4", "Never mind")]


async def test_a_stale_page_neither_stops_a_later_run_nor_cancels_its_calls(helix, page):
    [call] = (await helix.run("serial", "go", session_id="s")).pending
    await page.goto("#/session?id=s")
    await status_becomes(page, "paused")
    await freeze(page)
    await helix.approve("s", call.tool_call_id)
    await helix.result("s")
    await page.get_by_label("Send a message").fill("Never mind")
    await button(page, "Send").click()
    for control in ("Cancel the calls", "Stop"):
        async with page.expect_response(lambda response: response.request.method == "POST") as answered:
            await button(page, control).click()
        assert (await answered.value).status == 409
        await expect(notice(page)).to_contain_text("moved on to another run")
    assert await waiting_orders(helix) == [102]
    await thaw(page)
    await expect(card_of(page, 102)).to_be_visible()
    await expect(page.get_by_label("Send a message")).to_have_value("Never mind")
