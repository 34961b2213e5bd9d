"""Made-up reviews and a scripted model that labels them, so that the batch runs offline."""

from datetime import date

from helix_dbos import Message, Price, Usage
from helix_dbos.testing import Call, Reply, ScriptedModel

REMARKS = {
    "It came a week late.": ("delivery", False),
    "It pours without a drip.": ("quality", True),
    "The lid cracked on the first day.": ("quality", False),
    "It came the next morning.": ("delivery", True),
    "It is a bargain.": ("price", True),
}
PRICES = {"scripted": Price(input=1, output=5)}  # Dollars a million tokens. Providers' models need no entry.


def reviews_of(night: date, count: int) -> dict[int, str]:
    """Stands for a query of your own tables. A night must give the same reviews each time."""
    remarks = list(REMARKS)
    return {
        number: f"Review {number} of {night}: {remarks[number % len(remarks)]}" for number in range(count)
    }


def script(messages: list[Message]) -> Reply:
    topic, happy = REMARKS[messages[0].text.partition(": ")[2]]
    finish = Call("__finish__", {"topic": topic, "happy": happy})
    return Reply(calls=[finish], usage=Usage(input_tokens=150, output_tokens=30))


scripted = ScriptedModel(script)
