"""What a release stored must open and go on in every later one."""

import hashlib

import pytest

from helix_dbos import Agent, StreamTruncatedError, Usage
from helix_dbos.runtime.service import erasure
from helix_dbos.store import migration_plan
from helix_dbos.testing import replay
from tests.release import app
from tests.release.dumps import DUMPS, RELEASED, restore
from tests.release.shop import opened
from tests.support.agents import all_chunks, history, streamed_text, tool_rows


def test_a_released_migration_is_never_edited_and_has_its_stored_data():
    found = {
        path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in migration_plan.our_migrations()
    }
    assert RELEASED.items() <= found.items()
    assert max(RELEASED) in [dump.name for dump in DUMPS]


def test_the_newest_dump_is_of_the_newest_migration():
    assert DUMPS[-1].name == migration_plan.our_migrations()[-1].name, "Run: python -m tests.release.record"


@pytest.fixture(params=DUMPS, ids=lambda dump: dump.stem)
def restored(request, empty_database_url):
    return restore(request.param, empty_database_url)


async def test_every_kind_of_stored_row_reads_back(restored):
    async with opened(restored, worker=False) as helix:
        user, reply, noted, unknown, answer = await history(helix, "completed")
        assert [part.type for part in (*user.parts, *reply.parts)] == [
            "text",
            "file",
            "file",
            "reasoning",
        ] + ["tool_call"] * 2
        assert (user.parts[1].data, answer.text, unknown.tool_result.failed) == (b"\x00\xff", "done", True)
        assert repr(noted.tool_result.result) == repr(app.AWKWARD)
        info = await helix.session("completed")
        assert (info.user_id, info.context, info.metadata, info.usage) == (
            "u1",
            app.AWKWARD,
            app.AWKWARD,
            Usage(2, 10, 2, 3),
        )
        assert (
            (await helix.result("completed")).state
            == (await helix.result("forked")).state
            == app.Desk(notes=[app.AWKWARD])
        )
        assert streamed_text(await all_chunks(helix, "completed"), "completed") == "done"
        assert (
            await helix.start(
                "desk",
                [*(p.text if p.type == "text" else p for p in user.parts)],
                session_id="completed",
                idempotency_key="k",
            )
        ).run_id == info.run_id
        assert [run.error.code for run in await helix.runs("failed")] == ["provider_rejected"] * 2
        assert (await helix.result("interrupted")).text == "Red"
        assert (await helix.result("expired")).output == [7]
        with pytest.raises(StreamTruncatedError):
            await all_chunks(helix, "expired")


async def test_every_stored_session_goes_on(restored):
    async with opened(restored, Agent("elsewhere", model=app.desk.model)) as helix:
        assert [call.tool_call_id for call in await helix.pending(agent="desk")] == ["where", "sub.lifted"]
        await helix.submit_tool_result("paused", "where", result="Oslo")
        await helix.approve("paused", "sub.lifted", by="manager-5")
        await helix.retry("failed")
        await helix.resume("interrupted")
        branch = await helix.fork("forked", (await helix.checkpoints("forked")).items[0].id)
        for session_id in ("completed", "companions", branch):
            await helix.resume(session_id, "hello")
        going = (
            "paused",
            "failed",
            "interrupted",
            "completed",
            "companions",
            branch,
            "queued",
            "mid-reply",
            "mid-tool",
        )
        assert [(await helix.result(session_id)).text for session_id in going] == ["done"] * len(going)
        assert [row.text for row in await tool_rows(helix, "paused")][1:] == [
            "Oslo",
            "paid for manager-4",
            "done",
        ]
        _, once, again = await tool_rows(helix, "mid-tool")
        assert (once.metadata["helixSynthetic"]["kind"], again.text) == ("outcome_unknown", "slept")
        assert (app.ran["slow"], app.ran["note"]) == (1, 0)
        assert (await helix.result("mid-tool")).state == app.Desk(notes=[app.AWKWARD])
        assert streamed_text(await all_chunks(helix, "mid-reply"), "mid-reply") == "done"
        assert (
            sum("night-shift" in m.text for m in await history(helix, "companions") if m.role == "user") == 1
        )


async def test_stored_sessions_export_replay_and_erase(restored, monkeypatch):
    monkeypatch.setattr(erasure, "_STOP_SECONDS", 0)  # No process is there to carry a stop out.
    monkeypatch.setattr(erasure, "_REMOTE_STOP_SECONDS", 0)
    async with opened(restored, worker=False) as helix:
        found = {}
        for session in await helix.sessions():
            [document] = [one async for one in helix.export(session_id=session.session_id)]
            if session.usage.requests:
                found[session.session_id] = await replay(helix, document, session.agent)
            assert await helix.erase(session_id=session.session_id) == 1
        assert "completed" in found and found == dict.fromkeys(found)
        assert (await helix.sessions()).items == []
