"""The support desk, as its demo runs it, with two tenants, and while it is killed again and again.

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
from decimal import Decimal

import httpx
import pytest

from helix_dbos import Helix
from helix_dbos.messages import APPENDED
from helix_dbos.testing import CuttingProxy
from tests.examples.test_demos import EXAMPLES, output_of
from tests.support.replicas import ledger
from tests.support.serving import serving
from tests.support.waiting import PATIENCE, eventually

DESK = EXAMPLES / "support_desk"
FIRST_SEED, LAST_SEED = map(int, os.getenv("HELIX_TEST_SEEDS", "1-1").split("-"))
RAPID = ["Hello?", "My teapot came broken.", "It is the blue one."]
REFUND, THANKS, LATER = "Please refund order 7.", "Thanks!", "Ask me later whether it came."
CARD = "4111 1111 1111 1111"
COLLEAGUE = "I have sent you a new teapot too."
POINTS = {"write": b'"attempt":"', "post": b"/posts HTTP", "delivery": b"settled AS"}
"""The desk's writes to a session, its posts to the chat service, and its records that a result is delivered."""
MOMENTS = {"before": CuttingProxy.cut, "after": CuttingProxy.drop_reply}


@pytest.mark.timeout(300)
def test_the_demo_misses_nothing():
    output = output_of("support_desk")
    assert re.findall(r"Re «(.*?)»", output)[:5] == [*RAPID, "Please refund order 7 to [card].", THANKS]
    assert output.index("May I refund") < output.index("killed") < output.index("Order 7 is refunded: $25.")
    assert output.count("Is all well now?") == 1
    conversation, report = output.split("What each tenant spent.")
    assert "I cannot answer any more this month." in conversation.split("And in green?")[1]
    spent = set(re.findall(r"(\w+): \$0\.0*[1-9]\d* for \d+ requests to (large|small)", report))
    assert spent == {("acme", "large"), ("globex", "small")}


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
    def __init__(self, chat, shop):
        self._chat, self._path, self.session_id = chat, f"/{shop}/threads/t1", f"{shop}:t1"

    async def write(self, author, text, **more):
        event = {"author": author, "text": text, **more}
        (await self._chat.post(f"{self._path}/events", json=event)).raise_for_status()

    async def posts(self, words=""):
        everything = (await self._chat.get(self._path)).json()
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
        await self.write("mia", "(approves only $25)", kind="approve", button=button, edits={"dollars": 25})
        await self.wait_for(THANKS)
        await self.write("bo", COLLEAGUE)
        await self.write("ada", LATER)
        await self.wait_for("Is all well now?")


@pytest.fixture
async def shops(url, monkeypatch):
    """A thread in each shop, and the tenants' settings. The desk runs in this process, so its models can be read."""
    monkeypatch.syspath_prepend(DESK)
    monkeypatch.setenv("HELIX_MODEL", "")
    monkeypatch.setenv("HELIX_DATABASE_URL", url)
    monkeypatch.setenv("WEBHOOK_SECRET", "secret")
    # The demo's short lease could lapse on a busy machine, and a takeover would add to the bill.
    monkeypatch.setattr("helix_dbos.Helix", lambda *args, failover_after, **options: Helix(*args, **options))
    async with (
        serving(runpy.run_path(DESK / "chat_service.py")["app"]) as chat_url,
        httpx.AsyncClient(base_url=chat_url, timeout=PATIENCE, trust_env=False) as chat,
    ):
        monkeypatch.setenv("CHAT_URL", chat_url)
        app = runpy.run_path(DESK / "desk_app.py")
        for name in ("desk_agent", "desk_model", "desk_tenants"):
            del sys.modules[name]  # The next test gets models that have seen no request.
        async with serving(app["app"]) as address:
            monkeypatch.setenv("WEBHOOK_URL", f"{address}/webhook")
            yield Thread(chat, "acme"), Thread(chat, "globex"), app["TENANTS"]


