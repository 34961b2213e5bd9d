"""Checks sessions from the outside: what callers were told, against the history, the stream and the effects."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from helix_dbos import Message, NotFoundError
from helix_dbos.history import history_problem
from helix_dbos.messages import APPROVAL, HIDDEN, Text
from helix_dbos.results import RUNNING
from helix_dbos.values.patches import apply
from tests.faults import workload
from tests.support.agents import all_chunks, surviving

MAX_STARTS = 4


@dataclass
class Promises:
    """What the callers of one session were told."""

    session_id: str
    messages: list[str] = field(default_factory=list)
    """Acknowledged, in order."""
    doubtful: list[str] = field(default_factory=list)
    """Messages whose outcome was unknown."""
    answers: dict[str, str] = field(default_factory=dict)
    """For each call whose answer was accepted, the token that the answer carried."""
    heard: list = field(default_factory=list)
    """The chunks that a live reader got, from the stream's start."""
    inherited: int = 0
    """How many messages a fork began with, and then their state."""
    inherited_state: dict = field(default_factory=dict)


async def audit(helix, url, ledger, sessions):
    """Every broken promise, as a line of text that begins with its kind."""
    effects, runs = defaultdict(list), defaultdict(list)
    for session_id, call in workload.read_effects(url):
        effects[session_id].append(call)
    for event in ledger.events("ran"):
        runs[event["session"]].append(event)
    problems = []
    for promises in sessions:
        name = promises.session_id
        async for kind, detail in _session_problems(helix, promises, effects[name], runs[name]):
            problems.append(f"{kind}: session {name}: {detail}")
    return problems


async def _session_problems(helix, promises, effects, runs):
    try:
        snapshot = await helix.snapshot(promises.session_id)
    except NotFoundError:
        if promises.messages:
            yield "message", "the session does not exist"
        return
    if snapshot.status in RUNNING:
        yield "stranded", f"it is still {snapshot.status}"
        return
    own = [*snapshot.messages[promises.inherited :], *snapshot.staged]
    rows = {message.tool_result.tool_call_id: message for message in own if message.role == "tool"}
    checks = {
        "message": _messages(promises, own),
        "answer": _answers(promises, snapshot, rows),
        "history": _history(snapshot),
        "effect": _effects(rows, effects),
        "tool": _tool_runs(rows, runs),
        "state": _state(snapshot),
        "stream": _stream(promises, snapshot, own, await all_chunks(helix, promises.session_id)),
        "run": _failures(await helix.runs(promises.session_id)),
    }
    for kind, details in checks.items():
        for detail in details:
            yield kind, detail


def _messages(promises, own):
    stored = [each.text for each in own if each.role == "user" and HIDDEN not in each.metadata]
    certain = [text for text in stored if text not in promises.doubtful]
    if certain != promises.messages or len(set(stored)) != len(stored):
        yield f"{promises.messages} were acknowledged, and {stored} are stored"


def _answers(promises, snapshot, rows):
    still_open = {call.tool_call_id for call in snapshot.messages[-1].calls} - rows.keys()
    waiting = {call.tool_call_id for call in snapshot.pending}
    for call, token in promises.answers.items():
        row = rows.get(call)
        kept = row and token in (row.metadata.get(APPROVAL, {}).get("by"), row.tool_result.result)
        if not kept and call not in still_open - waiting:
            yield f"{token} was accepted for {call}, whose result is {row}"


def _history(snapshot):
    messages = snapshot.messages[:-1] if snapshot.status == "paused" else snapshot.messages
    if problem := history_problem([*messages, Message("user", (Text("Next"),))]):
        yield problem


def _succeeded(rows, tools):
    parts = (row.tool_result for row in rows if row.role == "tool")
    return [part.tool_call_id for part in parts if part.tool_name in tools and not part.failed]


def _effects(rows, effects):
    expected = _succeeded(rows.values(), workload.TRANSACTIONAL)
    if sorted(effects) != sorted(expected):
        yield f"{expected} succeeded, and the table holds {effects}"


def _tool_runs(rows, runs):
    for (call, tool), count in Counter((run["call"], run["tool"]) for run in runs).items():
        repeatable = tool in workload.IDEMPOTENT + workload.TRANSACTIONAL
        if count > (MAX_STARTS if repeatable else 1):
            yield f"{tool} ran {count} times for {call}"
        if len({run["key"] for run in runs if run["call"] == call}) > 1:
            yield f"{call} ran under more than one idempotency key"
        if tool in workload.APPROVED and not (call in rows and rows[call].metadata[APPROVAL]["approved"]):
            yield f"{tool} ran without approval for {call}"
    names = {tool.name for tool in workload.TOOLS} - {"ask"}
    if never_ran := set(_succeeded(rows.values(), names)) - {run["call"] for run in runs}:
        yield f"{never_ran} succeeded without running"


def _state(snapshot):
    expected = _succeeded(snapshot.messages, workload.WRITE_STATE)
    if sorted(snapshot.state.get("calls", [])) != sorted(expected):
        yield f"{expected} wrote to it, and it is {snapshot.state}"


def _failures(runs):
    for run in runs:
        if run.error and run.error.code != "framework_cancelled" and run.error.message != workload.STUMBLED:
            yield f"it failed with {run.error!r}"


def _stream(promises, snapshot, own, chunks):
    if [chunk.sequence for chunk in chunks] != list(range(1, len(chunks) + 1)):
        yield "its sequences have a gap or a repeat"
    if promises.heard != chunks[: len(promises.heard)]:
        yield "a live reader got other chunks than a late one"
    kept = [chunk for chunk in surviving(chunks) if not chunk.parent_tool_call_id]
    streamed, stored = _as_streamed(kept), _as_stored(own)
    if streamed != stored:
        yield f"only the stream has {list(streamed - stored)}; only the history has {list(stored - streamed)}"
    patches = [patch for chunk in kept if chunk.type == "state_patch" for patch in chunk.patches]
    if (state := apply(promises.inherited_state, patches)) != snapshot.state:
        yield f"its patches give {state}, and the state is {snapshot.state}"


def _as_streamed(chunks):
    """Each fact is counted with the number of the reply that it belongs to. Within one, results come in any order."""
    facts, text, replies = Counter(), "", 0
    for chunk in chunks:
        match chunk.type:
            case "text_delta":
                text += chunk.delta
            case "reply_committed":
                replies += 1
                facts[replies, "reply", chunk.message_id, text] += 1
                text = ""
            case "tool_start":
                facts[replies, "call", chunk.tool_call_id, chunk.tool_name] += 1
            case "tool_end":
                facts[replies, "result", chunk.tool_call_id, repr(chunk.error or chunk.result)] += 1
    return facts + Counter([("loose text", text)] if text else [])


def _as_stored(messages):
    facts, replies = Counter(), 0
    for message in messages:
        if message.role == "assistant":
            replies += 1
            facts[replies, "reply", message.id, message.text] += 1
            facts.update((replies, "call", call.tool_call_id, call.tool_name) for call in message.calls)
        elif message.role == "tool":
            part = message.tool_result
            result = part.result["error"] if part.failed else part.result
            facts[replies, "result", part.tool_call_id, repr(result)] += 1
    return facts
