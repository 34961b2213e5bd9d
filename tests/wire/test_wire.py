import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import helix_dbos as h
from helix_dbos.errors import OUTCOME_UNKNOWN_HINT
from helix_dbos.messages import ToolCall
from helix_dbos.session import outcomes, stream
from helix_dbos.values.json import dumps
from helix_dbos.wire.bodies import MessageBody
from helix_dbos.wire.events import decode_frame, encode_batch, encode_frame
from helix_dbos.wire.failures import error_of, failure_of
from helix_dbos.wire.frames import Fail, StoredChunks, frames_in
from helix_dbos.wire.headers import from_header, to_header
from helix_dbos.wire.scrubbing import scrub
from helix_dbos.wire.sse import HEARTBEAT, Event, EventDecoder, encode_event
from tests.wire.samples import FRAMES, decode_in_pieces, decode_whole

BOM = "\ufeff".encode()
TOKENS = [b"\r", b"\n", b"\r\n", b"\n\n", b"data", b"data:", b"event: ", b"id:", b":", b" ", b"x", b"\x00"]
TOKENS += [BOM, "é".encode(), "😀".encode(), "\u2028".encode(), b"\xf0\x9f", b"\xff"]
seeded = settings(max_examples=200, derandomize=True, deadline=None, database=None)
cut_points = st.lists(st.integers(0, 2000), max_size=30)


def comparable(frame):
    return (frame.error.to_json(), frame.recoverable) if isinstance(frame, Fail) else frame


@seeded
@given(st.lists(st.sampled_from(TOKENS), max_size=40).map(b"".join), cut_points)
def test_any_bytes_split_anywhere_decode_as_the_standard_says(body, cuts):
    assert decode_in_pieces(body, [cut % (len(body) + 1) for cut in cuts]) == decode_whole(body)
    assert decode_in_pieces(body, range(len(body))) == decode_whole(body)


@seeded
@given(st.sampled_from([b"\n", b"\r", b"\r\n"]), st.sampled_from([b"", BOM]), cut_points)
def test_frames_survive_any_line_ending_a_bom_and_any_split(line_end, start, cuts):
    body = start + HEARTBEAT.join(map(encode_frame, FRAMES)).replace(b"\n", line_end)
    frames = map(decode_frame, decode_in_pieces(body, cuts))
    assert list(map(comparable, frames)) == list(map(comparable, FRAMES))


@seeded
@given(st.lists(st.sampled_from("\r\n :dat\x00é")).map("".join))
def test_text_cannot_break_out_of_its_event(text):
    [event] = EventDecoder().feed(encode_event(text.encode()))
    assert event == Event(text.replace("\r\n", "\n").replace("\r", "\n"))


def test_an_event_that_the_body_ends_inside_is_not_given():
    assert EventDecoder().feed(b'event: end\ndata: {"status":"completed"}\n') == []


def test_a_rewind_is_its_own_event_with_its_sequence_as_id():
    expected = b'id: 2\nevent: rewound\ndata: {"agentId":"s","atStep":1,"atSequence":0}\n\n'
    assert encode_frame(FRAMES[1]) == expected


@pytest.mark.parametrize(
    ("frame", "name", "keys"),
    [
        (FRAMES[3], "truncated", {"floor", "errorDetail"}),
        (FRAMES[4], "fail", {"error", "errorDetail", "recoverable"}),
        (FRAMES[7], "end", {"status", "output", "state", "usage"}),
    ],
    ids=["truncated", "fail", "end"],
)
def test_a_terminal_frame_has_its_name_and_keys(frame, name, keys):
    [event] = EventDecoder().feed(encode_frame(frame))
    assert event.name == name and json.loads(event.data).keys() >= keys


def test_an_event_from_a_later_version_is_skipped():
    assert decode_frame(Event("anything", "progress")) is None


@pytest.mark.parametrize("name", ["chunk", "caught-up", "rewound", "truncated", "fail", "end"])
@pytest.mark.parametrize("data", ["{", "[]", "{}", "NaN"])
def test_a_damaged_frame_is_a_drop(name, data):
    with pytest.raises(h.StreamDropError, match=name):
        decode_frame(Event(data, name))


def test_a_remote_failure_of_any_shape_can_be_passed_on():
    data = '{"error":"x","errorDetail":{"code":"c"},"errorFields":{"type":"RemoteAgentFailedError","remoteDetail":[1]}}'
    assert b'"remoteDetail":[1]' in encode_frame(decode_frame(Event(data, "fail")))


@seeded
@given(st.lists(st.sampled_from("a %41é😀\u2028\r\n;"), min_size=1).map("".join))
def test_any_id_goes_through_a_header(text):
    assert all("!" <= char <= "~" for char in to_header(text))
    assert from_header(to_header(text)) == text


