"""How many model replicas to run. Ray pickles this module by value, and calls the policy in its controller."""

import math
from collections import deque
from typing import Any

from ray.serve.config import AutoscalingConfig, AutoscalingContext, AutoscalingPolicy

from deployments.settings import Settings
from engine.scheduling.load import Load

DECISION_SECONDS = 1.0  # Ray asks ten times as often
SMOOTHING_SECONDS = 10.0
TAIL = 2.0
LEAST_UTILISATION, MOST_UTILISATION = 0.3, 0.75
MOST_FILL = 0.8
MOST_GROWTH = 0.5
HOLD_STARTS = 3.0
LEAST_HOLD_SECONDS = 60.0
LONGEST_START_SECONDS = 600.0
REQUESTS_HOLD_SECONDS = 300.0


def autoscaling_config(settings: Settings) -> AutoscalingConfig:
    """For the model's deployment."""
    fewest, most = settings.replicas
    # One controller takes every replica's reports, so a larger fleet sends them less often.
    interval = min(max(2.0, most / 100), 10.0)
    delay = settings.scale_down_delay
    common: dict[str, Any] = {
        "min_replicas": fewest,
        "max_replicas": most,
        "metrics_interval_s": interval,
        "look_back_period_s": 5 * interval,
        "upscale_delay_s": 0,
    }
    if settings.autoscaling_policy == "requests":
        return AutoscalingConfig(
            **common,
            target_ongoing_requests=settings.target_ongoing_requests,
            downscale_delay_s=REQUESTS_HOLD_SECONDS if delay is None else delay,
        )
    arguments = {"target_seconds": settings.target_first_token_seconds, "hold_seconds": delay}
    policy = AutoscalingPolicy(policy_function=LoadPolicy, policy_kwargs=arguments)
    return AutoscalingConfig(**common, downscale_delay_s=0, policy=policy)


class LoadPolicy:
    """Runs the most replicas that the load has called for during the hold: up at once, and down slowly."""

    def __init__(self, target_seconds: float, hold_seconds: float | None) -> None:
        self._target_seconds, self._hold_seconds = target_seconds, hold_seconds
        self._decided_at = -math.inf
        self._decision = 0
        self._work, self._work_by_job, self._fill = _Average(), _Average(), _Average()
        self._recent, self._earlier = _Average(), _Average()
        self._start = _StartTimer()
        self._peak = _Peak()

    def __call__(self, context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
        now = context.current_time or 0.0
        if abs(now - self._decided_at) >= DECISION_SECONDS:
            self._decided_at, self._decision = now, self._decide(context, now)
        return self._decision, {}

    def _decide(self, context: AutoscalingContext, now: float) -> int:
        current = context.target_num_replicas
        self._start.observe(now, context.current_num_replicas, current)
        loads = _latest_loads(context)
        if not loads or not self._peak:
            self._peak.add(now, current)
        if not loads:
            return current
        start_seconds = min(max(self._start.seconds, *(load.load_seconds for load in loads)), LONGEST_START_SECONDS)
        hold = self._hold_seconds
        if hold is None:
            hold = max(HOLD_STARTS * start_seconds, LEAST_HOLD_SECONDS)
        self._peak.add(
            now, min(self._needed(loads, now, max(start_seconds, 10.0)), context.capacity_adjusted_max_replicas)
        )
        unused = len(loads) == context.current_num_replicas and all(load.idle_seconds > hold for load in loads)
        return max(self._peak.since(now - hold), 0 if unused else 1)

    def _needed(self, loads: list[Load], now: float, start_seconds: float) -> int:
        work = self._work.add(now, sum(load.work for load in loads), SMOOTHING_SECONDS)
        by_job = self._work_by_job.add(now, sum(load.work * load.job_seconds for load in loads), 60)
        fill = self._fill.add(now, sum(load.fill for load in loads), SMOOTHING_SECONDS)
        job_seconds = by_job / work if work else 0.0
        utilisation = self._target_seconds / (self._target_seconds + TAIL * job_seconds)
        utilisation = min(max(utilisation, LEAST_UTILISATION), MOST_UTILISATION)
        needed = max(work / utilisation, work + fill / MOST_FILL)
        needed += sum(min(load.backlog_seconds / start_seconds, 1.0) for load in loads)
        return math.ceil(min(needed, sum(load.requests for load in loads)))


def _latest_loads(context: AutoscalingContext) -> list[Load]:
    """Of the running replicas that have reported."""
    metrics = context.raw_metrics or {}
    columns = [metrics.get(name, {}) for name in Load._fields]
    rows = ([column.get(replica) for column in columns] for replica in context.running_replicas)
    return [Load(*[series[-1].value for series in row if series]) for row in rows if all(row)]


class _Average:
    def __init__(self) -> None:
        self.value, self._updated = 0.0, -math.inf

    def add(self, now: float, value: float, seconds: float) -> float:
        self.value = value + (self.value - value) * math.exp(-abs(now - self._updated) / seconds)
        self._updated = now
        return self.value


class _Peak:
    def __init__(self) -> None:
        self._counts: deque[tuple[float, int]] = deque()

    def __bool__(self) -> bool:
        return bool(self._counts)

    def add(self, now: float, count: int) -> None:
        while self._counts and self._counts[-1][1] <= count:
            self._counts.pop()
        self._counts.append((now, count))

    def since(self, start: float) -> int:
        while self._counts[0][0] < start:
            self._counts.popleft()
        return self._counts[0][1]


class _StartTimer:
    def __init__(self) -> None:
        self.seconds = 0.0
        self._order: tuple[float, int] | None = None

    def observe(self, now: float, running: int, target: int) -> None:
        if self._order:
            since, count = self._order
            if running >= count:
                self.seconds = now - since
            if running >= count or target < count:
                self._order = None
        elif target > running:
            self._order = now, target
