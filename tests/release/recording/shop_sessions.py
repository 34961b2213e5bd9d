"""The sessions of `shop`: one for each thing that the first release could not store."""

from datetime import timedelta

from helix_dbos import File
from tests.release import app, shop
from tests.support.schedules import NOT_SOON, fall_due, tick
from tests.support.scripts import has_status
from tests.support.sql import execute
from tests.support.waiting import eventually

ACME = {"tenant_id": "acme", "user_id": "ann"}


async def fill(helix, url):
    await tenants_and_money(helix)
    await mail(helix)
    await signals(helix)
    await schedules(helix, url)
    await owed_results(helix, url)
    await files_and_summaries(helix)
    await edits_and_handoffs(helix)
    await owed_stop(helix)
    await steps_are_recorded(url)
    await unfinished_runs(helix, url)


async def talk(helix, session_id, *messages, **options):
    for message in messages:
        (await helix.run("shop", message, session_id=session_id, **options)).raise_for_status()


async def tenants_and_money(helix):
    await talk(helix, "tenant", "hello", **ACME, context=app.AWKWARD, metadata={"plan": "pro"})
    shop.limits["thrifty"] = "0.02"
    await talk(helix, "spent", "one", "two", tenant_id="thrifty")
    await helix.run("shop", "three", session_id="spent")
    await talk(helix, "deleted", "hello", tenant_id="gone")
    await helix.delete("deleted")


async def mail(helix):
    sent = await helix.send("shop", "hello", session_id="mail", author="ada", idempotency_key="read")
    await sent.result()
    await talk(helix, "mail", "refund")
    await helix.send("shop", "steered", session_id="mail", author="bo", idempotency_key="waiting")
    await helix.send("shop", ["queued", shop.PICTURE], session_id="mail", mode="queue", context=app.AWKWARD)
    await helix.append("mail", "appended", role="assistant", author="cy")
    await helix.send("shop", "withdrawn", session_id="mail", key="mistake")
    await helix.withdraw("mail", key="mistake")

    await talk(helix, "held", "refund")
    await helix.send("shop", "held", session_id="held")
    await helix.interrupt("held")

    await helix.send("shop", "wake", session_id="timer", at=timedelta(minutes=30), **ACME)
    await talk(helix, "reminder", "remind")


async def signals(helix):
    await helix.signal("paid:early", app.AWKWARD)
    await talk(helix, "awaiting", "charge")
    await talk(helix, "signalled", "charge")
    await helix.signal("paid:signalled", "in time")
    await helix.result("signalled")


async def schedules(helix, url):
    options = {"cron": NOT_SOON, "timezone": "Europe/Oslo", "metadata": {"from": "digest"}}
    await helix.schedule("digest", "shop", "hello", **options, **ACME)
    await helix.result((await tick(helix, url, "digest")).last_session_id)
    await helix.schedule("visit", "shop", ["visit", shop.PICTURE], cron=NOT_SOON, session_id="visited")
    fall_due(url, "visit", ago="-30 minutes")


async def owed_results(helix, url):
    async def owed(**filters):
        return (await helix.owed_results(**filters)).items

    async def second_has_failed():
        return (await owed())[-1].error

    await helix.run("reporter", "one", session_id="reported", **ACME, context=app.AWKWARD)
    execute(url, "UPDATE helix.agent_results SET failing_since = now() - interval '25 hours'")
    await eventually(lambda: owed(parked=True))
    await helix.run("reporter", "two", session_id="reported")
    await eventually(second_has_failed)


async def files_and_summaries(helix):
    attached = File(media_type="application/pdf", data=b"%PDF\x00", filename="order.pdf")
    await talk(helix, "files", ["look", attached], "chart")
    await helix.fork("files", (await helix.checkpoints("files")).items[-1].id, new_session_id="files-fork")
    await talk(helix, "files", "tidy")
    await talk(helix, "compacted", "log", *(f"{tea} " * 100 for tea in ("Assam", "Sencha", "Oolong")))
    assert await helix.compact("compacted")
    await talk(helix, "excerpt", "tail")


async def edits_and_handoffs(helix):
    for session_id, message in (("edited", "refund"), ("half-edited", "refund twice")):
        await talk(helix, session_id, message)
        await helix.approve(session_id, "first", by="manager-4", arguments={"amount": 50})
        await helix.result(session_id)
    await talk(helix, "handed-off", "billing")


async def owed_stop(helix):
    run = await helix.start("shop", "far", session_id="far-parent")
    await eventually(lambda: app.ran["far"])
    await helix.abort("far-parent")
    await run.result()


async def steps_are_recorded(url):
    """DBOS records a run's last step after the run has ended."""
    lagging = """
        SELECT 1 FROM helix.agent_sessions WHERE id = 'handed-off' AND NOT EXISTS (
            SELECT FROM helix.workflow_status WHERE strpos(workflow_uuid, run_id::text) > 0 AND status = 'SUCCESS')
    """
    await eventually(lambda: not execute(url, lagging))


async def unfinished_runs(helix, url):
    await helix.start("shop", "outage", session_id="outage")
    await eventually(
        lambda: execute(url, "SELECT 1 FROM helix.agent_sessions WHERE id = 'outage' AND epoch > 1")
    )
    await helix.start("shop", "think", session_id="reserved", tenant_id="cut-off")
    await helix.start("shop", "work", session_id="steered")
    await helix.start("batch", "work", session_id="batch-1", **ACME)
    await eventually(lambda: (app.ran["think"], app.ran["work"]) == (1, 2))
    await helix.send("shop", "meanwhile", session_id="steered")
    await helix.start("batch", "work", session_id="batch-2", **ACME)
    await eventually(lambda: execute(url, "SELECT 1 FROM helix.workflow_status WHERE status = 'ENQUEUED'"))
    assert await has_status(helix, "outage", "queued")
