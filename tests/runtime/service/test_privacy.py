"""Exporting and erasing. Every word that a subject brings has their mark in it, so that a dump can be searched."""

import asyncio
import base64
import json
from datetime import timedelta

import pytest

from helix_dbos import (
    Agent,
    AgentAlreadyRunningError,
    Budget,
    File,
    Helix,
    InvalidInputError,
    NotFoundError,
    Price,
    QueueLimits,
    ToolContext,
    TransportError,
    Usage,
    WaitFor,
    tool,
)
from helix_dbos.runtime.engine.workflows import Workflows
from helix_dbos.runtime.service import erasure
from helix_dbos.store import subjects
from helix_dbos.testing import Reply, ScriptedModel
from tests.support.replicas import die, ledger
from tests.support.scripts import ask, next_reply, obedient, plan
from tests.support.sql import dump_of
from tests.support.waiting import eventually

PRICES = {"scripted": Price(input=1_000_000, output=0)}


async def keep(ctx: ToolContext, text: str) -> str:
    ctx.state["kept"] = text
    ctx.files.put("note.txt", f"{text}-file".encode(), "text/plain")
    ctx.emit("kept", f"{text}-event")
    return f"{text}-result"


async def wait(key: str) -> WaitFor:
    return WaitFor(key)


async def hang() -> str:
    ledger().append("hanging")
    await asyncio.Event().wait()
    return ""


def desk(*more_tools, **options):
    def script(messages):
        if messages[-1].role == "user" and not messages[-1].text.startswith("[["):
            return Reply("Noted.")
        return next_reply(messages, usage=Usage(requests=1, input_tokens=1))

    tools = [keep, wait, hang, tool(keep, name="pay", requires_approval=True), *more_tools]
    child = obedient("child", tools=tools)
    return Agent("desk", model=ScriptedModel(script), tools=[*tools, child.as_tool()], **options)


def worker(url):
    return Helix(url, agents=[desk(queue=QueueLimits(concurrency=5))], drain_timeout=0.2)


def traces(url, mark):
    return [line[:300] for line in dump_of(url).splitlines() if mark in line or mark.encode().hex() in line]


async def exported(helix, **subject):
    return [document async for document in helix.export(**subject)]


def attachment(text):
    return File(media_type="text/plain", data=text.encode(), filename=f"{text}.txt")


def refuse(ctx):
    raise RuntimeError("The inbox is down.")


async def fill(helix, mark, **owner):
    """Give a subject a row in every table."""
    session_id = f"{mark}-session"
    given = {
        "session_id": session_id,
        "context": {"c": f"{mark}-context\0"},
        "metadata": {"m": mark},
        **owner,
    }
    await helix.run(
        "desk", [f"{mark}-hello\0", attachment(f"{mark}-attached")], idempotency_key=mark, **given
    )
    await helix.signal(f"{mark}-early", f"{mark}-early-payload")
    steps = [
        ("keep", {"text": f"{mark}-old"}),
        ("keep", {"text": mark}),
        ask("child", ("keep", {"text": mark})),
    ]
    steps += [("wait", {"key": f"{mark}-early"}), ("wait", {"key": f"{mark}-late"}), ("pay", {"text": mark})]
    await helix.run("desk", plan(*steps), **given)
    await helix.signal(f"{mark}-late", f"{mark}-late-payload")
    await eventually(lambda: has_approval(helix, session_id))
    await helix.send("desk", f"{mark}-timer", at=timedelta(days=1), **given)
    await helix.schedule(f"{mark}-daily", "desk", f"{mark}-tick\0", cron="0 0 29 2 *", **owner)
    await helix.schedule(f"{mark}-visit", "desk", "Hello", cron="0 0 29 2 *", session_id=session_id)


async def has_approval(helix, session_id):
    return (await helix.pending(session_id=session_id, kind="approval")).items


