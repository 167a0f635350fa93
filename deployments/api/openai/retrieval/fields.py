"""What the bodies of all retrieval routes share."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from deployments.api.http.body import ApiObject, validate
from deployments.api.openai.fields.content import ContentPart, MediaLoading, MediaOptions
from deployments.api.openai.fields.media import as_parts, media_by_place, media_sources
from deployments.settings import Settings
from engine.errors import RequestError
from engine.media.source import MediaSource
from engine.prompt.chat import Chat, Part


class Document(ApiObject):
    content: Annotated[list[ContentPart], Field(fail_fast=True)]
    """Text, images and video, as in a chat's message."""


class RetrievalFields(ApiObject):
    unsupported = {"padding": ["do_not_pad"], "chat_template": []}
    model: str | None = None
    """Any name, unless the server has adapters. Then it chooses one, or the base model."""
    instruction: str | None = None
    """What the search is for, in a sentence. It replaces the default instruction of Qwen's models."""
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    """Each prompt is cut to so many tokens, or with -1 to the server's limit. Images are never cut."""
    truncation_side: Literal["left", "right"] = "right"
    """right cuts the end of the text, and keeps the tokens that close the prompt. left cuts the prompt's start."""
    use_activation: bool = True
    """false gives vectors that are not normalized, and a reranker's logit in place of its probability."""
    mm_processor_kwargs: MediaOptions = MediaOptions()
    """Sizes and frame rates for all images and videos."""
    media_io_kwargs: MediaLoading = MediaLoading()
    """Which frames are taken from each video, as vLLM spells it."""
    priority: int | None = None
    """A lower number is served sooner."""
    cache_salt: str | None = None
    """Only requests with the same salt share cached work."""

    def parts(self, content: Sequence[ContentPart], where: str, settings: Settings) -> list[Part]:
        return as_parts(content, where, self.sources({where: content}, settings))

    def sources(self, contents: dict[str, Sequence[ContentPart]], settings: Settings) -> dict[str, MediaSource]:
        media = media_by_place(contents)
        return media_sources(media, self.mm_processor_kwargs, settings.max_video_frames, self.media_io_kwargs)

    def document(self, value: Any, where: str, settings: Settings) -> list[Part]:
        if isinstance(value, str):
            return [value]
        if not isinstance(value, dict):
            raise RequestError(f'{where} must be text, or an object such as {{"content": [parts]}}.', where)
        return self.parts(validate(Document, value, where).content, where, settings)

    def truncated(self, chat: Chat, limit: int) -> Chat:
        """`limit` is the longest prompt that the server takes."""
        if (count := self.truncate_prompt_tokens) is None:
            return chat
        ending = (chat.kept_ending or "") if self.truncation_side == "right" else None
        return replace(chat, truncate=limit if count < 0 else min(count, limit), kept_ending=ending)


def each_of(value: Any, name: str, settings: Settings, single: bool | None = None) -> dict[str, Any]:
    """A field that holds one input or a list of them, as the inputs by their places in the body."""
    if not isinstance(value, list) or single:
        return {name: value}
    if not value:
        raise RequestError(f"{name} is empty.", name)
    if len(value) > (most := settings.max_retrieval_inputs):
        raise RequestError(f"{name} has {len(value)} inputs; the limit is {most} (--max-retrieval-inputs).", name)
    return {f"{name}[{i}]": item for i, item in enumerate(value)}
