"""What the settings may change in a checkpoint's files: its config, its processors and its generation defaults."""

import math
from dataclasses import replace
from typing import Any

from engine.checkpoint.spec import Colours, GenerationDefaults, VideoSpec, VisionSpec
from engine.errors import SetupError

Config = dict[str, Any]

_ROPE_KEYS = ("rope_scaling", "rope_parameters")
_CONTEXT_KEYS = (*_ROPE_KEYS, "rope_theta", "max_position_embeddings")
_SIZE_KEYS = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
_PIXEL_KEYS = ("min_pixels", "max_pixels")
_VIDEO_KEYS = (*_PIXEL_KEYS, "fps", "num_frames", "min_frames", "max_frames")
_SAMPLING_RANGES = {
    "temperature": (0, math.inf),
    "top_p": (1e-9, 1),
    "min_p": (0, 1),
    "top_k": (-1, math.inf),
    "repetition_penalty": (1e-9, math.inf),
    "max_new_tokens": (1, math.inf),
}


def merged(config: Config, overrides: Config) -> Config:
    """Objects that both have are merged in turn."""
    both = {key for key, value in overrides.items() if isinstance(value, dict) and isinstance(config.get(key), dict)}
    return config | overrides | {key: merged(config[key], overrides[key]) for key in both}


def with_hf_overrides(config: Config, overrides: Config) -> Config:
    """Keys about the context go where this config keeps them, since configs differ in nesting and in RoPE's key."""
    if not isinstance(for_text := overrides.get("text_config", {}), dict):
        raise SetupError("In --hf-overrides, text_config must be a JSON object.")
    for_text = {key: overrides[key] for key in _CONTEXT_KEYS if key in overrides} | for_text
    config = merged(config, {k: v for k, v in overrides.items() if k not in (*_CONTEXT_KEYS, "text_config")})
    nested = isinstance(config.get("text_config"), dict)
    text = config["text_config"] if nested else config
    own_rope_key = next((key for key in _ROPE_KEYS if text.get(key)), None)
    for key, value in for_text.items():
        text = merged(text, {own_rope_key if own_rope_key and key in _ROPE_KEYS else key: value})
    return config | {"text_config": text} if nested else text


def processor_kwargs(given: Config) -> tuple[Config, Config]:
    """Splits `--mm-processor-kwargs` into what holds for images and what holds for videos."""
    shared = {key: value for key, value in given.items() if key not in ("images_kwargs", "videos_kwargs")}
    shared = _processor_values(shared, _VIDEO_KEYS, "")
    images = _processor_values(given.get("images_kwargs", {}), _PIXEL_KEYS, "images_kwargs.")
    videos = _processor_values(given.get("videos_kwargs", {}), _VIDEO_KEYS, "videos_kwargs.")
    images, videos = {key: shared[key] for key in _PIXEL_KEYS if key in shared} | images, shared | videos
    for values, unit in ((images, "pixels"), (videos, "pixels"), (videos, "frames")):
        if values.get(f"min_{unit}", 0) > values.get(f"max_{unit}", math.inf):
            raise SetupError(f"In --mm-processor-kwargs, min_{unit} is above max_{unit}.")
    if "fps" in videos and "num_frames" in videos:
        raise SetupError("In --mm-processor-kwargs, only one of fps and num_frames may be given.")
    return images, videos


def _processor_values(given: Any, known: tuple[str, ...], prefix: str) -> Config:
    if not isinstance(given, dict) or not isinstance(size := given.get("size", {}), dict):
        raise SetupError("In --mm-processor-kwargs, size, images_kwargs and videos_kwargs must be JSON objects.")
    values = {}
    for key, value in [*((_SIZE_KEYS.get(key, key), value) for key, value in size.items()), *given.items()]:
        if value is None or key in ("size", "use_fast") or (key, value) == ("do_sample_frames", True):
            continue
        if key not in known:
            raise SetupError(
                f"In --mm-processor-kwargs, {prefix}{key} is not supported. These are: size, {', '.join(known)}."
            )
        if not _is_number(value) or value <= 0:
            raise SetupError(f"In --mm-processor-kwargs, {prefix}{key} is {value!r}, but must be a positive number.")
        values[key] = value if key == "fps" else math.ceil(value)
    return values


def with_video_kwargs(vision: VisionSpec, given: Config) -> VisionSpec:
    """As in the checkpoint's own file, the pixel limits bound a whole clip from Qwen3-VL on, and else each frame."""
    if not given:
        return vision
    video = vision.video or _as_qwen_vl_utils(vision)
    most = given.get("max_pixels") or max(video.max_pixels, given.get("min_pixels", 0))
    max_frames = given.get("max_frames") or max(video.max_frames, given.get("min_frames", 0))
    # A larger bound on the clip is meant for more frames. Memory need not be kept for one frame that uses all of it.
    frame = min(most // vision.temporal_patch_size, vision.largest_area) if video.bounds_clip else most
    video = replace(
        video,
        min_pixels=given.get("min_pixels") or min(video.min_pixels, most),
        max_pixels=most,
        largest_frame=frame,
        min_frames=given.get("min_frames") or min(video.min_frames, max_frames),
        max_frames=max_frames,
    )
    if "fps" in given or "num_frames" in given:
        video = replace(video, every_frame=False, fps=given.get("fps", video.fps), num_frames=given.get("num_frames"))
    return replace(vision, video=video)


def _as_qwen_vl_utils(vision: VisionSpec) -> VideoSpec:
    """The rules for a checkpoint that has no video settings."""
    area = vision.token_side**2
    return VideoSpec(
        sampler="qwen-vl-utils",
        every_frame=False,
        fps=VideoSpec.DEFAULT_FPS,
        num_frames=None,
        min_frames=4,
        max_frames=768,
        min_pixels=min(128 * area, vision.max_pixels),
        max_pixels=min(768 * area, vision.max_pixels),
        bounds_clip=False,
        max_tokens=None,
        largest_frame=min(768 * area, vision.max_pixels),
        colours=Colours(vision.pixel_mean, vision.pixel_std),
        resample=vision.resample,
    )


def with_generation_overrides(defaults: GenerationDefaults, given: Config) -> GenerationDefaults:
    for key, value in given.items():
        if key not in _SAMPLING_RANGES:
            if key in ("presence_penalty", "frequency_penalty") and value == 0:
                continue
            raise SetupError(
                f"In --override-generation-config, {key} is not supported, so send it in each request. "
                f"These are: {', '.join(_SAMPLING_RANGES)}."
            )
        least, most = _SAMPLING_RANGES[key]
        if not _is_number(value) or not least <= value <= most:
            raise SetupError(
                f"In --override-generation-config, {key} is {value!r}, which is not a number in its range."
            )
        change = {"top_k": {"top_k": max(0, int(value))}, "max_new_tokens": {"max_tokens": int(value)}}
        defaults = replace(defaults, **change.get(key, {key: value}))  # type: ignore[arg-type]
    return defaults


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 2**63
