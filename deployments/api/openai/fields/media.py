"""From a prompt's parts, in any of their spellings, to what must be fetched and how it is to be read."""

import re
from dataclasses import fields
from typing import Any, Literal, NamedTuple

from deployments.api.openai.fields.content import (
    ImagePart,
    MediaOptions,
    PixelOptions,
    Placed,
    Prompt,
    QwenImagePart,
    VideoOptions,
    VideoPart,
)
from deployments.settings import Settings
from engine.errors import RequestError
from engine.media.base import Sizing
from engine.media.video.frames import Timing

LOW_DETAIL_PIXELS = 512 * 512  # as OpenAI defines it

_BASE64_HEADER = re.compile(r"data:([^,;]{0,100})[^,]{0,200}base64,", re.IGNORECASE)
_FRAME_TYPES = ("video/jpeg", "video/jpg", "video/png")


class Source(NamedTuple):
    """Parts with equal sources are read once."""

    kind: Literal["image", "video", "frames"]
    urls: tuple[str, ...]
    sizing: Sizing
    timing: Timing


def find_sources(prompt: Prompt, settings: Settings) -> list[tuple[Source, str]]:
    """Each part that is not text, in order, with its place in the body."""
    placed = [part for turn in prompt.turns for part in turn.parts if isinstance(part, Placed)]
    videos = sum(isinstance(part, VideoOptions) for part, _ in placed)
    for kind, count, most in (
        ("images", len(placed) - videos, settings.max_images),
        ("videos", videos, settings.max_videos),
    ):
        if count > most:
            raise RequestError(f"The request has {count} {kind}; the limit is {most} (--max-{kind}).", "messages")
    shared = prompt.media or MediaOptions()
    rates = iter(_rates(shared, videos, "mm_processor_kwargs"))
    sources = []
    for part, where in placed:
        if isinstance(part, ImagePart):
            layers: list[PixelOptions] = [shared, part, part.image_url]
            sizing = _sizing(layers, LOW_DETAIL_PIXELS if part.image_url.detail == "low" else None)
            source = Source("image", (part.image_url.url.strip(),), sizing, Timing())
        elif isinstance(part, QwenImagePart):
            source = Source("image", (part.image.strip(),), _sizing([shared, part]), Timing())
        else:
            given, own = (
                (part.video_url.url, [part, part.video_url]) if isinstance(part, VideoPart) else (part.video, [part])
            )
            timing = _timing([(shared, next(rates)), *((layer, _rates(layer, 1, where)[0]) for layer in own)])
            source = Source(*_video_urls(given, settings.max_video_frames, where), _sizing([shared, *own]), timing)
        sources.append((source, where))
    return sources


def _video_urls(given: str | list[str], most: int, where: str) -> tuple[Literal["video", "frames"], tuple[str, ...]]:
    if isinstance(given, str):
        header = _BASE64_HEADER.match(url := given.strip())
        if not header or (header[1].lower() not in _FRAME_TYPES and url.find(",", header.end()) < 0):
            return "video", (url,)
        given = [header[0] + frame for frame in url[header.end() :].split(",", most)]
    if len(given) > most:
        raise RequestError(
            f"The video at {where} has more frames than the limit of {most} (--max-video-frames).", where
        )
    return "frames", tuple(url.strip() for url in given)


def _rates(options: VideoOptions, videos: int, where: str) -> list[float | None]:
    """A list has one rate for each video, or one for all."""
    rates: list[float | None] = [*options.fps] or [None]
    if videos and len(rates) not in (1, videos):
        raise RequestError(f"{where}.fps has {len(rates)} rates, for {videos} video(s).", f"{where}.fps")
    return rates * videos if len(rates) == 1 else rates


def _sizing(layers: list[PixelOptions], cap: int | None = None) -> Sizing:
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


def _timing(layers: list[tuple[VideoOptions, float | None]]) -> Timing:
    values: dict[str, Any] = {}
    for layer, fps in layers:
        given = {field.name: getattr(layer, field.name) for field in fields(Timing)}
        given |= {"fps": fps, "nframes": layer.nframes or layer.num_frames}
        if fps:
            values.pop("nframes", None)
        values |= {name: value for name, value in given.items() if value is not None}
    return Timing(**values)
