"""One desk serves two shops. It is killed on the way, misses nothing, and knows what each shop has spent.

Run it with `python examples/support_desk/demo.py`. It brings its own Postgres, and removes it afterwards.
"""

import asyncio
import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx

from helix_dbos import Helix, migrate
from helix_dbos.testing.postgres import ThrowawayPostgres

PATIENCE_SECONDS = 60


@contextmanager
def serving(app: str, listener: socket.socket, environment: dict[str, str]) -> Iterator[None]:
    """Serve an app in a process of its own for the length of the block, and then `kill -9` it."""
    fd = listener.fileno()
    command = [sys.executable, "-m", "uvicorn", app, "--fd", str(fd), "--log-level", "warning"]
    process = subprocess.Popen(command, cwd=Path(__file__).parent, env=environment, pass_fds=[fd])
    try:
        yield
    finally:
        process.kill()
        process.wait()


class Thread:
    """One thread of the chat service, as the people in it see it."""

    def __init__(self, chat: httpx.Client, shop: str) -> None:
        self.chat = chat
        self.path = f"/{shop}/threads/t1"
        self.seen = 0

    def write(self, author: str, text: str, **more: object) -> None:
        self.chat.post(
            f"{self.path}/events", json={"author": author, "text": text, **more}
        ).raise_for_status()

    def wait_for_desk(self, words: str = "") -> dict[str, str]:
        """Print the thread as it grows, up to a post of the desk's. A real model may use any words."""
        words = "" if os.getenv("HELIX_MODEL") else words
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            posts: list[dict[str, str]] = self.chat.get(self.path).json()
            for post in posts[self.seen :]:
                self.seen += 1
                print(f"   {post['author']}: {post['text']}", flush=True)
                if post["author"] == "desk" and words in post["text"]:
                    return post
            time.sleep(0.05)
        sys.exit("The desk did not answer.")


def converse(chat: httpx.Client, desk: socket.socket, environment: dict[str, str]) -> None:
    thread = Thread(chat, "acme")
    with serving("desk_app:app", desk, environment):
        print("1. Three quick messages to acme. The chat service delivers every event twice.")
        for text in ("Hello?", "My teapot came broken.", "It is the blue one."):
            thread.write("ada", text)
        thread.wait_for_desk("blue one")
        print("2. The desk hands a refund to billing, which needs a manager. No model sees the card.")
        thread.write("ada", "Please refund order 7 to 4111 1111 1111 1111.")
        while "button" not in (question := thread.wait_for_desk()):
            pass
    print("3. The desk is killed. The customer and the manager write while it is down.")
    thread.write("ada", "Thanks!")
    thread.write(
        "mia", "(approves only $25)", kind="approve", button=question["button"], edits={"dollars": 25}
    )
    with serving("desk_app:app", desk, environment):
        thread.wait_for_desk("refunded")
        print("4. A colleague answers in the thread, and the desk keeps quiet.")
        thread.write("bo", "I have sent you a new teapot too.")
        thread.write("ada", "Lovely. Ask me a second later whether it came.")
        promise = thread.wait_for_desk("check back")
        print("5. Nobody writes, and the desk's timer wakes it.")
        if "all well" not in promise["text"]:
            thread.wait_for_desk()
        print("6. Another customer, with the same user id, writes to globex until its budget runs out.")
        thread = Thread(chat, "globex")
        for text in ("Do you sell kettles?", "In red?", "And in green?"):
            thread.write("ada", text)
            thread.wait_for_desk()


async def print_spend(url: str) -> None:
    print("7. What each tenant spent.")
    async with Helix(url, worker=False) as helix:
        for row in await helix.spend(group_by=["tenant_id", "model"]):
            print(
                f"   {row.tenant_id}: ${row.known_cost:.4f} for {row.usage.requests} requests to {row.model}"
            )


def main() -> None:
    print(f"The model is {os.getenv('HELIX_MODEL') or 'scripted'}.")
    with (
        ThrowawayPostgres() as postgres,
        socket.create_server(("127.0.0.1", 0)) as chat,
        socket.create_server(("127.0.0.1", 0)) as desk,
    ):
        migrate(postgres.url)
        environment = os.environ | {
            "HELIX_DATABASE_URL": postgres.url,
            "CHAT_URL": f"http://127.0.0.1:{chat.getsockname()[1]}",
            "WEBHOOK_URL": f"http://127.0.0.1:{desk.getsockname()[1]}/webhook",
            "WEBHOOK_SECRET": secrets.token_urlsafe(),
        }
        client = httpx.Client(base_url=environment["CHAT_URL"], timeout=PATIENCE_SECONDS, trust_env=False)
        with serving("chat_service:app", chat, environment), client:
            converse(client, desk, environment)
        asyncio.run(print_spend(postgres.url))


if __name__ == "__main__":
    main()
