"""One run: the same requests, to a fleet for each autoscaling config."""

import math
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
from ray.serve import autoscaling_policy
from ray.serve.config import AutoscalingConfig

from deployments.settings import Settings
from scripts.simulate_autoscaling.controller import Controller
from scripts.simulate_autoscaling.fleet import Fleets
from scripts.simulate_autoscaling.meters import Meters
from scripts.simulate_autoscaling.traffic import ARRIVAL, Array

DEFAULTS = Settings.model_validate({})


class Result(NamedTuple):
    within: float  # the share of requests whose first token met the target; a refused one did not
    gpu_hours: float  # loading and draining replicas included
    token_seconds: float  # between the later tokens, on average


def simulate(configs: Sequence[AutoscalingConfig], traffic: Iterable[Array], warm_up: int) -> list[Result]:
    """The configs share their bounds and their interval. Those with the load policy come first."""
    most, interval = configs[0].max_replicas, round(configs[0].metrics_interval_s)
    initial = math.ceil(0.3 * most)
    fleets = Fleets(len(configs), most, initial)
    controllers = [Controller(config, initial) for config in configs]
    meters = Meters(fleets, sum(not config.policy.is_default_policy_function() for config in configs))
    targets = np.full(len(configs), initial)
    arrived, (within, gpu_seconds) = 0, np.zeros((2, len(configs)))

    now = 0
    with mock.patch.object(autoscaling_policy, "time", SimpleNamespace(time=lambda: now + 1)):
        for now, requests in enumerate(traffic):
            routed = fleets.route(now, requests, most * DEFAULTS.batch_size)
            admitted = fleets.advance(now)
            meters.record(now + 1, routed, admitted)
            fleets.scale(now + 1, targets)  # scaling comes first, so a decision takes a second to act
            if now % interval == 0:
                serving = fleets.serving(now)
                running, counts = fleets.by_fleet(serving).tolist(), fleets.by_fleet(fleets.open * serving).tolist()
                for index, loads in enumerate(meters.read()):
                    targets[index] = controllers[index].decide(now + 1, int(running[index]), counts[index], loads)

            if now < warm_up:
                fleets.decoding_seconds[:] = fleets.decoded_tokens[:] = 0
                continue
            arrival = admitted.requests[ARRIVAL]
            met = (arrival >= warm_up) & (admitted.first_token_at - arrival <= DEFAULTS.target_first_token_seconds)
            arrived += requests.shape[1]
            within += np.bincount(admitted.replicas[met] // most, minlength=len(configs))
            gpu_seconds += fleets.by_fleet(np.isfinite(fleets.ready_at))
    token_seconds = fleets.by_fleet(fleets.decoding_seconds) / fleets.by_fleet(fleets.decoded_tokens)
    return list(map(Result._make, np.stack([within / arrived, gpu_seconds / 3600, token_seconds], axis=1).tolist()))
