"""Seeded histories of every shape, compacted before each request as a run would."""

import random
from dataclasses import replace

import pytest

from helix_dbos import Compaction
from helix_dbos.history import TOKENS_PER_FILE, history_problem
from helix_dbos.messages import HIDDEN, Message, StoredFile, Text, ToolCall, ToolResult
from helix_dbos.session.compacted import NOT_COMPACTED
from helix_dbos.session.planners.compaction import CompactionPlanner, View
from helix_dbos.session.tokens import MAX_FILE_BYTES, TokenBudget, tokens_in
from helix_dbos.session.window import Window


def words(dice):
    return dice.choice(["word ", "語", "🙂"]) * dice.choice([1, 5, 40, 40, 200, 200, 900, 9000])


def user(dice, **metadata):
    file = StoredFile(media_type="image/png", digest="d", size=dice.choice([10, 5_000_000]))
    return Message("user", (Text(words(dice)), *([file] if dice.random() < 0.2 else [])), metadata)


def until_the_next_request(dice, number):
    if dice.random() < 0.3:
        return [Message("assistant", (Text(words(dice)),)), *(user(dice) for _ in range(dice.randint(1, 3)))]
    ids = [f"c{number}_{index}" for index in range(dice.choice([1, 1, 1, 2, 12]))]
    reply = Message("assistant", tuple(ToolCall(call_id, "t", {}) for call_id in ids))
    results = [Message("tool", (ToolResult(call_id, "t", words(dice)),)) for call_id in ids]
    return [reply, *results, *dice.choice([[], [], [], [user(dice)], [user(dice, **{HIDDEN: True})]])]


def compacted_for_a_request(view, budget, dice):
    size = view.measure(100)
    if not (size.exceeds(budget) or view.file_bytes > MAX_FILE_BYTES):
        return view.compacted
    planner = CompactionPlanner(view, size, budget, due=True)
    if clearing := planner.clearing_of_unread():
        view = View(view.history, clearing)
        if (planner := CompactionPlanner(view, size, budget, due=True)).fits():
            return clearing
    if clearing := planner.clearing():
        return clearing
    if not (pieces := planner.pieces()):
        return view.compacted
    for piece in pieces:
        assert all(tokens_in(text) + 2 * piece.longest <= budget.piece + 5 for text in piece.transcripts)
        # A summariser may fail after any piece, so each has to leave a history that can be sent.
        halfway = View(view.history, replace(piece.compacted, summary="s"))
        assert history_problem([*halfway.compacted.head, *halfway.tail]) is None
    return replace(pieces[-1].compacted, summary="s" * dice.randint(1, 2 * pieces[-1].longest))


@pytest.mark.parametrize("seed", range(60))
def test_no_request_is_one_that_a_strict_provider_would_refuse(seed):
    dice = random.Random(seed)
    window = dice.choice([2000, 8000, 32_000])
    budget = TokenBudget.of(Compaction(keep_tokens=dice.choice([None, None, 0, 1200])), window, window)
    whole = [user(dice)]
    history, compacted, bases = Window("s", whole), NOT_COMPACTED, set()
    for number in range(120):
        if number >= seed % 3 * 20:  # Some histories are far too large before they are first compacted.
            compacted = compacted_for_a_request(View(history, compacted), budget, dice)
            history.advance(max(compacted.start, history.base))
            view = View(history, compacted)
            assert history_problem([*compacted.head, *view.tail]) is None
            # A picture that the user has just sent goes to the model even if it is over the budget.
            pictures = len(whole[-1].files) if len(view.tail) == 1 else 0
            assert view.measure(100).tokens <= 1.05 * budget.at + pictures * TOKENS_PER_FILE
            assert view.file_bytes <= 1.05 * MAX_FILE_BYTES
            assert [message.id for message in view.tail] == [
                message.id for message in whole[compacted.base :]
            ]
            assert compacted.replies == sum(
                message.role == "assistant" for message in whole[: compacted.base]
            )
            assert history.last is whole[-1]
            bases.add(compacted.base)
        for message in until_the_next_request(dice, number):
            whole.append(message)
            history.append(message)
    assert len(bases) > 2


def test_a_document_that_the_provider_counted_as_large_is_what_gets_summarised():
    paper = Message("user", (StoredFile(media_type="application/pdf", digest="d", size=10**6),))
    reply = Message("assistant", (Text("Read."),), {"usage": {"inputTokens": 90_000}})
    view = View(Window("s", [paper, reply, Message("user", (Text("Next."),))]), NOT_COMPACTED)
    [piece] = CompactionPlanner(
        view, view.measure(0), TokenBudget.of(Compaction(), None, None), due=True
    ).pieces()
    assert (piece.compacted.base, piece.compacted.kept[0].files) == (1, [])


def test_a_large_attachment_leaves_room_for_a_steer():
    paper = Message("user", (StoredFile(media_type="application/pdf", digest="d", size=11_000_000),))
    steer, messages = Message("user", (Text("In French."),)), [paper]
    for number in range(40):
        messages.append(Message("assistant", (ToolCall(f"c{number}", "t", {}),)))
        messages += [
            Message("tool", (ToolResult(f"c{number}", "t", "word " * 200),)),
            *[steer] * (number == 1),
        ]
    view, budget = (
        View(Window("s", messages), NOT_COMPACTED),
        TokenBudget.of(Compaction(at_tokens=12_000), None, None),
    )
    assert CompactionPlanner(view, view.measure(0), budget, due=True).pieces()[-1].compacted.kept == (
        paper,
        steer,
    )


def test_a_requests_size_is_the_providers_last_count_and_what_has_come_since():
    reply = Message("assistant", (Text("x" * 300),), {"usage": {"inputTokens": 2008}})
    history = Window("s", [Message("user", (Text("x" * 3000),)), reply, Message("user", (Text("x" * 300),))])
    assert View(history, NOT_COMPACTED).measure(0).tokens == 2008 + 2 * 208
    since_compacted = replace(NOT_COMPACTED, made_at=2)
    assert View(history, since_compacted).measure(50).tokens == 50 + 1004 + 208
