"""The body of `POST /v1/completions`."""

from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from deployments.api.http.raw_prompt import raw_chats
from deployments.api.openai.fields.formats import FormatFields
from deployments.api.openai.fields.generation import FOREIGN_FIELDS, GenerationFields
from deployments.api.openai.fields.media import sizing
from engine.errors import RequestError
from engine.prompt.chat import Chat, Message
from engine.prompt.options import Options


def _as_prompts(value: Any) -> Any:
    """Checked here, since a union's own errors would name its members as if they were fields."""
    one = not isinstance(value, list) or (value and type(value[0]) is int)
    prompts = [value] if one else value
    for each in prompts:
        if not isinstance(each, str) and not (isinstance(each, list) and all(type(i) is int for i in each)):
            raise ValueError("Input should be a text, a list of token ids, or a list of either")
    return prompts


_Prompts = Annotated[
    list[Any],
    Field(min_length=1),
    BeforeValidator(_as_prompts, json_schema_input_type=str | list[str] | list[int] | list[list[int]]),
]


class CompletionRequest(FormatFields, GenerationFields):
    unsupported = FOREIGN_FIELDS | {"suffix": [""], "prompt_embeds": [], "max_completion_tokens": []}

    prompt: _Prompts
    """One prompt or several, as text or token ids. They get no chat template. `![](url)` in a text is an image."""
    best_of: int | None = None
    """Only as the same number as n."""
    echo: bool = False
    """Put the prompt before the answer. With logprobs, those of the prompt come first too."""
    logprobs: int | None = Field(None, ge=0, le=20)
    """Report log-probabilities, with so many of the likeliest tokens at each step."""

    @model_validator(mode="after")
    def _refuse_combinations(self) -> Self:
        if self.best_of not in (None, 1, self.n):
            raise ValueError("best_of must equal n. /generate can choose the best of several")
        if self.echoes_logprobs and self.stream:
            raise ValueError("echo cannot go with logprobs in a stream")
        return self

    @property
    def echoes_logprobs(self) -> bool:
        return self.echo and self.logprobs is not None

    def options(self) -> Options:
        of_prompt = self.logprobs if self.echo and self.prompt_logprobs is None else self.prompt_logprobs
        return self.sampling_options(
            logprobs=self.logprobs is not None, top_logprobs=self.logprobs, prompt_logprobs=of_prompt
        )

    def as_chats(self, max_images: int) -> list[Chat]:
        prompts = {f"prompt[{i}]": each for i, each in enumerate(self.prompt)}
        for where, each in prompts.items():
            if not each:
                raise RequestError(f"{where} is empty.", where)
        texts = {where: each for where, each in prompts.items() if isinstance(each, str)}
        of_texts = iter(raw_chats(texts, max_images, sizing([self.mm_processor_kwargs])))
        chats = [
            next(of_texts) if where in texts else Chat([Message("user", [], where=where)], form="raw", token_ids=each)
            for where, each in prompts.items()
        ]
        return [replace(chat, format=self.answer_format(), truncate=self.truncate_prompt_tokens) for chat in chats]
