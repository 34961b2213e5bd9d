"""Giving freed memory back to the operating system."""

import ctypes
import sys

from helix_dbos.runtime.tasks import in_thread

_BYTES_WORTH_RELEASING = 1_000_000


async def release_freed_memory(freed_bytes: int) -> None:
    """glibc keeps large freed buffers for reuse, so a process would stay at its peak. Other allocators do not."""
    if freed_bytes < _BYTES_WORTH_RELEASING or sys.platform != "linux":
        return
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        await in_thread(trim, 0)
