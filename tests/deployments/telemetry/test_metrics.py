import re
from pathlib import Path

from prometheus_client import CollectorRegistry, Histogram
from prometheus_client.parser import text_string_to_metric_families

from deployments.telemetry.metrics import METRICS, Report, Sums, Tally


def samples(families):
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def shown(sums):
    return samples(text_string_to_metric_families(sums.render().decode()))


def test_a_histogram_summed_over_replicas_equals_prometheus_own():
    name, sums = "tgi_request_duration", Sums()
    theirs = Histogram(name, "", buckets=METRICS[name].buckets, registry=CollectorRegistry())
    for replica, values in (("a", [0, 0.25, 1, 1.5]), ("b", [1, 5000]), ("a", [3.5])):
        tally = Tally()
        for value in values:
            tally.add(name, value)
            theirs.observe(value)
        sums.add(Report(replica, tally.take(), {}, 10))
        assert not tally.take()
    expected = {key: value for key, value in samples(theirs.collect()).items() if not key[0].endswith("_created")}
    assert {key: value for key, value in shown(sums).items() if key[0].startswith(name)} == expected


def test_a_replica_that_falls_silent_leaves_the_gauges_but_not_the_counters():
    now, tally = 0, Tally()
    sums = Sums(lambda: now)
    for replica, valid_seconds in (("a", 10), ("b", 30)):
        tally.add("qwen2vl_preemptions_total", 2)
        sums.add(Report(replica, tally.take(), {"tgi_queue_size": 3}, valid_seconds))
    assert (shown(sums)["tgi_queue_size",], shown(sums)["qwen2vl_preemptions_total",]) == (6, 4)
    now = 20
    assert (shown(sums)["tgi_queue_size",], shown(sums)["qwen2vl_preemptions_total",]) == (3, 4)


def test_every_series_is_there_from_the_start_under_its_own_name():
    names = {re.sub("_(bucket|sum)$", "", key[0]) for key in shown(Sums())}
    assert names >= METRICS.keys()
    assert shown(Sums())["tgi_request_failure", "overloaded"] == 0


def test_the_docs_list_every_metric():
    page = (Path(__file__).parents[3] / "docs/operations.md").read_text()
    assert set(re.findall(r"`((?:tgi|qwen2vl)_\w+)", page)) == METRICS.keys()
