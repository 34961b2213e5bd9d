"""The app that the chat tests talk to. Each test says what the model replies to each message."""

import asyncio
import json
import re
import uuid
from collections import Counter
from contextlib import asynccontextmanager

import httpx
from pydantic import BaseModel
from starlette.routing import Mount, Router

from helix_dbos import Agent, Helix, ToolContext, WaitFor, client_tool, tool
from helix_dbos.limits import ModelCapabilities
from helix_dbos.messages import APPENDED, HIDDEN
from helix_dbos.testing import Call, Reply, ScriptedModel
from helix_dbos.wire.sse import EventDecoder
from tests.support.serving import serving
from tests.support.waiting import PATIENCE, eventually


class Notes(BaseModel):
    seen: list[int] = []


class Verdict(BaseModel):
    fair: bool


class Nothing(BaseModel):
    pass


class Desk:
    """`scripts` maps a user's text to the turn's steps: each a `Reply`, or a generator function of deltas."""

    def __init__(self):
        self.model = ScriptedModel(self._reply)
        self.reset()

    def reset(self):
        self.id = uuid.uuid4().hex
        self.scripts, self.ran, self.gate = {}, Counter(), asyncio.Event()
        self.allow = lambda access: (
            access.session is None or access.session.user_id == access.principal.user_id
        )

    def _reply(self, messages):
        at = max(at for at, m in enumerate(messages) if m.role == "user" and HIDDEN not in m.metadata)
        text = re.sub(r'^\[From "\w+"\] ', "", messages[at].text)
        steps = self.scripts.get(text) or [Reply(f"Re: {text}")]
        step = steps[sum(m.role == "assistant" and APPENDED not in m.metadata for m in messages[at:])]
        return step() if callable(step) else step

    def gated(self, before, after):
        """A step that stops in mid-reply until `gate` is set."""

        async def step():
            if before:
                yield before
            await self.gate.wait()
            yield Reply(after)

        return step

    def _agents(self):
        @tool
        async def look_up(ctx: ToolContext[Notes], order: int = 7) -> dict:
            """Find an order."""
            self.ran["look_up"] += 1
            ctx.emit("progress", {"order": order})
            ctx.state.seen.append(order)
            return {"order": order}

        @tool(requires_approval=True)
        async def refund(order: int = 7) -> str:
            """Refund an order."""
            self.ran["refund"] += 1
            return f"refunded {order}"

        @tool(sequential=True)
        async def close_case() -> None:
            """Close the case, after the calls before it."""
            self.ran["close_case"] += 1

        @tool
        async def connect() -> None:
            """Fail, quoting a secret."""
            raise ConnectionError("No way in with password=hunter2")

        @tool
        async def ship(ctx: ToolContext) -> WaitFor:
            """Wait for the warehouse."""
            return WaitFor(ctx.session_id)

        @tool(requires_approval=True)
        async def pay(ctx: ToolContext) -> WaitFor:
            """Pay, and wait for the bank."""
            return WaitFor(ctx.session_id)

        @tool
        async def linger() -> None:
            """Run until the gate opens."""
            self.ran["linger"] += 1
            await self.gate.wait()

        locate = client_tool("locate", description="Where the user is.", input=Nothing)
        clerk = Agent("clerk", model=self.model, tools=[refund, locate, connect])
        tools = [look_up, refund, close_case, connect, ship, pay, linger, locate, clerk.as_tool()]
        native = ModelCapabilities(forced_tool_choice=False, native_output=True)
        return [
            Agent("desk", model=self.model, state_type=Notes, tools=tools),
            Agent("judge", model=self.model, output_type=Verdict, tools=[refund]),
            Agent("native", model=self.model, output_type=Verdict, capabilities=native),
        ]

    @asynccontextmanager
    async def served(self, database_url, *, worker=True, **routes):
        """Serve each agent's chat under its name, and the desk's again under each `on_busy` that takes mail.

        The header `X-User` says who is calling.
        """
        self.agents = {agent.name: agent for agent in self._agents()}
        options = {"worker": worker, "drain_timeout": 1, "max_result_bytes": 10_000}
        self.helix = Helix(database_url, agents=list(self.agents.values()), **options)
        mounts = {name: {"chat_agent": name} for name in self.agents}
        mounts |= {mode: {"chat_agent": "desk", "on_busy": mode} for mode in ("queue", "steer")}
        apps = {
            name: self.helix.asgi(
                authenticate=lambda request: request.headers.get("x-user", "customer"),
                authorize=lambda access: self.allow(access),
                **own | routes,
            )
            for name, own in mounts.items()
        }
        app = Router([Mount(f"/{name}", app) for name, app in apps.items()])
        async with (
            self.helix,
            serving(app) as self.url,
            httpx.AsyncClient(base_url=self.url, timeout=PATIENCE, trust_env=False) as self.http,
        ):
            yield self

    async def post(self, *messages, user="customer", agent="desk", **fields):
        body = {"id": self.id, "messages": messages, "trigger": "submit-message", **fields}
        return await self.http.post(f"/{agent}/chat", json=body, headers={"x-user": user})

    async def history(self):
        return (await self.http.get(f"/desk/chat/{self.id}/messages")).raise_for_status().json()

    async def stored(self):
        """The text of each message that the model would be sent."""
        return [message.text for message in (await self.helix.snapshot(self.id)).messages]

    async def lingering(self, agent="desk"):
        """Begin a turn that says "Wait. " and runs a tool until `gate` is set. Returns the request's task."""
        self.scripts["Go"] = [Reply("Wait. ", [Call("linger")]), Reply("Done.")]
        request = asyncio.create_task(self.post(user("Go"), agent=agent))
        await eventually(lambda: self.ran["linger"])
        return request

    async def mailed(self, message, **options):
        """Post a message, and return the request's task once the message is in the mailbox."""
        request = asyncio.create_task(self.post(message, **options))
        await self.until_waiting(message["parts"][0]["text"])
        return request

    async def until_waiting(self, text):
        async def it_waits():
            return text in [mail.text for mail in await self.helix.mailbox(self.id)]

        await eventually(it_waits)

    async def replay(self, message_id):
        return await self.http.get(f"/desk/chat/{self.id}/stream", params={"replay": message_id})

    async def stop(self):
        (await self.http.post(f"/desk/chat/{self.id}/stop")).raise_for_status()


