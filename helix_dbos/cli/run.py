"""`helix-dbos run`."""

from __future__ import annotations

import asyncio
import logging
import shlex
import sys
from collections.abc import Callable, Coroutine
from contextlib import nullcontext, redirect_stdout
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import click

from helix_dbos.agent import Agent
from helix_dbos.cli import terminal
from helix_dbos.cli.asking import ask
from helix_dbos.cli.exits import EXIT_FOR_STATUS
from helix_dbos.cli.listings import usage_text
from helix_dbos.cli.loading import load_agent
from helix_dbos.cli.options import (
    database_options,
    json_object,
    json_option,
    model_option,
    url_or_development,
)
from helix_dbos.cli.transcript import Transcript
from helix_dbos.errors import InvalidInputError, StreamTruncatedError
from helix_dbos.limits import Usage
from helix_dbos.results import RUNNING, RunResult, SessionInfo
from helix_dbos.values.json import JsonObject

if TYPE_CHECKING:
    from helix_dbos.helix import EntryOptions, Helix

_Enter: TypeAlias = Callable[[], Coroutine[Any, Any, str]]


@click.command()
@click.argument("target", metavar="FILE.py:AGENT")
@click.argument("prompt", required=False)
@click.option("--session", "session_id", metavar="ID", help="Go on with this session, or create it.")
@model_option
@click.option("--tenant", "tenant_id", metavar="ID", help="The tenant whom the session belongs to.")
@click.option("--user", "user_id", metavar="ID", help="The user whom the session belongs to.")
@click.option("--context", type=json_object, metavar="JSON", help="Trusted JSON for the tools.")
@json_option
@database_options
def run(
    target: str,
    prompt: str | None,
    session_id: str | None,
    model: str | None,
    tenant_id: str | None,
    user_id: str | None,
    context: JsonObject | None,
    as_json: bool,
    url: str | None,
    schema: str,
) -> None:
    """Run one turn of an agent, streaming it to the terminal.

    It asks you for approvals and client tools' results. Ctrl-C interrupts the run, and Ctrl-D at a
    question leaves it paused. With --session and no PROMPT it takes up that session where it stands.
    A PROMPT of - is read from stdin. With no database named, it uses the development Postgres.

    \b
    Examples:
      helix-dbos run shop.py:support "Refund order 7"
      helix-dbos run shop.py:support "And order 8" --session s1
      helix-dbos run invoices.py:reader - --json < invoice.txt
    """
    if prompt is None and session_id is None:
        raise click.UsageError("Give a PROMPT, or the --session to take up.")
    if prompt == "-":
        prompt = sys.stdin.buffer.read().decode(errors="replace")
    for handler in logging.getLogger().handlers:  # A run's failure is reported once, as the command ends.
        handler.addFilter(lambda record: "The run failed (" not in str(record.msg))
    # Whatever the agent's own code prints must not spoil the JSON.
    with redirect_stdout(sys.stderr) if as_json else nullcontext():
        agent = load_agent(target, model)
        from helix_dbos.helix import Helix

        url = url_or_development(url, schema, create=True)
        helix = Helix(url, agents=[agent], schema=schema, retention=None)  # Expiry is the app's to decide.
        options: EntryOptions = {"tenant_id": tenant_id, "user_id": user_id, "context": context}
        enter = partial(_enter, helix, agent, prompt, session_id, options)
        result, session = asyncio.run(_turn_and_session(helix, enter, quiet=as_json))
    _print_outcome(result, session, as_json=as_json)
    raise SystemExit(EXIT_FOR_STATUS[result.status])


async def _turn_and_session(helix: Helix, enter: _Enter, *, quiet: bool) -> tuple[RunResult, SessionInfo]:
    async with helix:
        result = await _turn(helix, enter, quiet=quiet)
        return result, await helix.session(result.session_id)


async def _turn(helix: Helix, enter: _Enter, *, quiet: bool) -> RunResult:
    """Run a turn until it ends, or until a question goes unanswered. Ctrl-C interrupts the run."""
    entering, follower = asyncio.create_task(enter()), None
    try:
        follower = _Follower(helix, await asyncio.shield(entering), quiet=quiet)
        return await follower.until_settled()
    except asyncio.CancelledError:  # The first Ctrl-C. A second one ends the process.
        if task := asyncio.current_task():
            task.uncancel()
        # An entry that is under way still commits, so its run has to be stopped too.
        session_id = await entering
        await helix.interrupt(session_id)
        return await (follower or _Follower(helix, session_id, quiet=quiet)).until_settled()


async def _enter(
    helix: Helix, agent: Agent[Any, Any], prompt: str | None, session_id: str | None, options: EntryOptions
) -> str:
    """Begin a turn or, with no prompt, take a session up where it stands. Returns the session's id."""
    if prompt is not None or session_id is None:
        return (await helix.start(agent, prompt or "", session_id=session_id, **options)).session_id
    session = await helix.session(session_id)
    if session.agent != agent.name:
        raise InvalidInputError(f"Session '{session_id}' belongs to agent '{session.agent}'.")
    if options["tenant_id"] not in (None, session.tenant_id):
        raise InvalidInputError(f"Session '{session_id}' belongs to another tenant, or to none.")
    if session.status == "failed":
        await helix.retry(session_id, **options)
    elif session.status not in RUNNING and not (await helix.pending(session_id=session_id, limit=1)).items:
        await helix.resume(session_id, **options)
    return session_id


class _Follower:
    """Follows a session from run to run, and puts each pause's questions to the user."""

    def __init__(self, helix: Helix, session_id: str, *, quiet: bool) -> None:
        self._helix = helix
        self._session_id = session_id
        self._transcript = None if quiet else Transcript(session_id)
        self._cursor: int | None = None
        self._usage: dict[str, Usage] = {}

    async def until_settled(self) -> RunResult:
        while True:
            await self._show_stream()
            result = await self._helix._service.reads.json_result(self._session_id)
            self._usage[result.run_id] = result.usage
            question = next((call for call in result.pending if call.kind != "signal"), None)
            if not (question and await ask(self._helix, question)):
                return replace(result, usage=sum(self._usage.values(), Usage()))

    async def _show_stream(self) -> None:
        if self._transcript is None:
            return
        try:
            async for chunk in self._helix.stream(self._session_id, from_sequence=self._cursor):
                self._transcript.show(chunk)
                self._cursor = chunk.sequence
        except StreamTruncatedError as error:  # A pause can outlast its chunks.
            self._cursor = error.floor
            await self._show_stream()
        self._transcript.settle()


def _print_outcome(result: RunResult, session: SessionInfo, *, as_json: bool) -> None:
    if as_json:
        from helix_dbos.server.inspector.records import record

        terminal.print_json(
            record(result) | {"tenantId": session.tenant_id, "activeAgent": session.active_agent}
        )
    elif result.output is not None:
        terminal.say(terminal.compact(result.output))
    if result.error is not None:
        terminal.report(result.error)
    if not as_json:
        tenant = f" of tenant {session.tenant_id}" if session.tenant_id else ""
        used = usage_text(result.usage.to_json())
        terminal.note(f"Session {result.session_id}{tenant} is {result.status}: {used}.")
        if session.active_agent != session.agent:
            terminal.note(f"It is now with agent {session.active_agent}.")
    for call in result.pending:
        if call.kind == "signal":
            terminal.note(f"{call.tool_name} waits for the signal {terminal.compact(call.signal_key)}.")
    if result.finish_reason == "length":
        terminal.note("The model's token limit cut its last reply short.")
    if result.status != "completed":
        terminal.note(f"To go on, run this with no prompt and --session {shlex.quote(result.session_id)}")
