"""The `usage` of chats and completions."""

from typing_extensions import TypedDict  # before Python 3.12, pydantic can describe only this one

from engine.types import Output


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class UsageCounter:
    """For `n` choices of each prompt, numbered prompt by prompt."""

    def __init__(self, prompt_tokens: int, n: int) -> None:
        self._prompt_tokens, self._n = prompt_tokens, n
        self._generated = 0
        self._cached: dict[int, int] = {}  # by choice

    def add(self, choice: int, outputs: list[Output]) -> None:
        self._generated += len(outputs)
        if outputs:
            self._cached.setdefault(choice, outputs[0].cached_tokens)

    def total(self) -> Usage:
        """A prompt counts once, so what its choices took from each other does not count as cached."""
        cached = [tokens for _, tokens in sorted(self._cached.items())]
        least = (min(cached[first : first + self._n]) for first in range(0, len(cached), self._n))
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._generated,
            "total_tokens": self._prompt_tokens + self._generated,
            "prompt_tokens_details": {"cached_tokens": sum(least)},
        }
