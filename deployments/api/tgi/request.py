"""The bodies of TGI's routes."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from deployments.api.http.body import ApiObject
from deployments.api.http.shapes import wrapped_schema
from engine.prompt.chat import Format
from engine.prompt.options import Options


class Grammar(ApiObject):
    type: Literal["json", "json_object", "json_schema", "regex"]
    value: Any
    """A JSON schema or its text; for json_schema, an object with one under `schema`; for regex, a pattern."""

    def as_format(self) -> Format:
        where = "parameters.grammar.value"
        if self.type == "regex":
            return Format("regex", self.value, where)
        if self.type == "json_schema":
            return wrapped_schema(self.value, where)
        return Format("json_schema", self.value, where)


class GenerateParameters(ApiObject):
    unsupported = {
        "typical_p": [1],
        "watermark": [False],
        "decoder_input_details": [False],
        # Other servers' names, which TGI drops in silence.
        **{name: [0] for name in ("presence_penalty", "min_p", "min_new_tokens", "no_repeat_ngram_size")},
        **{name: [1] for name in ("n", "num_beams", "num_return_sequences")},
        **{name: [] for name in ("max_tokens", "response_format", "guided_json", "guided_regex", "guided_choice")},
        "stop_sequences": [[]],
        **{name: [{}] for name in ("logit_bias", "vllm_xargs")},
        "ignore_eos": [False],
        "repetition_detection": [],  # TGI's clients know no finish reason for a loop
        "repetition_retries": [0],
    }

    max_new_tokens: int | None = Field(None, ge=1, lt=2**32)
    """Default: all the room that the prompt leaves."""
    do_sample: bool = False
    """top_k, a top_p below 1 and a temperature other than 1 also turn sampling on."""
    temperature: float = Field(1.0, gt=0)
    top_k: int | None = Field(None, gt=0)
    top_p: float = Field(1.0, gt=0, le=1)
    seed: int | None = Field(None, ge=0, lt=2**64)
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    """Counts the answer only, as OpenAI does."""
    best_of: int = Field(1, ge=1)
    """Sample so many answers, and return the one with the highest mean log-probability."""
    stop: list[str] = Field([], fail_fast=True)
    """The one that ends the answer stays in it."""
    grammar: Grammar | None = None
    truncate: int | None = Field(None, ge=1)
    """Keep only the prompt's last so many tokens."""
    return_full_text: bool = False
    """Put `inputs` before the answer."""
    adapter_id: str | None = None
    """An adapter's name."""
    cache_salt: str | None = None
    """Only requests with the same salt share cached prompts and images."""
    priority: int | None = None
    """A request with a lower number is served sooner. Default: 0."""
    details: bool = False
    top_n_tokens: int = Field(0, ge=0, le=20)
    """Also report so many of the likeliest tokens at each step."""

    @property
    def samples(self) -> bool:
        return self.do_sample or self.temperature != 1 or self.top_k is not None or self.top_p < 1

    @model_validator(mode="after")
    def _best_of_samples(self) -> Self:
        if self.best_of > 1 and not self.samples:
            raise ValueError("best_of above 1 needs sampling")
        if self.best_of > 1 and self.seed is not None:
            raise ValueError("best_of above 1 cannot have a seed")
        return self

    def options(self, logprobs: bool) -> Options:
        return Options(
            max_tokens=self.max_new_tokens,
            temperature=self.temperature if self.samples else 0,  # always set, which drops the checkpoint's defaults
            top_k=self.top_k,
            top_p=self.top_p,
            seed=self.seed,
            repetition_penalty=self.repetition_penalty,
            frequency_penalty=self.frequency_penalty,
            stop=self.stop,
            logprobs=logprobs,
            adapter_id=self.adapter_id,
            cache_salt=self.cache_salt,
            priority=self.priority,
            top_logprobs=self.top_n_tokens if logprobs else None,
        )


class TokenizeRequest(ApiObject):
    inputs: str
    """The prompt, which gets no chat template. `![](url)` is an image."""


class GenerateRequest(TokenizeRequest):
    inputs: str = Field(min_length=1)
    """The prompt, which gets no chat template. `![](url)` is an image."""
    parameters: GenerateParameters = GenerateParameters.model_validate({})
    """How to write the answer."""

    @model_validator(mode="before")
    @classmethod
    def _move_into_parameters(cls, data: Any) -> Any:
        """A gateway that keeps tenants apart adds these at the top level, whatever the route."""
        if not isinstance(data, dict) or not isinstance(parameters := data.get("parameters") or {}, dict):
            return data
        names = ("cache_salt", "priority", "vllm_xargs", "repetition_detection", "repetition_retries")
        moved = {name: data[name] for name in names if data.get(name) is not None}
        return data | {"parameters": parameters | moved}


class CompatGenerateRequest(GenerateRequest):
    stream: bool = False
