import pytest

from tests.chaos.figures import lines_of
from tests.chaos.run import Plan, run_chaos


@pytest.mark.timeout(1500)
async def test_a_short_chaos_run_has_every_fault_and_feature_and_breaks_no_promise(tmp_path):
    """A fault or a feature that never had its turn is among the problems."""
    plan = Plan(
        goal=1000, chance=0.5, spacing=60, customers=12, failover_after=1.5, pace=0.1, max_seconds=900
    )
    report = await run_chaos(plan, tmp_path)
    print(*lines_of(report), sep="\n")
    assert not report.problems, "\n".join(report.problems)
