"""Checks sessions from the outside: what callers were told, against the history, the stream and the effects."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import groupby

from helix_dbos import Message, NotFoundError
from helix_dbos.history import history_problem
from helix_dbos.messages import APPENDED, APPROVAL, HIDDEN, Text
from helix_dbos.results import MAX_PAGE, RUNNING
from helix_dbos.values.patches import apply
from tests.faults import workload
from tests.support.agents import all_chunks, surviving
from tests.support.waiting import PATIENCE, eventually

MAX_STARTS = 4
FAR_OFF = timedelta(days=1)
"""A timer this far ahead is still waiting when the test ends."""


@dataclass
class Promises:
    """What the callers of one session were told."""

    session_id: str
    messages: list[str] = field(default_factory=list)
    """Acknowledged, in order."""
    doubtful: list[str] = field(default_factory=list)
    """Messages whose outcome, or whose withdrawal's, was unknown."""
    modes: dict[str, str] = field(default_factory=dict)
    """For each message that went through the mailbox: `steer`, `queue`, `append` or `timer`."""
    withdrawn: list[str] = field(default_factory=list)
    signals: dict[str, str] = field(default_factory=dict)
    """For each key, the payload that was acknowledged as its first."""
    reported: bool = False
    """Whether its agent has `workload.report` as its `on_result`."""
    answers: dict[str, str] = field(default_factory=dict)
    """For each call whose answer was accepted, the token that the answer carried."""
    heard: list = field(default_factory=list)
    """The chunks that a live reader got, from the stream's start."""
    inherited: int = 0
    """How many messages a fork began with, and then their state."""
    inherited_state: dict = field(default_factory=dict)
    may_fail_with: tuple[str, ...] = ("framework_cancelled",)
    """The codes with which its runs have a reason to fail."""


async def come_to_rest(helix, *sessions, timeout=PATIENCE):
    """Wait until nothing more should happen to these sessions without a caller."""
    for promises in sessions:
        await eventually(partial(_is_at_rest, helix, promises), interval=0.1, timeout=timeout)


async def _is_at_rest(helix, promises):
    name = promises.session_id
    try:
        before = await helix.snapshot(name)
    except NotFoundError:
        return True
    left = list(_left_undone(promises, before, await _mailbox(helix, name)))
    left += await helix.owed_results(session_id=name)
    assert not left, f"{name}: {left}"
    after = await helix.session(name)
    return (before.run_id, before.status) == (after.run_id, after.status)


async def _mailbox(helix, session_id):
    return (await helix.mailbox(session_id, limit=MAX_PAGE)).items


def _left_undone(promises, snapshot, mailbox):
    if snapshot.status in RUNNING:
        yield f"it is still {snapshot.status}"
    elif snapshot.status == "paused":
        if came := promises.signals.keys() & {call.signal_key for call in snapshot.pending}:
            yield f"it still waits for {came}"
    else:
        soon, stopped = datetime.now(UTC) + FAR_OFF / 2, snapshot.status != "completed"
        if due := [m.text for m in mailbox if (m.at or m.sent_at) < soon and not (m.held and stopped)]:
            yield f"it is {snapshot.status}, and {due} still wait"


async def audit(helix, url, ledger, sessions):
    """Every broken promise, as a line of text that begins with its kind."""
    effects, runs, reports = defaultdict(list), defaultdict(list), defaultdict(list)
    for session_id, *report in workload.read_reports(url):
        reports[session_id].append(report)
    for session_id, call in workload.read_effects(url):
        effects[session_id].append(call)
    for event in ledger.events("ran"):
        runs[event["session"]].append(event)
    problems = []
    for promises in sessions:
        name = promises.session_id
        async for kind, detail in _session_problems(
            helix, promises, effects[name], runs[name], reports[name]
        ):
            problems.append(f"{kind}: session {name}: {detail}")
    return problems


async def _session_problems(helix, promises, effects, runs, reports):
    try:
        snapshot = await helix.snapshot(promises.session_id)
    except NotFoundError:
        if promises.messages:
            yield "message", "the session does not exist"
        return
    mailbox = await _mailbox(helix, promises.session_id)
    for detail in _left_undone(promises, snapshot, mailbox):
        yield "stranded", detail
    if snapshot.status in RUNNING:
        return
    ended = (await helix.runs(promises.session_id, limit=MAX_PAGE)).items
    own = [*snapshot.messages[promises.inherited :], *snapshot.staged]
    rows = {message.tool_result.tool_call_id: message for message in own if message.role == "tool"}
    reminders = list(map(workload.reminder, _succeeded(rows.values(), ["remind"])))
    modes = promises.modes | dict.fromkeys(reminders, "timer")
    checks = {
        "message": _messages(promises, [*promises.messages, *reminders], modes, own, mailbox),
        "reply": _replies(snapshot, own),
        "signal": _signals(promises, rows),
        "result": _reports(ended, reports) if promises.reported else (),
        "answer": _answers(promises, snapshot, rows),
        "history": _history(snapshot),
        "effect": _effects(rows, effects, runs),
        "tool": _tool_runs(rows, runs),
        "state": _state(snapshot),
        "stream": _stream(promises, snapshot, own, modes, await all_chunks(helix, promises.session_id)),
        "run": _failures(promises, ended),
    }
    for kind, details in checks.items():
        for detail in details:
            yield kind, detail


