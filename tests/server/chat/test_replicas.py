"""A chat served by one process while another runs it, and the options that an app chooses."""

import asyncio

import httpx

from helix_dbos import Agent, Helix
from helix_dbos.testing import Reply, ScriptedModel
from tests.server.chat.desk import Desk, assert_refused, calls, chunks_of, text_of, user
from tests.support.replicas import QUICK_FAILOVER, ledger, replicas

__all__ = ["replicas"]


def worker(url):
    async def script(messages):
        first = ledger().record("asked", text=messages[-1].text) == 1
        if first and messages[-1].text == "Sky?":
            yield "Red"
        if first and not messages[-1].text.endswith("Next"):
            await asyncio.Event().wait()
        yield Reply("Blue sky")

    return Helix(url, agents=[Agent("desk", model=ScriptedModel(script))], **QUICK_FAILOVER)


async def test_a_reply_whose_process_is_killed_ends_the_same_for_live_and_late_readers(
    helix_database_url, replicas
):
    doomed = await replicas.start(worker, helix_database_url)
    async with Desk().served(helix_database_url, worker=False) as desk:
        body, lines = {"id": desk.id, "messages": [user("Sky?")]}, []
        async with desk.http.stream("POST", "/desk/chat", json=body) as live:
            async for line in live.aiter_lines():
                lines.append(line)
                if '"Red"' in line:
                    doomed.kill()
                    await replicas.start(worker, helix_database_url)
        chunks = chunks_of(httpx.Response(200, headers=live.headers, text="\n".join([*lines, ""])))
        mark = [chunk["type"] for chunk in chunks].index("data-discarded")
        assert (text_of(chunks[:mark]), text_of(chunks[mark:])) == ("Red", "Blue sky")

        late = chunks_of(await desk.http.get(f"/desk/chat/{desk.id}/stream?replay=u1"))
        assert (text_of(late), await desk.stored()) == ("Blue sky", ["Sky?", "Blue sky"])


async def test_a_stop_before_the_first_token_on_another_replica_spares_the_next_run(
    helix_database_url, replicas
):
    await replicas.start(worker, helix_database_url)
    async with Desk().served(helix_database_url, worker=False) as desk:
        first = asyncio.create_task(desk.post(user("Wait")))
        await replicas.ledger.wait("asked", text="Wait")
        await desk.stop()
        assert chunks_of(await first)[-1]["messageMetadata"] == {"status": "interrupted"}
        said, reply = await desk.history()
        assert (said, reply["parts"], reply["metadata"]["status"]) == (user("Wait"), [], "interrupted")

        assert text_of(chunks_of(await desk.post(user("Next", "u2")))) == "Blue sky"


async def test_a_queued_message_is_answered_after_the_replica_that_ran_the_chat_is_killed(
    helix_database_url, replicas
):
    doomed = await replicas.start(worker, helix_database_url)
    async with Desk().served(helix_database_url, worker=False) as desk:
        first = asyncio.create_task(desk.post(user("Wait")))
        await replicas.ledger.wait("asked", text="Wait")
        second = await desk.mailed(user("Next", "u2"), agent="queue")
        doomed.kill()
        await replicas.start(worker, helix_database_url)

        replies = [chunks_of(await request) for request in (first, second)]
        assert await desk.stored() == ["Wait", "Blue sky", "Next", "Blue sky"]
        assert [(chunks[0]["messageId"], text_of(chunks)) for chunks in replies] == [
            (reply["id"], "Blue sky") for reply in (await desk.history())[1::2]
        ]


async def test_a_steer_that_comes_before_the_first_step_shares_the_reply(helix_database_url, replicas):
    async with Desk().served(helix_database_url, worker=False) as desk:
        body = {"id": desk.id, "messages": [user("One")]}
        async with desk.http.stream("POST", "/desk/chat", json=body) as first:
            second = await desk.mailed(user("Next", "u2"), agent="steer")
            await replicas.start(worker, helix_database_url)
            await first.aread()

        *messages, reply = await desk.history()
        assert [message["id"] for message in messages] == ["u1", "u2"]
        for chunks in map(chunks_of, (first, await second)):
            starts = [chunk["messageId"] for chunk in chunks if chunk["type"] == "start"]
            assert (starts[-1], text_of(chunks)) == (reply["id"], "Blue sky")


async def test_an_app_can_allow_file_urls_and_refuse_messages_while_a_call_is_pending(helix_database_url):
    def with_file(url):
        return user("") | {
            "parts": [*user("Go")["parts"], {"type": "file", "mediaType": "image/png", "url": url}]
        }

    async with Desk().served(helix_database_url, allow_file_urls=True, on_pending="reject") as desk:
        desk.scripts["Go"] = [calls("refund")]
        assert_refused(await desk.post(with_file("s3://bucket/a.png")), 400, "validation_error")
        chunks_of(await desk.post(message := with_file("https://files.invalid/a.png")))
        assert_refused(await desk.post(user("Never mind", "u2")), 409, "state_run_start_rejected")
        assert (await desk.history())[0] == message
