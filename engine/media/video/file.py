"""A video that was sent as one file: which of its frames to take, and how to fit them all to one size."""

import math
import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import closing

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from engine.checkpoint.spec import VisionSpec
from engine.media.base import Description, MediaPolicy, Sizing
from engine.media.framing import framed, framed_size
from engine.media.video.animation import Animation, is_animation
from engine.media.video.frames import Timing, Video
from engine.media.video.reader import Picture, VideoReader, too_long
from engine.media.video.track_reader import TrackReader

_SAME_SHAPE = 0.98  # rounding a size to whole blocks, such as 1080 to 1088, is no reason for bars


class VideoFile(Video):
    """A rotation is known only after decoding.

    It may swap the sides of `size` and `grid`, but keeps the token count.
    """

    def __init__(
        self, data: bytes, spec: VisionSpec, name: str, sizing: Sizing, timing: Timing, policy: MediaPolicy
    ) -> None:
        super().__init__(spec, name, policy)
        video = weakref.proxy(self)  # a cycle would keep the file's bytes until the next collection
        reader: VideoReader = Animation(data, video) if is_animation(data) else TrackReader(data, video)
        self._reader, self._sizing, self.size = reader, sizing, reader.size
        starts, seconds = reader.starts, reader.seconds
        if seconds > policy.max_video_seconds:
            raise too_long(self, f"lasts {seconds:.1f} seconds")
        end = math.inf if timing.video_end is None else timing.video_end
        if not (available := range(bisect_left(starts, timing.video_start or 0), bisect_right(starts, end))):
            raise self.error(f"lasts {seconds:.1f} seconds, and has no frame between video_start and video_end")
        length = _length(starts, seconds, available)
        self.chosen = self.choose_frames(available, length, timing)
        self.time(starts, length)
        self.plan(sizing, reader.reading_bytes)
        # `resizing_bytes` counts the rows of the first frame, and a later one may have more.
        self.decoding_bytes += 4 * max(self.processed_size) * max(0, reader.longest_side - min(self.size))

    def frames(self) -> Iterator[NDArray[np.uint8]]:
        with closing(self._reader.pictures(self.chosen)) as pictures:
            for count, picture in enumerate(pictures):
                if not count and picture.turn is not None:
                    self.size = framed_size(self.size, [picture.turn])
                    self.grid = self.grid if self._sizing.resized else framed_size(self.grid, [picture.turn])
                yield self._fitted(picture)

    def describe(self) -> Description:
        lost = self._reader.lost_frames
        return super().describe() | ({"lost_frames": lost} if lost else {})

    def _fitted(self, picture: Picture) -> NDArray[np.uint8]:
        """A frame of another shape than the first is shown whole between black bars, as in a player's window."""
        turn = [] if picture.turn is None else [picture.turn]
        shape = framed_size((max(1, round(picture.image.width * picture.pixel_aspect)), picture.image.height), turn)
        image, (width, height) = framed(picture.image, turn), self.processed_size
        wider = shape[0] * self.size[1] / (shape[1] * self.size[0])
        if min(wider, 1 / wider) >= _SAME_SHAPE:
            return np.asarray(image.resize(self.processed_size, self.spec.resample))
        inner = max(1, round(width * min(1, wider))), max(1, round(height / max(1, wider)))
        window = PIL.Image.new("RGB", self.processed_size)
        window.paste(image.resize(inner, self.spec.resample), ((width - inner[0]) // 2, (height - inner[1]) // 2))
        return np.asarray(window)


def _length(starts: list[float], seconds: float, frames: range) -> float:
    """Returns how long these frames are shown.

    Matroska rounds times to milliseconds, so a little is added to keep that from costing a pair of frames.
    """
    return (starts[frames.stop] if frames.stop < len(starts) else seconds) - starts[frames.start] + 0.002
