"""The model of the chaos run, which writes down each request that it begins and each that it bills.

In "c7.2 lookup clerk", `c7.2` makes the message unique, and the other words are the first reply's calls.
The first release imports this file too, so it names nothing newer until that is used.
"""

import asyncio
import hashlib
import os
import random
import re
import time
from dataclasses import dataclass

from helix_dbos import File, ProviderError, Usage
from helix_dbos.messages import HIDDEN
from helix_dbos.testing import Call, Reply, ScriptedModel
from tests.support.replicas import ledger

OUTPUT_TOKENS = 100
"""Every reply is billed for as many, so that a budget can be checked exactly."""
TOKENS_OF_TOOLS = 1000
OF_FIRST_RELEASE = "first-release"
SUMMARY = re.compile(r"Summary-\w+")
_CHILD_TOOLS = {"clerk": ["lookup", "notify", "charge", "mail"], "spawn": ["lookup", "notify", "charge"]}


def file_named(name):
    """A file whose bytes follow from its name, so that anyone can tell whether it is whole."""
    data = hashlib.shake_128(name.encode()).hexdigest(100).encode()
    return File(media_type="text/plain", data=data, filename=name)


@dataclass(frozen=True, kw_only=True)
class Provider:
    """After results, it calls more of `tools` with the chance `goes_on`. A stream `breaks` with that chance."""

    tools: list[str]
    companion: str = ""
    pace: float = 0
    goes_on: float = 0
    breaks: float = 0

    def unbilled(self):
        """For the first release, which keeps no ledger."""

        async def script(messages):
            yield f"{OF_FIRST_RELEASE} "
            async for word in self._words():
                yield word
            yield Reply(calls=self._calls(messages))

        return ScriptedModel(script)

    def billed(self, ctx):
        """An agent's `model` function. The model also writes the summaries."""
        facts = {"user": ctx.user_id, "session": ctx.session_id}

        async def script(messages):
            ledger().append("began", at=time.time(), **facts)
            for file in (file for message in messages for file in message.files):
                if file.data != file_named(file.filename).data:
                    ledger().append("torn", name=file.filename, **facts)
            if "</transcript>" in messages[-1].text:
                summary = f"Summary-{os.urandom(4).hex()}"
                earlier = SUMMARY.findall(messages[-1].text)
                ledger().append("summarised", summary=summary, earlier=earlier, **facts)
                yield Reply(summary, usage=_bill(messages, facts))
                return
            async for word in self._words():
                yield word
            if random.random() < self.breaks:
                raise ProviderError("The stream broke.", code="provider_unavailable")
            yield Reply(calls=self._calls(messages), usage=_bill(messages, facts))

        return ScriptedModel(script)

    async def _words(self):
        for _ in range(3):  # No two attempts say the same, so a delta that outlives its attempt shows.
            yield f"{os.urandom(20).hex()} "
            await asyncio.sleep(random.uniform(0, self.pace / 3))

    def _calls(self, messages):
        said = [each for each in messages if HIDDEN not in each.metadata]
        if said and said[-1].role == "user":
            names = said[-1].text.split()[1:]
        else:
            names = (
                random.choices(self.tools, k=random.randint(1, 2)) if random.random() < self.goes_on else []
            )
        return [call for name in names for call in self._calls_for(name)]

    def _calls_for(self, name):
        if name not in _CHILD_TOOLS:
            return [Call(name)]
        tag = f"task-{os.urandom(4).hex()}"
        message = f"{tag} {random.choice(_CHILD_TOOLS[name] if self.goes_on else ['charge'])}"
        if name == "clerk":
            return [Call("clerk", {"message": message})]
        spawn = Call("spawn_companion", {"agent": self.companion, "name": tag, "message": message})
        return (
            [spawn, Call("wait_for_companion", {"name": tag})] if random.random() < self.goes_on else [spawn]
        )


def _bill(messages, facts):
    """The count of reasoning tokens is random, and with the input's tells one bill from another."""
    sent = TOKENS_OF_TOOLS + sum(len(repr(part)) for message in messages for part in message.parts) // 4
    usage = Usage(1, sent, OUTPUT_TOKENS, reasoning_tokens=random.randrange(OUTPUT_TOKENS))
    ledger().append("billed", tokens=[usage.input_tokens, usage.reasoning_tokens], **facts)
    return usage
