"""The inspector's main flows, in Chromium."""

import re
from datetime import timedelta

import pytest
import pytest_asyncio
from playwright.async_api import expect

from helix_dbos import Helix
from tests.cli.agents import desk
from tests.server.inspector.office import button, panel, status_becomes
from tests.support.replicas import QUICK_FAILOVER, Replicas

pytestmark = pytest.mark.asyncio(loop_scope="module")

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"


async def tab_to(page, target):
    await expect(target).to_be_visible()
    for _ in range(30):
        await page.keyboard.press("Tab")
        if await target.evaluate("node => node === document.activeElement"):
            return
    pytest.fail(f"The keyboard cannot reach {target}")


async def test_sessions_are_listed_filtered_and_opened(helix, page):
    await helix.run(desk, "delegate hello", session_id="a/b?c#d", user_id="u1", metadata={"plan": "pro"})
    await page.goto("/admin/agents")
    ids = page.locator("tbody td:first-child")
    await expect(ids).to_have_text(["a/b?c#d"])
    await helix.run(desk, "refund 7", session_id="waiting", user_id="u2")
    await expect(ids).to_have_text(["waiting", "a/b?c#d"])

    await page.get_by_label("Status").select_option("paused")
    await button(page, "Filter").click()
    await expect(ids).to_have_text(["waiting"])
    await page.goto("#/sessions?metadata=nonsense")
    await expect(page.get_by_role("alert")).to_contain_text("must be a JSON object")
    await page.get_by_label("Metadata").fill('{"plan": "pro"}')
    await page.keyboard.press("Enter")
    await expect(ids).to_have_text(["a/b?c#d"])

    await ids.get_by_role("link").click()
    await expect(page.get_by_label("Timeline")).to_contain_text("Done: Reply 1: hello")
    await expect(page.locator(".ended")).to_contain_text(re.compile(r"3 requests.*2,400 in, 68 out.*\d m?s"))
    await page.get_by_label("Children").get_by_role("link").click()
    await expect(panel(page, "Session")).to_contain_text("Agentclerk")


async def test_the_inbox_is_worked_through_by_keyboard_alone(helix, page):
    await helix.run(desk, f"refund {2**60 + 1} 8", session_id="s")
    await page.goto("")
    await tab_to(page, page.get_by_role("link", name="Inbox 2"))
    await page.keyboard.press("Enter")
    cards = page.get_by_role("article")
    await expect(cards.first).to_contain_text(str(2**60 + 1))
    await tab_to(page, button(cards.first, "Approve"))
    await page.keyboard.press("Enter")
    await expect(cards.first).to_contain_text("approved by manager-4")

    await tab_to(page, cards.last.get_by_label("Reason for denying"))
    await page.keyboard.type("too ")
    async with page.expect_response("**/api/inbox"):  # A refresh must not take the typing or the focus.
        pass
    await page.keyboard.type("late")
    await tab_to(page, button(page, "Deny"))
    await page.keyboard.press("Space")
    await expect(page.get_by_text("Nothing is waiting.")).to_be_visible()

    assert (await helix.result("s")).state.refunded == [2**60 + 1]
    await page.goto("#/session?id=s")
    for fact in ("approved by manager-4", "denied by manager-4: too late", "state/refunded"):
        await expect(page.get_by_label("Timeline")).to_contain_text(fact)


async def test_an_approver_reads_the_mail_that_waits_and_sees_who_wrote_what(helix, page):
    await helix.run(desk, "refund 7", session_id="s")
    await page.goto("#/inbox")
    await page.get_by_label("Reason for denying").fill("typed")
    await helix.send(desk, MARKUP, session_id="s", author="<i>ada</i>")
    mail = page.get_by_label("Waiting mail")
    await expect(mail.get_by_role("listitem")).to_contain_text(["<i>ada</i>steer"])
    await expect(mail.locator(".text")).to_have_text(MARKUP)
    await expect(page.get_by_label("Reason for denying")).to_have_value("typed")

    for day in range(1, 51):
        await helix.send(desk, f"Day {day}", session_id="s", at=timedelta(days=day))
    await mail.get_by_role("link", name="Read the rest").click()
    await expect(mail.get_by_role("listitem")).to_have_count(50)
    await button(page, "Show more mail").click()
    await expect(mail.get_by_role("listitem").last).to_contain_text(re.compile("due .*Day 50"))
    await helix.append("s", "I will look.", role="assistant", author="bo")
    await expect(mail).to_contain_text("I will look.")

    await button(page, "Approve").click()
    await status_becomes(page, "completed")
    await expect(mail).not_to_contain_text("ada")
    for role, header in (("user", "User<i>ada</i>"), ("assistant", "Agentboappended")):
        await expect(page.locator(f"[data-role={role}] header", has_text=header)).to_have_count(1)


async def test_a_call_that_waits_for_a_signal_names_it_and_offers_no_answer(helix, page):
    await helix.run(desk, "ship", session_id="s")
    for view in ("#/inbox?kind=signal", "#/session?id=s"):
        await page.goto(view)
        card = page.get_by_role("article")
        await expect(card).to_contain_text("waits for the signal parcel-7")
        await expect(card.locator("button, input")).to_have_count(0)
    await helix.signal("parcel-7")
    await status_becomes(page, "completed")
    await button(page, "Clear decided").click()
    await expect(card).to_have_count(0)
    await expect(page.get_by_label("Call ship")).to_contain_text("the signal parcel-7 came")


