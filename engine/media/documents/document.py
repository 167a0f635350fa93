"""`Document`: an open file, from which pages are taken by their numbers."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence

from engine.checkpoint.spec import VisionSpec
from engine.errors import RequestError
from engine.media.base import Media, MediaPolicy, Sizing
from engine.media.documents.selection import PageRanges


class Document(ABC):
    """Any thread may ask for any page. The file is hashed once, and a page costs the same however many there are."""

    noun = "file"  # what errors call it
    num_pages: int

    def __init__(self, data: bytes, name: str, policy: MediaPolicy) -> None:
        self.data, self.name, self.policy = data, name, policy
        self.digest = hashlib.sha256(data).digest()

    def page(self, number: int, spec: VisionSpec, sizing: Sizing | None = None, dpi: float | None = None) -> Media:
        """Pages are numbered from 1. Only the page's size is read here, and `Media.decode` gives its pixels."""
        return self.pages([number], spec, sizing, dpi)[0]

    def pages(
        self, numbers: Sequence[int], spec: VisionSpec, sizing: Sizing | None = None, dpi: float | None = None
    ) -> list[Media]:
        self._check(*numbers)
        return self._pages(numbers, spec, sizing or Sizing(), dpi)

    def select(self, wanted: PageRanges | None) -> list[range]:
        """The numbers of those pages, or of all. They stay ranges, so that they can be counted before they are made."""
        ends = [(first, last or self.num_pages) for first, last in wanted or [(1, None)]]
        self._check(*(number for pair in ends for number in pair))
        return [range(first, last + 1) for first, last in ends]

    def error(self, problem: str) -> RequestError:
        return RequestError(f"The {self.noun} at {self.name} {problem}.", self.name)

    def page_error(self, number: int, problem: str) -> RequestError:
        return RequestError(f"Page {number} of the {self.noun} at {self.name} {problem}.", self.name)

    def _check(self, *numbers: int) -> None:
        for number in numbers:
            if not 1 <= number <= self.num_pages:
                raise self.error(f"has no page {number}: its pages are numbered from 1 to {self.num_pages}")

    @abstractmethod
    def _pages(self, numbers: Sequence[int], spec: VisionSpec, sizing: Sizing, dpi: float | None) -> list[Media]: ...
