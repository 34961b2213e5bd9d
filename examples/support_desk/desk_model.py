"""A scripted model, so that the desk runs offline. Each reply quotes the messages that it answers."""

import re
from dataclasses import replace
from itertools import takewhile

from helix_dbos import Message, Usage
from helix_dbos.messages import ToolResult
from helix_dbos.testing import Call, Reply, ScriptedModel

USAGE = Usage(input_tokens=400, output_tokens=200)


def is_answer(message: Message) -> bool:
    return message.role == "assistant" and not message.calls


def script(messages: list[Message]) -> Reply:
    turn = list(takewhile(lambda message: not is_answer(message), reversed(messages)))[::-1]
    written = [message.text.split("] ", 1)[-1] for message in turn if message.author]
    results = [part for message in turn for part in message.parts if isinstance(part, ToolResult)]
    done = [str(part.result) for part in results if part.tool_name != "transfer_to_billing"]
    # A timer that falls due before its own turn has ended, as it may in an outage, joins that turn.
    asking = ["Is all well now?" for message in turn if message.text.startswith("Nobody has written")]
    if not written:
        return Reply(" ".join(asking))
    if not done and (order := re.search(r"refund order (\d+)", " ".join(written))):
        if not any("helixHandoff" in message.metadata for message in messages):
            return Reply(calls=[Call("transfer_to_billing")])
        return Reply(calls=[Call("refund", {"order": int(order[1]), "dollars": 40})])
    if not done and "later" in " ".join(written):
        return Reply(calls=[Call("follow_up", {"seconds": 1})])
    return Reply(" ".join([*(f"Re «{text}»" for text in written), *(done or ["Noted."]), *asking]))


def scripted(name: str) -> ScriptedModel:
    return ScriptedModel(lambda messages: replace(script(messages), usage=USAGE), name=name)
