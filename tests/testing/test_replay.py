import json
from dataclasses import replace

import pytest
from pydantic import BaseModel

from helix_dbos import (
    Agent,
    Budget,
    Compaction,
    Guard,
    Helix,
    HelixError,
    Hooks,
    InvalidInputError,
    ModelCapabilities,
    Price,
    Refuse,
    Revise,
    ToolContext,
    client_tool,
    tool,
)
from helix_dbos.messages import ASKED_WITH, Text
from helix_dbos.testing import Call, Reply, ScriptedModel, replay
from tests.support.scripts import ask, next_reply, obedient, plan


class Shop:
    """Builds one agent, with whatever has changed since the recording. `effects` has all that ran."""

    def __init__(self):
        self.effects = []

    def agent(self, *, refund=None, locate=str, child=None, billing=None, without=None, **options):
        def count(ctx: ToolContext, name: str) -> str:
            self.effects.append("count")
            ctx.state[name] = 1
            return name

        def give_back(amount: int) -> str:
            self.effects.append("refund")
            return f"Refunded {amount}"

        def script(messages):
            self.effects.append("model")
            return next_reply(messages)

        def needs_approval(ctx):
            return ctx.arguments["amount"] > 10 * len(ctx.state)

        refund = {"name": "refund", "requires_approval": needs_approval, "editable": ["amount"]} | (
            refund or {}
        )
        tools = [
            tool(count),
            tool(give_back, **refund),
            client_tool("locate", description="Where?", input={"type": "object"}, output=locate),
            obedient("child", **{"instructions": "Count.", "tools": [count]} | (child or {})).as_tool(),
        ]
        usual = {
            "instructions": lambda ctx: f"Step {ctx.step} for {ctx.user_id}, who has {sorted(ctx.state)}.",
            "tools": [one for one in tools if one.name != without],
            "handoffs": [obedient("billing", **{"instructions": "Bill."} | (billing or {}))],
            "hooks": Hooks(before_model=self.effects.append, before_tool=self.effects.append),
            "budget": Budget("shop", usd=5),
        }
        return Agent("shop", model=ScriptedModel(script), **usual | options)


async def exported(helix, session_id="s"):
    [document] = [document async for document in helix.export(session_id=session_id)]
    return json.loads(json.dumps(document))


async def recorded(url, agent, *messages, **options):
    """Run some turns in a Helix of their own, and export them."""
    async with Helix(url, agents=[agent]) as helix:
        for message in messages:
            await helix.run(agent, message, session_id="s", **options)
        return await exported(helix)


@pytest.fixture
async def document(url):
    """Two turns, with parallel calls, an edit, a denial, a client's result, a bad call, a child and a handoff."""
    async with Helix(url, agents=[Shop().agent()], prices={"scripted": Price(input=1, output=1)}) as helix:
        counts = [("count", {"name": "a"}), ("count", {"name": "b"})]
        first = plan(
            counts, ("refund", {"amount": 15}), ("refund", {"amount": 90}), ("refund", {"amount": 99})
        )
        [call] = (await helix.run("shop", first, session_id="s", user_id="ann")).pending
        await helix.approve("s", call.tool_call_id, arguments={"amount": 50})
        [call] = (await helix.result("s")).pending
        await helix.deny("s", call.tool_call_id)
        await helix.result("s")
        second = [("locate", {}), ("count", {}), ask("child", counts), ("transfer_to_billing", {})]
        [call] = (await helix.run("shop", plan(*second), session_id="s")).pending
        await helix.submit_tool_result("s", call.tool_call_id, result="Oslo")
        assert (await helix.result("s")).status == "completed"
        return await exported(helix)


def without_digests(session):
    for message in session["messages"]:
        message["metadata"].pop(ASKED_WITH, None)
    for child in session["children"]:
        without_digests(child)


def rows_in(sql):
    tables = ("sessions", "ledger", "budgets", "reservations", "results", "mail")
    return [sorted(sql(f"SELECT t::text FROM helix.agent_{table} t")) for table in tables]


async def test_the_same_agent_has_no_difference_and_nothing_runs_or_is_stored(document, web, sql):
    shop, before = Shop(), rows_in(sql)
    assert await replay(web, document, shop.agent(on_result=shop.effects.append)) is None
    assert (shop.effects, rows_in(sql)) == ([], before)


def refusing(ctx, value):
    raise Refuse("No.")


def revising(ctx, value):
    raise Revise("Again.")


def shouting(ctx, request):
    return replace(request, instructions=request.instructions.upper())


class Strict(BaseModel):
    a: str = ""


