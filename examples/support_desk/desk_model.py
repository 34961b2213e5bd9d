"""A scripted model, so that the desk runs offline. Each reply quotes the messages that it answers."""

import re
from itertools import takewhile

from helix_dbos import Message
from helix_dbos.testing import Call, Reply, ScriptedModel


def is_answer(message: Message) -> bool:
    return message.role == "assistant" and not message.calls


def script(messages: list[Message]) -> Reply:
    turn = list(takewhile(lambda message: not is_answer(message), reversed(messages)))[::-1]
    written = [message.text.split("] ", 1)[-1] for message in turn if message.author]
    done = [message.text for message in turn if message.role == "tool"]
    # A timer that falls due before its own turn has ended, as it may in an outage, joins that turn.
    asking = ["Is all well now?" for message in turn if message.text.startswith("Nobody has written")]
    if not written:
        return Reply(" ".join(asking))
    if not done and (order := re.search(r"refund order (\d+)", " ".join(written))):
        return Reply(calls=[Call("refund", {"order": int(order[1])})])
    if not done and "later" in " ".join(written):
        return Reply(calls=[Call("follow_up", {"seconds": 1})])
    return Reply(" ".join([*(f"Re «{text}»" for text in written), *(done or ["Noted."]), *asking]))


scripted = ScriptedModel(script)
