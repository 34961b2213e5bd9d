"""The command's exit codes."""

from enum import IntEnum

from helix_dbos.errors import HelixError, InvalidInputError


class Exit(IntEnum):
    DONE = 0
    FAILED = 1
    USAGE = 2
    PAUSED = 3
    TRY_AGAIN = 4
    INTERRUPTED = 130


EXIT_FOR_STATUS = {
    "completed": Exit.DONE,
    "failed": Exit.FAILED,
    "paused": Exit.PAUSED,
    "interrupted": Exit.INTERRUPTED,
}


def exit_for(error: HelixError) -> Exit:
    """The code for an error that a command raised."""
    if isinstance(error, InvalidInputError):
        return Exit.USAGE
    return Exit.TRY_AGAIN if error.retryable else Exit.FAILED
