"""`Sequence`: a request in progress."""

from bisect import bisect_left, bisect_right
from functools import cached_property
from typing import Protocol

import numpy as np

from engine.scheduling import keys
from engine.scheduling.drafts import Drafter
from engine.scheduling.loops import LoopDetector
from engine.types import DISCARDED, FRESH, FinishReason, IntArray, Logprobs, Output, Request, Span, Task


class DetokenizerLike(Protocol):
    stop_string: str | None  # the one that was reached, if any

    def push(self, token_id: int) -> str:
        """Add a token, and return the text that is now final."""

    def flush(self) -> str:
        """Return the text that was held back."""


class Sequence:
    """There are no prefill and decode phases: a step moves `num_computed_tokens` towards `num_tokens`."""

    def __init__(self, request: Request, detokenizer: DetokenizerLike, page_size: int, task: Task) -> None:
        self.request, self.id = request, request.id
        self.output_ids = list(request.output_ids)
        self.prompt_length = len(request.token_ids)
        self.num_tokens = self.prompt_length + len(self.output_ids)
        self.max_length = self.prompt_length + (request.sampling.max_tokens if task == "generate" else 0)
        self.unread = _tokens_to_read(request, task)  # those whose readouts have yet to arrive
        self._readouts: list[bytes] = []
        self.position_offset = int(request.positions.max()) + 1 - self.prompt_length  # position minus index
        self.cached_tokens: int | None = None  # prompt tokens found in the prefix cache at its first admission
        self._detokenizer, self._page_size = detokenizer, page_size
        rule = request.sampling.loop_rule
        self._loops = LoopDetector(rule, self.output_ids, request.sampling.min_tokens) if rule else None
        self._page_keys = [keys.root_key(request.adapter, request.cache_salt)]
        self.start(request_index=-1, pages=[], found=0)
        for token_id in self.output_ids:  # their text has been sent, except what the detokenizer holds back
            detokenizer.push(token_id)

    def start(self, request_index: int, pages: list[int], found: int) -> None:
        """Start or resume running. The first `found` pages came from the prefix cache."""
        self.request_index, self.pages = request_index, pages
        self.num_computed_tokens = self.started_at = found * self._page_size
        self.num_cached_pages = found
        self.pages_sent = 0  # how many of the pages the shards have been told about
        self.proposed: list[int] = []  # the MTP head's draft of the tokens after the newest
        # `StatePool` sets these, if the model has recurrent layers.
        self.state_source = FRESH  # where its state is now: its own slot, or a snapshot's
        self.state_slot = DISCARDED
        self.draft_slots: list[int] = []
        self.snapshot_points: list[int] = []  # the token indices, still ahead, at which it takes snapshots

    @property
    def alone(self) -> bool:
        return self.request.alone and len(self.output_ids) == len(self.request.output_ids)

    @property
    def pending(self) -> bool:
        """Whether its next token is still being sampled by a step in flight."""
        return self.num_computed_tokens == self.num_tokens

    @property
    def may_speculate(self) -> bool:
        """A grammar's mask is known for only one token at a time."""
        return self.request.sampling.grammar is None

    @cached_property
    def drafter(self) -> Drafter:
        return Drafter(self.request)

    def page_key(self, index: int) -> bytes:
        """The prefix-cache key of a full page. Each page is hashed once, when it is first needed."""
        chain = self._page_keys
        while len(chain) <= index + 1:
            start, end = (len(chain) - 1) * self._page_size, len(chain) * self._page_size
            chain.append(
                keys.page_key(chain[-1], start, *self.tokens_between(start, end), self.spans_between(start, end))
            )
        return chain[index + 1]

    def spans_between(self, start: int, end: int) -> tuple[Span, ...]:
        """The images that overlap those tokens."""
        spans = self.request.spans
        first = bisect_right(spans, start, key=lambda span: span.end)
        return spans[first : bisect_left(spans, end, key=lambda span: span.start)]

    def tokens_between(self, start: int, end: int) -> tuple[IntArray, IntArray]:
        """Returns the token ids [n] and their positions [n, 3]."""
        token_ids, positions = self.request.token_ids[start:end], self.request.positions[start:end]
        if end <= self.prompt_length:
            return token_ids, positions
        first = max(start, self.prompt_length)
        output_ids = np.array(self.output_ids[first - self.prompt_length : end - self.prompt_length], np.int32)
        output_positions = np.arange(first, end, dtype=np.int32).repeat(3).reshape(-1, 3) + self.position_offset
        return np.concatenate([token_ids, output_ids]), np.concatenate([positions, output_positions])

    def append(self, token_id: int, logprobs: Logprobs | None) -> Output:
        cached_tokens = 0 if self.output_ids else self.cached_tokens or 0
        self.output_ids.append(token_id)
        self.num_tokens += 1
        ends = token_id in self.request.sampling.stop_token_ids
        text = "" if ends and not self.request.sampling.include_stop else self._detokenizer.push(token_id)
        logprob, top_logprobs = logprobs or (None, ())
        full, loop = self.num_tokens >= self.max_length, self._loops.push(token_id) if self._loops else None
        if not (ends or self._detokenizer.stop_string or full or loop):
            return Output(token_id, text, logprob, top_logprobs, None, cached_tokens)
        text += self._detokenizer.flush()
        stop_string = self._detokenizer.stop_string
        reason: FinishReason = "stop" if ends or stop_string else "length" if full else "repetition"  # vLLM's order
        readout, loop = b"".join(self._readouts) or None, loop if reason == "repetition" else None
        return Output(token_id, text, logprob, top_logprobs, reason, cached_tokens, stop_string, readout, loop)

    def add_readout(self, rows: bytes, count: int) -> Output | None:
        """Returns a pooling model's only output, once all its rows have arrived."""
        self._readouts.append(rows)
        self.unread = self.unread[count:]
        if self.unread or self.max_length > self.prompt_length:
            return None
        readout = b"".join(self._readouts)
        if not np.isfinite(np.frombuffer(readout, np.float32)).all():
            return Output(None, "", None, (), "error")
        return Output(None, "", None, (), "stop", self.cached_tokens or 0, None, readout)


def _tokens_to_read(request: Request, task: Task) -> range:
    prompt = range(len(request.token_ids))
    if task == "generate":
        return range(0) if request.sampling.prompt_logprobs is None else prompt[:-1]
    return prompt if task == "token-embed" else prompt[-1:]
