"""The fake model behind Anthropic's and OpenAI's APIs, with a window and a prompt cache, in a process of its own.

A token is four bytes of a block's JSON, and an image is 1,600. Both providers cache a prefix of at least 1,024 tokens.
OpenAI does so unasked, in steps of 128. Anthropic caches at each marker, and looks for a hit up to 20 blocks before it.
"""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager
from itertools import accumulate
from typing import Any

from benchmarks.fake import next_call
from benchmarks.loopback import Response, serve, server_process
from benchmarks.sdk_server import Json, anthropic_reply, openai_reply

MODELS = {"anthropic": "claude-sonnet-4-6", "openai": "gpt-4.1"}
_IMAGE_TOKENS, _SHORTEST_CACHED, _OPENAI_STEP, _LOOKBACK = 1600, 1024, 128, 20
_OUTPUT_TOKENS = 20


def provider_server(window: int) -> AbstractAsyncContextManager[str]:
    """Yields its URL, where `/billed` gives the tokens that it has billed."""
    return server_process(__name__, str(window))


def _listed(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _blocks(request: Json) -> Iterator[Json]:
    yield from request.get("tools", [])
    yield from _listed(request.get("system"))
    for message in request["messages"]:
        for block in [*_listed(message.get("content")), *message.get("tool_calls", [])]:
            yield {"role": message["role"], **block}


class Provider:
    def __init__(self, window: int) -> None:
        self.billed: Counter[str] = Counter()
        self._window = window
        self._cached: set[int] = set()

    def answer(self, path: str, request: Json) -> Response:
        if path == "/billed":
            return 200, "application/json", json.dumps(self.billed)
        anthropic = "/messages" in path
        blocks = list(_blocks(request))
        texts = [json.dumps({key: block[key] for key in block if key != "cache_control"}) for block in blocks]
        sizes = (
            _IMAGE_TOKENS if "image" in block.get("type", "") else len(text) // 4
            for block, text in zip(blocks, texts, strict=True)
        )
        totals = list(accumulate(sizes))
        if totals[-1] > self._window:
            self.billed["refused"] += 1
            error = {
                "type": "invalid_request_error",
                "code": "context_length_exceeded",
                "message": "prompt is too long",
            }
            return 400, "application/json", json.dumps({"type": "error", "error": error})
        prefixes = list(accumulate(map(hash, texts), lambda *pair: hash(pair)))
        marked = [place for place, block in enumerate(blocks) if "cache_control" in block]
        marked += [len(blocks) - 1] if "cache_control" in request else []
        read, written = self._use_cache(prefixes, totals, marked if anthropic else None)
        self.billed.update(input=totals[-1], read=read, written=written, output=_OUTPUT_TOKENS)
        call = None
        if request.get("tools"):  # Otherwise it is asked for a summary.
            last = request["messages"][-1].get("tool_call_id") or blocks[-1].get("tool_use_id")
            call = next_call(last or blocks[-1]["text"])
        else:
            self.billed["summaries"] += 1
        if anthropic:
            usage = {"cache_read_input_tokens": read, "cache_creation_input_tokens": written}
            usage |= {"input_tokens": totals[-1] - read - written, "output_tokens": _OUTPUT_TOKENS}
            return 200, *anthropic_reply(request, call, usage)
        counts = {"prompt_tokens": totals[-1], "completion_tokens": _OUTPUT_TOKENS}
        counts |= {"total_tokens": totals[-1] + _OUTPUT_TOKENS}
        return 200, *openai_reply(request, call, counts | {"prompt_tokens_details": {"cached_tokens": read}})

    def _use_cache(self, prefixes: list[int], totals: list[int], marked: list[int] | None) -> tuple[int, int]:
        """The tokens that are read from the cache, and those that are billed as written to it."""
        places = range(len(prefixes))
        searched = (
            places if marked is None else [p for p in places if any(0 <= m - p <= _LOOKBACK for m in marked)]
        )
        read = max((totals[place] for place in searched if prefixes[place] in self._cached), default=0)
        stored = [
            place for place in (places if marked is None else marked) if totals[place] >= _SHORTEST_CACHED
        ]
        self._cached.update(prefixes[place] for place in stored)
        if marked is None:
            return read - read % _OPENAI_STEP, 0
        return read, max([read, *(totals[place] for place in stored)]) - read


if __name__ == "__main__":
    serve(Provider(int(sys.argv[1])).answer)
