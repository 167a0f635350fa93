"""The comparison: tune Ray's policy for each case on one seed, and judge both policies on others."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from deployments.cluster.policy import autoscaling_config
from deployments.settings import Settings
from scripts.simulate_autoscaling.run import Result, simulate
from scripts.simulate_autoscaling.traffic import arrivals

WARM_UP_SECONDS, SECONDS = 900, 7200
TUNING_SEED, SEEDS = 0, (1, 2, 3)  # the load policy's constants were chosen on the tuning seed too
LARGEST_SWEEP = 64  # replicas; a larger fleet borrows this one's best settings, and runs on one seed


class Setting(NamedTuple):
    """Fields of `AutoscalingConfig`."""

    target_ongoing_requests: float
    upscale_delay_s: float
    downscale_delay_s: float
    look_back_period_s: float
    upscaling_factor: float


GRID = list(map(Setting._make, itertools.product((5, 14, 40), (0, 30), (20, 60, 300), (10, 60), (0.1, 0.3, 1))))
FINER_TARGETS = (0.5, 0.65, 0.8, 1.25, 1.6)  # factors applied to the target of each of the grid's best settings


class Comparison(NamedTuple):
    shape: str
    most_replicas: int
    load: Result
    requests_default: Result
    requests: dict[Setting, Result]  # the frontier of Ray's policy

    @property
    def share_at_equal_hours(self) -> float:
        """Ray's share of timely requests at our GPU-hours, interpolated. NaN if none of its settings is that cheap."""
        shares, hours, _ = zip(*self.requests.values(), strict=True)
        return float(np.interp(self.load.gpu_hours, hours, shares, left=math.nan))

    @property
    def hours_at_equal_share(self) -> float:
        """Ray's GPU-hours at our share of timely requests, interpolated. NaN if none of its settings is that good."""
        shares, hours, _ = zip(*self.requests.values(), strict=True)
        return float(np.interp(self.load.within, shares, hours, right=math.nan))


def compare(cases: Iterable[tuple[str, int]]) -> Iterator[Comparison]:
    swept: dict[tuple[str, int], list[Setting]] = {}
    for shape, most in cases:
        sweep = shape, min(most, LARGEST_SWEEP)
        if sweep not in swept:
            swept[sweep] = _tune(*sweep)
        settings = swept[sweep]
        seeds = SEEDS if most <= LARGEST_SWEEP else SEEDS[:1]
        runs = [_run(shape, most, seed, settings, ("load", "requests")) for seed in seeds]
        load, default, *others = map(Result._make, np.mean(runs, axis=0).tolist())
        yield Comparison(shape, most, load, default, frontier(dict(zip(settings, others, strict=True))))


def frontier(results: dict[Setting, Result]) -> dict[Setting, Result]:
    """From the cheapest up, the settings that serve more requests in time than every cheaper one."""
    best, kept = -1.0, {}
    for setting, result in sorted(results.items(), key=lambda item: (item[1].gpu_hours, -item[1].within)):
        if result.within > best:
            best, kept[setting] = result.within, result
    return kept


def _tune(shape: str, most: int) -> list[Setting]:
    def best(settings: list[Setting]) -> dict[Setting, Result]:
        return frontier(dict(zip(settings, _run(shape, most, TUNING_SEED, settings), strict=True)))

    coarse = _spread(best(GRID), 10)
    finer = [
        setting._replace(target_ongoing_requests=setting.target_ongoing_requests * factor)
        for setting in coarse
        for factor in (1, *FINER_TARGETS)
    ]
    return _spread(best(finer), 14)


def _spread(results: dict[Setting, Result], count: int) -> list[Setting]:
    """Pick up to `count` settings, evenly spaced along the part of the frontier that anyone would run."""
    settings = [setting for setting, result in results.items() if result.within >= 0.9]
    return [settings[index] for index in np.unique(np.linspace(0, len(settings) - 1, count).round().astype(int))]


def _run(shape: str, most: int, seed: int, settings: Sequence[Setting], defaults: Sequence[str] = ()) -> list[Result]:
    """The results of the policies named in `defaults`, as the server sets them, and then those of `settings`."""
    configs = {
        name: autoscaling_config(Settings.model_validate({"max_replicas": most, "autoscaling_policy": name}))
        for name in ("load", "requests")
    }
    tuned = [configs["requests"].model_copy(update=setting._asdict()) for setting in settings]
    traffic = arrivals(shape, most, WARM_UP_SECONDS + SECONDS, seed)
    return simulate([configs[name] for name in defaults] + tuned, traffic, WARM_UP_SECONDS)
