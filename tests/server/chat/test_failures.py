"""What a request with answers gets when storing them, or resuming after them, fails."""

import asyncio
import json
from contextlib import contextmanager

import psycopg
import pytest

from helix_dbos import ModelCapabilities, ProviderError
from helix_dbos.errors import OUTCOME_UNKNOWN_HINT
from helix_dbos.testing import Call, Reply, ScriptedModel
from tests.server.chat.desk import (
    APPROVED,
    UNANSWERED,
    answering,
    assert_refused,
    calls,
    chunks_of,
    output,
    rejections_in,
    text_of,
    user,
)

pytestmark = pytest.mark.asyncio(loop_scope="module")

STALE = {"type": "tool-locate", "toolCallId": "long-gone", **output("Oslo")}
FINISH = Reply("Fair.", [Call("__finish__", {"fair": True})])


async def paused_on(desk, *tools, agent="desk"):
    desk.scripts["Go"] = [calls(*tools), FINISH if agent == "judge" else Reply("Done.")]
    return chunks_of(await desk.post(user("Go"), agent=agent))


async def pending(desk):
    return [call.tool_name for call in (await desk.helix.snapshot(desk.id)).pending]


def unable_to_finish(desk):
    unable = ModelCapabilities(forced_tool_choice=False, native_output=False)
    return desk.agents["judge"].override(model=ScriptedModel([], capabilities=unable))


async def stalled(desk):
    """An answer that is stored, though its resume was refused."""
    reply = answering(await paused_on(desk, "refund", agent="judge"), APPROVED)
    with unable_to_finish(desk):
        assert_refused(await desk.post(reply), 400, "framework_completion_strategy_unavailable")
    return reply


@contextmanager
def armed(*faults):
    try:
        yield
    finally:
        for fault in faults:
            fault.disarm()
    assert all(fault.fired for fault in faults)


def raising(monkeypatch, owner, name, *, afterwards=False):
    """Make a method raise what no caller expects, in place of its work or after it."""
    work = getattr(owner, name)

    async def broken(*args):
        if afterwards:
            await work(*args)
        raise RuntimeError("secret detail")

    monkeypatch.setattr(owner, name, broken)


async def test_an_answer_of_the_wrong_kind_is_a_400_and_resumes_nothing(desk):
    response = await desk.post(answering(await paused_on(desk, "refund"), output("refunded")))
    assert "waits for an approval" in assert_refused(response, 400, "validation_error")
    assert (response.headers["x-session-id"], await pending(desk), desk.ran) == (desk.id, ["refund"], {})


async def test_an_answer_that_is_too_large_is_a_413_and_the_one_before_it_stays(desk):
    chunks = await paused_on(desk, "refund", "locate")
    response = await desk.post(answering(chunks, APPROVED, output("x" * 20_000)))
    assert_refused(response, 413, "state_size_exceeded")
    sizes = {"retryable": False, "cause": "state", "limitBytes": 10_000, "sizeBytes": 20_002}
    assert (response.json().items() >= sizes.items(), await pending(desk)) == (True, ["locate"])

    again = chunks_of(await desk.post(answering(chunks, APPROVED, output("Oslo"))))
    assert (text_of(again), rejections_in(again), desk.ran) == ("Done.", [], {"refund": 1})


async def test_a_typed_failure_replaces_the_rejections_of_other_answers(desk):
    reply = answering(await paused_on(desk, "refund"), output("refunded"))
    reply["parts"].insert(0, STALE)
    assert "long-gone" not in assert_refused(await desk.post(reply), 400, "validation_error")


async def test_a_stale_answer_beside_a_good_one_is_rejected_in_the_runs_stream(desk):
    reply = answering(await paused_on(desk, "refund"), APPROVED)
    reply["parts"].insert(0, STALE)
    chunks = chunks_of(await desk.post(reply))
    assert (rejections_in(chunks), text_of(chunks)) == (["unknown_tool_call"], "Done.")


