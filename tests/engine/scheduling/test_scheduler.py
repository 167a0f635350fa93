"""The scheduler against pretend shards, which check every plan."""

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from engine.inputs.prompt import mrope_positions
from engine.scheduling.scheduler import Scheduler
from engine.types import Image, Limits, Occupancy, Request, Sampled, Sampling, Span

PAGE = 4


class NoText:
    stopped = False

    def push(self, token_id):
        return ""

    def flush(self):
        return ""


def make_request(name, parts, max_tokens, answered=0, alone=False):
    """An int is that many text tokens. A pair is an image of that grid."""
    spans, length = [], 0
    for part in parts:
        if isinstance(part, tuple):
            spans.append(Span(length, Image(str(part), None, part)))
        length = spans[-1].end if isinstance(part, tuple) else length + part
    ids = np.arange(length, dtype=np.int32) + 100
    return Request(
        name, ids, mrope_positions(length, spans), tuple(spans), Sampling(max_tokens), tuple(range(answered)), alone
    )


def make_scheduler(budget=8, batch=4, pages=16):
    return Scheduler(Limits(pages * PAGE - 1, pages * PAGE, budget, batch, pages, PAGE))


class Shards:
    """Writes to each slot what the token is, and checks that attention would read back the whole sequence."""

    def __init__(self, limits):
        self.limits, self.requests = limits, {}
        self.slots, self.features, self.generated = {}, set(), {}

    def expected(self, name, index):
        request = self.requests[name]
        extra = index - len(request.token_ids)
        if extra >= 0:
            return name, extra, (int(request.positions.max()) + 1 + extra,) * 3, None
        image = next(((s.image.key, index - s.start) for s in request.spans if s.start <= index < s.end), None)
        return name, request.token_ids[index], tuple(request.positions[index]), image

    def step(self, plan):
        for name in plan.released:
            del self.generated[name]
        self.generated |= {admission.request_id: len(admission.output_ids) for admission in plan.admitted}
        for key in plan.free_images:
            self.features.remove(key)
        for image in plan.encode_images:
            assert image.key not in self.features
            self.features.add(image.key)
        budget = self.limits.max_batch_prefill_tokens
        assert len(plan.encode_images) == 1 or sum(image.num_tokens for image in plan.encode_images) <= budget
        assert sum(chunk.length for chunk in plan.chunks if chunk.length > 1) <= budget
        assert len(plan.chunks) <= self.limits.max_batch_size
        assert self.features == {p.key for chunk in plan.chunks for p in chunk.placements}

        for chunk in plan.chunks:
            request = self.requests[chunk.request_id]
            if request.alone and self.generated[request.id] == len(request.output_ids):
                assert plan.chunks == [chunk]

        tokens = zip(plan.token_ids, map(tuple, plan.positions), strict=True)
        for chunk in plan.chunks:
            images = {p.chunk_row + i: (p.key, p.image_row + i) for p in chunk.placements for i in range(p.length)}
            for row in range(chunk.length):
                self.slots[self.slot(chunk, chunk.start + row)] = (chunk.request_id, *next(tokens), images.get(row))
        assert next(tokens, None) is None

        result = {}
        for chunk in plan.chunks:
            name, end = chunk.request_id, chunk.start + chunk.length
            assert [self.slots[self.slot(chunk, i)] for i in range(end)] == [self.expected(name, i) for i in range(end)]
            assert chunk.samples == (end == len(self.requests[name].token_ids) + self.generated[name])
            if chunk.samples:
                result[name] = Sampled(self.generated[name])  # an answer counts 0, 1, 2...
                self.generated[name] += 1
        return result

    def slot(self, chunk, index):
        return chunk.pages[index // PAGE], index % PAGE


grids = st.tuples(st.integers(1, 3), st.integers(1, 3))


class SchedulerMachine(RuleBasedStateMachine):
    scheduler = None

    @precondition(lambda self: self.scheduler is None)
    @rule(budget=st.integers(1, 20), batch=st.integers(1, 6), pages=st.integers(12, 20))
    def start(self, budget, batch, pages):
        self.scheduler = make_scheduler(budget, batch, pages)
        self.shards = Shards(self.scheduler.limits)
        self.answers, self.open = {}, set()

    @precondition(lambda self: self.scheduler)
    @rule(
        parts=st.lists(st.integers(1, 9) | grids, min_size=1, max_size=3),
        max_tokens=st.integers(1, 20),
        answered=st.just(0) | st.integers(0, 19),
        alone=st.booleans(),
    )
    def add(self, parts, max_tokens, answered, alone):
        name = f"r{len(self.answers)}"
        self.shards.requests[name] = make_request(name, parts, max_tokens, answered % max_tokens, alone)
        self.scheduler.add(self.shards.requests[name], NoText())
        self.answers[name] = list(self.shards.requests[name].output_ids)
        self.open.add(name)

    @precondition(lambda self: self.scheduler and self.open)
    @rule(data=st.data(), during_a_step=st.booleans())
    def cancel(self, data, during_a_step):
        name = data.draw(st.sampled_from(sorted(self.open)))
        result = self.shards.step(self.scheduler.plan()) if during_a_step else {}
        self.scheduler.cancel(name)
        self.open.remove(name)
        self.finish(result)

    @precondition(lambda self: self.scheduler)
    @rule(count=st.integers(1, 5))
    def step(self, count):
        for _ in range(count):
            plan = self.scheduler.plan()
            assert plan.chunks or not self.open  # always progress
            self.finish(self.shards.step(plan))

    def finish(self, result):
        for name, output in self.scheduler.finish_step(result).items():
            assert name in self.open
            self.answers[name].append(output.token_id)
            if output.finish_reason:
                assert self.answers[name] == list(range(self.shards.requests[name].sampling.max_tokens))
                self.open.remove(name)

    @precondition(lambda self: self.scheduler)
    @invariant()
    def no_page_is_lost_or_shared(self):
        owned = [page for sequence in self.scheduler.running.values() for page in sequence.pages]
        assert len(owned) == len(set(owned)) == self.scheduler.limits.num_pages - self.scheduler.pool.num_free
        assert not any(sequence.pages for sequence in self.scheduler.waiting.values())

    def teardown(self):
        if self.scheduler:
            for _ in range(10_000):
                if self.scheduler.has_work:
                    self.step(1)
            assert not any([self.open, self.scheduler.has_work, self.shards.features, self.shards.generated])
            assert self.scheduler.pool.num_free == self.scheduler.limits.num_pages


TestScheduler = SchedulerMachine.TestCase
TestScheduler.settings = settings(max_examples=200, stateful_step_count=40)


def test_pages_are_not_reserved_for_max_tokens():
    scheduler = make_scheduler(budget=100)
    for name in "abcd":
        scheduler.add(make_request(name, [4], max_tokens=60), NoText())
    assert len(scheduler.plan().chunks) == 4
    assert scheduler.pool.num_free == 12


def test_decoding_goes_on_beside_a_long_prompt():
    scheduler = make_scheduler(budget=8)
    scheduler.add(make_request("short", [3], max_tokens=9), NoText())
    scheduler.add(make_request("long", [40], max_tokens=1), NoText())
    assert [chunk.length for chunk in scheduler.plan().chunks] == [3, 5]
    scheduler.finish_step({"short": Sampled(1)})
    assert [chunk.length for chunk in scheduler.plan().chunks] == [1, 8]


def test_occupancy_counts_the_work_that_is_left():
    scheduler = make_scheduler(budget=8, batch=2)
    scheduler.add(make_request("decoding", [3], max_tokens=9), NoText())
    scheduler.add(make_request("inside an image", [2, (2, 3), (1, 2)], max_tokens=1), NoText())
    scheduler.add(make_request("waiting", [(3, 3)], max_tokens=1), NoText())
    scheduler.plan()
    scheduler.finish_step({"decoding": Sampled(1)})
    assert scheduler.occupancy() == Occupancy(
        running=2, waiting=1, prefill_tokens=5 + 9, vision_tokens=2 + 9, pages_used=1 + 3, pages_wanted=3
    )


def test_an_image_that_spans_several_steps_is_encoded_once():
    scheduler = make_scheduler(budget=4)
    scheduler.add(make_request("a", [2, (3, 4), 1], max_tokens=1), NoText())
    assert [len(scheduler.plan().encode_images) for _ in range(4)] == [1, 0, 0, 0]
