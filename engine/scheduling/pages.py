"""The pool of KV cache pages, which is also the prefix cache."""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import takewhile

from engine.types import SCRATCH_PAGE, pages_for


class PagePool:
    """A full page can be cached under a key. It is then read-only, and can be reused until it is evicted."""

    def __init__(self, num_pages: int, page_size: int) -> None:
        self._page_size = page_size
        self._holders = [0] * (SCRATCH_PAGE + num_pages + 1)
        # A stack, so that recently used pages are reused first and the memory of the others is never touched.
        self._blank = list(range(SCRATCH_PAGE + num_pages, SCRATCH_PAGE, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unused, least recently used first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._idle)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """Returns the cached pages for `keys`, stopping at the first miss."""
        return [self._page_of[key] for key in takewhile(self._page_of.__contains__, keys)]

    def take(self, found: list[int], tokens: int) -> list[int] | None:
        """Allocate pages for `tokens`, starting with the cached ones in `found`. None if too few are free."""
        idle = [page for page in found if page in self._idle]
        if pages_for(tokens, self._page_size) - len(found) > self.num_free - len(idle):
            return None
        for page in idle:
            del self._idle[page]
        for page in found:
            self._holders[page] += 1
        pages = found[:]
        self.grow(pages, tokens)
        return pages

    def grow(self, pages: list[int], tokens: int) -> bool:
        """Extend `pages` until they hold `tokens`. If too few are free, take none and return False."""
        missing = pages_for(tokens, self._page_size) - len(pages)
        if missing > self.num_free:
            return False
        for _ in range(missing):
            page = self._blank.pop() if self._blank else self._evict()
            self._holders[page] = 1
            pages.append(page)
        return True

    def cache_page(self, page: int, key: bytes) -> None:
        # Two sequences may have computed the same tokens. The copy in use is kept, as it would be evicted later.
        if (other := self._page_of.get(key, SCRATCH_PAGE)) in self._idle:
            del self._idle[other], self._key_of[other], self._page_of[key]
            self._blank.append(other)
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def release(self, pages: list[int]) -> None:
        # Release the last page first, so that it is evicted first. A page is useless without those before it.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._blank.append(page)
        pages.clear()

    def reset_prefix_cache(self) -> None:
        self._blank += self._idle
        self._idle.clear()
        self._page_of.clear()
        self._key_of.clear()

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._key_of.pop(page)]
        return page
