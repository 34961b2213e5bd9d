import pytest

from helix_dbos import NotFoundError
from helix_dbos.session.effects.history import AppendMessages
from helix_dbos.session.effects.runs import OpenRun
from helix_dbos.session.planners.closing import close_step
from helix_dbos.session.planners.forking import checkpoints_up_to, ending_at, plan_fork
from helix_dbos.session.planners.steps import results_commit
from tests.session.building import Desk, sets


def test_a_fork_has_the_state_of_its_checkpoint_and_never_runs_the_calls_open_there():
    desk = Desk(state={"n": 1})
    desk.reply("pay")
    desk.finish("pay", writes=sets("n", 2))
    desk.commit(results_commit(desk.session, close_step(desk.session)))

    kept = checkpoints_up_to(desk.session, desk.checkpoints, desk.checkpoints[1].id)
    fork, commit = plan_fork(
        desk.session, kept, "fork", OpenRun(entry="fork"), ending_at(desk.session, 2, None)
    )
    assert (fork.state, commit.ending.status) == ({"n": 1}, "interrupted")
    assert commit.find(AppendMessages).messages[-1].metadata["helixSynthetic"]["kind"] == "outcome_unknown"


def test_another_sessions_checkpoint_is_not_found():
    desk = Desk()
    with pytest.raises(NotFoundError):
        checkpoints_up_to(desk.session, desk.checkpoints, Desk().checkpoints[0].id)
