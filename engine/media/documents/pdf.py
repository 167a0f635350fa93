"""The pages of a PDF. Each is rendered once, at the size at which the model reads it."""

import math
from collections.abc import Sequence

import numpy as np

from engine.checkpoint.spec import VisionSpec
from engine.errors import RequestError
from engine.media.base import Description, Media, MediaPolicy, Sizing
from engine.media.documents.document import Document
from engine.media.documents.pdfium_pool import Failure, Pool, pool
from engine.media.images import keyed
from engine.types import Image

DEFAULT_DPI = 150
_POINTS_PER_INCH = 72


def is_pdf(data: bytes) -> bool:
    """Viewers allow some text before the header. A picture that only mentions one has a zero byte before that."""
    start = data.find(b"%PDF-", 0, 1024)
    return start >= 0 and b"\0" not in data[:start]


def _is_cut_off(data: bytes) -> bool:
    """PDFium would rebuild such a file, and show the pages that it has lost as blank ones."""
    last_object = max(0, data.rfind(b"endobj"))
    return all(data.find(ending, last_object) < 0 for ending in (b"startxref", b"trailer", b"%%EOF"))


class Pdf(Document):
    noun = "PDF"

    def __init__(self, data: bytes, name: str, policy: MediaPolicy) -> None:
        super().__init__(data, name, policy)
        if _is_cut_off(data):
            raise self.error("is damaged: it is cut off before its end")
        try:
            self.num_pages, self._may_have_user_units = self.renderers.call(self, "survey").value
        except Failure as failure:
            raise self.error(str(failure)) from None

    @property
    def renderers(self) -> Pool:
        return pool(self.policy.max_render_processes)

    def _pages(self, numbers: Sequence[int], spec: VisionSpec, sizing: Sizing, dpi: float | None) -> list[Media]:
        try:
            sizes = self.renderers.call(self, "measure", list(numbers), self._may_have_user_units).value
        except Failure as failure:
            raise self.error(str(failure)) from None
        pages: list[Media] = []
        for number, points in zip(numbers, sizes, strict=True):
            if not points or not all(0 < side < math.inf for side in points):
                raise self.page_error(number, "is damaged")
            pages.append(PdfPage(self, number, points, spec, sizing, dpi or DEFAULT_DPI))
        return pages


class PdfPage(Media):
    """Its `size` is what it would have at `dpi`. No picture of that size is made, so a huge page costs no more."""

    kind = "image"
    queue = "pdf"

    def __init__(
        self, pdf: Pdf, number: int, points: Sequence[float], spec: VisionSpec, sizing: Sizing, dpi: float
    ) -> None:
        super().__init__(spec, pdf.name, pdf.policy)
        self._pdf, self.number, self.points = pdf, number, points
        width, height = (max(1, math.ceil(round(side * dpi / _POINTS_PER_INCH, 2))) for side in points)
        self.size = width, height
        self.grid = self.choose_grid(sizing, spec.min_pixels, spec.max_pixels)
        self.decoding_bytes = 2 * 3 * math.prod(self.processed_size)  # the renderer's bitmap, and ours
        self.identity = pdf.digest, number, self.processed_size, self.grid

    def decode(self) -> list[Image]:
        width, height = self.processed_size
        try:
            reply = self._pdf.renderers.call(
                self._pdf, "render", self.number, width, height, size=3 * width * height, wanted=lambda: self.is_wanted
            )
        except Failure as failure:
            raise self.error(str(failure)) from None
        pixels = np.frombuffer(reply.payload.toreadonly(), np.uint8).reshape(height, width, 3)
        return [keyed(pixels, self.grid)]

    def describe(self) -> Description:
        width, height = (round(side, 3) for side in self.points)  # PDFium's numbers have only 24 bits
        page = {"page": self.number, "page_count": self._pdf.num_pages, "page_width": width, "page_height": height}
        return super().describe() | page

    def error(self, problem: str) -> RequestError:
        return self._pdf.page_error(self.number, problem)
