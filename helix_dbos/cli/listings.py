"""Sessions, schedules and owed results as text for a terminal, from the same records that `--json` prints."""

from collections.abc import Callable, Sequence
from datetime import datetime

from helix_dbos.cli import terminal
from helix_dbos.cli.terminal import compact, say
from helix_dbos.messages import APPROVAL, AUTHOR, HIDDEN
from helix_dbos.values.json import JsonObject

_SESSION_HEADINGS = ("SESSION", "AGENT", "STATUS", "TENANT", "USER", "MESSAGES", "TOKENS", "COST", "UPDATED")
_HIDDEN_IF_EMPTY = ("TENANT", "COST")
_SPEAKERS = {"user": "user", "assistant": "agent", "tool": "tool"}


def count(number: int, noun: str) -> str:
    """A number with its noun, such as "1 session" or "1,200 sessions"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def usage_text(usage: JsonObject) -> str:
    tokens = f"{usage['inputTokens']:,} tokens in and {usage['outputTokens']:,} out"
    cost = f", {dollars}" if (dollars := _cost_text(usage)) else ""
    return f"{count(usage['requests'], 'model request')}, {tokens}{cost}"


def _cost_text(usage: JsonObject) -> str | None:
    return None if usage.get("cost") is None else f"${usage['cost']}"


def print_sessions(page: JsonObject) -> None:
    _print_page(page, _SESSION_HEADINGS, _session_row, if_empty="No sessions match.")


def print_schedules(page: JsonObject) -> None:
    headings = ("SCHEDULE", "AGENT", "CRON", "ZONE", "NEXT TICK", "LAST TICK", "LAST SESSION", "ERROR")
    _print_page(page, headings, _schedule_row, if_empty="There are no schedules.")


def print_owed_results(page: JsonObject) -> None:
    headings = ("SESSION", "AGENT", "STATUS", "ENDED", "ATTEMPTS", "PARKED", "ERROR")
    _print_page(page, headings, _owed_row, if_empty="No results are owed.")


def _print_page(
    page: JsonObject, headings: Sequence[str], row: Callable[[JsonObject], list[str]], *, if_empty: str
) -> None:
    if page["items"]:
        _table(headings, [row(item) for item in page["items"]])
    else:
        terminal.note(if_empty)
    if page["nextCursor"] is not None:
        terminal.note(f"There are more. Add: --cursor {page['nextCursor']}")


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    shown = [
        column
        for column, heading in enumerate(headings)
        if heading not in _HIDDEN_IF_EMPTY or any(row[column] != "-" for row in rows)
    ]
    terminal.table(
        [headings[column] for column in shown], [[row[column] for column in shown] for row in rows]
    )


def _schedule_row(schedule: JsonObject) -> list[str]:
    names = [schedule[key] for key in ("name", "agent", "cron", "timezone")]
    ticks = [_local_time(schedule[key]) if schedule[key] else "-" for key in ("nextTick", "lastTick")]
    error = _error_text(schedule["lastError"]) if schedule["lastError"] else "-"
    return [*names, *ticks, schedule["lastSessionId"] or "-", error]


def _owed_row(owed: JsonObject) -> list[str]:
    run = [owed["sessionId"], owed["agent"], owed["status"], _local_time(owed["createdAt"])]
    return [*run, str(owed["attempts"]), "yes" if owed["parked"] else "no", owed["error"] or "-"]


def _session_row(session: JsonObject) -> list[str]:
    tokens = session["usage"]["inputTokens"] + session["usage"]["outputTokens"]
    names = [session["sessionId"], _agent_text(session), session["status"]]
    owners = [session["tenantId"] or "-", session["userId"] or "-"]
    sizes = [str(session["messageCount"]), f"{tokens:,}", _cost_text(session["usage"]) or "-"]
    return [*names, *owners, *sizes, _local_time(session["updatedAt"])]


def _agent_text(session: JsonObject) -> str:
    """The session's own agent and, after a handoff, the one that has it now."""
    own, active = session["agent"], session["activeAgent"]
    return str(own) if active == own else f"{own}>{active}"


