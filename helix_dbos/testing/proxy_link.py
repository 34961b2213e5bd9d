"""One proxied connection, and what each fault does to it. Everything here runs on the proxy's thread."""

import asyncio
from asyncio import IncompleteReadError, StreamReader, StreamWriter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from helix_dbos.testing.proxy_faults import Fault, Held
from helix_dbos.testing.proxy_protocols import READ_BYTES, ByteStream

Streams = tuple[StreamReader, StreamWriter]


@dataclass
class Network:
    """What all of a proxy's connections share."""

    faults: list[Fault] = field(default_factory=list)
    flowing: asyncio.Event = field(default_factory=asyncio.Event)
    callback_errors: list[BaseException] = field(default_factory=list)


class Link:
    """Carries bytes between one client and the server until either hangs up or a fault cuts them."""

    def __init__(self, network: Network, protocol: ByteStream, client: Streams, server: Streams) -> None:
        self._network = network
        self._protocol = protocol
        self._from_client, self._to_client = client
        self._from_server, self._to_server = server
        self._answered = asyncio.Event()
        self._ended = asyncio.Event()
        self._released: list[Held] = []
        self._deaf = False
        self._has_server_left = False
        self._countdown: tuple[Fault, int] | None = None
        self.is_holding = False
        self.is_black_hole = False

    async def carry(self) -> None:
        """Run until the link is over, and close both sides."""
        requests = asyncio.create_task(self._carry_requests())
        replies = asyncio.create_task(self._carry_replies())
        try:
            await self._ended.wait()
        finally:
            self._to_client.close()
            self._to_server.close()
            requests.cancel()
            replies.cancel()
            try:
                await asyncio.wait([requests, replies])
            finally:
                self._note_answer()

    def cut(self) -> None:
        """Drop both sides now."""
        self._to_client.transport.abort()
        self._to_server.transport.abort()
        self._ended.set()

    async def _carry_requests(self) -> None:
        seen = b""
        with suppress(OSError, IncompleteReadError, ValueError):
            while request := await self._protocol.next_request(self._from_client, self._to_client):
                await self._network.flowing.wait()
                fault = self._fault_for(request, seen)
                seen = _tail(seen, request, self._protocol.overlap)
                if fault is None:
                    await self._send(request)
                elif not await self._strike(fault, request):
                    break
        await self._network.flowing.wait()  # A dead network does not carry the hang-up either.
        if self._released:  # `release` waits for the server's answer even though the client has gone.
            self._deaf = True
            self._to_client.close()
            await self._answered.wait()
        self._ended.set()

    def _fault_for(self, request: bytes, seen: bytes) -> Fault | None:
        """The fault that is to strike `request`, if any. `seen` is the end of what came before it."""
        faults = self._armed(on_reply=False)
        return _claim([each for each in faults if _match_ends(each.pattern, seen, request)])

    async def _strike(self, fault: Fault, request: bytes) -> bool:
        """Do what `fault` does to `request`, and say whether the link lives on."""
        match fault.kind:
            case "drop_reply":
                self._deaf = True
                await self._send(await self._protocol.whole(request, self._from_client))
                await self._answered.wait()
                await self._fire(fault)
            case "hold" | "delay":
                await self._keep(fault, await self._protocol.whole(request, self._from_client))
                return fault.kind == "delay"
            case "black_hole":
                self._deaf = self.is_black_hole = True
                await self._fire(fault)
                await self._ended.wait()
            case "cut_after_bytes":
                self._countdown = fault, fault.keep
                await self._send(request)
                return True
            case _:
                await self._fire(fault)
        return False

    async def _keep(self, fault: Fault, request: bytes) -> None:
        held = Held()
        self._deaf = self.is_holding = fault.kind == "hold"
        try:
            await self._fire(fault, held)
            if self.is_holding:
                self._to_client.transport.abort()
            await asyncio.wrap_future(held.released)
        finally:
            self._released.append(held)
        await self._send(request)

    def _note_answer(self) -> None:
        self._answered.set()
        while self._released:
            self._released.pop().answered.set_result(None)

    async def _send(self, request: bytes) -> None:
        if self._has_server_left:
            self._note_answer()
            return
        self._answered.clear()
        self._protocol.note_request()
        self._to_server.write(request)
        await self._to_server.drain()

    async def _carry_replies(self) -> None:
        seen = b""
        with suppress(OSError):
            while reply := await self._from_server.read(READ_BYTES):
                await self._network.flowing.wait()
                self._protocol.note_reply(reply)
                if not self._deaf and not await self._deliver(reply, seen):
                    break
                seen = _tail(seen, reply, ByteStream.overlap)
                if self._protocol.is_answered:
                    self._note_answer()
        await self._network.flowing.wait()
        self._has_server_left = True
        self._note_answer()
        if not self._deaf:  # Otherwise a fault is under way, and it ends the link in its own time.
            self._ended.set()

    async def _deliver(self, reply: bytes, seen: bytes) -> bool:
        """Pass on as much of `reply` as the faults allow, and say whether that was all of it."""
        fault, length = self._cut_in(reply, seen)
        if fault is not None:
            await self._fire(fault)
        self._to_client.write(reply[:length])
        await self._to_client.drain()
        return fault is None

    def _cut_in(self, reply: bytes, seen: bytes) -> tuple[Fault | None, int]:
        if self._countdown is not None:
            fault, left = self._countdown
            if left <= len(reply):
                return fault, left
            self._countdown = fault, left - len(reply)
        faults = self._armed(on_reply=True)
        matches = [(end, fault) for fault in faults for end in _match_ends(fault.pattern, seen, reply)]
        for end, fault in sorted(matches, key=lambda match: match[0]):
            if _claim([fault]):
                return fault, max(0, end - len(fault.pattern) + fault.keep)
        return None, len(reply)

    def _armed(self, *, on_reply: bool) -> list[Fault]:
        faults = self._network.faults
        return [fault for fault in faults if fault.armed and (fault.kind == "cut_on_reply") == on_reply]

    async def _fire(self, fault: Fault, held: Held | None = None) -> None:
        try:
            if fault.on_fire is not None:
                await asyncio.to_thread(fault.on_fire)
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # pytest's own failures are not Exceptions.
            self._network.callback_errors.append(error)
        finally:
            fault._record(held)


def _claim(matching: Sequence[Fault]) -> Fault | None:
    """Let every matching fault count the match. Of those that are due, the first armed fires."""
    winner = None
    for fault in matching:
        if fault._claims(taken=winner is not None):
            winner = fault
    return winner


def _match_ends(pattern: bytes, seen: bytes, data: bytes) -> list[int]:
    """The offsets in `data` at which `pattern` ends, counting a match that began in `seen`."""
    before = seen[max(0, len(seen) - len(pattern) + 1) :]
    text, ends, at = before + data, [], 0
    while (at := text.find(pattern, at)) >= 0:
        at += len(pattern)
        ends.append(at - len(before))
    return ends


def _tail(seen: bytes, data: bytes, length: int) -> bytes:
    return (seen + data[-length:])[-length:] if length else b""
