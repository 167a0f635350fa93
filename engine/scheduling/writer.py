"""Builds the arrays of a `StepPlan` from the chunks that the scheduler picks."""

import numpy as np

from engine.scheduling.sequence import Sequence
from engine.types import IntArray, NewPages, Placement, StepPlan


class PlanWriter:
    """Decode tokens come first. They are collected in a plain list, since each NumPy call costs microseconds."""

    def __init__(self) -> None:
        self.plan = StepPlan()
        self._answers: list[int] = []  # four values per token: request index, token index, token id, position
        self._chunks: list[tuple[int, int, int, bool]] = []
        self._token_ids: list[IntArray] = []
        self._positions: list[IntArray] = []
        self._rows = 0  # tokens in `_chunks`

    def next_token(self, sequence: Sequence, token_id: int) -> None:
        index = sequence.num_computed_tokens
        self._answers += (sequence.request_index, index, token_id, index + sequence.position_offset)
        sequence.num_computed_tokens = index + 1
        if sequence.pages_sent < len(sequence.pages):
            self._send_pages(sequence)

    def pending_token(self, sequence: Sequence) -> None:
        """Add a token that is still being sampled. These come first, as only the last sequence can be in prefill."""
        self.plan.num_pending += 1
        self.next_token(sequence, 0)

    def draft(self, sequence: Sequence, token_ids: list[int]) -> None:
        """Add each draft token as its own chunk, so that the step can still use the decode kernels and graphs."""
        self.plan.drafts[sequence.id] = token_ids
        for index, token_id in enumerate(token_ids, sequence.num_computed_tokens):
            self._answers += (sequence.request_index, index, token_id, index + sequence.position_offset)
        self._send_pages(sequence)

    def chunk(self, sequence: Sequence, length: int) -> None:
        start, end = sequence.num_computed_tokens, sequence.num_computed_tokens + length
        for span in sequence.spans_between(start, end):
            first, last = max(start, span.start), min(end, span.end)
            row = self._rows + first - start
            self.plan.placements.append(Placement(span.image.key, first - span.start, row, last - first))
        token_ids, positions = sequence.tokens_between(start, end)
        self._chunks.append((sequence.request_index, start, length, end == sequence.num_tokens))
        self._token_ids.append(token_ids)
        self._positions.append(positions)
        self._rows += length
        sequence.num_computed_tokens = end
        self._send_pages(sequence)

    def finish(self) -> StepPlan:
        plan, answers = self.plan, np.array(self._answers, np.int32).reshape(-1, 4)
        plan.chunks = np.ones_like(answers)
        plan.chunks[:, :2] = answers[:, :2]
        plan.token_ids, plan.positions = answers[:, 2].copy(), answers[:, 3:].repeat(3, axis=1)
        if self._chunks:
            plan.chunks = np.concatenate([plan.chunks, np.array(self._chunks, np.int32)])
            plan.token_ids = np.concatenate([plan.token_ids, *self._token_ids])
            plan.positions = np.concatenate([plan.positions, *self._positions])
            plan.placements = [place._replace(row=place.row + len(answers)) for place in plan.placements]
        return plan

    def _send_pages(self, sequence: Sequence) -> None:
        if new := sequence.pages[sequence.pages_sent :]:
            self.plan.new_pages.append(NewPages(sequence.request_index, sequence.pages_sent, new))
            sequence.pages_sent = len(sequence.pages)
