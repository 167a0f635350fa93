"""Turning each request's `Record` into a log line, metrics and a trace."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from deployments.telemetry.metrics import Tally
from deployments.telemetry.record import Record

if TYPE_CHECKING:
    from deployments.telemetry.tracing import Tracer

logger = logging.getLogger(__name__)

_CAUSES = {None: "disconnected", 401: "unauthorized", 429: "overloaded", 500: "generation", 503: "unavailable"}
_LOOP_COUNTS = ("repetition_stops", "repetition_retries", "discarded_tokens")


class RequestObserver:
    def __init__(self, tally: Tally, tracer: "Tracer | None" = None) -> None:
        self._tally, self._tracer = tally, tracer
        self.open = 0

    @contextmanager
    def observe(self, route: str, headers: Mapping[str, str]) -> Iterator[Record]:
        trace_headers = {name: headers[name] for name in ("traceparent", "tracestate") if name in headers}
        record = Record(route, headers.get("x-request-id", "")[:128] or None, trace_headers)
        self._tally.add("tgi_request_count")
        self.open += 1
        try:
            yield record
        finally:
            self.open -= 1
            record.end_stage()
            fields = _fields(record)
            logger.info("request", extra={"fields": fields})
            _count(record, self._tally)
            if self._tracer:
                self._tracer.send(record, fields)


def _outcome(record: Record) -> str:
    return "ok" if record.status == 200 else _CAUSES.get(record.status, "validation")


def _fields(record: Record) -> dict[str, Any]:
    names = "id client_id route status finish_reason images prompt_tokens output_tokens replica resumes".split()
    seconds: dict[str, float] = {stage.name: record.seconds(stage.name) for stage in record.stages}
    times = {"total": record.duration, "first_token": record.first_token, **seconds}
    fields = {"outcome": _outcome(record)} | {name: getattr(record, name) for name in names}
    fields |= {name: getattr(record, name) or None for name in _LOOP_COUNTS}
    fields |= {f"{name}_ms": round(1000 * time, 1) for name, time in times.items() if time is not None}
    return {name: value for name, value in fields.items() if value is not None}


def _count(record: Record, tally: Tally) -> None:
    tally.add("qwen2vl_resumes_total", record.resumes)
    for name in _LOOP_COUNTS:
        tally.add(f"qwen2vl_{name}_total", getattr(record, name))
    if record.first_token is not None:
        tally.add("qwen2vl_time_to_first_token_seconds", record.first_token)
    if record.images:
        tally.add("qwen2vl_image_fetch_seconds", record.seconds("fetch"))
        tally.add("qwen2vl_image_decode_seconds", record.image_decode_seconds)
    if record.status != 200:
        tally.add("tgi_request_failure", label=_outcome(record))
        return
    tally.add("tgi_request_success")
    if not record.longest_answer:  # it only counted tokens
        return
    inference = record.seconds("prefill", "generate", "resume")
    tally.add("tgi_request_duration", record.duration)
    tally.add("tgi_request_validation_duration", record.seconds("fetch", "prepare"))
    tally.add("tgi_request_queue_duration", record.seconds("wait", "queue"))
    tally.add("tgi_request_inference_duration", inference)
    tally.add("tgi_request_mean_time_per_token_duration", inference / record.longest_answer)
    tally.add("tgi_request_input_length", record.prompt_tokens)
    tally.add("tgi_request_max_new_tokens", record.max_tokens)
    tally.add("tgi_request_generated_tokens", record.output_tokens)
    if record.first_token is not None and record.longest_answer > 1:
        writing = record.duration - record.first_token
        tally.add("qwen2vl_time_per_output_token_seconds", writing / (record.longest_answer - 1))
