"""The scheduler against pretend shards, which check every plan."""

import random
from collections import Counter, deque
from dataclasses import replace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from engine.errors import ContextOverflow, RequestError
from engine.scheduling import keys
from engine.types import LENGTH, Occupancy, StepResult
from tests.support.pretend_shards import NoText, PretendShards, answer, make_request
from tests.support.scheduling import PAGE, make_scheduler


def sampled(**token_ids):
    return StepResult({name: [token_id] for name, token_id in token_ids.items()}, {}, {})


class Driver:
    def __init__(self, **config):
        self.scheduler = make_scheduler(**config)
        self.shards, self.counts = PretendShards(self.scheduler.limits), self.scheduler.counts

    def add(self, name, parts, max_tokens=1, **request):
        self.shards.requests[name] = make_request(name, parts, max_tokens, **request)
        return self.scheduler.add(self.shards.requests[name], NoText())

    def step(self):
        plan = self.scheduler.plan()
        self.scheduler.finish_step(self.shards.step(plan))
        return plan

    def run(self, parts, max_tokens=1):
        """Returns how many tokens were computed, and how many images encoded."""
        self.add("last", parts, max_tokens)
        plans = [self.step() for _ in iter(lambda: self.scheduler.has_work, False)]
        return sum(len(plan.token_ids) for plan in plans), sum(len(plan.encode_images) for plan in plans)


images = st.tuples(st.integers(1, 3), st.integers(1, 3), st.sampled_from("ab"))
parts = st.lists(st.integers(1, 9) | images, min_size=1, max_size=3)