def _is_said(message):
    return (message.role == "user" or APPENDED in message.metadata) and HIDDEN not in message.metadata


def _is_reply(message):
    return message.role == "assistant" and APPENDED not in message.metadata


def _messages(promises, acknowledged, modes, own, mailbox):
    """Mail keeps its order within its mode, and with the entries' messages. A timer has only its time."""
    stored = [*(each.text for each in own if _is_said(each)), *(mail.text for mail in mailbox)]
    certain = [text for text in stored if text not in promises.doubtful]
    expected = [text for text in acknowledged if text not in (*promises.doubtful, *promises.withdrawn)]

    def in_order(mode):
        found, wanted = ([t for t in texts if modes.get(t, mode) == mode] for texts in (certain, expected))
        return found == wanted

    once = sorted(certain) == sorted(expected) and len(set(stored)) == len(stored)
    if not (once and all(map(in_order, ("steer", "queue", "append")))) or set(stored) & {*promises.withdrawn}:
        yield f"{expected} were acknowledged, and {stored} are stored; their modes are {modes}"


def _replies(snapshot, own):
    """Only a stop or a failure may leave a message without a reply."""
    wanting = [each for each in own if APPENDED not in each.metadata and (_is_said(each) or _is_reply(each))]
    if wanting and _is_said(wanting[-1]) and snapshot.status not in ("failed", "interrupted"):
        yield f"it is {snapshot.status}, and {wanting[-1].text!r} has none"


def _signals(promises, rows):
    for call in _succeeded(rows.values(), ["wait"]):
        key, got = workload.signal_key(promises.session_id, sum(call.encode())), rows[call].tool_result.result
        if not str(got).startswith(key) or promises.signals.get(key, got) != got:
            yield f"{call} waited for {key}, whose first payload was {promises.signals.get(key)}, and got {got}"


def _reports(runs, reports):
    """A run that is stopped in its pause ends twice. No other is reported twice."""
    expected = [(run.run_id, run.status) for run in runs if run.entry != "fork"]
    found = []
    for run_id, its_reports in groupby(reports, key=lambda report: report[0]):
        statuses = [status for _, status in its_reports]
        stopped_in_a_pause = statuses in (["paused", "interrupted"], ["paused", "failed"])
        found += [(run_id, status) for status in statuses[stopped_in_a_pause:]]
    if found != expected:
        yield f"{expected} ended, and {reports} were reported"


def _answers(promises, snapshot, rows):
    still_open = {call.tool_call_id for last in snapshot.messages[-1:] for call in last.calls} - rows.keys()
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


def _effects(rows, effects, runs):
    """A wait's effect commits as the wait begins, and stays however that ends."""
    waits = {run["call"] for run in runs if run["tool"] == "wait"} & set(effects)
    expected = {*_succeeded(rows.values(), workload.TRANSACTIONAL), *waits}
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


def _failures(promises, runs):
    for run in runs:
        if (
            run.error
            and run.error.code not in promises.may_fail_with
            and run.error.message != workload.STUMBLED
        ):
            yield f"it failed with {run.error!r}"


def _stream(promises, snapshot, own, modes, chunks):
    if [chunk.sequence for chunk in chunks] != list(range(1, len(chunks) + 1)):
        yield "its sequences have a gap or a repeat"
    if promises.heard != chunks[: len(promises.heard)]:
        yield "a live reader got other chunks than a late one"
    kept = [chunk for chunk in surviving(chunks) if not chunk.parent_tool_call_id]
    streamed, stored = _as_streamed(kept), _as_stored(own)
    if streamed != stored:
        yield f"only the stream has {list(streamed - stored)}; only the history has {list(stored - streamed)}"
    announced = [c.text for c in kept if c.type == "message_added" and modes.get(c.text) != "append"]
    if announced != (
        read := [m.text for m in own if _is_said(m) and modes.get(m.text, "append") != "append"]
    ):
        yield f"it announces {announced}, and {read} were read"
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
        if _is_reply(message):
            replies += 1
            facts[replies, "reply", message.id, message.text] += 1
            facts.update((replies, "call", call.tool_call_id, call.tool_name) for call in message.calls)
        elif message.role == "tool":
            part = message.tool_result
            result = part.result["error"] if part.failed else part.result
            facts[replies, "result", part.tool_call_id, repr(result)] += 1
    return facts
