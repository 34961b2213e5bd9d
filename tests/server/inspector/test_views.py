"""What the views show of a session and of the whole service, on a desk's screen and on a phone's."""

import re
from datetime import timedelta

import pytest
from playwright.async_api import expect

from helix_dbos import File, ProviderError
from helix_dbos.runtime.service import inspection
from helix_dbos.values.json import dumps
from tests.server.inspector.office import PHONE, button, notice, panel, read_again, status_becomes
from tests.support.sql import execute
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def downloaded(link):
    async with link.page.expect_download() as started:
        await link.click()
    download = await started.value
    return download.suggested_filename, (await download.path()).read_bytes()


async def test_a_session_shows_its_files_summary_handoff_timer_tenant_and_cost(helix, page):
    leaf = File(media_type="image/png", data=b"leaf", filename="leaf.png")
    await helix.run("analyst", ["Assam and Sencha. " * 300, leaf], session_id="s", tenant_id="acme")
    await helix.run("analyst", "chart", session_id="s")
    await helix.run("analyst", "Darjeeling. " * 300, session_id="s")
    assert await helix.compact("s")
    await helix.run("analyst", "bill", session_id="s")
    await helix.send(
        "analyst", "Still there?", session_id="s", at=timedelta(days=3), key="nudge", unless_message=True
    )
    await page.goto("#/session?id=s")

    await expect(panel(page, "Session")).to_contain_text(
        re.compile(r"Now withbillingTenantacme.*Cost\$0\.072$")
    )
    await expect(panel(page, "Handoffs")).to_contain_text("to billing")
    await expect(page.get_by_label("Call transfer_to_billing")).to_contain_text("handed to billing")
    for place in (panel(page, "Summary"), page.get_by_label("Timeline")):
        await place.get_by_text("A summary stands for the first").click()
        await expect(place.get_by_text("They talked of tea.")).to_be_visible()
    await expect(panel(page, "Waiting mail")).to_contain_text(
        re.compile("Timer.*key nudge, unless a message comes first.*due .*Still there?")
    )
    for name, data in (
        ("sales.csv", b"month,teapots\nMay,12\n"),
        ("chart.html", b"<h1>chart</h1>"),
        ("leaf.png", b"leaf"),
    ):
        assert await downloaded(page.get_by_role("link", name=name)) == (name, data)


async def test_what_is_unfolded_stays_so_when_the_state_changes(helix, page):
    await helix.run("analyst", "chart", session_id="s")
    await page.goto("#/session?id=s")
    state = panel(page, "State").locator("pre")
    await expect(state).to_be_visible()
    for charts, is_open in ((2, True), (3, False)):
        await helix.run("analyst", "chart", session_id="s")
        await read_again(page)
        await expect(state).to_contain_text(re.compile(f'("(sales )+",?\\s*){{{charts}}}'))
        await expect(state).to_be_visible(visible=is_open)
        await panel(page, "State").locator("summary").click()


async def test_a_companions_end_is_shown_on_its_idle_parents_page(helix, page, tmp_path):
    await helix.run("desk", f"spawn wait {tmp_path}/go", session_id="s")
    await page.goto("#/session?id=s")
    await expect(panel(page, "Children")).to_contain_text("clerk active")
    (tmp_path / "go").touch()
    await expect(panel(page, "Children")).to_contain_text("clerk completed")


async def test_a_running_session_is_steered_and_queued_for_in_the_operators_name(helix, page, tmp_path):
    await helix.start("desk", f"wait {tmp_path}/go", session_id="s")
    await page.goto("#/session?id=s")
    await expect(page.locator(".live")).to_be_visible()
    for mode in ("Steer", "Queue"):
        await page.get_by_label("When it is read").select_option(label=mode)
        await page.get_by_label("Send a message").fill(f"To {mode}")
        await button(page, "Send").dblclick()
        await expect(page.get_by_label("Send a message")).to_have_value("")
        await expect(panel(page, "Waiting mail")).to_contain_text(
            re.compile(f"manager-4{mode.lower()}.*To {mode}")
        )
    assert [mail.mode for mail in await helix.mailbox("s")] == ["steer", "queue"]
    (tmp_path / "go").touch()
    await expect(page.locator("[data-role=user]", has_text="manager-4")).to_have_count(2)


async def test_a_pasted_id_is_found_and_back_returns_to_the_same_place(helix, page):
    for number in range(20):
        await helix.send("desk", "Later", session_id=f"s{number}", at=timedelta(days=1))
    await helix.run("desk", "spaced", session_id="s3 ")
    await page.set_viewport_size({"width": 1100, "height": 400})
    for pasted, title in (("s2 ", "s2"), ("s3 ", "s3 ")):
        await page.goto("#/sessions")
        await page.get_by_label("Session id").fill(pasted)
        await button(page, "Open").click()
        await status_becomes(page, "completed")
        assert await page.get_by_role("heading", level=1).text_content() == title

    await page.goto("#/sessions")
    link = page.get_by_role("link", name="s0", exact=True)
    await link.scroll_into_view_if_needed()
    await link.focus()
    place = await page.evaluate("scrollY")
    assert place > 300
    await page.keyboard.press("Enter")
    await status_becomes(page, "completed")
    await page.go_back()
    await expect(link).to_be_visible()
    assert await page.evaluate("scrollY") == place


