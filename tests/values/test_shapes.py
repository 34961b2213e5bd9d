"""Arguments that a model wrote as JSON text inside its JSON."""

import json
from typing import Any

import pytest
from pydantic import BaseModel

from helix_dbos.values.shapes import Shape


class Owner(BaseModel):
    teams: list[str]


class Ticket(BaseModel):
    labels: list[str] = []
    owner: Owner | None = None
    watchers: list[Owner] = []
    title: str = ""
    query: str | list[str] = ""
    anything: Any = None


TICKET = Shape(Ticket, "The ticket")
AS_TYPE_AND_SCHEMA = pytest.mark.parametrize(
    "shape", [TICKET, Shape(TICKET.schema, "The ticket")], ids=["type", "schema"]
)
OWNER = {"teams": ["a"]}


@AS_TYPE_AND_SCHEMA
@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ({"labels": '["red", "new"]'}, {"labels": ["red", "new"]}),
        ({"labels": json.dumps('["red"]')}, {"labels": ["red"]}),
        ({"labels": '["1", "[]"]'}, {"labels": ["1", "[]"]}),
        ({"owner": json.dumps(OWNER)}, {"owner": OWNER}),
        ({"owner": "null"}, {"owner": None}),
        ({"owner": json.dumps({"teams": '["a"]'})}, {"owner": OWNER}),
        ({"watchers": [json.dumps(OWNER), OWNER]}, {"watchers": [OWNER, OWNER]}),
    ],
)
def test_json_text_is_decoded_where_the_text_itself_does_not_fit(shape, sent, meant):
    fitting = {"title": "[1]", "query": '["a"]', "anything": "{}"}
    assert shape.decoded(sent | fitting) == meant | fitting


@AS_TYPE_AND_SCHEMA
@pytest.mark.parametrize("labels", ["red", '["red"', "[1]", '{"a": 1}', "[" * 5000, '["\\ud800"]'], ids=len)
def test_text_that_does_not_fit_when_decoded_is_left_as_it_was_sent(shape, labels):
    assert shape.decoded({"labels": labels}) == {"labels": labels}
