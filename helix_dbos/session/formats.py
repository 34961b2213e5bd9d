"""The formats in which sessions are stored, so that two releases can share one database.

A session is kept in the lowest format that can hold it. Format 1 is what the first release can go on with.
Format 2 marks a session that uses something which that release would get wrong. The database hides it from that one.

The code works with keyed objects. The first release reads three of them as arrays of a fixed length, so their
first keys are still stored as arrays. Further keys of `progress` and `usage` go in an object beside the array.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from helix_dbos.errors import CorruptRowError, InvalidInputError, describe
from helix_dbos.limits import Usage
from helix_dbos.messages import COMPANION, COMPANION_FAILED, Part, Text
from helix_dbos.values.json import Json, JsonObject

SESSION_FORMAT = 2
"""The newest format of a session that this release can run."""
ROW_FORMAT = 1
"""The newest layout of any other row's JSON that this release can read."""
EXPORT_FORMAT = 1
"""The layout of the documents that `export` yields. New keys do not raise it."""

_USAGE_KEYS = ("requests", "inputTokens", "outputTokens", "cachedTokens")
_PROGRESS_KEYS = ("step", "turnSteps", "forced", "usage", "unfinished", "cursors")
_PRICED_TOKENS = "pricedTokens"
_COMMITTED_USAGE = "committedUsage"
_STOP_KEYS = ("kind", "reason")


class NewerSessionError(CorruptRowError):
    """A later release has used something new in this session. It is whole, and is left to that release."""


def check_session_format(session_id: str, found: int) -> None:
    if found > SESSION_FORMAT:
        raise NewerSessionError(
            f"Session '{session_id}' is in format {found}, and this release reads up to {SESSION_FORMAT}. "
            "Upgrade helix-dbos, or send the request to a replica that has been upgraded."
        )


def check_row_format(found: int) -> None:
    """Refuse a row whose layout this release cannot know. Use it under `decoding`."""
    if found > ROW_FORMAT:
        raise ValueError(f"it is in format {found} and this release reads {ROW_FORMAT}; upgrade helix-dbos")


@contextmanager
def decoding(what: str) -> Iterator[None]:
    """Report any failure to decode `what` as a `CorruptRowError`."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, InvalidInputError) as error:
        raise CorruptRowError(f"{what} cannot be read: {describe(error)}") from error


def split_usage(usage: JsonObject) -> tuple[list[int], JsonObject]:
    """The `usage` and `more_usage` columns.

    The database adds these up across runs. So a cost is stored with the number of tokens that it covers, which shows
    whether a total includes a run whose cost is unknown.
    """
    more = {key: count for key, count in usage.items() if key not in _USAGE_KEYS}
    if "cost" in more:
        more[_PRICED_TOKENS] = usage["inputTokens"] + usage["outputTokens"]
    return [usage[key] for key in _USAGE_KEYS], more


def usage_from(counts: Sequence[int] | None, more: JsonObject | None) -> Usage:
    """The inverse of `split_usage`. A run has no counts until it ends."""
    usage = Usage.from_json(dict(zip(_USAGE_KEYS, counts or (), strict=False)) | (more or {}))
    all_priced = usage.cost is None or usage.total_tokens == (more or {}).get(_PRICED_TOKENS)
    return usage if all_priced else replace(usage, cost=None)


def progress_items(progress: JsonObject) -> list[Json]:
    """The `progress` column."""
    return [split_usage(progress[key])[0] if key == "usage" else progress[key] for key in _PROGRESS_KEYS]


def keyed_progress(items: list[Json], more: JsonObject | None) -> JsonObject:
    """Join the `progress` and `more_progress` columns."""
    progress = (more or {}) | dict(zip(_PROGRESS_KEYS, items, strict=True))
    usage, committed = (
        dict(zip(_USAGE_KEYS, progress["usage"], strict=True)),
        progress.pop(_COMMITTED_USAGE, {}),
    )
    return progress | {"usage": committed if usage.items() <= committed.items() else usage}


def more_progress(more: JsonObject, usage: Usage) -> JsonObject:
    """The `more_progress` column. It has the run's whole usage, if that is more than the four counts.

    Only a commit stores it, so `usage_after` has to add what has been counted since.
    """
    if usage.cost is None and not (usage.cache_write_tokens or usage.reasoning_tokens):
        return more
    return more | {_COMMITTED_USAGE: usage.to_json()}


def usage_after(more: JsonObject | None, since_commit: Usage, counted: Usage) -> Usage:
    """A run's whole usage, from `more_progress` and the later chunks. It has to agree with the four `counted`."""
    whole = Usage.from_json((more or {}).get(_COMMITTED_USAGE)) + since_commit
    return (
        whole if (whole.requests, whole.total_tokens) == (counted.requests, counted.total_tokens) else counted
    )


def stop_items(stop: JsonObject) -> list[Json]:
    return [stop[key] for key in _STOP_KEYS]


def keyed_stop(stored: list[Json] | JsonObject) -> JsonObject:
    """A stop with more keys than the array holds is stored as an object, in a session of format 2 or later."""
    return stored if isinstance(stored, dict) else dict(zip(_STOP_KEYS, stored, strict=True))


def flagged_notice(metadata: JsonObject, parts: Sequence[Part]) -> JsonObject:
    """A message's metadata. The first release marked a failed companion's notice only by its opening words."""
    if COMPANION not in metadata or not isinstance(opening := parts[0], Text):
        return metadata
    failed = opening.text.startswith(f"Sub-agent '{metadata[COMPANION]}' failed")
    return metadata | {COMPANION_FAILED: True} if failed else metadata