@pytest.mark.parametrize(
    ("error", "status", "once_committed"),
    [
        (h.InvalidInputError("m"), 400, 400),
        (h.CompletionUnsupportedError("m"), 400, 400),
        (h.CompletionUnsupportedError("m", code="framework_completion_schema_unsupported"), 400, 400),
        (h.NotFoundError("m"), 404, 404),
        (h.AgentAlreadyRunningError("m"), 409, 409),
        (h.StaleStateError("m"), 409, 409),
        (h.RunStartRejectedError("m"), 409, 409),
        (h.RunSupersededError("m"), 409, 409),
        (h.CommitStoppedError("m"), 409, 409),
        (h.HistoryIncompleteError("m"), 409, 409),
        (h.CorruptRowError("m"), 409, 409),
        (h.StaleStateError("m", retryable=True), 503, 409),
        (h.CommitNotAppliedError("m"), 503, 500),
        (h.CommitOutcomeUnknownError("m"), 500, 500),
        (h.SetupError("m"), 500, 500),
    ],
    ids=lambda value: getattr(value, "code", None),
)
def test_each_error_has_its_status_and_comes_back_as_itself(error, status, once_committed):
    failure = failure_of(error)
    assert (failure.status, failure_of(error, committed=True).status) == (status, once_committed)
    assert failure.body == {"error": error.message, "code": error.code}
    assert error_of(failure.status, failure.body, "s").to_json() == error.to_json()


def test_the_unknown_outcome_hint_outlives_the_cut():
    text = failure_of(h.CommitOutcomeUnknownError("x" * 1000), committed=True).body["error"]
    assert text.startswith(OUTCOME_UNKNOWN_HINT) and len(text) == 256


@pytest.mark.parametrize(
    "text",
    [
        "no route to postgresql+psycopg://app:hunter2@db/shop",
        "host=hunter2 user=hunter2 password='a hunter2' dbname=hunter2",
        'connection to server at "hunter2" (10.0.0.1), port 5432 failed for user "hunter2"',
        "PGPASSWORD=hunter2",
        '{"api_key": "hunter2"}',
        "Authorization: Bearer hunter2hunter2",
        "Incorrect API key provided: sk-hunter2hunter2",
        "failed [SQL: WITH x AS (hunter2)]\n[parameters: ('hunter2',)]",
        "syntax error\nLINE 1: hunter2",
        "in SELECT a,\n b FROM hunter2",
        "in select id, name from hunter2",
        "in update hunter2 set a = 1",
        "in DROP TABLE hunter2",
        "in DELETE FROM hunter2",
        "in select * from hunter2 and so on",
        "in select count(*) from hunter2 c",
        "in select a as b from hunter2 h join t on h.id = t.id",
        "in Select id from hunter2 where lower(name) like 'a%'",
        "in select id from hunter2 order by id",
        "in select id from hunter2 limit 10",
        "in delete from app.hunter2 where id in (1, 2)",
        "in delete from hunter2 where paid is null",
        "in insert into hunter2 values (1)",
        'in insert into "hunter2" (a, b) val',
        "in insert into hunter2 (a) select 1",
        "failed: delete from hunter2;",
        "Cannot run 'select pin from hunter2' now",
        "No such file: '/home/hunter2/app.py'",
        "No such file: C:\\Users\\hunter2\\app.py",
        "No such file: ~/hunter2/app.py",
    ],
)
def test_secrets_sql_and_paths_are_scrubbed(text):
    assert "hunter2" not in scrub(text)


@pytest.mark.parametrize(
    "text",
    [
        "A File needs a media_type such as 'image/png'.",
        "Session 'team/7/a' is waiting. Post to /resume, or select one from the list.",
        "The run used 1200 tokens: over the limit. Run: helix-dbos migrate",
        "Could not delete from cart: item 7 has already shipped.",
        "Could not delete from cart",
        "You cannot delete from a list where others have items.",
        "Please select one from list A or B.",
        "Please select red, green from stock or leave it blank.",
        "Please select one from list A, limit 1 per customer.",
        "Could not insert into slot (full).",
        "Could not update the set of items.",
    ],
)
def test_plain_advice_is_left_alone(text):
    assert scrub(text) == text


def test_a_tools_typed_failure_is_scrubbed_in_every_part_of_its_message():
    error = h.TransportError("No way in with password=hunter2")
    for raised in (error, h.RemoteAgentFailedError("billing", error.detail)):
        sent = MessageBody.of(outcomes.raised(ToolCall("c", "pay", {}), raised).message).model_dump()
        assert "hunter2" not in str(sent)
        assert sent["metadata"]["errorDetail"]["code"] == "transport_error"


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(st.sampled_from(["text_delta", "thinking", "child", "tool_end"]), st.text()), max_size=3
    ),
    st.text(),
)
def test_stored_chunks_are_sent_as_their_frames_would_be(said, name):
    def stored(kind, text):
        if kind == "child":
            return {"agentId": "c", "agentType": "clerk"} | stream.delta(1, text).body
        if kind == "tool_end":
            return stream.tool_end(
                1, outcomes.failed(ToolCall("c", "pay", {}), f"{text} password=hunter2").message
            ).body
        return stream.delta(1, text, reasoning=kind == "thinking").body

    lines = [dumps(stored(kind, text)).decode() for kind, text in said]
    batch = StoredChunks(7, lines, {"agentId": name, "agentType": "desk"})
    assert encode_batch(batch) == b"".join(map(encode_frame, frames_in(batch)))
