"""`ctx.files`, the files that tools return, and attachments."""

import asyncio
import gc
import random
import weakref

import pytest

from helix_dbos import (
    Agent,
    File,
    FileInfo,
    Hooks,
    InvalidInputError,
    NotFoundError,
    ProviderError,
    StoreLimits,
    ToolContext,
    tool,
    trim_history,
)
from helix_dbos.messages import Text
from helix_dbos.models import ModelReply
from helix_dbos.store import files
from helix_dbos.testing import Call, Reply, ScriptedModel
from tests.support.agents import agent_calling, forget, history
from tests.support.scripts import error_of, obedient, plan, rows_of
from tests.support.waiting import eventually
from tests.support.windows import Windowed, long_lived

PICTURE = File(media_type="image/png", data=random.Random(0).randbytes(20_000), filename="a.png")
ODD_NAME = "../.. /rapport d'été\"; DROP.md"


async def put(ctx: ToolContext, name: str, text: str = "x", times: int = 1, fail: bool = False) -> None:
    """Write a file."""
    await ctx.files.put(name, text * times)
    if fail:
        raise ValueError("No.")


async def get(ctx: ToolContext, name: str) -> str:
    """Read a file."""
    return (await ctx.files.get(name)).data.decode()


async def delete(ctx: ToolContext, name: str) -> None:
    """Delete a file."""
    await ctx.files.delete(name)


def tidy(ctx: ToolContext) -> list:
    """Use every method from a thread."""
    ctx.files.put("b.bin", ctx.files.get("a.txt").data + b"\0")
    ctx.files.delete("a.txt")
    return [ctx.files.get("b.bin").data.hex(), *(file.name for file in ctx.files.list())]


async def show(mixed: bool = False) -> object:
    """Return a picture."""
    return ["Before", PICTURE, 7 if mixed else "after"]


def clerk(**options):
    return obedient(
        "clerk", tools=[put, get, delete, tidy, show, tool(put, name="book", transactional=True)], **options
    )


def blobs(sql):
    return sql("SELECT count(*) FROM helix.agent_blobs")[0][0]


async def test_files_are_written_read_and_listed_from_any_process(serve, web):
    helix = await serve(agent := clerk())
    *_, read = await rows_of(
        helix,
        agent,
        [("put", {"name": "a.txt"}), ("book", {"name": ODD_NAME, "text": "é"})],
        ("put", {"name": "a.txt", "text": "newer"}),
        ("get", {"name": "a.txt"}),
        session_id="s",
    )
    assert read.text == "newer"
    listed = [file async for file in (await web.files("s", limit=1)).all()]
    assert [file.name for file in listed] == [ODD_NAME, "a.txt"]
    assert listed[1] == FileInfo(name="a.txt", size=5, media_type="text/plain")
    assert (await web.file("s", ODD_NAME)).data == "é".encode()

    assert (await rows_of(helix, agent, ("tidy", {}), session_id="s"))[-1].tool_result.result == [
        b"newer\0".hex(),
        ODD_NAME,
        "b.bin",
    ]
    with pytest.raises(NotFoundError, match=r"no file named 'a\.txt'"):
        await web.file("s", "a.txt")
    with pytest.raises(NotFoundError, match="no session"):
        await web.file("other", "b.bin")
    with pytest.raises(InvalidInputError, match="name"):
        await web.file("s", "")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (("put", {"name": "a", "fail": True}), "No."),
        (("book", {"name": "a", "fail": True}), "No."),
        (("put", {"name": "a", "times": 10_000}), "over the 10000-byte limit"),
        (("put", {"name": "a\n"}), "control characters"),
        (("get", {"name": "a"}), "no file named 'a'"),
        (("delete", {"name": "a"}), "no file named 'a'"),
        (("show", {}), "too large to record"),
        (("show", {"mixed": True}), "may only list text"),
    ],
)
async def test_a_call_that_fails_stores_no_file(serve, sql, call, words):
    helix = await serve(agent := clerk(), limits=StoreLimits(max_message_bytes=10_000))
    [row] = await rows_of(helix, agent, call, session_id="s")
    assert words in error_of(row)[1]
    assert (await helix.files("s")).items == [] and blobs(sql) == 0


async def test_a_call_whose_state_is_refused_leaves_no_file(serve):
    async def hoard(ctx: ToolContext) -> None:
        """Write both."""
        ctx.files.put("a", "x")
        ctx.state["a"] = "x" * 2000

    helix = await serve(agent_calling("hoard", tools=[hoard]), limits=StoreLimits(max_state_bytes=1000))
    assert (await helix.run("agent", "Go", session_id="s")).status == "failed"
    assert (await helix.files("s")).items == []


async def test_a_fork_has_the_files_of_its_checkpoint_and_their_bytes_go_with_the_last_session(serve, sql):
    helix = await serve(agent := clerk())
    steps = [("put", {"name": "a", "text": "old"}), ("show", {}), ("put", {"name": "a", "text": "new"})]
    await rows_of(helix, agent, *steps, session_id="s")
    points = {point.message_count: point.id for point in await helix.checkpoints("s")}
    for count in (2, 6, 8):
        await helix.fork("s", points[count], new_session_id=f"at{count}")
    assert blobs(sql) == 3
    await helix.delete("s")
    assert (await helix.files("at2")).items == []
    assert [(await helix.file(fork, "a")).data for fork in ("at6", "at8")] == [b"old", b"new"]
    assert (await history(helix, "at6"))[4].files == [PICTURE]
    await asyncio.gather(helix.delete("at6"), helix.delete("at8"))
    assert blobs(sql) == 0


