"""What a model replica measures of itself, for the metrics, the autoscaling policy and the router."""

from collections.abc import Sequence

from deployments.cluster.affinity import Piece, Sightings
from deployments.telemetry.metrics import Tally
from engine.scheduling.load import Load, LoadMeter
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.waiting import Work
from engine.types import LENGTH, REQUEST_INDEX, Request, StepPlan

_COUNTERS = {  # the metric and the label for each of the scheduler's counts
    "generated_tokens": ("qwen2vl_generated_tokens_total", ""),
    "cached_tokens": ("qwen2vl_prompt_tokens_cached_total", ""),
    "image_hits": ("qwen2vl_image_cache_total", "hit"),
    "image_misses": ("qwen2vl_image_cache_total", "miss"),
    "drafted_tokens": ("qwen2vl_drafted_tokens_total", ""),
    "accepted_tokens": ("qwen2vl_accepted_tokens_total", ""),
    "preemptions": ("qwen2vl_preemptions_total", ""),
}


class ReplicaObserver:
    def __init__(self, scheduler: Scheduler, load_seconds: float) -> None:
        self.tally = Tally()
        self._scheduler = scheduler
        self._meter = LoadMeter(scheduler.limits, load_seconds)
        self._sightings = Sightings()
        self._counted = dict.fromkeys(_COUNTERS, 0)

    def arrived(self, request: Request, work: Work, pieces: Sequence[Piece]) -> None:
        self._meter.arrived(work.tokens, sum(work.images.values()))
        self.tally.add("qwen2vl_prompt_tokens_total", len(request.token_ids))
        self.tally.add("qwen2vl_prompt_tokens_seen_total", self._sightings.tokens_seen(pieces)["here"])
        self._sightings.add(pieces, "here")

    def stepped(self, plan: StepPlan, seconds: float, vision_seconds: float) -> None:
        tally, lengths = self.tally, plan.chunks[:, LENGTH].tolist()
        for name, total in vars(self._scheduler.counts).items():
            if new := total - self._counted[name]:
                metric, label = _COUNTERS[name]
                tally.add(metric, new, label)
                self._counted[name] = total
        if not lengths:
            return
        prefill_tokens = len(plan.token_ids) - lengths.count(1)
        vision_tokens = sum(image.num_tokens for image in plan.encode_images)
        self._meter.stepped(seconds, vision_seconds, prefill_tokens, vision_tokens)

        method = "prefill" if prefill_tokens else "decode"
        tally.add("tgi_batch_inference_count", label=method)
        tally.add("tgi_batch_inference_duration", seconds, method)
        tally.add("tgi_batch_next_size", len(set(plan.chunks[:, REQUEST_INDEX].tolist())))
        if any(image.features is None for image in plan.encode_images):
            tally.add("qwen2vl_vision_seconds", vision_seconds)

    def load(self) -> Load:
        return self._meter.read(self._scheduler.occupancy())

    def gauges(self) -> dict[str, float]:
        occupancy = self._scheduler.occupancy()
        return {
            "qwen2vl_model_replicas": 1,
            "tgi_queue_size": occupancy.waiting,
            "tgi_batch_current_size": occupancy.running,
            "qwen2vl_kv_pages": self._scheduler.limits.num_pages,
            "qwen2vl_kv_pages_used": occupancy.pages_used,
            "qwen2vl_recurrent_states": self._scheduler.limits.num_states,
            "qwen2vl_recurrent_states_used": occupancy.states_used,
            "qwen2vl_state_snapshots": occupancy.snapshots,
            "qwen2vl_backlog_seconds": self._meter.read(occupancy).backlog_seconds,
        }
