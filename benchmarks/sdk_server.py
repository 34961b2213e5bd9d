"""The fake model behind OpenAI's and Anthropic's APIs, on loopback, in a process of its own."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from benchmarks.fake import Provider, kilobyte, next_call
from benchmarks.loopback import Response, serve, server_process

Json = dict[str, Any]


@asynccontextmanager
async def sdk_server(sdk: str) -> AsyncIterator[Provider]:
    async with server_process(__name__) as url:
        yield Provider(sdk, f"{url}/v1" if sdk == "openai" else url)


def _answer(path: str, request: Json) -> Response:
    last = request["messages"][-1]
    if "/messages" not in path:
        call = next_call(last.get("tool_call_id") or last["content"])
        return 200, *openai_reply(
            request, call, {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        )
    block = {"text": last["content"]} if isinstance(last["content"], str) else last["content"][-1]
    call = next_call(block.get("tool_use_id") or block["text"])
    return 200, *anthropic_reply(request, call, {"input_tokens": 1, "output_tokens": 1})


def openai_reply(request: Json, call: str | None, usage: Json) -> tuple[str, str]:
    """The content type and the body of a reply that makes a call, or else has 1 KB of text."""
    message: Json = {"role": "assistant", "content": None}
    if call:
        function = {"name": "fetch", "arguments": "{}"}
        message["tool_calls"] = [{"index": 0, "id": call, "type": "function", "function": function}]
    else:
        message["content"] = kilobyte()
    ending = {"index": 0, "finish_reason": "tool_calls" if call else "stop"}
    head = {"id": "reply", "created": 1, "model": request["model"], "object": "chat.completion"}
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


def anthropic_reply(request: Json, call: str | None, usage: Json) -> tuple[str, str]:
    """The same for Anthropic's Messages API."""
    block = (
        {"type": "tool_use", "id": call, "name": "fetch", "input": {}}
        if call
        else {"type": "text", "text": kilobyte()}
    )
    ending = {"stop_reason": "tool_use" if call else "end_turn"}
    message = {
        "id": "reply",
        "type": "message",
        "role": "assistant",
        "model": request["model"],
        "usage": usage,
    }
    if not request.get("stream"):
        return "application/json", json.dumps(message | ending | {"content": [block]})
    events = [
        {"type": "message_start", "message": message | {"content": []}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": ending, "usage": usage},
        {"type": "message_stop"},
    ]
    return "text/event-stream", "".join(
        f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events
    )


if __name__ == "__main__":
    serve(_answer)
