"""What the first release could not store reads back, and goes on, from every later dump."""

import asyncio
from datetime import timedelta

import pytest
from dbos import DBOS

from helix_dbos import FileInfo, StreamTruncatedError
from tests.release import app, shop
from tests.release.dumps import DUMPS, restore
from tests.release.shop import opened
from tests.support.agents import all_chunks, history, tool_rows
from tests.support.desks import said, settled, waiting
from tests.support.schedules import listed
from tests.support.scripts import error_of, results
from tests.support.spending import CENT, total
from tests.support.sql import execute
from tests.support.waiting import eventually

SPENT = "framework_budget_exceeded"


@pytest.fixture(params=DUMPS[1:], ids=lambda dump: dump.stem)
def dump(request):
    return request.param


@pytest.fixture
def url(dump, empty_database_url):
    return restore(dump, empty_database_url)


async def check_all(subtests, helix, *checks):
    """The checks share a restored database, since each has sessions of its own."""
    for check in checks:
        with subtests.test(check.__name__):
            await check(helix)


async def test_all_that_is_newer_than_the_first_release_reads_back(url, subtests):
    async with opened(url, worker=False) as helix:
        await check_all(
            subtests,
            helix,
            a_tenant_has_its_sessions,
            the_ledger_has_each_request,
            mail_and_timers_wait,
            signals_are_kept_and_awaited,
            schedules_are_listed,
            results_are_owed_and_parked,
            files_have_their_bytes,
            a_compacted_history_is_whole,
            a_result_that_was_stored_once_is_in_its_stream,
            an_edit_and_a_handoff_are_on_record,
        )


async def a_tenant_has_its_sessions(helix):
    [info] = await helix.sessions(tenant_id="acme", user_id="ann", metadata={"plan": "pro"})
    assert (info.session_id, info.tenant_id, info.context) == ("tenant", "acme", app.AWKWARD)
    assert info.usage.to_json() == shop.USED.to_json() | {"cost": "0.01"}
    assert (await helix.counts(tenant_id="thrifty"))["failed"] == 1


async def the_ledger_has_each_request(helix):
    assert (await total(helix, tenant_id="gone")).usage.to_json() == shop.USED.to_json() | {"cost": "0.01"}
    rows = await helix.spend(tenant_id="acme", group_by=["user_id", "agent", "model"])
    assert [(row.user_id, row.agent, row.model, row.usage.cost) for row in rows] == [
        ("ann", "batch", "scripted", CENT),
        ("ann", "reporter", "scripted", 2 * CENT),
        ("ann", "shop", "scripted", 2 * CENT),
    ]


async def mail_and_timers_wait(helix):
    steered, queued, appended = mailbox = (await helix.mailbox("mail")).items
    assert [(mail.text, mail.mode, mail.author) for mail in mailbox] == [
        ("steered", "steer", "bo"),
        ("queued", "queue", None),
        ("appended", "append", "cy"),
    ]
    assert (queued.message.files, appended.message.role) == ([shop.PICTURE], "assistant")
    read = (await history(helix, "mail"))[0]
    for message, key in ((read, "read"), (steered.message, "waiting")):
        options = {"session_id": "mail", "author": message.author, "idempotency_key": key}
        assert (await helix.send("shop", message.text, **options)).message_id == message.id
    assert read.author == "ada"
    assert [(mail.text, mail.held) for mail in await helix.mailbox("held")] == [("held", True)]
    [timer], [nudge] = await helix.mailbox("timer"), await helix.mailbox("reminder")
    assert (timer.text, timer.at - timer.sent_at) == ("wake", timedelta(minutes=30))
    assert (nudge.key, nudge.unless_message, nudge.at - nudge.sent_at) == (
        "follow-up",
        True,
        timedelta(days=3),
    )


async def signals_are_kept_and_awaited(helix):
    [call] = await helix.pending(kind="signal")
    assert (call.signal_key, call.expires_at - call.created_at) == ("paid:awaiting", timedelta(days=2))
    assert await results(helix, "signalled") == ["in time"]
    assert not await helix.signal("paid:early", "second")


async def schedules_are_listed(helix):
    digest, visit = await helix.schedules()
    assert (digest.name, digest.timezone, digest.tenant_id) == ("digest", "Europe/Oslo", "acme")
    assert (await helix.session(digest.last_session_id)).metadata == {"from": "digest"}
    assert (visit.name, visit.session_id, visit.last_tick) == ("visit", "visited", None)


