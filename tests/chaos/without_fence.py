"""Run by name only, since it depends on when a frozen replica wakes. The contract suite tests the fence exactly."""

from dataclasses import replace

import pytest

from tests.chaos.run import Plan, run_chaos


@pytest.mark.timeout(1500)
async def test_without_the_fence_a_frozen_replica_breaks_a_promise(tmp_path):
    for seed in range(5):  # A replica has to wake at a bad moment, so one short run may get away with it.
        plan = Plan(seed=seed, goal=1000, spacing=50, faults=("freeze",), failover_after=1, pace=2)
        report = await run_chaos(replace(plan, fence=False), tmp_path / str(seed))
        print(*report.problems, sep="\n")
        if any(problem.startswith(("stream", "effect", "tool")) for problem in report.problems):
            return
    pytest.fail("The audit found nothing wrong.")
