"""The providers' wire formats: how each streams a reply, and where a request holds its history.

`history` reads a request into tuples that are the same for every provider:
`("user", text)`, `("assistant", text)`, `("call", id, name, arguments)`, `("result", id, content)`,
`("thought", text, signature)` and `("file", the provider's own form)`.
"""

import base64
import json
import os
import re
import struct
import zlib
from dataclasses import dataclass
from types import MappingProxyType

INPUT_TOKENS, CACHED_TOKENS, OUTPUT_TOKENS = 30, 20, 7


@dataclass(frozen=True)
class Thought:
    """A reasoning block. Without text it is redacted. Signatures are base64, as Google's must be."""

    text: str
    signature: str


@dataclass(frozen=True)
class WireCall:
    id: str
    name: str
    arguments: str


class Turn:
    """A reply: text, `Thought` and `WireCall` blocks in order. `finish` is stop, length or filter.

    Any other `finish` goes out as it is, in the provider's own field.
    """

    def __init__(self, *blocks, finish="stop"):
        self.blocks = blocks
        self.finish = "calls" if finish == "stop" and isinstance(blocks[-1], WireCall) else finish


def _halves(text):
    return [half for half in (text[: len(text) // 2], text[len(text) // 2 :]) if half]


def sse(*events):
    """Frame events. Those with a `type` are named for it."""
    return b"".join(
        (f"event: {event['type']}\n" if "type" in event else "").encode()
        + f"data: {json.dumps(event)}\n\n".encode()
        for event in events
    )


def _blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


class Protocol:
    """What most providers share: server-sent events, and errors that are told apart by their bodies."""

    other_variables = MappingProxyType({})

    def event_ends(self, body):
        return [gap.end() for gap in re.finditer(b"\n\n", body)]

    def error_event(self, failure):
        return sse(self.error(failure))


class Chat(Protocol):
    model = "openai-chat:gpt-4o"
    url_variable, key_variable = "OPENAI_BASE_URL", "OPENAI_API_KEY"
    base_path, path = "/v1", "/v1/chat/completions"
    final_marker = '"finish_reason": "'
    too_long = ("This model's maximum context length is 128000 tokens.", "context_length_exceeded")

    def stream(self, turn):
        reason = {"calls": "tool_calls", "filter": "content_filter"}.get(turn.finish, turn.finish)
        deltas = [{"role": "assistant", "content": ""}]
        for index, block in enumerate(turn.blocks):
            deltas += self._deltas(index, block)
        choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
        choices.append({"index": 0, "delta": {}, "finish_reason": reason})
        usage = {
            "prompt_tokens": INPUT_TOKENS,
            "completion_tokens": OUTPUT_TOKENS,
            "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
            "prompt_tokens_details": {"cached_tokens": CACHED_TOKENS},
        }
        head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "gpt-4o"}
        chunks = [head | {"choices": [choice]} for choice in choices]
        return sse(*chunks, head | {"choices": [], "usage": usage}) + b"data: [DONE]\n\n"

    def _deltas(self, index, block):
        match block:
            case Thought():
                return [{"reasoning_content": half} for half in _halves(block.text)]
            case WireCall():
                pieces = [{"id": block.id, "type": "function", "function": {"name": block.name}}]
                pieces += [{"function": {"arguments": half}} for half in _halves(block.arguments)]
                return [{"tool_calls": [{"index": index, **piece}]} for piece in pieces]
        return [{"content": half} for half in _halves(block)]

    def error(self, failure):
        kind = "server_error" if failure.status >= 500 else "invalid_request_error"
        return {"error": {"message": failure.message, "type": kind, "param": None, "code": failure.code}}

    def instructions(self, body):
        return [item["content"] for item in body["messages"] if item["role"] in ("system", "developer")]

    def forced_tool(self, body):
        choice = body["tool_choice"]
        return choice["function"]["name"] if isinstance(choice, dict) else None

    def output_schema(self, body):
        return body["response_format"]["json_schema"]["schema"]

    def history(self, body):
        for message in body["messages"]:
            if message["role"] == "tool":
                yield "result", message["tool_call_id"], message["content"]
            elif message["role"] in ("user", "assistant"):
                if "reasoning_content" in message:
                    yield "thought", message["reasoning_content"], None
                for block in _blocks(message.get("content")):
                    yield (message["role"], block["text"]) if "text" in block else ("file", block)
                for call in message.get("tool_calls", []):
                    function = call["function"]
                    yield "call", call["id"], function["name"], json.loads(function["arguments"])


class Compatible(Chat):
    model = "openai-compatible:local-model"
    too_long = ("the request exceeds the available context size, try increasing it", None)


class Ollama(Compatible):
    model = "ollama:qwen3"
    url_variable, key_variable = "OLLAMA_BASE_URL", "OLLAMA_API_KEY"


class OpenRouter(Chat):
    model = "openrouter:openai/gpt-4o"
    url_variable, key_variable = "OPENROUTER_BASE_URL", "OPENROUTER_API_KEY"
    too_long = ("This endpoint's maximum context length is 128000 tokens. However, you requested more.", None)

    def stream(self, turn):
        return b": OPENROUTER PROCESSING\n\n" + super().stream(turn)

    def error(self, failure):
        return {"error": {"code": failure.status, "message": failure.message}}


class Azure(Chat):
    model = "azure:gpt-4o"
    url_variable, key_variable = "AZURE_OPENAI_ENDPOINT", "AZURE_OPENAI_API_KEY"
    other_variables = MappingProxyType({"OPENAI_API_VERSION": "2024-10-21"})
    base_path, path = "", "/openai/deployments/gpt-4o/chat/completions?api-version=2024-10-21"

    def stream(self, turn):
        """The content filter's verdict on the prompt comes first, in a chunk whose other fields are blank."""
        blank = {"id": "", "object": "", "created": 0, "model": "", "choices": []}
        verdict = {"prompt_filter_results": [{"prompt_index": 0, "content_filter_results": {}}]}
        return sse(blank | verdict) + super().stream(turn)


class Responses(Chat):
    model = "openai:gpt-5.4"
    path = "/v1/responses"
    final_marker = "response.completed"

    def stream(self, turn):
        response = {"id": "resp_1", "object": "response", "created_at": 1, "model": "gpt-5.4", "output": []}
        events = [{"type": "response.created", "response": response | {"status": "in_progress"}}]
        items = []
        for index, block in enumerate(turn.blocks):
            empty, deltas, whole = self._item(index, block)
            place = {"output_index": index}
            events.append({"type": "response.output_item.added", "item": empty, **place})
            events += [{**delta, "item_id": empty["id"], **place} for delta in deltas]
            events.append({"type": "response.output_item.done", "item": empty | whole, **place})
            items.append(empty | whole)
        usage = {
            "input_tokens": INPUT_TOKENS,
            "output_tokens": OUTPUT_TOKENS,
            "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
            "input_tokens_details": {"cached_tokens": CACHED_TOKENS},
            "output_tokens_details": {"reasoning_tokens": 0},
        }
        reasons = {"stop": None, "calls": None, "length": "max_output_tokens", "filter": "content_filter"}
        reason = reasons.get(turn.finish, turn.finish)
        status = "incomplete" if reason else "completed"
        last = {"status": status, "output": items, "usage": usage}
        last["incomplete_details"] = reason and {"reason": reason}
        events.append({"type": f"response.{status}", "response": response | last})
        return sse(*(event | {"sequence_number": number} for number, event in enumerate(events)))

    def _item(self, index, block):
        match block:
            case Thought():
                summary = [{"type": "summary_text", "text": block.text}] if block.text else []
                start = {"type": "response.reasoning_summary_part.added", "summary_index": 0}
                deltas = [start | {"part": part | {"text": ""}} for part in summary]
                kind = {"type": "response.reasoning_summary_text.delta", "summary_index": 0}
                deltas += [kind | {"delta": half} for half in _halves(block.text)]
                empty = {"type": "reasoning", "id": f"rs_{index}", "summary": []}
                return empty, deltas, {"summary": summary, "encrypted_content": block.signature}
            case WireCall():
                kind = {"type": "response.function_call_arguments.delta"}
                empty = {"type": "function_call", "id": f"fc_{index}", "call_id": block.id, "arguments": ""}
                deltas = [kind | {"delta": half} for half in _halves(block.arguments)]
                return empty | {"name": block.name}, deltas, {"arguments": block.arguments}
        kind = {"type": "response.output_text.delta", "content_index": 0, "logprobs": []}
        empty = {"type": "message", "id": f"msg_{index}", "role": "assistant", "content": []}
        content = [{"type": "output_text", "text": block, "annotations": []}]
        return empty, [kind | {"delta": half} for half in _halves(block)], {"content": content}

    def instructions(self, body):
        inline = [item["content"] for item in body["input"] if item.get("role") in ("system", "developer")]
        return [body["instructions"], *inline] if "instructions" in body else inline

    def forced_tool(self, body):
        return body["tool_choice"]["name"] if isinstance(body["tool_choice"], dict) else None

    def output_schema(self, body):
        return body["text"]["format"]["schema"]

    def history(self, body):
        for item in body["input"]:
            match item.get("type"):
                case "reasoning":
                    text = "".join(part["text"] for part in item["summary"])
                    yield "thought", text, item.get("encrypted_content")
                case "function_call":
                    yield "call", item["call_id"], item["name"], json.loads(item["arguments"])
                case "function_call_output":
                    yield "result", item["call_id"], item["output"]
                case _:
                    for block in _blocks(item["content"]):
                        yield (item["role"], block["text"]) if "text" in block else ("file", block)


class Anthropic(Protocol):
    model = "anthropic:claude-sonnet-4-6"
    url_variable, key_variable = "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY"
    base_path, path = "", "/v1/messages"
    final_marker = "message_delta"
    too_long = ("prompt is too long: 250000 tokens > 200000 maximum", None)

    def stream(self, turn):
        usage = {"input_tokens": INPUT_TOKENS - CACHED_TOKENS, "cache_read_input_tokens": CACHED_TOKENS}
        message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "claude-sonnet-4-6"}
        message |= {"content": [], "usage": usage | {"output_tokens": 1}}
        events = [{"type": "message_start", "message": message}]
        for index, block in enumerate(turn.blocks):
            start, deltas = self._block(block)
            events.append({"type": "content_block_start", "index": index, "content_block": start})
            events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
            events.append({"type": "content_block_stop", "index": index})
        reasons = {"stop": "end_turn", "calls": "tool_use", "length": "max_tokens", "filter": "refusal"}
        ending = {"stop_reason": reasons.get(turn.finish, turn.finish)}
        last = {"delta": ending, "usage": {"output_tokens": OUTPUT_TOKENS}}
        return sse(*events, {"type": "message_delta", **last}, {"type": "message_stop"})

    def _block(self, block):
        match block:
            case Thought(text=""):
                return {"type": "redacted_thinking", "data": block.signature}, []
            case Thought():
                deltas = [{"type": "thinking_delta", "thinking": half} for half in _halves(block.text)]
                deltas.append({"type": "signature_delta", "signature": block.signature})
                return {"type": "thinking", "thinking": "", "signature": ""}, deltas
            case WireCall():
                start = {"type": "tool_use", "id": block.id, "name": block.name, "input": {}}
                pieces = ["", *_halves(block.arguments)]
                return start, [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
        return {"type": "text", "text": ""}, [{"type": "text_delta", "text": half} for half in _halves(block)]

    def error(self, failure):
        kinds = {400: "invalid_request", 401: "authentication", 429: "rate_limit", 529: "overloaded"}
        kind = kinds.get(failure.status, "api")
        return {"type": "error", "error": {"type": f"{kind}_error", "message": failure.message}}

    def instructions(self, body):
        return [block["text"] for block in _blocks(body.get("system"))]

    def forced_tool(self, body):
        return body["tool_choice"].get("name")

    def output_schema(self, body):
        return body["output_config"]["format"]["schema"]

    def history(self, body):
        for message in body["messages"]:
            for block in _blocks(message["content"]):
                match block["type"]:
                    case "text":
                        yield message["role"], block["text"]
                    case "thinking":
                        yield "thought", block["thinking"], block["signature"]
                    case "redacted_thinking":
                        yield "thought", "", block["data"]
                    case "tool_use":
                        yield "call", block["id"], block["name"], block["input"]
                    case "tool_result":
                        text = "".join(part["text"] for part in _blocks(block["content"]))
                        yield "result", block["tool_use_id"], {"error": text} if block["is_error"] else text
                    case _:
                        yield "file", block


class Google(Protocol):
    """Gemini signs the part that follows a thought, so a redacted thought is only that signature."""

    model = "google:gemini-3-flash-preview"
    url_variable, key_variable = "GOOGLE_GEMINI_BASE_URL", "GOOGLE_API_KEY"
    base_path, path = "", ":streamGenerateContent"
    final_marker = "finishReason"
    too_long = (
        "The input token count (2000000) exceeds the maximum number of tokens allowed (1048576).",
        None,
    )

    def stream(self, turn):
        parts, signature = [], {}
        for block in turn.blocks:
            match block:
                case Thought():
                    new = [{"text": half, "thought": True} for half in _halves(block.text)]
                case WireCall():
                    call = {"id": block.id, "name": block.name, "args": json.loads(block.arguments or "{}")}
                    new = [{"functionCall": call}]
                case _:
                    new = [{"text": half} for half in _halves(block)]
            parts += [part | signature for part in new[:1]] + new[1:]
            signature = {"thoughtSignature": block.signature} if isinstance(block, Thought) else {}
        candidates = [{"content": {"role": "model", "parts": [part]}} for part in parts]
        reasons = {"length": "MAX_TOKENS", "filter": "SAFETY", "malformed": "MALFORMED_FUNCTION_CALL"}
        candidates[-1]["finishReason"] = ({"stop": "STOP", "calls": "STOP"} | reasons).get(
            turn.finish, turn.finish
        )
        usage = {
            "promptTokenCount": INPUT_TOKENS,
            "cachedContentTokenCount": CACHED_TOKENS,
            "candidatesTokenCount": OUTPUT_TOKENS,
        }
        head = {"responseId": "r1", "modelVersion": "gemini-3-flash-preview", "usageMetadata": usage}
        return sse(*(head | {"candidates": [candidate]} for candidate in candidates))

    def error(self, failure):
        statuses = {400: "INVALID_ARGUMENT", 401: "UNAUTHENTICATED", 429: "RESOURCE_EXHAUSTED"}
        status = statuses.get(failure.status, "UNAVAILABLE")
        return {"error": {"code": failure.status, "message": failure.message, "status": status}}

    def instructions(self, body):
        return [part["text"] for part in body.get("systemInstruction", {}).get("parts", [])]

    def forced_tool(self, body):
        config = body["toolConfig"]["functionCallingConfig"]
        return config["allowedFunctionNames"][0] if config["mode"] == "ANY" else None

    def output_schema(self, body):
        return body["generationConfig"]["responseJsonSchema"]

    def history(self, body):
        for content in body["contents"]:
            thought = ""
            for part in content["parts"]:
                signature = part.get("thoughtSignature", "")
                if signature and not signature.startswith("c2tpcF90"):  # The stand-in for "not signed".
                    yield "thought", thought, signature
                thought = part["text"] if part.get("thought") else ""
                if call := part.get("functionCall"):
                    yield "call", call["id"], call["name"], call["args"]
                elif result := part.get("functionResponse"):
                    yield "result", result["id"], result["response"].get("return_value", result["response"])
                elif "text" not in part:
                    yield "file", part
                elif not thought:
                    yield "assistant" if content["role"] == "model" else "user", part["text"]


def _aws_event(payload, **headers):
    """One message of AWS's binary event stream: lengths, string headers and a payload, with two checksums."""
    head = b""
    for name, value in headers.items():
        name = ":" + name.replace("_", "-")
        head += struct.pack(
            f">B{len(name)}sBH{len(value)}s", len(name), name.encode(), 7, len(value), value.encode()
        )
    body = json.dumps(payload).encode()
    lengths = struct.pack(">II", 16 + len(head) + len(body), len(head))
    message = lengths + struct.pack(">I", zlib.crc32(lengths)) + head + body
    return message + struct.pack(">I", zlib.crc32(message))


class Bedrock(Protocol):
    model = "bedrock:us.anthropic.claude-sonnet-4-6"
    url_variable, key_variable = "AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "AWS_SESSION_TOKEN"
    other_variables = MappingProxyType(
        {
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "test-id",
            "AWS_SECRET_ACCESS_KEY": "test-secret",
            # So that boto3 looks for settings and credentials nowhere else.
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
    )
    base_path, path = "", "/converse-stream"
    final_marker = "messageStop"
    too_long = ("Input is too long for requested model.", "ValidationException")

    def stream(self, turn):
        events = [("messageStart", {"role": "assistant"})]
        for index, block in enumerate(turn.blocks):
            place = {"contentBlockIndex": index}
            if isinstance(block, WireCall):
                start = {"toolUse": {"toolUseId": block.id, "name": block.name}}
                events.append(("contentBlockStart", place | {"start": start}))
            events += [("contentBlockDelta", place | {"delta": delta}) for delta in self._deltas(block)]
            events.append(("contentBlockStop", place))
        reasons = {
            "stop": "end_turn",
            "calls": "tool_use",
            "length": "max_tokens",
            "filter": "content_filtered",
        }
        events.append(("messageStop", {"stopReason": reasons.get(turn.finish, turn.finish)}))
        usage = {
            "inputTokens": INPUT_TOKENS - CACHED_TOKENS,
            "cacheReadInputTokens": CACHED_TOKENS,
            "outputTokens": OUTPUT_TOKENS,
            "totalTokens": INPUT_TOKENS + OUTPUT_TOKENS,
        }
        events.append(("metadata", {"usage": usage, "metrics": {"latencyMs": 1}}))
        return b"".join(
            _aws_event(payload, message_type="event", event_type=kind) for kind, payload in events
        )

    def _deltas(self, block):
        match block:
            case Thought(text=""):
                return [
                    {
                        "reasoningContent": {
                            "redactedContent": base64.b64encode(block.signature.encode()).decode()
                        }
                    }
                ]
            case Thought():
                pieces = [*({"text": half} for half in _halves(block.text)), {"signature": block.signature}]
                return [{"reasoningContent": piece} for piece in pieces]
            case WireCall():
                return [{"toolUse": {"input": half}} for half in _halves(block.arguments)]
        return [{"text": half} for half in _halves(block)]

    def event_ends(self, body):
        ends = [0]
        while ends[-1] < len(body):
            ends.append(ends[-1] + int.from_bytes(body[ends[-1] : ends[-1] + 4]))
        return ends[1:]

    def error(self, failure):
        return {"message": failure.message, **({"__type": failure.code} if failure.code else {})}

    def error_event(self, failure):
        return _aws_event(
            self.error(failure), message_type="exception", exception_type="serviceUnavailableException"
        )

    def instructions(self, body):
        return [block["text"] for block in body.get("system", []) if "cachePoint" not in block]

    def forced_tool(self, body):
        return body["toolConfig"].get("toolChoice", {}).get("tool", {}).get("name")

    def output_schema(self, body):
        return json.loads(body["outputConfig"]["textFormat"]["structure"]["jsonSchema"]["schema"])

    def history(self, body):
        for message in body["messages"]:
            for block in message["content"]:
                match block:
                    case {"text": text}:
                        yield message["role"], text
                    case {"reasoningContent": {"reasoningText": thought}}:
                        yield "thought", thought["text"], thought["signature"]
                    case {"reasoningContent": {"redactedContent": data}}:
                        yield "thought", "", base64.b64decode(data).decode()
                    case {"toolUse": call}:
                        yield "call", call["toolUseId"], call["name"], call["input"]
                    case {"toolResult": result}:
                        text = "".join(part["text"] for part in result["content"])
                        yield (
                            "result",
                            result["toolUseId"],
                            {"error": text} if result.get("status") == "error" else text,
                        )
                    case {"cachePoint": _}:
                        pass
                    case _:
                        yield "file", block


PROTOCOLS = {
    "chat": Chat(),
    "compatible": Compatible(),
    "responses": Responses(),
    "anthropic": Anthropic(),
    "google": Google(),
    "openrouter": OpenRouter(),
    "azure": Azure(),
    "ollama": Ollama(),
    "bedrock": Bedrock(),
}
