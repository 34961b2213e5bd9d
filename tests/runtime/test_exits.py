"""`sys.exit` in a task that user code began."""

import asyncio
import sys

import anyio
import pytest

from helix_dbos import Hooks, tool
from helix_dbos.runtime.exits import containing_exits
from tests.support.agents import agent_calling, tool_rows


async def leave():
    await asyncio.sleep(0)
    sys.exit(2)


async def gathered():
    await asyncio.gather(leave())


async def nested():
    await asyncio.create_task(gathered())


async def on_a_thread():
    await asyncio.gather(asyncio.to_thread(sys.exit, 2))


async def in_a_group():
    async with asyncio.TaskGroup() as group:
        group.create_task(leave())


async def in_an_anyio_group():
    async with anyio.create_task_group() as group:
        group.start_soon(anyio.sleep_forever)
        group.start_soon(leave)


async def test_an_exit_in_a_tools_task_fails_only_its_call(serve):
    tools = [tool(each) for each in (gathered, nested, on_a_thread, in_a_group, in_an_anyio_group)]
    helix = await serve(agent := agent_calling(*(each.name for each in tools), tools=tools))
    assert (await helix.run(agent, "go", session_id="s")).text == "done"
    errors = [row.tool_result.result["error"] for row in await tool_rows(helix, "s")]
    assert errors == ["TaskExitError: A task called sys.exit(2)."] * 5


async def test_an_exit_in_a_hooks_task_fails_only_its_run(serve):
    helix = await serve(agent := agent_calling(hooks=Hooks(before_model=lambda event: gathered())))
    assert "sys.exit(2)" in (await helix.run(agent, "go")).error.message


async def test_the_apps_own_tasks_are_left_alone_while_user_code_waits():
    waiting = asyncio.Event()

    async def wait():
        waiting.set()
        await asyncio.Event().wait()

    user = asyncio.create_task(containing_exits(wait()))
    await waiting.wait()
    assert asyncio.get_running_loop().get_task_factory() is None
    user.cancel()
    with pytest.raises(asyncio.CancelledError):
        await user


async def test_an_apps_task_factory_still_makes_the_tasks_of_user_code():
    made = []

    def factory(loop, coroutine, **options):
        made.append(coroutine.__name__)
        return asyncio.Task(coroutine, loop=loop, **options)

    async def work():
        return await asyncio.create_task(asyncio.sleep(0, "slept"))

    asyncio.get_running_loop().set_task_factory(factory)
    assert (await containing_exits(work()), made) == ("slept", ["sleep"])
    assert asyncio.get_running_loop().get_task_factory() is factory


@pytest.mark.filterwarnings("error")
async def test_a_task_of_user_code_can_be_named_shown_and_cancelled_before_it_begins():
    async def work():
        task = asyncio.create_task(leave(), name="leaving")
        assert "leaving" in repr(task) and "leave()" in repr(task)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert await containing_exits(work())
