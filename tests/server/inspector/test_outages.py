"""The page when the server, the database or the login is away."""

import asyncio
import re
import subprocess
from contextlib import asynccontextmanager

import pytest
from playwright.async_api import expect
from starlette.exceptions import HTTPException
from starlette.responses import HTMLResponse, RedirectResponse
from starlette.routing import Mount, Route, Router

from helix_dbos import Helix
from helix_dbos.store.migrator import migrate
from helix_dbos.testing.postgres import ThrowawayPostgres
from tests.cli.agents import desk
from tests.server.inspector.office import button, notice, office_of, read_again, reserved_port, status_becomes
from tests.support.programs import require
from tests.support.serving import serving
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")

NGINX = """
daemon off; master_process off; pid nginx.pid; events {{}}
http {{
    access_log off;
    client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
    server {{
        listen 127.0.0.1:{port};
        location /ops/helix/ {{ proxy_pass {url}/inspector/; }}
        location /login {{ proxy_pass {url}; }}
    }}
}}
"""


def signed_out(page):
    return page.get_by_role("heading", name="Sign in again")


async def test_signing_out_clears_a_running_session_and_keeps_the_draft_for_its_author(
    helix, office, page, tmp_path
):
    await helix.start(desk, f"wait {tmp_path}/go", session_id="s")
    await page.goto("#/session?id=s")
    await expect(page.locator(".live")).to_contain_text("First half.")
    await page.get_by_label("Send a message").fill("Half a thought")
    office.signed_in.clear()
    await expect(signed_out(page)).to_be_visible()
    await expect(page.locator("body")).not_to_contain_text(re.compile("First half|manager-4"))
    assert (await page.request.get("api/live?sessionId=s&after=0")).status == 403

    office.signed_in |= {"manager-4", "manager-7"}
    for operator, draft in (("manager-7", ""), ("manager-4", "Half a thought")):
        await page.context.add_cookies([{"name": "operator", "value": operator, "url": office.origin}])
        await read_again(page)
        await expect(page.locator("#operator")).to_have_text(operator)
        await expect(page.get_by_label("Send a message")).to_have_value(draft)


async def test_stop_works_with_more_tabs_on_running_sessions_than_the_browser_has_connections(
    helix, page, tmp_path
):
    await helix.start(desk, f"wait {tmp_path}/never", session_id="s")
    tabs = [page, *[await page.context.new_page() for _ in range(6)]]
    for tab in tabs:
        await tab.goto("#/session?id=s")
        await expect(tab.locator(".live")).to_contain_text("First half.")
    await button(page, "Stop").click()
    for tab in tabs:
        await status_becomes(tab, "interrupted")


async def test_a_read_that_hangs_is_announced_and_holds_up_neither_stop_nor_later_reads(helix, page):
    await helix.run(desk, "refund 7", session_id="s")
    await page.clock.install()
    await page.goto("#/session?id=s")
    await status_becomes(page, "paused")

    async def hang_one_read():
        hung = []
        await page.route("**/api/session?*", lambda route: hung.append(route), times=1)
        await eventually(lambda: hung)

    await hang_one_read()
    await page.clock.fast_forward(6_000)
    await expect(page.get_by_role("alert")).to_contain_text("may be out of date")
    await button(page, "Stop").click()
    await status_becomes(page, "interrupted")
    await expect(page.get_by_role("alert")).to_be_empty()

    await hang_one_read()
    await (await helix.resume("s")).result()
    await page.clock.fast_forward(31_000)
    await status_becomes(page, "completed")


async def test_with_the_server_stopped_nothing_looks_done_and_nothing_typed_is_lost(helix, office, page):
    await helix.run(desk, "refund 7", session_id="s")
    await page.goto("#/session?id=s")
    await page.get_by_label("Reason for denying").fill("too late")
    await office.stop_server()
    await expect(page.get_by_role("alert")).to_contain_text(re.compile("did not answer.*may be out of date"))
    await button(page, "Deny").click()
    await expect(notice(page)).to_have_text("The server did not answer. Check whether that took effect.")

    await office.start_server()
    await button(page, "Deny").click()
    await expect(page.get_by_label("Call refund")).to_contain_text("denied by manager-4: too late")
    await expect(page.get_by_role("alert")).to_be_empty()


