from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

from helix_dbos import InvalidInputError, StateSizeExceededError
from helix_dbos.answers import Answer
from helix_dbos.session.effects.runs import OpenRun
from helix_dbos.session.model import Question
from helix_dbos.session.planners.answering import answers_commit, check_answer, timeouts
from helix_dbos.session.planners.steps import pause_commit
from tests.session.building import Desk

NOW = datetime(2030, 1, 1, tzinfo=UTC)
MINUTE = timedelta(minutes=1)


@pytest.fixture
def desk():
    desk = Desk()
    desk.reply("pay", "where")
    ask = partial(Question, tool_name="tool", arguments={}, created_at=NOW - MINUTE)
    pay = ask(call_id="pay", kind="approval", expires_at=NOW)
    desk.commit(
        pause_commit(
            desk.session, [pay, ask(call_id="where", kind="client", result_schema={"type": "string"})], NOW
        )
    )
    return desk


@pytest.mark.parametrize(
    ("call_id", "answer", "error"),
    [
        ("pay", Answer("result", "yes"), InvalidInputError),
        ("where", Answer("approved"), InvalidInputError),
        ("where", Answer("result", 7), InvalidInputError),
        ("where", Answer("result", "x" * 100), StateSizeExceededError),
    ],
)
def test_an_answer_of_the_wrong_kind_shape_or_size_is_refused(desk, call_id, answer, error):
    with pytest.raises(error):
        check_answer(
            desk.session, desk.session.questions[call_id], answer, max_bytes=50, max_total_bytes=None
        )


def test_a_questions_time_starts_when_its_pause_is_committed(desk):
    assert (list(timeouts(desk.session, NOW)), list(timeouts(desk.session, NOW + MINUTE))) == ([], ["pay"])


def test_only_the_answer_that_completes_the_set_opens_a_run(desk):
    desk.commit(answers_commit({"pay": Answer("approved")}))
    assert (desk.session.status, [asked.call_id for asked in desk.session.unanswered()]) == (
        "paused",
        ["where"],
    )
    desk.commit(answers_commit({"where": Answer("result", "Oslo")}, OpenRun(entry="answer")))
    assert (desk.session.status, desk.session.unanswered()) == ("queued", [])
