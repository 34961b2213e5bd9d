import asyncio
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import psycopg
import pytest

from helix_dbos.errors import InvalidInputError
from helix_dbos.testing import CuttingProxy
from helix_dbos.testing.databases import temporary_database
from helix_dbos.testing.proxy_protocols import PostgresStream
from tests.support.sql import execute
from tests.support.waiting import eventually_sync

INSERT = "INSERT INTO notes VALUES (%s)"
# A notice is a reply that comes before the server has finished.
SLOW_INSERT = "DO $$ BEGIN RAISE NOTICE 'early'; PERFORM pg_sleep(0.1); INSERT INTO notes VALUES (''); END $$"
EVENTS = b"data: 1\n\ndata: 2\n\ndata: 3\n\n"


@pytest.fixture(scope="module")
def database(_helix_server_url):
    with temporary_database(_helix_server_url) as url:
        execute(url, "CREATE TABLE notes (text text)")
        yield url


@pytest.fixture
def proxy(database):
    execute(database, "DELETE FROM notes")
    with CuttingProxy(database) as proxy:
        yield proxy


@pytest.fixture
def count(database):
    return lambda: execute(database, "SELECT count(*) FROM notes")[0][0]


@pytest.fixture
def web():
    """A proxy in front of an HTTP server, and the bodies that the server has received."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["content-length"])))
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + EVENTS)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            with CuttingProxy(f"http://127.0.0.1:{server.server_port}") as proxy:
                yield proxy, bodies
        finally:
            server.shutdown()


def is_cut(url, statement=INSERT, parameters=("x",)):
    try:
        execute(url, statement, parameters)
    except psycopg.OperationalError:
        return True
    return False


def post_raw(proxy):
    with socket.create_connection(("127.0.0.1", proxy.port)) as client, client.makefile("rb") as reply:
        client.sendall(b"POST /start HTTP/1.0\r\ncontent-length: 0\r\n\r\n")
        return reply.read()


def test_cut_request_never_reaches_the_server(proxy, count):
    fault = proxy.cut(b"INSERT")
    assert is_cut(proxy.url)
    assert (fault.fired, fault.armed, count()) == (1, False, 0)


def test_skip_and_times_choose_the_matches(proxy):
    proxy.cut(b"INSERT", skip=1, times=2)
    assert [is_cut(proxy.url) for _ in range(4)] == [False, True, True, False]


def test_faults_armed_together_take_turns(proxy, count):
    faults = [proxy.cut(b"INSERT"), proxy.drop_reply(b"INSERT"), proxy.cut(b"INSERT", skip=3)]
    assert [(is_cut(proxy.url), count()) for _ in range(4)] == [(True, 0), (True, 1), (False, 2), (True, 2)]
    assert [fault.fired for fault in faults] == [1, 1, 1]


def test_endless_fault_lasts_until_disarmed(proxy):
    fault = proxy.cut(b"INSERT", times=None)
    assert [is_cut(proxy.url) for _ in range(3)] == [True] * 3
    fault.disarm()
    assert not is_cut(proxy.url)


def test_reply_is_dropped_only_after_the_server_has_finished(proxy, count):
    seen = []
    proxy.drop_reply(b"INSERT", on_fire=lambda: seen.append(count()))
    assert is_cut(proxy.url, SLOW_INSERT, None)
    assert seen == [1]


def test_reply_to_commit_can_be_dropped(proxy, count):
    proxy.drop_reply(b"COMMIT")
    with pytest.raises(psycopg.OperationalError), psycopg.connect(proxy.url) as connection:
        connection.execute(INSERT, ["x"])
    assert count() == 1


@pytest.mark.parametrize("write", [(SLOW_INSERT, None), (INSERT, ["x" * 3_000_000])], ids=["slow", "large"])
def test_held_write_has_landed_when_release_returns_and_not_before(proxy, count, write):
    fault = proxy.hold(b"INSERT")
    assert is_cut(proxy.url, *write)
    proxy.cut_all()
    assert count() == 0
    fault.release()
    assert count() == 1


def test_release_returns_when_the_server_has_hung_up(proxy, database, count):
    fault = proxy.hold(b"INSERT")
    with psycopg.connect(proxy.url, autocommit=True) as connection:
        pid = connection.info.backend_pid
        with pytest.raises(psycopg.OperationalError):
            connection.execute(INSERT, ["x"])
    execute(database, "SELECT pg_terminate_backend(%s, 60000)", [pid])
    fault.release()
    assert count() == 0


async def test_delayed_write_goes_through_on_release(proxy, count):
    fault = proxy.delay(b"INSERT")
    async with await psycopg.AsyncConnection.connect(proxy.url, autocommit=True) as connection:
        write = asyncio.create_task(connection.execute(INSERT, ["x"]))
        await fault.wait_async()
        assert (write.done(), count()) == (False, 0)
        await fault.release_async()
        assert ((await write).rowcount, count()) == (1, 1)


async def test_black_holed_connection_hangs_alone_until_restored(proxy, count):
    fault = proxy.black_hole(b"INSERT")
    write = asyncio.create_task(asyncio.to_thread(is_cut, proxy.url))
    await fault.wait_async()
    assert not await asyncio.to_thread(is_cut, proxy.url)
    assert not write.done()
    proxy.restore()
    assert await write
    assert count() == 1


async def test_black_holed_network_delivers_late(proxy, count):
    async with await psycopg.AsyncConnection.connect(proxy.url, autocommit=True) as connection:
        proxy.black_hole_all()
        old = asyncio.create_task(connection.execute(INSERT, ["x"]))
        new = asyncio.create_task(asyncio.to_thread(is_cut, proxy.url))
        done, _ = await asyncio.wait([old, new], timeout=0.2)
        assert (done, count()) == (set(), 0)
        proxy.restore()
        await asyncio.gather(old, new)
    assert count() == 2


def test_refuse_stops_new_connections_and_cut_all_the_open_ones(proxy):
    with psycopg.connect(proxy.url, autocommit=True) as connection:
        proxy.refuse()
        assert is_cut(proxy.url)
        connection.execute("SELECT 1")
        proxy.cut_all()
        with pytest.raises(psycopg.OperationalError):
            connection.execute("SELECT 1")
    proxy.restore()
    assert not is_cut(proxy.url)


def test_callback_may_use_the_proxy(proxy):
    proxy.cut(b"INSERT", on_fire=lambda: proxy.cut(b"SELECT 1"))
    assert is_cut(proxy.url)
    assert is_cut(proxy.url, "SELECT 1", None)


def test_callback_that_raises_is_reported_on_close(proxy):
    proxy.cut(b"INSERT", on_fire=lambda: 1 / 0)
    assert is_cut(proxy.url)
    with pytest.raises(ZeroDivisionError):
        proxy.close()


def test_closing_drops_held_writes_and_their_connections(proxy, database, count, caplog):
    fault = proxy.hold(b"INSERT")
    assert is_cut(proxy.url)
    proxy.close()
    fault.release()
    backends = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
    eventually_sync(lambda: execute(database, backends) == [(1,)])
    assert (count(), caplog.records) == (0, [])


def test_fault_that_never_fires_times_out_by_name(proxy):
    with pytest.raises(TimeoutError, match="cut on b'never'"):
        proxy.cut(b"never").wait(timeout=0)
    with pytest.raises(InvalidInputError, match="must be bytes"):
        proxy.cut("text")


@pytest.mark.parametrize("size", range(1, 12))
def test_postgres_answer_is_recognised_however_it_is_split(size):
    ready = b"Z\0\0\0\x05I"
    reply = b"D\0\0\0\x0a" + ready + ready  # The first is only a row's content.
    stream = PostgresStream()
    stream._expects_ready = True
    answered = []
    for at in range(0, len(reply), size):
        stream.note_reply(reply[at : at + size])
        answered.append(stream.is_answered)
    assert answered == [False] * (len(answered) - 1) + [True]


def test_held_http_request_arrives_whole_and_a_dropped_reply_was_served(web):
    proxy, bodies = web
    held, _ = proxy.hold(b"POST /start"), proxy.drop_reply(b"POST /start")
    with httpx.Client(base_url=proxy.url, trust_env=False) as client:
        for body in (b"a" * 500_000, b"b"):
            with pytest.raises(httpx.TransportError):
                client.post("/start", content=body)
    assert bodies == [b"b"]
    held.release()
    assert bodies == [b"b", b"a" * 500_000]


def test_pattern_split_between_reads_is_found(web):
    proxy, _ = web
    first_half, whole = proxy.delay(b"POST /st"), proxy.cut(b"POST /start")
    with socket.create_connection(("127.0.0.1", proxy.port)) as client:
        client.sendall(b"POST /st")
        first_half.wait()
        client.sendall(b"art HTTP/1.0\r\n\r\n")
        first_half.release(wait=False)
        whole.wait()
        assert client.recv(1) == b""


@pytest.mark.parametrize("length", [0, 1, 25])
def test_reply_is_cut_after_so_many_bytes(web, length):
    proxy, _ = web
    whole = post_raw(proxy)
    proxy.cut_after_bytes(b"POST", length)
    assert post_raw(proxy) == whole[:length]


def test_reply_is_cut_before_or_after_a_pattern(web):
    proxy, _ = web
    proxy.cut_on_reply(b"data: 2")
    assert post_raw(proxy).endswith(b"\r\ndata: 1\n\n")
    proxy.cut_on_reply(b"\n\n", after=True, skip=1)
    assert post_raw(proxy).endswith(b"\r\ndata: 1\n\ndata: 2\n\n")
    assert post_raw(proxy).endswith(EVENTS)
