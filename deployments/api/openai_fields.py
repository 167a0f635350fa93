"""The fields that OpenAI's chat and completion requests have in common."""

from dataclasses import fields
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field

from deployments.api.content import MediaOptions
from deployments.api.errors import ApiError
from deployments.api.wire import ApiObject
from engine.errors import RequestError
from engine.inputs.options import Options

OneOrMore = BeforeValidator(
    lambda value: [value] if isinstance(value, str) else value, json_schema_input_type=str | list[str]
)


# What other servers and libraries take, that would change the answer. Each has its values that ask for nothing.
FOREIGN_FIELDS: dict[str, list[Any]] = {
    **{name: [1] for name in ("typical_p", "length_penalty", "num_beams")},
    **{name: [0] for name in ("min_p", "min_tokens", "min_new_tokens", "no_repeat_ngram_size")},
    **{name: [[]] for name in ("stop_token_ids", "stop_sequences", "bad_words", "logits_processors")},
    **{name: [False] for name in ("include_stop_str_in_output", "use_beam_search")},
    **{name: [] for name in ("grammar", "guided_grammar", "guided_whitespace_pattern", "structural_tag")},
    **{name: [] for name in ("allowed_token_ids", "prompt_logprobs", "max_new_tokens", "do_sample")},
    **{name: [] for name in ("min_pixels", "max_pixels", "fps")},  # these belong in mm_processor_kwargs
}


class StreamOptions(ApiObject):
    include_usage: bool = False


class GenerationFields(ApiObject):
    model_config = ConfigDict(use_attribute_docstrings=True)

    model: Any = None
    """The name of one of --lora-adapters. If there are none, any name means the model itself."""
    adapter_id: str | None = None
    """The same, as TGI spells it."""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1)
    """Answers to each prompt."""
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
    stop: Annotated[list[str], Field(fail_fast=True), OneOrMore] = []
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None

    def choose_adapter(self, loaded: tuple[str, ...], base: str) -> None:
        if self.model in loaded:
            if self.adapter_id not in (None, self.model):
                raise RequestError("model and adapter_id name two different adapters.", "adapter_id")
            self.adapter_id = self.model
        elif loaded and self.adapter_id is None and self.model not in (None, "", "tgi", base):
            # Or the base model would answer for an adapter whose name was misspelt.
            message = f"There is no model {self.model!r:.100}; there are {', '.join([base, *loaded])}."
            raise ApiError(404, message, code="model_not_found")

    def _options(self, **overrides: Any) -> Options:
        return Options(**{field.name: getattr(self, field.name, None) for field in fields(Options)} | overrides)
