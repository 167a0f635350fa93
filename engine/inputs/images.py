"""From an image file to the pixels that the model reads."""

import hashlib
import io
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import PIL.Image
import PIL.ImageOps

from engine.checkpoint.spec import VisionSpec
from engine.errors import RequestError
from engine.types import Image

# Pillow's other readers are rarely wanted, and one of them runs Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
MAX_FILE_PIXELS = 2**27
MAX_ASPECT_RATIO = 200  # the reference processor's


class ImageFile:
    """An image of which only the header is read, so that a request can be refused before any decoding."""

    def __init__(self, data: bytes, spec: VisionSpec, name: str, max_pixels: int | None = None) -> None:
        max_pixels = min(spec.max_pixels, max_pixels or spec.max_pixels)
        self._spec = replace(spec, min_pixels=min(spec.min_pixels, max_pixels), max_pixels=max_pixels)
        self._data, self._name = data, name
        self.decode_seconds = 0.0
        with self._open() as picture:
            (width, height), mode = picture.size, picture.mode
        if mode in ("I", "F"):
            raise self._error("has 32-bit values, of which it is unknown which is white; save it with 8 or 16 bits")
        if width * height > MAX_FILE_PIXELS:
            raise self._error(f"is {width}x{height} pixels, and the limit is {MAX_FILE_PIXELS} pixels")
        if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
            raise self._error(f"is {width}x{height}; a side may be at most {MAX_ASPECT_RATIO} times the other")
        self.num_tokens = math.prod(token_grid(height, width, self._spec))

    def decode(self) -> Image:
        started = time.perf_counter()
        with self._open() as picture:
            PIL.ImageOps.exif_transpose(picture, in_place=True)
            rows, columns = token_grid(picture.height, picture.width, self._spec)
            size = (columns * self._spec.token_side, rows * self._spec.token_side)
            pixels = np.asarray(_as_seen(picture).resize(size, PIL.Image.Resampling.BICUBIC))
        self.decode_seconds = time.perf_counter() - started
        return Image(f"{rows}x{columns}:{hashlib.sha256(pixels.data).hexdigest()}", pixels, (rows, columns))

    @contextmanager
    def _open(self) -> Iterator[PIL.Image.Image]:
        try:
            with PIL.Image.open(io.BytesIO(self._data), formats=FORMATS) as picture:
                yield picture
        except PIL.UnidentifiedImageError:
            raise self._error(f"is not a picture in any of these formats: {', '.join(FORMATS)}") from None
        except PIL.Image.DecompressionBombError:
            raise self._error(f"has more than the limit of {MAX_FILE_PIXELS} pixels") from None
        except Exception as error:  # Pillow's readers raise many types on a damaged file
            raise self._error(f"is damaged ({error})") from None

    def _error(self, problem: str) -> RequestError:
        return RequestError(f"The image at {self._name} {problem}.", self._name)


def token_grid(height: int, width: int, spec: VisionSpec) -> tuple[int, int]:
    """Rows and columns of tokens: the nearest to a picture's own size that the pixel limits allow."""
    side = spec.token_side
    rows, columns = round(height / side), round(width / side)
    if rows * columns * side**2 > spec.max_pixels:
        shrink = math.sqrt(height * width / spec.max_pixels)
        return max(1, math.floor(height / shrink / side)), max(1, math.floor(width / shrink / side))
    if rows * columns * side**2 < spec.min_pixels:
        enlarge = math.sqrt(spec.min_pixels / (height * width))
        return math.ceil(height * enlarge / side), math.ceil(width * enlarge / side)
    return rows, columns


def _as_seen(picture: PIL.Image.Image) -> PIL.Image.Image:
    """The picture in 8-bit RGB, as a viewer would show it on white."""
    if picture.mode.startswith("I;16"):  # `convert` would clip these, not scale them
        picture = PIL.Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")
