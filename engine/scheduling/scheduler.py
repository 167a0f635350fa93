"""Continuous batching: which tokens of which sequences the next step computes."""

from collections import OrderedDict
from collections.abc import Iterator

import numpy as np

from engine.scheduling.pages import PagePool
from engine.scheduling.sequence import Sequence, TextDecoder
from engine.types import (
    Admission,
    Chunk,
    Image,
    Limits,
    Occupancy,
    Output,
    Placement,
    Request,
    StepPlan,
    StepResult,
    pages_for,
)


class Scheduler:
    """Call `plan`, run that on every shard, then `finish_step`. `add` and `cancel` may come at any time.

    Sequences are served in order of arrival, and planning stops at the first one that a budget cuts short. So
    only the youngest running sequence can be more than one token behind, and only it can be inside an image.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = PagePool(limits.num_pages, limits.page_size)
        self.waiting: OrderedDict[str, Sequence] = OrderedDict()
        self.running: dict[str, Sequence] = {}  # oldest first
        self.preemptions = 0
        self._released: list[str] = []  # which the shards have yet to hear of
        self._encoded: set[str] = set()  # images whose features are on the shards

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self.running or self._released or self._encoded)

    def occupancy(self) -> Occupancy:
        behind = [s for s in (*self.running.values(), *self.waiting.values()) if s.known - s.computed > 1]
        images = {span.image.key: span.image.num_tokens for s in behind for span in s.spans_until(s.known)}
        return Occupancy(
            running=len(self.running),
            waiting=len(self.waiting),
            prefill_tokens=sum(s.known - s.computed for s in behind),
            vision_tokens=sum(tokens for key, tokens in images.items() if key not in self._encoded),
            pages_used=self.limits.num_pages - self.pool.num_free,
            pages_wanted=sum(pages_for(s.known, self.limits.page_size) for s in self.waiting.values()),
        )

    def add(self, request: Request, decoder: TextDecoder) -> None:
        self.limits.check(len(request.token_ids), request.sampling.max_tokens)
        self.waiting[request.id] = Sequence(request, decoder)

    def cancel(self, request_id: str) -> None:
        """Drop a request and all that it holds. Does nothing if it has ended."""
        self.waiting.pop(request_id, None)
        if request_id in self.running:
            self._release(request_id)

    def plan(self) -> StepPlan:
        self._grow_or_preempt()
        plan, images = StepPlan(), _StepImages(self._encoded, self.limits.max_batch_prefill_tokens)
        budget = self.limits.max_batch_prefill_tokens
        tokens = []
        for sequence in self._in_turn(plan):
            gap = sequence.known - sequence.computed
            # A lone token is free, so that no budget limits how many sequences decode.
            length = images.admit(sequence, 1 if gap == 1 else min(gap, budget))
            if length:
                plan.chunks.append(_chunk(sequence, length))
                tokens.append(sequence.tokens_until(sequence.computed + length))
                sequence.computed += length
            if length < gap:
                break
            budget -= 0 if gap == 1 else length

        if tokens:
            plan.token_ids, plan.positions = (np.concatenate(column) for column in zip(*tokens, strict=True))
        plan.released, self._released = self._released, []
        plan.encode_images = images.new
        plan.free_images = list(self._encoded - images.used)
        self._encoded = images.used
        return plan

    def finish_step(self, result: StepResult) -> dict[str, Output]:
        """Record the step's tokens. Returns them by request id, without those of requests cancelled meanwhile."""
        outputs = {}
        for request_id, sampled in result.items():
            if sequence := self.running.get(request_id):
                outputs[request_id] = output = sequence.append(sampled)
                if output.finish_reason:
                    self._release(request_id)
        return outputs

    def _in_turn(self, plan: StepPlan) -> Iterator[Sequence]:
        """The running sequences, and then waiting ones, each admitted as it is asked for."""
        running = list(self.running.values())
        if running and running[-1].alone:
            yield running[-1]
            return
        caught_up = not running or running[-1].computed >= len(running[-1].request.token_ids)  # past its images
        if caught_up and (sequence := self._admit(plan, alone=True)):
            yield sequence
            return
        yield from running
        while sequence := self._admit(plan, alone=False):
            yield sequence

    def _admit(self, plan: StepPlan, alone: bool) -> Sequence | None:
        """The first waiting sequence, if it is of this kind and there is room for it."""
        if not self.waiting or len(self.running) >= self.limits.max_batch_size:
            return None
        request_id, sequence = next(iter(self.waiting.items()))
        # Pages for the known tokens only. Those of the answer are taken as it is written.
        if sequence.alone != alone or not self.pool.grow(sequence.pages, sequence.known):
            return None
        self.running[request_id] = self.waiting.pop(request_id)
        request = sequence.request
        plan.admitted.append(Admission(request_id, request.sampling, request.token_ids, sequence.output_ids[:]))
        return sequence

    def _grow_or_preempt(self) -> None:
        """Give each running sequence a slot for its newest token, at the cost of the youngest ones."""
        for request_id, sequence in list(self.running.items()):
            while request_id in self.running and not self.pool.grow(sequence.pages, sequence.known):
                youngest = next(reversed(self.running))
                self.waiting[youngest] = self._release(youngest)
                self.waiting.move_to_end(youngest, last=False)
                self.preemptions += 1

    def _release(self, request_id: str) -> Sequence:
        sequence = self.running.pop(request_id)
        self.pool.release(sequence.pages)
        sequence.computed = 0
        self._released.append(request_id)
        return sequence


class _StepImages:
    """The images that one step reads, and its budget for encoding new ones."""

    def __init__(self, encoded: set[str], budget: int) -> None:
        self._encoded, self._budget = encoded, budget
        self.used: set[str] = set()
        self.new: list[Image] = []

    def admit(self, sequence: Sequence, length: int) -> int:
        """Take on the images in a sequence's next `length` tokens. Returns fewer tokens if one must wait."""
        for start, image in sequence.spans_until(sequence.computed + length):
            if image.key not in self._encoded and image.key not in self.used:
                # An image is encoded whole. One that exceeds the budget is the only one of its step.
                if self.new and image.num_tokens > self._budget:
                    return start - sequence.computed
                self.new.append(image)
                self._budget -= image.num_tokens
            self.used.add(image.key)
        return length


def _chunk(sequence: Sequence, length: int) -> Chunk:
    start, end = sequence.computed, sequence.computed + length
    placements = []
    for span in sequence.spans_until(end):
        first = max(start, span.start)
        placements.append(Placement(span.image.key, first - span.start, first - start, min(end, span.end) - first))
    return Chunk(sequence.request.id, start, length, sequence.pages[:], placements, samples=end == sequence.known)
