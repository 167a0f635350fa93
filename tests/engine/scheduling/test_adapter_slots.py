"""The scheduler's LoRA slots, over shards that check which adapter each request really runs with."""

import random
from collections import deque
from dataclasses import replace

import pytest

from engine.errors import RequestError
from engine.prompt.builder import with_adapter
from engine.scheduling.scheduler import Scheduler
from engine.types import Limits, StoredAdapter
from tests.support.pretend_shards import NoText, PretendShards, make_request

LIMITS = Limits(30, 40, 16, 4, 12, 4)


class Harness:
    """Reads end when the test says so, and plans run a step after they are made, as with real shards."""

    def __init__(self, slots):
        self.scheduler = Scheduler(limits := replace(LIMITS, lora_slots=slots))
        self.shards, self.reads, self.plans, self.ended = PretendShards(limits), [], deque(), []
        self.staged, self.installed = {}, {}  # by slot

    def add(self, name, adapter, max_tokens=3):
        stored = adapter and StoredAdapter(adapter, "/store/1", "", 1, "", 0)
        self.shards.requests[name] = request = with_adapter(make_request(name, [6], max_tokens), stored)
        self.scheduler.add(request, NoText())
        self.place()

    def place(self):
        for load in self.scheduler.place_adapters():
            self.staged[load.slot] = None  # a shard drops it as soon as it starts to read
            self.reads.append(load)

    def end_read(self, succeeds=True):
        load = self.reads.pop(0)
        if succeeds:
            self.staged[load.slot] = load.adapter.key
            self.scheduler.adapter_loaded(load)
        else:
            self.ended += self.scheduler.adapters.failed(load)
        self.place()

    def step(self):
        self.plans += [] if self.plans else [self.scheduler.plan()]
        self.plans += filter(None, [self.scheduler.plan_ahead()])
        plan = self.plans.popleft()
        for slot, key in list(self.staged.items()):
            if key and key in (new.adapter for new in plan.admitted):
                self.installed[slot] = self.staged.pop(slot)
        result = self.shards.step(plan)
        for index in plan.chunks[:, 0]:
            assert self.shards.running[index].request.adapter in (None, *self.installed.values())
        self.ended += [name for name, output in self.scheduler.finish_step(result) if output.finish_reason]
        self.place()

    def run(self):
        while self.reads or self.plans or self.scheduler.has_work:
            self.end_read() if self.reads else self.step()


@pytest.mark.parametrize("slots", [1, 2])
def test_every_request_ends_and_runs_only_with_its_own_adapter(slots):
    preemptions = 0
    for seed in range(40):
        choose, harness, names = random.Random(seed), Harness(slots), []
        for _ in range(120):
            if (draw := choose.random()) < 0.25:
                names.append(str(len(names)))
                harness.add(names[-1], choose.choice([None, *"abc"]), choose.choice([1, 2, 20]))
            elif draw < 0.4 and (live := [name for name in names if name in harness.scheduler]):
                harness.scheduler.cancel(name := choose.choice(live))
                harness.ended.append(name)
                harness.place()
            elif draw < 0.6 and harness.reads:
                harness.end_read(choose.random() < 0.8)
            else:
                harness.step()
        harness.run()
        assert sorted(harness.ended) == sorted(names)
        preemptions += harness.scheduler.preemptions
    assert preemptions


def test_a_held_request_delays_no_other_and_is_not_starved():
    harness = Harness(slots=1)
    harness.add("long", "a", 12)
    harness.end_read()
    for name, adapter in (("b1", "b"), ("a2", "a"), ("b2", "b"), ("base", None)):
        harness.add(name, adapter)
    assert harness.scheduler.occupancy().waiting == 5
    harness.run()
    assert harness.ended == ["base", "long", "b1", "b2", "a2"]


def test_a_replica_without_slots_refuses():
    with pytest.raises(RequestError, match="takes no adapters"):
        Harness(slots=0).add("one", "a")
