"""One entry in a table is all that a route needs, to be parsed, served and described."""

from typing import Annotated

import httpx
import pytest
from pydantic import Field
from starlette.routing import Router

from helix_dbos.server.gate import Caller, Gate
from helix_dbos.server.openapi import describe
from helix_dbos.server.parsing import HEADER, CountText
from helix_dbos.server.requests import SessionRequest
from helix_dbos.server.responses import EventStream, NoContent
from helix_dbos.server.routing import Route, served
from helix_dbos.wire.model import Body, Omittable
from tests.server.routes import refusal


class LabelRequest(SessionRequest):
    shelf: CountText
    label_text: str
    sender: Annotated[str | None, HEADER, Field(alias="X-Sender")] = None


class LabelBody(Body):
    label_text: str
    shelf: int
    sent_by: Omittable[str] = None


async def add_label(caller: Caller, request: LabelRequest) -> LabelBody:
    """Label a session.

    This line is for maintainers.
    """
    return LabelBody(label_text=request.label_text, shelf=request.shelf, sent_by=request.sender)


LABEL = Route("POST", "/shelves/{shelf}/label", add_label)
GOOD = {"sessionId": "s", "labelText": "red"}


@pytest.fixture
async def http():
    gate = Gate(
        service=None,
        catalog=None,
        authenticate=None,
        authorize=None,
        chat_agent=None,
        on_pending="cancel",
        allow_state=False,
        allow_file_urls=False,
        max_body_bytes=1000,
        max_metadata_bytes=0,
        heartbeat=1,
    )
    transport = httpx.ASGITransport(Router(served(gate, [LABEL])))
    async with httpx.AsyncClient(transport=transport, base_url="http://app") as http:
        yield http


async def test_a_request_is_read_from_its_path_its_headers_and_its_body(http):
    response = await http.post("/shelves/3/label", json=GOOD, headers={"x-sender": "ann"})
    assert response.json() == {"labelText": "red", "shelf": 3, "sentBy": "ann"}
    assert response.headers["x-session-id"] == "s"


async def test_a_field_is_read_only_from_its_own_place_and_under_its_own_name(http):
    elsewhere = {"shelf": "9", "X-Sender": "eve", "sender": "eve", "label_text": "blue"}
    response = await http.post("/shelves/3/label?labelText=blue", json=GOOD | elsewhere)
    assert response.json() == {"labelText": "red", "shelf": 3}


@pytest.mark.parametrize("body", [{"sessionId": "s"}, GOOD | {"labelText": 7}])
async def test_a_refusal_names_the_field_and_the_session(http, body):
    response = await http.post("/shelves/3/label", json=body)
    assert refusal(response, "s") == (400, "validation_error")
    assert response.json()["error"] == "labelText must be text."


def test_a_route_is_described_by_its_handler_and_its_models():
    document = describe([LABEL])
    operation = document["paths"]["/shelves/{shelf}/label"]["post"]
    assert (operation["operationId"], operation["summary"]) == ("addLabel", "Label a session.")
    assert operation["parameters"] == [
        {"name": "shelf", "in": "path", "schema": {"type": "integer", "minimum": 0}, "required": True},
        {"name": "X-Sender", "in": "header", "schema": {"type": "string"}, "required": False},
    ]
    body = operation["requestBody"]["content"]["application/json"]["schema"]
    assert list(body["properties"]) == body["required"] == ["sessionId", "labelText"]
    answer = operation["responses"]["200"]["content"]["application/json"]["schema"]
    assert answer == {"$ref": "#/components/schemas/Label"}
    assert document["components"]["schemas"]["Label"] == {
        "type": "object",
        "properties": {
            "labelText": {"type": "string"},
            "shelf": {"type": "integer"},
            "sentBy": {"type": "string"},
        },
        "required": ["labelText", "shelf"],
    }


def test_a_stream_and_an_empty_answer_are_described():
    async def watch(caller: Caller, request: SessionRequest) -> EventStream | NoContent:
        return NoContent()

    operation = describe([Route("GET", "/watch", watch)])["paths"]["/watch"]["get"]
    assert "requestBody" not in operation and operation["parameters"][0]["in"] == "query"
    assert operation["responses"]["200"]["content"] == {"text/event-stream": {}}
    assert "content" not in operation["responses"]["204"]


def test_two_models_cannot_be_described_under_one_name():
    class Label(Body):
        colour: str

    async def other(caller: Caller, request: SessionRequest) -> Label:
        return Label(colour="red")

    with pytest.raises(TypeError, match="named Label"):
        describe([LABEL, Route("GET", "/other", other)])
