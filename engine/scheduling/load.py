"""Measures a replica's load for the autoscaler, in seconds of work at the replica's own measured speed."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from engine.types import Limits, Occupancy

RATE_SECONDS = 10.0  # the time constant of every rate
COST_STEPS = 50  # roughly how many of the latest steps a cost is averaged over
STANDING_FILL = 1.5  # a queue that has stopped growing still counts towards `fill`, up to this value


class Load(NamedTuple):
    """One replica's report. `work`, `fill` and `requests` can be summed over replicas, whatever their age."""

    backlog_seconds: float  # time needed for the prompts and images that are waiting now
    work: float  # seconds of prefill and vision that arrive each second; above 1 in an overload
    job_seconds: float  # a request's mean prefill and vision time, with each request weighted by that time
    fill: float  # the share of the batch or the KV pages that decoding would need if no prefill delayed it
    requests: float  # running or waiting
    idle_seconds: float  # since the last arrival or step
    load_seconds: float  # how long the replica took to start


class LoadMeter:
    """Counts arrivals in tokens and converts to seconds on reading, so those before the first step count too."""

    def __init__(self, limits: Limits, load_seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._limits, self._load_seconds, self._clock = limits, load_seconds, clock
        self._decode, self._prefill, self._vision = _Cost(), _Cost(), _Cost()
        self._updated = clock()
        # Sums that decay with time, as of `_updated`.
        self._prompt = self._image = 0.0  # tokens that arrived
        self._prompt_squared = self._prompt_by_image = self._image_squared = 0.0
        self._computed = self._busy_seconds = 0.0  # prompt tokens, and the time that they and their images took

    def arrived(self, prompt_tokens: int, vision_tokens: int) -> None:
        self._decay()
        self._prompt += prompt_tokens
        self._image += vision_tokens
        self._prompt_squared += prompt_tokens * prompt_tokens
        self._prompt_by_image += prompt_tokens * vision_tokens
        self._image_squared += vision_tokens * vision_tokens

    def stepped(self, seconds: float, vision_seconds: float, prefill_tokens: int, vision_tokens: int) -> None:
        """`seconds` is the whole step. `prefill_tokens` is 0 if it only decoded."""
        self._decay()
        if vision_tokens:
            self._vision.add(vision_seconds, vision_tokens)
        if not prefill_tokens:
            self._decode.add(seconds - vision_seconds, 1)
            return
        # The decodes would have run anyway. Charging the whole step to a short prompt would overprice its tokens.
        prefill_seconds = max(0.0, seconds - vision_seconds - self._decode.seconds)
        self._prefill.add(prefill_seconds, prefill_tokens)
        self._computed += prefill_tokens
        self._busy_seconds += prefill_seconds + vision_seconds

    def read(self, occupancy: Occupancy) -> Load:
        idle_seconds = self._clock() - self._updated
        per_second = math.exp(-idle_seconds / RATE_SECONDS) / RATE_SECONDS
        prefill, vision = self._prefill.seconds, self._vision.seconds
        offered = prefill * self._prompt + vision * self._image
        squares = (
            prefill**2 * self._prompt_squared
            + 2 * prefill * vision * self._prompt_by_image
            + vision**2 * self._image_squared
        )
        return Load(
            backlog_seconds=prefill * occupancy.prefill_tokens + vision * occupancy.vision_tokens,
            work=offered * per_second,
            job_seconds=squares / offered if offered else 0.0,
            fill=self._fill(occupancy) * max(0.0, 1 - self._busy_seconds * per_second),
            requests=float(occupancy.running + occupancy.waiting),
            idle_seconds=idle_seconds,
            load_seconds=self._load_seconds,
        )

    def _fill(self, occupancy: Occupancy) -> float:
        batch_size, pages = self._limits.max_batch_size, self._limits.num_pages
        held = max(occupancy.running / batch_size, occupancy.pages_used / pages)
        asked = max(
            (occupancy.running + occupancy.waiting) / batch_size,
            (occupancy.pages_used + occupancy.pages_wanted) / pages,
        )
        # A queue keeps growing for as long as an overload lasts, so its length overstates the capacity needed. The
        # ratio of arriving to computed prompt tokens does not grow, so it caps the estimate.
        overload = self._prompt / max(self._computed, 1.0)
        return min(asked, max(held * overload, STANDING_FILL))

    def _decay(self) -> None:
        now = self._clock()
        kept = math.exp((self._updated - now) / RATE_SECONDS)
        self._updated = now
        self._prompt *= kept
        self._image *= kept
        self._prompt_squared *= kept
        self._prompt_by_image *= kept
        self._image_squared *= kept
        self._computed *= kept
        self._busy_seconds *= kept


class _Cost:
    """A moving average of seconds per unit. It decays by step and not by time, since idling changes no cost."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._units = 0.0

    def add(self, seconds: float, units: int) -> None:
        self._units = self._units * (1 - 1 / COST_STEPS) + units
        self.seconds += (seconds - self.seconds * units) / self._units
