import pytest

from helix_dbos import migrate
from helix_dbos.testing.databases import temporary_database
from tests.release import first_release
from tests.release.fleet import Fleet, migrate_with
from tests.support.replicas import Replicas


@pytest.fixture(scope="session")
def first_release_site(tmp_path_factory):
    return first_release.install(tmp_path_factory.mktemp("first-release"))


@pytest.fixture(scope="session")
def _first_release_template(_helix_server_url, first_release_site):
    with temporary_database(_helix_server_url) as url:
        migrate_with(first_release_site, url)
        yield url


@pytest.fixture
def unmigrated_fleet(_helix_server_url, _first_release_template, first_release_site, tmp_path):
    """A `Fleet` on the first release's schema. A failed test shows its processes' logs."""
    with (
        temporary_database(_helix_server_url, copy_of=_first_release_template) as url,
        Replicas(tmp_path / "replicas") as replicas,
    ):
        yield Fleet(url, first_release_site, replicas)
    print(replicas.logs())


@pytest.fixture
def fleet(unmigrated_fleet):
    migrate(unmigrated_fleet.url)
    return unmigrated_fleet
