"""`trim_history`, on histories alone."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helix_dbos import trim_history as trim
from helix_dbos.history import history_problem
from helix_dbos.messages import HIDDEN, INTERRUPTED, Message, Text, ToolCall, ToolResult


def exchange(*ids):
    calls = Message("assistant", tuple(ToolCall(call, "t", {}) for call in ids))
    return [calls, *(Message("tool", (ToolResult(call, "t", "x" * 300),)) for call in ids)]


def said(role, text):
    return Message(role, (Text(text),))


HISTORY = [
    said("user", "one"),
    said("assistant", "hi"),
    said("user", "two"),
    *exchange("a", "b"),
    *exchange("c"),
]


@pytest.mark.parametrize("limit", range(1, 9))
def test_no_trimming_limit_parts_a_call_from_its_result(limit):
    for kept in (trim(max_messages=limit)(HISTORY), trim(max_tokens=limit * 80)(HISTORY)):
        assert history_problem(kept) is None
        assert kept[-2:] == HISTORY[-2:] and HISTORY[2] in kept
    assert len(trim(max_messages=limit)(HISTORY)) == {6: 6, 7: 6, 8: 8}.get(limit, 3)


def test_a_hidden_message_does_not_crowd_out_the_newest_exchange():
    demand = Message("user", (Text("Finish now."),), {HIDDEN: True})
    assert trim(max_messages=1)([*HISTORY, demand]) == [HISTORY[2], *HISTORY[-2:], demand]


@pytest.mark.parametrize("limit", range(1, 6))
def test_a_thread_that_opens_with_an_appended_reply_still_begins_with_a_user(limit):
    opener = Message("user", (Text("The conversation begins."),), {HIDDEN: True})
    history = [opener, said("assistant", "It has shipped."), *HISTORY[:3]]
    assert history_problem(trim(max_messages=limit)(history)) is None


TASK, TABS = said("user", "Port the parser"), said("user", "use tabs")


def work(name, steps=10):
    return [message for step in range(steps) for message in exchange(f"{name}{step}")]


@pytest.mark.parametrize("limit", [{"max_messages": 1}, {"max_messages": 8}, {"max_tokens": 500}], ids=str)
@pytest.mark.parametrize(
    "stop", [[], [Message("assistant", (Text("Next I"),), {INTERRUPTED: True})]], ids=["mid-tool", "mid-text"]
)
@pytest.mark.parametrize("steps_since", [0, 1, 10])
def test_a_task_is_kept_with_what_the_user_added_to_it(limit, stop, steps_since):
    history = [*HISTORY[:2], TASK, *work("a"), *stop, TABS, *work("b", steps_since)]
    kept = trim(**limit)(history)
    assert [message for message in kept if message.role == "user"] == [TASK, TABS]
    assert kept[-1] is history[-1] and len(kept) < 10 and history_problem(kept) is None


@pytest.mark.parametrize(
    "turn",
    [[*work("a"), said("assistant", "Ported.")], [said("assistant", "Tabs or spaces?")]],
    ids=["work", "question"],
)
def test_a_finished_task_that_is_followed_up_is_kept_with_its_answer_or_not_at_all(turn):
    history = [TASK, *turn, TABS, *work("b")]
    assert trim(max_messages=7)(history) == [TASK, turn[-1], TABS, *history[-4:]]
    assert trim(max_messages=4)(history) == [TABS, *history[-2:]]


def test_of_many_additions_the_task_and_the_newest_are_kept():
    added = [said("user", f"also {number}") for number in range(50)]
    history = [TASK, *(message for note in added for message in (*exchange(note.text), note)), *work("b")]
    assert trim(max_messages=3)(history) == [TASK, *added[-3:], *history[-2:]]


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(
    st.lists(st.sampled_from(["user", "hidden", "answer", "question", "calls"]), max_size=60),
    st.integers(1, 40),
)
def test_any_trimmed_history_is_in_order_and_one_that_a_provider_takes(kinds, limit):
    history = [TASK]
    for number, kind in enumerate([*kinds, "calls"]):
        history += {
            "user": [said("user", "more")],
            "hidden": [Message("user", (Text("A notice."),), {HIDDEN: True})],
            "answer": [said("assistant", "Done.")],
            "question": [said("assistant", "Which?")],
            "calls": exchange(f"a{number}", f"b{number}"),
        }[kind]
    for kept in (trim(max_messages=limit)(history), trim(max_tokens=limit * 90)(history)):
        assert history_problem(kept) is None and kept[-3:] == history[-3:]
        assert kept == [message for message in history if any(message is each for each in kept)]
    assert trim(max_messages=len(history))(history) == history


@pytest.mark.parametrize("limit", [{"max_messages": 100}, {"max_tokens": 8000}], ids=str)
@pytest.mark.parametrize("turn_length", [1, 7, 500])
def test_the_cut_moves_in_large_rare_jumps(limit, turn_length):
    history, requests = [TASK], []
    for step in range(500):
        history += exchange(f"a{step}")
        requests.append(trim(**limit)(history))
        if step % turn_length == turn_length - 1:
            history += [said("assistant", "Done."), said("user", "Next.")]
    jumps = sum(later[: len(earlier)] != earlier for earlier, later in pairwise(requests))
    most = max(map(len, requests))
    assert 0 < jumps <= len(history) / (most / 5)
    assert most <= limit.get("max_messages", 200) and min(map(len, requests[100:])) >= most * 0.45
    assert not any(map(history_problem, requests))