async def test_an_export_has_all_that_is_stored_about_a_user(serve):
    helix = await serve(desk(on_result=refuse), prices=PRICES)
    await fill(helix, "zqmark", tenant_id="acme", user_id="ann")

    [document] = await exported(helix, tenant_id="acme", user_id="ann")

    assert json.loads(json.dumps(document)) == document
    session = document["session"]
    assert (document["format"], session["status"], session["userId"]) == (1, "paused", "ann")
    assert (session["context"], session["metadata"]) == ({"c": "zqmark-context\0"}, {"m": "zqmark"})
    assert session["state"] == {"kept": "zqmark"}
    text, file = session["messages"][0]["parts"]
    assert (text["text"], base64.b64decode(file["data"])) == ("zqmark-hello\0", b"zqmark-attached")
    assert [base64.b64decode(one["data"]) for one in session["files"]] == [b"zqmark-file"]
    assert [base64.b64decode(one["data"]) for one in session["earlierFiles"]] == [b"zqmark-old-file"]
    assert [mail["message"]["parts"][0]["text"] for mail in session["mail"]] == ["zqmark-timer"]
    waited, asked = session["pending"]
    assert (waited["answer"]["value"], asked["toolName"], asked["answer"]) == (
        "zqmark-late-payload",
        "pay",
        None,
    )
    assert [run["status"] for run in session["runs"]] == ["completed", "paused", "paused"]
    assert len(session["owedResults"]) == 3
    assert "zqmark-event" in [chunk.get("data") for chunk in session["stream"]]
    assert [child["state"] for child in session["children"]] == [{"kept": "zqmark"}]
    assert {signal["key"] for signal in document["signals"]} == {"zqmark-early", "zqmark-late"}
    assert [schedule["name"] for schedule in document["schedules"]] == ["zqmark-daily", "zqmark-visit"]
    assert {row["agent"]: row["cost"] for row in document["spend"]} == {"desk": "6", "child": "0"}


async def test_an_export_reads_each_tree_when_it_gets_to_it(serve):
    helix = await serve(desk())
    for name in "abc":
        await helix.run("desk", "Hello", session_id=name, tenant_id="acme")
    documents = helix.export(tenant_id="acme")
    assert (await anext(documents))["spend"]
    await helix.delete("b")
    [last] = [document async for document in documents]
    assert (last["session"]["sessionId"], last["spend"]) == ("c", [])


async def test_a_user_with_no_session_left_still_gets_their_spend(serve):
    helix = await serve(desk())
    await helix.run("desk", "Hello", session_id="s", user_id="ann")
    await helix.delete("s")
    [document] = await exported(helix, user_id="ann")
    assert (document["session"], document["spend"][0]["requests"]) == (None, 1)


@pytest.mark.parametrize(
    ("owner", "subject", "ids_left"),
    [
        ({"user_id": "zqmark-ann"}, ["user_id"], (None, None)),
        ({"tenant_id": "acme", "user_id": "zqmark-ann"}, ["tenant_id", "user_id"], ("acme", None)),
        ({"tenant_id": "zqmark-acme", "user_id": "zqmark-ann"}, ["tenant_id"], (None, None)),
    ],
)
async def test_after_erase_a_dump_has_no_trace_and_the_ledger_its_totals(
    serve, url, sql, owner, subject, ids_left
):
    def budget(ctx):
        return Budget(f"user:{ctx.user_id}", usd=1000)

    helix = await serve(desk(on_result=refuse, budget=budget, queue=QueueLimits(per_tenant=2)), prices=PRICES)
    await fill(helix, "zqmark", **owner)
    await helix.fork("zqmark-session", (await helix.checkpoints("zqmark-session")).items[1].id)
    before, subject = await helix.spend(), {name: owner[name] for name in subject}
    assert traces(url, "zqmark-attached")

    assert await helix.erase(**subject) == 2

    assert traces(url, "zqmark") == []
    assert await helix.spend() == before
    assert sql("SELECT DISTINCT tenant_id, user_id FROM helix.agent_ledger") == [ids_left]
    assert sql("SELECT count(*) FROM helix.agent_budgets WHERE spent > 0") == [(1,)]
    assert (await helix.erase(**subject), await exported(helix, **subject)) == (0, [])


async def test_erasing_a_session_leaves_its_users_other_sessions_and_the_ledger(serve, url, sql):
    helix = await serve(desk())
    await fill(helix, "zqmark", user_id="ann")
    await helix.unschedule("zqmark-daily")
    await helix.run("desk", "Hello", session_id="other", user_id="ann")
    [child] = await helix.sessions(parent_session_id="zqmark-session")
    with pytest.raises(InvalidInputError, match="Erase the parent"):
        await helix.erase(session_id=child.session_id)

    assert await helix.erase(session_id="zqmark-session") == 1

    assert traces(url, "zqmark") == []
    assert [session.session_id for session in await helix.sessions()] == ["other"]
    assert sql("SELECT DISTINCT user_id FROM helix.agent_ledger") == [("ann",)]


