"""Reading a request's body, and refusing a bad one before anything is written."""

import json
from typing import NoReturn

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request

from helix_dbos.errors import InvalidInputError
from helix_dbos.server.parsing import check_count_text
from helix_dbos.values.json import MAX_DEPTH, JsonObject, clean_text, to_json_value
from helix_dbos.wire.failures import RequestRefused

_PARSED_ON_THE_LOOP_BYTES = 64 * 1024


def sends_json(request: Request) -> bool:
    """Whether the body is declared as JSON. Another site can post other types with no CORS check, cookies and all."""
    return request.headers.get("content-type", "").partition(";")[0].strip().lower() == "application/json"


async def read_json(request: Request, max_bytes: int, *, storable: bool) -> JsonObject:
    """Return a request's JSON object, safe to store if `storable`. An oversized body is refused as it arrives."""
    if not sends_json(request):
        raise RequestRefused(415, "The body must be JSON, sent with Content-Type: application/json.")
    raw = await _read(request, max_bytes)
    parse = _parse_storable if storable else _parse
    return parse(raw) if len(raw) <= _PARSED_ON_THE_LOOP_BYTES else await run_in_threadpool(parse, raw)


async def _read(request: Request, max_bytes: int) -> bytearray:
    too_large = RequestRefused(413, f"The body is over the limit of {max_bytes} bytes.")
    if check_count_text(request.headers.get("content-length", "0"), "Content-Length") > max_bytes:
        raise too_large
    raw = bytearray()
    try:
        async for piece in request.stream():
            raw += piece
            if len(raw) > max_bytes:
                raise too_large
    except ClientDisconnect:
        raise InvalidInputError("The connection closed before the body ended.") from None
    return raw


def _parse(raw: bytearray) -> JsonObject:
    try:
        # The standard parser, unlike pydantic's, lets a lone surrogate through to be replaced.
        body = json.loads(raw.decode("utf-8-sig"), parse_constant=_refuse_constant)
    except RecursionError:
        raise InvalidInputError(f"The body nests more than {MAX_DEPTH} levels deep.") from None
    except ValueError as error:
        raise InvalidInputError(f"The body is not valid JSON in UTF-8: {error}.") from None
    if not isinstance(body, dict):
        raise InvalidInputError("The body must be a JSON object.")
    return body


def _parse_storable(raw: bytearray) -> JsonObject:
    return {clean_text(key): to_json_value(value, key[:40]) for key, value in _parse(raw).items()}


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")
