import dataclasses
import pickle

import pytest

from helix_dbos import Agent, Helix, InvalidInputError
from helix_dbos.testing import Reply, ScriptedModel

AGENT = Agent("agent", model=ScriptedModel(lambda messages: Reply("ok")))


async def test_a_page_walks_on_with_its_filters_and_is_still_plain_data(serve):
    helix = await serve(AGENT)
    for number in range(6):
        await helix.run(AGENT, "Hi", session_id=f"s{number}", user_id=f"u{number % 2}")
    page = await helix.sessions(user_id="u1", limit=1)
    assert [session.session_id async for session in page.all()] == ["s5", "s3", "s1"]
    assert dataclasses.asdict(page).keys() == {"items", "next_cursor"}
    with pytest.raises(InvalidInputError, match="async for"):
        list(page.all())
    copied = pickle.loads(pickle.dumps(page))
    assert copied == page
    with pytest.raises(InvalidInputError, match="next_cursor"):
        list(copied.all())


def test_a_blocking_verbs_page_is_walked_with_for(url):
    with Helix(url, agents=[AGENT]).blocking() as helix:
        for text in "ab":
            helix.run(AGENT, text, session_id="s")
        assert [message.text for message in helix.messages("s", limit=1).all()] == ["a", "ok", "b", "ok"]
