"""The attributes of a request's span, as the exporter would send them."""

from contextlib import contextmanager

import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from deployments.telemetry import tracing
from tests.support.api import local_api
from tests.support.http import wait_for
from tests.support.tgi import http

CHAT = {"messages": [{"role": "user", "content": "A confidential question, which is longer than a page. " * 3}]}


@contextmanager
def traced(engine):
    """Yields a function that posts a body, and returns the reply and the attributes of its span."""
    exporter = InMemorySpanExporter()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tracing, "OTLPSpanExporter", lambda _: exporter)
        patch.setattr(tracing, "BatchSpanProcessor", SimpleSpanProcessor)
        tracer = tracing.Tracer("unused", "test")

    def post(path, **body):
        exporter.clear()
        reply = http.post(api.url + path, json=body).json()
        wait_for(lambda: any(span.parent is None for span in exporter.get_finished_spans()), 10, every=0.01)
        span = exporter.get_finished_spans()[-1]
        [sent] = encode_spans([span]).resource_spans[0].scope_spans[0].spans
        assert len(sent.attributes) == len(span.attributes)
        return reply, dict(span.attributes)

    with local_api(engine, served_model_name=("eyes",)) as api:
        api.service._observer._tracer = tracer
        yield post


@pytest.fixture(scope="module")
def post(engine):
    with traced(engine) as post:
        yield post


def gen_ai(attributes):
    return {name.removeprefix("gen_ai."): value for name, value in attributes.items() if name.startswith("gen_ai.")}


def test_a_chats_span_agrees_with_its_reply_and_holds_none_of_its_text(post):
    options = {"max_tokens": 4, "temperature": 1, "top_p": 0.5, "top_k": 7, "seed": 3}
    options |= {"frequency_penalty": 0.25, "presence_penalty": 0.5}
    post("/v1/chat/completions", **CHAT, max_tokens=1)
    reply, attributes = post("/v1/chat/completions", **CHAT, **options, n=2, stop=["confidential"])

    usage = reply["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] > 0
    assert gen_ai(attributes) == {
        "operation.name": "chat",
        "provider.name": "qwen2vl-serve",
        "request.model": "eyes",
        "request.choice.count": 2,
        **{f"request.{name}": value for name, value in options.items()},
        "response.model": "eyes",
        "response.finish_reasons": tuple(choice["finish_reason"] for choice in reply["choices"]),
        "usage.input_tokens": usage["prompt_tokens"],
        "usage.cache_read.input_tokens": usage["prompt_tokens_details"]["cached_tokens"],
        "usage.output_tokens": usage["completion_tokens"],
    }
    assert {f"gen_ai.{name}" for name in gen_ai(attributes)} <= set(map(str, vars(gen_ai_attributes).values()))
    assert attributes["qwen2vl.prompt_tokens"] == usage["prompt_tokens"]
    assert "error.type" not in attributes
    assert "confidential" not in str(attributes)


def test_a_raw_prompt_is_a_text_completion_and_a_huge_seed_is_left_out(post):
    _, attributes = post("/v1/completions", prompt="Hi", max_tokens=1, seed=2**63)

    assert attributes["gen_ai.operation.name"] == "text_completion"
    assert [name for name in gen_ai(attributes) if name.startswith("request.")] == [
        "request.model",
        "request.max_tokens",
    ]


def test_a_refusal_names_its_kind_and_a_count_of_tokens_is_no_inference(post):
    _, refused = post("/v1/chat/completions", **CHAT, max_tokens=2**30)
    _, counted = post("/tokenize", prompt="Hi")

    assert refused["error.type"] == "validation"
    assert not [name for name in gen_ai(refused) if name.startswith(("usage.", "response."))]
    assert gen_ai(counted) == {}
