"""How many model replicas to run. Ray pickles this module by value, and calls the policy in its controller."""

import math
import operator
from collections import deque
from typing import Any

from ray.serve.config import AutoscalingConfig, AutoscalingContext, AutoscalingPolicy

from deployments.settings import Settings

DECISION_SECONDS = 1.0  # Ray asks ten times as often
SMOOTHING_SECONDS = 10.0
JOB_SECONDS = 120.0  # a few large prompts decide the mean size, so that is averaged over a longer time

# These leave room for the load to grow while a replica starts. `scripts.simulate_autoscaling` chose them.
MOST_UTILISATION = 0.7
MOST_FILL = 0.4  # this is more than 40% of the throughput, since a smaller batch takes faster steps
SPARE = 0.5  # this is multiplied by the square root of the need, as random fluctuations grow with that

TAIL = 2.5  # how many mean waits must fit into the target
LEAST_UTILISATION = 0.25  # more replicas cannot rescue a target that is too near a prompt's own time

HOLD_STARTS = 2.0  # stopping a replica too soon wastes one start-up of GPU time, and makes requests wait for another
SHORTEST_HOLD_SECONDS = 60.0
START_SECONDS = 10.0, 600.0  # a start that took longer than this waited for quota, and says little about the next

Columns = dict[str, list[float]]  # each field of `engine.scheduling.load.Load`, over the replicas that have reported


def autoscaling_config(settings: Settings, initial: int | None = None) -> AutoscalingConfig:
    """Returns the autoscaling config of the model's deployment, which starts with `initial` replicas."""
    fewest, most = settings.replicas
    # One controller takes every replica's reports, so a larger fleet sends them less often.
    interval = min(max(2, most // 100), 10)
    delay = settings.scale_down_delay
    common: dict[str, Any] = {
        "min_replicas": fewest,
        "max_replicas": most,
        "initial_replicas": initial,
        "metrics_interval_s": interval,
        "look_back_period_s": 5 * interval,
        "upscale_delay_s": 0,
    }
    if settings.autoscaling_policy == "requests":
        return AutoscalingConfig(
            **common,
            target_ongoing_requests=settings.target_ongoing_requests,
            upscaling_factor=0.3,  # the count swells with the queue while replicas load, and a full step overshoots
            downscale_delay_s=300 if delay is None else delay,
        )
    arguments = {"target_seconds": settings.target_first_token_seconds, "hold_seconds": delay, "initial": initial or 0}
    policy = AutoscalingPolicy(policy_function=LoadPolicy, policy_kwargs=arguments)
    # The policy has its own delay. After Ray's delay, the count would drop to whatever was wanted in that instant.
    return AutoscalingConfig(**common, downscale_delay_s=0, policy=policy)


class LoadPolicy:
    """Runs the most replicas that the load has called for during the hold: up at once, and down slowly.

    It ignores Serve's count of requests, which includes health probes. Ray's wrapper starts the first replica.
    """

    def __init__(self, target_seconds: float, hold_seconds: float | None, initial: int = 0) -> None:
        self._hold_seconds, self._initial = hold_seconds, initial
        self._demand = _Demand(target_seconds)
        self._start = _StartTimer()
        self._peak = _Peak()
        self._decided_at, self._decision = -math.inf, 0

    def __call__(self, context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
        now = context.current_time or 0.0
        if abs(now - self._decided_at) >= DECISION_SECONDS:  # Ray's clock can be set back
            self._decided_at, self._decision = now, self._decide(context, now)
        return self._decision, {}

    def _decide(self, context: AutoscalingContext, now: float) -> int:
        running, target = context.current_num_replicas, context.target_num_replicas
        self._start.observe(now, running, target)
        loads = _latest(context)
        reported = len(loads.get("work", ()))
        if running >= min(self._initial, target):
            self._initial = 0
        if not reported or self._peak.empty or self._initial:
            # Neither silence nor a restart of the controller is a reason to stop a replica. Nor is the lack of
            # traffic in a new cluster, which gets none until all its initial replicas are up.
            self._peak.add(now, target)
        if not reported:
            return target

        shortest, longest = START_SECONDS
        start_seconds = min(max(shortest, self._start.seconds, *loads["load_seconds"]), longest)
        hold = self._hold_seconds
        if hold is None:
            hold = max(HOLD_STARTS * start_seconds, SHORTEST_HOLD_SECONDS)
        # A request runs on one replica. A few clients that ask without pause keep that many busy, and need no more.
        requests = sum(loads["requests"])
        self._peak.add(now, math.ceil(min(self._demand.replicas(loads, now, start_seconds), requests)))
        unused = reported == running and not requests and min(loads["idle_seconds"]) >= hold
        return max(self._peak.since(now - hold), 0 if unused else 1)


def _latest(context: AutoscalingContext) -> Columns:
    metrics = context.raw_metrics or {}
    return {name: [series[-1].value for series in replicas.values() if series] for name, replicas in metrics.items()}


class _Demand:
    """Estimates how many replicas the reported load needs.

    Extrapolating its trend did no better than this fixed headroom.
    """

    def __init__(self, target_seconds: float) -> None:
        self._target_seconds = target_seconds
        self._work, self._fill = _Average(SMOOTHING_SECONDS), _Average(SMOOTHING_SECONDS)
        self._job_weight, self._weighted_job = _Average(JOB_SECONDS), _Average(JOB_SECONDS)

    def replicas(self, loads: Columns, now: float, start_seconds: float) -> float:
        work, fill = self._work.add(now, sum(loads["work"])), self._fill.add(now, sum(loads["fill"]))
        for_first_tokens = work / self._utilisation(loads, now)
        # Decoding has only the time that prefill leaves, so the two needs add up.
        for_answers = work / MOST_UTILISATION + fill / MOST_FILL
        needed = max(for_first_tokens, for_answers)
        # A queue cannot move to another replica. However long it is, it costs only the replica that it keeps busy.
        blocked = sum(min(seconds / start_seconds, 1.0) for seconds in loads["backlog_seconds"])
        return needed + SPARE * math.sqrt(needed) + blocked

    def _utilisation(self, loads: Columns, now: float) -> float:
        """Prompts queue for one server, where the mean wait is `job / 2 * u / (1 - u)` (Pollaczek and Khinchine)."""
        weight = self._job_weight.add(now, sum(loads["work"]))
        weighted = self._weighted_job.add(now, sum(map(operator.mul, loads["work"], loads["job_seconds"])))
        job_seconds = weighted / weight if weight else 0.0
        mean_wait = max(self._target_seconds - job_seconds, 0.0) / TAIL
        return max(mean_wait / (mean_wait + job_seconds / 2), LEAST_UTILISATION)


class _Average:
    """An exponential moving average, which starts at its first value."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._value, self._updated = seconds, 0.0, -math.inf

    def add(self, now: float, value: float) -> float:
        self._value = value + (self._value - value) * math.exp(-abs(now - self._updated) / self._seconds)
        self._updated = now
        return self._value


class _Peak:
    """The largest count in a sliding window."""

    def __init__(self) -> None:
        self._counts: deque[tuple[float, int]] = deque()  # times rise and counts fall

    @property
    def empty(self) -> bool:
        return not self._counts

    def add(self, now: float, count: int) -> None:
        while self._counts and self._counts[-1][1] <= count:
            self._counts.pop()
        self._counts.append((now, count))

    def since(self, start: float) -> int:
        while self._counts[0][0] < start:
            self._counts.popleft()
        return self._counts[0][1]


class _StartTimer:
    """How long the latest scale-up took. Unlike a replica's own figure, this includes the wait for a node."""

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
