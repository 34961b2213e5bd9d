"""The support desk, as its demo runs it and while it is killed again and again.

A seed fixes where it is killed, though not the timing. HELIX_TEST_SEEDS=2-10 tries more of them.
"""

import asyncio
import os
import random
import re
import runpy
import signal
import sys
from concurrent.futures import Future
from contextlib import asynccontextmanager

import httpx
import pytest

from helix_dbos.messages import APPENDED
from helix_dbos.testing import CuttingProxy
from tests.examples.test_demos import EXAMPLES, output_of
from tests.support.replicas import ledger
from tests.support.serving import serving
from tests.support.waiting import eventually

DESK = EXAMPLES / "support_desk"
FIRST_SEED, LAST_SEED = map(int, os.getenv("HELIX_TEST_SEEDS", "1-1").split("-"))
RAPID = ["Hello?", "My teapot came broken.", "It is the blue one."]
REFUND, THANKS, LATER = "Please refund order 7.", "Thanks!", "Ask me later whether it came."
COLLEAGUE = "I have sent you a new teapot too."
POINTS = {"write": b'"attempt":"', "post": b"/posts HTTP", "delivery": b"settled AS"}
"""The desk's writes to a session, its posts to the chat service, and its records that a result is delivered."""
MOMENTS = {"before": CuttingProxy.cut, "after": CuttingProxy.drop_reply}


def test_the_demo_misses_nothing():
    output = output_of("support_desk")
    assert re.findall(r"Re «(.*?)»", output)[:5] == [*RAPID, REFUND, THANKS]
    assert output.index("May I refund") < output.index("killed") < output.index("Order 7 is refunded.")
    assert output.count("Is all well now?") == 1


@asynccontextmanager
async def desk(url):
    os.environ["HELIX_DATABASE_URL"] = url
    sys.path.insert(0, str(DESK))
    async with serving(runpy.run_path(DESK / "desk_app.py")["app"]) as address:
        ledger().append("listening", address=address)
        yield


class Desks:
    """One process of the desk after another. The chat service's webhook points at the latest."""

    def __init__(self, replicas, url, chat_url, monkeypatch):
        self._replicas, self._url, self._chat_url, self._monkeypatch = replicas, url, chat_url, monkeypatch
        self.kills = []

    async def start(self, url=None, chat_url=None, started=None):
        env = {"CHAT_URL": chat_url or self._chat_url, "HELIX_MODEL": ""}
        replica = self._replicas.spawn(desk, url or self._url, env=env)
        if started:
            started.set_result(replica)
        await replica.opened()
        for listening in self._replicas.ledger.events("listening", pid=replica.pid):
            self._monkeypatch.setenv("WEBHOOK_URL", f"{listening['address']}/webhook")
        return replica

    async def live_and_die(self, dice, is_over):
        """Each process dies at the first that it reaches of a write, a post and a delivery that the dice choose."""
        with CuttingProxy(self._url) as store, CuttingProxy(self._chat_url) as chat:
            doomed, faults = Future(), {}
            for point, pattern in POINTS.items():
                moment, skip = dice.choice(list(MOMENTS)), dice.randint(0, 3 if point == "write" else 1)
                proxy = chat if point == "post" else store
                faults[moment, point] = MOMENTS[moment](
                    proxy, pattern, skip=skip, on_fire=lambda: doomed.result().kill()
                )
            replica = await self.start(store.url, chat.url, doomed)
            await eventually(lambda: replica.returncode is not None or is_over())
            replica.kill()
            assert await replica.exited() == -signal.SIGKILL
        self._monkeypatch.setenv("WEBHOOK_URL", "")  # Its port may be given to someone else.
        self.kills += [where for where, fault in faults.items() if fault.fired]


class Thread:
    def __init__(self, chat, name):
        self._chat, self.name = chat, name

    async def write(self, author, text, **more):
        event = {"author": author, "text": text, **more}
        (await self._chat.post(f"/threads/{self.name}/events", json=event)).raise_for_status()

    async def posts(self, words=""):
        everything = (await self._chat.get(f"/threads/{self.name}")).json()
        return [post for post in everything if post["author"] == "desk" and words in post["text"]]

    async def wait_for(self, words):
        return (await eventually(lambda: self.posts(words), interval=0.1))[0]

    async def converse(self):
        for text in RAPID:
            await self.write("ada", text)
        await self.wait_for(RAPID[-1])
        await self.write("ada", REFUND)
        button = (await self.wait_for("May I refund"))["button"]
        await self.write("ada", THANKS)
        await self.write("ada", "(is no manager)", kind="deny", button=button)
        await self.write("mia", "(presses Approve)", kind="approve", button=button)
        await self.wait_for(THANKS)
        await self.write("bo", COLLEAGUE)
        await self.write("ada", LATER)
        await self.wait_for("Is all well now?")


@pytest.mark.timeout(300)
@pytest.mark.parametrize("seed", range(FIRST_SEED, LAST_SEED + 1))
async def test_killed_at_any_point_it_posts_each_reply_once(
    helix_database_url, replicas, web, monkeypatch, seed
):
    monkeypatch.setenv("WEBHOOK_SECRET", "secret")
    monkeypatch.setenv("WEBHOOK_URL", "")
    async with (
        serving(runpy.run_path(DESK / "chat_service.py")["app"]) as chat_url,
        httpx.AsyncClient(base_url=chat_url, trust_env=False) as chat,
    ):
        desks, dice = Desks(replicas, helix_database_url, chat_url, monkeypatch), random.Random(seed)
        thread = Thread(chat, "t1")
        conversation = asyncio.create_task(thread.converse())
        while not conversation.done():
            await desks.live_and_die(dice, conversation.done)
        await conversation
        await desks.start()

        async def nothing_is_owed():
            return not (await web.owed_results()).items

        await eventually(nothing_is_owed)
        posts, session = await thread.posts(), await web.snapshot(thread.name)

    print(f"It was killed {len(desks.kills)} times: {desks.kills}")
    replies = [m for m in session.messages if m.role == "assistant" and APPENDED not in m.metadata]
    assert [p["text"] for p in posts if "button" not in p] == [m.text for m in replies if not m.calls]
    said = "\n".join(post["text"] for post in posts)
    assert re.findall(r"Re «(.*?)»", said) == [*RAPID, REFUND, THANKS, LATER]
    assert [said.count(words) for words in ("May I refund", "7 is refunded", "Is all well now?")] == [1, 1, 1]
    assert [m.text for m in session.messages if m.author == "bo"] == [COLLEAGUE]
    assert (session.status, session.state) == ("completed", {"refunded": [7]})
    assert (await web.mailbox(thread.name)).items == []
    assert len(desks.kills) >= 10 and max(post["attempts"] for post in posts) > 1
