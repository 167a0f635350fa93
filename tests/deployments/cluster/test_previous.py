from types import SimpleNamespace

import pytest

from deployments.app import bind, engine_config
from deployments.cli.server_process import free_port
from deployments.cluster import previous
from deployments.settings import Settings
from deployments.telemetry.metrics import Report, Sums
from tests.support.http import picture_host

pytestmark = pytest.mark.filterwarnings("ignore:The `metrics_interval_s` field")


def initial_counts(tiny, url):
    settings = Settings(model_id=str(tiny), min_replicas=0, max_replicas=16, previous_server_url=url)
    ingress = bind(settings, engine_config(settings, 0))._bound_deployment
    scheduler = ingress.init_args[2]._bound_deployment
    return tuple(each._deployment_config.autoscaling_config.initial_replicas for each in (scheduler, ingress))


@pytest.mark.parametrize(("before", "expected"), [((7, 3), (7, 3)), ((40, 9), (16, 4)), ((0, 1), (1, 1))])
def test_a_new_server_starts_as_large_as_the_one_that_it_replaces(tiny, before, expected):
    sums = Sums()
    sums.add(Report("all", {}, {"qwen2vl_model_replicas": before[0], "qwen2vl_ingress_replicas": before[1]}, 60))
    with picture_host({"/metrics": sums.render()}) as (host, _):
        assert initial_counts(tiny, f"http://{host}/") == expected


def test_a_server_that_fails_once_is_asked_again(tiny, monkeypatch):
    files = {}
    counts = b"qwen2vl_model_replicas 8\nqwen2vl_ingress_replicas 2\n"
    monkeypatch.setattr(previous, "time", SimpleNamespace(sleep=lambda _: files.update({"/metrics": counts})))
    with picture_host(files) as (host, _):
        assert initial_counts(tiny, f"http://{host}") == (8, 2)


def test_without_such_a_server_it_starts_with_its_minimum(tiny, monkeypatch):
    monkeypatch.setattr(previous, "_PAUSE_SECONDS", 0)
    assert initial_counts(tiny, f"http://127.0.0.1:{free_port()}") == (None, None)
    for files in ({}, {"/metrics": b"<html>"}, {"/metrics": b"other_metric 1\n"}):
        with picture_host(files) as (host, _):
            assert initial_counts(tiny, f"http://{host}") == (None, None)
