"""The parts of a message, in each of the spellings that clients use."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from deployments.api.http.body import ApiObject, refusal
from deployments.api.http.pages import PageOptions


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
    """A smaller picture is enlarged to this area."""
    max_pixels: Pixels | None = None
    """A larger picture is reduced to this area."""
    resized_height: Pixels | None = None
    """The height to resize to, in place of those two limits."""
    resized_width: Pixels | None = None
    """The width that goes with `resized_height`."""

    @model_validator(mode="after")
    def _both_sides(self) -> Self:
        if (self.resized_height is None) != (self.resized_width is None):
            raise ValueError("resized_height and resized_width must be given together")
        return self


class VideoOptions(PixelOptions):
    total_pixels: Pixels | None = None
    """The area of a video's pairs of frames together."""
    fps: Rates = []
    """Frames to take from each second. A list has a rate for each video."""
    nframes: Frames | None = None
    """How many frames to take, in place of `fps`."""
    num_frames: Frames | None = None
    """The same, as transformers spells it."""
    min_frames: Frames | None = None
    """The fewest frames to take."""
    max_frames: Annotated[Frames, Field(ge=2)] | None = None
    """The most frames to take."""
    video_start: Annotated[float, Field(ge=0)] | None = None
    """The second from which frames are taken."""
    video_end: Annotated[float, Field(ge=0)] | None = None
    """The second up to which frames are taken."""
    do_sample_frames: bool | None = None
    """false takes every frame."""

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
    """The same as `min_pixels`."""
    longest_edge: Pixels | None = None
    """The same as `max_pixels`."""


class MediaOptions(VideoOptions):
    """`mm_processor_kwargs`: what holds for all of a request's media, unless a part says otherwise."""

    model_config = ConfigDict(extra="forbid")  # whatever a processor takes is likely to change the answer
    size: PixelRange = PixelRange()
    """The two limits on area, as transformers spells them."""

    @model_validator(mode="after")
    def _from_size(self) -> Self:
        self.min_pixels = self.min_pixels or self.size.shortest_edge
        self.max_pixels = self.max_pixels or self.size.longest_edge
        return self


def _unset_if_minus_one(value: Any) -> Any:
    return None if value == -1 else value


class VideoLoading(ApiObject):
    model_config = ConfigDict(extra="forbid")
    num_frames: Annotated[Frames | None, BeforeValidator(_unset_if_minus_one)] = None
    """The most frames to take. Without a rate, so many are spread evenly over the video. -1 sets no limit."""
    fps: Annotated[Rate | None, BeforeValidator(_unset_if_minus_one)] = None
    """Frames to take from each second. -1 leaves the rate unset."""


class ImageLoading(ApiObject):
    model_config = ConfigDict(extra="forbid")
    image_mode: Literal["RGB"] = "RGB"
    """Pictures are always read as RGB."""
    rgba_background_color: tuple[Literal[255], Literal[255], Literal[255]] = (255, 255, 255)
    """What is transparent always becomes white."""


class MediaLoading(ApiObject):
    """vLLM's `media_io_kwargs`. `mm_processor_kwargs` and a part's own options overrule it."""

    model_config = ConfigDict(extra="forbid")
    video: VideoLoading = VideoLoading()
    """Which frames are taken from each video."""
    image: ImageLoading = ImageLoading()
    """How pictures are read."""


class TextPart(ApiObject):
    type: Literal["text"]
    """The kind of part."""
    text: str
    """The text."""


class RefusalPart(ApiObject):
    type: Literal["refusal"]
    """The kind of part."""
    text: str = Field(alias="refusal")
    """The words with which the assistant refused. They are read as text."""


class ImageOptions(PixelOptions, PageOptions):
    """Wherever a picture may be sent, so may a PDF or a TIFF."""


class ImageUrl(ImageOptions):
    url: str
    """An http, https, data or file URL."""
    detail: Literal["auto", "low", "high", "original"] = "auto"
    """low reduces the picture to the area of 512 by 512 pixels."""


class ImagePart(ImageOptions):
    type: Literal["image_url"]
    """The kind of part."""
    image_url: Annotated[ImageUrl, BeforeValidator(_url_as_object, json_schema_input_type=str | ImageUrl)]
    """The picture's URL, or an object that holds it."""


class QwenImagePart(ImageOptions):
    type: Literal["image"]
    """The kind of part."""
    image: str
    """The picture's URL."""


class File(ImageOptions):
    file_data: str = ""
    """A PDF, a TIFF or a picture, in base64 or as a URL."""
    file_url: str = ""
    """Its http, https, data or file URL, in place of `file_data`."""
    filename: str = ""
    """It is not read. The file's own bytes say what it is."""
    detail: Literal["auto", "low", "high", "original"] = "auto"
    """low reduces each page to the area of 512 by 512 pixels."""

    @model_validator(mode="before")
    @classmethod
    def _not_stored(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("file_id"):
            raise refusal("file_id", "This server stores nothing, so it has no files. Send the file as file_data")
        return data

    @model_validator(mode="after")
    def _one_file(self) -> Self:
        if bool(self.file_data) == bool(self.file_url):
            raise refusal("file_data", "Exactly one of file_data and file_url must be given")
        return self

    @property
    def url(self) -> str:
        """Base64 has no colon. LiteLLM and OpenRouter's clients also put http URLs in `file_data`."""
        given = (self.file_url or self.file_data).strip()
        return given if self.file_url or ":" in given[:8] else f"data:;base64,{given}"


class FilePart(ImageOptions):
    type: Literal["file"]
    """The kind of part."""
    file: File
    """The file, each of whose pages becomes an image."""


class VideoUrl(VideoOptions):
    url: str
    """An http, https, data or file URL."""


class VideoPart(VideoOptions):
    type: Literal["video_url"]
    """The kind of part."""
    video_url: Annotated[VideoUrl, BeforeValidator(_url_as_object, json_schema_input_type=str | VideoUrl)]
    """The video's URL, or an object that holds it."""


class QwenVideoPart(VideoOptions):
    type: Literal["video"]
    """The kind of part."""
    video: str | list[str]
    """The URL of a video file, or the URLs of its frames."""

    @field_validator("video", mode="before")
    @classmethod
    def _urls(cls, value: Any) -> Any:
        """Here, since a union's own errors would name its members as if they were fields."""
        if not all(isinstance(url, str) for url in _listed(value)):
            raise ValueError("Input should be a URL or a list of URLs")
        return value


MediaPart = ImagePart | QwenImagePart | FilePart | VideoPart | QwenVideoPart
ContentPart = Annotated[TextPart | RefusalPart | MediaPart, Field(discriminator="type")]
