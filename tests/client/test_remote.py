"""A parent and its remote child on real sockets. `test_crashes.py` kills their processes."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import psycopg
import pytest

from helix_dbos import (
    Agent,
    Helix,
    Hooks,
    InvalidInputError,
    ProviderError,
    RemoteAgentFailedError,
    RemoteEntryOutcomeUnknownError,
    StoreLimits,
    remote_agent,
)
from helix_dbos.client import HelixClient
from helix_dbos.testing import CuttingProxy, Reply, ScriptedModel
from tests.support.agents import all_chunks, streamed_text, tool_rows
from tests.support.replicas import QUICK_FAILOVER, die, ledger
from tests.support.scripts import Team, ask, error_of, has_status, obedient, plan, rows_of
from tests.support.serving import serving
from tests.support.waiting import eventually

KEY = {"Authorization": "Bearer lab"}


def authenticate(request):
    return request.headers.get("authorization", "").removeprefix("Bearer ") or None


def odd(messages):
    if messages[0].text == "fail":
        raise ProviderError("Slow down.", code="provider_rate_limited")
    return Reply(["x" * 5000])


@pytest.fixture
async def lab(lab_database_url):
    """Another service, on a database of its own and behind a cutting proxy."""
    team, requests = Team(), []
    agents = [team.mid, Agent("odd", model=ScriptedModel(odd), model_retries=0)]
    async with Helix(lab_database_url, agents=agents, drain_timeout=0.2, max_depth=2) as helix:
        routes = helix.asgi(authenticate=authenticate)

        async def counted(scope, receive, send):
            requests.append(scope.get("path"))
            await routes(scope, receive, send)

        async with serving(counted) as url:
            with CuttingProxy(url) as link:
                yield SimpleNamespace(helix=helix, team=team, requests=requests, link=link, url=link.url)


@pytest.fixture
def parent(app, lab):
    """Opens a `Helix` whose agent "root" has the lab's agents as tools."""

    @asynccontextmanager
    async def opened(*tools, hooks=None, **options):
        usual = [remote_agent(name, lab.url, headers=KEY) for name in ("mid", "odd")]
        async with app(agents=[obedient("root", tools=[*usual, *tools], hooks=hooks)], **options) as helix:
            yield helix

    return opened


async def newest(lab):
    return (await lab.helix.sessions()).items[0].session_id


async def test_a_remote_child_streams_into_its_parent_under_the_callers_credentials(parent, lab):
    tokens = []

    def token(call):
        tokens.append(call.tool_name)
        return {"Authorization": f"Bearer {call.context['tenant']}"}

    relay = obedient("relay", tools=[remote_agent("mid", lab.url, headers=KEY)])
    async with parent(remote_agent("expert", lab.url, agent="mid", headers=token), relay.as_tool()) as helix:
        task = ask("expert", ("whoami", {}), ask("leaf", ("note", {"text": "a\x00b"})))
        result = await helix.run("root", plan(task), context={"tenant": "acme"})
        assert result.text == "done done ['acme', {}, None] done a\x00b"
        assert result.usage.requests == 2 + 3 + 2
        assert lab.requests[-4:] == ["/status", "/start", "/sse", "/status"]
        assert tokens == ["expert"] * 4
        child = await newest(lab)
        copies = [c for c in await all_chunks(helix, result.session_id) if c.agent_id != result.session_id]
        assert [(c.type, c.agent_id) for c in copies] == [
            (c.type, c.agent_id) for c in await all_chunks(lab.helix, child)
        ]

        deeper = await helix.run("root", plan(ask("relay", ask("mid", ask("leaf")))))
        assert "Agents may nest 2 deep" in deeper.text


async def test_a_remote_childs_calls_are_answered_at_the_root_over_http(parent, lab):
    async with (
        parent() as helix,
        serving(helix.asgi(allow_unauthenticated=True)) as url,
        HelixClient(url) as client,
    ):
        calls = [("pay", {"text": "yes"}), ("pay", {"text": "no"}), ("locate", {}), ("locate", {})]
        paused = await client.run("root", plan(ask("mid", ask("leaf", calls))))
        root, (yes, no, here, lost) = paused.session_id, [call.tool_call_id for call in paused.pending]
        assert [call.kind for call in paused.pending] == ["approval", "approval", "client", "client"]
        faults = [lab.link.cut(b"/submit-tool-result"), lab.link.drop_reply(b'"approved":false')]
        await client.approve(root, yes)
        await client.deny(root, no, reason="too dear")
        await client.submit_tool_result(root, here, result="Oslo")
        await client.submit_tool_result(root, lost, error="no signal")
        text = (await client.result(root)).text
        assert all(part in text for part in ("done yes", "too dear", "Oslo", "no signal"))
        assert ([fault.fired for fault in faults], lab.team.ran) == ([1, 1], ["yes"])
        assert (lab.requests.count("/start"), lab.requests.count("/submit-tool-result")) == (1, 4)

        root = (await helix.run("root", plan(ask("mid", ("hurry", {}))))).session_id
        await eventually(lambda: has_status(helix, root, "completed"))
        assert "timed out waiting for approval" in (await helix.result(root)).text


