"""A loopback HTTP server that answers as a model provider would, and fails on request."""

import asyncio
import json
import socket
import struct
from collections import deque
from dataclasses import dataclass, field

from tests.support.provider_protocols import Turn

API_KEY = "test-key-0123456789"


@dataclass(frozen=True)
class Cut:
    """The first `keep` bytes of a turn's stream, and then an `ending`.

    `eof` ends the body properly, `close` ends the connection, `reset` aborts it, and `hang` waits.
    """

    turn: Turn
    keep: int
    ending: str = "eof"


@dataclass(frozen=True)
class Failure:
    """An error status, with a body in the provider's form unless `body` gives other text."""

    status: int
    message: str = "It went wrong."
    code: str | None = None
    headers: dict = field(default_factory=dict)
    body: str | None = None


class ProviderServer:
    """Gives the queued answers in order, and records each request's JSON body in `requests`.

    An answer is a `Turn`, a `Cut`, a `Failure`, or the bytes of a stream.
    """

    def __init__(self, protocol):
        self.protocol = protocol
        self.requests = []
        self.hung_up = asyncio.Event()
        self._answers = deque()
        self._connections = {}

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *exc_info):
        self._server.close()
        for writer in self._connections.values():
            writer.transport.abort()
        await asyncio.gather(*self._connections)

    @property
    def environment(self):
        """The variables that point the protocol's model string at this server."""
        protocol = self.protocol
        address = self.url + protocol.base_path
        return {protocol.url_variable: address, protocol.key_variable: API_KEY, **protocol.other_variables}

    def answer(self, *answers):
        self._answers.extend(answers)

    def cut_after(self, turn, text, ending="eof"):
        """A `Cut` at the end of the first event that holds `text`."""
        body = self.protocol.stream(turn)
        place = body.index(text.encode())
        return Cut(turn, next(end for end in self.protocol.event_ends(body) if end > place), ending)

    async def _serve(self, reader, writer):
        self._connections[asyncio.current_task()] = writer
        try:
            while await self._exchange(reader, writer):
                pass
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        finally:
            writer.close()
            self.hung_up.set()

    async def _exchange(self, reader, writer):
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
        self.requests.append(json.loads(await reader.readexactly(int(headers["content-length"]))))
        if self.protocol.path not in first:
            answer = Failure(404, f"No such route: {first}")
        else:
            answer = self._answers.popleft() if self._answers else Failure(400, "No answer is queued.")
        match answer:
            case Failure():
                body = answer.body or json.dumps(self.protocol.error(answer))
                kind = "text/html" if answer.body else "application/json"
                writer.write(_head(answer.status, kind, answer.headers) + _chunk(body.encode()))
            case Cut():
                body = self.protocol.stream(answer.turn)[: answer.keep]
                writer.write(_head(200, "text/event-stream", {}) + _chunk(body))
                if answer.ending != "eof":
                    await _break_off(answer.ending, reader, writer)
                    return False
            case _:
                body = answer if isinstance(answer, bytes) else self.protocol.stream(answer)
                writer.write(_head(200, "text/event-stream", {}) + _chunk(body))
        writer.write(b"0\r\n\r\n")
        return True


def _head(status, content_type, headers):
    headers = {"Content-Type": content_type, "Transfer-Encoding": "chunked", **headers}
    lines = [f"HTTP/1.1 {status} Status", *(f"{name}: {value}" for name, value in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode()


def _chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data) if data else b""


async def _break_off(ending, reader, writer):
    await writer.drain()
    if ending == "hang":
        await reader.read()
    elif ending == "reset":
        no_linger = struct.pack("ii", 1, 0)
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
        writer.transport.abort()
