import asyncio
from dataclasses import replace

from helix_dbos import Agent, ProviderError, StoreLimits, Usage, tool
from helix_dbos.session.entry import Entry
from helix_dbos.store import family
from helix_dbos.store.loading import load_existing
from helix_dbos.testing import Call, Reply, ScriptedModel
from tests.support.agents import all_chunks, history
from tests.support.scripts import (
    children,
    error_of,
    has_status,
    next_reply,
    obedient,
    plan,
    results,
    rows_of,
)
from tests.support.waiting import eventually


def spawn(name, message, agent="aide"):
    return "spawn_companion", {"agent": agent, "name": name, "message": message}


def verb(action, name, **arguments):
    return f"{action}_companion", {"name": name, **arguments}


async def notices(helix, session_id):
    return [m.text for m in await history(helix, session_id) if m.metadata.get("helixHidden")]


class Office:
    """A boss whose aide repeats all that it has been told. Some words make it do otherwise."""

    def __init__(self):
        self.gate = asyncio.Event()
        self.waiting = asyncio.Event()

        @tool(requires_approval=True)
        def pay() -> str:
            return "paid"

        async def hold() -> None:
            self.waiting.set()
            await self.gate.wait()

        def script(messages):
            cost = Usage(requests=1, input_tokens=100)
            match messages[-1].text:
                case "hold" | "pay" as name:
                    return Reply(calls=[Call(name)], usage=cost)
                case "fail":
                    raise ProviderError("No such model.", code="provider_rejected")
                case "flood":
                    return Reply(["x" * 1780])
            return Reply(" ".join(m.text for m in messages if m.role == "user"), usage=cost)

        async def until_held() -> None:
            await self.waiting.wait()

        self.aide = Agent("aide", model=ScriptedModel(script), tools=[pay, hold], description="Runs errands.")
        self.boss = obedient("boss", companions=[self.aide], tools=[until_held])


async def test_a_companion_lasts_across_turns_and_each_result_is_told_once(app):
    office = Office()
    async with app(agents=[office.boss]) as helix:
        first = await helix.run(
            office.boss, plan(spawn("east", "one"), verb("wait_for", "east")), session_id="s"
        )
        assert first.usage.input_tokens == 100
        await helix.run(
            office.boss,
            plan(verb("message", "east", message="two"), verb("wait_for", "east"), ("list_companions", {})),
            session_id="s",
        )
        await helix.run(office.boss, plan(verb("check", "east")), session_id="s")

        told = [f"Sub-agent 'east' completed. Its result:\n{text}" for text in ("one", "one two")]
        assert await notices(helix, "s") == told
        assert [m.text for m in office.boss.model.requests[-1].messages if m.text in told] == told
        standing = {"name": "east", "agent": "aide", "status": "completed"}
        assert (await results(helix, "s"))[-2:] == [[standing], standing]
        assert (await helix.session("s")).usage.input_tokens == 200
        kinds = [chunk.type for chunk in await all_chunks(helix, "s") if chunk.type.startswith("subagent")]
        assert kinds == ["subagent_start", "subagent_end"] * 2


async def test_a_companion_outlives_its_parents_turn_and_its_process(app):
    office = Office()
    async with app(agents=[office.boss]) as helix:
        await helix.run(office.boss, plan(spawn("east", "pay"), verb("wait_for", "east")), session_id="s")
        assert (await results(helix, "s"))[1]["status"] == "paused"
    async with app(agents=[office.boss]) as helix:
        [call] = await helix.pending()
        await helix.approve(call.session_id, call.tool_call_id)
        await helix.result(call.session_id)
        assert await notices(helix, "s") == []
        for expected_tokens in (200, 0):
            assert (
                await helix.run(office.boss, plan(), session_id="s")
            ).usage.input_tokens == expected_tokens
            assert await notices(helix, "s") == ["Sub-agent 'east' completed. Its result:\npay"]


async def test_misuse_is_a_row_that_the_model_can_act_on(app):
    office = Office()
    async with app(agents=[office.boss]) as helix:
        _, twice, busy, unknown, stranger, misnamed, waited = await rows_of(
            helix,
            office.boss,
            [
                spawn("east", "hold"),
                spawn("east", "again"),
                verb("message", "east", message="more"),
                verb("check", "west"),
                spawn("west", "hi", agent="boss"),
                spawn("a b", "hi"),
                verb("wait_for", "east", timeout_seconds=0.05),
            ],
        )
    assert "already a companion named 'east'" in error_of(twice)[1]
    assert "Companion 'east' is still working" in error_of(busy)[1]
    assert "The companions are: east." in error_of(unknown)[1]
    assert "The agents are: aide." in error_of(stranger)[1]
    assert error_of(misnamed)[0] == "validation_error"
    assert waited.tool_result.result["status"] == "active"