CHANGES = [
    ({"instructions": "Be brief."}, "instructions", "shop", 1, "Be brief."),
    ({"refund": {"description": "Other words."}}, "tools", "shop", 1, "schema: 'refund'."),
    ({"without": "locate"}, "tools", "shop", 1, "1 more"),
    ({"refund": {"requires_approval": True}}, "approval", "shop", 4, "now needs approval"),
    ({"refund": {"requires_approval": False}}, "approval", "shop", 6, "would now run without"),
    ({"refund": {"requires_approval": lambda ctx: 1 / 0}}, "approval", "shop", 4, "ZeroDivisionError"),
    ({"refund": {"editable": []}}, "approval", "shop", 6, "not editable"),
    ({"refund": {"finishes": True}}, "tools", "shop", 4, "now finishes"),
    ({"locate": int}, "tools", "shop", 12, "client's result"),
    ({"child": {"instructions": "Sing."}}, "instructions", "child", 1, "Sing."),
    ({"billing": {"instructions": "Sing."}}, "instructions", "billing", 20, "Sing."),
    ({"guards": [Guard(request=refusing)]}, "guard", "shop", 1, "refused: No."),
    ({"guards": [Guard(request=shouting)]}, "guard", "shop", 1, "now changes this request"),
    ({"guards": [Guard(reply=revising)]}, "guard", "shop", 1, "Again."),
    ({"guards": [Guard(output=lambda ctx, text: "Other")]}, "guard", "shop", 10, "'Other'"),
    ({"max_steps": 1}, "steps", "shop", 4, "its 1 steps"),
    ({"state_type": Strict, "instructions": "-", "digests": False}, "state", "shop", 4, "state_type"),
    ({"without": "locate", "digests": False}, "tools", "shop", 12, "no such tool"),
    ({"output_type": Strict, "digests": False}, "output", "shop", 10, "output_type"),
]


async def test_each_change_is_reported_where_it_first_shows(document, web):
    for change, kind, agent, position, words in CHANGES:
        given, change = json.loads(json.dumps(document)), dict(change)
        if not change.pop("digests", True):
            without_digests(given["session"])
        found = await replay(web, given, Shop().agent(**change))
        assert found and (found.kind, found.agent, found.position) == (kind, agent, position), (change, found)
        assert words in str(found)


async def test_a_session_without_digests_is_compared_as_far_as_it_can_be(url, web):
    def taking(kind):
        def add(n):
            return n

        add.__annotations__ = {"n": kind}
        return obedient("adder", tools=[add], instructions=kind.__name__)

    document = await recorded(url, taking(float), plan(("add", {"n": 1.5}), ("add", {"n": "many"})))
    without_digests(document["session"])
    assert await replay(web, document, taking(float)) is None
    assert "no longer takes {'n': 1.5}" in str(await replay(web, document, taking(int)))
    document["session"]["messages"][1]["parts"][0]["arguments"] = {"n": "1"}
    assert "now takes {'n': 'many'}" in str(await replay(web, document, taking(str)))


async def test_digests_are_stored_only_when_they_change(url):
    agent = obedient("echo", instructions=lambda ctx: f"Step {ctx.step // 2}")
    document = await recorded(url, agent, *[plan()] * 4)
    replies = [one for one in document["session"]["messages"] if one["role"] == "assistant"]
    assert [ASKED_WITH in reply["metadata"] for reply in replies] == [True, False, True, False]


def redacting(word):
    def redact(ctx, request):
        messages = [
            replace(one, parts=(Text(one.text.replace("1234", word)),)) if one.role == "user" else one
            for one in request.messages
        ]
        return replace(request, messages=messages)

    return [Guard(request=redact)]


def chat(*replies, **options):
    return Agent("chat", model=ScriptedModel(list(replies) or (lambda messages: Reply("Noted."))), **options)


async def test_a_request_guard_that_is_gone_or_redacts_otherwise_is_a_difference(url, web):
    document = await recorded(url, chat(guards=redacting("****")), "Hello", "My card is 1234")
    assert await replay(web, document, chat(guards=redacting("****"))) is None
    for guards in ([], redacting("12**"), redacting("1234")):
        found = await replay(web, document, chat(guards=guards))
        assert (found.kind, found.position) == ("guard", 3)


async def test_a_refused_request_has_to_be_refused_again(url, web):
    document = await recorded(url, chat(guards=[Guard(request=refusing)]), "Hello")
    assert await replay(web, document, chat(guards=[Guard(request=refusing)])) is None
    assert "now passes" in str(await replay(web, document, chat()))


def signing(ctx, reply):
    return replace(reply, parts=(Text(f"{reply.text} Bye."),))


@pytest.mark.parametrize(("guard", "why"), [(refusing, "is not stored"), (signing, "change that again")])
async def test_a_reply_that_was_not_stored_as_it_came_is_never_passed_in_silence(url, web, guard, why):
    agent = chat(guards=[Guard(reply=guard)])
    document = await recorded(url, agent, "Hello")
    with pytest.raises(HelixError, match=why) as unsupported:
        await replay(web, document, agent)
    assert unsupported.value.code == "framework_replay_unsupported"
    assert (await replay(web, document, chat())).kind == "guard"