async def test_each_way_that_a_remote_child_goes_wrong_is_a_typed_row(parent, lab):
    def broken(call):
        raise KeyError("token")

    seen = []
    tools = [
        remote_agent("quick", lab.url, agent="mid", headers=KEY, timeout=3),
        remote_agent("anonymous", lab.url, agent="mid"),
        remote_agent("nobody", lab.url, headers=KEY),
        remote_agent("broken", lab.url, agent="mid", headers=broken, max_retries=0),
        remote_agent("impatient", lab.url.replace("//", "//me:s3cret@"), agent="mid", max_retries=1),
    ]
    limits = StoreLimits(max_message_bytes=4000)
    async with parent(*tools, hooks=Hooks(after_sub_agent=seen.append), limits=limits) as helix:
        [failed] = await rows_of(helix, "root", ("odd", {"message": "fail"}))
        assert failed.metadata["errorDetail"] == (await lab.helix.result(await newest(lab))).error.detail
        assert error_of(failed) == ("provider_rate_limited", "Remote agent 'odd' failed: Slow down.")
        assert isinstance(seen[0].error, RemoteAgentFailedError)
        assert seen[0].error.retryable

        large, anonymous, nobody, unsigned = await rows_of(
            helix, "root", [("odd", {"message": "a lot"}), ask("anonymous"), ask("nobody"), ask("broken")]
        )
        assert "too large to record" in error_of(large)[1]
        assert (error_of(anonymous)[0], error_of(nobody)[0]) == ("auth_required", "not_found")
        assert "headers function raised KeyError" in error_of(unsigned)[1]

        for harm, codes in [
            (lab.helix.interrupt, ["framework_sub_agent_interrupted"]),
            (lab.helix.delete, ["framework_cancelled", "not_found"]),
        ]:
            lab.team.ran.clear()
            rows = asyncio.create_task(rows_of(helix, "root", ask("mid", ("block", {}))))
            await eventually(lambda: lab.team.ran)
            await harm(await newest(lab))
            assert error_of((await rows)[0])[0] in codes

        [slow] = await rows_of(helix, "root", ask("quick", ("block", {})))
        assert error_of(slow)[0] == "framework_sub_agent_timeout"
        await eventually(lambda: has_status(lab.helix, seen[-1].sub_session_id, "failed"))

        lab.link.refuse()
        [away] = await rows_of(helix, "root", ask("impatient"))
        assert away.metadata["errorDetail"]["retryable"]
        assert f"Remote agent 'mid' at {lab.url}:" in error_of(away)[1]
        assert "s3cret" not in str(away) + repr(tools)
        lab.link.restore()


async def test_stops_are_passed_on(app, parent, lab):
    async with parent() as helix, app(agents=["root"], worker=False) as web, app(agents=[obedient("other")]):

        async def new_message(session_id):
            await helix.run("root", plan(), session_id=session_id)

        for child_tool, stop, status in [
            ("block", helix.interrupt, "interrupted"),
            ("block", helix.abort, "failed"),
            ("block", helix.delete, "failed"),
            ("pay", helix.abort, "failed"),
            ("pay", helix.delete, "failed"),
            ("pay", web.abort, "failed"),
            ("pay", web.delete, "failed"),
            ("pay", new_message, "interrupted"),
        ]:
            lab.team.ran.clear()
            run = await helix.start("root", plan(ask("mid", (child_tool, {}))))
            await (eventually(lambda: lab.team.ran) if child_tool == "block" else run.result())
            child = await newest(lab)
            lab.link.cut(b"POST /abort" if status == "failed" else b"POST /interrupt")
            await stop(run.session_id)
            assert (await web.pending()).items == []
            await eventually(lambda: has_status(lab.helix, child, status))  # noqa: B023


@pytest.mark.parametrize(("stop", "status"), [("interrupt", "interrupted"), ("abort", "failed")])
async def test_a_stop_reaches_a_remote_child_whose_service_shares_the_database(serve, stop, status):
    lab = await serve(Team().mid)
    async with serving(lab.asgi(authenticate=authenticate)) as address:
        helix = await serve(obedient("root", tools=[remote_agent("mid", address, headers=KEY)]))
        paused = await helix.run("root", plan(ask("mid", ("pay", {}))))
        [child] = await lab.sessions(agent="mid")
        assert (child.status, child.parent_session_id) == ("paused", None)
        await getattr(helix, stop)(paused.session_id)
        await eventually(lambda: has_status(lab, child.session_id, status))


async def test_a_parents_retry_goes_on_with_its_aborted_remote_child(parent, lab):
    async with parent() as helix:
        await helix.run(
            "root", plan(ask("mid", ("note", {"text": "a"}), ("pay", {"text": "b"}))), session_id="s"
        )
        lab.link.cut(b"POST /abort", times=2)  # So that the retry comes before the abort has arrived.
        await helix.abort("s")
        [call] = (await (await helix.retry("s")).result()).pending
        await helix.approve("s", call.tool_call_id)
        assert ((await helix.result("s")).text, lab.team.ran) == ("done done a b", ["a", "b"])


