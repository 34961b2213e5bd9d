"""Putting a paused run's calls to the person at the terminal, or to whatever is on stdin."""

from __future__ import annotations

import asyncio
import getpass
import json
import os
import select
import time
from typing import TYPE_CHECKING, Any

from helix_dbos.cli import terminal
from helix_dbos.errors import InvalidInputError
from helix_dbos.results import AnswerResult, PendingCall

if TYPE_CHECKING:
    from helix_dbos.helix import Helix

_STDIN = 0
_PIPE_PATIENCE_SECONDS = 2
_PROMPTS = {
    "approval": "Approve? [y, n, or n and a reason] ",
    "client": "Result? [JSON, or ! and an error] ",
}


async def ask(helix: Helix, call: PendingCall) -> bool:
    """Get and store an answer. Returns false if none came, and the call is still pending."""
    wanted = "approval" if call.kind == "approval" else "a result from you"
    # The arguments are never shortened here: they are what is being approved.
    terminal.note(f"{call.tool_name} {terminal.compact(call.arguments)} needs {wanted}.", color="yellow")
    if call.edit_error:
        terminal.note(call.edit_error, color="red")
    if call.editable:
        terminal.note(f"To change {', '.join(call.editable)}, answer y and a JSON object of the new values.")
    while (line := await _read_line(_PROMPTS[call.kind])) is not None:
        try:
            answer = await (_submit_decision if call.kind == "approval" else _submit_result)(
                helix, call, line.strip()
            )
        except InvalidInputError as error:
            terminal.note(error.message, color="red")
            if not os.isatty(_STDIN):
                break  # The next line was meant for another question.
        else:
            if answer.status != "accepted":
                terminal.note("It had already been answered, or had timed out.", color="yellow")
            return True
    return False


def local_user() -> str:
    """The name that goes on record with a decision."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"uid {os.getuid()}"


async def _submit_decision(helix: Helix, call: PendingCall, line: str) -> AnswerResult:
    word, _, rest = line.partition(" ")
    if word.lower() in ("y", "yes") and (not rest or rest.lstrip().startswith("{")):
        arguments = _parse_json(rest, 'Write an edit as in: y {"amount": 50}') if rest else None
        return await helix.approve(call.session_id, call.tool_call_id, by=local_user(), arguments=arguments)
    if word.lower().rstrip(",:") in ("n", "no"):
        return await helix.deny(call.session_id, call.tool_call_id, reason=rest or None, by=local_user())
    raise InvalidInputError("Answer y or n.")


async def _submit_result(helix: Helix, call: PendingCall, line: str) -> AnswerResult:
    if line.startswith("!"):
        return await helix.submit_tool_result(call.session_id, call.tool_call_id, error=line[1:].strip())
    result = _parse_json(line, 'Text needs its quotes, as in "Paris".')
    return await helix.submit_tool_result(call.session_id, call.tool_call_id, result=result)


def _parse_json(text: str, hint: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise InvalidInputError(f"That is not JSON. {hint}") from None


async def _read_line(prompt: str) -> str | None:
    """The next line, or `None` at the end of input or on a silent pipe. Polling leaves the wait cancellable."""
    terminal.write(prompt, err=True)
    interactive, line = os.isatty(_STDIN), bytearray()
    deadline = time.monotonic() + _PIPE_PATIENCE_SECONDS
    try:
        while not line.endswith(b"\n"):
            if select.select([_STDIN], [], [], 0)[0]:
                if not (byte := os.read(_STDIN, 1)):
                    break
                line += byte
            elif interactive or time.monotonic() < deadline:
                await asyncio.sleep(0.03)
            else:
                return None
    finally:
        if not (interactive and line.endswith(b"\n")):
            terminal.write("\n", err=True)
    return line.decode(errors="replace") or None
