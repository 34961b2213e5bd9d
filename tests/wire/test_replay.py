from dataclasses import replace

from helix_dbos import ProviderError
from helix_dbos.messages import CLIENT_TOOL, FINISH_REASON, SYNTHETIC, Reasoning, Text
from helix_dbos.session.turns import turns_of
from helix_dbos.wire.frames import End, Fail
from helix_dbos.wire.replay import replay_ending, replay_steps
from tests.session.test_turns import call, reply, result, snapshot, user, waiting


def turn_of(*messages, **standing):
    return turns_of(snapshot(user("go"), *messages, **standing))[0]


def outline(frames):
    return [
        (frame.chunk["type"], frame.chunk.get("toolCallId", frame.chunk.get("delta"))) for frame in frames
    ]


def test_a_step_is_replayed_in_the_order_of_a_live_one():
    turn = turn_of(reply(Reasoning("hm"), Text(""), Text("On it."), call("a"), call("b")), result("a"))
    assert outline(replay_steps(turn)) == [
        ("thinking", "hm"),
        ("text_delta", "On it."),
        ("reply_committed", None),
        ("tool_start", "a"),
        ("tool_start", "b"),
        ("tool_end", "a"),
    ]


def test_of_the_steps_that_a_reader_holds_it_gets_only_the_results_that_it_lacks():
    turn = turn_of(reply(Text("x"), call("a"), call("b")), result("a"), result("b"), reply(Text("Done.")))
    assert outline(replay_steps(turn, first=1, open_calls={"b"})) == [
        ("tool_end", "b"),
        ("text_delta", "Done."),
        ("reply_committed", None),
    ]


def test_only_an_error_that_the_client_reported_is_flagged_as_its_own():
    failure = {"value": {"error": "No."}, "failed": True}
    turn = turn_of(
        reply(*map(call, "abcd")),
        result("a", **failure, **{CLIENT_TOOL: True}),
        result("b", **failure, **{CLIENT_TOOL: True, SYNTHETIC: {"kind": "timeout"}}),
        result("c", **failure),
        result("d", **{CLIENT_TOOL: True}),
    )
    assert [frame.chunk["toolCallId"] for frame in replay_steps(turn) if "fromClient" in frame.chunk] == ["a"]


def test_a_paused_turn_asks_for_its_answers_before_it_ends():
    pending = [waiting("a", "approval"), waiting("b", "client")]
    *asked, last = replay_ending(turn_of(reply(call("a"), call("b")), status="paused", pending=pending))
    assert outline(asked) == [("tool_approval_request", "a"), ("client_tool_request", "b")]
    assert last == End("paused")


def test_a_turn_ends_with_its_output_or_its_error():
    error = ProviderError("No.")
    assert list(replay_ending(turn_of(reply(Text("7")), output=7))) == [End("completed", 7)]
    assert list(replay_ending(turn_of(status="failed", error=error))) == [Fail(error)]


def test_a_reply_that_the_token_limit_cut_is_replayed_as_cut():
    cut = replace(reply(Text("Once upon")), metadata={FINISH_REASON: "length"})
    *_, committed = replay_steps(turn_of(cut))
    assert committed.chunk["finishReason"] == "length"