async def test_ending_a_companion_stops_it_counts_its_tokens_and_frees_its_name(app):
    office = Office()
    async with app(agents=[office.boss]) as helix:
        steps = [spawn("east", "hold"), ("until_held", {}), [verb("end", "east"), spawn("east", "fail")]]
        result = await helix.run(office.boss, plan(*steps, verb("wait_for", "east")), session_id="s")
        assert [child.status for child in await children(helix, "s")] == ["interrupted", "failed"]
        assert await notices(helix, "s") == [
            "Sub-agent 'east' was interrupted before it finished.",
            "Sub-agent 'east' failed (provider_rejected): No such model.",
        ]
        assert result.usage.input_tokens == 100


async def test_a_stop_and_a_delete_reach_a_companion_of_a_finished_parent(app):
    office = Office()
    async with app(agents=[office.boss]) as helix:
        await helix.run(office.boss, plan(spawn("east", "hold")), session_id="s")
        [east] = await children(helix, "s")
        await helix.interrupt("s")
        await eventually(lambda: has_status(helix, east.session_id, "interrupted"))
        await helix.run(office.boss, plan(spawn("west", "pay"), verb("wait_for", "west")), session_id="s")
        assert len((await helix.pending()).items) == 1
        await helix.delete("s")
        assert (await helix.pending()).items == []


async def test_a_notice_that_is_too_large_is_delivered_once_saying_so(app):
    office = Office()
    name = "n" * 64
    async with app(agents=[office.boss], limits=StoreLimits(max_message_bytes=2000)) as helix:
        await rows_of(helix, office.boss, spawn(name, "flood"), verb("wait_for", name), session_id="s")
        await rows_of(helix, office.boss, verb("check", name), session_id="s")
        [notice] = await notices(helix, "s")
    assert notice.startswith(f"Sub-agent '{name}' completed, but its result was too large to record: ")


async def test_a_notice_survives_a_lost_reply_and_a_retry_once(app, proxy):
    office, failures = Office(), [ProviderError("Refused.", code="provider_rejected")]

    def fragile(messages):
        if messages[-1].metadata.get("helixHidden") and failures:
            raise failures.pop()
        return next_reply(messages)

    boss = Agent("boss", model=ScriptedModel(fragile), companions=[office.aide])
    async with app.func(proxy.url, agents=[boss]) as helix:
        lost = proxy.drop_reply(b'"kind":"notice"')
        failed = await helix.run(boss, plan(spawn("east", "one"), verb("wait_for", "east")), session_id="s")
        assert (failed.status, lost.fired) == ("failed", 1)
        assert (await (await helix.retry("s")).result()).status == "completed"
        assert len(await notices(helix, "s")) == 1
        assert (await helix.session("s")).usage.input_tokens == 100


async def test_an_edit_ends_the_companions_of_the_branch_that_it_discards(app):
    office = Office()
    async with app(agents=[office.boss]) as helix:
        await helix.run(office.boss, plan(spawn("kept", "one"), verb("wait_for", "kept")), session_id="s")
        steps = [spawn("east", "old"), verb("wait_for", "east"), spawn("west", "hold"), ("until_held", {})]
        await helix.run(office.boss, plan(*steps), session_id="s")
        [second] = [m for m in await history(helix, "s") if m.text == plan(*steps)]

        edited = plan(spawn("east", "new"), verb("wait_for", "east"), ("list_companions", {}))
        await helix._service.entries.enter(Entry.of("resume", "s", message=edited, replaces=second.id))
        await helix.result("s")

        assert await notices(helix, "s") == [
            "Sub-agent 'kept' completed. Its result:\none",
            "Sub-agent 'east' completed. Its result:\nnew",
        ]
        assert [companion["name"] for companion in (await results(helix, "s"))[-1]] == ["kept", "east"]
        _, _, west, _ = await children(helix, "s")
        await eventually(lambda: has_status(helix, west.session_id, "interrupted"))


async def test_a_replaced_owner_finds_no_companion_to_end(app):
    office = Office()
    async with app(agents=[office.boss]) as helix:
        db = helix._service.reads.db
        await helix.run(office.boss, plan(), session_id="s")
        earlier = (await load_existing(db, "s", "none")).session
        await helix.run(office.boss, plan(spawn("east", "one")), session_id="s")
        current = (await load_existing(db, "s", "none")).session
        assert [companion.name for companion in await family.companions(db, current)] == ["east"]
        for replaced in (earlier, replace(current, epoch=current.epoch - 1)):
            assert await family.companions(db, replaced) == []