@pytest.mark.parametrize(
    "stranger",
    [
        {"user_id": "ann"},
        {"tenant_id": "globex", "user_id": "ann"},
        {"tenant_id": "globex"},
        {"tenant_id": "globex", "session_id": "zqmark-session"},
        {"user_id": "ann", "session_id": "zqmark-session"},
    ],
    ids=str,
)
async def test_the_same_user_id_in_another_tenant_gets_and_loses_nothing(serve, stranger):
    helix = await serve(desk())
    await fill(helix, "zqmark", tenant_id="acme", user_id="ann")
    await helix.append("zqmark-session", "zqmark-aside", author="ann")
    for tenant_id in (None, "globex"):
        await helix.run("desk", "Hello", tenant_id=tenant_id, user_id="ann")
    before = await exported(helix, tenant_id="acme")

    if "session_id" in stranger:
        with pytest.raises(NotFoundError):
            await exported(helix, **stranger)
    else:
        [theirs] = await exported(helix, **stranger)
        assert "zqmark" not in json.dumps(theirs) and theirs["spend"][0]["requests"] == 1
    await helix.erase(**stranger)

    assert await exported(helix, tenant_id="acme") == before


@pytest.mark.parametrize(
    "subject", [{}, {"user_id": ""}, {"tenant_id": " ", "user_id": "a"}, {"session_id": 7}]
)
async def test_a_missing_or_blank_subject_is_refused(web, subject):
    with pytest.raises(InvalidInputError):
        await web.erase(**subject)
    with pytest.raises(InvalidInputError):
        web.export(**subject)


async def test_a_signal_that_someone_else_waited_for_too_stays(serve):
    helix = await serve(desk())
    for user_id in ("ann", "bob"):
        await helix.run("desk", plan(("wait", {"key": "sale"})), user_id=user_id)
    await helix.signal("sale")
    await helix.erase(user_id="ann")
    assert not await helix.signal("sale")
    await helix.erase(user_id="bob")
    assert await helix.signal("sale")


async def test_a_stop_that_no_service_takes_is_dropped_with_a_warning(web, url, sql, monkeypatch, caplog):
    monkeypatch.setattr(erasure, "_REMOTE_STOP_SECONDS", 0)
    for user_id in ("zqmark-ann", "bob"):
        request = json.dumps({"sessionId": "gone", "userId": user_id, "tenantId": None})
        statement = "INSERT INTO helix.agent_child_stops (child_id, agent, request) VALUES (%s, 'desk', %s)"
        sql(statement, f"sub_{len(user_id)}", request)
    await web.erase(user_id="zqmark-ann")
    assert sql("SELECT child_id FROM helix.agent_child_stops") == [("sub_3",)]
    assert "sub_10 was not told to stop" in caplog.text


async def test_two_callers_erase_runs_that_another_process_is_running(replicas, web, url):
    await replicas.start(worker, url)
    for number in range(3):
        steps = plan(("keep", {"text": "zqmark"}), ask("child", ("hang", {})))
        await web.start("desk", steps, session_id=f"zqmark-{number}", tenant_id="zqmark-acme")
    await replicas.ledger.wait("hanging", times=3)

    async with Helix(url, worker=False) as rival:
        erased = await asyncio.gather(
            web.erase(tenant_id="zqmark-acme"), rival.erase(tenant_id="zqmark-acme")
        )

    assert (sum(erased), traces(url, "zqmark")) == (3, [])
    assert (await web.run("desk", "Hello")).status == "completed"


async def test_a_frozen_owner_stores_nothing_of_an_erased_session(replicas, web, url):
    replica = await replicas.start(worker, url)
    await web.start("desk", plan(("hang", {})), session_id="zqmark", user_id="zqmark-ann")
    await replicas.ledger.wait("hanging")
    replica.freeze()
    assert await web.erase(user_id="zqmark-ann") == 1
    replica.thaw()
    assert (await web.run("desk", "Hello")).status == "completed"
    assert traces(url, "zqmark") == []


class DyingEraser:
    def __init__(self, url, at):
        self._helix, self._at = Helix(url, worker=False), at

    async def __aenter__(self):
        setattr(subjects, self._at, lambda *arguments, **options: die())
        async with self._helix as helix:
            await helix.erase(user_id="zqmark-ann")

    async def __aexit__(self, *exception):
        pass


