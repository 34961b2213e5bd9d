"""What the processes of the tests of guards and edits run. Each dies once, where the session's id says."""

from helix_dbos import Agent, Guard, Helix, Refuse, Revise, ToolContext, tool
from helix_dbos.testing import Call, Reply, ScriptedModel
from tests.support.replicas import QUICK_FAILOVER, die, ledger
from tests.support.scripts import obedient


def _die_once(ctx, place):
    if ctx.session_id == place and ledger().record("reached", place=place) == 1:
        die()


def wire(amount: int) -> str:
    ledger().record("wired", amount=amount)
    return "wired"


def _no_secrets(ctx, reply):
    _die_once(ctx, "reply")
    if "SECRET" in reply.text:
        raise Refuse("It tells the secret.")
    return reply


def _small(ctx, total):
    _die_once(ctx, "output")
    if total > 100:
        raise Revise("Stay under 100.")
    return total


def _count(messages):
    return Reply(calls=[Call("__finish__", {"result": 9 if "under 100" in messages[-1].text else 900})])


@tool(requires_approval=True, editable=["amount"], idempotent=True)
def refund(ctx: ToolContext, order: int, amount: int) -> str:
    ledger().record("refund", amount=amount)
    _die_once(ctx, "refund")
    return f"refunded {amount}"


def worker(url):
    leak = ScriptedModel([Reply("SECRET plans", [Call("wire", {"amount": 900})])])
    agents = [
        Agent("leaker", model=leak, tools=[wire], guards=[Guard(reply=_no_secrets)]),
        Agent("counter", model=ScriptedModel(_count), output_type=int, guards=[Guard(output=_small)]),
        obedient("desk", tools=[refund]),
    ]
    return Helix(url, agents=agents, **QUICK_FAILOVER)
