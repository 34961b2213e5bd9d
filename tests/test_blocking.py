"""`helix.blocking()`."""

import asyncio
import inspect
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import BaseModel
from sqlalchemy import create_engine
from sqlalchemy.orm import scoped_session, sessionmaker

from helix_dbos import Helix, NotFoundError, ResultTimeoutError, SetupError, ToolContext, tool
from helix_dbos.blocking import BlockingHelix, _lifetime_of
from helix_dbos.testing import CuttingProxy
from tests.support.agents import agent_calling, streamed_text
from tests.support.operating import ROOT, Gate, column, echo
from tests.support.waiting import eventually_sync


class Desk(BaseModel):
    refunds: int = 0


@tool(requires_approval=True)
def refund(ctx: ToolContext[Desk]) -> str:
    """Refund."""
    ctx.state.refunds += 1
    return "refunded"


support = agent_calling("refund", name="support", tools=[refund], state_type=Desk)


def test_it_has_every_verb_of_helix():
    verbs = {
        name
        for name, member in vars(Helix).items()
        if name[0] != "_" and (inspect.iscoroutinefunction(member) or inspect.isasyncgenfunction(member))
    }
    assert "approve" in verbs
    assert verbs <= vars(BlockingHelix).keys()


def test_a_block_starts_streams_answers_and_reads_from_any_thread(url):
    gate = Gate()
    with Helix(url, agents=[support, echo(), gate.agent], drain_timeout=0).blocking() as helix:
        [call] = helix.run(support, "go", session_id="s").pending
        assert helix.pending().items == [call]
        assert helix.approve("s", call.tool_call_id).status == "accepted"
        assert helix.result("s").state == Desk(refunds=1)
        with pytest.raises(NotFoundError):
            helix.snapshot("nobody")
        with pytest.raises(NotFoundError):
            next(helix.stream("nobody"))

        def chat(number):
            run = helix.start("echo", str(number))
            return streamed_text(run.stream(), run.session_id), helix.resume(
                run.session_id, "more"
            ).result().text

        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(chat, range(16))) == [(f"echo {n}", "echo more") for n in range(16)]

        slow = helix.start(gate.agent, "go")
        with pytest.raises(ResultTimeoutError):
            slow.result(timeout=0.01)
        for _ in slow.stream():
            break
        eventually_sync(lambda: not helix._runtime().service.reads.feed._watches)
        assert helix.health().ok

    with pytest.raises(SetupError, match="not open"):
        slow.result()
    assert not helix.health().ok


def test_a_scoped_sessions_transaction_is_the_calling_threads(url):
    engine = create_engine(url.replace("postgresql://", "postgresql+psycopg://"))
    session = scoped_session(sessionmaker(engine))
    with Helix(url, worker=False).blocking() as helix:
        for session_id, end in (("undone", session.rollback), ("kept", session.commit)):
            helix.start("echo", "hi", session_id=session_id, transaction=session)
            end()
    engine.dispose()
    assert column(url, "SELECT id FROM helix.agent_sessions") == ["kept"]


def test_a_failure_to_open_is_raised_and_the_next_call_tries_again(empty_database_url):
    helix = Helix(empty_database_url, worker=False).blocking()
    for _ in range(2):
        with pytest.raises(SetupError, match="helix-dbos migrate"):
            helix.sessions()
    assert "helix-dbos migrate" in helix.health().problem


def test_probes_share_an_attempt_to_open_and_do_not_wait_for_its_end(url):
    with CuttingProxy(url) as link, ThreadPoolExecutor(3) as pool:
        link.black_hole_all()
        helix = Helix(link.url, worker=False)
        try:
            probes = [pool.submit(helix.blocking().health) for _ in range(3)]
            assert {probe.result().problem for probe in probes} == {"Helix did not open within 2 seconds."}
            link.restore()
            link.cut_all()
            eventually_sync(lambda: helix.blocking().health().ok)
        finally:
            if lifetime := _lifetime_of(helix):
                lifetime.close()


async def test_threads_share_a_helix_that_is_open_on_a_loop_and_that_loop_is_refused(web):
    run = await asyncio.to_thread(web.blocking().start, "echo", "hi")
    assert (await web.session(run.session_id)).status == "queued"
    with pytest.raises(SetupError, match="Await"):
        web.blocking().sessions()


async def test_a_late_sync_call_does_not_reopen_a_helix_that_the_app_has_closed(url):
    helix = Helix(url, agents=[echo()])
    desk = helix.blocking()
    async with helix:
        await asyncio.to_thread(desk.sessions)
    for late in (desk, helix.blocking()):
        with pytest.raises(SetupError, match="not open"):
            await asyncio.to_thread(late.start, "echo", "hi")
    async with helix:
        assert (await asyncio.to_thread(desk.run, "echo", "hi")).text == "echo hi"


def test_a_forked_child_opens_its_own_and_each_process_drains_as_it_exits(url):
    program = """
        import os, sys, time
        from helix_dbos import Helix, tool
        from tests.support.agents import agent_calling

        began = []

        @tool
        def nap() -> int:
            "Outlast the main thread."
            began.append(os.getpid())
            time.sleep(0.3)
            return os.getpid()

        agent = agent_calling("nap", tools=[nap])
        helix = Helix(sys.argv[1], agents=[agent], drain_timeout=60).blocking()

        def leave_running(session_id):
            began.clear()
            helix.start(agent, "go", session_id=session_id)
            while not began:
                time.sleep(0.01)

        helix.run(agent, "go", session_id="before")
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
        leave_running("parent" if child else "child")
    """
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", textwrap.dedent(program), url]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)

    assert (ended.returncode, ended.stderr) == (0, "")
    assert column(url, "SELECT status FROM helix.agent_sessions") == ["completed"] * 3
    assert column(url, "SELECT status FROM helix.workflow_status") == ["SUCCESS"] * 3
    assert len(column(url, "SELECT DISTINCT executor_id FROM helix.workflow_status")) == 2


def test_a_django_entry_that_waits_for_a_lock_holds_up_no_other_threads(url):
    program = """
        import sys
        from concurrent.futures import ThreadPoolExecutor
        from django.conf import settings
        from django.db import connection, transaction
        from helix_dbos import AgentAlreadyRunningError, Helix
        from helix_dbos.store.location import parameters_of
        from tests.support.operating import count
        from tests.support.waiting import eventually_sync

        url = sys.argv[1]
        options = parameters_of(url)
        database = {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname"), "OPTIONS": options}
        settings.configure(DATABASES={"default": database})
        waiting = "pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"

        @transaction.atomic
        def enter(session_id):
            helix.start("echo", "hi", session_id=session_id, transaction=connection)

        with Helix(url, worker=False).blocking() as helix, ThreadPoolExecutor(2) as pool:
            with transaction.atomic():
                enter("contended")
                rival = pool.submit(enter, "contended")
                eventually_sync(lambda: count(url, waiting))
                pool.submit(enter, "unrelated").result(10)
                assert not rival.done()
            assert isinstance(rival.exception(), AgentAlreadyRunningError)
    """
    command = [sys.executable, "-c", textwrap.dedent(program), url]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)
    assert ended.returncode == 0, ended.stderr
