"""Every metric that `/metrics` shows: counting in each process, summing, and Prometheus's format."""

import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Literal, NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import Metric as Family
from prometheus_client.utils import floatToGoString

from deployments.cluster.handover import Member

_SECONDS = tuple(round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7.5))
_COUNTS = tuple(2**power for power in range(18))


class Metric(NamedTuple):
    kind: Literal["counter", "gauge", "histogram"]
    help: str
    buckets: tuple[float, ...] = ()
    label: str | None = None
    # These are the label's values. Each is shown from the start, or `rate` would miss its first rise.
    values: tuple[str, ...] = ("",)


def _seconds(help: str) -> Metric:
    return Metric("histogram", help, _SECONDS)


def _counts(help: str) -> Metric:
    return Metric("histogram", help, _COUNTS)


_CAUSES = ("validation", "overloaded", "unauthorized", "unavailable", "generation", "disconnected")
_METHODS = ("prefill", "decode")

_ACCEPTANCE = "qwen2vl_draft_acceptance_ratio"

METRICS = {
    "tgi_request_count": Metric("counter", "Requests received."),
    "tgi_request_success": Metric("counter", "Requests answered to the end."),
    "tgi_request_failure": Metric("counter", "Requests that were not.", label="err", values=_CAUSES),
    "tgi_request_duration": _seconds("Seconds from a request's arrival to its last token."),
    "tgi_request_validation_duration": _seconds("Seconds spent fetching, decoding, tokenizing and checking."),
    "tgi_request_queue_duration": _seconds("Seconds spent waiting for a replica and for a place in its batch."),
    "tgi_request_inference_duration": _seconds("Seconds from a request's first step to its last."),
    "tgi_request_mean_time_per_token_duration": _seconds("That time over the tokens of its longest answer."),
    "tgi_request_input_length": _counts("Tokens in a prompt, images included."),
    "tgi_request_max_new_tokens": _counts("Tokens that an answer was allowed."),
    "tgi_request_generated_tokens": _counts("Tokens in an answer."),
    "tgi_queue_size": Metric("gauge", "Requests waiting, in an ingress or on a model replica."),
    "tgi_batch_current_size": Metric("gauge", "Requests running."),
    "tgi_batch_next_size": _counts("Requests in a step."),
    "tgi_batch_inference_count": Metric("counter", "Steps, with or without prompt tokens.", (), "method", _METHODS),
    "tgi_batch_inference_duration": Metric("histogram", "Seconds that a step took.", _SECONDS, "method", _METHODS),
    "qwen2vl_time_to_first_token_seconds": _seconds("Seconds from a request's arrival to its first token."),
    "qwen2vl_time_per_output_token_seconds": _seconds("An answer's mean seconds from one token to the next."),
    "qwen2vl_image_fetch_seconds": _seconds("Seconds spent getting a request's images."),
    "qwen2vl_image_decode_seconds": _seconds("Seconds spent decoding and resizing them."),
    "qwen2vl_vision_seconds": _seconds("Seconds that a pass of the vision encoder took."),
    "qwen2vl_prompt_tokens_total": Metric("counter", "Prompt tokens that model replicas were given."),
    "qwen2vl_prompt_tokens_seen_total": Metric("counter", "Those that the same replica had recently seen."),
    "qwen2vl_prompt_tokens_cached_total": Metric("counter", "Those that came from the prefix cache."),
    "qwen2vl_generated_tokens_total": Metric("counter", "Tokens generated."),
    "qwen2vl_drafted_tokens_total": Metric("counter", "Tokens that speculation guessed."),
    "qwen2vl_accepted_tokens_total": Metric("counter", "Those that were right."),
    _ACCEPTANCE: Metric("gauge", "The share of all drafted tokens so far that were right."),
    "qwen2vl_image_cache_total": Metric(
        "counter", "Images in prompts, by whether a cache saved encoding them.", (), "result", ("hit", "miss")
    ),
    "qwen2vl_encoder_images_total": Metric(
        "counter", "Images that the pool of encoders was asked for.", (), "result", ("encoded", "cached")
    ),
    "qwen2vl_encoder_fallbacks_total": Metric("counter", "Images that the shards encoded although there is a pool."),
    "qwen2vl_encoder_wait_seconds": _seconds("Seconds that a request waited for the pool's features."),
    "qwen2vl_encoder_calls_open": Metric("gauge", "Calls that are running or waiting on the encoders."),
    "qwen2vl_encoder_replicas": Metric("gauge", "Encoders that are up."),
    "qwen2vl_preemptions_total": Metric("counter", "Times that a request lost its KV pages to an older one."),
    "qwen2vl_resumes_total": Metric("counter", "Times that a request went on after losing its replica."),
    "qwen2vl_repetition_stops_total": Metric("counter", "Answers that ended with the finish reason repetition."),
    "qwen2vl_repetition_retries_total": Metric("counter", "Times that an answer went back to the start of a loop."),
    "qwen2vl_discarded_tokens_total": Metric("counter", "Tokens that those retries took back."),
    "qwen2vl_requests_open": Metric("gauge", "Requests that hold a slot in an ingress."),
    "qwen2vl_kv_pages": Metric("gauge", "Pages of KV cache."),
    "qwen2vl_kv_pages_used": Metric("gauge", "Those that requests hold."),
    "qwen2vl_recurrent_states": Metric("gauge", "Slots for the states of models with linear attention."),
    "qwen2vl_recurrent_states_used": Metric("gauge", "Those that requests hold."),
    "qwen2vl_state_snapshots": Metric("gauge", "Those that the prefix cache holds."),
    "qwen2vl_backlog_seconds": Metric("gauge", "Prompt and image work that is waiting, at the measured speed."),
    "qwen2vl_model_replicas": Metric("gauge", "Copies of the model that are up."),
    "qwen2vl_ingress_replicas": Metric("gauge", "Copies of the ingress that are up."),
    "qwen2vl_update_failed": Metric("gauge", "1 while Serve reports that the latest config failed to deploy."),
}

