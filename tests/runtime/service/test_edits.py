"""An approver may change a call's editable arguments, and only what was approved runs."""

import asyncio
import signal
from contextlib import AsyncExitStack
from typing import Annotated

import httpx
import pytest
from pydantic import AfterValidator, BaseModel, Field

from helix_dbos import (
    Agent,
    Helix,
    Hooks,
    InvalidInputError,
    StateSizeExceededError,
    remote_agent,
    tool,
)
from helix_dbos.client import HelixClient
from helix_dbos.testing import Call, Reply
from tests.runtime.features import guarded
from tests.support.agents import all_chunks, history, tool_rows
from tests.support.provider_protocols import PROTOCOLS, Turn, WireCall
from tests.support.provider_servers import ProviderServer
from tests.support.scripts import ask, children, obedient, plan
from tests.support.serving import serving
from tests.support.windows import Windowed, long_lived, said

PROPOSED = {"order": 7, "amount": 900}
REFUND = ("refund", PROPOSED)


class Address(BaseModel):
    city: str


def in_tens(amount):
    if amount % 10:
        raise ValueError("it must be a multiple of ten")
    return amount


@pytest.fixture
def paid():
    return []


@pytest.fixture
def refund(paid):
    @tool(requires_approval=True, editable=["amount", "to"])
    def refund(
        order: int, amount: Annotated[int, Field(gt=0), AfterValidator(in_tens)], to: Address | None = None
    ) -> str:
        paid.append((order, amount, to.city) if to else (order, amount))
        return "refunded"

    return refund


async def paused(helix, *steps, agent="desk", session_id="s"):
    [call] = (await helix.run(agent, plan(*steps or [REFUND]), session_id=session_id)).pending
    return call


async def edit(helix, call, arguments, **options):
    """Approve with an edit, and return the result of the run that goes on."""
    answer = await helix.approve(call.session_id, call.tool_call_id, arguments=arguments, **options)
    return await helix.result(call.session_id, run_id=answer.run_id)


async def test_the_tool_and_hooks_get_the_edit_the_record_has_both_and_the_model_is_told(serve, refund, paid):
    seen = []
    hooks = Hooks(
        before_tool=lambda call: seen.append(call.arguments),
        after_tool=lambda call: seen.append(call.arguments),
    )
    helix = await serve(desk := obedient("desk", tools=[refund], hooks=hooks))
    call = await paused(helix)
    [request] = [chunk for chunk in await all_chunks(helix, "s") if chunk.type == "tool_approval_request"]
    assert call.editable == request.editable == (await helix.pending()).items[0].editable == ["amount", "to"]

    assert (
        await edit(helix, call, {"amount": 50, "to": Address(city="Oslo")}, by="mia")
    ).status == "completed"
    ran = {"order": 7, "amount": 50, "to": {"city": "Oslo"}}
    assert (paid, seen) == ([(7, 50, "Oslo")], [ran, ran])
    _, reply, row, _ = await history(helix, "s")
    record = row.metadata["helixApproval"]
    assert (record["by"], record["proposedArguments"], record["arguments"]) == ("mia", PROPOSED, ran)
    assert (reply.calls[0].arguments, row.tool_result.result) == (PROPOSED, "refunded")
    assert (
        desk.model.requests[-1].messages[-1].text.count('{"order":7,"amount":50,"to":{"city":"Oslo"}}') == 1
    )


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_each_provider_is_sent_what_ran(serve, refund, monkeypatch, protocol):
    async with ProviderServer(PROTOCOLS[protocol]) as server:
        for name, value in {**server.environment, "no_proxy": "127.0.0.1"}.items():
            monkeypatch.setenv(name, value)
        server.answer(Turn(WireCall("call_1", "refund", '{"order": 7, "amount": 900}')), Turn("Done."))
        helix = await serve(Agent("desk", model=server.protocol.model, tools=[refund]))
        assert (await edit(helix, await paused(helix), {"amount": 123450})).text == "Done."
    assert "123450" in repr(list(server.protocol.history(server.requests[-1])))


async def test_a_summariser_is_told_what_ran(serve, refund):
    def script(messages):
        return Reply(calls=[Call(*REFUND)]) if len(messages) == 1 else Reply("done")

    model = Windowed(4000, script=script)
    helix = await serve(long_lived(model, name="desk", tools=[refund]))
    await edit(helix, await paused(helix), {"amount": 123450})
    while not model.summarised:
        assert "123450" in model.asked[-1][2].text
        (await helix.run("desk", said("more"), session_id="s")).raise_for_status()
    assert "123450" in model.summarised[0][0].text


