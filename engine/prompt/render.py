"""From a `Chat` to the text of its prompt, which has one placeholder for each image or video."""

import json
import re
import uuid
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

from engine.errors import RequestError
from engine.media.base import Media
from engine.prompt.chat import Chat, Message, Part
from engine.prompt.template import ChatTemplate, verbatim
from engine.prompt.tools import messages_with_calls, plain_messages, tool_definitions
from engine.tags import THINKING_BEGINS, THINKING_ENDS

# The text on the two sides of a CUT is tokenized apart. One goes just inside each media token that a user has typed,
# where Qwen's tokenizer would split ordinary text anyway, so that the model reads that token as plain text.
CUT = f"\0{uuid.uuid4().hex}\0"
_CUT_IN_JSON = json.dumps(CUT)[1:-1]
_INSIDE_MEDIA_TOKEN = re.compile(r"<\|(?=(?:image_pad|video_pad|vision_start|vision_end|vision_pad)\|>)")
_VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"


class Placeholder(NamedTuple):
    """What one pad token in the text stands for: an image, a video, or one span of a video that has timestamps."""

    item: Media
    spans: range

    @property
    def num_tokens(self) -> int:
        return len(self.spans) * self.item.num_tokens // self.item.num_spans


def render(chat: Chat, template: ChatTemplate, timestamps: bool) -> tuple[str, list[Placeholder]]:
    """With `timestamps`, each span of a video gets its time and a placeholder of its own."""
    writes_tools = chat.form != "raw" and template.writes_xml_calls
    messages = messages_with_calls(chat) if writes_tools else plain_messages(chat, template.default_system)
    parts = [part for message in messages for part in message.parts]
    if chat.form == "raw":
        text = "".join(p.get("text", f"<|vision_start|><|{p['type']}_pad|><|vision_end|>") for p in _content(parts))
    else:
        text = _templated(chat, messages, template)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError("A message holds half of a surrogate pair, which is not text.", "messages") from None
    media = [part for part in parts if isinstance(part, Media)]
    if text.count("<|image_pad|>") + text.count("<|video_pad|>") < len(media):
        for item in (p for m in messages if m.role != "user" for p in m.parts if isinstance(p, Media)):
            raise item.error("is in a message where the model's chat template shows only text; send it as the user's")
    if timestamps:
        return _with_timestamps(text, media)
    return text, [Placeholder(item, range(item.num_spans)) for item in media]


def timestamp(seconds: float) -> str:
    return f"<{seconds:.1f} seconds>"


def _templated(chat: Chat, messages: list[Message], template: ChatTemplate) -> str:
    turns, opens, continues = list(map(_as_turn, messages)), chat.form == "generation", chat.form == "continued"
    if continues_calls := continues and "tool_calls" in turns[-1]:
        continues = False  # transformers would end the prompt with the message's text, and so drop its calls
    if continues and not isinstance(last := turns[-1]["content"], str) and "text" not in last[-1]:
        last.append({"type": "text", "text": ""})  # transformers drops whatever follows the last text
    variables, thinking = dict(chat.template_variables), chat.thinking
    if chat.reasoning_effort and template.has_efforts:
        variables.setdefault("reasoning_effort", template.nearest_effort(chat.reasoning_effort))
    if thinking is None and (chat.reasoning_effort or chat.has_fixed_form):
        thinking = bool(chat.reasoning_effort)
    if thinking is not None:
        variables["enable_thinking"] = thinking
    tools = _with_plain_text(tool_definitions(chat), "tools") if template.writes_xml_calls else []
    text = template.render(turns, [message.where for message in messages], opens, continues, variables, tools)
    text = text.replace(_CUT_IN_JSON, CUT)
    if continues_calls:
        text = text.rstrip().removesuffix("<|im_end|>")
    if opens and thinking is False and text.endswith(THINKING_BEGINS):  # the template has no switch for it
        text += f"\n{THINKING_ENDS}\n\n"
    return text


def _as_turn(message: Message) -> dict[str, Any]:
    parts = message.parts
    if message.role == "assistant" and not _holds_its_reasoning(message):
        parts = [verbatim(part) if isinstance(part, str) else part for part in parts]
    content = _content(parts)
    turn: dict[str, Any] = {"role": message.role, "content": content}
    if all(part["type"] == "text" for part in content):
        turn["content"] = "".join(part["text"] for part in content)
    if message.reasoning:
        turn["reasoning_content"] = _as_plain_text(message.reasoning)
    if message.tool_calls:
        calls = [
            {"type": "function", "function": {"name": c.name, "arguments": c.arguments}} for c in message.tool_calls
        ]
        turn["tool_calls"] = _with_plain_text(calls, message.where)
    return turn


def _holds_its_reasoning(message: Message) -> bool:
    """Whether it is an answer as a thinking model wrote it, and not one that only mentions the tag."""
    text = "".join(part for part in message.parts if isinstance(part, str))
    written = text.lstrip().startswith("<think>") or f"{THINKING_ENDS}\n" in text or f"\n{THINKING_ENDS}" in text
    return written and message.reasoning is None


def _content(parts: Sequence[Part]) -> list[dict[str, str]]:
    content: list[dict[str, str]] = []
    for is_text, run in groupby(parts, key=lambda part: isinstance(part, str)):
        if is_text:  # joined first, since a media token can straddle two parts
            content.append({"type": "text", "text": _as_plain_text("".join(map(str, run)))})
            continue
        for part in run:
            assert isinstance(part, Media), "`Chat.with_media` comes first"
            content.append({"type": part.kind})
    return content


def _as_plain_text(text: str) -> str:
    return _INSIDE_MEDIA_TOKEN.sub(f"<|{CUT}", text)


def _with_plain_text(value: Any, where: str) -> Any:
    """A copy of any JSON, with `_as_plain_text` applied to its strings."""
    try:
        return json.loads(_INSIDE_MEDIA_TOKEN.sub(lambda _: f"<|{_CUT_IN_JSON}", json.dumps(value, ensure_ascii=False)))
    except RecursionError:
        raise RequestError(f"{where} holds JSON that nests too deeply.", where) from None


def _with_timestamps(text: str, media: list[Media]) -> tuple[str, list[Placeholder]]:
    videos = (item for item in media if item.kind == "video")

    def written(pad: re.Match[str]) -> str:
        video = next(videos, None)
        return "".join(timestamp(seconds) + _VIDEO for seconds in video.span_seconds) if video else pad[0]

    placeholders = [Placeholder(item, range(i, i + 1)) for item in media for i in range(item.num_spans)]
    return re.sub(re.escape(_VIDEO), written, text), placeholders
