"""Simulated replicas, a second at a time. Many fleets take the same requests side by side, so that a sweep is cheap.

A replica admits requests in order while its batch and KV cache have room, and computes their prompts in turn. It
decodes in the time that is left, and also once in each step of prefill. Nothing is preempted.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.types import Limits, Occupancy
from scripts.simulate_autoscaling.traffic import ANSWER, ARRIVAL, PROMPT, VISION, Array

Indices = NDArray[np.intp]

# Assumptions, not measurements.
PREFILL_SECONDS, VISION_SECONDS = 1 / 8000, 1 / 6000  # for each token
STEP_SECONDS, SECONDS_PER_REQUEST = 0.02, 0.00025  # a decode step, and what each running request adds to it
LOAD_SECONDS, NODE_SECONDS = 60.0, 60.0  # a replica's constructor, and the wait for a node before it
LIMITS = Limits(32767, 32768, max_batch_prefill_tokens=4096, max_batch_size=128, num_pages=512, page_size=256)


class Admitted(NamedTuple):
    replicas: Indices
    requests: Array
    first_token_at: Array


class Fleets:
    """Arrays over replicas are flat: fleet `f` owns the `most` entries from `f * most`."""

    def __init__(self, count: int, most: int, initial: int) -> None:
        self.count, self.most, self._size = count, most, count * most
        self.ready_at = np.tile(np.where(np.arange(most) < initial, 0.0, np.inf), count)  # infinite without a GPU
        self.draining = np.zeros(self._size, bool)
        self.open, self.running, self.pages = np.zeros((3, self._size))
        self.decoding_seconds, self.decoded_tokens = np.zeros((2, self._size))  # summed over requests
        self._prefill_until = np.zeros(self._size)
        self._steps = np.zeros(self._size)  # decode steps so far; each gives every running request a token
        self._waiting_on, self._waiting = np.zeros(0, np.intp), np.zeros((4, 0))
        self._running_on, self._last_step, self._pages_held = np.zeros(0, np.intp), np.zeros(0), np.zeros(0)

    @property
    def step_seconds(self) -> Array:
        return STEP_SECONDS + SECONDS_PER_REQUEST * self.running

    def serving(self, now: float) -> NDArray[np.bool_]:
        return (self.ready_at <= now) & ~self.draining

    def by_fleet(self, values: NDArray[np.generic]) -> Array:
        return values.reshape(self.count, self.most).sum(axis=1, dtype=float)

    def scale(self, now: float, targets: Indices) -> None:
        """As Serve does, stop the newest first. A draining replica keeps its GPU until its last request ends."""
        self.ready_at[self.draining & (self.open == 0)] = np.inf
        self.draining &= self.open > 0
        kept = np.isfinite(self.ready_at) & ~self.draining
        changes = targets - self.by_fleet(kept).astype(np.intp)
        for fleet in np.flatnonzero(changes):
            own, change = np.arange(fleet * self.most, (fleet + 1) * self.most), changes[fleet]
            if change > 0:
                self.ready_at[own[np.isinf(self.ready_at[own])][:change]] = now + NODE_SECONDS + LOAD_SECONDS
            else:
                own = own[kept[own]]
                self.draining[own[np.argsort(self.ready_at[own])[change:]]] = True

    def route(self, now: float, requests: Array, most_open: int) -> tuple[Indices, Array]:
        """Queue each request on the replica with the fewest open ones. Returns those not refused, and where."""
        taken = np.clip(most_open - self.by_fleet(self.open), 0, requests.shape[1])
        shares = fill_lowest(np.where(self.serving(now), self.open, np.inf).reshape(self.count, self.most), taken)
        shares = shares.ravel()
        replicas = np.repeat(np.arange(self._size), shares)
        # Spread each replica's turns over the second. Irrational strides make the offsets fair and distinct.
        offsets = (replicas % self.most * np.sqrt(2) + (now + 1) * np.pi) % 1
        turns = (_places(replicas) + offsets) / shares[replicas]
        replicas = replicas[np.argsort(replicas // self.most + turns)]
        requests = requests[:, _places(replicas // self.most)]
        self.open += shares
        waiting_on = np.concatenate([self._waiting_on, replicas])
        order = np.argsort(waiting_on, kind="stable")
        self._waiting_on, self._waiting = waiting_on[order], np.hstack([self._waiting, requests])[:, order]
        return replicas, requests

    def advance(self, now: float) -> Admitted:
        """Run the second from `now`."""
        on, requests, step = self._waiting_on, self._waiting, self.step_seconds
        chunks = requests[PROMPT] / LIMITS.max_batch_prefill_tokens
        seconds = requests[PROMPT] * PREFILL_SECONDS + requests[VISION] * VISION_SECONDS + chunks * step[on]
        # A request's mean size while it runs.
        pages = np.ceil((requests[PROMPT] + requests[ANSWER] / 2) / LIMITS.page_size)
        carried = np.maximum(self._prefill_until - now, 0)
        work = _running_sum(on, seconds)
        # A prompt ends after all the work up to it, plus any time before then in which the replica had no prompt.
        gaps = _running_max(on, np.maximum(requests[ARRIVAL] - now - carried[on] - (work - seconds), 0))
        ends = now + carried[on] + gaps + work
        admit = (
            (ends - seconds < now + 1)
            & (self.running[on] + _places(on) < LIMITS.max_batch_size)
            & (self.pages[on] + _running_sum(on, pages) <= LIMITS.num_pages)
        )
        self._waiting_on, self._waiting = on[~admit], requests[:, ~admit]
        on, requests, ends, pages = on[admit], requests[:, admit], ends[admit], pages[admit]

        last_step = self._steps[on] + gaps[admit] / step[on] + requests[ANSWER]
        np.maximum.at(self._prefill_until, on, ends)
        busy = carried + self._sum(on, seconds[admit]) - np.maximum(self._prefill_until - now - 1, 0)
        steps = (1 - busy) / step + self._sum(on, chunks[admit])
        self._steps += steps
        self.decoding_seconds += self.running
        self.decoded_tokens += self.running * steps
        self._admit_and_release(on, last_step, pages)
        return Admitted(on, requests, ends + 1.5 * step[on])  # half of the step in progress, plus its own step

    def occupancies(self, now: float, replicas: Indices) -> list[Occupancy]:
        on, waiting = self._waiting_on, self._waiting
        unfinished = np.maximum(self._prefill_until - now, 0) / PREFILL_SECONDS
        columns = [
            self.running,
            self.open - self.running,
            self._sum(on, waiting[PROMPT]) + unfinished,
            self._sum(on, waiting[VISION]),
            self.pages,
            self._sum(on, np.ceil(waiting[PROMPT] / LIMITS.page_size)),
        ]
        return [Occupancy(*row) for row in np.stack(columns, axis=1)[replicas].astype(int).tolist()]

    def _admit_and_release(self, on: Indices, last_step: Array, pages: Array) -> None:
        self.running += self._sum(on)
        self.pages += self._sum(on, pages)
        on, last_step = np.concatenate([self._running_on, on]), np.concatenate([self._last_step, last_step])
        pages = np.concatenate([self._pages_held, pages])
        stay = last_step > self._steps[on]
        ended = np.flatnonzero(~stay)
        counts = self._sum(on[ended])
        self.open -= counts
        self.running -= counts
        self.pages -= self._sum(on[ended], pages[ended])
        self._running_on, self._last_step, self._pages_held = on[stay], last_step[stay], pages[stay]

    def _sum(self, replicas: Indices, values: Array | None = None) -> Array:
        return np.bincount(replicas, values, self._size).astype(float, copy=False)


def fill_lowest(levels: Array, amounts: Array) -> Indices:
    """How many each column gets if a row's amount is dealt, one at a time, to whichever column is lowest."""
    spread = (np.sort(levels, axis=1).cumsum(axis=1) + amounts[:, None]) / np.arange(1, levels.shape[1] + 1)
    surface = np.floor(spread.min(axis=1, keepdims=True))
    shares, covered = np.maximum(surface - levels, 0), levels <= surface
    left = amounts - shares.sum(axis=1)
    return (shares + (covered & (covered.cumsum(axis=1) <= left[:, None]))).astype(np.intp)


# These three restart at each new value of `groups`, which is sorted.


def _places(groups: Indices) -> Indices:
    counts = np.bincount(groups)
    return np.arange(len(groups)) - (counts.cumsum() - counts)[groups]


def _running_sum(groups: Indices, values: Array) -> Array:
    totals = np.bincount(groups, values)
    return values.cumsum() - (totals.cumsum() - totals)[groups]


def _running_max(groups: Indices, fractions: Array) -> Array:
    return np.maximum.accumulate(fractions + groups) - groups