# A metric's name, its label's value, and a bucket's index or _TOTAL.
Increments = dict[tuple[str, str, int], float]
_TOTAL = -1


class Tally:
    """What one process has counted since it last reported."""

    def __init__(self) -> None:
        self._increments: Increments = defaultdict(float)

    def add(self, name: str, amount: float = 1, label: str = "") -> None:
        """Raise a counter by `amount`, or put `amount` into a histogram."""
        if buckets := METRICS[name].buckets:
            self._increments[name, label, bisect_left(buckets, amount)] += 1
        self._increments[name, label, _TOTAL] += amount

    def take(self) -> Increments:
        taken, self._increments = self._increments, defaultdict(float)
        return taken


class Report(NamedTuple):
    sender: str
    increments: Increments
    gauges: dict[str, float]
    valid_seconds: float  # how long the gauges count, since a sender that dies cannot withdraw them
    member: Member | None = None


class Sums:
    """Counters keep what stopped replicas added, because Prometheus would take a fall for a restart."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._counts: Increments = defaultdict(float)
        self._latest: dict[str, tuple[float, Report]] = {}  # each sender's, with the time at which it expires

    def add(self, report: Report) -> None:
        for key, amount in report.increments.items():
            self._counts[key] += amount
        if report.sender not in self._latest:
            self._forget_the_silent()
        self._latest[report.sender] = self._clock() + report.valid_seconds, report

    def members(self) -> dict[str, Member]:
        self._forget_the_silent()
        return {sender: report.member for sender, (_, report) in self._latest.items() if report.member}

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Family]:
        self._forget_the_silent()
        gauges = {name: sum(report.gauges.get(name, 0) for _, report in self._latest.values()) for name in METRICS}
        accepted, drafted = (
            self._counts[f"qwen2vl_{kind}_tokens_total", "", _TOTAL] for kind in ("accepted", "drafted")
        )
        gauges[_ACCEPTANCE] = accepted / max(1, drafted)
        for name, metric in METRICS.items():
            family = _family(name, metric)
            for value in metric.values:
                labels = {metric.label: value} if metric.label else {}
                total = gauges[name] if metric.kind == "gauge" else self._counts[name, value, _TOTAL]
                if metric.kind == "histogram":
                    bounds = [*map(floatToGoString, metric.buckets), "+Inf"]
                    counts = list(accumulate(self._counts[name, value, i] for i in range(len(bounds))))
                    for bound, count in zip(bounds, counts, strict=True):
                        family.add_sample(f"{name}_bucket", labels | {"le": bound}, count)
                    family.add_sample(f"{name}_count", labels, counts[-1])
                family.add_sample(f"{name}_sum" if metric.kind == "histogram" else name, labels, total)
            yield family

    def _forget_the_silent(self) -> None:
        now = self._clock()
        self._latest = {sender: entry for sender, entry in self._latest.items() if entry[0] > now}


def _family(name: str, metric: Metric) -> Family:
    if metric.kind == "counter" and not name.endswith("_total"):  # the library would add _total to TGI's names
        return Family(name, metric.help, "unknown")
    return Family(name.removesuffix("_total"), metric.help, metric.kind)