@pytest.mark.parametrize("at", ["delete_tree", "clear_ledger"])
async def test_erasing_again_finishes_what_a_killed_caller_began(serve, replicas, url, at):
    helix = await serve(desk())
    await fill(helix, "zqmark", user_id="zqmark-ann")
    assert await replicas.spawn(DyingEraser, url, at=at).exited() == -9
    assert traces(url, "zqmark")
    await helix.erase(user_id="zqmark-ann")
    assert traces(url, "zqmark") == []


async def test_a_failure_to_delete_dbos_rows_is_raised_and_can_be_made_good(serve, url, monkeypatch):
    async def unreachable(self, ids):
        raise TransportError("DBOS could not reach its database.")

    helix = await serve(desk())
    await helix.run("desk", "Hello", session_id="zqmark")
    with monkeypatch.context() as patch, pytest.raises(TransportError):
        patch.setattr(Workflows, "delete", unreachable)
        await helix.erase(session_id="zqmark")
    assert (await helix.erase(session_id="zqmark"), traces(url, "zqmark")) == (1, [])


async def test_a_run_that_begins_during_an_erase_goes_too(serve, url, monkeypatch):
    helix = await serve(desk())
    await helix.run("desk", "Hello", session_id="zqmark")
    delete_tree = subjects.delete_tree

    async def after_another_turn(*arguments, **options):
        monkeypatch.undo()
        await helix.run("desk", "Again", session_id="zqmark")
        return await delete_tree(*arguments, **options)

    monkeypatch.setattr(subjects, "delete_tree", after_another_turn)
    assert (await helix.erase(session_id="zqmark"), traces(url, "zqmark")) == (1, [])


async def test_a_users_words_and_name_leave_other_peoples_sessions_which_go_on(serve, url):
    agent = desk()
    helix, thread = await serve(agent), {"session_id": "thread", "tenant_id": "acme"}
    await helix.run("desk", plan(("pay", {"text": "tea"})), **thread)
    [call] = await helix.pending()
    await helix.approve("thread", call.tool_call_id, by="zqmark-ann")
    await helix.result("thread")
    for words, author in [
        (["zqmark-words", attachment("zqmark-file"), attachment("menu")], "zqmark-ann"),
        ("Hi", "bob"),
    ]:
        await (await helix.send("desk", words, author=author, **thread)).result()
    await helix.run("desk", ["The same menu", attachment("menu")], **thread)
    await helix.send("desk", "zqmark-later", author="zqmark-ann", at=timedelta(days=1), **thread)

    [document] = await exported(helix, tenant_id="acme", user_id="zqmark-ann")
    [found] = document["elsewhere"]
    assert [one["parts"][0]["text"] for one in found["messages"]] == ["zqmark-words", "zqmark-later"]
    assert [one["kind"] for one in found["decisions"]] == ["approved"]
    await helix.erase(tenant_id="acme", user_id="zqmark-ann")

    assert traces(url, "zqmark") == []
    assert (await helix.run("desk", "Still there?", **thread)).text == "Noted."
    said = [message for message in agent.model.requests[-1].messages if message.role == "user"]
    assert [message.text for message in said[1:3]] == ["[Erased]", '[From "bob"] Hi']
    assert said[3].files[0].data == b"menu"


async def test_someone_elses_run_that_names_the_user_is_not_stopped_and_erase_says_so(
    serve, url, monkeypatch
):
    began, gate = asyncio.Event(), asyncio.Event()

    async def block() -> str:
        began.set()
        await gate.wait()
        return "done"

    helix = await serve(desk(tool(block, requires_approval=True)))
    [call] = (await helix.run("desk", plan(("block", {})), session_id="s", user_id="bob")).pending
    await helix.approve("s", call.tool_call_id, by="zqmark-ann")
    await began.wait()
    wait_while = erasure._wait_while
    monkeypatch.setattr(erasure, "_wait_while", lambda condition, seconds: wait_while(condition, 0))
    with pytest.raises(AgentAlreadyRunningError, match="Erase again") as refused:
        await helix.erase(user_id="zqmark-ann")
    gate.set()
    assert refused.value.retryable and (await helix.result("s")).status == "completed"
    await helix.erase(user_id="zqmark-ann")
    assert traces(url, "zqmark") == []


def test_sync_code_exports_and_erases(app):
    with app(agents=[desk()]).blocking() as helix:
        helix.run("desk", "Hello", session_id="s", user_id="ann")
        assert [document["session"]["sessionId"] for document in helix.export(user_id="ann")] == ["s"]
        assert (helix.erase(user_id="ann"), list(helix.export(user_id="ann"))) == (1, [])
