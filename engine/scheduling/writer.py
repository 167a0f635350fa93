"""Builds the arrays of a `StepPlan` from the chunks that the scheduler picks."""

import numpy as np

from engine.scheduling.sequence import Sequence
from engine.types import CONTINUED, DISCARDED, IntArray, NewPages, Placement, Readout, StepPlan


class PlanWriter:
    """Decode tokens come first. They are collected in a plain list, since each NumPy call costs microseconds."""

    def __init__(self) -> None:
        self.plan = StepPlan()
        self._answers: list[int] = []  # for each token: request index, token index, id, position, state source, target
        self._chunks: list[tuple[int, int, int, bool, int, int]] = []  # each with its state's source and target
        self._token_ids: list[IntArray] = []
        self._positions: list[IntArray] = []
        self._rows = 0  # tokens in `_chunks`

    def next_token(self, sequence: Sequence, token_id: int) -> None:
        index, source, slot = sequence.num_computed_tokens, sequence.state_source, sequence.state_slot
        self._answers += (sequence.request_index, index, token_id, index + sequence.position_offset, source, slot)
        sequence.num_computed_tokens, sequence.state_source = index + 1, slot
        if sequence.pages_sent < len(sequence.pages):
            self._send_pages(sequence)

    def pending_token(self, sequence: Sequence) -> None:
        """Add a token that is still being sampled. These come first, as only the last sequence can be in prefill."""
        self.plan.num_pending += 1
        self.next_token(sequence, 0)

    def draft(self, sequence: Sequence, token_ids: list[int]) -> None:
        """Add each draft token as its own chunk, so that the step can still use the decode kernels and graphs."""
        self.plan.drafts[sequence.id] = token_ids
        request, offset = sequence.request_index, sequence.position_offset
        slots = sequence.draft_slots or [DISCARDED] * len(token_ids)
        for index, (token_id, slot) in enumerate(zip(token_ids, slots, strict=True), sequence.num_computed_tokens):
            self._answers += (request, index, token_id, index + offset, CONTINUED, slot)
        self._send_pages(sequence)

    def ask_for_draft(self, sequence: Sequence, length: int) -> None:
        self.plan.to_draft[sequence.id], self.plan.draft_length = sequence.request_index, length
        self._send_pages(sequence)

    def limit_drafts(self, length: int) -> None:
        self.plan.draft_length = min(self.plan.draft_length, length)
        if not length:
            self.plan.to_draft.clear()

    def chunk(self, sequence: Sequence, length: int, snapshots: dict[int, int]) -> None:
        """`snapshots` gives the slots that get the state at some token indices. The chunk is cut at each of them."""
        start, end = sequence.num_computed_tokens, sequence.num_computed_tokens + length
        for span in sequence.spans_between(start, end):
            first, last = max(start, span.start), min(end, span.end)
            row = self._rows + first - start
            self.plan.placements.append(Placement(span.image.key, first - span.start, row, last - first))
        if read := range(max(start, sequence.unread.start), min(end, sequence.unread.stop)):
            self._readout(sequence, read, self._rows + read.start - start)
        token_ids, positions = sequence.tokens_between(start, end)
        first, source = start, sequence.state_source
        for last, target in (snapshots | {end: snapshots.get(end, sequence.state_slot)}).items():
            samples = last == sequence.num_tokens
            self._chunks.append((sequence.request_index, first, last - first, samples, source, target))
            first, source, sequence.state_source = last, CONTINUED, target
        if end < sequence.num_tokens:
            self.plan.following_token = int(sequence.tokens_between(end, end + 1)[0][0])
        self._token_ids.append(token_ids)
        self._positions.append(positions)
        self._rows += length
        sequence.num_computed_tokens = end
        self._send_pages(sequence)

    def finish(self) -> StepPlan:
        plan, answers = self.plan, np.array(self._answers, np.int32).reshape(-1, 6)
        plan.chunks = np.ones((len(answers), 4), np.int32)
        plan.chunks[:, :2], plan.states = answers[:, :2], answers[:, 4:]
        plan.token_ids, plan.positions = answers[:, 2].copy(), answers[:, 3:4].repeat(3, axis=1)
        if self._chunks:
            chunks = np.array(self._chunks, np.int32)
            plan.chunks = np.concatenate([plan.chunks, chunks[:, :4]])
            plan.states = np.concatenate([plan.states, chunks[:, 4:]])
            plan.token_ids = np.concatenate([plan.token_ids, *self._token_ids])
            plan.positions = np.concatenate([plan.positions, *self._positions])
            plan.placements = [place._replace(row=place.row + len(answers)) for place in plan.placements]
            plan.readouts = [readout._replace(row=readout.row + len(answers)) for readout in plan.readouts]
        return plan

    def _readout(self, sequence: Sequence, tokens: range, row: int) -> None:
        top = sequence.request.sampling.prompt_logprobs
        next_ids = [] if top is None else sequence.request.token_ids[tokens.start + 1 : tokens.stop + 1].tolist()
        self.plan.readouts.append(Readout(sequence.id, sequence.request_index, row, len(tokens), next_ids, top or 0))

    def _send_pages(self, sequence: Sequence) -> None:
        if new := sequence.pages[sequence.pages_sent :]:
            self.plan.new_pages.append(NewPages(sequence.request_index, sequence.pages_sent, new))
            sequence.pages_sent = len(sequence.pages)
