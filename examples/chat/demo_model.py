"""A stand-in for a model, so that the example runs with no key. It goes by words in the customer's message."""

import re

from helix_dbos import Message, ProviderError
from helix_dbos.testing import Call, Reply, ScriptedModel

HELP = (
    "I am a script, not a model, so I know only a few things. Ask me to refund order 1042, "
    "when it will arrive, for a return label, for a reminder, or about the returns policy."
)
POLICY = (
    "You can return anything within **30 days** of its delivery, for any reason, and it costs you nothing.\n\n"
    "1. Put the item back in its box if you still have that, or in any other that will protect it.\n"
    "2. We send you a label by email.\n"
    "3. A courier collects the parcel on a day that you choose.\n\n"
    "Once it reaches us we check it on the same day, and the money goes back the way it came. "
    "Cards take about three working days to show it. If something arrived broken, do not send it back: "
    "a photo is enough, and we will replace it or refund it, whichever you prefer.\n\n"
    "This reply is long on purpose. Reload the page while it is being written, and it carries on."
)


def say(text: str, *calls: Call, reasoning: str = "") -> Reply:
    return Reply(text, calls, reasoning=reasoning, delay=0.05)


def reply(messages: list[Message]) -> Reply:
    asked = next(message.text.lower() for message in reversed(messages) if message.role == "user")
    number = re.search(r"\d{1,9}", asked)
    order = {"order_id": int(number[0]) if number else 1042}
    if messages[-1].role == "tool":
        return after_tool(messages[-1], asked, order)
    if "fail" in asked:
        raise ProviderError("The script was asked to fail, and did.", code="provider_rejected")
    if "interrupted" in asked and POLICY.startswith(so_far := messages[-2].text if messages[1:] else ""):
        return say(POLICY.removeprefix(so_far))
    if "policy" in asked:
        return say(POLICY)
    if "reminder is due" in asked:
        return say("Here is the reminder that you asked for.")
    if "remind" in asked:
        return say("", Call("remind", {"seconds": int(number[0]) if number else 10}))
    if "label" in asked:
        return say("", Call("return_label", order))
    if "arrive" in asked:
        return say("", Call("time_zone"))
    if "refund" in asked or "order" in asked:
        return say("", Call("look_up_order", order), reasoning="I should look at the order before I answer.")
    return say(HELP)


def after_tool(message: Message, asked: str, order: dict[str, int]) -> Reply:
    call = message.tool_result
    if call.failed:
        refusal = call.result["error"].partition("OrderError: ")[2]
        return say(f"That did not go through. {refusal}")
    if call.tool_name == "remind":
        return say("I will. Leave this page open, or come back later.")
    if call.tool_name == "return_label":
        return say("Here is your label. Please put the packing slip, below, in the box.")
    if call.tool_name == "time_zone":
        return say(f"It should reach you on the next working day, between 9 and 5 ({call.result}).")
    if call.tool_name == "refund":
        return say("Done. The money will be back on your card in about three working days.")
    found = f"That is the {call.result['item'].lower()}, for {call.result['total']}."
    if "refund" in asked:
        return say(f"{found} I can refund it in full once you confirm.", Call("refund", order))
    return say(f"{found} It has been {call.result['status']}.")


demo_model = ScriptedModel(reply)