class Total(BaseModel):
    amount: int


async def test_outputs_are_put_to_todays_guards_as_the_model_gave_them(url, web):
    def agent(most):
        def cap(ctx, total):
            if total.amount > most:
                raise Revise("Too much.")
            return Total(amount=total.amount + 1)

        finishes = [Reply(calls=[Call("__finish__", {"amount": amount})]) for amount in (90, 40)]
        return chat(Reply("Hmm."), *finishes, output_type=Total, guards=[Guard(output=cap)])

    document = await recorded(url, agent(50), "Sum it")
    assert await replay(web, document, agent(50)) is None
    assert "was sent back, and is now accepted" in str(await replay(web, document, agent(100)))
    assert "and is now sent back" in str(await replay(web, document, agent(10)))


async def test_native_output_replays_with_a_model_that_has_no_key(url, web):
    native = ModelCapabilities(forced_tool_choice=False, native_output=True)
    agent = chat(Reply("Hmm."), Reply('{"amount": 4}'), output_type=Total, capabilities=native)
    document = await recorded(url, agent, "Sum it")
    assert await replay(web, document, Agent("chat", model="anthropic:any", output_type=Total)) is None
    without_digests(document["session"])
    assert (await replay(web, document, chat(output_type=Strict))).kind == "output"


async def test_steering_compaction_large_results_and_forks_replay(serve):
    async def fetch(ctx: ToolContext) -> str:
        ctx.send("Also card 1234")
        return "word " * 3000

    def script(messages):
        return Reply(calls=[Call("fetch")]) if messages[-1].text.endswith("Fetch") else Reply("Noted. " * 200)

    def agent(word):
        compaction = Compaction(
            keep_tokens=200, max_result_tokens=300, model=ScriptedModel(lambda _: Reply("Sum"))
        )
        options = {"tools": [fetch], "compaction": compaction, "guards": redacting(word)}
        return Agent("chat", model=ScriptedModel(script), **options)

    helix = await serve(agent("****"))
    for _ in range(3):
        await (await helix.send("chat", "Fetch", session_id="s", author="ann")).result()
    assert await helix.compact("s")
    await helix.run("chat", "Fetch", session_id="s")
    await helix.fork("s", (await helix.checkpoints("s")).items[-1].id, new_session_id="fork")

    for document in (await exported(helix), await exported(helix, "fork")):
        session = document["session"]
        assert session["compactions"] and session["messages"][2]["parts"][0]["result"] == "word " * 3000
        assert await replay(helix, document, "chat") is None
        assert (await replay(helix, document, agent("####"))).position == 4


async def test_a_companions_session_is_replayed_too(serve):
    def agent(instructions):
        return obedient("lead", companions=[obedient("aide", instructions=instructions)])

    helix = await serve(agent("Help."))
    spawn = ("spawn_companion", {"agent": "aide", "name": "a", "message": plan()})
    await helix.run("lead", plan(spawn, ("wait_for_companion", {"name": "a"})), session_id="s")
    document = await exported(helix)
    assert await replay(helix, document, agent("Help.")) is None
    assert (await replay(helix, document, agent("Hinder."))).agent == "aide"


async def test_a_call_that_still_waits_for_approval_is_checked(url, web):
    def agent(gated):
        return obedient("payer", tools=[tool(lambda: "paid", name="pay", requires_approval=gated)])

    document = await recorded(url, agent(True), plan(("pay", {})))
    assert await replay(web, document, agent(True)) is None
    assert (await replay(web, document, agent(False))).kind == "approval"


async def test_instructions_from_a_context_that_was_replaced_cannot_be_checked(serve):
    helix = await serve(chat(instructions=lambda ctx: ctx.context["plan"]))
    for name in ("free", "pro"):
        await helix.run("chat", "Hello", session_id="s", context={"plan": name})
    with pytest.raises(HelixError, match="another context"):
        await replay(helix, await exported(helix), "chat")


async def test_a_session_with_no_reply_is_not_passed(web):
    await web.start("chat", "Hello", session_id="s")
    with pytest.raises(HelixError, match="nothing was compared"):
        await replay(web, await exported(web), chat())


async def test_a_malformed_document_is_refused(document, web):
    session = document["session"]
    damage = [
        {"messages": session["messages"][:-1]},
        {"messages": [{"role": "user"}]},
        {"messages": [one | {"metadata": {ASKED_WITH: 1}} for one in session["messages"]]},
        {"checkpoints": None},
        {"children": [{}]},
    ]
    wrong = [None, [], "{}", {}, {"format": 1}, document | {"format": 2}, document | {"session": 3}]
    for given in [*wrong, *(document | {"session": session | keys} for keys in damage)]:
        with pytest.raises(InvalidInputError):
            await replay(web, given, Shop().agent())