async def test_a_wrong_edit_is_refused_and_leaves_the_call_pending_even_where_only_the_name_is_known(
    serve, web, refund, paid
):
    helix = await serve(obedient("desk", tools=[refund]))
    call = await paused(helix)
    wrong = {
        "'order' of tool 'refund' is not editable": {"order": 8, "amount": 50},
        "'extra' of tool 'refund' is not editable": {"extra": 1},
        "amount: 'lots'": {"amount": "lots"},
        "amount: -10": {"amount": -10},
        "amount: None": {"amount": None},
        "not valid: to": {"to": {"town": "Oslo"}},
        "arguments": [50],
    }
    for answerer in (helix, web):
        for problem, arguments in wrong.items():
            with pytest.raises(InvalidInputError, match=problem):
                await edit(answerer, call, arguments)
    with pytest.raises(InvalidInputError, match="multiple of ten"):
        await edit(helix, call, {"amount": 55})
    with pytest.raises(StateSizeExceededError):
        await edit(web, call, {"to": {"city": "x" * 2_000_000}})
    assert ((await helix.snapshot("s")).pending, paid) == ([call], [])
    await edit(web, call, {"amount": 50})
    assert paid == [(7, 50)]


async def test_nothing_of_a_tool_without_editable_can_be_changed(serve, refund):
    helix = await serve(obedient("desk", tools=[tool(refund, editable=[])]))
    call = await paused(helix)
    with pytest.raises(InvalidInputError, match="The editable ones are: none"):
        await edit(helix, call, {"amount": 50})
    assert call.editable == []


async def test_arguments_sent_back_unchanged_are_no_edit(serve, sql, refund, paid):
    helix = await serve(obedient("desk", tools=[refund]))
    await edit(helix, await paused(helix), PROPOSED)
    await edit(helix, await paused(helix, session_id="edited"), PROPOSED | {"amount": 50})
    [row] = await tool_rows(helix, "s")
    assert (paid, row.text, "arguments" in row.metadata["helixApproval"]) == (
        [(7, 900), (7, 50)],
        "refunded",
        False,
    )
    assert sql("SELECT id, format FROM helix.agent_sessions ORDER BY key") == [("s", 1), ("edited", 2)]


async def test_an_edit_that_only_the_tools_type_refuses_makes_the_call_pending_again(
    serve, web, refund, paid
):
    helix = await serve(obedient("desk", tools=[refund]))
    call = await paused(helix)
    [again] = (await edit(web, call, {"amount": 55})).pending
    assert (again.tool_call_id, again.arguments, paid) == (call.tool_call_id, PROPOSED, [])
    assert "multiple of ten" in again.edit_error
    assert ((await edit(web, again, {"amount": 50})).status, paid) == ("completed", [(7, 50)])


async def test_an_edit_of_what_a_deploy_has_made_fixed_does_not_run(app, refund, paid):
    async with app(agents=[obedient("desk", tools=[refund])]) as helix:
        call = await paused(helix)
    async with app(agents=[obedient("desk", tools=[tool(refund, editable=["to"])])]) as helix:
        [again] = (await edit(helix, call, {"amount": 50})).pending
    assert (again.editable, "not editable" in again.edit_error, paid) == (["to"], True, [])


async def test_of_two_edits_at_once_one_wins_and_runs_once(serve, web, refund, paid):
    helix = await serve(obedient("desk", tools=[refund]))
    call = await paused(helix)
    rivals = [(helix, "ann", 10), (web, "bob", 20)]
    answers = await asyncio.gather(
        *(
            one.approve("s", call.tool_call_id, by=by, arguments={"amount": amount})
            for one, by, amount in rivals
        )
    )
    statuses = [answer.status for answer in answers]
    assert sorted(statuses) == ["accepted", "already_completed"]
    _, by, amount = rivals[statuses.index("accepted")]
    await helix.result("s")
    record = (await tool_rows(helix, "s"))[0].metadata["helixApproval"]
    assert (paid, record["by"], record["arguments"]["amount"]) == ([(7, amount)], by, amount)


async def test_an_edit_waits_for_the_other_answers_and_outlasts_a_failure_and_its_retry(serve, refund, paid):
    outages = []

    def on_start(ctx):
        if outages:
            raise outages.pop()

    helix = await serve(obedient("desk", tools=[refund], hooks=Hooks(on_agent_start=on_start)))
    first, second = (await helix.run("desk", plan([REFUND, REFUND]), session_id="s")).pending
    await helix.approve("s", first.tool_call_id, arguments={"amount": 10})
    outages.append(RuntimeError("down"))
    assert ((await edit(helix, second, None)).status, paid) == ("failed", [])
    await (await helix.retry("s")).result()
    assert sorted(paid) == [(7, 10), (7, 900)]