async def results_are_owed_and_parked(helix):
    owed = await helix.owed_results()
    assert [(one.session_id, one.parked, one.error) for one in owed] == [
        ("reported", parked, "RuntimeError: The inbox is down.") for parked in (True, False)
    ]


async def files_have_their_bytes(helix):
    assert (await helix.files("files")).items == [FileInfo(name="sales.csv", size=6, media_type="text/csv")]
    assert (await helix.file("files", "sales.csv")).data == b"May,12"
    await helix.delete("files")
    forked = [await helix.file("files-fork", name) for name in ("sales.csv", "draft.txt")]
    assert [file.data for file in forked] == [b"May,11", b"draft"]
    attached, returned = (file for message in await history(helix, "files-fork") for file in message.files)
    assert (attached.filename, attached.data, returned) == ("order.pdf", b"%PDF\x00", shop.PICTURE)


async def a_compacted_history_is_whole(helix):
    assert (len(await history(helix, "compacted")), await results(helix, "compacted")) == (10, [shop.LOG])
    [end] = [chunk for chunk in await all_chunks(helix, "compacted") if chunk.type == "tool_end"]
    assert end.truncated and end.result.startswith(shop.LOG[:50])
    assert (await helix.checkpoints("compacted")).items[-1].kind == "compact"


async def a_result_that_was_stored_once_is_in_its_stream(helix):
    [end] = [chunk for chunk in await all_chunks(helix, "excerpt") if chunk.type == "tool_end"]
    assert end.result == shop.LOG[-300:]


async def an_edit_and_a_handoff_are_on_record(helix):
    [row] = await tool_rows(helix, "edited")
    record = row.metadata["helixApproval"]
    assert (record["proposedArguments"]["amount"], record["arguments"]["amount"]) == (900, 50)
    assert row.tool_result.result == "refunded 50 of order 7 for manager-4"
    [call] = await helix.pending(session_id="half-edited")
    assert (call.tool_call_id, call.editable) == ("second", ["amount"])
    info = await helix.session("handed-off")
    assert (info.agent, info.active_agent) == ("shop", "billing")


async def test_all_that_is_newer_than_the_first_release_goes_on(url, subtests):
    async with opened(url) as helix:
        await check_all(
            subtests,
            helix,
            runs_that_were_cut_off_or_waiting_finish,
            mail_goes_in_after_its_pause_or_stop,
            a_due_timer_arrives_and_a_later_one_is_withdrawn,
            signals_reach_their_calls,
            a_due_schedule_ticks,
            owed_results_and_stops_are_delivered,
            files_and_summaries_reach_the_model,
            a_stored_edit_runs_and_a_handoff_lasts,
            a_budget_remembers_what_was_spent,
            dbos_shows_each_step_with_its_checkpoint,
        )


async def runs_that_were_cut_off_or_waiting_finish(helix):
    for session_id in ("outage", "reserved", "batch-1", "batch-2"):
        assert (await helix.result(session_id)).text == "done"
    assert await settled(helix, "steered") == ["work", "meanwhile", "done"]


async def mail_goes_in_after_its_pause_or_stop(helix):
    await helix.deny("mail", "first")
    assert [text for text in await settled(helix, "mail") if text != "done"][2:] == [
        "steered",
        "appended",
        "queued",
    ]
    assert (await helix.session("mail")).context == app.AWKWARD
    assert await waiting(helix, "held") == ["held"]
    await helix.run("shop", "go on", session_id="held")
    assert await said(helix, "held") == ["refund", "held", "go on", "done"]


async def a_due_timer_arrives_and_a_later_one_is_withdrawn(helix):
    await eventually(lambda: history(helix, "timer"))
    assert await settled(helix, "timer") == ["wake", "done"]
    assert await waiting(helix, "reminder") == ["nudge"]
    await helix.run("shop", "thanks", session_id="reminder")
    assert await waiting(helix, "reminder") == []


async def signals_reach_their_calls(helix):
    assert await helix.signal("paid:awaiting", "at last")
    assert await eventually(lambda: results(helix, "awaiting")) == ["at last"]
    assert ((await helix.result("awaiting")).state, app.ran["charge"]) == ({"charging": "awaiting"}, 0)
    await helix.run("shop", "charge", session_id="early")
    assert await results(helix, "early") == [app.AWKWARD]


async def a_due_schedule_ticks(helix):
    async def ticked():
        return (await listed(helix, "visit")).last_session_id

    assert await settled(helix, await eventually(ticked)) == ["visit", "done"]
    assert (await history(helix, "visited"))[0].files == [shop.PICTURE]


