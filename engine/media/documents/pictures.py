"""An ordinary picture, as a document of one page."""

from collections.abc import Sequence

from engine.checkpoint.spec import VisionSpec
from engine.media.base import Description, Media, Sizing
from engine.media.documents.document import Document
from engine.media.images import ImageFile


class Picture(Document):
    num_pages = 1

    def _pages(self, numbers: Sequence[int], spec: VisionSpec, sizing: Sizing, dpi: float | None) -> list[Media]:
        return [PicturePage(self, number, spec, sizing) for number in numbers]

    def whole(self, spec: VisionSpec, sizing: Sizing) -> Media:
        """The picture as one that nobody has called a page."""
        return PicturePage(self, None, spec, sizing)


class PicturePage(ImageFile):
    unknown_format = f"{ImageFile.unknown_format}, nor is it a PDF"

    def __init__(self, document: Document, number: int | None, spec: VisionSpec, sizing: Sizing) -> None:
        self.number, self._page_count = number, document.num_pages
        super().__init__(document.data, spec, document.name, sizing, document.policy, (document.digest, number or 1))

    def describe(self) -> Description:
        return super().describe() | ({"page": self.number, "page_count": self._page_count} if self.number else {})
