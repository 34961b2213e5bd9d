"""Every failure is typed: those that callers get, those in tools' results, and those that replicas log."""

import re

from helix_dbos import HelixError

_DRIVERS = re.compile(r"psycopg|sqlalchemy|OperationalError|InterfaceError")
_LOGGED_FAULT = re.compile(r"^\S+ \S+ (?:ERROR|CRITICAL) (?:helix_dbos|asyncio)\S*: .*", re.MULTILINE)


def is_untyped(error):
    """A server answers an untyped failure as `framework_internal_error`, which a client may wrap in turn."""
    causes = [error, error.__cause__]
    return not isinstance(error, HelixError) or any(
        isinstance(each, HelixError) and each.code == "framework_internal_error" for each in causes
    )


def in_results(root):
    for session in root.tree:
        for call, result in session.results.items():
            if result.failed and _DRIVERS.search(str(result.result)):
                yield f"{call} of {session.id} told the model {result.result}"


def in_log(log):
    """The library logs an error only for a fault of its own, and asyncio for an exception that nobody caught."""
    return _LOGGED_FAULT.findall(log)
