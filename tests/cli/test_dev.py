import re
import socket

import httpx
import psycopg
from playwright.async_api import expect

from tests.cli.commands import DESK, helix_dbos, on_a_terminal
from tests.support.browser import browser_page
from tests.support.waiting import PATIENCE


def origin_of(terminal):
    terminal.expect("/inspector/")
    return re.search(r"http://127\.0\.0\.1:\d+", terminal.text)[0]


async def test_a_conversation_is_held_in_the_inspector_and_ctrl_c_ends_it_in_mid_stream(url, tmp_path):
    with on_a_terminal("dev", DESK, "--port", "0", url=url) as terminal:
        async with browser_page() as page:
            await page.goto(origin_of(terminal))
            await page.get_by_label("Start a session with desk").fill("refund 7")
            await page.keyboard.press("Enter")
            await page.get_by_role("button", name="Approve").click()
            await expect(page.get_by_role("status", name="Status")).to_have_text("completed")
            await page.get_by_label("Send a message").fill(f"wait {tmp_path}/never")
            await page.get_by_role("button", name="Send").click()
            await expect(page.locator(".live")).to_contain_text("First half.")
            terminal.type("\x03")
            assert terminal.exit_code() == 0
            assert "Traceback" not in terminal.text
            await expect(page.get_by_role("alert")).to_contain_text("did not answer")


def test_the_routes_answer_only_to_loopback_names_and_their_own_origin(url):
    with (
        on_a_terminal("dev", DESK, "--port", "0", url=url) as terminal,
        httpx.Client(base_url=origin_of(terminal), trust_env=False, timeout=PATIENCE) as http,
    ):
        start, port = {"agentType": "desk", "message": "hello"}, http.base_url.port
        for headers in [
            {"host": "rebound.test"},
            {"host": f"localhost.rebound.test:{port}", "sec-fetch-site": "same-origin"},
            {"origin": "http://elsewhere.test"},
            {"origin": f"http://127.0.0.1:{port + 1}"},
        ]:
            assert http.post("/start", json=start, headers=headers).status_code == 403
            assert http.get("/inspector/api/sessions", headers=headers).status_code == 403
        assert http.get("/inspector/api/sessions").json()["items"] == []

        own = {"host": f"localhost:{port}", "origin": f"http://localhost:{port}"}
        session_id = http.post("/start", json=start, headers=own).json()["sessionId"]
        assert "event: end" in http.get("/sse", params={"sessionId": session_id}).text


def test_every_unknown_path_is_a_typed_404(url):
    with (
        on_a_terminal("dev", DESK, "--port", "0", url=url) as terminal,
        httpx.Client(base_url=origin_of(terminal), trust_env=False, timeout=PATIENCE) as http,
    ):
        for path in ("/nowhere", "/inspector/nowhere", "/two%0Alines"):  # No mount matches a line break.
            response = http.get(path)
            assert (response.status_code, response.json()["code"]) == (404, "not_found"), path


def test_a_port_that_is_taken_is_one_line(url):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        [line] = helix_dbos(
            "dev", DESK, "--port", taken.getsockname()[1], url=url, code=1
        ).stderr.splitlines()
    assert "Choose another with --port" in line


def test_neither_run_nor_dev_expires_an_apps_old_chunks(url):
    helix_dbos("run", DESK, "hello", "--session", "old", url=url)
    with psycopg.connect(url) as db:
        db.execute("UPDATE helix.agent_runs SET ended_at = ended_at - interval '2 days'")
    helix_dbos("run", DESK, "hello", url=url)
    with (
        on_a_terminal("dev", DESK, "--port", "0", url=url) as terminal,
        httpx.Client(base_url=origin_of(terminal), trust_env=False, timeout=PATIENCE) as http,
    ):
        http.post("/start", json={"agentType": "desk", "sessionId": "new", "message": "hello"})
        for session_id in ("new", "old"):
            assert "text_delta" in http.get("/sse", params={"sessionId": session_id}).text
