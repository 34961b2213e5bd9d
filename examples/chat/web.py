"""The FastAPI app: the agent's routes under /api, and the built page at the root."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.staticfiles import StaticFiles
from support_agent import MODEL

from helix_dbos import Helix

MAX_BODY_BYTES = 10 * 1024 * 1024


def current_user(request: Request) -> str | None:
    """Everyone is one customer here. Return the id from your session cookie, or `None` for a 401."""
    return "demo-customer"


def create_app(helix: Helix) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with helix:
            yield

    app = FastAPI(lifespan=lifespan)

    @app.get("/about")
    def about(request: Request) -> dict[str, str | int | None]:
        return {"model": MODEL, "user": current_user(request), "maxBodyBytes": MAX_BODY_BYTES}

    app.mount("/api", helix.asgi(authenticate=current_user, on_busy="queue", max_body_bytes=MAX_BODY_BYTES))
    app.mount("/", StaticFiles(directory=Path(__file__).with_name("dist"), html=True))
    return app
