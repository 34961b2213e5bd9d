"""The audit objects when the database mishandles mail or results."""

import pytest

from tests.faults import sabotage, workload
from tests.faults.audit import Promises, audit, come_to_rest


@pytest.mark.parametrize(
    ("damage", "check"),
    [
        (sabotage.reverse_mail, "message"),
        (sabotage.lose_mail, "message"),
        (sabotage.strand_mail, "stranded"),
        (sabotage.lose_results, "result"),
    ],
)
async def test_the_audit_notices(url, replicas, damage, check):
    damage(url)
    told = Promises("s", ["s linger", "one", "two"], modes={"one": "queue", "two": "queue"}, reported=True)
    async with workload.build(url, reports=True) as helix:
        run = await helix.start("plain", "s linger", session_id="s")
        for message in told.modes:
            await helix.send("plain", message, session_id="s", mode="queue")
        replicas.ledger.append("enough", message="s")
        await run.result()
        if check != "stranded":
            await come_to_rest(helix, told)
        problems = await audit(helix, url, replicas.ledger, [told])
    assert check in {problem.partition(":")[0] for problem in problems}
