import asyncio
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import pytest
from pydantic import BaseModel, Field

from helix_dbos import HelixError, InvalidInputError, SetupError, StoreLimits, client_tool
from helix_dbos.mcp import tools as mcp
from helix_dbos.mcp.tools import mcp_tools
from helix_dbos.testing import CuttingProxy
from helix_dbos.values.shapes import Shape
from tests.mcp.servers import KEY
from tests.support.scripts import error_of, obedient, plan, rows_of
from tests.support.waiting import eventually

ADD = ("add", {"a": 2, "b": 3})


def impatient(tools, seconds):
    """Shorten `connect_timeout` for a block only, since a server can be slow to start."""
    return patch.dict(vars(tools._server), connect_timeout=seconds)


def is_gone(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False


async def test_a_stdio_servers_tools_are_ordinary_tools(app, shop):
    tools = mcp_tools(shop.command, env={"SHOP": "north"}, prefix="s_", requires_approval=["add"])
    agent = obedient("buyer", tools=[tools])
    async with app(agents=[agent], limits=StoreLimits(max_message_bytes=5000)) as helix:
        offered = {tool.name: tool for tool in await tools.load()}
        [respelt] = [name for name in offered if name.startswith("s_stock_level_")]
        assert offered["s_add"].description == "Add two numbers."
        assert offered["s_add"].parameters["required"] == ["a", "b"]
        stock, twin, photo, refused, bulk, bad = await rows_of(
            helix,
            agent,
            [
                (respelt, {"item": "a\x00b"}),
                ("s_stock_level", {}),
                ("s_photo", {}),
                ("s_refuse", {}),
                ("s_bulk", {"size": 9000}),
                ("s_bulk", {"size": "big"}),
            ],
        )
        assert stock.tool_result.result == {"item": "a\x00b", "left": 3, "shop": "north"}
        assert twin.tool_result.result == "twin"
        assert photo.tool_result.result == "A photo:\n[file: image/png]" and len(photo.files[0].data) == 10
        assert "out of stock" in error_of(refused)[1]
        assert "too large to record" in error_of(bulk)[1]
        assert "was not run" in error_of(bad)[1]
        assert len(shop.pids("bulk")) == 1

        paused = await helix.run(agent, plan(("s_add", ADD[1])))
        assert shop.pids("add") == []
        await helix.approve(paused.session_id, paused.pending[0].tool_call_id)
        assert (await helix.result(paused.session_id)).text == "done 5"
    assert is_gone(shop.pids("add")[0])


async def test_a_pattern_that_python_cannot_compile_is_left_to_the_schemas_owner(app, shop):
    class Year(BaseModel):
        text: str = Field(pattern=r"^(?<year>\d{4})$")
        leap: bool

    ask_year = client_tool("year", description="Which?", input={"type": "object"}, output=Year)
    agent = obedient("buyer", tools=[mcp_tools(shop.command), ask_year])
    async with app(agents=[agent]) as helix:
        calls = [("greet", {"name": "Zoë"}), ("greet", {"name": "7"}), ("greet", {"name": "Z", "times": []})]
        greeted, refused, unsent = await rows_of(helix, agent, calls)
        assert greeted.tool_result.result == "Zoë"
        assert error_of(refused)[0] == "tool_failed"
        assert "was not run" in error_of(unsent)[1]

        [call] = (await helix.run(agent, plan(("year", {})), session_id="s")).pending
        with pytest.raises(InvalidInputError, match="leap"):
            await helix.submit_tool_result("s", call.tool_call_id, result={"text": "2024"})
        await helix.submit_tool_result("s", call.tool_call_id, result={"text": "2024", "leap": True})
        assert (await helix.result("s")).status == "completed"


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"not": {"pattern": r"\p{N}"}}, "a"),
        ({"oneOf": [{"pattern": r"\p{N}"}, {"pattern": r"\p{L}"}]}, "a"),
        ({"if": {"pattern": r"\p{N}"}, "then": False}, "a"),
        ({"patternProperties": {r"\p{L}": {}}, "additionalProperties": False}, {"a": 1}),
        ({"patternProperties": {r"\p{L}": {}}, "unevaluatedProperties": False}, {"a": 1}),
    ],
)
def test_a_pattern_that_is_skipped_never_causes_a_refusal(schema, value):
    assert Shape(schema, "The value").load(value) == value