def _local_time(moment: str) -> str:
    return f"{datetime.fromisoformat(moment).astimezone():%Y-%m-%d %H:%M:%S %Z}"


def print_session(reading: JsonObject, *, limit: int | None) -> None:
    """Print what `read_session` returned. JSON values are cut to `limit` characters."""
    session = reading["session"]
    facts = {
        "Session": session["sessionId"],
        "Agent": session["agent"],
        "Now with": session["activeAgent"] != session["agent"] and session["activeAgent"],
        "Status": reading["status"],
        "Tenant": session["tenantId"],
        "User": session["userId"],
        "Parent": session["parentSessionId"],
        "Usage": usage_text(session["usage"]),
        "Metadata": session["metadata"] and compact(session["metadata"], limit),
        "State": reading["state"] and compact(reading["state"], limit),
        "Problem": reading["problem"] and _error_text(reading["problem"]),
    }
    for name, fact in facts.items():
        if fact:
            say(f"{name:<10}{fact}")
    for entry in reading["timeline"]:
        _print_entry(entry, limit)
    for call in reading["pending"]:
        asked = f"{call['toolName']} {compact(call['arguments'], limit)}"
        say(f"  waiting for {call['kind']}: {asked} (call {call['toolCallId']})", color="yellow")
    if reading["children"]:
        say()
        say("Children")
        _table(_SESSION_HEADINGS, [_session_row(child) for child in reading["children"]])


def _print_entry(entry: JsonObject, limit: int | None) -> None:
    match entry["type"]:
        case "run_started":
            taken = f", {count(entry['takeovers'], 'takeover')}" if entry["takeovers"] else ""
            say()
            say(f"Run {entry['number']}: {entry['entry']} at {_local_time(entry['startedAt'])}{taken}")
        case "message":
            speaker = "runtime" if entry["metadata"].get(HIDDEN) else _SPEAKERS[entry["role"]]
            if author := entry["metadata"].get(AUTHOR):
                _print_speech(speaker, f"(from {compact(author)})")
            for part in entry["parts"]:
                _print_speech(speaker, _part_text(part, limit))
            if decision := entry["metadata"].get(APPROVAL):
                _print_speech(
                    "", f"{'approved' if decision['approved'] else 'denied'} by {decision['by'] or 'someone'}"
                )
        case "checkpoint":
            for change in entry["changes"]:
                value = compact(change["value"], limit) if "value" in change else ""
                _print_speech("state", f"{change['op']} {change['path']} {value}".rstrip())
        case "run_ended":
            if entry["output"] is not None:
                _print_speech("output", compact(entry["output"], limit))
            if entry["error"] is not None:
                _print_speech("error", _error_text(entry["error"]))
            ending = f"  {entry['status']} after {entry['seconds']:.2f} s: {usage_text(entry['usage'])}"
            say(ending, color=terminal.STATUS_COLORS[entry["status"]])


def _part_text(part: JsonObject, limit: int | None) -> str:
    match part.get("type"):
        case "text":
            return str(part["text"])
        case "reasoning":
            return f"(reasoning) {compact(part['text'], limit)}"
        case "tool_call":
            return f"-> {part['toolName']} {compact(part['arguments'], limit)}"
        case "tool_result" if part.get("failed"):
            return f"<- {part['toolName']} failed: {part['result']['error']}"
        case "tool_result":
            return f"<- {part['toolName']} {compact(part['result'], limit)}"
    return compact(part, limit)


def _print_speech(speaker: str, text: str) -> None:
    """Print text beside its speaker's name. Later lines are indented, so that none can pass for another's."""
    for index, line in enumerate(text.split("\n")):
        say(f"  {'' if index else speaker:<8}{line.expandtabs(4)}")


def _error_text(error: JsonObject) -> str:
    return f"[{error['code']}] {error['message']}"
