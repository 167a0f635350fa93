"""From an image file to the pixels that the model reads."""

import hashlib
import io
import math
import zlib
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL.ExifTags import Base as Tag
from PIL.Image import Transpose

from engine.checkpoint.spec import VisionSpec
from engine.errors import RequestError
from engine.media import boxes
from engine.media.base import Grid, Media, MediaPolicy, Size, Sizing
from engine.media.framing import Transform, framed, framed_size
from engine.media.pixel_limit import pixel_limit
from engine.types import Image

# Pillow's other readers are rarely wanted, and one of them runs Ghostscript.
FORMATS: tuple[str, ...] = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
if find_spec("pillow_heif"):  # installing the project brings it, but `scripts/gpu-check` runs without an install
    import_module("pillow_heif").register_heif_opener()
else:
    FORMATS = FORMATS[:-1]
_TURNS = {  # by EXIF orientation
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
_STORED_BYTES = {"1": 1, "L": 1, "P": 1}  # for each pixel. Pillow keeps the other modes in 4 at most.
_CODEC_BYTES = {"WEBP": 12, "AVIF": 14, "HEIF": 14, "TIFF": 8}  # these decode into buffers of their own first
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"


class ImageFile(Media):
    kind = "image"
    unknown_format = f"is not a picture in any of these formats: {', '.join(FORMATS)}"

    def __init__(
        self,
        data: bytes,
        spec: VisionSpec,
        name: str,
        sizing: Sizing | None = None,
        policy: MediaPolicy | None = None,
        origin: Hashable | None = None,
    ) -> None:
        """`origin` tells the picture from all others, in place of a new hash of `data`."""
        super().__init__(spec, name, policy or MediaPolicy())
        self._data = data
        with self.reading(), self.open() as picture:
            self.check_size(*picture.size)
            if picture.mode in ("I", "F"):
                raise self.error("has 32-bit values, of which it is unknown which is white; save it with 8 or 16 bits")
            self.steps = _steps(picture, data)
            self.size = framed_size(picture.size, self.steps)
            self.reading_bytes = math.prod(picture.size) * _bytes_per_pixel(picture, self.steps)
            self.grid = self.grid_for(picture, sizing or Sizing())
        self.decoding_bytes = self.reading_bytes + self.resizing_bytes
        origin = origin or hashlib.sha256(data).digest()
        self.identity = origin, self.processed_size, self.grid, self.policy.fast_image_decoding

    def grid_for(self, picture: PIL.Image.Image, sizing: Sizing) -> Grid:
        return self.choose_grid(sizing, self.spec.min_pixels, self.spec.max_pixels)

    def decode(self) -> list[Image]:
        return [keyed(self.pixels(self.processed_size), self.grid)]

    def pixels(self, size: Size) -> NDArray[np.uint8]:
        try:
            return self._pixels(size)
        except RequestError:
            if not self._data.startswith(_JPEG_START):
                raise
        # Some cameras leave out the end marker. If nothing else is missing, filler before it changes no pixel.
        plain, filled = (self._pixels(size, filler + _JPEG_END) for filler in (b"", b"\x55" * 4096))
        if not np.array_equal(plain, filled):
            raise self.error("is damaged (image file is truncated)")
        return plain

    def _pixels(self, size: Size, ending: bytes = b"") -> NDArray[np.uint8]:
        with self.reading(), self.open(ending) as picture:
            if self.policy.fast_image_decoding and picture.format in ("JPEG", "MPO"):
                picture.draft(None, framed_size(size, self.steps))
            # The turn comes before the resize, since the resampler rounds between its two passes.
            upright = framed(as_seen(picture), self.steps)
            return np.asarray(upright.resize(size, self.spec.resample))

    def open(self, ending: bytes = b"") -> PIL.Image.Image:
        """Call this, and whatever decodes its result, within `reading`."""
        picture = PIL.Image.open(io.BytesIO(self._data + ending), formats=FORMATS)
        if picture.format == "PNG" and "transparency" in picture.info:
            _scale_transparent_colour(picture, bits=self._data[24])
        return picture

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Holds Pillow to our limit on pixels, and turns its errors into refusals."""
        try:
            with pixel_limit(self.check_size):
                yield
        except RequestError:
            raise
        except PIL.UnidentifiedImageError:
            raise self.error(self.unknown_format) from None
        except Exception as error:  # Pillow's readers raise many types on a damaged file
            raise self.error(f"is damaged ({str(error).strip():.200})") from None


def keyed(pixels: NDArray[np.uint8], grid: Grid) -> Image:
    return Image(f"{grid[0]}x{grid[1]}:{hashlib.sha256(pixels.data).hexdigest()}", pixels, grid)


def _steps(picture: PIL.Image.Image, data: bytes) -> list[Transform]:
    if picture.format == "AVIF" and (steps := boxes.steps(boxes.picture_properties(data), picture.size)):
        return steps  # Pillow would pass on the turn, but not the crop
    return [] if (turn := _turn(picture, data)) is None else [turn]


def _turn(picture: PIL.Image.Image, data: bytes) -> Transpose | None:
    if picture.format in ("TIFF", "HEIF"):  # their readers turn the picture themselves
        return None
    if picture.format == "PNG" and "exif" not in picture.info and (exif := _late_exif(data)):
        picture.info["exif"] = exif
    try:
        return _TURNS.get(PIL.Image.Image.getexif(picture).get(Tag.Orientation, 1))  # PNG's own method would decode
    except Exception:  # a viewer shows a picture whose tags are damaged
        return None


def _bytes_per_pixel(picture: PIL.Image.Image, steps: list[Transform]) -> int:
    """Counts the bytes for one pixel in all the full-size copies that decoding makes."""
    transparent = picture.has_transparency_data
    copies = (picture.mode != "RGB" or transparent) + (transparent and picture.mode != "RGBA") + len(steps)
    codec = (
        2 * len(picture.getbands()) if picture.info.get("progressive") else _CODEC_BYTES.get(picture.format or "", 0)
    )
    return _STORED_BYTES.get(picture.mode, 4) + 4 * copies + codec


def _scale_transparent_colour(png: PIL.Image.Image, bits: int) -> None:
    """Pillow brings the pixels to 8 bits, but not the colour that it compares them with."""
    if png.mode == "L":
        png.info["transparency"] *= 255 // (2**bits - 1)
    elif png.mode == "RGB" and bits == 16:
        png.info["transparency"] = tuple(value >> 8 for value in png.info["transparency"])


def _late_exif(png: bytes) -> bytes | None:
    """Finds an EXIF chunk that comes after the pixels, where some programs write it."""
    if (start := png.rfind(b"eXIf")) < 0:
        return None
    end = start + 4 + int.from_bytes(png[start - 4 : start])
    return png[start + 4 : end] if zlib.crc32(png[start:end]).to_bytes(4) == png[end : end + 4] else None


def as_seen(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Returns the picture in 8-bit RGB, as a viewer would show it on white."""
    if picture.mode.startswith("I;16"):
        picture = _to_8_bits(picture)
    if not picture.has_transparency_data:
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    layer = picture if picture.mode == "RGBA" else picture.convert("RGBA")
    page = PIL.Image.new("RGB", picture.size, "white")
    page.paste(layer, mask=layer)
    return page


def _to_8_bits(picture: PIL.Image.Image) -> PIL.Image.Image:
    """`convert` would clip these values, not scale them."""
    tags, values = getattr(picture, "tag_v2", {}), np.asarray(picture)
    grey = (values >> (tags.get(Tag.BitsPerSample, (16,))[0] - 8)).astype(np.uint8)
    if tags.get(Tag.PhotometricInterpretation) == 0:  # zero is white
        grey = ~grey
    if "transparency" in picture.info:
        grey[values == picture.info["transparency"]] = 255
    return PIL.Image.fromarray(grey)
