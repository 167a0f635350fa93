"""Which frames of a video the model sees, and at what size. The rules are those of qwen-vl-utils."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from engine.checkpoint.spec import VisionSpec
from engine.inputs.images import ImageFile, keyed
from engine.inputs.media import Media, MediaPolicy, Sizing
from engine.types import Image

_MIN_FRAMES = 4
_MIN_TOKENS, _MAX_TOKENS = 128, 768  # for each span
_CONTEXT_SHARE = 0.9


@dataclass(frozen=True)
class Timing:
    """What a request asks for. None leaves it to the server."""

    fps: float | None = None
    nframes: int | None = None  # in place of `fps` and the two limits
    min_frames: int | None = None
    max_frames: int | None = None
    video_start: float | None = None  # seconds
    video_end: float | None = None
    do_sample_frames: bool | None = None


class Video(Media):
    """The encoder attends within each pair of frames and never across pairs, so each pair is a span of its own."""

    kind = "video"
    chosen: list[int]  # the frames' indices

    @abstractmethod
    def frames(self) -> Iterator[NDArray[np.uint8]]:
        """The chosen frames, upright and resized."""

    def decode(self) -> list[Image]:
        depth, spans, pending = self.spec.temporal_patch_size, [], []
        for frame in self.frames():
            pending.append(frame)
            if len(pending) == depth:
                spans.append(keyed(np.stack(pending), self.grid))
                pending = []
        if pending:
            spans.append(keyed(np.stack(pending + pending[-1:] * (depth - len(pending))), self.grid))
        return spans

    def describe(self) -> dict[str, str | int]:
        return super().describe() | {"frames": len(self.chosen)}

    def choose_frames(self, available: range, seconds: float | None, timing: Timing) -> list[int]:
        """Evenly spaced, with the first and the last. `seconds` is None if the client has chosen the frames."""
        depth, total, limit = self.spec.temporal_patch_size, len(available), self.policy.max_video_frames
        count: float
        if timing.nframes:
            count = max(depth, round(timing.nframes / depth) * depth)
            if timing.nframes > total:
                raise self.error(f"has {total} frames, fewer than its nframes of {timing.nframes}")
        else:
            fewest = math.ceil((timing.min_frames or _MIN_FRAMES) / depth) * depth
            if seconds is None or timing.do_sample_frames is False:
                count = total
            else:
                count = min(max(seconds * (timing.fps or self.policy.video_fps), fewest), total)
                if (timing.min_frames or 0) <= limit:
                    count = min(count, limit)
                count = max(depth, count // depth * depth)
            if timing.max_frames:
                count = min(count, max(depth, timing.max_frames // depth * depth))
        if (count := int(min(count, total))) > limit:
            raise self.error(f"is to have {count} frames, and the limit is {limit} (--max-video-frames)")
        return _evenly(available[0], available[-1], count)

    def time(self, starts: Sequence[float], seconds: float) -> None:
        """From when each frame, chosen or not, is shown, and the length of the part that they were chosen from."""
        depth, shown = self.spec.temporal_patch_size, [starts[index] for index in self.chosen]
        self.span_seconds = [(shown[i] + shown[i : i + depth][-1]) / 2 for i in range(0, len(shown), depth)]
        self.seconds_per_span = depth * seconds / len(shown)

    def plan(self, sizing: Sizing, reading_bytes: int) -> None:
        """Once `size` and `chosen` are known. Frames shrink so that the whole clip fits its share of the context."""
        depth, area = self.spec.temporal_patch_size, self.spec.token_side**2
        self.num_spans = math.ceil(len(self.chosen) / depth)
        total = sizing.total_pixels or self.policy.context_tokens * area * _CONTEXT_SHARE
        least = sizing.min_pixels or _MIN_TOKENS * area
        most = max(min(sizing.max_pixels or _MAX_TOKENS * area, total / self.num_spans), int(least * 1.05))
        self.grid = self.choose_grid(sizing, least, most)
        self.decoding_bytes = reading_bytes + self.resizing_bytes + 3 * depth * area * self.num_tokens


class FrameList(Video):
    """A video that was sent as pictures. Its `fps` says how far apart they are."""

    def __init__(
        self, files: Sequence[bytes], spec: VisionSpec, name: str, sizing: Sizing, timing: Timing, policy: MediaPolicy
    ) -> None:
        super().__init__(spec, name, policy)
        if not files:
            raise self.error("has no frames")
        if timing.video_start or timing.video_end is not None or timing.do_sample_frames:
            raise self.error("is a list of frames, which has no times for video_start, video_end or do_sample_frames")
        self.chosen = self.choose_frames(range(len(files)), None, timing)
        rate = timing.fps or policy.video_fps
        if len(files) / rate > (most := policy.max_video_seconds) and (spec.timestamps or spec.positions_per_second):
            raise self.error(f"lasts over the limit of {most} seconds at its fps (--max-video-seconds)")
        self.time([index / rate for index in range(len(files))], len(files) / rate)
        self._files = [ImageFile(files[i], spec, f"{name} (frame {i})", policy=policy) for i in self.chosen]
        self.size = self._files[0].size
        if other := next((file for file in self._files if file.size != self.size), None):
            raise other.error("is {}x{}, but the first frame is {}x{}".format(*other.size, *self.size))
        self.plan(sizing, max(file.reading_bytes for file in self._files))

    def frames(self) -> Iterator[NDArray[np.uint8]]:
        for file in self._files:
            self.check_wanted()
            yield file.pixels(self.processed_size)


def _evenly(first: int, last: int, count: int) -> list[int]:
    """`torch.linspace(...).round()`, which works inward from both ends in float32. That shows in a long video."""
    step, index = float(np.float32((last - first) / max(1, count - 1))), np.arange(count)
    points = np.where(index < count // 2, first + step * index, last - step * (count - 1 - index))
    return points.astype(np.float32).round().astype(int).tolist()