async def test_a_server_that_two_helixes_share_is_ended_by_the_last_to_close(app, shop):
    agent = obedient("buyer", tools=[mcp_tools(shop.command)])
    async with app(agents=[agent]) as helix:
        async with app(agents=[agent]) as other:
            await rows_of(other, agent, ADD)
        await rows_of(helix, agent, ADD)
    first, second = shop.pids("add")
    assert first == second
    await eventually(lambda: is_gone(first))


async def test_a_killed_stdio_server_is_started_again_and_a_cut_call_is_not_repeated(app, shop):
    agent = obedient("buyer", tools=[mcp_tools(shop.command)])
    async with app(agents=[agent]) as helix:
        cut, after = await rows_of(helix, agent, ("die_once", {}), ADD)
        code, text = error_of(cut)
        assert code == "transport_mcp_outcome_unknown"
        assert "shop.py" in text
        assert len(shop.pids("die_once")) == 1
        assert after.tool_result.result == 5

        os.kill(shop.pids("add")[0], signal.SIGKILL)
        assert [row.tool_result.result for row in await rows_of(helix, agent, [ADD] * 4)] == [5] * 4
        assert len(set(shop.pids("add"))) == 2


async def test_an_idempotent_call_that_is_cut_is_sent_again(app, shop):
    agent = obedient("buyer", tools=[mcp_tools(shop.command, idempotent=["die_once"])])
    async with app(agents=[agent]) as helix:
        [row] = await rows_of(helix, agent, ("die_once", {}))
    assert row.tool_result.result == "survived"
    assert len(set(shop.pids("die_once"))) == 2


async def test_a_hung_server_is_replaced_though_each_call_gives_up_before_the_ping(app, shop):
    tools = mcp_tools(shop.command, timeout=1)
    agent = obedient("buyer", tools=[tools])
    async with app(agents=[agent]) as helix:

        async def adds():
            [row] = await rows_of(helix, agent, ADD)
            return not row.tool_result.failed

        await eventually(adds)
        hung = shop.pids("add")[0]
        os.kill(hung, signal.SIGSTOP)
        try:
            with impatient(tools, 2):
                code, text = error_of((await rows_of(helix, agent, ADD))[0])
            assert code == "transport_mcp_unreachable"
            assert "Nothing was called" in text
            await eventually(adds)
        finally:
            with suppress(ProcessLookupError):
                os.kill(hung, signal.SIGCONT)
        assert shop.pids("add")[-1] != hung
    assert is_gone(hung)


@pytest.mark.parametrize("env", [{}, {"LEGACY": "1"}], ids=["stateless", "with sessions"])
async def test_an_http_servers_tools_survive_its_restart(app, shop, env):
    shop.serve(**env)
    with CuttingProxy(shop.origin) as link:
        agent = obedient("buyer", tools=[mcp_tools(f"{link.url}/mcp", headers=KEY, name="shop")])
        async with app(agents=[agent]) as helix:
            first, large = await rows_of(helix, agent, ADD, ("bulk", {"size": 1_100_000}))
            assert (first.tool_result.result, len(large.tool_result.result)) == (5, 1_100_000)

            shop.serve(**env)
            [restarted] = await rows_of(helix, agent, ADD)
            assert restarted.tool_result.result == 5
            assert len(set(shop.pids("add"))) == 2

            link.refuse()
            link.cut_all()
            code, text = error_of((await rows_of(helix, agent, ADD))[0])
            assert code == "transport_mcp_unreachable"
            assert "MCP server 'shop'" in text
            link.restore()

            hanging = asyncio.create_task(rows_of(helix, agent, ("hang", {}), ADD))
            await eventually(lambda: shop.pids("hang"))
            link.cut_all()
            cut, after = await hanging
            assert error_of(cut)[0] == "transport_mcp_outcome_unknown"
            assert after.tool_result.result == 5
            assert (len(shop.pids("hang")), len(shop.pids("add"))) == (1, 3)


