from datetime import UTC, datetime

import pytest

from helix_dbos import AgentAlreadyRunningError, HelixError, NotFoundError, RunStartRejectedError
from helix_dbos.session.commits import commit_state
from helix_dbos.session.effects.runs import EndRun
from helix_dbos.session.entry import Entry
from helix_dbos.session.model import Question, Stop
from helix_dbos.session.planners.closing import failure_commit, stop_commit
from helix_dbos.session.planners.opening import refusal
from helix_dbos.session.planners.steps import pause_commit
from tests.session.building import Desk, kinds, sets

NOW = datetime(2030, 1, 1, tzinfo=UTC)


def ended(status):
    desk = Desk(user_id="u")
    if status == "paused":
        desk.reply("a")
        asked = Question(call_id="a", kind="approval", tool_name="tool", arguments={}, created_at=NOW)
        desk.commit(pause_commit(desk.session, [asked], NOW))
    elif status != "active":
        desk.commit(commit_state(status, EndRun(status)))
    return desk


@pytest.mark.parametrize(
    ("status", "kind", "options", "refused"),
    [
        ("active", "resume", {"message": "hi"}, AgentAlreadyRunningError),
        ("completed", "resume", {"message": "hi"}, None),
        ("completed", "resume", {}, RunStartRejectedError),
        ("completed", "retry", {}, RunStartRejectedError),
        ("completed", "start", {"message": "hi", "must_be_new": True}, RunStartRejectedError),
        ("completed", "start", {"message": "hi", "agent": "other"}, RunStartRejectedError),
        ("completed", "resume", {"message": "hi", "user_id": "v"}, RunStartRejectedError),
        ("failed", "retry", {}, None),
        ("interrupted", "resume", {}, None),
        ("paused", "resume", {}, RunStartRejectedError),
        ("paused", "resume", {"message": "hi"}, None),
        ("paused", "resume", {"message": "hi", "on_pending": "reject"}, RunStartRejectedError),
    ],
)
def test_which_entries_a_session_takes(status, kind, options, refused):
    found = refusal(Entry.of(kind, "s", **options), ended(status).session)
    assert (found and type(found)) is refused


def test_a_message_closes_the_pending_calls_first():
    desk = ended("paused")
    commit = desk.enter(Entry.of("resume", "s", message="never mind"))
    assert [message.role for message in desk.session.history.messages] == [
        "user",
        "assistant",
        "tool",
        "user",
    ]
    assert "a new message came first" in desk.texts[2]
    assert (kinds(commit), desk.session.questions, desk.session.asked) == (
        ["tool_end", "step_committed"],
        {},
        {"a"},
    )


def test_a_retry_takes_the_failure_back_and_keeps_the_finished_call():
    desk = Desk()
    desk.reply("a", "b")
    desk.finish("a", writes=sets("n", 1))
    desk.commit(failure_commit(desk.session, HelixError("No."), None, replying=False))
    assert (desk.session.history.end, desk.session.state) == (4, {"n": 1})

    commit = desk.enter(Entry.of("retry", "s"))
    assert (desk.session.history.end, desk.session.state, list(desk.session.staged)) == (2, {}, ["a"])
    assert kinds(commit) == ["rewound", "tool_end"]


def test_an_edit_replaces_its_turn_and_frees_the_later_call_ids():
    desk = ended("completed")
    desk.enter(Entry.of("resume", "s", message="second", message_id="m2", state={"kept": 1}))
    desk.reply("a", effects=[EndRun("failed")])
    with pytest.raises(NotFoundError):
        desk.enter(Entry.of("resume", "s", message="x", replaces="missing"))
    desk.enter(Entry.of("resume", "s", message="edited", replaces="m2"))
    assert (desk.texts, desk.session.state, desk.session.used_call_ids()) == (
        ["hello", "edited"],
        {"kept": 1},
        set(),
    )


def test_resuming_after_interrupted_text_asks_the_model_to_go_on():
    desk = Desk()
    desk.commit(stop_commit(desk.session, Stop("interrupt"), None, replying=True, text_so_far="Once upon"))
    desk.enter(Entry.of("resume", "s"))
    assert desk.texts == ["hello", "Once upon", "Go on from where you were interrupted."]
