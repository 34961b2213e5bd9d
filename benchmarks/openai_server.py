"""The fake model behind OpenAI's Chat Completions API, on loopback, in a process of its own."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from benchmarks.fake import MODEL_NAME, kilobyte, next_call
from benchmarks.loopback import Response, serve, server_process

_USAGE = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}


@asynccontextmanager
async def openai_server() -> AsyncIterator[str]:
    """Yield the base URL."""
    async with server_process(__name__) as url:
        yield f"{url}/v1"


def _answer(path: str, request: dict[str, Any]) -> Response:
    last = request["messages"][-1]
    return 200, *reply(request, next_call(last.get("tool_call_id") or last["content"]), _USAGE)


def reply(request: dict[str, Any], call: str | None, usage: dict[str, Any]) -> tuple[str, str]:
    """The content type and the body of a reply that makes a call, or else has 1 KB of text."""
    message: dict[str, Any] = {"role": "assistant", "content": None}
    if call:
        function = {"name": "fetch", "arguments": "{}"}
        message["tool_calls"] = [{"index": 0, "id": call, "type": "function", "function": function}]
    else:
        message["content"] = kilobyte()
    ending = {"index": 0, "finish_reason": "tool_calls" if call else "stop"}
    head = {"id": "reply", "created": 1, "model": MODEL_NAME, "object": "chat.completion"}
    if not request.get("stream"):
        whole = head | {"choices": [ending | {"message": message}], "usage": usage}
        return "application/json", json.dumps(whole)
    head["object"] = "chat.completion.chunk"
    chunks = [
        {"choices": [{"index": 0, "finish_reason": None, "delta": message}]},
        {"choices": [ending | {"delta": {}}]},
        {"choices": [], "usage": usage},
    ]
    events = [*(json.dumps(head | chunk) for chunk in chunks), "[DONE]"]
    return "text/event-stream", "".join(f"data: {event}\n\n" for event in events)


if __name__ == "__main__":
    serve(_answer)
