"""The policy as Serve runs it: unpickled from the config, inside Ray's wrapper."""

import io
import pickle

import pytest
from ray.serve._private.common import ReplicaID

from deployments.cluster.policy import autoscaling_config
from deployments.settings import Settings
from engine.scheduling.load import Load, LoadMeter
from engine.types import Limits, Occupancy
from scripts.simulate_autoscaling.controller import DEPLOYMENT, Controller

pytestmark = pytest.mark.filterwarnings("ignore:The `metrics_interval_s` field")

IDLE = Load(backlog_seconds=0, work=0, job_seconds=0, fill=0, requests=0, idle_seconds=1e6, load_seconds=100)
BUSY = IDLE._replace(work=4.0, job_seconds=0.1, requests=500, idle_seconds=0)


class Cluster:
    def __init__(self, target=1, initial=None, **settings):
        self.now = 0
        config = autoscaling_config(Settings(**{"min_replicas": 0, "max_replicas": 100} | settings), initial)
        self.controller = Controller(config, target)

    def run(self, seconds, *loads, running=None, requests=0):
        """The target after these reports have stood for so long."""
        reports = {ReplicaID(str(index), DEPLOYMENT): load for index, load in enumerate(loads)}
        for _ in range(seconds):
            self.now += 1
            self.controller.decide(self.now, len(loads) if running is None else running, requests, reports)
        return self.controller.target


def wanted(*loads, **settings):
    return Cluster(**settings).run(1, *loads)


def test_it_scales_on_work_at_once_and_not_on_the_count():
    assert wanted(BUSY) == wanted(BUSY._replace(requests=20)) == 7
    assert wanted(BUSY._replace(work=0.1)) == 1
    assert wanted(*[BUSY._replace(work=1.0)] * 4) == 7


def test_larger_prompts_and_a_nearer_target_need_more_room():
    large = BUSY._replace(job_seconds=1.5)
    assert wanted(BUSY) < wanted(large) < wanted(large, target_first_token_seconds=2.5)
    assert wanted(large, target_first_token_seconds=60) == wanted(BUSY)  # decoding still needs its time
    assert wanted(large, target_first_token_seconds=0.01) == 18  # out of reach, and yet not the maximum


def test_batch_size_and_pages_add_to_prefill():
    assert wanted(BUSY._replace(fill=2.0)) == 13


def test_a_backlog_costs_the_replica_that_it_blocks_and_no_more():
    assert wanted(BUSY._replace(backlog_seconds=100)) == wanted(BUSY._replace(backlog_seconds=9999)) == wanted(BUSY) + 1


def test_a_closed_loop_gets_no_more_replicas_than_it_has_clients():
    saturated = BUSY._replace(work=1.0, job_seconds=5.0, requests=1)
    assert Cluster(3).run(600, *[saturated] * 3) == 3


def test_long_streams_behind_a_small_batch_scale_up_and_back():
    cluster = Cluster(max_replicas=3, scale_down_delay=5)
    meter = LoadMeter(Limits(99, 100, 64, max_batch_size=2, num_pages=99, page_size=16), 10.0, lambda: cluster.now)
    for _ in range(12):
        meter.arrived(10, 0)
    meter.stepped(0.01, 0, 20, 0)
    assert cluster.run(1, meter.read(Occupancy(2, 10, 100, 0, 2, 10))) == 3
    assert cluster.run(5, IDLE, IDLE, IDLE) == 3
    assert cluster.run(2, IDLE, IDLE, IDLE) == 0


@pytest.mark.parametrize(("delay", "load_seconds", "hold"), [(30, 100, 30), (None, 100, 200), (None, 1, 60)])
def test_it_holds_for_the_delay_or_for_two_starts(delay, load_seconds, hold):
    cluster, idle = Cluster(7, min_replicas=1, scale_down_delay=delay), IDLE._replace(load_seconds=load_seconds)
    assert cluster.run(hold + 1, *[idle] * 7) == 7  # also what a restarted controller sees
    assert cluster.run(1, *[idle] * 7) == 1


def test_the_hold_allows_for_the_wait_for_a_node():
    cluster = Cluster(min_replicas=1)
    cluster.run(251, BUSY)  # the others take 250 seconds from the first sight of the new target
    assert cluster.run(500, *[IDLE] * 7) == 7
    assert cluster.run(1, *[IDLE] * 7) == 1


def test_probes_keep_no_replica():
    assert Cluster(scale_down_delay=5).run(10, IDLE, requests=1) == 0


@pytest.mark.parametrize(
    "loads",
    [
        [IDLE, IDLE._replace(requests=1)],  # in a step that outlasts the hold
        [IDLE, IDLE._replace(idle_seconds=4)],  # its requests came and went between reports
        [IDLE],  # the other has not reported
    ],
)
def test_the_last_replica_stays_while_it_may_be_in_use(loads):
    assert Cluster(2, scale_down_delay=5).run(20, *loads, running=2) == 1


def test_a_request_wakes_a_replica_which_loads_even_if_the_client_leaves():
    cluster = Cluster(0, scale_down_delay=5)
    assert cluster.run(20) == 0
    assert cluster.run(1, requests=1) == 1
    assert cluster.run(100) == 1


def test_the_controller_needs_none_of_our_modules():
    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            assert module.split(".")[0] not in ("engine", "deployments")
            return super().find_class(module, name)

    Unpickler(io.BytesIO(autoscaling_config(Settings(max_replicas=2)).policy.get_serialized_policy_def())).load()


def test_rays_policy_counts_requests():
    cluster = Cluster(autoscaling_policy="requests", target_ongoing_requests=4, scale_down_delay=0)
    for _ in range(10):
        cluster.run(1, running=cluster.controller.target, requests=20)
    assert cluster.controller.target == 5
    assert cluster.run(10, running=1) == 0


def test_a_new_cluster_keeps_its_initial_replicas_until_all_are_up():
    cluster = Cluster(target=4, initial=4, min_replicas=1, scale_down_delay=60)
    assert cluster.run(600, IDLE) == 4  # the other three wait for their nodes
    assert cluster.run(50, *[IDLE] * 4) == 4
    assert cluster.run(20, *[IDLE] * 4) == 1
