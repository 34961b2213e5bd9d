from helix_dbos import Message, tool
from helix_dbos.messages import Text, ToolCall
from helix_dbos.session.planners.closing import close_step
from helix_dbos.session.planners.steps import parallel_groups, reply_commit, results_commit, unchecked_reply
from helix_dbos.session.planners.writes import folded_state, state_commit
from tests.session.building import Desk, kinds, sets


def test_sequential_calls_run_alone_and_finishing_ones_last():
    options = {"p": {}, "s": {"sequential": True}, "f": {"finishes": True}}
    tools = {name: tool(lambda: None, name=name, **options[name]) for name in options}
    calls = [ToolCall(str(number), name, {}) for number, name in enumerate("fppsp?")]
    groups = ["".join(call.tool_name for call in group) for group in parallel_groups(calls, tools)]
    assert groups == ["pp", "s", "p?", "f"]


def test_a_forced_reply_is_stored_after_its_demand_and_counted():
    desk = Desk()
    demand, reply = (
        Message("user", (Text("Now."),)),
        Message("assistant", (Text("No."),), {"usage": {"requests": 1}}),
    )
    commit = desk.commit(reply_commit(desk.session, reply, demand))
    progress = desk.session.progress
    assert (desk.texts, kinds(commit)) == (["hello", "Now.", "No."], ["reply_committed", "step_committed"])
    assert (progress.step, progress.forced, progress.usage.requests) == (1, 1, 1)


def test_a_reply_is_unchecked_until_one_of_its_calls_has_begun():
    desk = Desk()
    assert unchecked_reply(desk.session) is None
    desk.reply("a")
    assert unchecked_reply(desk.session) is desk.session.history.last
    desk.begin("a")
    assert unchecked_reply(desk.session) is None


def test_results_join_the_history_with_their_writes_folded_by_group():
    desk = Desk()
    desk.reply("later", "earlier")
    desk.finish("later", writes=sets("n", 2), group=1)
    desk.finish("earlier", writes=sets("n", 1), group=0)
    assert folded_state(desk.session, before_group=1) == {"n": 1}
    desk.commit(results_commit(desk.session, close_step(desk.session)))
    assert (desk.session.state, desk.session.staged, desk.session.open_calls()) == ({"n": 2}, {}, [])


def test_a_staged_write_survives_a_change_of_the_state_beneath_it():
    desk = Desk(state={"items": ["a"]})
    desk.reply("call")
    desk.finish("call", writes=[{"op": "add", "path": "/items/-", "value": "c"}])
    desk.commit(state_commit("state", desk.session, {"items": ["a", "b"]}))
    assert folded_state(desk.session) == {"items": ["a", "b", "c"]}
