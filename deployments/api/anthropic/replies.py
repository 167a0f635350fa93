"""The shapes of a reply and of its events, from which /docs describes them."""

from typing import Annotated, Any, Literal, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from deployments.api.http.boxes import Boxes
from deployments.api.http.repetition import Repairs
from deployments.api.http.shapes import MediaSizes

StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]


class TextBlock(TypedDict):
    type: Literal["text"]
    text: str


class ThinkingBlock(TypedDict):
    type: Literal["thinking"]
    thinking: str
    signature: Annotated[str, Field(description="Send it back with the block. It holds any omitted reasoning.")]


class ToolUseBlock(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Annotated[dict[str, Any], Field(description="It may be incomplete, unless the stop_reason is tool_use.")]


ContentBlock = TextBlock | ThinkingBlock | ToolUseBlock


class MessageOutputDetails(TypedDict):
    thinking_tokens: Annotated[int, Field(description="The tokens before the tag that closes the reasoning.")]


class MessageUsage(TypedDict):
    input_tokens: Annotated[int, Field(description="The prompt's tokens, without those from the prefix cache.")]
    cache_read_input_tokens: Annotated[int, Field(description="The prompt's tokens that came from the prefix cache.")]
    cache_creation_input_tokens: Annotated[int, Field(description="Always 0, since caching costs nothing more.")]
    output_tokens: Annotated[int, Field(description="The answer's tokens, with its reasoning.")]
    output_tokens_details: MessageOutputDetails


class Stop(TypedDict):
    stop_reason: StopReason | None
    stop_sequence: Annotated[str | None, Field(description="The one of stop_sequences that ended the answer.")]
    finish_reason: NotRequired[
        Annotated[Literal["repetition"], Field(description="A loop ended the answer. The stop_reason is max_tokens.")]
    ]
    boxes: NotRequired[Boxes]


class MessageReply(Stop, Repairs):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[ContentBlock]
    usage: MessageUsage
    media: NotRequired[MediaSizes]


class TokenCount(TypedDict):
    input_tokens: Annotated[int, Field(description="All of the prompt's tokens, with its images and tools.")]


class TextDelta(TypedDict):
    type: Literal["text_delta"]
    text: str


class ThinkingDelta(TypedDict):
    type: Literal["thinking_delta"]
    thinking: str


class SignatureDelta(TypedDict):
    type: Literal["signature_delta"]
    signature: str


class InputJsonDelta(TypedDict):
    type: Literal["input_json_delta"]
    partial_json: str


class MessageStartEvent(TypedDict):
    type: Literal["message_start"]
    message: MessageReply


class ContentBlockStartEvent(TypedDict):
    type: Literal["content_block_start"]
    index: int
    content_block: ContentBlock


class ContentBlockDeltaEvent(TypedDict):
    type: Literal["content_block_delta"]
    index: int
    delta: TextDelta | ThinkingDelta | SignatureDelta | InputJsonDelta


class ContentBlockStopEvent(TypedDict):
    type: Literal["content_block_stop"]
    index: int


class MessageDeltaEvent(TypedDict):
    type: Literal["message_delta"]
    delta: Stop
    usage: MessageUsage


class MessageStopEvent(TypedDict):
    type: Literal["message_stop"]


MessageEvent = (
    MessageStartEvent
    | ContentBlockStartEvent
    | ContentBlockDeltaEvent
    | ContentBlockStopEvent
    | MessageDeltaEvent
    | MessageStopEvent
)
