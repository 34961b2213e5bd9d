"""A scripted model with a window, which counts tokens and refuses as a provider does, and writes summaries."""

import re

from helix_dbos import Agent, Compaction, ProviderError, Usage
from helix_dbos.messages import part_to_json
from helix_dbos.testing import Call, Reply, ScriptedModel
from helix_dbos.values.json import dumps

SUMMARY_USAGE = Usage(1, 1000, 7)


def tokens_of(messages):
    files = sum(len(message.files) for message in messages)
    texts = [part_to_json(part) for message in messages for part in message.parts if part.type != "file"]
    return len(dumps(texts)) // 4 + 1000 * files


def wants_summary(messages):
    return "<transcript>" in messages[0].text


def summary_of(messages):
    """It names each #topic that it was shown, so a test can tell which history it stands for."""
    topics = dict.fromkeys(re.findall(r"#\w+", messages[0].text))
    return Reply(" ".join(["SUMMARY", *topics]), usage=SUMMARY_USAGE)


def work(messages):
    """To "... fetch N" it calls `fetch` N times, one step each. It needs only the last exchange for that."""
    reply = next((message for message in reversed(messages) if message.role == "assistant"), None)
    if messages[-1].role == "tool" or (reply and reply.calls):
        left = reply.calls[0].arguments.get("left", 0)
    else:
        left = int(found[1]) if (found := re.search(r"fetch (\d+)$", messages[-1].text)) else 0
    return Reply(calls=[Call("fetch", {"left": left - 1})]) if left else Reply("done")


async def fetch(left: int) -> str:
    """Fetch a page."""
    return f"page {left} " + "word " * 200


class Windowed(ScriptedModel):
    """`asked` has the messages of each request for a reply that fitted, and `summarised` those for a summary."""

    def __init__(self, window, *, declared=True, script=work, summariser=summary_of):
        super().__init__(self._answer)
        self.window, self.script, self.summariser = window, script, summariser
        self.context_window = window if declared else None
        self.asked, self.summarised, self.refused = [], [], 0

    async def _answer(self, messages):
        if (tokens := tokens_of(messages)) > self.window:
            self.refused += 1
            raise ProviderError(f"{tokens} tokens are too many.", code="provider_context_exceeded")
        if wants_summary(messages):
            self.summarised.append(messages)
            reply = self.summariser(messages)
            return reply if isinstance(reply, Reply) else await reply
        self.asked.append(messages)
        reply = self.script(messages)
        return Reply(reply.text, reply.calls, usage=Usage(1, tokens, 5))


def long_lived(model, *, name="agent", tools=(fetch,), compaction=True, **options):
    compaction = Compaction(**compaction) if isinstance(compaction, dict) else compaction
    return Agent(name, model=model, tools=tools, compaction=compaction, max_steps=1000, **options)


def said(topic, tokens=300):
    return f"#{topic} " + "blah " * (tokens * 4 // 5)


def topics_in(messages):
    return list(dict.fromkeys(re.findall(r"#(\w+)", " ".join(message.text for message in messages))))
