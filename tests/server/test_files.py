"""Files, attachments and large results over HTTP, and compaction behind /chat."""

import base64
import json

import pytest
from starlette.routing import Mount, Router

from helix_dbos import File, NotFoundError, ToolContext
from helix_dbos.client import HelixClient
from helix_dbos.store import loading
from helix_dbos.testing import Call, Reply
from tests.server.chat.desk import chunks_of, text_of, user
from tests.server.desk import authenticate, site_of
from tests.server.routes import refusal
from tests.support.agents import forget
from tests.support.browser import browser_page
from tests.support.windows import Windowed, long_lived, said, topics_in

PAGE = "<script>document.title = 'ran'</script>"
NAME = 'a/../é "x";.html'
PICTURE = File(media_type="image/png", data=b"\x89PNG\0", filename="a.png")
INLINE = f"data:image/png;base64,{base64.b64encode(PICTURE.data).decode()}"


async def publish(ctx: ToolContext, text: str) -> str:
    """Write a page."""
    ctx.files.put(NAME, text)
    ctx.files.put("odd", b"", "text/html; é")
    return "long " * 5000


def script(messages):
    last = messages[-1]
    return Reply(calls=[Call("publish", {"text": last.text})]) if "<" in last.text else Reply("done")


@pytest.fixture
def model():
    return Windowed(4000, script=script)


@pytest.fixture
async def helix(serve, model):
    return await serve(long_lived(model, tools=[publish]))


@pytest.fixture
async def site(helix):
    apps = {name: helix.asgi(authenticate=authenticate, on_busy=name) for name in ("reject", "queue")}
    apps["open"] = helix.asgi(allow_unauthenticated=True)
    async with site_of(Router([Mount(f"/{name}", app) for name, app in apps.items()])) as site:
        site.client = HelixClient(f"{site.url}/reject", http_client=site.http)
        yield site


async def get(site, path, **query):
    return await site.http.get(f"/reject/{path}", params={"sessionId": "s", **query})


async def post(site, message, mount="reject", **fields):
    return chunks_of(await site.http.post(f"/{mount}/chat", json={"id": "s", "message": message, **fields}))


async def test_the_owner_lists_and_downloads_and_nobody_else_does(helix, site):
    await helix.run("agent", PAGE, session_id="s", user_id="u1")
    assert [file.name async for file in (await site.client.files("s", limit=1)).all()] == [NAME, "odd"]
    assert await site.client.file("s", NAME) == await helix.file("s", NAME)
    assert (await site.client.file("s", "odd")).media_type == "application/octet-stream"
    with pytest.raises(NotFoundError, match="no file named"):
        await site.client.file("s", "missing")
    for query in ({}, {"name": "a", "digest": "b"}, {"name": "\0"}):
        assert refusal(await get(site, "file", **query)) == (400, "validation_error")
    site.http.headers["x-user"] = "u2"
    assert [(await get(site, path, name=NAME)).status_code for path in ("file", "files")] == [404, 404]


@pytest.mark.parametrize(("may_read", "status"), [(True, 200), (False, 404)])
async def test_a_download_needs_the_right_to_read_and_no_other(helix, may_read, status):
    await helix.run("agent", PAGE, session_id="s", user_id="u2")
    app = helix.asgi(
        authenticate=authenticate, authorize=lambda access: (access.action == "read") == may_read
    )
    async with site_of(app) as site:
        response = await site.http.get("/file", params={"sessionId": "s", "name": NAME})
    assert (response.status_code, response.text == PAGE) == (status, may_read)


async def test_a_browser_saves_a_page_and_does_not_run_it(helix, site):
    await helix.run("agent", PAGE, session_id="s")
    address = site.http.build_request("GET", "/open/file", params={"sessionId": "s", "name": NAME}).url
    async with browser_page() as page:
        await page.set_content(f'<a href="{address}">Get</a>')
        async with page.expect_download() as downloading:
            await page.click("a")
        download = await downloading.value
        assert (await download.path()).read_text() == PAGE and "/" not in download.suggested_filename
        assert await page.title() == ""


