"""What images and videos have in common: their limits, and the size at which the model reads them."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from engine.checkpoint.spec import VisionSpec
from engine.errors import RequestError
from engine.types import Image

MAX_ASPECT_RATIO = 200  # the same limit as in the reference processor

Size = tuple[int, int]  # width and height, in pixels
Grid = tuple[int, int]  # rows and columns of tokens
Description = dict[str, Any]  # an entry of a reply's `media`


@dataclass(frozen=True)
class MediaPolicy:
    """What the server allows, under the names of its settings."""

    max_file_pixels: int = 256_000_000
    max_video_frames: int = 768
    max_video_seconds: int = 3600
    video_fps: float | None = None  # None leaves it to the checkpoint
    fast_image_decoding: bool = False
    max_decoding_seconds: float = 120  # for one video
    # A video takes at most nine tenths of this, unless its frames are already at their smallest.
    context_tokens: int = 32768
    max_render_seconds: float = 20  # to open a PDF, or to render one of its pages
    max_render_bytes: int = 2**30  # for the same, besides the file and the page's pixels
    max_render_processes: int = 8


@dataclass(frozen=True)
class Sizing:
    """What a request asks for. None leaves it to the server."""

    min_pixels: int | None = None
    max_pixels: int | None = None
    resized: Size | None = None  # an exact size, which replaces the limits
    total_pixels: int | None = None  # for all of a video's spans together


class Media(ABC):
    """An image or a video of which only the headers are read, so that it can be refused before any decoding."""

    kind: ClassVar[Literal["image", "video"]]
    queue: ClassVar[str | None] = None  # for those that should not wait in line with the others of their kind
    size: Size  # upright
    grid: Grid  # of each span
    num_spans = 1
    span_seconds: Sequence[float] = (0.0,)  # when each is shown
    seconds_per_span = 0.0  # on average
    decoding_bytes: int  # an estimate of the most memory that `decode` takes
    # Two media with the same identity decode to the same pixels. It is None if that cannot be known beforehand.
    identity: Hashable | None = None

    def __init__(self, spec: VisionSpec, name: str, policy: MediaPolicy) -> None:
        self.spec, self.name, self.policy = spec, name, policy
        self._deadline: float | None = None

    @abstractmethod
    def decode(self) -> list[Image]:
        """Returns the pixels of each span."""

    @property
    def num_tokens(self) -> int:
        return self.num_spans * math.prod(self.grid)

    @property
    def processed_size(self) -> Size:
        return self.grid[1] * self.spec.token_side, self.grid[0] * self.spec.token_side

    @property
    def resizing_bytes(self) -> int:
        """Pillow resizes rows and then columns, at 4 bytes a pixel, and the result is copied twice on its way out."""
        width, height = self.processed_size
        return 4 * width * self.size[1] + 10 * width * height

    def abandon(self) -> None:
        """Makes a `decode` on another thread end at its next frame."""
        self._deadline = -math.inf

    @property
    def is_wanted(self) -> bool:
        return self._deadline != -math.inf

    def check_wanted(self) -> None:
        """A small file can take hours to decode. The clock starts at the first call."""
        most = self.policy.max_decoding_seconds
        self._deadline = self._deadline or time.monotonic() + most
        if time.monotonic() > self._deadline:
            raise self.error(
                f"was not decoded within the limit of {most:g} seconds (--max-decoding-seconds); ask for fewer frames"
            )

    def describe(self) -> Description:
        names = "width", "height", "processed_width", "processed_height", "tokens"
        return {"type": self.kind, **dict(zip(names, (*self.size, *self.processed_size, self.num_tokens), strict=True))}

    def error(self, problem: str) -> RequestError:
        return RequestError(f"The {self.kind} at {self.name} {problem}.", self.name)

    def check_size(self, width: int, height: int) -> None:
        if width * height > (most := self.policy.max_file_pixels):
            raise self.error(f"is {width}x{height} pixels, and the limit is {most} (--max-file-pixels)")

    def choose_grid(self, sizing: Sizing, min_pixels: int, max_pixels: float, shown: Size | None = None) -> Grid:
        """Chooses a grid within these limits, `sizing` and the server's `max_pixels`. A maximum beats `min_pixels`.

        `shown` is the size to start from, if that is not `size`.
        """
        ceiling, side = self.spec.max_pixels, self.spec.token_side
        width, height = sizing.resized or shown or self.size
        if not 0 < max(width, height) <= MAX_ASPECT_RATIO * min(width, height):
            raise self.error(f"is {width}x{height}; a side may be at most {MAX_ASPECT_RATIO} times the other")
        if sizing.resized:
            wanted = round(width / side) * round(height / side) * side**2
            least, most = self.spec.min_pixels, ceiling
        else:
            wanted = sizing.min_pixels or 0
            if sizing.max_pixels and wanted > sizing.max_pixels:
                raise self.error(f"has a min_pixels of {wanted}, above its max_pixels of {sizing.max_pixels}")
            most = min(ceiling, sizing.max_pixels or ceiling, int(max_pixels))
            least = min(wanted or min_pixels, most)
        if wanted > ceiling:
            raise self.error(f"is to have {wanted} pixels, and the limit is {ceiling} (--max-pixels)")
        grid = token_grid(height, width, replace(self.spec, min_pixels=least, max_pixels=most))
        return _within(grid, max(1, ceiling // side**2))


def token_grid(height: int, width: int, spec: VisionSpec, frames: int = 1) -> Grid:
    """Returns the grid nearest to the picture's size that the pixel limits allow. The limits cover all `frames`."""
    side = spec.token_side
    rows, columns = round(height / side), round(width / side)
    if frames * rows * columns * side**2 > spec.max_pixels:
        shrink = math.sqrt(frames * height * width / spec.max_pixels)
        return max(1, math.floor(height / shrink / side)), max(1, math.floor(width / shrink / side))
    if frames * rows * columns * side**2 < spec.min_pixels:
        enlarge = math.sqrt(spec.min_pixels / (frames * height * width))
        return math.ceil(height * enlarge / side), math.ceil(width * enlarge / side)
    return rows, columns


def _within(grid: Grid, tokens: int) -> Grid:
    """The reference's rounding can exceed `max_pixels`, and the encoder's memory was measured for no more than that."""
    if math.prod(grid) <= tokens:
        return grid
    short = max(1, math.floor(min(grid) * math.sqrt(tokens / math.prod(grid))))
    long = min(max(grid), tokens // short)
    return (short, long) if grid[0] <= grid[1] else (long, short)