async def test_a_session_that_a_timer_created_shows_the_timer(helix, page):
    await helix.send(desk, "Later", session_id="s", at=timedelta(days=1))
    await page.goto("#/session?id=s")
    await expect(page.get_by_label("Waiting mail")).to_contain_text("Later")
    await helix.append("s", "Welcome.", role="assistant")
    await expect(page.locator("[data-role=assistant] .text")).to_have_text("Welcome.")
    await helix.run(desk, "hello", session_id="s")
    await expect(page.locator("[data-role=assistant] .text")).to_have_text(["Welcome.", "Reply 1: hello"])


async def test_a_run_is_watched_live_stopped_and_resumed(helix, page, tmp_path):
    await helix.run(desk, "hello", session_id="s")
    await page.goto("#/session?id=s")
    await status_becomes(page, "completed")
    await helix.start(desk, f"wait {tmp_path}/go", session_id="s")
    await expect(page.locator(".live")).to_contain_text("First half.")
    await button(page, "Stop").click()
    await status_becomes(page, "interrupted")
    await expect(page.locator(".live")).to_have_count(0)
    await button(page, "Resume").click()
    await expect(page.locator(".live .text")).to_have_text("First half.")
    (tmp_path / "go").touch()
    await status_becomes(page, "completed")
    await expect(page.locator("[data-role=assistant] .text")).to_have_text(
        ["Reply 1: hello", "First half.", "First half. Second half."]
    )


async def test_a_failure_is_typed_and_can_be_retried_and_forked(helix, page, tmp_path):
    await helix.run(desk, "hello", session_id="s")
    await helix.run(desk, f"fail {tmp_path}/mended", session_id="s")
    await page.goto("#/session?id=s")
    await expect(page.locator(".box.error")).to_have_text("provider_rejected The model refused.")
    (tmp_path / "mended").touch()
    await button(page, "Retry").click()
    await expect(page.locator(".text").last).to_have_text("Reply 2: fail")

    await button(page, "Fork from checkpoint 2").click()
    await expect(page.get_by_role("heading", level=1)).not_to_have_text("s")
    await expect(page.locator(".text")).to_have_text(["hello", "Reply 1: hello"])
    assert len((await helix.sessions()).items) == 2
    await expect(panel(page, "Session")).to_contain_text("Forked froms")
    await panel(page, "Session").get_by_role("link").click()
    await expect(page.get_by_role("heading", level=1)).to_have_text("s")
    await page.go_back()
    await helix.delete("s")
    await expect(panel(page, "Session")).to_contain_text("Forked froma deleted session")


def replica_of(url):
    return Helix(url, agents=[desk], **QUICK_FAILOVER)


class TestFromAProcessThatRunsNothing:
    @pytest_asyncio.fixture(loop_scope="module")
    async def helix(self, url):
        async with Helix(url, worker=False) as helix:
            yield helix

    async def test_a_takeover_is_shown_and_the_dead_attempts_text_is_not(self, url, helix, page, tmp_path):
        with Replicas(tmp_path / "replicas") as replicas:
            first = await replicas.start(replica_of, url)
            await helix.start("desk", f"stumble {tmp_path}/mark", session_id="s")
            await page.goto("#/session?id=s")
            await expect(page.locator(".live")).to_contain_text("A false start")
            first.kill()
            (tmp_path / "mark").touch()
            await replicas.start(replica_of, url)
            await status_becomes(page, "completed")
        await expect(page.locator(".run")).to_contain_text("takeover")
        await expect(page.locator("[data-role=assistant] .text")).to_have_text(["Reply 1: stumble"])


async def test_text_is_only_text_and_context_never_leaves_the_server(helix, page):
    options = {
        "tenant_id": MARKUP,
        "user_id": MARKUP,
        "metadata": {MARKUP: MARKUP},
        "context": {"tenant": "trusted-value"},
    }
    await helix.run(desk, f"parrot {MARKUP}\u202e\u200f", session_id=MARKUP, **options)
    answers = set()
    page.on("response", lambda response: answers.add(response.url))
    await page.goto("")
    await page.get_by_role("link", name=MARKUP).click()
    await expect(page.get_by_label("Timeline")).to_contain_text(f"ValueError: {MARKUP}\\u202e\\u200f")
    await expect(page.locator("main img, main b")).to_have_count(0)
    await helix.run(desk, "refund 7", session_id=MARKUP)
    await helix.schedule(MARKUP, desk, "hello", cron="@yearly", context=options["context"])
    for view in ("#/inbox", "#/overview", "#/schedules"):
        await page.goto(view)
        await expect(page.locator("main")).to_contain_text(MARKUP)
        await expect(page.locator("main img, main b")).to_have_count(0)
    assert any("api/session?" in address for address in answers)
    for address in list(answers):
        assert "trusted-value" not in await (await page.request.get(address)).text()
