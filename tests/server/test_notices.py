"""What a client sees of the notices that tell a parent how its companions ended."""

from helix_dbos import Agent, Helix, ProviderError
from helix_dbos.testing import Call, Reply, ScriptedModel
from tests.server.desk import LEAK, SECRETS, authenticate, site_of

REPORT = "Sub-agent 'good' failed to find fault with https://example.com/a/b. " * 100


def work(messages):
    if messages[-1].text == "bad":
        raise ProviderError(LEAK, code="provider_rejected")
    return Reply(REPORT)


async def test_a_companions_failure_is_scrubbed_and_its_result_is_sent_whole(helix_database_url):
    names = ("bad", "good")
    steps = [
        Reply(calls=[Call("spawn_companion", {"agent": "aide", "name": n, "message": n}) for n in names]),
        Reply(calls=[Call("wait_for_companion", {"name": name}) for name in names]),
        Reply("Done."),
    ]
    boss = Agent("boss", model=ScriptedModel(steps), companions=[Agent("aide", model=ScriptedModel(work))])
    async with Helix(helix_database_url, agents=[boss]) as helix:
        async with site_of(helix.asgi(authenticate=authenticate)) as site:
            await site.client.run(boss, "Go", session_id="s")
            sent = [(await site.client.messages("s")).items, (await site.client.snapshot("s")).messages]
        assert any(LEAK in message.text for message in await helix.messages("s"))
    for messages in sent:
        notices = {message.metadata.get("helixCompanion"): message.text for message in messages}
        assert notices["bad"].startswith("Sub-agent 'bad' failed (provider_rejected): ")
        assert not any(secret in notices["bad"] for secret in SECRETS)
        assert notices["good"].endswith(REPORT)
