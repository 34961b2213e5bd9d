import pytest

from helix_dbos import Agent, HelixError, Message, ModelCapabilities
from helix_dbos.messages import Text
from helix_dbos.session.model import Progress
from helix_dbos.session.planners.completion import completion_for, conclusion, demand_due
from helix_dbos.testing import ScriptedModel

PLAIN = Agent("plain", model=ScriptedModel([]), max_steps=2)
TYPED = Agent("typed", model=ScriptedModel([]), output_type=int, max_steps=2)
BY_TOOL = completion_for(TYPED, ModelCapabilities())
NATIVE = completion_for(TYPED, ModelCapabilities(forced_tool_choice=False, native_output=True))
ASKED = Message("user", (Text("Count."),))


def said(text, **metadata):
    return Message("assistant", (Text(text),), metadata)


def test_text_ends_a_turn_only_if_no_output_is_owed():
    assert conclusion([said("7")], None, forced=False).status == "completed"
    assert conclusion([said("7", helixInterrupted=True)], None, forced=False) is None
    assert conclusion([said('{"result": 7}')], BY_TOOL, forced=True) is None


def test_native_output_counts_only_when_it_was_demanded_and_fits():
    assert conclusion([said('{"result": 7}')], NATIVE, forced=True).output == 7
    assert conclusion([said('{"result": 7}')], NATIVE, forced=False) is None
    assert conclusion([said('{"result": "many"}')], NATIVE, forced=True) is None


def test_an_output_is_demanded_after_text_or_the_last_step():
    assert demand_due(TYPED, BY_TOOL, ASKED, Progress()) is None
    assert "__finish__" in demand_due(TYPED, BY_TOOL, said("7"), Progress()).text
    assert "only that JSON" in demand_due(TYPED, NATIVE, ASKED, Progress(turn_steps=2)).text


@pytest.mark.parametrize(
    ("agent", "completion", "progress", "code"),
    [
        (PLAIN, None, Progress(turn_steps=2), "framework_max_steps"),
        (TYPED, BY_TOOL, Progress(forced=3), "framework_forced_completion_exhausted"),
    ],
)
def test_a_turn_cannot_go_on_for_ever(agent, completion, progress, code):
    with pytest.raises(HelixError) as raised:
        demand_due(agent, completion, ASKED, progress)
    assert raised.value.code == code