@pytest.mark.parametrize(("path", "key"), [("messages", "items"), ("snapshot", "messages")])
async def test_bytes_are_inline_unless_links_are_asked_for(helix, site, path, key):
    await helix.run("agent", [PAGE, PICTURE], session_id="s", user_id="u1")
    opening, _, result, _ = (await get(site, path)).json()[key]
    assert opening["parts"][1] == {
        "type": "file",
        "mediaType": "image/png",
        "filename": "a.png",
        "data": "iVBORwA=",
    }
    assert [part["result"] for part in result["parts"]] == ["long " * 5000]

    opening, _, result, _ = (await get(site, path, files="link")).json()[key]
    assert "data" not in opening["parts"][1] and len(json.dumps(result)) < 2000
    links = [message["parts"][1]["url"] for message in (opening, result)]
    assert [(await site.http.get(link)).content for link in links] == [PICTURE.data, b"long " * 5000]
    assert refusal(await get(site, path, files="both")) == (400, "validation_error")

    await helix.run("agent", "Hello", session_id="t", user_id="u1")
    assert (await site.http.get(links[0].replace("sessionId=s", "sessionId=t"))).status_code == 404


async def test_an_attachment_that_the_first_release_stored_has_a_link_too(helix, site, sql):
    await helix.run("agent", "Hello", session_id="s", user_id="u1")
    body = {"id": "m", "parts": [{"type": "file", "mediaType": "image/png", "data": "iVBORwA="}]}
    sql("UPDATE helix.agent_messages SET body = %s WHERE position = 0", json.dumps(body))
    [part] = (await get(site, "messages", files="link")).json()["items"][0]["parts"]
    assert (await site.http.get(part["url"])).content == PICTURE.data


async def test_a_page_that_holds_links_can_repeat_regenerate_and_edit(site, model):
    await post(site, user("Look") | {"parts": [{"type": "file", "mediaType": "image/png", "url": INLINE}]})
    assert (await get(site, "chat/s/messages")).json()[0]["parts"][0]["url"] == INLINE
    message, _ = (await get(site, "chat/s/messages", files="link")).json()
    assert (await site.http.get(message["parts"][0]["url"])).content == PICTURE.data
    await post(site, message)
    await post(site, message, trigger="regenerate-message")
    await post(
        site, message | {"parts": [*message["parts"], {"type": "text", "text": "And?"}]}, messageId="u1"
    )
    assert [[file.data for file in request[0].files] for request in model.asked] == [[PICTURE.data]] * 3


async def test_an_edit_keeps_only_the_summaries_and_files_from_before_its_message(helix, site, model):
    topics = [f"t{number}" for number in range(20)]
    for topic in topics:
        await post(site, user(f"<p>#{topic}" if topic in ("t1", "t5") else said(topic), id=topic))
    paid = len(model.summarised)
    assert paid > 1 and (await helix.file("s", NAME)).data == b"<p>#t5"
    await post(site, user("#late", id="t19"), messageId="t19")
    assert topics_in(model.asked[-1]) == [*topics[:19], "late"] and len(model.summarised) == paid
    await post(site, user("#early", id="t3"), messageId="t3")
    assert topics_in(model.asked[-1]) == [*topics[:3], "early"]
    assert (await helix.file("s", NAME)).data == b"<p>#t1"


@pytest.mark.parametrize("mount", ["reject", "queue"])
async def test_a_chats_new_message_reads_no_more_than_follows_the_summary(helix, site, monkeypatch, mount):
    for number in range(30):
        await post(site, user(said(number), id=f"u{number}"), mount)
    forget(helix, "s")
    loaded, decode = [], loading._messages
    monkeypatch.setattr(loading, "_messages", lambda *given: loaded.append(decode(*given)) or loaded[-1])
    assert text_of(await post(site, user("Hello", id="new"), mount)) == "done"
    assert max(map(len, loaded)) < 20
    assert len((await get(site, "chat/s/messages")).json()) == 62
    assert text_of(chunks_of(await get(site, "chat/s/stream", replay="u2"))) == "done"
