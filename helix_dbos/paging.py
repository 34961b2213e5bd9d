"""Lists that come a page at a time."""

import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar, cast

from helix_dbos.errors import InvalidInputError

Item = TypeVar("Item")
_PagedVerb = TypeVar("_PagedVerb", bound=Callable[..., Awaitable["Page[Any]"]])


class _Turnable:
    """The way to a later page is no field, so it is left out when a page is compared, copied or serialised."""

    __slots__ = ("_at",)
    _at: Callable[[str], Any]


@dataclass(frozen=True, slots=True)
class Page(_Turnable, Generic[Item]):
    """Some items of a list. Pass `next_cursor` as `cursor=` for more; it is `None` on the last page."""

    items: list[Item]
    next_cursor: str | None = None

    def __iter__(self) -> Iterator[Item]:
        return iter(self.items)

    def all(self) -> "Walk[Item]":
        """This page's items and then the later pages', for `async for`. After a blocking verb, use `for`."""
        return Walk(self)

    def _leading_on(self, page_at: Callable[[str], Any]) -> Self:
        object.__setattr__(self, "_at", page_at)
        return self


@dataclass(frozen=True, slots=True)
class Walk(Generic[Item]):
    """What `Page.all` returns. It reads each page when it gets to it."""

    first: Page[Item]

    async def __aiter__(self) -> AsyncIterator[Item]:
        page = self.first
        while True:
            for item in page:
                yield item
            if page.next_cursor is None:
                return
            later = self._page_at(page.next_cursor)
            page = later if isinstance(later, Page) else await later

    def __iter__(self) -> Iterator[Item]:
        page = self.first
        yield from page
        while page.next_cursor is not None:
            if not isinstance(later := self._page_at(page.next_cursor), Page):
                later.close()
                raise InvalidInputError("This page came from an async verb, so walk it with `async for`.")
            yield from (page := later)

    def _page_at(self, cursor: str) -> Any:
        if not hasattr(self.first, "_at"):
            raise InvalidInputError(
                "This page is a copy, which cannot read on. Pass its next_cursor as cursor=."
            )
        return self.first._at(cursor)


def paged(verb: _PagedVerb) -> _PagedVerb:
    """Let the pages that an async verb returns lead on to the later ones."""

    @functools.wraps(verb)
    async def leading_on(*args: Any, **kwargs: Any) -> Page[Any]:
        page = await verb(*args, **kwargs)
        return page._leading_on(lambda cursor: verb(*args, **kwargs | {"cursor": cursor}))

    return cast(_PagedVerb, leading_on)
