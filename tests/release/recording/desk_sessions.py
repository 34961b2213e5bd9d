"""The sessions of `app`, which every release can store."""

from datetime import timedelta

from helix_dbos import File
from tests.release import app
from tests.support.waiting import eventually


async def until(run, kind):
    async for chunk in run.stream():
        if chunk.type == kind:
            return


async def fill(helix, proxy):
    """This expires all that has ended so far, so it goes first."""
    await helix.run("scorer", "go", session_id="expired")
    await helix._runtime.retention.expire(timedelta(0))
    proxy.cut(b"agent_commit_v1")
    files = [
        File(data=b"\x00\xff", media_type="image/png"),
        File(url="https://example.com/a", media_type="a/b"),
    ]
    owner = {"user_id": "u1", "context": app.AWKWARD, "metadata": app.AWKWARD}
    await helix.run("desk", ["finish", *files], session_id="completed", idempotency_key="k", **owner)
    await helix.fork("completed", (await helix.checkpoints("completed")).items[2].id, new_session_id="forked")
    await helix.run("desk", "fail", session_id="failed")
    await (await helix.retry("failed")).result()
    await until(await helix.start("desk", "talk", session_id="interrupted"), "text_delta")
    await helix.interrupt("interrupted")
    await helix.run("desk", "spawn", session_id="companions")
    await helix.run("desk", "pause", session_id="paused")
    await helix.approve("paused", "own", by="manager-4")
    await helix.start("elsewhere", "hello", session_id="queued")
    await until(await helix.start("desk", "talk", session_id="mid-reply"), "text_delta")
    await until(await helix.start("desk", "crash", session_id="mid-tool"), "tool_end")
    await eventually(lambda: app.ran["slow"] == 2)