async def test_a_parked_result_is_redelivered_and_schedules_are_listed(url, helix, page, tmp_path):
    outbox = tmp_path / "outbox"
    for session_id in ("first", "second"):
        await helix.run("poster", "hello", session_id=session_id, context={"outbox": str(outbox)})
    execute(url, "UPDATE helix.agent_results SET failing_since = now() - interval '25 hours'")

    async def parked():
        return [result.session_id for result in await helix.owed_results(parked=True)]

    async def both_parked():
        return await parked() == ["first", "second"]

    await eventually(both_parked)
    await page.goto("#/results?parked=true")
    rows = page.locator("tbody tr")
    await expect(rows).to_contain_text(
        [re.compile(f"{name}.*parked.*FileNotFoundError") for name in await parked()]
    )
    outbox.mkdir()
    await button(rows.first, "Redeliver").click()
    await expect(notice(page)).to_contain_text("session first is being tried again")
    await eventually((outbox / "first").exists)
    assert await parked() == ["second"]
    await page.goto("#/session?id=second")
    await button(panel(page, "Owed results"), "Redeliver").click()
    await eventually((outbox / "second").exists)

    await helix.schedule(
        "digest", "desk", "hello", cron="0 0 29 2 *", timezone="Europe/Oslo", tenant_id="acme"
    )
    await helix.schedule("other", "desk", "hello", cron="0 0 29 2 *")
    await page.goto("#/schedules?tenantId=acme")
    await expect(rows).to_have_text([re.compile(r"digestdeskacme0 0 29 2 \* Europe/Oslo.*none yet")])


async def test_the_overview_charts_runs_failures_backlog_and_spend(url, helix, page, tmp_path, monkeypatch):
    for tenant in ("acme", "acme", "globex"):
        await helix.run("desk", "hello", tenant_id=tenant)
    await helix.run("analyst", "hello")
    await helix.run("desk", "refund 7", tenant_id="globex")
    await helix.run("desk", f"fail {tmp_path}/never", session_id="failed", tenant_id="initech")
    # Postgres refuses to look into JSON like this.
    outcome = dumps({"error": {**ProviderError("x", code="provider_rejected").to_json(), "message": "a\0b"}})
    execute(
        url,
        "UPDATE helix.agent_runs SET outcome = %s::text::json WHERE status = 'failed'",
        [outcome.decode()],
    )

    await page.goto("#/overview")
    await expect(panel(page, "Runs").get_by_role("listitem")).to_have_text(
        ["4 completed", "1 paused", "1 failed"]
    )
    await expect(panel(page, "Runs").get_by_role("img")).to_have_count(24)
    await expect(panel(page, "Failures by code").get_by_role("listitem")).to_have_text(
        ["provider_rejected1 run"]
    )
    await expect(panel(page, "Backlog").get_by_role("listitem")).to_have_text(["desk1 paused"])
    tenants = panel(page, "Spend by tenant").get_by_role("listitem")
    await expect(tenants).to_contain_text(["acme$0.024", "globex$0.024", "(no tenant)$0.012"])
    await expect(panel(page, "Spend by agent")).to_contain_text("analyst$0.012")
    widths = [(await piece.bounding_box())["width"] for piece in (await tenants.locator(".piece").all())[:3]]
    assert widths[0] == pytest.approx(2 * widths[2], abs=2)
    await expect(page.get_by_text("too many rows")).to_have_count(0)

    await page.goto("#/overview?tenantId=acme&period=week")
    await expect(panel(page, "Runs").get_by_role("listitem")).to_have_text(["2 completed"])
    await expect(tenants).to_have_text(["acme$0.024"])
    await expect(panel(page, "Backlog")).to_contain_text("No session is")

    monkeypatch.setattr(inspection, "MOST_ROWS", 2)
    await page.goto("#/overview?period=hour")
    await expect(panel(page, "Runs").get_by_role("listitem")).to_have_text(["1 paused", "1 failed"])
    for title in ("Runs", "Spend by agent"):
        await expect(panel(page, title)).to_contain_text("too many rows")


async def test_on_a_phone_every_view_fits_and_a_call_can_be_decided(helix, office):
    name = "a-very-long-name-with-no-room-to-break-".replace("-", "_") * 4
    await helix.run("payer", name, session_id=name, tenant_id=name, user_id=name, metadata={name: name})
    await helix.schedule(name, "desk", "hello", cron="0 0 29 2 *")
    page = await office.sign_in("manager-4", **PHONE)
    for view in ("sessions", "inbox", "overview", "schedules", f"session?id={name}"):
        await page.goto(f"#/{view}")
        await expect(
            page.locator("main :is(td, article, .bars)", has_text=re.compile(f"{name}|pay")).first
        ).to_be_visible()
        assert await page.evaluate("document.documentElement.scrollWidth") <= 360, view
    for control in ("Stop", "Approve", "Deny", "Send"):
        await expect(button(page, control)).to_be_in_viewport(ratio=0.99)
    await button(page, "Details").tap()
    await expect(panel(page, "Session")).to_be_in_viewport()
    assert await page.evaluate("document.documentElement.scrollWidth") <= 360
    await button(page, "Timeline").tap()
    await button(page, "Approve").tap()
    await status_becomes(page, "completed")
