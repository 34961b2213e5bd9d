"""One conversation. Each request goes to any replica, and what is acknowledged is written down."""

import asyncio
import random
import time
from collections import Counter
from datetime import timedelta

import httpx

from helix_dbos import AgentAlreadyRunningError, HelixError, InvalidInputError, StaleStateError
from helix_dbos.client import HelixClient
from helix_dbos.results import RUNNING
from tests.chaos import app
from tests.chaos.checks.conversation import Conversation
from tests.chaos.checks.errors import is_untyped
from tests.chaos.provider import file_named
from tests.faults import workload
from tests.faults.audit import FAR_OFF

STANDSTILL_SECONDS = 300
"""A turn is stranded once its stream has brought nothing new for this long."""
TURN_SECONDS = 1200
"""It is also stranded if it never ends. A sound one can be several runs, with many faults on each write."""
DEEDS = (
    "steered messages",
    "queued messages",
    "appended messages",
    "timers",
    "withdrawals",
    "signals to a waiting call",
    "signals ahead of a wait",
    "attachments",
    "interrupts",
    "answers to a sub-agent",
)
_TURNS = 5


class Customer:
    """One with a basic agent uses both releases, until it sends mail. The first release cannot read it after that."""

    def __init__(self, cluster, seed, number):
        name = f"c{seed}-{number}"
        self._chance = chance = random.Random(name)
        self._cluster = cluster
        # The kinds of customer take turns, so that even a short run soon has one of each.
        self._is_full = cluster.is_upgraded and number % 4 != 3
        self._may_use_old = not self._is_full
        self._agent = chance.choice(app.FULL_AGENTS if self._is_full else app.BASIC_AGENTS)
        self._id = f"{app.THRIFTY}-{name}" if self._is_full and number % 6 == 0 else name
        self._said = 0
        self._standstill = None
        self._http = httpx.AsyncClient(trust_env=False, verify=False)
        self.told = Conversation(self._id, reported=cluster.is_upgraded)
        self.did = Counter()
        self.errors = Counter()
        self.problems = []
        self.longest_turn = 0

    async def converse(self, is_over):
        """One that began before the upgrade ends soon after it, to make room for those with every feature."""
        was_upgraded = self._cluster.is_upgraded
        try:
            for _ in range(_TURNS):
                result = await self._timed(self._turn())
                if result.status == "failed" or is_over() or self._cluster.is_upgraded != was_upgraded:
                    break
            await self._timed(self._last_turn())
        except TimeoutError:
            why = "stood still" if self._standstill.expired() else f"took over {TURN_SECONDS} s"
            self.problems.append(f"stranded: session {self._id}: a turn {why}")
        except Exception as error:
            kind = "untyped" if is_untyped(error) else "refused"
            self.problems.append(f"{kind}: session {self._id}: {error!r}, from {error.__cause__!r}")
        finally:
            await self._http.aclose()

    async def _timed(self, turn):
        began = time.monotonic()
        try:
            async with asyncio.timeout(TURN_SECONDS), asyncio.timeout(STANDSTILL_SECONDS) as self._standstill:
                return await turn
        finally:
            self.longest_turn = max(self.longest_turn, time.monotonic() - began)

    async def _turn(self):
        chance = self._chance
        await self._enter(self._message())
        if self._cluster.is_upgraded and (self._is_full or chance.random() < 0.1):
            self._may_use_old = False
            moves = [
                self._steer,
                self._queue,
                self._append,
                self._set_timer,
                self._withdraw,
                self._signal_ahead,
            ]
            for move in chance.sample(moves, chance.randint(0, 2)):
                await move()
        if chance.random() < 0.08:
            await asyncio.sleep(chance.random())
            await self._ask(lambda client: client.interrupt(self._id))
            self.did["interrupts"] += 1
        return await self._see_through()

    async def _last_turn(self):
        """The reply to this must come after a notice from each companion that has ended."""
        if not self._cluster.is_upgraded:
            return
        children = await self._insist(lambda: self._cluster.backend.sessions(parent_session_id=self._id))
        self.told.ended_children = [child.session_id for child in children if child.status not in RUNNING]
        self.told.last_message = self._tag()
        await self._enter(self.told.last_message)
        await self._see_through()

    def _tag(self):
        self._said += 1
        return f"{self._id}.{self._said}"

    def _message(self):
        tools = app.FULL_TOOLS if self._is_full else app.BASIC_TOOLS
        calls = self._chance.choices(list(tools), tools.values(), k=self._chance.randint(0, 3))
        return " ".join([self._tag(), *calls])

    async def _insist(self, request):
        """Every request here is safe to repeat, so one whose outcome is unknown is sent again too."""
        while True:
            try:
                return await request()
            except HelixError as error:
                self.errors[error.code if type(error) is HelixError else type(error).__name__] += 1
                may_pass = (
                    error.retryable or error.category == "transport" or isinstance(error, StaleStateError)
                )
                if is_untyped(error) or not may_pass:
                    raise
            await asyncio.sleep(0.1)

    async def _ask(self, request):
        """Make a request over HTTP, of another replica each time."""

        async def of_any_replica():
            slot = await self._cluster.any_slot(may_be_old=self._may_use_old)
            is_old = slot.is_old
            options = {"timeout": app.SILENCE_SECONDS, "max_retries": 0, "http_client": self._http}
            try:
                return await request(HelixClient(slot.address, headers={"x-user": self._id}, **options))
            except InvalidInputError as error:
                # Just after a rollback, the first release cannot yet see the tokens of a reply that is under way.
                if is_old and "cursor is past" in error.message:
                    return await of_any_replica()
                raise

        return await self._insist(of_any_replica)

    async def _enter(self, message):
        content = message
        if self._is_full and self._chance.random() < 0.2:
            content = [message, file_named(message.split()[0])]
            self.told.attachments.append(message.split()[0])
            self.did["attachments"] += 1

        def enter(client):
            if self.told.messages:
                return client.resume(self._id, content, idempotency_key=message)
            return client.start(self._agent, content, session_id=self._id, idempotency_key=message)

        while True:
            try:
                await self._ask(enter)
                break
            except AgentAlreadyRunningError:  # Mail has begun a turn.
                await self._see_through()
        self.told.messages.append(message)

    async def _send(self, message, kind, **options):
        options |= {"session_id": self._id, "idempotency_key": message}
        await self._ask(lambda client: client.send(self._agent, message, **options))
        self.told.messages.append(message)
        self.told.modes[message] = kind

    async def _steer(self):
        await self._send(self._message(), "steer")
        self.did["steered messages"] += 1

    async def _queue(self):
        await self._send(self._message(), "queue", mode="queue")
        self.did["queued messages"] += 1

    async def _set_timer(self):
        await self._send(self._tag(), "timer", at=timedelta(seconds=self._chance.uniform(0, 2)))
        self.did["timers"] += 1

    async def _withdraw(self):
        message = self._tag()
        await self._send(message, "timer", at=FAR_OFF, key=message)
        await self._ask(lambda client: client.withdraw(self._id, key=message))
        self.told.withdrawn.append(message)
        self.did["withdrawals"] += 1

    async def _append(self):
        message = self._tag()
        await self._insist(lambda: self._cluster.backend.append(self._id, message, idempotency_key=message))
        self.told.messages.append(message)
        self.told.modes[message] = "append"
        self.did["appended messages"] += 1

    async def _signal_ahead(self):
        await self._signal(self._chance.getrandbits(8))
        self.did["signals ahead of a wait"] += 1

    async def _signal(self, number):
        key = workload.signal_key(self._id, number)
        payload = f"{key} {self._tag()}"
        was_first = await self._insist(lambda: self._cluster.backend.signal(key, payload))
        if self.told.signals.setdefault(key, payload) != payload and was_first:
            self.problems.append(f"signal: session {self._id}: {key} had two first payloads")

    async def _see_through(self):
        """Follow the session and answer its calls, until a run ends in anything but a pause."""
        while (result := await self._ask(self._follow)) is None or result.status == "paused":
            for call in result.pending if result else ():
                await self._answer(call)
            await asyncio.sleep(0.05)
        return result

    async def _follow(self, client):
        """Read the stream to the current run's end, and return its result. `None` if that run is not the last."""
        heard, status = self.told.heard, await client.status(self._id)
        cursor = heard[-1].sequence if heard else 0
        async for chunk in client.stream(self._id, from_sequence=cursor, run_id=status.run_id):
            heard.append(chunk)
            if not self._standstill.expired():
                self._standstill.reschedule(asyncio.get_running_loop().time() + STANDSTILL_SECONDS)
        now = status if status.result else await client.status(self._id)
        return now.result if now.run_id == status.run_id else None

    async def _answer(self, call):
        if call.kind == "signal":
            await self._signal(sum(call.tool_call_id.encode()))
            self.did["signals to a waiting call"] += 1
            return
        where, approves = (self._id, call.tool_call_id), self._chance.random() < 0.8

        async def answer(client):
            if call.kind == "client":
                token = f"answer {random.random()}"
                return token, await client.submit_tool_result(*where, result=token)
            return self._id, await (client.approve if approves else client.deny)(*where)

        token, told = await self._ask(answer)
        if told.status == "accepted" and "." in call.tool_call_id:
            self.told.answers_to_children[call.tool_call_id] = token
            self.did["answers to a sub-agent"] += 1
        elif told.status == "accepted":
            self.told.answers[call.tool_call_id] = token
