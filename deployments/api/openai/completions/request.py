"""The body of `POST /v1/completions`."""

from dataclasses import replace
from typing import Annotated, Self

from pydantic import Field, model_validator

from deployments.api.http.raw_prompt import raw_chats
from deployments.api.openai.fields.formats import FormatFields
from deployments.api.openai.fields.generation import FOREIGN_FIELDS, GenerationFields, OneOrMore
from deployments.api.openai.fields.media import sizing
from engine.prompt.chat import Chat
from engine.prompt.options import Options


class CompletionRequest(FormatFields, GenerationFields):
    unsupported = FOREIGN_FIELDS | {"suffix": [""], "prompt_embeds": [], "max_completion_tokens": []}

    prompt: Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1, fail_fast=True), OneOrMore]
    """One text or several, which get no chat template. `![](url)` is an image."""
    best_of: int | None = None
    """Only as the same number as n."""
    echo: bool = False
    """Put the prompt before the answer. Not with logprobs."""
    logprobs: int | None = Field(None, ge=0, le=20)
    """Report log-probabilities, with so many of the likeliest tokens at each step."""

    @model_validator(mode="after")
    def _refuse_combinations(self) -> Self:
        if self.best_of not in (None, 1, self.n):
            raise ValueError("best_of must equal n. /generate can choose the best of several")
        if self.echo and self.logprobs is not None:
            raise ValueError("echo cannot go with logprobs, since the prompt's log-probabilities are not computed")
        return self

    def options(self) -> Options:
        return self.sampling_options(logprobs=self.logprobs is not None, top_logprobs=self.logprobs)

    def as_chats(self, max_images: int) -> list[Chat]:
        texts = {f"prompt[{i}]": text for i, text in enumerate(self.prompt)}
        chats = raw_chats(texts, max_images, sizing([self.mm_processor_kwargs]))
        return [replace(chat, format=self.answer_format(), truncate=self.truncate_prompt_tokens) for chat in chats]