async def owed_results_and_stops_are_delivered(helix):
    one, two = await helix.runs("reported")
    await eventually(lambda: shop.delivered)
    [parked] = await helix.owed_results(parked=True)
    assert await helix.redeliver("reported") == 1
    await eventually(lambda: len(shop.delivered) == 2)
    assert [(ctx.run_id, ctx.result.text, ctx.tenant_id, ctx.context) for ctx in shop.delivered] == [
        (run.run_id, "done", "acme", app.AWKWARD) for run in (two, one)
    ]
    assert shop.delivered[1].idempotency_key == parked.idempotency_key
    path, child_id = (await eventually(lambda: shop.stopped))[0]
    assert (path, child_id[:4]) == ("/abort", "sub_")


def request_ending(text):
    return next(request for request in shop.model.requests[::-1] if request.messages[-1].text == text)


async def files_and_summaries_reach_the_model(helix):
    await helix.run("shop", "And the files?", session_id="files")
    sent = [file.data for message in request_ending("And the files?").messages for file in message.files]
    assert sent == [b"%PDF\x00", shop.PICTURE.data]
    await helix.run("shop", "read", session_id="compacted")
    summary, *rest = request_ending("read").messages
    assert shop.SUMMARY in summary.text and not any("Assam" in message.text for message in rest)
    assert "line 199" in (await results(helix, "compacted"))[-1]
    assert [point.kind for point in await helix.checkpoints("compacted")].count("compact") == 1


async def a_stored_edit_runs_and_a_handoff_lasts(helix):
    await helix.approve("half-edited", "second", by="manager-5", arguments={"amount": 60})
    await helix.result("half-edited")
    assert await results(helix, "half-edited") == [
        "refunded 50 of order 7 for manager-4",
        "refunded 60 of order 8 for manager-5",
    ]
    assert (await helix.run("shop", "hello", session_id="handed-off")).text == "billing here"


async def a_budget_remembers_what_was_spent(helix):
    shop.limits["thrifty"] = "0.02"
    assert (await (await helix.retry("spent")).result()).error.code == SPENT
    shop.limits["thrifty"] = "0.03"
    assert (await (await helix.retry("spent")).result()).text == "done"


async def dbos_shows_each_step_with_its_checkpoint(helix):
    [run] = await helix.runs("handed-off", limit=1)
    workflows = await asyncio.to_thread(DBOS.list_workflows, name="helix.run")
    [found] = [workflow for workflow in workflows if run.run_id in workflow.workflow_id]
    steps = await asyncio.to_thread(DBOS.list_workflow_steps, found.workflow_id)
    points = await helix.checkpoints("handed-off")
    last_of_step = {point.step: point.id for point in points if point.run_id == run.run_id}
    assert {"handed-off", "shop"} <= set(found.input["args"])
    assert [step["output"] for step in steps] == [
        {"session": "handed-off", "step": number, "checkpoint": last_of_step[number], "status": status}
        for number, status in ((1, "active"), (2, "completed"))
    ]


async def test_a_dead_owners_stored_reservation_counts_as_spent(url):
    held = "helix.agent_reservations JOIN helix.agent_sessions USING (run_id) WHERE id = 'reserved'"
    [(reserved,)] = execute(url, f"SELECT DISTINCT amount FROM {held}")
    async with opened(url) as helix:
        assert (await helix.result("reserved")).text == "done"
        shop.limits["cut-off"] = reserved + CENT
        assert (await helix.run("shop", "more", session_id="reserved")).error.code == SPENT
        shop.limits["cut-off"] += 1
        assert (await (await helix.retry("reserved")).result()).text == "done"


async def test_years_later_timers_have_fired_waits_have_ended_and_chunks_have_expired(
    dump, empty_database_url
):
    url = restore(dump, empty_database_url, age=timedelta(days=1000))
    async with opened(url, retention=timedelta(days=1)) as helix:
        [row] = await eventually(lambda: tool_rows(helix, "awaiting"))
        assert "timed out waiting for its signal" in error_of(row)[1]
        await eventually(lambda: _has_said(helix, "reminder", ["remind", "done", "nudge", "done"]))
        await eventually(lambda: execute(url, "SELECT 1 FROM helix.agent_signals") == [])
        with pytest.raises(StreamTruncatedError):
            await all_chunks(helix, "tenant")
        assert (await helix.run("shop", "Still there?", session_id="tenant")).text == "done"
        await helix.approve("half-edited", "second")
        assert (await helix.result("half-edited")).text == "done"


async def _has_said(helix, session_id, texts):
    return await said(helix, session_id) == texts