async def test_a_message_whose_answer_is_lost_stays_in_the_box_and_is_sent_once(helix, page):
    await helix.run(desk, "hello", session_id="s")
    await page.goto("#/session?id=s")

    async def lose_answer(route):
        await route.fetch()
        await route.abort()

    await page.route("**/api/send", lose_answer, times=1)
    box = page.get_by_label("Send a message")
    await box.fill("Once only")
    await box.press("Enter")
    await expect(notice(page)).to_contain_text("did not answer")
    await page.reload()
    await expect(box).to_be_visible()  # It is hidden, and takes no key, until the session has been read.
    await expect(box).to_have_value("Once only")
    await box.press("Enter")
    await expect(box).to_have_value("")
    await helix.result("s")
    assert (await helix.mailbox("s")).items == []
    assert [message.text for message in await helix.messages("s")].count("Once only") == 1


async def test_with_postgres_stopped_the_page_says_so_and_then_recovers(browser):
    with ThrowawayPostgres() as postgres:
        migrate(postgres.url)
        async with (
            Helix(postgres.url, agents=[desk], drain_timeout=0.1) as helix,
            office_of(helix, browser) as office,
        ):
            await helix.run(desk, "refund 7", session_id="s")
            page = await office.sign_in("manager-4")
            await page.goto("#/inbox")
            await expect(button(page, "Approve")).to_be_visible()
            await asyncio.to_thread(postgres.stop)
            await button(page, "Approve").click()
            await expect(page.get_by_role("alert")).to_contain_text("may be out of date")
            await expect(notice(page)).to_contain_text("transport_error")

            await asyncio.to_thread(postgres.start)
            await expect(page.get_by_role("alert")).to_be_empty()
            await eventually(lambda: approved(page))


async def approved(page):
    """Connections come back one by one, so a try may still be refused."""
    async with page.expect_response("**/api/answer") as answered:
        await button(page, "Approve").press("Enter")
    accepted = (await answered.value).ok
    await expect(notice(page)).to_contain_text("Approved refund" if accepted else "transport")
    return accepted


def app_with_login(helix):
    async def operator(request):
        if name := request.cookies.get("operator"):
            return name
        raise HTTPException(302, headers={"Location": "/login"})

    async def login(request):
        if request.method == "GET":
            return HTMLResponse("<form method=post action=/login><button>Log in</button></form>")
        response = RedirectResponse("/ops/helix/", 303)
        response.set_cookie("operator", "manager-4")
        return response

    inspector = Mount("/inspector", helix.inspector(authorize=operator))
    return Router([Route("/login", login, methods=["GET", "POST"]), inspector])


@asynccontextmanager
async def behind_nginx(url, folder):
    with reserved_port() as port:
        (folder / "nginx.conf").write_text(NGINX.format(port=port, url=url))
        with subprocess.Popen([require("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as nginx:
            try:
                await eventually((folder / "nginx.pid").exists)  # It is written once the port is open.
                yield f"http://127.0.0.1:{port}"
            finally:
                nginx.kill()


async def test_behind_nginx_and_a_prefix_a_login_redirect_asks_to_sign_in_and_comes_back(
    helix, office, tmp_path
):
    await helix.start(desk, f"wait {tmp_path}/go", session_id="s")
    async with serving(app_with_login(helix)) as url, behind_nginx(url, tmp_path) as origin:
        page = await (await office.profile(f"{origin}/ops/helix/")).new_page()
        await page.goto("/ops/helix")
        await button(page, "Log in").click()
        await page.get_by_role("link", name="s", exact=True).click()
        await expect(page.locator(".live")).to_contain_text("First half.")
        await page.get_by_label("Send a message").fill("Be brief")

        await page.context.clear_cookies()
        await expect(signed_out(page)).to_be_visible()
        await button(page, "Sign in").click()
        await button(page, "Log in").click()
        await expect(page.get_by_label("Send a message")).to_have_value("Be brief")
        await button(page, "Send").click()
        await expect(page.get_by_label("Waiting mail")).to_contain_text("Be brief")
        await page.close()
