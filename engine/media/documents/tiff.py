"""The pages of a TIFF, which are a linked list of image file directories (IFDs)."""

import io
import math
import struct
from collections.abc import Sequence

import PIL.Image
from PIL.ExifTags import Base as Tag

from engine.checkpoint.spec import VisionSpec
from engine.errors import RequestError
from engine.media.base import Grid, Media, MediaPolicy, Sizing
from engine.media.documents.document import Document
from engine.media.documents.pictures import PicturePage

MAX_DIRECTORIES = 100_000
_MAX_STRETCH = 4.5  # a fax's pixels are at most about four times as tall as wide, so more is a wrong tag
_REDUCED_OR_MASK = 0b101  # bits of NewSubfileType
_SHORT = 3  # the type of a tag's value
_UNITS_PER_INCH = {2: 1.0, 3: 2.54}  # by ResolutionUnit


def is_tiff(data: bytes) -> bool:
    return data.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"))


class Tiff(Document):
    """Pillow would read every directory before the one that it is asked for, so they are listed here, once."""

    noun = "TIFF"

    def __init__(self, data: bytes, name: str, policy: MediaPolicy) -> None:
        super().__init__(data, name, policy)
        order, big = "<" if data.startswith(b"II") else ">", b"+" in data[2:4]
        self._order, self._offset = order, struct.Struct(order + ("Q" if big else "I"))
        self._count = struct.Struct(order + ("Q" if big else "H"))
        self._entry = struct.Struct(order + ("HHQ8s" if big else "HHI4s"))  # tag, type, count and value
        self._directories = self._list_pages()
        self.num_pages = len(self._directories)

    def _pages(self, numbers: Sequence[int], spec: VisionSpec, sizing: Sizing, dpi: float | None) -> list[Media]:
        return [TiffPage(self, number, spec, sizing, dpi) for number in numbers]

    def beginning_at(self, number: int) -> io.BytesIO:
        """The file as it would be if that page were its first."""
        if (directory := self._directories[number - 1]) is None:
            raise self.page_error(number, "is missing, since the file is damaged or cut off there")
        return _WithHeader(self.data, self.data[: self._offset.size] + self._offset.pack(directory))

    def _list_pages(self) -> list[int | None]:
        """Where each page's directory is. A broken link is a last page that cannot be read, and is None."""
        is_page: dict[int, bool] = {}
        broken: list[None] = []
        try:
            link = self._offset.size  # the header's two halves are equally long
            while (directory := self._offset.unpack_from(self.data, link)[0]) and directory not in is_page:
                if len(is_page) == MAX_DIRECTORIES:
                    raise self.error(f"has more than {MAX_DIRECTORIES} pages, which is the limit")
                (count,), entries = self._count.unpack_from(self.data, directory), directory + self._count.size
                is_page[directory] = self._is_page(entries, count)
                link = entries + count * self._entry.size
        except (struct.error, OverflowError):
            broken = [None]
        if not is_page:
            raise self.error("is damaged or cut off, and has no page that can be read")
        pages = [directory for directory in is_page if is_page[directory]] or list(is_page)[:1]
        return [*pages, *broken]

    def _is_page(self, entries: int, count: int) -> bool:
        """Thumbnails, the levels of a pyramid and masks are not. Tags are sorted, and the two that say so are first."""
        for index in range(min(count, 2)):
            tag, kind, _, field = self._entry.unpack_from(self.data, entries + index * self._entry.size)
            (value,) = struct.unpack_from(self._order + ("H" if kind == _SHORT else "I"), field)
            if (tag == Tag.NewSubfileType and value & _REDUCED_OR_MASK) or (tag, value) == (Tag.SubfileType, 2):
                return False
        return True


class TiffPage(PicturePage):
    """Its `size` is in the file's own pixels, even where those are not square."""

    unknown_format = "is damaged, or is of a kind that Pillow cannot read"
    number: int

    def __init__(self, tiff: Tiff, number: int, spec: VisionSpec, sizing: Sizing, dpi: float | None) -> None:
        self._tiff, self._dpi = tiff, dpi
        super().__init__(tiff, number, spec, sizing)

    def open(self, ending: bytes = b"") -> PIL.Image.Image:
        return PIL.Image.open(self._tiff.beginning_at(self.number), formats=["TIFF"])

    def grid_for(self, picture: PIL.Image.Image, sizing: Sizing) -> Grid:
        tags = picture.getexif()
        try:
            across, down = float(tags[Tag.XResolution]), float(tags[Tag.YResolution])
        except (KeyError, TypeError, ValueError):
            across = down = math.nan
        if not (0 < across < _MAX_STRETCH * down and down < _MAX_STRETCH * across):
            return super().grid_for(picture, sizing)
        if tags.get(Tag.Orientation) in (5, 6, 7, 8):
            across, down = down, across
        resolution = max(across, down)
        if self._dpi and (units := _UNITS_PER_INCH.get(tags.get(Tag.ResolutionUnit, 2))):
            resolution = min(resolution, self._dpi / units)
        shown = math.ceil(self.size[0] * (resolution / across)), math.ceil(self.size[1] * (resolution / down))
        return self.choose_grid(sizing, self.spec.min_pixels, self.spec.max_pixels, shown)

    def error(self, problem: str) -> RequestError:
        return self._tiff.page_error(self.number, problem) if self._tiff.num_pages > 1 else super().error(problem)


class _WithHeader(io.BytesIO):
    """A file whose first bytes read differently. Writing them would copy all the others."""

    def __init__(self, data: bytes, header: bytes) -> None:
        super().__init__(data)
        self._header = header

    def read(self, size: int | None = -1, /) -> bytes:
        start, data = self.tell(), super().read(size)
        header = self._header[start : start + len(data)]
        return header + data[len(header) :]
