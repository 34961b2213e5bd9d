"""Failures over HTTP: the status and body that each one gets, and the error that a client rebuilds from them."""

from dataclasses import dataclass

from pydantic.alias_generators import to_camel, to_snake

from helix_dbos.errors import CompletionUnsupportedError, ErrorDetail, HelixError, StateSizeExceededError
from helix_dbos.values.json import Json, JsonObject
from helix_dbos.wire.model import Body, Count, Omittable
from helix_dbos.wire.scrubbing import scrub

MAX_ERROR_CHARS = 256
_REFUSAL_CODES = {401: "auth_required", 403: "auth_forbidden", 404: "not_found"}


class RequestRefused(HelixError):
    """A request that is turned away for how it was made, or by whom, under a status of its own."""

    def __init__(self, status: int, message: str) -> None:
        usual = "validation_error" if status < 500 else HelixError.code
        super().__init__(message, code=_REFUSAL_CODES.get(status, usual))
        self.status = status


class ErrorBody(Body):
    """A failure. Only `state_size_exceeded` has the optional keys."""

    error: str
    code: str
    retryable: Omittable[bool] = None
    cause: Omittable[str] = None
    limit_bytes: Omittable[Count] = None
    size_bytes: Omittable[Count] = None


@dataclass(frozen=True, slots=True)
class Failure:
    """An error as an HTTP answer."""

    status: int
    body: JsonObject


def failure_of(error: BaseException, *, committed: bool = False) -> Failure:
    """Decide any error's status and body.

    `committed` says that some of the request is stored, or may be, so that sending it again cannot succeed.
    """
    if not isinstance(error, HelixError):
        error = HelixError("The server failed unexpectedly. Its log has the cause.")
    text = scrub(error.message)
    if error.retryable and committed:
        text = f"Re-read the session before sending this again. The failure was: {text}"
    if len(text) > MAX_ERROR_CHARS:
        text = text[: MAX_ERROR_CHARS - 1] + "…"
    size: JsonObject = {}
    if isinstance(error, StateSizeExceededError):
        size = {"retryable": False, "cause": error.operation}
        size |= {"limit_bytes": error.limit_bytes, "size_bytes": error.size_bytes}
    # Not validated: an app may raise an error with any fields, and reporting it must not fail.
    body = ErrorBody.model_construct(error=text, code=error.code, **size)
    return Failure(_status(error, committed), body.model_dump())


def _status(error: HelixError, committed: bool) -> int:
    if isinstance(error, RequestRefused):
        return error.status
    if isinstance(error, StateSizeExceededError):
        return 413
    if error.category == "validation" or isinstance(error, CompletionUnsupportedError):
        return 400
    if error.category == "not_found":
        return 404
    if error.retryable and not committed:
        return 503
    return 409 if error.category == "state" else 500


def error_of(status: int, body: Json, session_id: str | None) -> HelixError | None:
    """Rebuild the error behind an answer. `None` if the body is not one of ours, such as a proxy's page."""
    match body:
        case {"error": str(message), "code": str(code)}:
            fields = {
                "operation": body.get("cause"),
                "session_id": session_id,
                "limit_bytes": body.get("limitBytes"),
                "size_bytes": body.get("sizeBytes"),
                "changed_keys": [],
            }
            record = {"message": message, "code": code, "retryable": status == 503, "fields": fields}
            return HelixError.from_json(record)
    return None


def public_detail(detail: ErrorDetail) -> ErrorDetail:
    """An error's detail as a client may see it."""
    return {**detail, "message": scrub(detail["message"])}


def with_public_error(report: Json) -> Json:
    """A failed call's report as a client may see it. A tool's exception can quote a statement or a path."""
    match report:
        case {"error": str(text)}:
            return {**report, "error": scrub(text)}
    return report


def public_chunk(chunk: JsonObject) -> JsonObject:
    """A chunk as a client may see it. An error that a client reported is left whole."""
    return chunk if chunk.get("fromClient") is True else with_public_error(chunk)


def with_public_detail(holder: JsonObject, key: str) -> JsonObject:
    """Scrub the detail under a key, if there is one. Another service may have written it, in any shape."""
    match holder.get(key):
        case {"message": str(message), **rest}:
            return {**holder, key: {"message": scrub(message), **rest}}
    return holder


def run_error_to_json(error: HelixError, *, full: bool = True) -> JsonObject:
    """The keys that report a run's failure: `errorDetail` and, if `full` and its class has any, `errorFields`."""
    body: JsonObject = {"errorDetail": public_detail(error.detail)}
    record = error.to_json()
    if full and (fields := with_public_detail(record["fields"], "remote_detail")):
        body["errorFields"] = {"type": record["type"]} | {to_camel(name): fields[name] for name in fields}
    return body


def run_error_from_json(body: JsonObject) -> HelixError | None:
    """Read what `run_error_to_json` wrote."""
    if not body.get("errorDetail"):
        return None
    fields = {to_snake(name): value for name, value in body.get("errorFields", {}).items()}
    return HelixError.from_json({**body["errorDetail"], "type": fields.get("type"), "fields": fields})
