"""vLLM's `prompt_logprobs`, which can make a reply of many megabytes."""

import json
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from fastapi import Response
from typing_extensions import TypedDict  # before Python 3.12, pydantic can describe only this one

from deployments.api.http.body import Json
from deployments.api.http.shapes import finite
from deployments.ingress.prepare import Prepared
from engine.errors import RequestError
from engine.output.readouts import PromptLogprob
from engine.tokenizer import Tokenizer

MAX_PROMPT_LOGPROBS = 2**19  # in one reply


class RankedLogprob(TypedDict):
    logprob: float
    rank: int
    decoded_token: str


PromptLogprobs = list[dict[str, RankedLogprob] | None]


@dataclass(frozen=True)
class Encoded:
    """A part of a reply that is JSON already."""

    text: str


def check_count(prompts: Sequence[Prepared], copies: int) -> None:
    """`copies` is how many times the reply lists each prompt."""
    if (top := prompts[0].request.sampling.prompt_logprobs) is None:
        return
    if (count := copies * (top + 1) * sum(len(each.request.token_ids) for each in prompts)) > MAX_PROMPT_LOGPROBS:
        message = (
            f"The reply would list {count} log-probabilities of prompt tokens; the limit is {MAX_PROMPT_LOGPROBS}."
        )
        raise RequestError(message, "prompt_logprobs")


def encode_prompt_logprobs(found: Sequence[PromptLogprob], tokenizer: Tokenizer) -> Encoded:
    """Token by token, since one call of `json.dumps` would keep the event loop waiting for the GIL until it ended."""

    def entry(token_id: int, logprob: float, rank: int) -> RankedLogprob:
        text = tokenizer.token_bytes(token_id).decode(errors="replace")
        return {"logprob": finite(logprob), "rank": rank, "decoded_token": text}

    def place(each: PromptLogprob) -> str:
        top = {i: entry(i, logprob, rank) for rank, (i, logprob) in enumerate(each.top_logprobs, 1)}
        return _dumps({each.token_id: entry(each.token_id, each.logprob, each.rank)} | top)

    return Encoded(f"[{','.join(['null', *map(place, found)])}]")


def json_response(reply: Json) -> Response:
    """The reply may hold `Encoded` parts. Call this on a thread."""
    mark, parts = uuid.uuid4().hex, []

    def set_aside(part: Encoded) -> str:
        parts.append(part.text)
        return mark

    between = json.dumps(reply, default=set_aside, ensure_ascii=False, separators=(",", ":")).split(f'"{mark}"')
    text = "".join(piece for pair in zip(between, [*parts, ""], strict=True) for piece in pair)
    return Response(text, media_type="application/json")


_dumps = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
