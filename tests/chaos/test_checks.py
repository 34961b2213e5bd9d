"""Each check of the chaos run passes two undisturbed conversations, and objects once their records are damaged."""

import asyncio
import re
import shutil
from dataclasses import replace

import pytest

from helix_dbos import Helix, HelixError, RemoteEntryOutcomeUnknownError, TransportError
from helix_dbos.testing.databases import temporary_database
from tests.chaos import app
from tests.chaos.checks import audit_conversations, errors
from tests.chaos.checks.conversation import Conversation
from tests.chaos.provider import file_named
from tests.faults import workload
from tests.faults.audit import come_to_rest
from tests.support.replicas import LEDGER_VARIABLE, Ledger
from tests.support.sql import execute

THRIFTY = f"{app.THRIFTY}-t"
CLERK = "(SELECT key FROM helix.agent_sessions WHERE agent = 'full-clerk')"
NOTICES = "strpos(body::text, 'helixCompanion') > 0"
COPY_BILLS = """
    INSERT INTO helix.agent_ledger (id, agent, user_id, estimated, cost, input_tokens, reasoning_tokens)
    SELECT gen_random_uuid(), agent, user_id, {estimated}, cost, input_tokens, reasoning_tokens FROM helix.agent_ledger
"""


def rewrite(table, old, new, where="true"):
    return f"UPDATE helix.{table} SET body = regexp_replace(body::text, '{old}', '{new}')::json WHERE {where}"


DAMAGE_TO_ROWS = {
    "child: .* is still queued": "UPDATE helix.agent_sessions SET status = 'queued' WHERE companion IS NOT NULL",
    "child: .* succeeded with no child": f"DELETE FROM helix.agent_sessions WHERE key = {CLERK}",
    "child: .* children were given": rewrite("agent_messages", "task-", "other-", f"session = {CLERK}"),
    "child: .* did not end with": rewrite("agent_messages", "[0-9a-f]{40} ", "else", f"session = {CLERK}"),
    "effect: ": f"INSERT INTO effects SELECT id, 'again' FROM helix.agent_sessions WHERE key = {CLERK}",
    "notice: .* gave no notice": rewrite("agent_messages", "helixCompanion", "other", NOTICES),
    "notice: .* not what that companion ended with": rewrite("agent_messages", "[0-9a-f]{40} ", "", NOTICES),
    "notice: .* has 2 notices": f"""
        UPDATE helix.agent_messages SET body = (SELECT body FROM helix.agent_messages WHERE {NOTICES} LIMIT 1)
        WHERE {NOTICES}""",
    "summary: .* does not follow from": rewrite("agent_compactions", "Summary-", "Summary-0"),
    "summary: .* were written and 0 stored": "DELETE FROM helix.agent_compactions",
    "file: .* is not whole": "UPDATE helix.agent_blobs SET data = reverse(encode(data, 'escape'))::bytea",
    "file: .* are listed": "DELETE FROM helix.agent_files",
    "file: .* cannot be read": "UPDATE helix.agent_files SET digest = 'gone'",
    "ledger: .* more often than the provider billed": COPY_BILLS.format(estimated="false"),
    "ledger: .* 0 requests were cut off": COPY_BILLS.format(estimated="true"),
    "ledger: .* are not in it": "UPDATE helix.agent_ledger SET estimated = true",
    "ledger: .* the wrong price": "UPDATE helix.agent_ledger SET cost = cost / 2",
    "budget: .* was spent of": COPY_BILLS.format(estimated="false"),
    "budget: .* refused after only": "DELETE FROM helix.agent_ledger",
    "reservation: .* outlived its run": "UPDATE helix.agent_reservations SET settled = false",
    "result: .* were reported": "INSERT INTO reports SELECT session, run, status FROM reports",
    "untyped: .* told the model": rewrite("agent_messages", '"error":"', '"error":"psycopg: '),
}
DAMAGE_TO_NOTES = {
    "ledger: .* 1 requests were cut off": ("began", {}),
    "summary: .* summaries were written": ("summarised", {"summary": "Summary-again", "earlier": []}),
    "file: .* reached the model damaged": ("torn", {"name": "s.1"}),
    "result: .* under these keys": ("reported", {"run": "r", "status": "completed"}),
}


