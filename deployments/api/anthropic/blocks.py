"""The blocks that a request's messages are made of."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from deployments.api.anthropic.signature import hidden_in
from deployments.api.http.body import ApiObject, Json, refusal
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

    def as_part(self, where: str) -> Part:
        return self.text


class ImageSource(ApiObject):
    type: Literal["base64", "url"]
    """Whether the source has the picture itself, or its URL."""
    media_type: str = ""
    """The file's type. It is not trusted, since the file's own bytes say what it is."""
    data: str = ""
    """The file, for the type base64."""
    url: str = ""
    """An http, https, data or file URL, for the type url."""

    @model_validator(mode="after")
    def _has_picture(self) -> Self:
        if (needed := "url" if self.type == "url" else "data") not in self.model_fields_set:
            raise refusal(needed, "Field required")
        return self


class ImageTransformations(ApiObject):
    unsupported = {"oversized_image": ["downsize"]}


class ImageBlockParam(ApiObject):
    type: Literal["image"]
    """The kind of block."""
    source: ImageSource
    """The picture itself, or its URL."""
    transformations: ImageTransformations = ImageTransformations()
    """What happens to a picture that is too large. It is always reduced."""

    def as_part(self, where: str) -> Part:
        source = self.source
        url = source.url.strip() if source.type == "url" else f"data:image/*;base64,{source.data}"
        return MediaSource("image", (url,), where)


class PlainTextSource(ApiObject):
    type: Literal["text"]
    """The kind of source."""
    data: str
    """The document's text."""

    @model_validator(mode="before")
    @classmethod
    def _only_text(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("type") != "text":
            raise ValueError("A document can only have a source of the type text. Send a PDF's pages as image blocks")
        return data


class CitationsConfig(ApiObject):
    unsupported = {"enabled": [False]}


class DocumentBlockParam(ApiObject):
    type: Literal["document"]
    """The kind of block."""
    source: PlainTextSource
    """The document. Only plain text is read."""
    title: str = ""
    """Its title, for the model to read."""
    context: str = ""
    """What else the model should know about it."""
    citations: CitationsConfig = CitationsConfig()
    """Whether the answer cites it, which it cannot."""

    def as_part(self, where: str) -> Part:
        return "\n".join(filter(None, ["<document>", self.title, self.context, self.source.data, "</document>\n"]))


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


ShownBlock = TextBlockParam | ImageBlockParam | DocumentBlockParam  # each is one part of a message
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
        parts = [block.as_part(f"{where}.content[{index}]") for index, block in enumerate(self.content)]
        return ["Error: ", *parts] if self.is_error or self.status == "failed" else parts


Block = Annotated[
    ShownBlock | ThinkingBlockParam | RedactedThinkingBlockParam | ToolUseBlockParam | ToolResultBlockParam,
    Field(discriminator="type"),
]
