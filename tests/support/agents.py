"""Shorthand for the agents and readings that most tests need."""

from helix_dbos import Agent
from helix_dbos.testing import Call, Reply, ScriptedModel


def calling(*calls, then="done"):
    """A model that makes these calls in its first reply of each turn, and then answers in text."""

    def script(messages):
        if messages[-1].role == "tool":
            return Reply(then)
        return Reply(calls=[Call(call) if isinstance(call, str) else call for call in calls])

    return ScriptedModel(script)


def agent_calling(*calls, name="agent", **options):
    return Agent(name, model=calling(*calls), **options)


async def end_all_runs(helix):
    """For tests that share a database: a run that one left going would write, and take faults, in the next."""
    while running := [s for status in ("queued", "active") for s in await helix.sessions(status=status)]:
        for session in running:
            await helix.abort(session.session_id)
            await helix.result(session.session_id)


def forget(helix, session_id):
    """Make the session's next turn read it, as one in another process would."""
    helix._service.entries.recent.take(session_id)


async def history(helix, session_id):
    return (await helix.snapshot(session_id)).messages


async def tool_rows(helix, session_id):
    return [message for message in await history(helix, session_id) if message.role == "tool"]


async def all_chunks(helix, session_id):
    return [chunk async for chunk in helix.stream(session_id, from_sequence=0)]


def surviving(chunks):
    """What a reader is left with once it has obeyed every rewind."""
    kept = []
    for chunk in chunks:
        if chunk.type == "rewound":
            spared = [old for old in kept if chunk.parent_tool_call_id and old.agent_id != chunk.agent_id]
            kept = [old for old in kept if old.sequence <= chunk.at_sequence or old in spared]
        else:
            kept.append(chunk)
    return kept


def streamed_text(chunks, agent_id):
    return "".join(c.delta for c in surviving(chunks) if c.type == "text_delta" and c.agent_id == agent_id)