async def test_an_answer_stored_before_its_resume_was_refused_is_what_the_next_resume_goes_on_from(desk):
    reply = await stalled(desk)
    assert (await pending(desk), desk.ran) == ([], {})
    with unable_to_finish(desk):
        assert_refused(await desk.post(reply), 400, "framework_completion_strategy_unavailable")

    reply["parts"][0]["approval"] = {"id": "any", "approved": False}
    chunks = chunks_of(await desk.post(reply))
    assert (text_of(chunks), rejections_in(chunks), desk.ran) == ("Fair.", [], {"refund": 1})


async def test_a_send_to_an_agent_that_cannot_finish_is_a_400_and_leaves_no_chat(desk):
    with unable_to_finish(desk):
        response = await desk.post(user("Go"), agent="judge")
    assert_refused(response, 400, "framework_completion_strategy_unavailable")
    assert await desk.history() == []


async def test_a_history_with_a_gap_is_a_409_and_not_a_stream(desk):
    reply = answering(await paused_on(desk, "refund"), APPROVED)
    with psycopg.connect(desk.database_url) as db:
        db.execute(
            "DELETE FROM helix.agent_messages m USING helix.agent_sessions s"
            " WHERE m.session = s.key AND s.id = %s AND m.position = 0",
            [desk.id],
        )
    assert_refused(await desk.post(reply), 409, "state_history_incomplete")
    assert desk.ran == {}


async def test_a_commit_that_did_not_land_is_a_503_and_sending_again_works(desk):
    reply = answering(await paused_on(desk, "refund"), APPROVED)
    with armed(desk.proxy.cut(b"agent_commit_v1", times=None)):
        assert_refused(await desk.post(reply), 503, "transport_error")
    assert (text_of(chunks_of(await desk.post(reply))), desk.ran) == ("Done.", {"refund": 1})


async def test_it_is_never_a_503_once_an_answer_of_the_request_is_stored(desk):
    reply = answering(await paused_on(desk, "refund", "locate"), APPROVED, output("Oslo"))
    with armed(desk.proxy.cut(b"agent_commit_v1", skip=1, times=None)):
        assert_refused(await desk.post(reply), 500, "transport_error")
    assert await pending(desk) == ["locate"]


async def test_a_resume_that_did_not_land_is_a_503_if_an_earlier_request_stored_the_answer(desk):
    reply = await stalled(desk)
    with armed(desk.proxy.cut(b"agent_commit_v1", times=None)):
        assert_refused(await desk.post(reply), 503, "transport_error")
    assert text_of(chunks_of(await desk.post(reply))) == "Fair."


async def test_an_unknown_outcome_is_a_500_that_says_not_to_resend(desk):
    reply = answering(await paused_on(desk, "refund"), APPROVED)
    with armed(*(desk.proxy.cut(name, times=None) for name in (b"agent_commit_v1", b"agent_read_back_v1"))):
        response = await desk.post(reply)
    assert assert_refused(response, 500, "transport_error").startswith(OUTCOME_UNKNOWN_HINT)


async def test_an_answer_whose_commit_lost_its_reply_gets_the_runs_stream(desk):
    reply = answering(await paused_on(desk, "refund"), APPROVED)
    with armed(desk.proxy.drop_reply(b"agent_commit_v1")):
        chunks = chunks_of(await desk.post(reply))
    assert (text_of(chunks), rejections_in(chunks), desk.ran) == ("Done.", [], {"refund": 1})


async def test_an_untyped_failure_of_a_submit_is_a_rejection_that_tells_nothing_of_it(desk, monkeypatch):
    reply = answering(await paused_on(desk, "refund"), APPROVED)
    raising(monkeypatch, desk.helix._service.answers, "submit")
    response = await desk.post(reply)
    assert (rejections_in(chunks_of(response)), await pending(desk)) == (["internal_error"], ["refund"])
    assert "secret" not in response.text


async def test_an_untyped_failure_of_a_resume_is_a_rejection(desk, monkeypatch):
    reply = await stalled(desk)
    raising(monkeypatch, desk.helix._service.entries, "enter")
    assert (rejections_in(chunks_of(await desk.post(reply))), desk.ran) == (["internal_error"], {})