async def test_a_cut_link_leaves_one_start_one_child_and_one_result(parent, lab):
    link = lab.link
    stages = {
        "before the start": lambda: link.cut(b"GET /status", times=3),
        "after it, with the reply lost": lambda: link.drop_reply(b"POST /start"),
        "as the stream opens": lambda: link.cut(b"GET /sse", times=2),
        "in mid-stream": lambda: link.cut_on_reply(b'"delta":"two '),
        "at the end": lambda: link.cut_on_reply(b"event: end"),
        "after the end": lambda: link.cut_on_reply(b'"text":"done one'),
    }
    async with parent() as helix:
        for count, (stage, arm) in enumerate(stages.items(), 1):
            lab.requests.clear()
            fault = arm()
            result = await helix.run("root", plan(ask("mid", ("note", {"text": "one two three"}))))
            assert fault.fired, stage
            assert result.text == "done done one two three", stage
            assert lab.requests.count("/start") == 1, stage
            assert lab.requests[lab.requests.index("/start") : lab.requests.index("/sse")] == [
                "/start",
                *["/status"] * ("reply lost" in stage),
            ]
            assert len((await lab.helix.sessions()).items) == len(lab.team.ran) == count, stage
            chunks = await all_chunks(helix, result.session_id)
            assert streamed_text(chunks, await newest(lab)) == "done one two three", stage


async def test_a_start_that_is_lost_is_not_sent_again_and_one_that_lands_late_is_stopped(parent, lab):
    seen = []
    async with parent(hooks=Hooks(after_sub_agent=seen.append)) as helix:
        held = lab.link.hold(b"POST /start")
        overtaking = lab.link.delay(b"POST /abort")
        result = await helix.run("root", plan(ask("mid", ("block", {}))))
        [row] = await tool_rows(helix, result.session_id)
        assert (result.status, error_of(row)[0]) == ("completed", "transport_remote_entry_outcome_unknown")
        assert isinstance(seen[0].error, RemoteEntryOutcomeUnknownError)
        assert [path for path in lab.requests if path] == ["/status", "/status"]

        await held.release_async()
        await overtaking.release_async()
        assert (await lab.helix.result(seen[0].error.session_id)).error.code == "framework_cancelled"
        assert lab.requests.count("/start") == 1


@pytest.mark.parametrize(
    ("url", "options", "complaint"),
    [
        ("lab.invalid/agents", {}, "http://"),
        ("http://lab.invalid?key=s3cret", {}, "no query"),
        ("http://lab.invalid", {"headers": {"X-Key": "s3cret\n"}}, "Header 'X-Key'"),
        ("http://lab.invalid", {"agent": "a b"}, "agent's name"),
        ("http://lab.invalid", {"timeout": -1}, "timeout"),
    ],
)
def test_a_bad_definition_is_refused(url, options, complaint):
    with pytest.raises(InvalidInputError, match=complaint) as raised:
        remote_agent("lab", url, **options)
    assert "s3cret" not in raised.value.message


def stop_taker(url, lab):
    """A replica that dies as it is about to pass a stop on, unless one has done so already."""

    def headers(call):
        if ledger().count("stopped") and ledger().record("sending") == 1:
            die()
        return KEY

    return Helix(
        url, agents=[obedient("root", tools=[remote_agent("mid", lab, headers=headers)])], **QUICK_FAILOVER
    )


async def test_a_stop_is_delivered_even_if_the_process_that_took_it_dies(replicas, url, web, lab, sql):
    first = await replicas.start(stop_taker, url, lab=lab.url)
    run = await web.start("root", plan(ask("mid", ("block", {}))))
    await eventually(lambda: lab.team.ran)
    await eventually(lambda: "/sse" in lab.requests)
    replicas.ledger.record("stopped")
    await web.abort(run.session_id)
    await first.exited()
    assert await has_status(lab.helix, child := await newest(lab), "active")

    await web.delete(run.session_id)
    await replicas.start(stop_taker, url, lab=lab.url)
    assert (await lab.helix.result(child, timeout=60)).error.code == "framework_cancelled"
    await eventually(lambda: sql("SELECT 1 FROM helix.agent_child_stops") == [])


async def test_a_message_in_a_transaction_or_from_a_process_without_the_agent_stops_the_child(
    parent, web, lab, url
):
    async with parent() as helix:
        for commits in (False, True):
            paused = await helix.run("root", plan(ask("mid", ("pay", {}))))
            child = await newest(lab)
            async with await psycopg.AsyncConnection.connect(url) as connection:
                await web.resume(paused.session_id, plan(), transaction=connection)
                await (connection.commit() if commits else connection.rollback())
            if commits:
                await eventually(lambda: has_status(lab.helix, child, "interrupted"))  # noqa: B023
        assert [session.status for session in await lab.helix.sessions()] == ["interrupted", "paused"]
