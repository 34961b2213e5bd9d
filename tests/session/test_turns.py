from datetime import UTC, datetime

from helix_dbos import ProviderError
from helix_dbos.limits import Usage
from helix_dbos.messages import (
    APPENDED,
    HIDDEN,
    INTERRUPTED,
    OUTPUT,
    SYNTHETIC,
    Message,
    Text,
    ToolCall,
    ToolResult,
)
from helix_dbos.results import PendingCall, RunInfo, Snapshot
from helix_dbos.session.turns import is_reply_id, turn_answering, turns_of

NOW = datetime(2026, 1, 1, tzinfo=UTC)


def user(text, run="r1", **metadata):
    return Message("user", (Text(text),), metadata, id=text, run_id=run)


def reply(*parts, run="r1", **metadata):
    return Message("assistant", parts, metadata, run_id=run)


def call(call_id):
    return ToolCall(call_id, "look", {})


def result(call_id, value="seen", *, failed=False, run=None, **metadata):
    return Message("tool", (ToolResult(call_id, "look", value, failed),), metadata, run_id=run)


def waiting(call_id, kind):
    return PendingCall(
        session_id="s", tool_call_id=call_id, tool_name="look", arguments={}, kind=kind, created_at=NOW
    )


def snapshot(*messages, **standing):
    usual = {"status": "completed", "pending": [], "state": {}, "stream_sequence": 0}
    return Snapshot(session_id="s", run_id="r9", messages=list(messages), **usual | standing)


def ended(run_id, *, output=None, error=None):
    return RunInfo(
        session_id="s",
        run_id=run_id,
        entry="start",
        status="failed" if error else "completed",
        usage=Usage(),
        takeovers=0,
        start_sequence=0,
        end_sequence=0,
        started_at=NOW,
        ended_at=NOW,
        output=output,
        error=error,
    )


def test_an_empty_history_has_no_turns():
    assert turns_of(snapshot()) == []


def test_only_a_users_own_message_begins_a_turn():
    notice = user("notice", **{HIDDEN: True})
    turns = turns_of(snapshot(user("one"), reply(Text("a")), notice, reply(Text("b")), user("two")))
    assert [(turn.opening.id, [step.text for step in turn.steps]) for turn in turns] == [
        ("one", ["a", "b"]),
        ("two", []),
    ]


def test_the_last_turn_stands_as_the_session_does_and_holds_its_staged_results():
    pending = [waiting("b", "approval")]
    [turn] = turns_of(
        snapshot(
            user("go"), reply(call("a"), call("b")), status="paused", pending=pending, staged=[result("a")]
        )
    )
    assert (turn.status, turn.pending, list(turn.results), turn.running) == ("paused", pending, ["a"], False)


def test_an_earlier_turn_ended_as_its_messages_and_its_run_say():
    error = ProviderError("No.")
    history = [
        *(user("spoke"), reply(Text("a"))),
        *(user("finished", "r2"), reply(call("f"), run="r2"), result("f", 7, **{OUTPUT: True})),
        user("failed", "r3"),
        *(user("stopped", "r4"), reply(Text("ha"), run="r4", **{INTERRUPTED: True})),
        user("latest", "r9"),
    ]
    turns = turns_of(snapshot(*history, status="active"), [ended("r1", output=1), ended("r3", error=error)])
    assert [(turn.status, turn.output, turn.error) for turn in turns] == [
        ("completed", 1, None),
        ("completed", 7, None),
        ("failed", None, error),
        ("interrupted", None, None),
        ("active", None, None),
    ]


def test_a_sub_agents_call_belongs_to_the_step_that_delegated():
    [turn] = turns_of(snapshot(user("go"), reply(call("a")), result("a"), reply(call("b"))))
    assert [turn.step_of(call_id) for call_id in ("a", "b", "b.x.y", "c")] == [0, 1, 1, None]


def test_a_replys_id_outlasts_later_runs_and_changes_with_a_regeneration():
    [begun] = turns_of(snapshot(user("go")))
    [resumed] = turns_of(snapshot(user("go"), reply(Text("a"), run="r2")))
    [regenerated] = turns_of(snapshot(user("go", "r3")))
    assert begun.reply_id == resumed.reply_id != regenerated.reply_id
    assert is_reply_id(begun.reply_id) and not is_reply_id(begun.opening.id)


def test_messages_that_went_in_together_are_answered_by_the_reply_of_the_last():
    turns = turns_of(snapshot(user("one"), user("two"), reply(Text("a"))))
    assert [turn.has_reply for turn in turns] == [False, True]
    assert turn_answering(turns, "one") is turn_answering(turns, "two") is turns[1]
    assert turn_answering(turns, "three") is None


def test_a_steer_completes_the_turn_before_it_but_a_message_that_closed_its_calls_does_not():
    asked = user("one"), reply(call("a"))
    steered = snapshot(*asked, result("a", run="r1"), user("two"))
    closed = snapshot(
        *asked, result("a", run="r2", **{SYNTHETIC: {"kind": "not_executed"}}), user("two", "r2")
    )
    assert [turns_of(one)[0].status for one in (steered, closed)] == ["completed", "interrupted"]


def test_an_appended_message_has_a_reply_only_if_a_run_goes_on_from_it():
    history = user("one"), reply(Text("By hand."), **{APPENDED: True})
    failed = turns_of(snapshot(*history, status="failed"))
    assert [(turn.has_reply, turn.status) for turn in failed] == [(True, "failed"), (False, "completed")]
    running = turns_of(snapshot(*history, status="active"))
    assert [(turn.has_reply, turn.running) for turn in running] == [(False, False), (True, True)]
