"""A prompt as the wire formats give it: text, and media that is still to be fetched."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from deployments.api.wire import ApiObject
from engine.inputs.prompt import Form


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and abs(value) < 2**53 else value  # as in 128000 * 28 * 28 * 0.9


def _url_as_object(value: Any) -> Any:
    return {"url": value} if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


Pixels = Annotated[int, Field(ge=1, le=2**53), BeforeValidator(_whole)]
Frames = Annotated[int, Field(ge=1, le=2**31)]
Rate = Annotated[float, Field(gt=0, le=2**31)]
Rates = Annotated[list[Rate], Field(fail_fast=True), BeforeValidator(_listed, json_schema_input_type=Rate | list[Rate])]


class PixelOptions(ApiObject):
    min_pixels: Pixels | None = None
    max_pixels: Pixels | None = None
    resized_height: Pixels | None = None
    resized_width: Pixels | None = None

    @model_validator(mode="after")
    def _both_sides(self) -> Self:
        if (self.resized_height is None) != (self.resized_width is None):
            raise ValueError("resized_height and resized_width must be given together")
        return self


class VideoOptions(PixelOptions):
    total_pixels: Pixels | None = None
    fps: Rates = []
    nframes: Frames | None = None
    num_frames: Frames | None = None  # transformers' name for nframes
    min_frames: Frames | None = None
    max_frames: Annotated[Frames, Field(ge=2)] | None = None
    video_start: Annotated[float, Field(ge=0)] | None = None
    video_end: Annotated[float, Field(ge=0)] | None = None
    do_sample_frames: bool | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if sum(map(bool, (self.fps, self.nframes, self.num_frames))) > 1:
            raise ValueError("Only one of fps, nframes and num_frames may be given")
        if self.min_frames and self.max_frames and self.min_frames > self.max_frames:
            raise ValueError("min_frames is above max_frames")
        return self


class PixelRange(ApiObject):
    """transformers' `size`. In spite of their names, these are areas."""

    model_config = ConfigDict(extra="forbid")
    shortest_edge: Pixels | None = None
    longest_edge: Pixels | None = None


class MediaOptions(VideoOptions):
    """`mm_processor_kwargs`: what holds for all of a request's media, unless a part says otherwise."""

    model_config = ConfigDict(extra="forbid")  # whatever a processor takes is likely to change the answer
    size: PixelRange = PixelRange()

    @model_validator(mode="after")
    def _from_size(self) -> Self:
        self.min_pixels = self.min_pixels or self.size.shortest_edge
        self.max_pixels = self.max_pixels or self.size.longest_edge
        return self


class TextPart(ApiObject):
    type: Literal["text"]
    text: str


class ImageUrl(PixelOptions):
    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


class ImagePart(PixelOptions):
    type: Literal["image_url"]
    image_url: Annotated[ImageUrl, BeforeValidator(_url_as_object, json_schema_input_type=str | ImageUrl)]


class QwenImagePart(PixelOptions):
    type: Literal["image"]
    image: str


class VideoUrl(VideoOptions):
    url: str


class VideoPart(VideoOptions):
    type: Literal["video_url"]
    video_url: Annotated[VideoUrl, BeforeValidator(_url_as_object, json_schema_input_type=str | VideoUrl)]


class QwenVideoPart(VideoOptions):
    type: Literal["video"]
    video: str | list[str]  # a file's URL, or its frames'

    @field_validator("video", mode="before")
    @classmethod
    def _urls(cls, value: Any) -> Any:
        """Here, since a union's own errors would name its members as if they were fields."""
        if not all(isinstance(url, str) for url in _listed(value)):
            raise ValueError("Input should be a URL or a list of URLs")
        return value


MediaPart = ImagePart | QwenImagePart | VideoPart | QwenVideoPart
Part = Annotated[TextPart | MediaPart, Field(discriminator="type")]


class Placed(NamedTuple):
    """A part that is not text, and its place in the body, by which errors name it."""

    part: MediaPart
    where: str


class Turn(NamedTuple):
    role: str  # system, user or assistant
    parts: Sequence[str | Placed]


@dataclass(frozen=True)
class Prompt:
    turns: Sequence[Turn]
    form: Form = "generation"
    media: MediaOptions | None = None
    truncate: int | None = None  # keep only the last so many tokens
