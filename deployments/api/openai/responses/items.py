"""The items of a request's `input`, and the messages that they make."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from deployments.api.http.body import ApiObject, refusal
from deployments.api.openai.fields.content import (
    File,
    FilePart,
    ImageOptions,
    ImagePart,
    ImageUrl,
    MediaPart,
    RefusalPart,
    VideoPart,
)
from engine.media.source import MediaSource
from engine.prompt.chat import Message, Part
from engine.types import ToolCall

STATELESS = "This server stores nothing"


class InputText(ApiObject):
    type: Literal["input_text", "output_text"]
    """The kind of part."""
    text: str
    """The text."""


class InputImage(ImageOptions):
    type: Literal["input_image"]
    """The kind of part."""
    image_url: str
    """An http, https, data or file URL."""
    detail: Literal["auto", "low", "high", "original"] = "auto"
    """low reduces the picture to the area of 512 by 512 pixels."""

    def as_chat_part(self) -> ImagePart:
        options = {name: getattr(self, name) for name in ImageOptions.model_fields}
        inner = ImageUrl.model_construct(url=self.image_url, detail=self.detail, **options)
        return ImagePart(type="image_url", image_url=inner)


class InputFile(File):
    type: Literal["input_file"]
    """The kind of part."""

    def as_chat_part(self) -> FilePart:
        return FilePart(type="file", file=self)


def _readable_part(part: Any) -> Any:
    if isinstance(part, dict) and part.get("file_id") is not None and part.get("type") != "input_file":
        raise refusal("file_id", f"{STATELESS}, so it has no files. Send a picture's URL or data URL as image_url")
    return part


def _text_as_parts(content: Any) -> Any:
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content


InputPart = Annotated[
    InputText | RefusalPart | InputImage | InputFile | VideoPart,
    Field(discriminator="type"),
    BeforeValidator(_readable_part),
]
InputContent = Annotated[
    list[InputPart],
    Field(fail_fast=True),
    BeforeValidator(_text_as_parts, json_schema_input_type=str | list[InputPart]),
]


class MessageItem(ApiObject):
    unsupported = {"tool_calls": [[]]}  # here each call is an item
    type: Literal["message"] = "message"
    """The kind of item."""
    role: Literal["system", "developer", "user", "assistant"]
    """Who speaks. developer is read as system."""
    content: InputContent
    """Text, or a list of parts."""
    status: Literal["in_progress", "completed", "incomplete"] = "completed"
    """If the last item is a message of the assistant's that is not completed, the answer continues it."""


class FunctionCallItem(ApiObject):
    type: Literal["function_call"]
    """The kind of item."""
    call_id: str | None = None
    """What the call's output gives as its `call_id`."""
    name: str
    """The tool's name."""
    arguments: Any = ""
    """JSON text, or the object itself."""


class FunctionCallOutputItem(ApiObject):
    type: Literal["function_call_output"]
    """The kind of item."""
    call_id: str | None = None
    """The call whose result this is."""
    output: InputContent
    """Text, or a list of parts, such as a screenshot."""


class ReasoningPart(ApiObject):
    type: Literal["reasoning_text", "summary_text"]
    """The kind of part."""
    text: str
    """The text."""


class ReasoningItem(ApiObject):
    type: Literal["reasoning"]
    """The kind of item."""
    content: list[Annotated[ReasoningPart, Field(discriminator="type")]] = Field([], fail_fast=True)
    """What the assistant thought before the message or the calls that follow."""
    summary: list[ReasoningPart] = Field([], fail_fast=True)
    """It is read in place of `content`, if that is empty."""
    encrypted_content: str = ""
    """This server cannot read it, so it is refused unless the item also has text."""

    @model_validator(mode="after")
    def _readable(self) -> Self:
        if self.encrypted_content and not (self.content or self.summary):
            raise refusal("encrypted_content", "Only the service that wrote this can read it. Leave the item out")
        return self


def _readable_item(item: Any) -> Any:
    """A message may leave out its type, and so may a reference."""
    if not isinstance(item, dict):
        return item
    kind = item.get("type") or ("item_reference" if "id" in item and "role" not in item else "message")
    if kind == "item_reference":
        raise refusal("id", f"{STATELESS}, so an item_reference cannot be looked up. Send the item itself")
    if kind not in ("message", "function_call", "function_call_output", "reasoning"):
        kinds = "message, function_call, function_call_output or reasoning"
        raise refusal("type", f"An item must be a {kinds}, since this server has no built-in tools")
    return item | {"type": kind}


InputItem = Annotated[
    MessageItem | FunctionCallItem | FunctionCallOutputItem | ReasoningItem,
    Field(discriminator="type"),
    BeforeValidator(_readable_item),
]


def media_parts(items: Sequence[InputItem]) -> dict[str, MediaPart]:
    """By their places in the body."""
    return {
        where: part if isinstance(part, VideoPart) else part.as_chat_part()
        for index, item in enumerate(items)
        for where, part in _placed_parts(item, index)
        if isinstance(part, InputImage | InputFile | VideoPart)
    }


def as_messages(items: Sequence[InputItem], sources: dict[str, MediaSource]) -> Iterator[Message]:
    for indices in _turns(items):
        parts: list[Part] = []
        thoughts, calls = [], []
        for index in indices:
            item = items[index]
            parts += [
                part.text if isinstance(part, InputText | RefusalPart) else sources[where]
                for where, part in _placed_parts(item, index)
            ]
            if isinstance(item, ReasoningItem):
                thoughts += [part.text for part in item.content or item.summary]
            elif isinstance(item, FunctionCallItem):
                calls.append(ToolCall(item.name, item.arguments, item.call_id))
        first, where = items[indices[0]], f"input[{indices[0]}]"
        answered = first.call_id if isinstance(first, FunctionCallOutputItem) else None
        if thoughts or not all(isinstance(items[index], ReasoningItem) for index in indices):
            yield Message(_role(first), parts, "\n\n".join(thoughts) or None, calls, answered, where)


def _turns(items: Sequence[InputItem]) -> list[list[int]]:
    """The indices of each turn's items. The assistant's has its reasoning, then calls and one message at most."""
    turns: list[list[int]] = []
    kinds: set[str] = set()  # of the items in the assistant's turn that is open
    for index, item in enumerate(items):
        own = _role(item) == "assistant"
        late = {"reasoning": kinds != {"reasoning"}, "message": "message" in kinds}.get(item.type, False)
        if not own or not kinds or late:
            turns.append([])
            kinds = set()
        turns[-1].append(index)
        if own:
            kinds.add(item.type)
    return turns


def _role(item: InputItem) -> str:
    if isinstance(item, MessageItem):
        return item.role
    return "tool" if isinstance(item, FunctionCallOutputItem) else "assistant"


def _placed_parts(item: InputItem, index: int) -> list[tuple[str, InputPart]]:
    if isinstance(item, MessageItem):
        return [(f"input[{index}].content[{i}]", part) for i, part in enumerate(item.content)]
    if isinstance(item, FunctionCallOutputItem):
        return [(f"input[{index}].output[{i}]", part) for i, part in enumerate(item.output)]
    return []
