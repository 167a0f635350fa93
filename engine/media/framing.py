"""The crops and turns that a file asks a viewer to make, in their order."""

from collections.abc import Sequence
from typing import NamedTuple

import PIL.Image
from PIL.Image import Transpose

from engine.media.base import Size
from engine.media.pixel_limit import pixel_limit

_SIDEWAYS = (Transpose.TRANSPOSE, Transpose.TRANSVERSE, Transpose.ROTATE_90, Transpose.ROTATE_270)


class Crop(NamedTuple):
    """The pixels to take off each edge."""

    left: int
    top: int
    right: int
    bottom: int

    def box(self, size: Size) -> tuple[int, int, int, int]:
        """A crop that would leave nothing is ignored, as by players."""
        right, bottom = size[0] - self.right, size[1] - self.bottom
        return (self.left, self.top, right, bottom) if self.left < right and self.top < bottom else (0, 0, *size)


Transform = Crop | Transpose


def framed_size(size: Size, steps: Sequence[Transform]) -> Size:
    for step in steps:
        if isinstance(step, Crop):
            left, top, right, bottom = step.box(size)
            size = right - left, bottom - top
        elif step in _SIDEWAYS:
            size = size[1], size[0]
    return size


def framed(picture: PIL.Image.Image, steps: Sequence[Transform]) -> PIL.Image.Image:
    with pixel_limit(lambda width, height: None):  # Pillow checks a crop, but ours is never larger than its picture
        for step in steps:
            picture = picture.crop(step.box(picture.size)) if isinstance(step, Crop) else picture.transpose(step)
    return picture
