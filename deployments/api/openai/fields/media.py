"""From the parts of a message that are not text, and their layers of options, to a `MediaSource` for each."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, Literal

from deployments.api.http.pages import page_options
from deployments.api.openai.fields.content import (
    ContentPart,
    FilePart,
    ImagePart,
    MediaLoading,
    MediaOptions,
    MediaPart,
    PixelOptions,
    QwenImagePart,
    VideoLoading,
    VideoOptions,
    VideoPart,
)
from engine.errors import RequestError
from engine.media.base import Sizing
from engine.media.source import MediaSource
from engine.media.video.frames import Timing
from engine.prompt.chat import Part

LOW_DETAIL_PIXELS = 512 * 512  # as OpenAI defines it

_BASE64_HEADER = re.compile(r"data:([^,;]{0,100})[^,]{0,200}base64,", re.IGNORECASE)
_FRAME_TYPES = ("video/jpeg", "video/jpg", "video/png")


def media_by_place(contents: Mapping[str, Sequence[ContentPart]]) -> dict[str, MediaPart]:
    """`contents` has each message's content, by the message's place in the body."""
    return {
        f"{where}.content[{i}]": part
        for where, content in contents.items()
        for i, part in enumerate(content)
        if isinstance(part, MediaPart)
    }


def as_parts(content: Sequence[ContentPart], where: str, sources: dict[str, MediaSource]) -> list[Part]:
    return [
        sources[f"{where}.content[{i}]"] if isinstance(part, MediaPart) else part.text for i, part in enumerate(content)
    ]


def media_sources(
    parts: dict[str, MediaPart], shared: MediaOptions, max_frames: int, loading: MediaLoading | None = None
) -> dict[str, MediaSource]:
    """`parts` has all of a request's media in order, by their places in the body. So does the result."""
    videos = sum(isinstance(part, VideoOptions) for part in parts.values())
    rates, sources = iter(_rates(shared, videos, "mm_processor_kwargs")), {}
    for where, part in parts.items():
        if isinstance(part, ImagePart | FilePart):
            inner = part.file if isinstance(part, FilePart) else part.image_url
            sizes = sizing([shared, part, inner], LOW_DETAIL_PIXELS if inner.detail == "low" else None)
            source = MediaSource("image", (inner.url.strip(),), where, sizes, **page_options(part, inner))
        elif isinstance(part, QwenImagePart):
            source = MediaSource("image", (part.image.strip(),), where, sizing([shared, part]), **page_options(part))
        else:
            given, own = (
                (part.video_url.url, [part, part.video_url]) if isinstance(part, VideoPart) else (part.video, [part])
            )
            layers = [(shared, next(rates)), *((layer, _rates(layer, 1, where)[0]) for layer in own)]
            timing = _timing(layers, (loading or MediaLoading()).video)
            source = MediaSource(*_video_urls(given, max_frames), where, sizing([shared, *own]), timing)
        sources[where] = source
    return sources


def _video_urls(given: str | list[str], most: int) -> tuple[Literal["video", "frames"], tuple[str, ...]]:
    """One data URL may hold many frames. It is split no further than is needed to see that they are too many."""
    if isinstance(given, str):
        header = _BASE64_HEADER.match(url := given.strip())
        if not header or (header[1].lower() not in _FRAME_TYPES and url.find(",", header.end()) < 0):
            return "video", (url,)
        given = [header[0] + frame for frame in url[header.end() :].split(",", most)]
    return "frames", tuple(url.strip() for url in given)


def _rates(options: VideoOptions, videos: int, where: str) -> list[float | None]:
    """A list has one rate for each video, or one for all."""
    rates: list[float | None] = [*options.fps] or [None]
    if videos and len(rates) not in (1, videos):
        raise RequestError(f"{where}.fps has {len(rates)} rates, for {videos} video(s).", f"{where}.fps")
    return rates * videos if len(rates) == 1 else rates


def sizing(layers: list[PixelOptions], cap: int | None = None) -> Sizing:
    """From the most general to the most specific. Each overrules whatever it contradicts in those before it."""
    least = most = resized = total = None
    for layer in layers:
        if layer.min_pixels or layer.max_pixels:
            least = layer.min_pixels or (least and min(least, layer.max_pixels or least))
            most = layer.max_pixels or (most and max(most, layer.min_pixels or most))
            resized = None
        if layer.resized_width and layer.resized_height:
            resized = layer.resized_width, layer.resized_height
        total = getattr(layer, "total_pixels", None) or total
    if cap:
        least, most = least and min(least, cap), min(most or cap, cap)
    return Sizing(least, most, resized, total)


def _timing(layers: list[tuple[VideoOptions, float | None]], loading: VideoLoading) -> Timing:
    values: dict[str, Any] = {"fps": loading.fps, "max_frames": loading.num_frames}
    for layer, fps in layers:
        given = {field.name: getattr(layer, field.name) for field in fields(Timing)}
        given |= {"fps": fps, "nframes": layer.nframes or layer.num_frames}
        if fps:
            values.pop("nframes", None)
        values |= {name: value for name, value in given.items() if value is not None}
    if loading.num_frames and not values["fps"]:  # every frame, which `max_frames` then thins evenly
        values.setdefault("do_sample_frames", False)
    return Timing(**values)
