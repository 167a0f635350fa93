"""A caller's sampling options, checked and completed from the checkpoint's defaults."""

import secrets
from dataclasses import dataclass
from hashlib import sha256

from engine.checkpoint.spec import GenerationDefaults, ModelSpec
from engine.errors import RequestError
from engine.prompt.repetition import MAX_RETRIES, RepetitionDetection, loop_rule
from engine.types import Sampling

_RANGES = {
    "max_tokens": (1, 2**31),
    "temperature": (0, 100),
    "top_p": (0, 1),
    "top_k": (-1, 2**31),  # clients turn it off with 0 or with -1
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "top_logprobs": (0, 20),
    "prompt_logprobs": (0, 20),
    "no_repeat_ngram_size": (0, 256),  # each step compares so many tokens with every place in the answer
    "priority": (-(2**63), 2**63 - 1),
    "min_p": (0, 1),
    "min_tokens": (0, 2**31),
    "thinking_token_budget": (-1, 2**31),  # -1 is no limit
    "repetition_retries": (0, MAX_RETRIES),
}
_LONGEST = {"stop_token_ids": 1024, "allowed_token_ids": 16384, "bad_words": 128}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The fields of the same names in docs/api.md. None means unset."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    stop: str | list[str] | None = None
    ignore_eos: bool | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    skip_special_tokens: bool | None = None
    grammar: str | None = None  # from `engine.prompt.grammar.rules`
    adapter_id: str | None = None
    no_repeat_ngram_size: int | None = None
    cache_salt: str | None = None
    priority: int | None = None
    prompt_logprobs: int | None = None
    thinking_token_budget: int | None = None
    min_p: float | None = None
    min_tokens: int | None = None
    stop_token_ids: list[int] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    include_stop_str_in_output: bool | None = None
    repetition_detection: RepetitionDetection | None = None
    repetition_retries: int | None = None

    def check(self, spec: ModelSpec, constrained: bool = False) -> None:
        """`constrained` says that the chat has a format or tools."""
        for name, (low, high) in _RANGES.items():
            if (value := getattr(self, name)) is not None and not low <= value <= high:
                raise RequestError(f"{name} is {value}, but must be from {low} to {high}.", name)
        for name, most in _LONGEST.items():
            if (count := len(getattr(self, name) or ())) > most:
                raise RequestError(f"{name} has {count} items; the limit is {most}.", name)
        loop_rule(self.repetition_detection, self.repetition_retries)
        last = spec.text.vocab_size - 1
        for name in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
            for token_id in getattr(self, name) or ():
                if not 0 <= token_id <= last:
                    raise RequestError(f"{name} names token {token_id!s:.20}, but ids are from 0 to {last}.", name)
        if self.allowed_token_ids is not None and not self.allowed_token_ids:
            raise RequestError("allowed_token_ids is empty, which leaves no token to choose.", "allowed_token_ids")
        for bias in (self.logit_bias or {}).values():
            if not -100 <= bias <= 100:
                raise RequestError(f"A logit_bias is {bias}, but must be from -100 to 100.", "logit_bias")
        if self.adapter_id is not None and self.adapter_id not in spec.adapters:
            loaded = ", ".join(spec.adapters) or "none"
            raise RequestError(
                f"There is no adapter {self.adapter_id!r:.100}; --lora-adapters has {loaded}.", "adapter_id"
            )
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        if constrained and self.grammar is not None:
            raise RequestError("A grammar of your own cannot go with tools or a format.", "grammar")
        if self.ignore_eos and (constrained or self.grammar is not None):
            raise RequestError("ignore_eos cannot go with tools or a format, whose answers must end.", "ignore_eos")

    def resolve(self, spec: ModelSpec, room: int) -> Sampling:
        """`room` is the most tokens that fit after the prompt. `RequestBuilder` adds what needs the tokenizer."""
        if spec.pooling:
            return Sampling(max_tokens=0)
        # The published defaults include top_k 1, which would silently defeat a caller's temperature.
        defaults = spec.generation if self.temperature is None else GenerationDefaults(self.temperature)
        own, ngram_size = spec.generation, self.no_repeat_ngram_size
        min_tokens = self.min_tokens or 0
        max_tokens = self.max_tokens or min(max(own.max_tokens or room, min_tokens), room)
        if min_tokens > max_tokens > 0:
            raise RequestError(f"min_tokens is {min_tokens}, but the answer can have only {max_tokens}.", "min_tokens")
        return Sampling(
            max_tokens=max_tokens,
            temperature=defaults.temperature,
            top_p=defaults.top_p if self.top_p is None else self.top_p,
            top_k=max(0, defaults.top_k if self.top_k is None else self.top_k),
            seed=secrets.randbits(63) if self.seed is None else self.seed,
            repetition_penalty=self.repetition_penalty or defaults.repetition_penalty,
            presence_penalty=self.presence_penalty or 0.0,
            frequency_penalty=self.frequency_penalty or 0.0,
            logit_bias=dict(own.logit_bias) | (self.logit_bias or {}),
            stop=own.stop if self.stop is None else self.stops,
            stop_token_ids=frozenset(self.stop_token_ids or ()).union(() if self.ignore_eos else spec.eos_token_ids),
            top_logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            grammar=self.grammar,
            skip_special_tokens=self.skip_special_tokens is not False,
            no_repeat_ngram_size=own.no_repeat_ngram_size if ngram_size is None else ngram_size,
            clip_max_tokens=self.max_tokens is None,
            prompt_logprobs=self.prompt_logprobs,
            min_p=defaults.min_p if self.min_p is None else self.min_p,
            min_tokens=min_tokens,
            eos_token_ids=spec.eos_token_ids,
            allowed_token_ids=tuple(dict.fromkeys(self.allowed_token_ids or ())),
            include_stop=bool(self.include_stop_str_in_output),
            loop_rule=loop_rule(self.repetition_detection, self.repetition_retries),
            repetition_retries=self.repetition_retries or 0,
        )

    @property
    def hashed_salt(self) -> str | None:
        """A salt is a secret of any length, so only its hash travels."""
        return None if self.cache_salt is None else sha256(ascii(self.cache_salt).encode()).hexdigest()

    @property
    def stops(self) -> tuple[str, ...]:
        return tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or []))
