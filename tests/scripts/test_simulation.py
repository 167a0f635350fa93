import math

import numpy as np
import pytest

from deployments.cluster.policy import autoscaling_config
from deployments.settings import Settings
from scripts.simulate_autoscaling import fleet
from scripts.simulate_autoscaling.fleet import Fleets, fill_lowest
from scripts.simulate_autoscaling.run import Result, simulate
from scripts.simulate_autoscaling.study import GRID, Comparison, frontier
from scripts.simulate_autoscaling.traffic import ARRIVAL, SHAPES, arrivals

pytestmark = pytest.mark.filterwarnings("ignore:The `metrics_interval_s` field")


def config(policy, **settings):
    return autoscaling_config(Settings(max_replicas=16, autoscaling_policy=policy, **settings))


def requests(times, prompt, answer):
    return np.stack(np.broadcast_arrays(times, prompt, 0.0, answer)).astype(float)


def test_routing_equals_dealing_one_request_at_a_time():
    rng = np.random.default_rng(0)
    levels, amounts = rng.integers(0, 9, (50, 6)).astype(float), rng.integers(0, 30, 50)
    levels[:, 1:][rng.random((50, 5)) < 0.3] = np.inf
    dealt = np.zeros_like(levels)
    for row, amount in enumerate(amounts):
        for _ in range(amount):
            dealt[row, np.argmin(levels[row] + dealt[row])] += 1
    assert (fill_lowest(levels, amounts.astype(float)) == dealt).all()


def test_first_tokens_equal_those_of_a_plain_queue(monkeypatch):
    monkeypatch.setattr(fleet, "SECONDS_PER_REQUEST", 0.0)
    rng = np.random.default_rng(0)
    times, prompts = np.sort(rng.uniform(0, 40, 100)), rng.integers(100, 6000, 100)
    free, expected = 0.0, []
    for time, prompt in zip(times, prompts, strict=True):
        free = max(free, time) + prompt * (fleet.PREFILL_SECONDS + fleet.STEP_SECONDS / 4096)
        expected.append(free + 1.5 * fleet.STEP_SECONDS)

    fleets, all_requests, got = Fleets(1, 1, 1), requests(times, prompts, 5), []
    for now in range(60):
        fleets.route(now, all_requests[:, all_requests[ARRIVAL] // 1 == now], 1000)
        got += fleets.advance(now).first_token_at.tolist()
    assert got == pytest.approx(expected)
    assert fleets.open == fleets.running == fleets.pages == 0


@pytest.mark.parametrize(("prompt", "answer", "fit"), [(1, 1000, 128), (1, 20_000, 12)])
def test_batch_size_and_pages_limit_a_batch_and_the_server_refuses_the_rest(prompt, answer, fit):
    fleets = Fleets(1, 1, 1)
    fleets.route(0, requests(np.zeros(300), prompt, answer), 200)
    fleets.advance(0)
    assert (fleets.running, fleets.open) == (fit, 200)


def test_a_replica_serves_only_once_started_and_holds_its_gpu_until_drained():
    fleets = Fleets(1, 2, 1)
    fleets.scale(0, np.array([2]))
    assert [fleets.serving(now).sum() for now in (119, 120)] == [1, 2]
    fleets.route(120, requests([120, 120], 10, 200), 1000)  # a little over four seconds each
    gpus = []
    for now in range(120, 126):
        fleets.advance(now)
        fleets.scale(now + 1, np.array([1]))
        gpus.append(np.isfinite(fleets.ready_at).sum())
        assert fleets.serving(now + 1).tolist() == [True, False]
    assert gpus == [2, 2, 2, 2, 1, 1]


def test_a_seed_gives_the_same_result_alone_and_beside_other_fleets():
    configs = [config("load"), config("requests", scale_down_delay=10)]
    together = simulate(configs, arrivals("mixed", 16, 150, seed=1), warm_up=10)
    alone = [simulate([one], arrivals("mixed", 16, 150, seed=1), warm_up=10)[0] for one in configs]
    np.testing.assert_allclose(together, alone)


def test_when_chats_give_way_to_images_no_count_of_requests_suits_both(monkeypatch):
    def shift(rng, seconds):
        images = np.interp(np.arange(seconds), [500, 1000], [0, 0.2])
        return 0.2 - images, images

    monkeypatch.setitem(SHAPES, "shift", shift)
    counting = [config("requests", target_ongoing_requests=target) for target in (4, 8, 16, 32)]
    load, *others = simulate([config("load"), *counting], arrivals("shift", 16, 1300, seed=1), warm_up=200)
    assert load.within > 0.98
    assert all(other.within < load.within or other.gpu_hours > load.gpu_hours for other in others)
    assert min(other.within for other in others) < 0.98


def test_a_comparison_interpolates_between_the_best_settings():
    results = [Result(0.99, 30, 0), Result(0.9, 25, 0), Result(0.95, 10, 0)]
    best = frontier(dict(zip(GRID, results, strict=False)))
    assert list(best) == [GRID[2], GRID[0]]
    comparison = Comparison("mixed", 16, Result(0.98, 20, 0), results[0], best)
    assert (comparison.share_at_equal_hours, comparison.hours_at_equal_share) == pytest.approx((0.97, 25))
    beyond = comparison._replace(load=Result(0.999, 5, 0))
    assert math.isnan(beyond.share_at_equal_hours)
    assert math.isnan(beyond.hours_at_equal_share)
