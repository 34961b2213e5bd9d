"""A message whose answer was lost is delivered once, whatever the operator does next."""

import pytest
from playwright.async_api import expect

from tests.server.inspector.office import button, freeze, notice, panel, status_becomes
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")

TEXT = "Ask for a receipt"


async def typed_into(page, status):
    await page.goto("#/session?id=s")
    await status_becomes(page, status)
    box = page.get_by_label("Send a message")
    await box.fill(TEXT)
    return box


async def press_and_lose_the_answer(page, name):
    async def lose_answer(route):
        await route.fetch()
        await route.abort()

    await page.route("**/api/send", lose_answer, times=1)
    await button(page, name).press("Enter")
    await expect(notice(page)).to_contain_text("did not answer")


async def read_and_waiting(helix):
    await helix.result("s")
    read = [message.text for message in await helix.messages("s")].count(TEXT)
    return read, len((await helix.mailbox("s")).items)


async def test_a_text_that_is_changed_and_changed_back_is_the_same_message(helix, page):
    await helix.run("desk", "hello", session_id="s")
    box = await typed_into(page, "completed")
    await press_and_lose_the_answer(page, "Send")
    await expect(page.get_by_label("Timeline")).to_contain_text(TEXT)
    for text in (f"{TEXT}x", "", TEXT):
        await box.fill(text)
    await box.press("Enter")
    await expect(notice(page)).to_contain_text("already been delivered")
    await expect(box).to_have_value("")
    assert await read_and_waiting(helix) == (1, 0)

    await box.fill(TEXT)
    await box.press("Enter")
    await expect(box).to_have_value("")
    await expect(page.locator("[data-role=user]", has_text=TEXT)).to_have_count(2)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("Wait behind them", "Cancel the calls", (1, 0)),
        ("Cancel the calls", "Wait behind them", (1, 0)),
        ("Cancel the calls", "Cancel the calls", (1, 0)),
        ("Wait behind them", "Wait behind them", (0, 1)),
    ],
)
async def test_a_message_goes_once_whichever_way_each_try_takes(helix, page, first, second, expected):
    await helix.run("desk", "refund 7", session_id="s")
    box = await typed_into(page, "paused")
    await freeze(page)
    await box.press("Enter")
    await press_and_lose_the_answer(page, first)
    await button(page, second).press("Enter")
    await expect(box).to_have_value("")
    assert await read_and_waiting(helix) == expected


async def test_a_second_way_is_not_tried_while_the_first_is_unanswered(helix, page):
    await helix.run("desk", "refund 7", session_id="s")
    box, held = await typed_into(page, "paused"), []
    await page.route("**/api/send", lambda route: held.append(route))
    await box.press("Enter")
    await button(page, "Wait behind them").press("Enter")
    await eventually(lambda: held)
    await button(page, "Cancel the calls").press("Enter")
    await held[0].continue_()
    await expect(box).to_have_value("")
    await expect(panel(page, "Waiting mail")).to_contain_text(TEXT)
    assert (len(held), await read_and_waiting(helix)) == (1, (0, 1))


async def test_a_text_whose_first_try_was_withdrawn_is_kept_and_can_be_sent_anew(helix, page):
    await helix.run("desk", "refund 7", session_id="s")
    box = await typed_into(page, "paused")
    await box.press("Enter")
    await press_and_lose_the_answer(page, "Wait behind them")
    await button(page, "Withdraw").press("Enter")
    await expect(notice(page)).to_have_text("The message is withdrawn.")
    await button(page, "Wait behind them").press("Enter")
    await expect(notice(page)).to_contain_text("Nothing was sent")
    await expect(box).to_have_value(TEXT)
    assert await read_and_waiting(helix) == (0, 0)

    await button(page, "Wait behind them").press("Enter")
    await expect(box).to_have_value("")
    assert await read_and_waiting(helix) == (0, 1)
