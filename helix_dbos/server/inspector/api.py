"""What the inspector's page asks of the server. These routes are private to the page."""

from helix_dbos.server.files import file
from helix_dbos.server.inspector import calls, controls, lists, overview, session
from helix_dbos.server.routing import Route

ROUTES = [
    Route("GET", "/api/frame", lists.frame),
    Route("GET", "/api/sessions", lists.sessions),
    Route("GET", "/api/results", lists.results),
    Route("GET", "/api/schedules", lists.schedules),
    Route("GET", "/api/overview", overview.overview),
    Route("GET", "/api/inbox", calls.inbox),
    Route("GET", "/api/call", calls.call),
    Route("GET", "/api/session", session.session),
    Route("GET", "/api/history", session.history),
    Route("GET", "/api/live", session.live),
    Route("GET", "/api/file", file),
    Route("POST", "/api/answer", calls.answer),
    Route("POST", "/api/stop", controls.stop),
    Route("POST", "/api/retry", controls.retry),
    Route("POST", "/api/resume", controls.resume),
    Route("POST", "/api/fork", controls.fork),
    Route("POST", "/api/send", controls.send),
    Route("POST", "/api/withdraw", controls.withdraw),
    Route("POST", "/api/redeliver", controls.redeliver),
]
START = Route("POST", "/api/start", controls.start)
"""Served only where the page may chat with an agent."""