async def test_a_failure_after_the_submit_woke_the_run_still_gets_that_runs_stream(desk, monkeypatch):
    reply = answering(await paused_on(desk, "refund"), APPROVED)
    raising(monkeypatch, desk.helix._service.answers, "submit", afterwards=True)
    assert (text_of(chunks_of(await desk.post(reply))), desk.ran) == ("Done.", {"refund": 1})


async def test_a_resume_refused_because_a_rival_woke_the_run_gets_that_runs_stream(desk, monkeypatch):
    reply = await stalled(desk)
    enter = desk.helix._service.entries.enter

    async def beaten_to_it(entry):
        await enter(entry)
        return await enter(entry)

    monkeypatch.setattr(desk.helix._service.entries, "enter", beaten_to_it)
    chunks = chunks_of(await desk.post(reply))
    assert (text_of(chunks), rejections_in(chunks), desk.ran) == ("Fair.", [], {"refund": 1})


async def test_tabs_that_answer_at_once_run_the_tool_once_and_all_see_the_reply(desk):
    reply = answering(await paused_on(desk, "refund"), APPROVED)
    streams = [
        chunks_of(response) for response in await asyncio.gather(*(desk.post(reply) for _ in range(4)))
    ]
    assert ([text_of(chunks) for chunks in streams], desk.ran) == (["Done."] * 4, {"refund": 1})
    assert sorted(map(rejections_in, streams)) == [[], *[["already_completed"]] * 3]


async def test_answers_may_come_in_separate_requests(desk):
    chunks = await paused_on(desk, "refund", "locate")
    first = chunks_of(await desk.post(answering(chunks, APPROVED, UNANSWERED)))
    assert [chunk["type"] for chunk in first] == ["start", "finish"]
    second = chunks_of(await desk.post(answering(chunks, APPROVED, output(None))))
    assert (text_of(second), rejections_in(second)) == ("Done.", [])


async def test_a_runs_error_is_scrubbed_and_followed_by_a_finish_that_says_error(desk):
    def refuse():
        raise ProviderError("Refused postgresql://app:hunter2@db/app", code="provider_rejected")

    desk.scripts["Go"] = [refuse]
    *_, metadata, error, finish = chunks_of(await desk.post(user("Go")))
    assert finish == {"type": "finish", "finishReason": "error"}
    assert json.loads(error["errorText"]) == metadata["messageMetadata"]["error"]
    assert "provider_rejected" in error["errorText"] and "hunter2" not in error["errorText"]


async def test_a_tools_exception_is_scrubbed_live_in_the_history_and_from_a_sub_agent(desk):
    desk.scripts["Go"] = [Reply(calls=[Call("connect"), Call("clerk", {"message": "Task"})]), Reply("Done.")]
    desk.scripts["Task"] = [calls("connect"), Reply("No luck.")]
    told = (await desk.post(user("Go"))).text + json.dumps(await desk.history())
    assert (told.count("No way in"), told.count("hunter2")) == (3, 0)


async def test_a_stream_that_cannot_be_read_after_the_commit_never_looks_finished(desk, monkeypatch):
    async def unreadable(*args, **options):
        raise RuntimeError("No stream.")

    monkeypatch.setattr(desk.helix._service.reads, "batches", unreadable)
    _, error, finish = chunks_of(await desk.post(user("Go")))
    assert (json.loads(error["errorText"])["code"], finish["finishReason"]) == (
        "transport_stream_drop",
        "error",
    )
    assert (await desk.helix.result(desk.id)).text == "Re: Go"


async def test_a_client_tools_own_error_is_not_scrubbed(desk):
    text = "Page /settings/billing not found"
    reply = answering(await paused_on(desk, "locate"), {"state": "output-error", "errorText": text})
    assert text in (await desk.post(reply)).text
    for path in (f"chat/{desk.id}/messages", f"messages?sessionId={desk.id}"):
        assert text in (await desk.http.get(f"/desk/{path}")).text
