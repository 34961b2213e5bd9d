"""Lists that come a page at a time."""

import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar, cast

from helix_dbos.errors import InvalidInputError
from helix_dbos.results import MAX_PAGE

Item = TypeVar("Item")
_PagedVerb = TypeVar("_PagedVerb", bound=Callable[..., Awaitable["Page[Any]"]])


class _HasReader:
    """Holds the function that reads the page at a cursor.

    It is not a dataclass field, so it is left out when a page is compared, copied or serialised.
    """

    __slots__ = ("_read_page",)
    _read_page: Callable[[str], Any]


@dataclass(frozen=True, slots=True)
class Page(_HasReader, Generic[Item]):
    """One page of a list. Pass `next_cursor` as `cursor=` to get the next page; it is `None` on the last one."""

    items: list[Item]
    next_cursor: str | None = None

    def __iter__(self) -> Iterator[Item]:
        return iter(self.items)

    def all(self) -> "Walk[Item]":
        """Iterate over the items of this page and of every later one.

        Use `async for`, or a plain `for` if the page came from `helix.blocking()`.
        """
        return Walk(self)

    def _with_reader(self, read_page: Callable[[str], Any]) -> Self:
        object.__setattr__(self, "_read_page", read_page)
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
        if not hasattr(self.first, "_read_page"):
            raise InvalidInputError(
                "This page is a copy, which cannot read on. Pass its next_cursor as cursor=."
            )
        return self.first._read_page(cursor)


async def read_all(read: Callable[..., Awaitable[Page[Item]]]) -> list[Item]:
    """Read every page of a list, and return all the items. `read` takes `cursor` and `limit`."""
    page = await read(limit=MAX_PAGE)
    items = list(page)
    while page.next_cursor is not None:
        page = await read(cursor=page.next_cursor, limit=MAX_PAGE)
        items += page
    return items


def paged(verb: _PagedVerb) -> _PagedVerb:
    """Decorate an async verb that returns a `Page`, so that the page's `all()` can read the later ones."""

    @functools.wraps(verb)
    async def with_reader(*args: Any, **kwargs: Any) -> Page[Any]:
        page = await verb(*args, **kwargs)
        return page._with_reader(lambda cursor: verb(*args, **kwargs | {"cursor": cursor}))

    return cast(_PagedVerb, with_reader)
