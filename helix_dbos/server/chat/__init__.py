"""The routes for the AI SDK's stock `useChat`. The history here is the truth; a request only adds to it."""

from helix_dbos.server.chat.routes import ROUTES

__all__ = ["ROUTES"]
