"""The body of `POST /v1/completions`."""

from dataclasses import fields, replace
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from deployments.api.chat_request import StreamOptions
from deployments.api.content import MediaOptions
from deployments.api.formats import FormatFields
from engine.inputs.options import Options


class CompletionRequest(FormatFields):
    model_config = ConfigDict(use_attribute_docstrings=True)
    unsupported = {
        "suffix": [""],
        **{name: [1] for name in ("typical_p", "length_penalty")},
        **{name: [0] for name in ("min_p", "min_tokens")},
        **{name: [[]] for name in ("stop_token_ids", "bad_words", "logits_processors")},
        **{name: [False] for name in ("include_stop_str_in_output", "use_beam_search")},
        **{name: [] for name in ("grammar", "guided_grammar", "guided_whitespace_pattern", "structural_tag")},
        **{name: [] for name in ("adapter_id", "allowed_token_ids", "prompt_logprobs", "prompt_embeds")},
        **{name: [] for name in ("max_new_tokens", "max_completion_tokens")},
    }

    prompt: list[Annotated[str, Field(min_length=1)]] = Field(min_length=1, fail_fast=True)
    """One text or several, which get no chat template. `![](url)` is an image."""
    n: int = Field(1, ge=1)
    """Answers to each prompt."""
    best_of: int | None = None
    """Only as the same number as n."""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    echo: bool = False
    """Put the prompt before the answer. Not with logprobs."""
    logprobs: int | None = Field(None, ge=0, le=20)
    """Report log-probabilities, with so many of the likeliest tokens at each step."""
    truncate_prompt_tokens: int | None = Field(None, ge=1)
    """Keep only a prompt's last so many tokens."""
    mm_processor_kwargs: MediaOptions | None = None
    max_tokens: int | None = None
    """Default: all the room that the prompt leaves."""
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    stop: list[str] | None = Field(None, fail_fast=True)
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None

    @field_validator("prompt", "stop", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _from_string(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _refuse_combinations(self) -> Self:
        if self.best_of not in (None, 1, self.n):
            raise ValueError("best_of must equal n. /generate can choose the best of several")
        if self.echo and self.logprobs is not None:
            raise ValueError("echo cannot go with logprobs, since the prompt's log-probabilities are not computed")
        return self

    def options(self, grammar: str | None) -> Options:
        given = {field.name: getattr(self, field.name, None) for field in fields(Options)}
        return replace(
            Options(**given), grammar=grammar, logprobs=self.logprobs is not None, top_logprobs=self.logprobs
        )
