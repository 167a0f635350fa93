"""The dashboard and the alerts against what /metrics really shows. scripts/check_k8s.py runs them through promtool."""

import json
import re
from collections import defaultdict

import pytest

from deployments.settings import Settings
from deployments.telemetry.metrics import METRICS, Sums
from tests.k8s.render import K8S, OVERLAYS, manifests, ray_service

SELECTOR = re.compile(r"\b([a-zA-Z_]\w*)\b(?!\s*\()(?:\{([^}]*)\})?(\[[^\]]*\])?")
GROUPING = re.compile(r"\bby \(([^)]*)\)")
KUBERAY_GAUGE = "kuberay_service_condition_upgrade_in_progress"  # from ray_service_metrics.go in KubeRay 1.7.0


def monitoring(kind, name="qwen2vl"):
    return {(each["kind"], each["metadata"]["name"]): each for each in manifests(K8S / "monitoring")}[kind, name]


def alerts():
    return {rule["alert"]: rule for group in monitoring("PrometheusRule")["spec"]["groups"] for rule in group["rules"]}


@pytest.fixture(scope="module")
def exposed():
    """Each series' name, with its labels and their values."""
    [job] = [rule["replacement"] for rule in monitoring("ScrapeConfig")["spec"]["relabelings"]]
    series = defaultdict(lambda: defaultdict(set, job={job, "$job"}))
    for name, labels in [("up", ""), *re.findall(r"^(\w+)(\S*) ", Sums().render().decode(), re.MULTILINE)]:
        known = series[name]
        for label, value in re.findall(r'(\w+)="([^"]*)"', labels):
            known[label].add(value)
    service = ray_service("cpu-demo")["metadata"]
    series[KUBERAY_GAUGE] = {"namespace": {service["namespace"]}, "name": {service["name"]}, "condition": {"true"}}
    return dict(series)


def faults(query, exposed):
    found = []
    grouped = {label for labels in GROUPING.findall(query) for label in labels.split(", ")}
    for name, matchers, window in SELECTOR.findall(GROUPING.sub("", query)):
        if name in ("and", "or"):
            continue
        if name not in exposed:
            found.append(name)
            continue
        found += sorted(grouped - set(exposed[name]))
        for label, values in re.findall(r'(\w+)(?:=~|!~|!=|=)"([^"]*)"', matchers):
            found += [f"{label}={value}" for value in values.split("|") if value not in exposed[name].get(label, ())]
        gauge = name in ("up", KUBERAY_GAUGE) or (name in METRICS and METRICS[name].kind == "gauge")
        as_rate = bool(window and re.search(rf"(rate|increase)\({name}\b", query))
        if gauge == as_rate:
            found.append(f"rate of {name}" if gauge else f"total of {name}")
    return found


@pytest.mark.parametrize(
    ("query", "fault"),
    [
        ("rate(tgi_request_count_total[5m])", "tgi_request_count_total"),
        ("rate(tgi_request_duration[5m])", "tgi_request_duration"),
        ("sum by (cause) (rate(tgi_request_failure[5m]))", "cause"),
        ('rate(tgi_request_failure{err=~"generation|timeout"}[5m])', "err=timeout"),
        ('up{job="ray"} == 0', "job=ray"),
        ("rate(tgi_queue_size[5m])", "rate of tgi_queue_size"),
        ("qwen2vl_resumes_total > 0", "total of qwen2vl_resumes_total"),
    ],
)
def test_a_wrong_query_is_noticed(exposed, query, fault):
    assert faults(query, exposed) == [fault]


def test_the_alerts_name_only_what_exists(exposed):
    rules = alerts()

    assert [fault for rule in rules.values() for fault in faults(rule["expr"], exposed)] == []
    assert float(rules["Qwen2VLSlowFirstToken"]["expr"].split(">")[1]) == Settings().target_first_token_seconds


def test_the_dashboard_names_only_what_exists(exposed):
    dashboard = json.loads(monitoring("ConfigMap", "qwen2vl-dashboard")["data"]["dashboard.json"])
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]

    assert targets
    for target in targets:
        assert faults(target["expr"], exposed) == []
        for label in re.findall(r"\{\{(\w+)\}\}", target["legendFormat"]):
            assert label in GROUPING.search(target["expr"])[1].split(", ")
    [(name, label)] = re.findall(r"label_values\((\w+), (\w+)\)", json.dumps(dashboard["templating"]))
    assert label in exposed[name]


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_prometheus_scrapes_the_service_once(overlay):
    service = ray_service(overlay)
    host = f"{service['spec']['serveService']['metadata']['name']}.{service['metadata']['namespace']}.svc"

    [port] = service["spec"]["serveService"]["spec"]["ports"]
    assert monitoring("ScrapeConfig")["spec"]["staticConfigs"] == [{"targets": [f"{host}:{port['port']}"]}]
