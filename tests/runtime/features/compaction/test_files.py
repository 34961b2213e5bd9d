"""A file is not lost on the model because the session is compacted."""

from helix_dbos import Compaction, File
from helix_dbos.testing import Call, Reply
from tests.support.agents import tool_rows
from tests.support.scripts import obedient, rows_of
from tests.support.windows import Windowed, long_lived, said, topics_in

ROWS = "".join(f"TEA{number},{number}\n" for number in range(5000))
STOCK = File(media_type="text/csv", data=f"#first\n{ROWS}#last\n".encode(), filename="stock.csv")
PICTURE = File(media_type="image/png", data=b"PNG bytes")


async def test_an_attached_text_that_is_too_large_is_summarised_whole_and_its_question_stays(serve):
    helix = await serve(long_lived(model := Windowed(4000)))
    (await helix.run("agent", [STOCK, "How many TEA7?"])).raise_for_status()
    summary, task = model.asked[-1]
    assert topics_in([summary]) == ["first", "last"]
    assert task.text.startswith("How many TEA7?") and "TEA7,7" in task.text


async def test_a_summary_takes_in_a_small_text_file(serve):
    helix = await serve(long_lived(model := Windowed(8000)))
    note = File(media_type="text/plain", data=b"#oolong")
    for message in ([note, said("tea")], said("milk"), said("sugar")):
        await helix.run("agent", message, session_id="s")
    assert await helix.compact("s")
    assert "oolong" in topics_in(model.summarised[0])


async def test_a_tools_large_text_file_is_given_by_reference(serve):
    async def export() -> list[str | File]:
        """Export the stock."""
        return ["Here it is.", STOCK, PICTURE]

    helix = await serve(
        agent := obedient("clerk", tools=[export], compaction=Compaction(max_result_tokens=500))
    )
    search, page = ({"handle": "call_0_0", **more} for more in ({"pattern": "TEA4321,"}, {}))
    steps = ("export", {}), ("read_result", search), ("read_result", page)
    exported, found, first_page = await rows_of(helix, agent, *steps)
    shown = agent.model.requests[1].messages[-1]
    assert "TEA7,7" in shown.text and "read_result" in shown.text and len(shown.text) < 1000
    assert shown.files == first_page.files == [PICTURE]
    assert "TEA4321,4321" in found.text and "TEA7,7" in first_page.text
    assert exported.files == [STOCK, PICTURE] and "TEA" not in exported.text


async def test_of_new_results_that_do_not_fit_together_the_first_are_cleared_and_can_be_read(serve):
    async def shoot(number: int) -> File:
        """Take a picture."""
        return File(media_type="image/png", data=b"%d" % number)

    def script(messages):
        if messages[-1].role == "user":
            return Reply(calls=[Call("shoot", {"number": number}, id=f"shot{number}") for number in range(4)])
        if messages[-1].tool_result.tool_name == "shoot":
            return Reply(calls=[Call("read_result", {"handle": "shot0"})])
        return Reply("done")

    model = Windowed(9000, script=script)
    helix = await serve(long_lived(model, tools=[shoot], compaction={"at_tokens": 2500}))
    (await helix.run("agent", "Go", session_id="s")).raise_for_status()
    results = [message for message in model.asked[1] if message.role == "tool"]
    assert [[file.data for file in result.files] for result in results] == [[], [], [b"2"], [b"3"]]
    assert 'handle "shot0"' in results[0].text
    assert model.asked[2][-1].files[0].data == b"0"
    assert all(row.files for row in await tool_rows(helix, "s"))


async def test_pictures_that_the_user_has_just_sent_are_not_dropped_to_fit(serve):
    helix = await serve(long_lived(model := Windowed(4000)))
    result = await helix.run("agent", ["What are these?", *[PICTURE] * 5], session_id="s")
    assert (result.status, result.error.code, model.asked) == ("failed", "provider_context_exceeded", [])
    assert (await helix.run("agent", "Never mind.", session_id="s")).text == "done"
