"""OpenTelemetry traces: a span for each request, with one inside it for each stage."""

from typing import Any

from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from deployments.telemetry.record import Record

_NAME = "qwen2vl-serve"
_INTEGERS = ("max_tokens", "seed")  # the conventions' other parameters are doubles


class Tracer:
    """Spans are made when a request ends, and a thread sends them, so a slow collector delays nothing."""

    def __init__(self, endpoint: str, service_name: str) -> None:
        self._provider = TracerProvider(resource=Resource.create({"service.name": service_name}))
        exporter = OTLPSpanExporter(endpoint if "://" in endpoint else f"http://{endpoint}")
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer(_NAME)

    def send(self, record: Record, fields: dict[str, Any]) -> None:
        def at(seconds: float) -> int:
            return record.arrived_ns + round(seconds * 1e9)

        parent = TraceContextTextMapPropagator().extract(record.trace_headers)
        attributes = {f"qwen2vl.{name}": value for name, value in fields.items() if not name.endswith("_ms")}
        attributes |= _gen_ai_attributes(record)
        if record.status != 200:
            attributes["error.type"] = fields["outcome"]
        span = self._tracer.start_span(f"POST {record.route}", parent, SpanKind.SERVER, attributes, start_time=at(0))
        if (record.status or 0) >= 500:
            span.set_status(StatusCode.ERROR)
        for stage in record.stages:
            inner = self._tracer.start_span(stage.name, set_span_in_context(span), start_time=at(stage.start))
            inner.end(at(stage.end))
        span.end(at(record.duration))

    def close(self) -> None:
        self._provider.shutdown()


def _gen_ai_attributes(record: Record) -> dict[str, Any]:
    """OpenTelemetry's conventions for generative AI, less all that holds a client's text, such as stop sequences."""
    if not record.inference:
        return {}
    operation, model, parameters = record.inference
    attributes: dict[str, Any] = {"operation.name": operation, "provider.name": _NAME, "request.model": model}
    for name, value in parameters.items():
        if -(2**63) <= value < 2**63:  # a larger seed cannot be sent
            attributes[f"request.{name}"] = value if name in _INTEGERS else float(value)
    if record.choices > 1:
        attributes["request.choice.count"] = record.choices
    if record.replica:
        attributes |= {"response.model": model, "usage.input_tokens": record.prompt_tokens}
    if record.replica and record.max_tokens:
        attributes["usage.cache_read.input_tokens"] = record.cached_tokens
        attributes["usage.output_tokens"] = record.output_tokens
        attributes["response.finish_reasons"] = [reason for _, reason in sorted(record.finish_reasons.items())]
    return {f"gen_ai.{name}": value for name, value in attributes.items()}
