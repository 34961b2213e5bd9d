from dataclasses import replace

from helix_dbos import HelixError
from helix_dbos.session.effects.children import StopChildren
from helix_dbos.session.model import Stop
from helix_dbos.session.planners.closing import close_step, failure_commit, stop_commit
from tests.session.building import Desk, kinds, sets


def test_every_open_call_gets_one_result_in_call_order():
    desk = Desk()
    desk.reply("waiting", "begun", "done")
    desk.finish("done", "paid")
    desk.begin("begun")
    closed = close_step(desk.session, "it was late")
    assert [message.tool_result.tool_call_id for message in closed.messages] == ["waiting", "begun", "done"]
    notes = [message.metadata.get("helixSynthetic") for message in closed.messages]
    assert notes == [
        {"kind": "not_executed", "started": False},
        {"kind": "not_executed", "started": True},
        None,
    ]
    assert kinds(closed) == ["tool_end", "tool_end", "step_committed"]  # The staged one was announced then.


def test_refused_writes_fail_their_calls_and_leave_the_state():
    desk = Desk()
    desk.reply("writer", "reader")
    desk.finish("writer", writes=sets("n", 1))
    desk.finish("reader")
    closed = close_step(desk.session, refusal=HelixError("Too much."))
    assert ([message.tool_result.failed for message in closed.messages], closed.state) == ([True, False], {})


def test_a_failure_keeps_staging_unless_its_writes_were_refused_and_are_not_final():
    for refusal, kept in ((None, ["plain", "final"]), (HelixError("Too much."), ["final"])):
        desk = Desk()
        desk.reply("plain", "final")
        desk.finish("plain", writes=sets("a", 1))
        desk.finish("final", writes=sets("b", 1), final=True)
        desk.commit(failure_commit(desk.session, HelixError("No."), refusal, replying=False))
        assert (list(desk.session.staged), desk.session.status) == (kept, "failed")


def test_an_interrupt_keeps_the_text_so_far_and_an_abort_takes_it_back():
    session = Desk().session
    interrupt = stop_commit(session, Stop("interrupt"), None, replying=True, text_so_far="Half")
    abort = stop_commit(session, Stop("abort", "enough"), None, replying=True, text_so_far="Half")
    assert (interrupt.ending.status, kinds(interrupt)) == ("interrupted", ["reply_committed"])
    assert (abort.ending.error.code, kinds(abort)) == ("framework_cancelled", ["rewound"])
    assert interrupt.despite_stop and abort.despite_stop


def test_only_a_call_that_waits_for_a_child_is_owed_a_stop():
    desk = Desk()
    desk.reply("delegated", "plain")
    desk.begin("delegated")
    desk.begin("plain")
    desk.session.progress = replace(desk.session.progress, cursors={"delegated.start": 1})
    effect = stop_commit(desk.session, Stop("abort"), None, replying=False).find(StopChildren)
    assert (effect.stop.kind, [call.tool_call_id for call in effect.calls]) == ("abort", ["delegated"])
