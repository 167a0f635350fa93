"""A prompt as the wire formats give it: text, and media that is still to be fetched."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, field_validator

from deployments.api.wire import ApiObject

LOW_DETAIL_PIXELS = 512 * 512  # as OpenAI defines it

_PIXEL_LIMITS: dict[str, list[Any]] = {"min_pixels": [], "max_pixels": [], "resized_height": [], "resized_width": []}


class TextPart(ApiObject):
    type: Literal["text"]
    text: str


class ImageUrl(ApiObject):
    unsupported = _PIXEL_LIMITS
    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"

    @property
    def max_pixels(self) -> int | None:
        return LOW_DETAIL_PIXELS if self.detail == "low" else None

    @field_validator("url")
    @classmethod
    def _stripped(cls, url: str) -> str:
        return url.strip()


class ImagePart(ApiObject):
    unsupported = _PIXEL_LIMITS
    type: Literal["image_url"]
    image_url: ImageUrl

    @field_validator("image_url", mode="before")
    @classmethod
    def _from_string(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value


class MediaOptions(ApiObject):
    """`mm_processor_kwargs`: what holds for all of a request's media, unless a part says otherwise."""

    unsupported = _PIXEL_LIMITS


Part = Annotated[TextPart | ImagePart, Field(discriminator="type")]


class Placed(NamedTuple):
    """A part that is not text, and its place in the body, by which errors name it."""

    part: ImagePart
    where: str


class Turn(NamedTuple):
    role: str  # system, user or assistant
    parts: Sequence[str | Placed]


@dataclass(frozen=True)
class Prompt:
    turns: Sequence[Turn]
    # generation: the chat template, ready for an answer. closed: without the answer's opening. continued: with the last
    # turn left open. raw: no template, only the parts of the one turn.
    form: Literal["generation", "closed", "continued", "raw"] = "generation"
    media: MediaOptions | None = None
    truncate: int | None = None  # keep only the last so many tokens