async def test_each_tenant_has_its_own_user_model_and_budget(shops, web):
    acme, globex, _ = shops
    for text, answer in [("One", "«One»"), ("Two", "«Two»"), ("Three", "cannot answer any more")]:
        await globex.write("ada", text)
        await globex.wait_for(answer)
    await acme.write("ada", "Four")
    await acme.wait_for("«Four»")

    spent = await web.spend(group_by=["tenant_id", "user_id", "model"])
    assert [(row.tenant_id, row.user_id, row.model, row.usage.cost) for row in spent] == [
        ("acme", "ada", "large", Decimal("0.0042")),
        ("globex", "ada", "small", Decimal("0.0028")),
    ]
    assert [m.text for m in await web.messages(acme.session_id) if m.author] == ["Four"]


async def test_a_second_customer_can_write_in_a_thread(shops):
    acme, _, _ = shops
    await acme.write("ada", "Mine is broken.")
    await acme.write("cy", "Mine too.")
    await acme.wait_for("«Mine too.»")


async def test_billing_spends_the_same_budget_as_the_desk(shops, web):
    _, globex, _ = shops
    await globex.write("ada", REFUND)
    button = (await globex.wait_for("May I refund"))["button"]
    await globex.write("bo", "(presses Deny)", kind="deny", button=button)
    await globex.wait_for("cannot answer any more")
    spent = await web.spend(group_by=["agent"])
    assert {row.agent: row.usage.requests for row in spent} == {"desk": 1, "billing": 1}


async def test_no_card_reaches_either_agents_model_and_the_history_keeps_it(shops, web):
    acme, _, tenants = shops
    text = f"Please refund order 7 to {CARD}, not {CARD.replace(' ', '-')} or {CARD.replace(' ', '')}."
    await acme.write("ada", text)
    await acme.wait_for("May I refund")

    to_desk, to_billing = tenants["acme"].model.requests
    assert "refund" in {tool.name for tool in to_billing.tools} - {tool.name for tool in to_desk.tools}
    for request in (to_desk, to_billing):
        assert request.messages[0].text.endswith("order 7 to [card], not [card] or [card].")
    assert (await web.messages(acme.session_id)).items[0].text == text


async def test_only_the_shops_own_manager_can_change_a_refund_and_only_its_amount(shops, web):
    acme, _, _ = shops
    await acme.write("ada", REFUND)
    button = (await acme.wait_for("'dollars': 40"))["button"]
    await acme.write("bo", "(manages the other shop)", kind="approve", button=button)
    for edits in ({"order": 8}, {"dollars": -5}, {"dollars": 25}):
        await acme.write("mia", "(approves)", kind="approve", button=button, edits=edits)
    await acme.wait_for("Order 7 is refunded: $25.")

    assert len(await acme.posts("I cannot make that change.")) == 2
    assert (await web.snapshot(acme.session_id)).state == {"refunded": {"7": 25}}
    assert (await web.session(acme.session_id)).active_agent == "billing"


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
        thread = Thread(chat, "acme")
        conversation = asyncio.create_task(thread.converse())
        while not conversation.done():
            await desks.live_and_die(dice, conversation.done)
        await conversation
        await desks.start()

        async def nothing_is_owed():
            return not (await web.owed_results()).items

        await eventually(nothing_is_owed)
        posts, session = await thread.posts(), await web.snapshot(thread.session_id)

    print(f"It was killed {len(desks.kills)} times: {desks.kills}")
    replies = [m for m in session.messages if m.role == "assistant" and APPENDED not in m.metadata]
    assert [p["text"] for p in posts if "button" not in p] == [m.text for m in replies if not m.calls]
    said = "\n".join(post["text"] for post in posts)
    assert re.findall(r"Re «(.*?)»", said) == [*RAPID, REFUND, THANKS, LATER]
    assert [said.count(words) for words in ("May I refund", "7 is refunded", "Is all well now?")] == [1, 1, 1]
    assert [m.text for m in session.messages if m.author == "bo"] == [COLLEAGUE]
    assert (session.status, session.state) == ("completed", {"refunded": {"7": 25}})
    assert (await web.mailbox(thread.session_id)).items == []
    assert len(desks.kills) >= 10 and max(post["attempts"] for post in posts) > 1
