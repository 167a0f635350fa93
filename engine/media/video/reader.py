"""What `VideoFile` needs from the two kinds of file that it reads: tracks of packets, and animated pictures."""

from collections.abc import Generator, Sequence
from fractions import Fraction
from typing import NamedTuple, Protocol

import PIL.Image
from PIL.Image import Transpose

from engine.errors import RequestError
from engine.media.base import Media, Size

_MAX_FRAME_RATE = 240  # this, times `max_video_seconds`, bounds the frames in a file


class Picture(NamedTuple):
    image: PIL.Image.Image  # in RGB, and cropped
    turn: Transpose | None = None  # what is still needed to make it upright
    pixel_aspect: Fraction = Fraction(1)  # a pixel's width over its height


class VideoReader(Protocol):
    """Creating one reads only headers."""

    size: Size  # as it is shown, before a picture's `turn`
    longest_side: int  # of any frame
    starts: list[float]  # when each frame is shown, in seconds
    seconds: float
    reading_bytes: int  # the most memory that `pictures` takes
    lost_frames: int  # `pictures` adds those that it finds

    def pictures(self, chosen: Sequence[int]) -> Generator[Picture, None, None]:
        """Yields the picture that is on screen at the time of each of these frames."""


def too_long(video: Media, problem: str) -> RequestError:
    return video.error(f"{problem}, and the limit is {video.policy.max_video_seconds} seconds (--max-video-seconds)")


def check_frame_count(video: Media, count: int) -> None:
    if count > (most := video.policy.max_video_seconds * _MAX_FRAME_RATE):
        raise too_long(video, f"has more than {most} frames, or {_MAX_FRAME_RATE} for each second allowed")