async def test_a_call_that_runs_again_after_a_kill_has_the_edit_again(replicas, url, app):
    doomed = await replicas.start(guarded.worker, url)
    async with app(agents=["desk"], worker=False) as web:
        call = await paused(web, session_id="refund")
        await web.approve("refund", call.tool_call_id, arguments={"amount": 50})
        assert await doomed.exited() == -signal.SIGKILL
        await replicas.start(guarded.worker, url)
        assert (await web.result("refund")).text == "done refunded 50"
    assert replicas.ledger.count("refund") == replicas.ledger.count("refund", amount=50) >= 2


@pytest.mark.parametrize("child", ["local", "remote"])
async def test_a_grandchilds_call_is_edited_at_the_root(serve, web, lab_database_url, refund, paid, child):
    mid = obedient("mid", tools=[obedient("leaf", tools=[refund]).as_tool()])
    async with AsyncExitStack() as stack:
        if child == "local":
            helix = home = await serve(obedient("desk", tools=[mid.as_tool()]))
        else:
            home = await stack.enter_async_context(Helix(lab_database_url, agents=[mid]))
            address = await stack.enter_async_context(serving(home.asgi(allow_unauthenticated=True)))
            helix = await serve(obedient("desk", tools=[remote_agent("mid", address)]))
        call = await paused(helix, ask("mid", ask("leaf", REFUND)))
        assert call.editable == ["amount", "to"]
        for arguments in ({"order": 8}, {"amount": "lots"}):
            with pytest.raises(InvalidInputError):
                await edit(web, call, arguments)
        [again] = (await edit(web, call, {"amount": 55})).pending
        assert (again.tool_call_id, "multiple of ten" in again.edit_error, paid) == (
            call.tool_call_id,
            True,
            [],
        )
        assert ((await edit(web, again, {"amount": 50}, by="mia")).status, paid) == ("completed", [(7, 50)])

        [mid_id] = {
            one.sub_session_id
            for one in await all_chunks(helix, "s")
            if getattr(one, "sub_agent_type", "") == "mid"
        }
        [leaf] = await children(home, mid_id)
        record = (await tool_rows(home, leaf.session_id))[0].metadata["helixApproval"]
        assert (record["arguments"]["amount"], record["by"]) == (50, "mia" if child == "local" else None)


async def test_over_http_authorize_sees_the_edit_and_the_caller_is_its_editor(serve, refund, paid):
    helix = await serve(obedient("desk", tools=[refund]))
    routes = helix.asgi(
        authenticate=lambda request: "mia",
        authorize=lambda access: (access.arguments or {}).get("amount", 0) <= 900,
    )
    async with (
        serving(routes) as address,
        HelixClient(address) as client,
        httpx.AsyncClient(trust_env=False) as http,
    ):
        call = await paused(client)
        assert (call.editable, call.edit_schema["properties"]["amount"]["type"]) == (
            ["amount", "to"],
            "integer",
        )

        async def post(**answer):
            named = {"sessionId": "s", "toolCallId": call.tool_call_id}
            return (await http.post(f"{address}/submit-tool-result", json=named | answer)).status_code

        assert await post(approved=True, arguments={"amount": 9000}) == 403
        assert await post(approved=True, arguments={"order": 8}) == 400
        assert await post(approved=False, arguments={"amount": 50}) == 400
        assert await post(result=1, arguments={"amount": 50}) == 400
        with pytest.raises(InvalidInputError, match="multiple of ten"):
            await edit(client, call, {"amount": 55})
        await edit(client, call, {"amount": 50})
    assert (paid, (await tool_rows(helix, "s"))[0].metadata["helixApproval"]["by"]) == ([(7, 50)], "mia")


def test_a_blocking_caller_can_edit(url, refund, paid):
    with Helix(url, agents=[obedient("desk", tools=[refund])]).blocking() as helix:
        [call] = helix.run("desk", plan(REFUND), session_id="s").pending
        helix.approve("s", call.tool_call_id, arguments={"amount": 50})
        helix.result("s")
    assert paid == [(7, 50)]


@pytest.mark.parametrize("editable", ["amount", ["amuont"], [1], True])
def test_editable_must_list_arguments_of_the_tool(refund, editable):
    with pytest.raises(InvalidInputError, match="editable"):
        tool(refund, editable=editable)
