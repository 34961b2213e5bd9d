import os
import secrets
from contextlib import AsyncExitStack
from functools import partial

import psycopg
import pytest

from helix_dbos import Helix
from helix_dbos.testing import CuttingProxy
from helix_dbos.testing.databases import temporary_database
from tests.support.replicas import replicas
from tests.support.sql import as_role, execute

__all__ = ["replicas"]


@pytest.fixture
def proxy(helix_database_url):
    """A cutting proxy in front of the test's database. Connect to `proxy.url`."""
    with CuttingProxy(helix_database_url) as proxy:
        yield proxy


@pytest.fixture
def empty_database_url(_helix_server_url):
    """A fresh database that has not been migrated."""
    with temporary_database(_helix_server_url) as url:
        yield url


@pytest.fixture
async def serve(helix_database_url):
    """Opens a Helix for some agents, until the test ends."""
    async with AsyncExitStack() as stack:

        async def serve(*agents, url=helix_database_url, **options):
            options.setdefault("drain_timeout", 0.2)
            return await stack.enter_async_context(Helix(url, agents=agents, **options))

        yield serve


@pytest.fixture
def sql(helix_database_url):
    """Runs a statement as the database's owner, and returns any rows."""
    with psycopg.connect(helix_database_url, autocommit=True) as connection:

        def sql(statement, *values):
            cursor = connection.execute(statement, values or None)
            return cursor.fetchall() if cursor.description else None

        yield sql


@pytest.fixture
def url(helix_database_url):
    return helix_database_url


@pytest.fixture
async def web(url):
    """A process that starts and reads runs, and executes none."""
    async with Helix(url, worker=False) as helix:
        yield helix


@pytest.fixture
def app(helix_database_url):
    """Makes a `Helix` on the test's database that does not wait for hanging tools as it closes."""
    return partial(Helix, helix_database_url, drain_timeout=0.2)


@pytest.fixture
def lab_database_url(_helix_server_url, _helix_template_url):
    """A second migrated database, for another service."""
    with temporary_database(_helix_server_url, copy_of=_helix_template_url) as url:
        yield url


@pytest.fixture
def make_role(_helix_server_url):
    """Make login roles. Ask for this before a database, so that the database is dropped before they are."""
    names = []

    def make(url, prefix="app"):
        name = f"{prefix}_{secrets.token_hex(4)}"
        quoted = '"' + name.replace('"', '""') + '"'
        execute(url, f"CREATE ROLE {quoted} LOGIN PASSWORD 'secret'")
        names.append(quoted)
        return name, as_role(url, name, "secret")

    yield make
    for name in names:
        execute(_helix_server_url, f"DROP ROLE {name}")


@pytest.fixture
def spans(monkeypatch):
    """The spans that have ended. A provider can be set only once, so this one is patched in."""
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    return exporter.get_finished_spans


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _forbid_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _forbid_skip((yield))


def _forbid_skip(report):
    if os.getenv("HELIX_NO_SKIPS") == "1" and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"HELIX_NO_SKIPS=1 allows no skip. {report.longrepr[2]}"
    return report
