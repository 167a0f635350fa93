"""What the replies to chats and completions have around their choices."""

import time
from collections.abc import Sequence
from typing import Any

from typing_extensions import TypedDict  # before Python 3.12, pydantic can describe only this one

from deployments.api.http.shapes import VERSION
from deployments.api.http.streaming import sse
from engine.output.events import Usage


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class CompletionUsage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


def total_usage(answers: Sequence[Usage], n: int) -> CompletionUsage:
    """Of `n` answers to each prompt. A prompt counts once, so what its answers took from each other is not cached."""
    prompts = [answers[first : first + n] for first in range(0, len(answers), n)]
    prompt_tokens, generated = sum(each[0].prompt_tokens for each in prompts), sum(a.output_tokens for a in answers)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": generated,
        "total_tokens": prompt_tokens + generated,
        "prompt_tokens_details": {"cached_tokens": sum(min(a.cached_tokens for a in each) for each in prompts)},
    }


def stream_ending(head: dict[str, Any], answers: dict[int, Usage] | None, n: int) -> str:
    """`answers` has each answer's usage by its number, or is None if the client has not asked for that."""
    usage = answers and sse(head | {"choices": [], "usage": total_usage([answers[i] for i in sorted(answers)], n)})
    return f"{usage or ''}data: [DONE]\n\n"


def reply_head(reply_id: str, model: str) -> dict[str, Any]:
    return {
        "id": reply_id,
        "created": int(time.time()),
        "model": model,
        "system_fingerprint": f"qwen2vl-serve-{VERSION}",
    }