async def test_options_choose_tools_and_bound_calls(app, shop, monkeypatch):
    shop.serve()
    url = f"{shop.origin}/mcp"
    slow = obedient("slow", tools=[mcp_tools(url, headers=KEY, include=["hang"], timeout=1)])
    misspelt = obedient("misspelt", tools=[mcp_tools(url, headers=KEY, requires_approval=["ad"])])
    locked_out = obedient("locked", tools=[mcp_tools(url, headers={"Authorization": "Bearer wrong-key"})])
    async with app(agents=[slow, misspelt, locked_out]) as helix:
        assert "timed out" in error_of((await rows_of(helix, slow, ("hang", {})))[0])[1]
        assert "requires_approval names 'ad'" in (await helix.run(misspelt, plan())).error.message
        refusal = (await helix.run(locked_out, plan())).error
        assert "HTTP 401" in refusal.message
        assert "wrong-key" not in refusal.message
        assert not refusal.retryable

    wanted = {"add"}
    chosen = mcp_tools(url, headers=KEY, include=wanted.__contains__)
    assert [tool.name for tool in await chosen.load()] == ["add"]
    wanted.add("hang")
    assert len(await chosen.load()) == 1
    monkeypatch.setattr(mcp, "_RELIST_SECONDS", 0)
    assert len(await chosen.load()) == 2
    shop.kill()
    shop.socket.close()
    assert len(await chosen.load()) == 2
    await chosen.aclose()


async def test_an_unreachable_server_fails_the_run_by_name_and_without_its_credentials(app, shop):
    with CuttingProxy(shop.origin) as link:
        link.refuse()
        url = link.url.replace("//", "//me:s3cret-1@") + "/s3cret-2/mcp?key=s3cret-3"
        cases = {
            link.url: mcp_tools(url, headers={"X-Key": "s3cret-4"}, connect_timeout=0.5),
            "no-such-program": mcp_tools([shop.log.with_name("no-such-program"), "--key", "s3cret-5"]),
            Path(sys.executable).name: mcp_tools([sys.executable, "-c", "'s3cret-6'"], connect_timeout=0.5),
            shop.origin: mcp_tools(f"{shop.origin}/mcp", connect_timeout=0.2),
        }
        agents = [obedient(f"buyer{index}", tools=[tools]) for index, tools in enumerate(cases.values())]
        async with app(agents=agents) as helix:
            for agent, name in zip(agents, cases, strict=True):
                error = (await helix.run(agent, plan())).error
                assert error.code == "transport_mcp_unreachable"
                assert error.retryable is (name != "no-such-program")
                assert f"MCP server '{name}'" in error.message
                assert "s3cret" not in error.message + repr(agent.tools)


async def test_a_first_listing_outlasts_a_server_that_is_briefly_down(app, shop):
    shop.serve()
    with CuttingProxy(shop.origin) as link:
        outage = link.cut(b"POST", times=None)
        agent = obedient("buyer", tools=[mcp_tools(f"{link.url}/mcp", headers=KEY)])
        async with app(agents=[agent]) as helix:
            run = await helix.start(agent, plan(ADD))
            await outage.wait_async(3)
            outage.disarm()
            assert (await run.result()).text == "done 5"


async def test_a_server_that_never_answers_is_ended(tmp_path):
    script = "import os, sys, time; open(sys.argv[1], 'w').write(str(os.getpid())); time.sleep(100)"
    tools = mcp_tools([sys.executable, "-c", script, tmp_path / "pid"], connect_timeout=1)
    with pytest.raises(HelixError, match="did not answer in 1 s"):
        await tools.load()
    await tools.aclose()
    assert not (tmp_path / "pid").exists() or is_gone(int((tmp_path / "pid").read_text()))


@pytest.mark.parametrize(
    ("server", "options", "complaint"),
    [
        ("python server.py", {}, "a command is given as a list"),
        ([], {}, "a list of a command"),
        (["server"], {"headers": {"a": "b"}}, "headers with a URL"),
        (["server"], {"env": {"PORT": 1}}, "must be text"),
        (["server"], {"requires_approval": "add"}, "list of tool names"),
        (["server"], {"prefix": "a b"}, "prefix"),
        (["server"], {"instructions": "Be brief."}, "True or False"),
        (["server"], {"timeout": 0}, "timeout"),
        ("http://shop.invalid", {"headers": {"X-Key": "s3cret\n"}}, "Header 'X-Key'"),
    ],
)
def test_a_bad_definition_is_refused(server, options, complaint):
    with pytest.raises(InvalidInputError, match=complaint) as raised:
        mcp_tools(server, **options)
    assert "s3cret" not in raised.value.message


def test_without_the_package_the_error_names_the_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(SetupError, match=r"pip install 'mcp>="):
        mcp_tools(["server"])
