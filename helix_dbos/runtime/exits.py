"""Keeping `sys.exit`, in a task that user code began, from ending the process.

asyncio lets a `SystemExit` out of a task and out of the event loop, so no caller can catch it. It has to become
an ordinary exception inside the task. The loop belongs to the app, so our task factory is on it only while user
code is running, and the app's other tasks never meet it.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any, TypeVar

T = TypeVar("T")


class TaskExitError(Exception):
    """Stands in for the `SystemExit` that a task raised."""


async def containing_exits(work: Awaitable[T]) -> T:
    """Await user code. Any task that it begins, at any depth, raises `TaskExitError` in place of `SystemExit`."""
    result: T = await _UserCode(work.__await__(), is_task=False)
    return result


class _UserCode(Coroutine[Any, Any, Any]):
    """A coroutine that runs another with our task factory in place."""

    def __init__(self, inner: Any, *, is_task: bool) -> None:
        self._inner = inner
        self._is_task = is_task
        self._loop = asyncio.get_running_loop()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)  # asyncio and anyio look at a task's frame.

    def __await__(self) -> Generator[Any, Any, Any]:
        return self

    def __next__(self) -> Any:
        return self.send(None)

    def send(self, value: Any, /) -> Any:
        return self._resume(self._inner.send, value)

    def throw(self, *error: Any) -> Any:
        return self._resume(self._inner.throw, *error)

    def close(self) -> None:
        self._inner.close()

    def _resume(self, method: Callable[..., Any], *arguments: Any) -> Any:
        # An app's own factory stays: anyio, for one, tells by the factory whether tasks start eagerly.
        if is_free := self._loop.get_task_factory() is None:
            self._loop.set_task_factory(_new_task)
        try:
            return method(*arguments)
        except SystemExit as error:
            if not self._is_task:
                raise
            raise TaskExitError(f"A task called sys.exit({error.code!r}).") from error
        finally:
            if is_free and self._loop.get_task_factory() is _new_task:
                self._loop.set_task_factory(None)


def _new_task(loop: asyncio.AbstractEventLoop, coro: Any, /, **options: Any) -> "asyncio.Task[Any]":
    wrapped = _UserCode(coro, is_task=True) if isinstance(coro, Coroutine) else coro
    return asyncio.Task(wrapped, loop=loop, **options)
