"""`helix-dbos dev`."""

import asyncio
import os
import signal
import socket
from importlib.util import find_spec
from typing import Any

import click

from helix_dbos.agent import Agent
from helix_dbos.cli import terminal
from helix_dbos.cli.asking import local_user
from helix_dbos.cli.loading import load_agent
from helix_dbos.cli.options import database_options, model_option, url_or_development
from helix_dbos.errors import SetupError, missing_extra

_LOOPBACK = "127.0.0.1"
_DRAIN_SECONDS = 2


@click.command()
@click.argument("target", metavar="FILE.py:AGENT")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes any free port."
)
@model_option
@database_options
def dev(target: str, port: int, model: str | None, url: str | None, schema: str) -> None:
    """Serve an agent's routes and the inspector on loopback.

    There is no login, so it refuses other host names and other origins.
    With no database named, it uses the development Postgres. Ctrl-C ends it.

    \b
    Examples:
      helix-dbos dev shop.py:support
      helix-dbos dev shop.py:support --port 8400 --model openai:gpt-5
    """
    if find_spec("uvicorn") is None:
        raise missing_extra("dev", "helix-dbos dev")
    agent = load_agent(target, model)
    try:
        listener = socket.create_server((_LOOPBACK, port))
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise SetupError(f"Cannot listen on port {port}: {reason}. Choose another with --port.") from error
    with listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or each token waits for an ACK.
        asyncio.run(_serve(agent, url_or_development(url, schema, create=True), schema, listener))


async def _serve(agent: Agent[Any, Any], url: str, schema: str, listener: socket.socket) -> None:
    import uvicorn
    from starlette.responses import RedirectResponse
    from starlette.routing import Mount, Route, Router

    from helix_dbos.helix import Helix
    from helix_dbos.server.inspector import build_inspector
    from helix_dbos.server.origins import loopback_only
    from helix_dbos.server.routing import not_found

    helix = Helix(url, agents=[agent], schema=schema, retention=None, drain_timeout=_DRAIN_SECONDS)
    inspector = build_inspector(
        lambda: helix._service, helix._catalog, authorize=lambda request: local_user(), chat_agent=agent.name
    )
    app = Router(
        [
            *(Route(path, RedirectResponse("/inspector/")) for path in ("/", "/inspector")),
            Mount("/inspector", inspector),
            Mount("", helix.asgi(allow_unauthenticated=True, allow_state=True)),
        ],
        default=not_found("There is no such route."),
    )
    server = uvicorn.Server(uvicorn.Config(loopback_only(app), lifespan="off", ws="none", log_config=None))
    async with helix:
        # Uvicorn raises its signal again as it returns, which must not cut Helix's own shutdown short.
        for ending in (signal.SIGINT, signal.SIGTERM):
            signal.signal(ending, lambda *_: setattr(server, "should_exit", True))
        address = f"http://{_LOOPBACK}:{listener.getsockname()[1]}"
        terminal.say(f"Serving agent '{agent.name}' at {address}")
        terminal.say(f"Inspector: {address}/inspector/")
        await server.serve([listener])
