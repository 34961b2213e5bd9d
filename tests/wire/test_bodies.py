from dataclasses import replace

import pytest

from helix_dbos import ProviderError
from helix_dbos.messages import Text
from helix_dbos.values.json import dumps, loads
from helix_dbos.wire.bodies import SnapshotBody
from tests.session.test_turns import call, reply, result, snapshot, user, waiting

PAUSED = snapshot(
    user("go"),
    reply(Text("On it."), call("a"), call("b")),
    status="paused",
    pending=[replace(waiting("b", "client"), result_schema={"type": "string"})],
    staged=[result("a", None)],
)


def sent(found, *, full=True):
    return loads(dumps(SnapshotBody.of(found, full=full)))


@pytest.mark.parametrize("output", [None, 0, False, "", {"none": None}])
def test_a_full_snapshot_reads_back_equal(output):
    found = replace(PAUSED, output=output)
    assert SnapshotBody.model_validate(sent(found)).read() == found


def test_optional_keys_are_left_out_and_times_keep_their_offset():
    short = sent(PAUSED, full=False)
    assert list(short) == ["sessionId", "status", "runId", "pending", "messages", "state", "streamSequence"]
    assert list(short["pending"][0]) == ["toolCallId", "toolName", "arguments", "kind"]
    assert sent(PAUSED)["pending"][0]["createdAt"] == "2026-01-01T00:00:00+00:00"


def test_what_a_newer_server_adds_does_not_stop_a_reader():
    body = sent(PAUSED) | {"status": "sleeping", "tenantId": "t"}
    body["pending"][0]["kind"] = "signal"
    read = SnapshotBody.model_validate(body).read()
    assert (read.status, read.pending[0].kind) == ("sleeping", "signal")


def test_an_error_is_read_from_as_much_detail_as_was_sent():
    body = sent(replace(PAUSED, error=ProviderError("No.")))
    del body["errorDetail"]["category"]
    error = SnapshotBody.model_validate(body).read().error
    assert (type(error), error.message) == (ProviderError, "No.")