class SchedulerMachine(RuleBasedStateMachine):
    @initialize(
        budget=st.integers(1, 20),
        batch=st.integers(1, 6),
        pages=st.integers(12, 20),
        prefix_caching=st.sampled_from([True, True, False]),
        max_cached_image_tokens=st.sampled_from([0, 5, 12]),
        speculate=st.sampled_from([0, 0, 3]),
        mtp_head=st.booleans(),
        num_states=st.sampled_from([0, 0, 0, 1, 2, 4, 9, 40]),
    )
    def start(self, **config):
        self.scheduler = make_scheduler(**config)
        self.shards = PretendShards(self.scheduler.limits)
        self.answers, self.parts, self.open, self.in_flight = {}, {}, set(), deque()

    @rule(
        parts=parts,
        max_tokens=st.integers(1, 20),
        answered=st.just(0) | st.integers(0, 19),
        alone=st.sampled_from([False, False, True]),
        ends_at=st.integers(-1, 19),
        priority=st.sampled_from([0, 0, -1, 1]),
    )
    def add(self, parts, **request):
        name = f"r{len(self.answers)}"
        self.shards.requests[name] = make_request(name, parts, **request)
        self.scheduler.add(self.shards.requests[name], NoText())
        self.answers[name], self.parts[name] = list(self.shards.requests[name].output_ids), parts
        self.open.add(name)

    @precondition(lambda self: self.answers)
    @rule(data=st.data(), kept=st.integers(0, 20), more=st.lists(images, max_size=1))
    def add_a_next_turn(self, data, kept, more):
        name = data.draw(st.sampled_from(sorted(self.answers)))
        room = 36 - len(self.shards.requests[name].token_ids)
        if room > 0:
            self.add([*self.parts[name], self.answers[name][: min(kept, room)], *more], max_tokens=3)

    @precondition(lambda self: self.open)
    @rule(data=st.data())
    def cancel(self, data):
        name = data.draw(st.sampled_from(sorted(self.open)))
        self.scheduler.cancel(name)
        self.open.remove(name)

    @rule(count=st.integers(1, 15), ahead=st.booleans())
    def advance(self, count, ahead):
        """Advance by half steps, so that the other rules also run while one or two plans are in flight."""
        for _ in range(count):
            if not self.in_flight:
                self.in_flight.append(self.scheduler.plan())
                assert len(self.in_flight[0].chunks) or not self.open  # always progress
            elif ahead and (plan := self.scheduler.plan_ahead()):
                self.in_flight.append(plan)
            else:
                self.finish(self.shards.step(self.in_flight.popleft()))

    def finish(self, result):
        for name, output in self.scheduler.finish_step(result):
            assert name in self.open
            self.answers[name].append(output.token_id)
            if output.finish_reason:
                assert self.answers[name] == answer(self.shards.requests[name].sampling)
                self.open.remove(name)

    @invariant()
    def no_page_is_lost_or_shared_while_written(self):
        running = self.scheduler.running.values()
        held = [page for sequence in running for page in sequence.pages]
        assert len(set(held)) == self.scheduler.limits.num_pages - self.scheduler.pool.num_free
        assert all(held.count(page) == 1 for s in running for page in s.pages[s.num_computed_tokens // PAGE :])

    @invariant()
    def no_state_is_lost_or_shared(self):
        running, states = self.scheduler.running.values(), self.scheduler.states
        held = [slot for s in running for slot in (s.state_slot, *s.draft_slots) if self.scheduler.limits.num_states]
        assert len(held) == len(set(held)) == states.num_used
        assert 0 <= states.num_free <= self.scheduler.limits.num_states - len(held)

    def teardown(self):
        if hasattr(self, "scheduler"):
            for _ in range(10_000):
                if not (self.scheduler.has_work or self.in_flight):
                    break
                self.advance(1, ahead=True)
                self.no_page_is_lost_or_shared_while_written()
                self.no_state_is_lost_or_shared()
            held = self.scheduler.occupancy()._replace(snapshots=0)
            assert not any([self.open, self.scheduler.has_work, self.shards.running, *held])
            assert self.scheduler.states.num_free == self.scheduler.limits.num_states
            assert sum(self.shards.features.values()) <= self.scheduler.limits.max_cached_image_tokens


TestScheduler = SchedulerMachine.TestCase
TestScheduler.settings = settings(max_examples=120, stateful_step_count=40)


def test_bursts_of_related_prompts_compete_for_few_states():
    """The same machine and checks, but with the crowding that Hypothesis seldom builds up."""
    totals = Counter()
    for rng in map(random.Random, range(120)):
        machine = SchedulerMachine()
        sizes = {"budget": rng.choice([5, 12, 60]), "batch": 6, "pages": rng.choice([14, 60])}
        drafts = {"speculate": rng.choice([0, 3]), "mtp_head": rng.random() < 0.5}
        machine.start(**sizes, **drafts, prefix_caching=True, num_states=rng.randint(2, 9))
        for _ in range(12):
            for _ in range(rng.randrange(4)):
                prompt = [rng.choice([5, [1] * 4, (2, 2)]) for _ in range(rng.randint(1, 4))]
                machine.add(prompt, max_tokens=rng.randint(1, 12), ends_at=rng.randint(-1, 12))
            machine.advance(rng.randint(1, 5), ahead=rng.random() < 0.7)
            if machine.open and rng.random() < 0.3:
                machine.scheduler.cancel(name := rng.choice(sorted(machine.open)))
                machine.open.remove(name)
            machine.no_state_is_lost_or_shared()
        machine.teardown()
        totals.update(vars(machine.scheduler.counts))
    assert all(totals[name] for name in ("cached_tokens", "accepted_tokens", "preemptions"))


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
    assert scheduler.plan().chunks[:, LENGTH].tolist() == [3, 5]
    scheduler.finish_step(sampled(short=1))
    assert scheduler.plan().chunks[:, LENGTH].tolist() == [1, 8]


def test_occupancy_counts_the_work_that_is_left():
    scheduler = make_scheduler(budget=8, batch=2)
    scheduler.add(make_request("decoding", [3], max_tokens=9), NoText())
    scheduler.add(make_request("inside an image", [2, (2, 3), (1, 2)], max_tokens=1), NoText())
    scheduler.add(make_request("waiting", [(3, 3)], max_tokens=1), NoText())
    scheduler.plan()
    scheduler.finish_step(sampled(decoding=1))
    assert scheduler.occupancy() == Occupancy(
        running=2, waiting=1, prefill_tokens=5 + 9, vision_tokens=2 + 9, pages_used=1 + 3, pages_wanted=3
    )


def test_an_image_that_spans_several_steps_is_encoded_once():
    scheduler = make_scheduler(budget=4)
    scheduler.add(make_request("a", [2, (3, 4), 1], max_tokens=1), NoText())
    assert [len(scheduler.plan().encode_images) for _ in range(4)] == [1, 0, 0, 0]


def test_choices_that_arrive_together_compute_their_prompt_once():
    driver = Driver(budget=100, prefix_caching=True)
    for name in "abc":
        driver.add(name, [2, (3, 3), 3])
    plan = driver.step()
    assert (plan.chunks[:, LENGTH].tolist(), len(plan.encode_images)) == ([14, 2, 2], 1)


def test_the_next_turn_finds_the_answer_and_does_not_touch_the_image():
    driver = Driver(prefix_caching=True)
    assert driver.run([1, (2, 2)], max_tokens=8) == (12, 1)
    turn = [1, (2, 2), [0, 1, 2, 0, 1, 2, 0, 5], 2]
    assert driver.add("cancelled", turn) == (3, {})
    driver.scheduler.cancel("cancelled")
    assert driver.run(turn) == (3, 0)
    assert (driver.counts.cached_tokens, driver.counts.image_hits, driver.counts.image_misses) == (12, 1, 1)


@pytest.mark.parametrize("speculate", [0, 3])
def test_a_page_that_ends_with_an_answers_last_token_is_not_cached(speculate):
    """That token was sampled, and never computed."""
    driver = Driver(prefix_caching=True, speculate=speculate)
    driver.run([4], max_tokens=8)
    assert driver.run([4, [0, 1, 2, 0, 1, 2, 0, 5], 1]) == (5, 0)


def test_with_recurrent_layers_a_hit_ends_at_the_last_snapshot_and_a_parting_gets_one():
    driver, system = Driver(budget=100, prefix_caching=True, num_states=16), [7] * 5
    assert driver.run([system, [8] * 9 + [1] * 4])[0] == 18
    assert driver.run([system, [8] * 9 + [2] * 4])[0] == 18 - 4  # three pages match, but only the first has a snapshot
    assert driver.run([system, [8] * 9 + [3] * 4])[0] == 18 - 12


def test_snapshots_take_no_step_of_their_own_and_choices_wait_one_step_for_them():
    driver = Driver(budget=100, prefix_caching=True, num_states=16)
    for name in "abc":
        driver.add(name, [5, (2, 2), 5])
    assert [driver.step().chunks[:, LENGTH].tolist() for _ in range(2)] == [[4, 4, 4, 2], [2, 2]]


def test_a_prompt_with_many_images_keeps_its_first_and_last_snapshots_and_spares_the_others():
    driver, pictures = Driver(pages=60, prefix_caching=True, num_states=12), [(2, 2, n) for n in range(20)]
    driver.run([[5] * 9])
    driver.run([4, *pictures, 1])
    assert driver.scheduler.states.num_snapshots == 1 + 3
    assert [driver.run(parts)[0] for parts in ([[5] * 9], [4, [6]], [4, *pictures[:-1], [6]])] == [1, 1, 1]


def test_chats_that_take_turns_keep_their_newest_snapshots_until_they_nearly_fill_the_pool():
    driver, chats = Driver(budget=99, pages=600, prefix_caching=True, num_states=32), [[4] for _ in range(24)]
    for turn in range(5):
        for number, chat in enumerate(chats):
            chat += [(2, 2, f"{number} {turn}"), [number] * 5]
            assert driver.run(chat)[0] <= 9 + 4


def test_drafts_spare_the_snapshots():
    driver = Driver(budget=99, pages=99, prefix_caching=True, num_states=12, speculate=4, mtp_head=True)
    for _ in range(2):
        for number in range(4):
            driver.add(str(number), [[number] * 9], max_tokens=12)
        driver.run([1])
    assert driver.counts.cached_tokens == 4 * 8
    assert driver.counts.accepted_tokens


def test_the_head_drafts_nothing_for_a_batch_that_has_just_grown_too_large():
    driver = Driver(budget=99, batch=20, pages=99, speculate=4, mtp_head=True)
    for number in range(17):
        driver.add(str(number), [3], max_tokens=9)
    assert not driver.step().to_draft


def test_drafts_leave_a_state_for_a_waiting_request():
    driver = Driver(budget=99, speculate=4, mtp_head=True, num_states=3)
    driver.add("drafting", [3], max_tokens=30)
    driver.step()
    assert driver.step().drafts == {"drafting": [1, 2]}
    driver.add("new", [3])
    assert [new.request_id for new in driver.step().admitted] == ["new"]


def test_the_least_recently_used_pages_go_first_and_from_the_end():
    driver = Driver(pages=5, prefix_caching=True)
    a, b, c = [[1] * 9], [[2] * 9], [[3] * 5]
    assert [driver.run(prompt)[0] for prompt in (a, b, a, c, a, b)] == [9, 9, 1, 5, 1, 5]


def test_the_least_recently_used_image_goes_first_and_a_huge_one_evicts_nothing():
    driver = Driver(max_cached_image_tokens=8)
    a, b, c, huge = (2, 2, "a"), (2, 2, "b"), (2, 2, "c"), (3, 3)
    assert [driver.run([image])[1] for image in (a, b, a, c, a, huge, huge, c, b)] == [1, 1, 0, 1, 0, 1, 1, 0, 1]


def test_a_page_is_hashed_once_however_long_it_waits(monkeypatch):
    hashed, page_key = [], keys.page_key
    monkeypatch.setattr(keys, "page_key", lambda *args: hashed.append(args) or page_key(*args))
    driver = Driver(pages=4, prefix_caching=True)
    for n in range(30):
        driver.add(str(n), [[n] * 9], max_tokens=3)
    driver.run([[30] * 9])
    assert len(hashed) == 31 * 2


@pytest.mark.parametrize(
    ("max_tokens", "arrival", "config", "lengths"),
    [
        (9, None, {}, [1]),
        (2, None, {}, None),
        (9, {}, {}, [1, 3]),
        (2, {}, {}, [3]),
        (9, {}, {"batch": 1}, [1]),
        (9, {"alone": True}, {}, None),
        (9, None, {"speculate": 2}, None),
    ],
    ids=[
        "decoding",
        "last token",
        "an arrival joins",
        "or goes on alone",
        "unless the batch is full",
        "a suspect",
        "drafts",
    ],
)
def test_what_is_planned_ahead(max_tokens, arrival, config, lengths):
    driver = Driver(**config)
    driver.add("a", [3], max_tokens)
    driver.step()
    driver.scheduler.plan()
    if arrival is not None:
        driver.add("b", [3], **arrival)
    plan = driver.scheduler.plan_ahead()
    assert (plan and plan.chunks[:, LENGTH].tolist()) == lengths


def test_the_rest_of_a_prompt_is_planned_ahead_beside_decoding():
    scheduler = make_scheduler(budget=8)
    scheduler.add(make_request("short", [3], max_tokens=9), NoText())
    scheduler.add(make_request("long", [2, (3, 4), 9], max_tokens=1), NoText())
    scheduler.plan()
    plan = scheduler.plan_ahead()
    assert (plan.num_pending, plan.chunks[:, LENGTH].tolist(), plan.placements[0].row) == (1, [1, 8], 1)


def test_drafts_that_keep_failing_become_rare():
    scheduler, drafts = make_scheduler(budget=999, pages=200, speculate=4), 0
    # The answer counts up. The prompt has each of its pairs, followed by a 7.
    scheduler.add(make_request("a", [[n for first in range(200, 300) for n in (first, first + 1, 7)]], 100), NoText())
    for token_id in range(200, 299):
        drafts += bool(scheduler.plan().drafts)
        scheduler.finish_step(sampled(a=token_id))
    assert 5 < drafts < 12
    assert scheduler.counts.accepted_tokens == 0


@pytest.mark.parametrize(("sequences", "longest"), [(1, 2), (16, 1), (17, 0)])
def test_drafts_shrink_as_the_batch_grows(sequences, longest):
    driver = Driver(budget=999, batch=20, pages=99, speculate=4)
    for n in range(sequences):
        driver.add(str(n), [[2, 0, 1, 2, 0, 1, 2]], max_tokens=9)
    driver.step()
    assert max(map(len, driver.step().drafts.values()), default=0) == longest


def test_requests_are_admitted_by_priority_and_then_by_arrival():
    driver = Driver(batch=1)
    for name, priority in {"d": 5, "b": 0, "c": 0, "a": -2}.items():
        driver.add(name, [3], priority=priority)
    assert [new.request_id for _ in range(4) for new in driver.step().admitted] == list("abcd")


def test_an_urgent_request_passes_one_that_does_not_fit():
    driver = Driver(budget=99, pages=4)
    driver.add("running", [5], max_tokens=3)
    driver.add("too large", [12])
    driver.step()
    assert not driver.scheduler.may_admit
    driver.add("urgent", [3], priority=-1)
    assert driver.scheduler.may_admit
    assert [new.request_id for new in driver.step().admitted] == ["urgent"]


@pytest.mark.parametrize(("priority", "victim"), [(0, "younger"), (-1, "older")])
def test_the_least_urgent_request_is_preempted(priority, victim):
    driver = Driver(budget=99, pages=4)
    driver.add("older", [7], max_tokens=6)
    driver.step()
    driver.add("younger", [7], max_tokens=6, priority=priority)
    while not driver.counts.preemptions:
        driver.step()
    assert driver.scheduler.waiting.first.id == victim


@pytest.mark.parametrize("steps", [0, 2])
def test_an_id_that_is_in_progress_is_refused(steps):
    driver = Driver()
    driver.add("a", [5], max_tokens=8)
    for _ in range(steps):
        driver.step()
    with pytest.raises(RequestError, match="already in progress"):
        driver.add("a", [5], max_tokens=8)
    driver.run([1])
    assert not any(driver.scheduler.occupancy())


def test_a_default_length_that_was_worked_out_for_a_larger_replica_is_cut_to_this_ones():
    scheduler = make_scheduler()
    request = make_request("a", [5], max_tokens=scheduler.limits.max_total_tokens)
    with pytest.raises(ContextOverflow):
        scheduler.add(request, NoText())
    scheduler.add(replace(request, sampling=replace(request.sampling, clip_max_tokens=True)), NoText())
    assert scheduler.waiting.first.max_length == scheduler.limits.max_total_tokens
