"""A TCP proxy that breaks connections at exact points, to test what a program does about it."""

import asyncio
import socket
import threading
from asyncio import StreamReader, StreamWriter
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import Final, Self, Unpack
from urllib.parse import urlsplit

from helix_dbos.store.location import parameters_of, url_of
from helix_dbos.testing.proxy_faults import PATIENCE_SECONDS, Fault, FaultOptions
from helix_dbos.testing.proxy_link import Link, Network, Streams
from helix_dbos.testing.proxy_protocols import ByteStream, PostgresStream

_LOOPBACK = "127.0.0.1"


class CuttingProxy:
    """Stands on loopback in front of `target`: a database URL, or an `http://` or `tcp://` one.

    Connect to `url` in place of the target, and arm faults on the bytes that the client will send. It runs
    on its own thread from construction until `close()`, so sync and async tests use it alike.
    """

    COMMIT: Final = b"agent_commit_v"
    """The pattern of a commit to a session, in any release."""

    def __init__(self, target: str) -> None:
        self._is_postgres = not target.startswith(("http://", "tcp://"))
        self._target = _postgres_address(target) if self._is_postgres else _plain_address(target)
        listener = socket.create_server((_LOOPBACK, 0), backlog=1024)
        self.port: int = listener.getsockname()[1]
        self.url = _rerouted(target, self.port, is_postgres=self._is_postgres)
        self._network = Network()
        self._network.flowing.set()
        self._links: set[Link] = set()
        self._is_refusing = False
        self._closing = asyncio.Event()
        started: Future[asyncio.AbstractEventLoop] = Future()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._serve(listener, started)), name="cutting-proxy", daemon=True
        )
        self._thread.start()
        self._loop = started.result(PATIENCE_SECONDS)

    def cut(self, pattern: bytes, **options: Unpack[FaultOptions]) -> Fault:
        """Cut the connection in place of forwarding a request that holds `pattern`."""
        return self._arm(Fault("cut", pattern, **options))

    def drop_reply(self, pattern: bytes, **options: Unpack[FaultOptions]) -> Fault:
        """Forward the request and let the server finish; then fire, and cut in place of the reply."""
        return self._arm(Fault("drop_reply", pattern, **options))

    def hold(self, pattern: bytes, **options: Unpack[FaultOptions]) -> Fault:
        """Cut the client but keep its request, which reaches the server on `release()`."""
        return self._arm(Fault("hold", pattern, **options))

    def delay(self, pattern: bytes, **options: Unpack[FaultOptions]) -> Fault:
        """Keep the request until `release()`, and cut nothing."""
        return self._arm(Fault("delay", pattern, **options))

    def black_hole(self, pattern: bytes, **options: Unpack[FaultOptions]) -> Fault:
        """Lose the request and all that follows on its connection. Neither side is told until `restore()`."""
        return self._arm(Fault("black_hole", pattern, **options))

    def cut_after_bytes(self, pattern: bytes, count: int, **options: Unpack[FaultOptions]) -> Fault:
        """Forward the request, and cut once the client has been sent `count` more bytes."""
        return self._arm(Fault("cut_after_bytes", pattern, keep=count, **options))

    def cut_on_reply(self, pattern: bytes, *, after: bool = False, **options: Unpack[FaultOptions]) -> Fault:
        """Cut where the server sends `pattern`: just before it, or just `after` it."""
        return self._arm(Fault("cut_on_reply", pattern, keep=len(pattern) if after else 0, **options))

    def cut_all(self) -> None:
        """Cut every open connection. Requests that `hold` has kept can still be released."""
        self._call(lambda: self._cut_links(lambda link: not link.is_holding))

    def refuse(self) -> None:
        """Hang up on every new connection until `restore()`. Open ones carry on."""
        self._is_refusing = True

    def black_hole_all(self) -> None:
        """Carry nothing on any connection, old or new, until `restore()` delivers it all late.

        The kernel still acknowledges packets, so a client's own deadlines notice this and TCP's do not.
        """
        self._call(self._network.flowing.clear)

    def restore(self) -> None:
        """Undo `refuse` and `black_hole_all`, and cut what `black_hole` swallowed. Faults stay armed."""
        self._is_refusing = False
        self._call(self._network.flowing.set)
        self._call(lambda: self._cut_links(lambda link: link.is_black_hole))

    def close(self) -> None:
        """Cut everything and stop. If an `on_fire` callback raised, raise that here."""
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._closing.set)
            self._thread.join()
        if self._network.callback_errors:
            raise self._network.callback_errors.pop(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _arm(self, fault: Fault) -> Fault:
        def add() -> None:
            self._network.faults = [*(each for each in self._network.faults if each.armed), fault]

        self._call(add)
        return fault

    def _call(self, action: Callable[[], None]) -> None:
        async def act() -> None:
            action()

        asyncio.run_coroutine_threadsafe(act(), self._loop).result(PATIENCE_SECONDS)

    def _cut_links(self, chosen: Callable[[Link], bool]) -> None:
        for link in filter(chosen, self._links):
            link.cut()

    async def _serve(self, listener: socket.socket, started: Future[asyncio.AbstractEventLoop]) -> None:
        with closing(await asyncio.start_server(self._accept, sock=listener, backlog=1024)):
            started.set_result(asyncio.get_running_loop())
            await self._closing.wait()
        self._cut_links(lambda link: True)

    async def _accept(self, reader: StreamReader, writer: StreamWriter) -> None:
        # Python 3.11 logs an error for a connection's task that ends cancelled, as they do on closing.
        with closing(writer), suppress(OSError, asyncio.CancelledError):
            if self._is_refusing:
                return
            _send_at_once(writer)
            await self._network.flowing.wait()
            link = self._link((reader, writer), await self._connect())
            self._links.add(link)
            try:
                await link.carry()
            finally:
                self._links.discard(link)

    def _link(self, client: Streams, server: Streams) -> Link:
        return Link(self._network, PostgresStream() if self._is_postgres else ByteStream(), client, server)

    async def _connect(self) -> Streams:
        host, port = self._target
        if host.startswith("/"):
            return await asyncio.open_unix_connection(f"{host}/.s.PGSQL.{port}")
        return await asyncio.open_connection(host, port)


def _send_at_once(writer: StreamWriter) -> None:
    """asyncio leaves Nagle's algorithm on for a listener that it did not make, which adds 40 ms stalls."""
    writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def _postgres_address(url: str) -> tuple[str, int]:
    parameters = parameters_of(url)
    host, port = (parameters.get(key, "").partition(",")[0] for key in ("host", "port"))
    return host or _LOOPBACK, int(port or 5432)


def _plain_address(url: str) -> tuple[str, int]:
    parts = urlsplit(url)
    return parts.hostname or _LOOPBACK, parts.port or 80


def _rerouted(url: str, port: int, *, is_postgres: bool) -> str:
    if not is_postgres:
        return urlsplit(url)._replace(netloc=f"{_LOOPBACK}:{port}").geturl()
    kept = {key: value for key, value in parameters_of(url).items() if key not in ("hostaddr", "sslmode")}
    return url_of({**kept, "host": _LOOPBACK, "port": str(port), "sslmode": "disable"})
