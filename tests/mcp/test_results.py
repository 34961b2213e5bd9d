import base64
import json

import pytest

from helix_dbos import File, HelixError
from helix_dbos.mcp.results import result_of
from helix_dbos.values.shapes import Shape
from tests.mcp.servers import entry
from tests.support.scripts import error_of, obedient, rows_of

DATA = base64.b64encode(bytes(range(250)) * 4).decode()
IMAGE = {"type": "image", "data": DATA, "mimeType": "image/png"}
TOLD, LEFT_OUT = "[file: image/png]", "[image left out: image/png, 1,000 bytes]"
COUNT = {"type": "object", "properties": {"count": {"type": "integer"}}, "required": ["count"]}


def answer(*blocks, **fields):
    return {"content": [{"type": "text", "text": b} if isinstance(b, str) else b for b in blocks], **fields}


def value_of(*given):
    return result_of(*given).value


def blob(media_type, data=DATA):
    return {"type": "resource", "resource": {"uri": "file:///a", "mimeType": media_type, "blob": data}}


@pytest.mark.parametrize(
    ("texts", "structured", "expected"),
    [
        (['{\n "b": 2, "a": 1.0, "c": null}'], {"a": 1, "b": 2}, {"a": 1, "b": 2}),
        (["5"], {"result": 5}, 5),
        (["5"], {"result": "5"}, "5"),
        (["a", '{"b": true}'], {"result": ["a", {"b": True}]}, ["a", {"b": True}]),
        (["Dear Sir"], {"content": "Dear Sir"}, {"content": "Dear Sir"}),
        ([], {"result": None}, None),
        ([""], [1, 2], [1, 2]),
    ],
)
def test_text_that_repeats_the_structured_content_is_not_said_twice(texts, structured, expected):
    assert value_of(answer(*texts, structuredContent=structured), "t", None) == expected


def test_a_value_that_is_put_in_the_answer_itself_is_kept():
    assert value_of({"toolResult": [1], "isError": False, "_meta": {}}, "t", None) == {"toolResult": [1]}
    assert value_of({"resultType": "complete"}, "t", None) == ""


def test_text_and_structured_content_that_differ_are_both_kept():
    both = answer("Dear Sir", '{"lines": 1}', IMAGE, structuredContent={"lines": 1})
    assert value_of(both, "t", None) == {"content": f"Dear Sir\n{TOLD}", "structuredContent": {"lines": 1}}


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        (answer(IMAGE), TOLD),
        (
            answer({**IMAGE, "type": "audio", "mimeType": "audio/wav"}),
            "[file: audio/wav]",
        ),
        (answer({"type": "image", "data": DATA}), "[data left out: unknown type, 1,000 bytes]"),
        (
            answer({**IMAGE, "type": "video", "mimeType": "video/mp4"}),
            "[data left out: video/mp4, 1,000 bytes]",
        ),
        (answer(blob("application/pdf")), "[file: file:///a, application/pdf]"),
        (answer(blob("text/plain")), "[resource file:///a left out: text/plain, 1,000 bytes]"),
        (answer(f"data:image/png;base64,{DATA}"), "[data left out: image/png, 1,000 bytes]"),
        (answer(IMAGE, structuredContent={"content": [IMAGE]}), {"content": [TOLD]}),
        (answer(IMAGE, json.dumps({"png": DATA}), structuredContent={"png": DATA}), {"png": TOLD}),
        (answer(structuredContent={**IMAGE, "page": 2}), {**IMAGE, "data": LEFT_OUT, "page": 2}),
    ],
)
def test_binary_content_is_named_and_never_given_as_base64(sent, expected):
    assert value_of(sent, "t", None) == expected


@pytest.mark.parametrize(
    "value",
    [{"type": "image", "data": "chart"}, {"data": DATA}, {"page": f'<img src="data:;base64,{DATA}">'}],
)
def test_text_that_is_not_marked_as_binary_is_left_alone(value):
    assert value_of(answer(structuredContent=value), "t", None) == value


def test_a_resource_keeps_what_the_server_says_of_it():
    link = {"uri": "file:///q3", "name": "q3", "mimeType": "text/csv", "size": 0, "description": "Sales"}
    embedded = {"type": "resource", "resource": {"uri": "file:///b", "text": "Hello"}}
    sent = answer({"type": "resource_link", **link}, embedded, blob("text/csv", "YSxi"))
    assert value_of(sent, "t", None).splitlines() == [
        f"[resource link: {json.dumps(link, separators=(',', ':'))}]",
        '[resource: {"uri":"file:///b"}]',
        "Hello",
        '[resource: {"uri":"file:///a","mimeType":"text/csv"}]',
        "a,b",
    ]


@pytest.mark.parametrize(
    ("texts", "reason"),
    [
        ([], '{"why":"closed"}'),
        (['{"why": "closed"}'], '{"why":"closed"}'),
        (["No."], 'No.\n{"why":"closed"}'),
    ],
)
def test_an_error_keeps_its_structured_content(texts, reason):
    with pytest.raises(HelixError) as raised:
        value_of(answer(*texts, structuredContent={"why": "closed"}, isError=True), "t", None)
    assert raised.value.message == reason


def test_a_warning_about_the_output_schema_quotes_no_base64():
    value = value_of(answer(IMAGE, structuredContent={"count": DATA}), "t", Shape(COUNT, "It"))
    assert value["result"] == {"count": TOLD}
    assert DATA[:64] not in value["warning"]


@pytest.mark.parametrize("modern", [False, True], ids=["2025-11-25", "2026-07-28"])
async def test_a_call_that_ran_is_never_reported_as_one_that_did_not(app, odd, modern):
    odd.set(modern=modern)
    odd.offer("say", entry("count", outputSchema=COUNT))
    agent = obedient("buyer", tools=[odd.tools()])
    calls = [
        ("count", {"result": answer(structuredContent={"count": 3})}),
        ("count", {"result": answer(structuredContent={"count": "three"})}),
        ("count", {"result": answer("Three.")}),
        ("say", {"result": {"structuredContent": {"no": "content"}}}),
        ("say", {"result": answer("A chart:", {"type": "chart", "bars": [1]})}),
        ("say", {"escaped": r"half an emoji \ud83d"}),
        ("say", {"error": {"code": -32602, "message": "Bad date.", "data": {"field": "due"}}}),
    ]
    async with app(agents=[agent]) as helix:
        *ran, unreadable, refused = await rows_of(helix, agent, calls)
    assert not any(row.tool_result.failed for row in ran)
    right, wrong, missing, bare, novel = (row.tool_result.result for row in ran)
    assert right == {"count": 3}
    assert (wrong["result"], missing["result"]) == ({"count": "three"}, "Three.")
    assert wrong["warning"].startswith("The tool ran, but")
    assert "count: 'three' is not of type 'integer'" in wrong["warning"]
    assert "no structured content" in missing["warning"]
    assert (bare, novel) == ({"no": "content"}, 'A chart:\n{"type":"chart","bars":[1]}')
    assert "may have run" in error_of(unreadable)[1]
    assert 'Bad date. {"field":"due"}' in error_of(refused)[1]


def test_images_and_documents_become_files_unless_they_are_not_base64():
    sent = answer(IMAGE, blob("application/pdf", "UERG"), blob("text/plain", "SGk="), IMAGE | {"data": "a"})
    assert result_of(sent, "t", None).files == [
        File(media_type="image/png", data=base64.b64decode(DATA)),
        File(media_type="application/pdf", data=b"PDF", filename="file:///a"),
    ]
