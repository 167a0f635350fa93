"""The fields that OpenAI's chat and completion requests have in common."""

from dataclasses import fields
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from deployments.api.http.body import ApiObject
from deployments.api.http.model_names import adapter_named, may_name_an_adapter
from deployments.api.http.repetition import RepetitionFields
from deployments.api.openai.fields.content import MediaOptions
from deployments.settings import Settings
from engine.errors import RequestError
from engine.prompt.options import Options

OneOrMore = BeforeValidator(
    lambda value: [value] if isinstance(value, str) else value, json_schema_input_type=str | list[str]
)


# What other servers and libraries take, that would change the answer. Each has its values that ask for nothing.
FOREIGN_FIELDS: dict[str, list[Any]] = {
    **{name: [1] for name in ("typical_p", "length_penalty", "num_beams")},
    "min_new_tokens": [0],
    "no_repeat_ngram_size": [0],  # transformers' counts the prompt. The one in vllm_xargs works.
    "truncation_side": ["left"],
    **{name: [[]] for name in ("stop_sequences", "logits_processors", "logprob_token_ids")},
    **{name: [False] for name in ("use_beam_search", "watermarking")},
    **{name: [] for name in ("grammar", "guided_whitespace_pattern", "structural_tag")},
    **{name: [] for name in ("max_new_tokens", "do_sample")},
    **{name: [] for name in ("min_pixels", "max_pixels", "fps")},  # these belong in mm_processor_kwargs
}
_OTHER_NAMES = {  # SGLang's and llama.cpp's. To the second, -1 means unset.
    "regex": "guided_regex",
    "json_schema": "guided_json",
    "lora_path": "adapter_id",
    "repeat_penalty": "repetition_penalty",
    "n_predict": "max_tokens",
}


class StreamOptions(ApiObject):
    include_usage: bool = False
    """Whether a last chunk gives the counts of tokens."""


class ExtraArguments(ApiObject):
    no_repeat_ngram_size: int | None = None
    """No run of so many tokens comes twice in the answer. 0 turns it off."""


class GenerationFields(RepetitionFields):
    model: Any = None
    """A name of the model, or of an adapter. If the server takes no adapters, any name means the model."""
    adapter_id: str | None = None
    """The adapter's name, as TGI spells it."""
    stream: bool = False
    """Whether the answer comes piece by piece, as server-sent events."""
    stream_options: StreamOptions = StreamOptions()
    """What a stream holds besides the answer."""
    n: int = Field(1, ge=1)
    """Answers to each prompt."""
    truncate_prompt_tokens: int | None = Field(None, ge=1)
    """Keep only a prompt's last so many tokens."""
    mm_processor_kwargs: MediaOptions = MediaOptions()
    """Sizes and frame rates for all of the request's images and videos."""
    max_tokens: int | None = None
    """The longest answer. Default: all the room that the prompt leaves."""
    temperature: float | None = None
    """From 0, which always takes the likeliest token, to 100. Default: the checkpoint's."""
    top_p: float | None = None
    """Sample among the likeliest tokens whose probabilities add up to this."""
    top_k: int | None = None
    """Sample among so many of the likeliest tokens. 0 and -1 turn it off."""
    min_p: float | None = None
    """From 0 to 1. Tokens that are less likely than this share of the likeliest one are left out."""
    seed: int | None = None
    """The same seed gives the same sampling noise. Default: a random one."""
    repetition_penalty: float | None = None
    """Above 1, tokens of the prompt and of the answer so far become less likely."""
    presence_penalty: float | None = None
    """From -2 to 2. It is taken off the logit of each token that the answer already has."""
    frequency_penalty: float | None = None
    """From -2 to 2. It is taken off a token's logit once for each time that the answer has it."""
    logit_bias: dict[int, float] | None = None
    """A number from -100 to 100 for each token id, which is added to its logit."""
    stop: Annotated[list[str], Field(fail_fast=True), OneOrMore] = []
    """Strings that end the answer, and are left out of it."""
    stop_token_ids: list[int] | None = Field(None, fail_fast=True)
    """Up to 1,024 tokens that end the answer, besides the model's own."""
    include_stop_str_in_output: bool | None = None
    """Whether the stop string or the stop token stays in the text."""
    min_tokens: int | None = None
    """Until the answer has so many tokens, no end token or stop string ends it."""
    allowed_token_ids: list[int] | None = Field(None, fail_fast=True)
    """The only tokens that the answer may have, up to 16,384."""
    bad_words: list[str] | None = Field(None, fail_fast=True)
    """Up to 128 words whose usual tokens the answer may not have."""
    thinking_token_budget: int | None = None
    """After so many tokens of reasoning, the thought is closed and the answer follows. -1 sets no limit."""
    prompt_logprobs: int | None = None
    """Report each prompt token's log-probability, with so many of the likeliest tokens, up to 20. Not in a stream."""
    return_token_ids: bool = False
    """Whether the reply has the token ids of the prompt and of the answer."""
    ignore_eos: bool | None = None
    """Whether to go on past the model's end token."""
    skip_special_tokens: bool | None = None
    """false keeps tokens such as `<|box_start|>` in the text."""
    return_tokens_as_token_ids: bool = False
    """Whether log-probabilities name each token as `token_id:N`."""
    cache_salt: str | None = None
    """Only requests with the same salt share cached prompts and images."""
    priority: int | None = None
    """A request with a lower number is served sooner. Default: 0."""
    vllm_xargs: ExtraArguments = ExtraArguments()
    """Arguments that vLLM leaves to its plugins."""

    @model_validator(mode="before")
    @classmethod
    def _under_our_names(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        renamed = {
            ours: data[theirs] for theirs, ours in _OTHER_NAMES.items() if data.get(theirs) not in (None, -1, "")
        }
        return data | {name: value for name, value in renamed.items() if data.get(name) is None}

    def resolve(self, adapters: tuple[str, ...], settings: Settings) -> str:
        """Checks `n`, and sets `adapter_id` if `model` names an adapter. Returns the name for the reply."""
        if self.n > (most := settings.max_best_of):
            raise RequestError(f"n is {self.n}, but the limit is {most} (--max-best-of).", "n")
        if self.stream and self.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs cannot go with stream.", "prompt_logprobs")
        if self.adapter_id is None:
            self.adapter_id = adapter_named(self.model, adapters, settings)
        elif self.model != self.adapter_id and may_name_an_adapter(self.model, adapters, settings):
            raise RequestError("model and adapter_id name two different adapters.", "adapter_id")
        return self.adapter_id or settings.model_names[0]

    def sampling_options(self, **overrides: Any) -> Options:
        given: dict[str, Any] = {field.name: getattr(self, field.name, None) for field in fields(Options)}
        return Options(**given | self.repetition_options() | dict(self.vllm_xargs) | overrides)