async def converse(url):
    async def say(told, message, *files):
        told.messages.append(message)
        return await helix.run("full", [message, *files], session_id=told.session_id, user_id=told.session_id)

    told, thrifty = (
        Conversation("s", reported=True, attachments=["s.1"]),
        Conversation(THRIFTY, reported=True),
    )
    async with app.build(url) as helix:
        await say(told, "s.1 clerk spawn spawn save unknown", file_named("s.1"))
        for child in await helix.sessions(parent_session_id="s"):
            await helix.result(child.session_id)
            told.ended_children.append(child.session_id)
        while not execute(url, "SELECT 1 FROM helix.agent_compactions WHERE base > 0 OFFSET 1"):
            told.last_message = f"s.{len(told.messages) + 1}"
            await say(told, told.last_message)
        while not (await say(thrifty, f"t.{len(thrifty.messages)}")).error:
            pass
        await say(told, "s.last")
        await come_to_rest(helix, told, thrifty)
    return [told, thrifty]


@pytest.fixture(scope="module")
def undisturbed(_helix_server_url, _helix_template_url, tmp_path_factory):
    ledger = Ledger(tmp_path_factory.mktemp("undisturbed") / "ledger")
    with temporary_database(_helix_server_url, copy_of=_helix_template_url) as url:
        workload.create_effects(url)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(LEDGER_VARIABLE, str(ledger.path))
            conversations = asyncio.run(converse(url))
        yield url, ledger, conversations


class Copy:
    def __init__(self, url, ledger, conversations):
        self.url, self.ledger, self.conversations = url, ledger, conversations

    async def problems(self):
        async with Helix(self.url, worker=False) as helix:
            return "\n".join(await audit_conversations(helix, self.url, self.ledger, self.conversations))


@pytest.fixture
def copy(undisturbed, _helix_server_url, tmp_path):
    url, ledger, conversations = undisturbed
    with temporary_database(_helix_server_url, copy_of=url) as copied:
        yield Copy(copied, Ledger(shutil.copy(ledger.path, tmp_path)), list(conversations))


async def test_undisturbed_conversations_pass(copy):
    assert await copy.problems() == ""


@pytest.mark.parametrize("objection", DAMAGE_TO_ROWS)
async def test_damaged_rows_are_noticed(copy, objection):
    execute(copy.url, DAMAGE_TO_ROWS[objection])
    assert re.search(objection, await copy.problems())


@pytest.mark.parametrize("objection", DAMAGE_TO_NOTES)
async def test_what_the_provider_or_the_app_saw_is_held_against_the_rows(copy, objection):
    event, facts = DAMAGE_TO_NOTES[objection]
    copy.ledger.append(
        event, user="s", session="s", key=copy.ledger.events("reported", session="s")[0]["key"], **facts
    )
    assert re.search(objection, await copy.problems())


async def test_a_lost_attachment_is_noticed(copy):
    copy.conversations[0] = replace(copy.conversations[0], attachments=["s.1", "s.2"])
    assert re.search("file: .* were given", await copy.problems())


def test_an_untyped_failure_is_noticed_however_it_is_wrapped():
    wrapped = RemoteEntryOutcomeUnknownError("Unknown.", session_id="s")
    assert not errors.is_untyped(wrapped) and not errors.is_untyped(TransportError("Away."))
    wrapped.__cause__ = HelixError("The server failed unexpectedly.")
    assert all(map(errors.is_untyped, [wrapped, wrapped.__cause__, OSError()]))


def test_a_fault_that_a_replica_logs_is_noticed():
    fault = "2030-01-01 10:00:00,000 ERROR helix_dbos.server: A request failed"
    assert errors.in_log(f"2030-01-01 10:00:00,000 WARNING helix_dbos: Taken over\n{fault}\nTraceback") == [
        fault
    ]
