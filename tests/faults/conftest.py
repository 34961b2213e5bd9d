import pytest

from tests.faults import workload
from tests.faults.audit import audit


@pytest.fixture
def url(helix_database_url, replicas):
    """A database that is ready for the workload, whose ledger is `replicas.ledger`."""
    workload.create_effects(helix_database_url)
    return helix_database_url


@pytest.fixture
def assert_kept(url, replicas):
    """Audits sessions, given what their callers were promised."""

    async def check(helix, *sessions):
        problems = await audit(helix, url, replicas.ledger, sessions)
        assert not problems, "\n".join(problems)

    return check
