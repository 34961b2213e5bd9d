"""A good request for every route, and a session that can take it."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    action: str
    after: str | None
    """The message whose turn leaves a session ready for this request. `None`: it must not exist yet."""
    body: dict = field(default_factory=dict)

    def __str__(self):
        return self.path.strip("/")

    async def prepare(self, helix, session_id, **options):
        if self.after is not None:
            await helix.run("desk", self.after, session_id=session_id, user_id="u1", **options)

    async def send(self, site, session_id, *, headers=None, **changes):
        given = {"sessionId": session_id, **self.body, **changes}
        where = {"json" if self.method == "POST" else "params": given}
        return await site.http.request(self.method, self.path, headers=headers, **where)


START = Route("POST", "/start", "start", None, {"agentType": "desk", "message": "hello"})
RESUME = Route("POST", "/resume", "resume", "hello", {"message": "again"})
RETRY = Route("POST", "/retry", "retry", "fail")
SUBMIT = Route(
    "POST", "/submit-tool-result", "answer", "refund", {"toolCallId": "call_0_0", "approved": True}
)
SEND = Route("POST", "/send", "resume", "hello", {"agentType": "desk", "message": "again"})
WITHDRAW = Route("POST", "/withdraw", "resume", "hello", {"key": "follow-up"})
ENTRIES = [START, RESUME, RETRY]
STOPS = [Route("POST", path, "stop", "refund") for path in ("/interrupt", "/abort")]
READS = [
    Route("GET", path, "read", "hello")
    for path in ("/status", "/snapshot", "/messages", "/sse", "/mailbox", "/files")
]
POSTS = [*ENTRIES, SUBMIT, SEND, WITHDRAW, *STOPS]
ROUTES = [*POSTS, *READS]


def refusal(response, session_id=None):
    """A failure's status and code, once its form has been checked."""
    body = response.json()
    assert body.keys() == {"error", "code"}, body
    assert 0 < len(body["error"]) <= 256
    if session_id is not None:
        assert response.headers["x-session-id"] == session_id
    return response.status_code, body["code"]
