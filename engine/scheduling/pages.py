"""The pool of KV cache pages."""

from engine.types import SCRATCH_PAGE, pages_for


class PagePool:
    def __init__(self, num_pages: int, page_size: int) -> None:
        self._page_size = page_size
        # A stack, so that recently used pages are used again and the rest are never touched.
        self._free = list(range(SCRATCH_PAGE + num_pages, SCRATCH_PAGE, -1))

    @property
    def num_free(self) -> int:
        return len(self._free)

    def grow(self, pages: list[int], tokens: int) -> bool:
        """Extend `pages` until they hold `tokens`. If too few are free, take none and return False."""
        missing = pages_for(tokens, self._page_size) - len(pages)
        if missing > len(self._free):
            return False
        pages.extend(self._free.pop() for _ in range(missing))
        return True

    def release(self, pages: list[int]) -> None:
        self._free.extend(reversed(pages))
        pages.clear()