def calls(*names):
    return Reply(calls=[Call(name) for name in names])


def user(text, id="u1"):
    return {"id": id, "role": "user", "parts": [{"type": "text", "text": text}]}


def chunks_of(response):
    """The chunks of a UI message stream that has been read to its end."""
    assert response.status_code == 200, response.text
    assert response.headers["x-vercel-ai-ui-message-stream"] == "v1"
    *events, last = [event.data for event in EventDecoder().feed(response.content)]
    assert last == "[DONE]"
    return [json.loads(event) for event in events]


def text_of(chunks):
    return "".join(chunk["delta"] for chunk in chunks if chunk["type"] == "text-delta")


def answering(chunks, *answers):
    """The reply that these chunks began, as a page posts it with an answer to each of the calls put to it."""
    asked = [c for c in chunks if c["type"] == "tool-input-available" and not c["providerExecuted"]]
    parts = [
        {"type": f"tool-{call['toolName']}", "toolCallId": call["toolCallId"], "input": {}, **answer}
        for call, answer in zip(asked, answers, strict=True)
    ]
    return {"id": chunks[0]["messageId"], "role": "assistant", "parts": parts}


def output(value):
    return {"state": "output-available", "output": value}


APPROVED = {"state": "approval-responded", "approval": {"id": "any", "approved": True}}
UNANSWERED = {"state": "input-available"}


def error_in(chunks):
    [error] = [json.loads(chunk["errorText"]) for chunk in chunks if chunk["type"] == "error"]
    return error


def rejections_in(chunks):
    return [chunk["data"]["reason"] for chunk in chunks if chunk["type"] == "data-resume-rejected"]


def assert_refused(response, status, code):
    """A typed failure, answered before any stream has opened. Returns its text."""
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json"), (
        response.text
    )
    assert response.json()["code"] == code
    assert status == 413 or response.json().keys() == {"error", "code"}
    return response.json()["error"]
