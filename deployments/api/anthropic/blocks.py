"""The blocks that a request's messages are made of."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from deployments.api.anthropic.signature import hidden_in
from deployments.api.http.body import ApiObject, Json, refusal
from deployments.api.http.pages import PageOptions, page_options
from engine.errors import RequestError
from engine.media.source import MediaSource
from engine.prompt.chat import Part


def text_or_list(block: Any) -> BeforeValidator:
    """Reads a string as one text block."""
    return BeforeValidator(
        lambda value: [{"type": "text", "text": value}] if isinstance(value, str) else value,
        json_schema_input_type=str | list[block],
    )


class TextBlockParam(ApiObject):
    type: Literal["text"]
    """The kind of block."""
    text: str
    """The text."""

    def as_parts(self, where: str) -> list[Part]:
        return [self.text]


class FileSource(PageOptions):
    type: Literal["base64", "url"]
    """Whether the source has the file itself, or its URL."""
    media_type: str = ""
    """The file's type. It is not trusted, since the file's own bytes say what it is."""
    data: str = ""
    """The file, for the type base64."""
    url: str = ""
    """An http, https, data or file URL, for the type url."""

    @model_validator(mode="before")
    @classmethod
    def _not_stored(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("type") == "file" and data.get("file_id"):
            raise refusal("file_id", "This server stores nothing, so it has no files. Send a base64 or url source")
        return data

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if (needed := {"url": "url", "content": "content"}.get(self.type, "data")) not in self.model_fields_set:
            raise refusal(needed, "Field required")
        return self

    def as_part(self, where: str, block: PageOptions) -> Part:
        url = self.url.strip() if self.type == "url" else f"data:;base64,{self.data}"
        return MediaSource("image", (url,), where, **page_options(block, self))


class ImageTransformations(ApiObject):
    unsupported = {"oversized_image": ["downsize"]}


class ImageBlockParam(PageOptions):
    type: Literal["image"]
    """The kind of block."""
    source: FileSource
    """The picture itself, or its URL."""
    transformations: ImageTransformations = ImageTransformations()
    """What happens to a picture that is too large. It is always reduced."""

    def as_parts(self, where: str) -> list[Part]:
        return [self.source.as_part(where, self)]


_ContentBlock = Annotated[TextBlockParam | ImageBlockParam, Field(discriminator="type")]


class DocumentSource(FileSource):
    type: Literal["base64", "url", "text", "content"]  # type: ignore[assignment]
    """Whether the source has a file, a file's URL, plain text, or blocks."""
    data: str = ""
    """The file, for the type base64, or the text, for the type text."""
    content: Annotated[list[_ContentBlock], Field(fail_fast=True), text_or_list(_ContentBlock)] = []
    """Text, or a list of text and image blocks, for the type content."""


class CitationsConfig(ApiObject):
    unsupported = {"enabled": [False]}


class DocumentBlockParam(PageOptions):
    type: Literal["document"]
    """The kind of block."""
    source: DocumentSource
    """The document. Each page of a PDF or a TIFF becomes an image."""
    title: str = ""
    """Its title, for the model to read."""
    context: str = ""
    """What else the model should know about it."""
    citations: CitationsConfig = CitationsConfig()
    """Whether the answer cites it, which it cannot."""

    def as_parts(self, where: str) -> list[Part]:
        source, opening = self.source, "".join(f"{line}\n" for line in ("<document>", self.title, self.context) if line)
        if source.type in ("base64", "url"):
            pages = source.as_part(where, self)
            # A model that was tuned to read pages has seen them with nothing around them.
            return [opening, pages, "\n</document>\n"] if self.title or self.context else [pages]
        if page_options(self, source):
            raise RequestError(f"{where} has pages or dpi, but a source of the type {source.type} has no pages.", where)
        if source.type == "text":
            return [opening + (source.data and f"{source.data}\n") + "</document>\n"]
        parts: list[Part] = [opening]
        for index, block in enumerate(source.content):
            parts += [*block.as_parts(f"{where}.source.content[{index}]"), "\n"]
        return [*parts, "</document>\n"]


class ThinkingBlockParam(ApiObject):
    type: Literal["thinking"]
    """The kind of block."""
    thinking: str
    """What the assistant thought."""
    signature: str = ""
    """As the reply gave it. It is read only if `thinking` is empty, since it then holds the reasoning."""

    @model_validator(mode="after")
    def _restore(self) -> Self:
        self.thinking = self.thinking or hidden_in(self.signature)
        return self


class RedactedThinkingBlockParam(ApiObject):
    type: Literal["redacted_thinking"]
    """The kind of block. Only Anthropic can decrypt it, so the model does not see it."""


class ToolUseBlockParam(ApiObject):
    type: Literal["tool_use"]
    """The kind of block."""
    id: str
    """What the tool's result gives as its `tool_use_id`."""
    name: str
    """The tool's name."""
    input: Json
    """The call's arguments."""


ShownBlock = TextBlockParam | ImageBlockParam | DocumentBlockParam  # those that become parts of a message
_ResultBlock = Annotated[ShownBlock, Field(discriminator="type")]


class ToolResultBlockParam(ApiObject):
    type: Literal["tool_result"]
    """The kind of block."""
    tool_use_id: str
    """The call whose result this is."""
    content: Annotated[list[_ResultBlock], Field(fail_fast=True), text_or_list(_ResultBlock)] = []
    """Text, or a list of blocks."""
    is_error: bool = False
    """Whether the tool failed. The model then reads `Error: ` before the content."""
    status: Literal["completed", "failed"] = "completed"
    """failed is the same as `is_error`."""

    def as_parts(self, where: str) -> list[Part]:
        parts = [part for i, block in enumerate(self.content) for part in block.as_parts(f"{where}.content[{i}]")]
        return ["Error: ", *parts] if self.is_error or self.status == "failed" else parts


Block = Annotated[
    ShownBlock | ThinkingBlockParam | RedactedThinkingBlockParam | ToolUseBlockParam | ToolResultBlockParam,
    Field(discriminator="type"),
]
