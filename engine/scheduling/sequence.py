"""`Sequence`: a request in progress."""

from bisect import bisect_left, bisect_right
from typing import Protocol

import numpy as np

from engine.types import FinishReason, IntArray, Output, Request, Sampled, Span


class TextDecoder(Protocol):
    stopped: bool  # whether a stop string was reached

    def push(self, token_id: int) -> str:
        """The text that is final once this token is known."""

    def flush(self) -> str:
        """The text that was held back."""


class Sequence:
    """Some of its tokens are known, and some of those are computed. There is no other notion of phase."""

    def __init__(self, request: Request, decoder: TextDecoder) -> None:
        self.request = request
        self.output_ids = list(request.output_ids)
        self.pages: list[int] = []
        self.computed = 0
        self._decoder = decoder
        self._first_output_position = int(request.positions.max()) + 1
        for token_id in self.output_ids:  # their text has been sent, except what the decoder holds back
            decoder.push(token_id)

    @property
    def known(self) -> int:
        return len(self.request.token_ids) + len(self.output_ids)

    @property
    def alone(self) -> bool:
        return self.request.alone and len(self.output_ids) == len(self.request.output_ids)

    def spans_until(self, end: int) -> tuple[Span, ...]:
        """The images that overlap the tokens from `computed` to `end`."""
        spans = self.request.spans
        first = bisect_right(spans, self.computed, key=lambda span: span.end)
        return spans[first : bisect_left(spans, end, key=lambda span: span.start)]

    def tokens_until(self, end: int) -> tuple[IntArray, IntArray]:
        """The ids [n] and positions [n, 3] of the tokens from `computed` to `end`."""
        request, prompt_length = self.request, len(self.request.token_ids)
        first, last = max(0, self.computed - prompt_length), max(0, end - prompt_length)
        output_ids = np.array(self.output_ids[first:last], dtype=np.int32)
        output_positions = np.arange(first, last, dtype=np.int32).repeat(3).reshape(-1, 3) + self._first_output_position
        if self.computed >= prompt_length:
            return output_ids, output_positions
        return (
            np.concatenate([request.token_ids[self.computed : end], output_ids]),
            np.concatenate([request.positions[self.computed : end], output_positions]),
        )

    def append(self, sampled: Sampled) -> Output:
        token_id, sampling = sampled.token_id, self.request.sampling
        if token_id is None:
            return Output(None, sampled.problem, None, (), "error")
        self.output_ids.append(token_id)
        ends = token_id in sampling.stop_token_ids
        text = "" if ends else self._decoder.push(token_id)
        reason: FinishReason | None = None
        if ends or self._decoder.stopped or len(self.output_ids) >= sampling.max_tokens:
            text += self._decoder.flush()
            reason = "stop" if ends or self._decoder.stopped else "length"
        return Output(token_id, text, sampled.logprob, sampled.top_logprobs, reason)
