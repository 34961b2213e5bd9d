import pytest

from helix_dbos.messages import ToolCall
from helix_dbos.models import ModelReply
from helix_dbos.session.planners.replies import reply_message


def calls_of(*calls, used=frozenset(), **options):
    return reply_message(ModelReply(parts=calls, **options), used).calls


def test_call_ids_are_made_unique_in_the_reply_and_the_session():
    ids = [call.tool_call_id for call in calls_of(*(ToolCall(name, "t", {}) for name in "aab"), used={"b"})]
    assert ids[0] == "a" and len({*ids, "b"}) == 4


@pytest.mark.parametrize(
    ("given", "arguments", "problem"),
    [
        ('{"n": 1}', {"n": 1}, ""),
        (" ", {}, ""),
        ('{"n":', {}, "not valid JSON"),
        ("[1]", {}, "a JSON object"),
    ],
)
def test_arguments_become_an_object_or_a_problem_that_the_model_can_read(given, arguments, problem):
    [call] = calls_of(ToolCall("a", "t", given))
    assert (call.arguments, bool(call.problem)) == (arguments, bool(problem))
    assert problem in (call.problem or "")


def test_the_call_in_which_the_token_limit_fell_is_not_run():
    whole, cut = calls_of(ToolCall("a", "t", "{}"), ToolCall("b", "t", "{}"), finish_reason="length")
    assert whole.problem is None and "token limit" in cut.problem
