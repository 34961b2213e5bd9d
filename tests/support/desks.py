"""An agent to send mail to, which says what it was told and can be held in a tool or in a reply."""

import asyncio

from helix_dbos import Agent, tool
from helix_dbos.testing import Call, Reply, ScriptedModel
from tests.support.agents import history
from tests.support.waiting import eventually


def since_last_answer(messages):
    """What users have said since the agent last ended a turn."""
    ends = [n for n, message in enumerate(messages) if message.role == "assistant" and not message.calls]
    latest = messages[ends[-1] + 1 :] if ends else messages
    return [message.text for message in latest if message.role == "user"]


class Desk:
    """A last message of `work`, `pay`, `think` or `fail` does that. Anything else is answered `re: ...`."""

    def __init__(self, *tools, **options):
        self.began, self.gate = asyncio.Event(), asyncio.Event()
        self.worked = 0

        async def work() -> str:
            await self._hold()
            self.worked += 1
            return "worked"

        self.model = ScriptedModel(self._reply)
        paying = tool(lambda: "paid", name="pay", description="Pay.", requires_approval=True)
        self.agent = Agent("desk", model=self.model, tools=[work, paying, *tools], model_retries=0, **options)

    async def _hold(self):
        self.began.set()
        await self.gate.wait()

    async def _reply(self, messages):
        said = messages[-1].text if messages[-1].role == "user" else ""
        if said in (one.name for one in self.agent.tools):
            return Reply(calls=[Call(said)])
        if said in ("think", "fail"):
            await self._hold()
        if said == "fail":
            raise RuntimeError("The model is down.")
        return Reply("re: " + ", ".join(since_last_answer(messages)))

    async def busy(self, helix, doing="work", session_id="s"):
        """Start a run, and wait until it is held."""
        run = await helix.start("desk", doing, session_id=session_id)
        await self.began.wait()
        return run


async def said(helix, session_id="s"):
    """The history's text, without the calls, their results and what the runtime wrote."""
    messages = await history(helix, session_id)
    return [m.text for m in messages if m.role != "tool" and m.text and not m.metadata.get("helixHidden")]


async def waiting(helix, session_id="s"):
    return [mail.text for mail in await helix.mailbox(session_id, limit=1000)]


async def settled(helix, session_id="s"):
    """Wait until a session has completed with nothing due, and return what was said in it."""

    async def quiet():
        due = [mail for mail in await helix.mailbox(session_id) if mail.at is None]
        return not due and (await helix.session(session_id)).status == "completed"

    await eventually(quiet)
    return await said(helix, session_id)
