"""What a model replica measures of itself, for the metrics, the autoscaling policy and the router."""

from collections.abc import Sequence

from deployments.cluster.affinity import Piece, Sightings
from deployments.telemetry.metrics import Tally
from engine.scheduling.load import Load, LoadMeter
from engine.scheduling.scheduler import Scheduler
from engine.types import Request, StepPlan


class ReplicaObserver:
    def __init__(self, scheduler: Scheduler, load_seconds: float) -> None:
        self.tally = Tally()
        self._scheduler = scheduler
        self._meter = LoadMeter(scheduler.limits, load_seconds)
        self._sightings = Sightings()
        self._preemptions = 0

    def arrived(self, request: Request, pieces: Sequence[Piece]) -> None:
        images = {span.image.key: span.image.num_tokens for span in request.spans}
        self._meter.arrived(len(request.token_ids) + len(request.output_ids), sum(images.values()))
        self.tally.add("qwen2vl_prompt_tokens_total", len(request.token_ids))
        self.tally.add("qwen2vl_prompt_tokens_seen_total", self._sightings.tokens_seen(pieces)["here"])
        self._sightings.add(pieces, "here")

    def stepped(self, plan: StepPlan, seconds: float, vision_seconds: float) -> None:
        if not plan.chunks:
            return
        tally = self.tally
        prefill_tokens = sum(chunk.length for chunk in plan.chunks if chunk.length > 1)
        vision_tokens = sum(image.num_tokens for image in plan.encode_images)
        self._meter.stepped(seconds, vision_seconds, prefill_tokens, vision_tokens)

        method = "prefill" if prefill_tokens else "decode"
        tally.add("tgi_batch_inference_count", label=method)
        tally.add("tgi_batch_inference_duration", seconds, method)
        tally.add("tgi_batch_next_size", len(plan.chunks))
        tally.add("qwen2vl_generated_tokens_total", sum(chunk.samples for chunk in plan.chunks))
        tally.add("qwen2vl_preemptions_total", self._scheduler.preemptions - self._preemptions)
        self._preemptions = self._scheduler.preemptions
        if plan.encode_images:
            tally.add("qwen2vl_vision_seconds", vision_seconds)
        if begun := sum(place.image_row == 0 for chunk in plan.chunks for place in chunk.placements):
            tally.add("qwen2vl_image_cache_total", len(plan.encode_images), "miss")
            tally.add("qwen2vl_image_cache_total", begun - len(plan.encode_images), "hit")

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
            "qwen2vl_backlog_seconds": self._meter.read(occupancy).backlog_seconds,
        }
