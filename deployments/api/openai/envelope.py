"""What the replies to chats and completions have around their choices."""

import time
from collections.abc import Sequence
from typing import Any, NotRequired

from typing_extensions import TypedDict  # before Python 3.12, pydantic can describe only this one

from deployments.api.http.repetition import repairs
from deployments.api.http.shapes import VERSION
from deployments.api.http.streaming import sse
from engine.output.events import Finish, Usage


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class CompletionTokensDetails(TypedDict):
    reasoning_tokens: int


class CompletionUsage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: NotRequired[CompletionTokensDetails]


def total_usage(answers: Sequence[Usage], n: int) -> CompletionUsage:
    """Of `n` answers to each prompt. A prompt counts once, so what its answers took from each other is not cached."""
    prompts = [answers[first : first + n] for first in range(0, len(answers), n)]
    prompt_tokens, generated = sum(each[0].prompt_tokens for each in prompts), sum(a.output_tokens for a in answers)
    usage: CompletionUsage = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": generated,
        "total_tokens": prompt_tokens + generated,
        "prompt_tokens_details": {"cached_tokens": sum(min(a.cached_tokens for a in each) for each in prompts)},
    }
    if reasoning_tokens := sum(answer.reasoning_tokens for answer in answers):
        usage["completion_tokens_details"] = {"reasoning_tokens": reasoning_tokens}
    return usage


def stop_reason(finish: Finish) -> dict[str, Any]:
    """How a finished choice ended. `stop_reason` is vLLM's: the caller's stop string or stop token, or a loop."""
    stop = finish.stop_token_id if finish.stop_string is None else finish.stop_string
    return {"stop_reason": "repetition_detected" if finish.reason == "repetition" else stop, **repairs(finish)}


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
