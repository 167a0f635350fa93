"""How a checkpoint wants its images and videos prepared, from the files of transformers' processors."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from engine.checkpoint.files import read_json
from engine.checkpoint.spec import Colours, VideoSpec, VisionSpec
from engine.errors import SetupError

_CLIP = Colours((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))
_HALVES = Colours((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
_EDGES, _AREAS = ("shortest_edge", "longest_edge"), ("min_pixels", "max_pixels")
_UNRESIZED_TOKENS = 16384  # bounds memory even if resizing is off; it is the limit in Qwen's own checkpoints
_LONGEST_SIDE = 4096  # as an area, it would shrink every picture to five tokens at most
_FILTERS = range(6)  # Pillow's resampling filters
_BICUBIC = 3


@dataclass(frozen=True)
class _Settings:
    """One processor's settings. A value that cannot be used is refused, with its file and its key."""

    source: str
    values: dict[str, Any]

    def refusal(self, problem: str) -> SetupError:
        return SetupError(f"In {self.source}, {problem}.")

    def switch(self, key: str, default: bool = True) -> bool:
        """As in transformers, a null turns it off."""
        if (value := self.values.get(key, default)) not in (True, False, None):
            raise self.refusal(f"{key} is {value!r}, but must be true or false")
        return bool(value)

    def number(self, key: str, default: float = 0) -> float:
        return default if (value := self.values.get(key)) is None else self._positive(key, value)

    def count(self, key: str, default: int = 0) -> int:
        return math.ceil(self.number(key, default))

    def pixel_limits(self, defaults: tuple[int, int], top_level: bool = True) -> tuple[int, int]:
        """Returns the least and most pixels. If `top_level`, `min_pixels` and `max_pixels` override `size`."""
        size = self.values.get("size") or dict(zip(_EDGES, defaults, strict=True))
        if not isinstance(size, dict):
            raise self.refusal(f"size is {size!r}, but must give shortest_edge and longest_edge")
        size = {key: int(self._positive(f"size.{key}", value)) for key, value in size.items() if value is not None}
        if others := size.keys() - {*_EDGES, *_AREAS}:
            raise self.refusal(f"size has {' and '.join(sorted(others))}, but must give shortest_edge and longest_edge")
        overruled = [self.count(key) if top_level else 0 for key in _AREAS]
        open_bounds = [bound for bound in (0, 1) if not overruled[bound]]
        spellings = [keys for keys in (_EDGES, _AREAS) if any(keys[bound] in size for bound in open_bounds)]
        readings = {
            (overruled[0] or size.get(least, 0), overruled[1] or size.get(most, 0)) for least, most in spellings
        }
        readings = readings or {(overruled[0] or defaults[0], overruled[1] or defaults[1])}
        # In other processors, the edge keys are lengths. So if they disagree with the pixel keys, we cannot choose.
        if len(readings) != 1 or not all(limits := readings.pop()):
            raise self.refusal(
                f"size is {size}, but must give either shortest_edge and longest_edge, or min_pixels and max_pixels. "
                "All four are areas in pixels"
            )
        if not overruled[1] and size.get("longest_edge") == limits[1] <= _LONGEST_SIDE and "max_pixels" not in size:
            raise self.refusal(
                f"size.longest_edge is {limits[1]}, which looks like a length. It must be an area in pixels"
            )
        if limits[0] > limits[1]:
            least, most = (
                area if given or area in size else edge
                for given, area, edge in zip(overruled, _AREAS, _EDGES, strict=True)
            )
            raise self.refusal(f"{least} ({limits[0]}) is above {most} ({limits[1]})")
        return limits

    def colours(self, default: Colours) -> Colours:
        """Rescaling and normalizing are both linear, so any mix of them is one mean and one deviation."""
        mean, std = (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)
        if self.switch("do_normalize"):
            mean, std = self._channels("image_mean", default.mean), self._channels("image_std", default.std)
        if not all(std):
            raise self.refusal("image_std holds a zero")
        white = 255 * (self.number("rescale_factor", 1 / 255) if self.switch("do_rescale") else 1)
        return Colours(tuple(value / white for value in mean), tuple(value / white for value in std))

    def resample(self) -> int:
        if (value := self.values.get("resample")) not in (*_FILTERS, None):
            raise self.refusal(f"resample is {value!r}, but must be the number of one of Pillow's filters, 0 to 5")
        return _BICUBIC if value is None else int(value)

    def check_patches(self, vision: VisionSpec) -> None:
        for key in ("patch_size", "merge_size", "temporal_patch_size"):
            if (given := self.number(key, own := getattr(vision, key))) != own:
                raise self.refusal(f"{key} is {given}, but the model in config.json has {own}")

    def _channels(self, key: str, default: tuple[float, ...]) -> tuple[Any, Any, Any]:
        given = default if self.values.get(key) is None else self.values[key]
        match list(given) if isinstance(given, list | tuple) else [given] * 3:
            case [int() | float() as red, int() | float() as green, int() | float() as blue]:
                return red, green, blue
        raise self.refusal(f"{key} is {given!r}, but must be one number or three")

    def _positive(self, key: str, value: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
            raise self.refusal(f"{key} is {value!r}, but must be a positive number")
        return value


def with_processors(vision: VisionSpec, folder: Path, pixel_limits: tuple[int, int] | None = None) -> VisionSpec:
    """`pixel_limits`, if given, replace the checkpoint's limits for images, which are then not read."""
    if not (images := _read(folder, "image_processor", "preprocessor_config.json")):
        raise SetupError(f"{folder} has no preprocessor_config.json.")
    if not str(kind := images.values.get("image_processor_type") or "Qwen").startswith("Qwen"):
        raise images.refusal(f"image_processor_type is {kind!r}, and only Qwen's image processors are supported")
    images.check_patches(vision)
    if not pixel_limits:
        pixel_limits = images.pixel_limits((56 * 56, 28 * 28 * 1280)) if images.switch("do_resize") else None
    least, most = pixel_limits or _own_size(vision)
    colours, videos = images.colours(_CLIP), _read(folder, "video_processor", "video_preprocessor_config.json")
    return replace(
        vision,
        min_pixels=least,
        max_pixels=most,
        pixel_mean=colours.mean,
        pixel_std=colours.std,
        resample=images.resample(),
        video=_video(videos, vision) if videos else None,
    )


def _read(folder: Path, key: str, file: str) -> _Settings | None:
    if (nested := read_json(folder / "processor_config.json", required=False).get(key)) is None:
        return _Settings(file, read_json(folder / file)) if (folder / file).exists() else None
    if not isinstance(nested, dict):
        raise SetupError(f"In processor_config.json, {key} must be a JSON object.")
    return _Settings(f"processor_config.json's {key}", nested)


def _video(videos: _Settings, vision: VisionSpec) -> VideoSpec:
    kinds = {"Qwen2VLVideoProcessor": False, "Qwen2_5_VLVideoProcessor": False, "Qwen3VLVideoProcessor": True}
    if (kind := videos.values.get("video_processor_type")) and str(kind) not in kinds:
        raise videos.refusal(f"video_processor_type is {kind!r}, and only Qwen's video processors are supported")
    qwen3, resized = kinds[kind] if kind else vision.timestamps, videos.switch("do_resize")
    videos.check_patches(vision)
    area = 32 * 32 if qwen3 else 28 * 28
    least, most = videos.pixel_limits((128 * area, 768 * area), top_level=not qwen3) if resized else _own_size(vision)

    sampled = videos.switch("do_sample_frames", qwen3)
    fps, num_frames = videos.number("fps"), videos.count("num_frames")
    if sampled and fps and num_frames:
        raise videos.refusal("fps and num_frames are both set, and only one can decide how many frames are taken")
    min_frames, max_frames = videos.count("min_frames", 4), videos.count("max_frames", 768)
    # Qwen2-VL's processor is saved with sampling off, and expects its caller to have chosen frames by qwen-vl-utils.
    every_frame = qwen3 and not sampled
    no_rate = qwen3 and "fps" in videos.values and not fps
    capped = resized and videos.switch("cap_pixels_per_frame", False)
    return VideoSpec(
        sampler="qwen3" if qwen3 else "qwen2" if sampled else "qwen-vl-utils",
        every_frame=every_frame,
        fps=fps or (None if no_rate else VideoSpec.DEFAULT_FPS),
        num_frames=num_frames if sampled and num_frames else None,
        min_frames=min(min_frames, max_frames),
        max_frames=max_frames,
        min_pixels=least,
        max_pixels=most,
        bounds_clip=qwen3 and resized,
        max_tokens=videos.count("max_video_tokens", 768 if qwen3 else 128000) if capped else None,
        largest_frame=most // vision.temporal_patch_size if qwen3 and resized else most,
        colours=videos.colours(_HALVES if qwen3 else _CLIP),
        resample=videos.resample(),
    )


def _own_size(vision: VisionSpec) -> tuple[int, int]:
    """Limits that keep a picture's size, except for rounding its sides to whole tokens."""
    return vision.token_side**2, _UNRESIZED_TOKENS * vision.token_side**2