async def test_a_returned_file_reaches_the_model_and_the_hooks_with_its_bytes(serve, sql):
    heard = []
    helix = await serve(
        agent := clerk(hooks=Hooks(on_message=lambda event: heard.extend(event.message.files)))
    )
    [row] = await rows_of(helix, agent, ("show", {}))
    assert row.text == "Before\n[file: a.png, image/png]\nafter"
    assert row.files == agent.model.requests[-1].messages[-1].files == heard == [PICTURE]
    assert sql("SELECT max(length(body::text)) < 1000 FROM helix.agent_messages") == [(True,)]


async def test_a_model_that_refuses_a_returned_file_is_told_in_words(serve):
    def blind(messages):
        if any(message.files for message in messages):
            raise ProviderError("No images.", code="provider_rejected")
        return Reply(messages[-1].text) if messages[-1].role == "tool" else Reply(calls=[Call("show")])

    helix = await serve(Agent("agent", model=ScriptedModel(blind), tools=[show]))
    assert "'a.png' was left out" in (await helix.run("agent", "Go")).text


@pytest.mark.parametrize("history_function", [trim_history(max_messages=1), lambda messages: messages[-1:]])
async def test_an_attachment_is_stored_once_and_read_only_for_whoever_may_look_at_it(
    serve, sql, monkeypatch, history_function
):
    model = ScriptedModel(lambda messages: Reply("Seen."))
    helix = await serve(Agent("agent", model=model, history=history_function))
    await helix.run("agent", ["One", PICTURE], session_id="s")
    await (await helix.send("agent", ["Two", PICTURE], session_id="s")).result()
    assert [request.messages[0].files for request in model.requests] == [[PICTURE]] * 2
    assert blobs(sql) == 1 and sql("SELECT max(length(body::text)) < 1000 FROM helix.agent_messages") == [
        (True,)
    ]

    reads, read = [], files.read_bytes
    monkeypatch.setattr(files, "read_bytes", lambda *given: reads.append(given) or read(*given))
    forget(helix, "s")
    await helix.run("agent", "Three", session_id="s")
    assert len(reads) == (history_function.__class__.__name__ == "function")


@pytest.mark.parametrize("size", [0, 1, 2**17, 2**17 + 1, 3 * 2**17 - 1])
async def test_a_file_is_whole_wherever_its_slices_end(serve, size):
    helix = await serve(clerk())
    await helix.run("clerk", plan(("put", {"name": "a", "times": size})), session_id="s")
    assert (await helix.file("s", "a")).data == b"x" * size


async def test_a_finished_run_holds_no_bytes_for_the_garbage_collector_to_find(serve):
    class Glancing:
        async def stream(self, request):
            assert request.messages[0].files == [PICTURE]
            seen.append(weakref.ref(request.messages[0]))
            yield ModelReply([Text("Seen.")])

    seen = []
    helix = await serve(Agent("agent", model=Glancing()))
    gc.disable()
    try:
        (await helix.run("agent", ["Look", PICTURE])).raise_for_status()
        assert seen[0]() is None
    finally:
        gc.enable()


async def test_large_attachments_leave_the_request_before_it_is_too_heavy_and_a_page_ends_at_a_size(serve):
    model = Windowed(10**6)
    helix = await serve(long_lived(model))
    for number in range(6):
        photo = File(media_type="image/png", data=bytes([number]) * 5_000_001)
        await helix.run("agent", ["Look " * 50, photo], session_id="s")
        sent = [file for message in model.asked[-1] for file in message.files]
        assert sent[-1] == photo and len(sent) < 4
    page = await helix.messages("s")
    assert len(page.items) == 7 and len([message async for message in page.all()]) == 12


async def test_a_delete_that_found_nothing_leaves_what_a_parallel_call_puts(serve):
    async def tidy(ctx: ToolContext) -> None:
        """Delete the report, if there is one."""
        with pytest.raises(NotFoundError):
            await ctx.files.delete("report")
        looked.set()
        await eventually(is_written)

    async def is_written():
        return (await helix.files("s")).items

    async def write(ctx: ToolContext) -> None:
        """Write the report."""
        await looked.wait()
        await ctx.files.put("report", "Done.")

    looked = asyncio.Event()
    helix = await serve(agent := obedient("clerk", tools=[tidy, write]))
    rows = await rows_of(helix, agent, [("tidy", {}), ("write", {})], session_id="s")
    assert not any(row.tool_result.failed for row in rows)
    assert (await helix.file("s", "report")).data == b"Done."


async def test_a_refused_image_is_left_out_from_then_on_and_no_other_is(serve):
    async def shoot(data: str) -> File:
        """Take a picture."""
        return File(media_type="image/png", data=data.encode())

    def script(messages):
        sent.append([file.data for message in messages for file in message.files])
        if b"corrupt" in sent[-1]:
            raise ProviderError("Could not process the image.", code="provider_rejected")
        last = messages[-1]
        return Reply(calls=[Call("shoot", {"data": last.text})]) if last.role == "user" else Reply("Seen.")

    sent = []
    for data in ("first", "corrupt", "last"):
        helix = await serve(Agent("agent", model=ScriptedModel(script), tools=[shoot]))
        (await helix.run("agent", data, session_id="s")).raise_for_status()
    assert sum(b"corrupt" in files for files in sent) == 1
    assert sent[-1] == [b"first", b"last"]
