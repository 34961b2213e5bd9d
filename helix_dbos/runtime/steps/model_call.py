"""Asking the model: building the request, and trying again when it fails."""

import asyncio
from dataclasses import replace

from helix_dbos.context import RunContext
from helix_dbos.errors import HelixError
from helix_dbos.history import suspect_files, without_files
from helix_dbos.limits import Usage
from helix_dbos.messages import FILES_LEFT_OUT, Message
from helix_dbos.models import ModelRequest
from helix_dbos.runtime.agents import Toolbox
from helix_dbos.runtime.run.scope import Scope
from helix_dbos.runtime.steps.asking import first_to_answer, wait_after
from helix_dbos.runtime.steps.attempt import Attempt
from helix_dbos.tools import FINISH
from helix_dbos.values.json import clean_text

_A_FILE_MAY_CAUSE = ("provider_rejected", "provider_context_exceeded", "provider_unavailable")


async def ask_model(scope: Scope, toolbox: Toolbox, demand: Message | None) -> Message:
    """Get the next reply, trying again after a failure. On return, the text of any failed try has been rewound.

    `demand` is the hidden message that tells the model to give its output now, if that is being forced.
    """
    request = await _request(scope, toolbox, demand)
    retries, mended = 0, False
    refused: list[str] = []
    while True:
        try:
            reply = await _ask_in_turn(scope, toolbox, request)
            return replace(reply, metadata=reply.metadata | {FILES_LEFT_OUT: refused}) if refused else reply
        except HelixError as failure:
            await scope.before_retry(failure)
            wait = wait_after(failure, retries) if retries < scope.agent.definition.model_retries else None
            if wait is not None:
                _check_another_request(scope, failure)
                scope.log.warning("The model call failed, and is tried again in %.1f s: %s", wait, failure)
                retries += 1
                await asyncio.sleep(wait)
            elif not mended and await _mend(scope, failure):
                _check_another_request(scope, failure)
                request, mended = await _request(scope, toolbox, demand), True
            elif failure.code in _A_FILE_MAY_CAUSE and (suspects := suspect_files(request.messages)):
                _check_another_request(scope, failure)
                scope.log.warning("The request is made again without some of its files: %s", failure)
                request = replace(request, messages=without_files(request.messages, suspects))
                refused += suspects if failure.code == "provider_rejected" else []
            else:
                raise


async def _ask_in_turn(scope: Scope, toolbox: Toolbox, request: ModelRequest) -> Message:
    def before_next(failure: HelixError) -> None:
        _check_another_request(scope, failure)
        scope.log.warning("The model call failed, and the next model is tried: %s", failure)

    return await first_to_answer(
        scope.agent.models, lambda model: Attempt(scope, toolbox, model).run(request), before_next
    )


async def _mend(scope: Scope, failure: HelixError) -> bool:
    for stage in scope.stages.mend_request:
        if await stage(failure):
            return True
    return False


def _check_another_request(scope: Scope, failure: HelixError) -> None:
    """Raise if another request would pass the run's usage limits. Failed requests count if they were billed."""
    if overrun := scope.overrun(Usage(requests=1)):
        raise HelixError(f"{overrun} Its last request failed: {failure}", code=overrun.code) from failure


async def _request(scope: Scope, toolbox: Toolbox, demand: Message | None) -> ModelRequest:
    agent, completion = scope.agent.definition, scope.agent.completion
    instructions = agent.instructions
    if not isinstance(instructions, str):
        instructions = await scope.call("instructions function", instructions, scope.context(RunContext))
        if not isinstance(instructions, str):
            raise HelixError(f"The instructions function of agent '{agent.name}' must return text.")
    native = completion if demand and completion and completion.native else None
    request = ModelRequest(
        instructions=clean_text(instructions),
        messages=[*scope.session.history.messages, *([demand] if demand else [])],
        tools=() if native else toolbox.specs,
        settings=agent.model_settings,
        force_tool=FINISH if demand and not native else None,
        output_schema=native.tool.arguments.schema if native else None,
    )
    for prepare in scope.stages.prepare_request:
        request = await prepare(request)
    return request
