"""Which frames of a video the model sees, and at what size.

The rules are those of the checkpoint's video processor, or of qwen-vl-utils if it has none.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from engine.checkpoint.spec import VideoSpec, VisionSpec
from engine.media.base import Description, Grid, Media, MediaPolicy, Sizing, token_grid
from engine.media.images import ImageFile, keyed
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

    def __init__(self, spec: VisionSpec, name: str, policy: MediaPolicy) -> None:
        if spec.video:
            spec = replace(spec, max_pixels=spec.largest_area, resample=spec.video.resample)
        super().__init__(spec, name, policy)

    @abstractmethod
    def frames(self) -> Iterator[NDArray[np.uint8]]:
        """Yields the chosen frames, upright and resized."""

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

    def describe(self) -> Description:
        return super().describe() | {"frames": len(self.chosen)}

    def choose_frames(self, available: range, seconds: float | None, timing: Timing) -> list[int]:
        """Returns evenly spaced frames. `seconds` is None if the client has already chosen the frames."""
        total, limit, rules = len(available), self.policy.max_video_frames, self.spec.video
        sampler = rules.sampler if rules else "qwen-vl-utils"
        step = 1 if sampler == "qwen3" else self.spec.temporal_patch_size  # the count is a multiple of this
        if timing.nframes:
            if timing.nframes > total:
                raise self.error(f"has {total} frames, fewer than its nframes of {timing.nframes}")
            count = min(total, max(step, round(timing.nframes / step) * step))
        else:
            whole = seconds is None or timing.do_sample_frames is False
            count = total if whole else self._sampled_count(total, seconds or 0, timing, step)
            if timing.max_frames:
                count = min(count, max(step, timing.max_frames // step * step))
        if count > limit:
            raise self.error(f"is to have {count} frames, and the limit is {limit} (--max-video-frames)")
        return _SPACINGS[sampler](available, count)

    def _sampled_count(self, total: int, seconds: float, timing: Timing, step: int) -> int:
        """The request decides, then the server's flags, then the checkpoint."""
        rules, limit = self.spec.video, self.policy.max_video_frames
        rate = timing.fps or self.policy.video_fps
        if rules and not rate:
            if rules.every_frame and not timing.do_sample_frames:
                return min(total, limit)
            if rules.num_frames:  # Qwen3-VL's processor repeats frames to make up the count
                count = max(step, round(rules.num_frames / step) * step, timing.min_frames or 0)
                return min(count, limit, count if rules.sampler == "qwen3" else total)
        rate = rate or (rules.fps if rules else VideoSpec.DEFAULT_FPS)
        fewest = timing.min_frames or (rules.min_frames if rules else _MIN_FRAMES)
        if not (rules and rules.sampler == "qwen2"):  # that one rounds even its minimum down
            fewest = math.ceil(fewest / step) * step
        most = max(rules.max_frames, timing.min_frames or 0) if rules and not timing.max_frames else total
        if (timing.min_frames or 0) <= limit:  # a request for more is refused, not thinned
            most = min(most, limit)
        if not rate:  # here too it repeats frames
            return min(max(total, fewest), most)
        count = int(min(max(seconds * rate, fewest), most, total))
        return min(total, max(step, count // step * step))

    def time(self, starts: Sequence[float], seconds: float) -> None:
        """Sets each span's time.

        `starts` says when every frame is shown, chosen or not, and `seconds` is the length of the part that they were
        chosen from.
        """
        depth, shown = self.spec.temporal_patch_size, [starts[index] for index in self.chosen]
        self.span_seconds = [(shown[i] + shown[i : i + depth][-1]) / 2 for i in range(0, len(shown), depth)]
        self.seconds_per_span = depth * seconds / len(shown)

    def plan(self, sizing: Sizing, reading_bytes: int) -> None:
        """Call this once `size` and `chosen` are known. Frames shrink until the clip fits its share of the context."""
        depth, area = self.spec.temporal_patch_size, self.spec.token_side**2
        self.num_spans = math.ceil(len(self.chosen) / depth)
        total = sizing.total_pixels or self.policy.context_tokens * area * _CONTEXT_SHARE
        rules, least, most = self.spec.video, _MIN_TOKENS * area, _MAX_TOKENS * area
        if rules:
            frames = self.num_spans * depth if rules.bounds_clip else 1
            least, most = math.ceil(rules.min_pixels / frames), self._most_pixels(rules) // frames
            if rules.bounds_clip and sizing.total_pixels:  # both bound the clip, and the request decides
                most = self.spec.max_pixels
        least, share = sizing.min_pixels or least, total / self.num_spans
        self.grid = self.choose_grid(sizing, least, max(min(sizing.max_pixels or most, share), int(least * 1.05)))
        if rules and sizing == Sizing():
            grid = self._processors_grid(rules)
            if math.prod(grid) * area <= min(max(share, least), self.spec.max_pixels):
                self.grid = grid
        self.decoding_bytes = reading_bytes + self.resizing_bytes + 3 * depth * area * self.num_tokens

    def _most_pixels(self, rules: VideoSpec) -> int:
        """The processor's `max_pixels`, or what its `cap_pixels_per_frame` makes of it."""
        if not rules.max_tokens:
            return rules.max_pixels
        frames, cap, floor = len(self.chosen), rules.max_tokens * self.spec.token_side**2, int(rules.min_pixels * 1.05)
        if rules.bounds_clip:
            return frames * max(min(cap, rules.max_pixels // frames), floor)
        return max(min(rules.max_pixels, int(cap * _CONTEXT_SHARE) * self.spec.temporal_patch_size // frames), floor)

    def _processors_grid(self, rules: VideoSpec) -> Grid:
        """Gives exactly the processor's grid. Dividing its limits by the number of frames would round differently."""
        (width, height), side, frames = self.size, self.spec.token_side, 1
        if rules.bounds_clip:
            frames, enlarge = self.num_spans * self.spec.temporal_patch_size, max(1, side / min(self.size))
            width, height = int(width * enlarge), int(height * enlarge)
        limits = replace(self.spec, min_pixels=rules.min_pixels, max_pixels=self._most_pixels(rules))
        return token_grid(height, width, limits, frames)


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
        rate = timing.fps or policy.video_fps or (spec.video and spec.video.fps) or VideoSpec.DEFAULT_FPS
        if len(files) / rate > (most := policy.max_video_seconds) and (spec.timestamps or spec.positions_per_second):
            raise self.error(f"lasts over the limit of {most} seconds at its fps (--max-video-seconds)")
        self.time([index / rate for index in range(len(files))], len(files) / rate)
        self._files = [ImageFile(files[i], self.spec, f"{name} (frame {i})", policy=policy) for i in self.chosen]
        self.size = self._files[0].size
        if other := next((file for file in self._files if file.size != self.size), None):
            raise other.error("is {}x{}, but the first frame is {}x{}".format(*other.size, *self.size))
        self.plan(sizing, max(file.reading_bytes for file in self._files))

    def frames(self) -> Iterator[NDArray[np.uint8]]:
        for file in self._files:
            self.check_wanted()
            yield file.pixels(self.processed_size)


def _evenly(frames: range, count: int) -> list[int]:
    """Matches `torch.linspace(...).round()`.

    That works inward from both ends in float32, which changes the result for a long video.
    """
    first, last = frames[0], frames[-1]
    step, index = float(np.float32((last - first) / max(1, count - 1))), np.arange(count)
    points = np.where(index < count // 2, first + step * index, last - step * (count - 1 - index))
    return points.astype(np.float32).round().astype(int).tolist()


def _from_first_to_last(frames: range, count: int) -> list[int]:
    return [frames[index] for index in np.linspace(0, len(frames) - 1, count).round().astype(int)]


def _starts_of_stretches(frames: range, count: int) -> list[int]:
    """Takes the first frame of each of `count` equal parts, so the last frame is rarely among them."""
    return [frames[index] for index in (np.arange(count) * (len(frames) / count)).astype(np.float32).astype(int)]


_SPACINGS = {"qwen-vl-utils": _evenly, "qwen2": _starts_of_stretches, "qwen3": _from_first_to_last}
