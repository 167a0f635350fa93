"""Continuous batching: which tokens of which sequences the next step computes."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from engine.errors import RequestError
from engine.scheduling.adapters import AdapterSlots
from engine.scheduling.images import ImageCache
from engine.scheduling.pages import PagePool
from engine.scheduling.sequence import DetokenizerLike, Sequence
from engine.scheduling.states import StatePool
from engine.scheduling.waiting import RequestQueue, Work
from engine.scheduling.writer import PlanWriter
from engine.types import (
    SPECULATIVE_ROWS,
    AdapterLoad,
    Limits,
    NewRequest,
    Occupancy,
    Output,
    Request,
    StepPlan,
    StepResult,
)


@dataclass
class Counts:
    """Totals since the start."""

    generated_tokens: int = 0
    cached_tokens: int = 0  # prompt tokens that came from the prefix cache
    image_hits: int = 0
    image_misses: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0


class _InFlight(NamedTuple):
    plan: StepPlan
    alone: bool  # whether its request must have the shards to itself
    ended: set[str]  # requests that ended after it was planned, whose ids may since have been reused


class Scheduler:
    """Call `plan`, run the plan on every shard, then call `finish_step`. `add` and `cancel` may come at any time.

    While a step is in flight, `plan_ahead` may return the step after it (asynchronous scheduling).

    Sequences are admitted in order of priority, and then of arrival. They are served in order of admission, and
    planning stops at the first one that a budget cuts short. So only the most recently admitted sequence can have more
    than one token left to compute, and only it can be partway through an image.

    Shards run plans in order. So the next plan may reuse any page, state or image that a plan in flight still uses,
    and a page can enter the prefix cache as soon as a plan computes it.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = PagePool(limits.num_pages, limits.page_size)
        self.states = StatePool(limits.num_states, limits.page_size)
        self.images = ImageCache(limits.max_cached_image_tokens, limits.max_batch_prefill_tokens)
        self.adapters = AdapterSlots(limits.lora_slots)
        self.waiting = RequestQueue(limits.page_size)
        self.running: dict[str, Sequence] = {}  # oldest first
        self.counts = Counts()
        self._free_indices = list(reversed(range(limits.max_batch_size)))
        self._released: list[str] = []  # released requests that the shards have not been told about
        self._lost_images: list[str] = []  # the same for images that they must free
        self._in_flight: deque[_InFlight] = deque()
        self._no_room = False  # whether the first waiting sequence is known not to fit

    def __contains__(self, request_id: str) -> bool:
        return request_id in self.running or request_id in self.waiting or request_id in self.adapters.held

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self.running or self._released)

    @property
    def preemptions(self) -> int:
        return self.counts.preemptions

    def occupancy(self) -> Occupancy:
        prefilling = (s for s in self.running.values() if s.num_tokens - s.num_computed_tokens > 1)
        behind = [self._work(s, s.num_computed_tokens) for s in prefilling]
        return Occupancy(
            running=len(self.running),
            waiting=len(self.waiting) + len(self.adapters.held),
            prefill_tokens=self.waiting.tokens + sum(work.tokens for work in behind),
            vision_tokens=self.waiting.image_tokens + sum(sum(work.images.values()) for work in behind),
            pages_used=self.limits.num_pages - self.pool.num_free,
            pages_wanted=self.waiting.pages,
            states_used=self.states.num_used,
            snapshots=self.states.num_snapshots,
        )

    def add(self, request: Request, detokenizer: DetokenizerLike) -> Work:
        """Queue a request. Returns the work that it will need, if the caches stay as they are."""
        if request.id in self:
            raise RequestError(f"A request with the id {request.id!r} is already in progress.")
        params, prompt_length = request.sampling, len(request.token_ids)
        if params.clip_max_tokens:
            room = max(self.limits.max_total_tokens - prompt_length, len(request.output_ids) + 1)
            if params.max_tokens > room:
                request = replace(request, sampling=replace(params, max_tokens=room))
        self.limits.check(prompt_length, request.sampling.max_tokens)
        sequence = Sequence(request, detokenizer, self.limits.page_size, self.limits.task)
        if not request.stored_adapter:
            return self._enqueue(sequence)
        self.adapters.hold(sequence)
        return self._work_left(sequence)

    def place_adapters(self) -> list[AdapterLoad]:
        """Queue the held requests whose adapters have slots. Call it after each `add`, `cancel` and `finish_step`.

        Returns the adapters that the shards must read. Report each to `adapter_loaded`, or to `adapters.failed`.
        """
        if not self.adapters.held:
            return []
        passed, loads = self.adapters.place(self._adapters_in_use)
        for sequence in passed:
            self._enqueue(sequence)
        return loads

    def adapter_loaded(self, load: AdapterLoad) -> None:
        for sequence in self.adapters.loaded(load):
            self._enqueue(sequence)

    def _adapters_in_use(self) -> set[str | None]:
        """A plan in flight counts even if its request has left, as the shards may still install its adapter."""
        admitted = {new.adapter for step in self._in_flight for new in step.plan.admitted}
        return admitted | {sequence.request.adapter for sequence in (*self.running.values(), *self.waiting)}

    def cancel(self, request_id: str) -> None:
        """Drop a request and all that it holds. Does nothing if it has ended."""
        self.waiting.discard(request_id)
        self.adapters.held.pop(request_id, None)
        self._no_room = False
        if request_id in self.running:
            self._release(request_id)

    @property
    def may_admit(self) -> bool:
        return bool(self.waiting) and not self._no_room

    def plan(self) -> StepPlan:
        """Plan the next step. Every earlier step must have been finished."""
        self._grow_or_preempt()
        return self._issue(self._write())

    def plan_ahead(self) -> StepPlan | None:
        """Plan the step after the one in flight, or return None if that needs the tokens being sampled.

        The shards fill in those tokens as inputs. Drafting needs the newest token on the host, and saves more time than
        planning ahead does, so it takes precedence. Preemption also waits for the newest token.
        """
        if (
            len(self._in_flight) != 1
            or self._in_flight[0].alone
            or self._in_flight[0].plan.drafts
            or self._draft_room()
        ):
            return None
        if self.may_admit and self.waiting.first.alone:
            return None
        size = self.limits.page_size
        pending = (s for s in self.running.values() if s.pending)
        growing = (s for s in pending if len(s.pages) * size <= s.num_tokens < s.max_length - 1)
        if not all(self.pool.grow(sequence.pages, sequence.num_tokens + 1) for sequence in growing):
            return None
        plan = self._write(ahead=True)
        return self._issue(plan) if len(plan.chunks) else None

    def finish_step(self, result: StepResult) -> list[tuple[str, Output]]:
        """Record the oldest step's tokens, and return them with their request ids. Cancelled ones are left out."""
        plan, _, ended = self._in_flight.popleft()
        drafts, outputs, size = plan.drafts, [], self.limits.page_size
        pooled = self._read(plan, result, ended) if plan.readouts else []
        for request_id, token_ids in result.token_ids.items():
            if request_id in ended:
                continue
            sequence = self.running[request_id]
            if request_id in drafts:
                self._settle_draft(sequence, len(drafts[request_id]), accepted=len(token_ids) - 1)
            sequence.proposed = result.drafts.get(request_id, []) if result.drafts else []
            logprobs = iter(result.logprobs[request_id]) if request_id in result.logprobs else None
            for token_id in token_ids:
                if token_id is None:
                    output = Output(None, result.problems.get(request_id, ""), None, (), "error")
                else:
                    output = sequence.append(token_id, next(logprobs) if logprobs else None)
                outputs.append((request_id, output))
                if output.finish_reason:
                    break
            # Leave out the newest token: its slot is still empty, or holds a rejected draft.
            if sequence.num_tokens > (sequence.num_cached_pages + 1) * size:
                self._cache_full_pages(sequence, sequence.num_tokens - 1)
            if output.finish_reason:
                self._release(request_id)
        self.counts.generated_tokens += len(outputs)
        return outputs + pooled

    def _read(self, plan: StepPlan, result: StepResult, ended: set[str]) -> list[tuple[str, Output]]:
        """Record the step's readouts. A pooling model's request ends with its last one."""
        assert result.readouts
        outputs = []
        for request_id, length in ((each.request_id, each.length) for each in plan.readouts):
            if request_id in ended:
                continue
            if output := self.running[request_id].add_readout(result.readouts[request_id], length):
                outputs.append((request_id, output))
                self._release(request_id)
        return outputs

    def abandon_steps(self) -> None:
        """Recover from a step that may have run only in part: drop the caches and recompute every sequence."""
        for plan, _, _ in self._in_flight:
            self._released += plan.released
            self._lost_images += plan.free_images
        self._in_flight.clear()
        self._lost_images += self.images.clear()
        self.pool.reset_prefix_cache()
        self.states.reset_prefix_cache()
        for request_id in reversed(list(self.running)):
            self._enqueue(self._release(request_id), in_front=True)

    def _write(self, ahead: bool = False) -> StepPlan:
        writer, budget, draft_room = PlanWriter(), self.limits.max_batch_prefill_tokens, self._draft_room()
        for sequence in self._in_turn(writer.plan, ahead):
            gap = sequence.num_tokens - sequence.num_computed_tokens
            if not gap:  # the step in flight samples its next token
                if sequence.num_tokens + 1 < sequence.max_length:
                    writer.pending_token(sequence)
                continue
            # A single token is not charged to the prefill budget, so the budget never limits how many decode.
            if gap == 1 and sequence.output_ids:
                writer.next_token(sequence, sequence.output_ids[-1])
                if draft_room:
                    self._speculate(writer, sequence, draft_room)
                continue
            if length := self._take_images(sequence, 1 if gap == 1 else min(gap, budget)):
                end = sequence.num_computed_tokens + length
                writer.chunk(sequence, length, self.states.snapshots_until(sequence, end))
                self._cache_full_pages(sequence, end)
            if length < gap:
                break
            if draft_room:
                self._ask_the_head(writer, sequence, draft_room, drafted=0)
            budget -= 0 if gap == 1 else length
        writer.limit_drafts(self._draft_room())  # admissions may have made the next step's batch larger
        return writer.finish()

    def _issue(self, plan: StepPlan) -> StepPlan:
        freed, plan.encode_images = self.images.end_step()
        plan.free_images, self._lost_images = self._lost_images + freed, []
        plan.released, self._released = self._released, []
        self.states.end_step(self.running.values())
        alone = bool(self.running) and next(reversed(self.running.values())).alone
        self._in_flight.append(_InFlight(plan, alone, set()))
        return plan

    def _in_turn(self, plan: StepPlan, ahead: bool) -> Iterator[Sequence]:
        """Yield the running sequences, and then waiting ones, admitting each only when the caller asks for it."""
        running = list(self.running.values())
        if running and running[-1].alone:
            yield running[-1]
            return
        caught_up = not running or running[-1].num_computed_tokens >= running[-1].prompt_length  # its images are done
        if caught_up and not ahead and (sequence := self._admit(plan, alone=True)):
            yield sequence
            return
        yield from running
        while sequence := self._admit(plan, alone=False):
            yield sequence

    def _admit(self, plan: StepPlan, alone: bool) -> Sequence | None:
        """Admit the first waiting sequence, if its `alone` flag matches and there is room for it."""
        if not self.waiting or (sequence := self.waiting.first).alone != alone:
            return None
        found, cached = self._find_prefix(sequence) if self._free_indices else ([], 0)
        if not self.states.may_start(sequence, len(found)):
            return None
        # Allocate pages only for the tokens that exist. Pages for the answer are allocated as it grows.
        pages = self.pool.take(found, sequence.num_tokens) if self._free_indices else None
        self._no_room = pages is None
        if pages is None:
            return None
        self.waiting.discard(sequence.id)
        self.running[sequence.id] = sequence
        first_time = sequence.cached_tokens is None
        sequence.start(self._free_indices.pop(), pages, len(found))
        self.states.start(sequence, len(found), cached, self.limits.prefix_caching)
        if first_time:
            sequence.cached_tokens = min(sequence.num_computed_tokens, sequence.prompt_length)
            self.counts.cached_tokens += sequence.cached_tokens
        request = sequence.request
        self.counts.image_hits += sum(span.end <= sequence.num_computed_tokens for span in request.spans)
        answer, index = sequence.output_ids[:], sequence.request_index
        new = NewRequest(sequence.id, request.sampling, request.token_ids, answer, index, request.adapter)
        plan.admitted.append(new)
        return sequence

    def _enqueue(self, sequence: Sequence, in_front: bool = False) -> Work:
        work = self._work_left(sequence)
        self.waiting.add(sequence, work, in_front)
        self._no_room &= self.waiting.first is not sequence
        return work

    def _work_left(self, sequence: Sequence) -> Work:
        return self._work(sequence, len(self._find_prefix(sequence)[0]) * self.limits.page_size)

    def _work(self, sequence: Sequence, done: int) -> Work:
        images = (span.image for span in sequence.spans_between(done, sequence.num_tokens))
        return Work(sequence.num_tokens - done, {i.key: i.num_tokens for i in images if i.key not in self.images})

    def _find_prefix(self, sequence: Sequence) -> tuple[list[int], int]:
        """Returns the pages that it can start after, and the number of cached pages, which may go past a snapshot.

        The last token is always recomputed for its logits. Its page is left out, as shared ones are read-only.
        So are the tokens whose hidden states have yet to be read.
        """
        if not self.limits.prefix_caching:
            return [], 0
        reusable = sequence.unread.start if sequence.unread else sequence.num_tokens - 1
        cached = self.pool.find(map(sequence.page_key, range(reusable // self.limits.page_size)))
        return cached[: self.states.usable_pages(sequence, len(cached))], len(cached)

    def _cache_full_pages(self, sequence: Sequence, tokens: int) -> None:
        full = tokens // self.limits.page_size
        if self.limits.prefix_caching:
            for index in range(sequence.num_cached_pages, full):
                self.pool.cache_page(sequence.pages[index], sequence.page_key(index))
        sequence.num_cached_pages = full

    def _take_images(self, sequence: Sequence, length: int) -> int:
        """Schedule the images in the next `length` tokens. Returns a shorter length if an image must wait."""
        done = sequence.num_computed_tokens
        for start, image in sequence.spans_between(done, done + length) if length else ():
            held = image.key in self.images
            if not self.images.use(image):
                return max(0, start - done)
            if not held:
                self.counts.image_misses += 1
            elif start >= done or done == sequence.started_at:  # count a hit once, not for each chunk of the image
                self.counts.image_hits += 1
        return length

    def _draft_room(self) -> int:
        """The longest draft allowed. Extra rows are nearly free only while a step is bound by memory bandwidth."""
        return min(self.limits.speculate, max(0, SPECULATIVE_ROWS // max(1, len(self.running)) - 1))

    def _speculate(self, writer: PlanWriter, sequence: Sequence, room: int) -> None:
        most, draft, drafted = min(room, sequence.max_length - sequence.num_tokens - 1), [], 0
        just_admitted = sequence.num_computed_tokens == sequence.started_at + 1  # so `room` did not count it
        if most > 0 and not just_admitted and sequence.may_speculate:
            mtp = self.limits.mtp_head
            draft = sequence.proposed[:most] if mtp else sequence.drafter.propose(sequence.output_ids, most)
        if draft and self.pool.grow(sequence.pages, sequence.num_tokens + len(draft)):
            # Drafts come before admission in every step, so they must leave a state for the next request.
            drafted = self.states.for_draft(sequence, len(draft), spare=int(bool(self.waiting)))
        if drafted:
            writer.draft(sequence, draft[:drafted])
        self._ask_the_head(writer, sequence, room, drafted)

    def _ask_the_head(self, writer: PlanWriter, sequence: Sequence, room: int, drafted: int) -> None:
        """Have the MTP head draft after this step. It writes to the slots of the tokens that it drafts from."""
        reach = sequence.num_tokens + drafted + room - 1
        wanted = self.limits.mtp_head and sequence.may_speculate and sequence.num_tokens + 2 < sequence.max_length
        if wanted and reach <= self.limits.max_total_tokens and self.pool.grow(sequence.pages, reach):
            writer.ask_for_draft(sequence, room)

    def _settle_draft(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        sequence.num_computed_tokens += accepted
        self.states.settle_draft(sequence, accepted)
        if not self.limits.mtp_head:
            sequence.drafter.record(drafted, accepted)
        self.counts.drafted_tokens += drafted
        self.counts.accepted_tokens += accepted

    def _grow_or_preempt(self) -> None:
        """Give each running sequence a slot for its newest token. Preempt the newest of the lowest priority."""
        size = self.limits.page_size
        for sequence in [s for s in self.running.values() if s.num_tokens > len(s.pages) * size]:
            while sequence.id in self.running and not self.pool.grow(sequence.pages, sequence.num_tokens):
                victim = max(reversed(self.running.values()), key=lambda running: running.request.priority)
                self._enqueue(self._release(victim.id), in_front=True)
                self.counts.preemptions += 1

    def _release(self, request_id: str) -> Sequence:
        sequence = self.running.pop(request_id)
        self.pool.release(sequence.pages)
        self.states.release(sequence)
        self._free_indices.append(sequence.request_index)
        self._released.append(request_id)
        for step in self._in_flight:
            step.ended.add(request_id)
        self._no_room = False
        return sequence
