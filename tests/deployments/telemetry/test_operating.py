"""One real server as an operator would run it: scaled to zero, behind a key, with JSON logs and traces."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from deployments.cli.server_process import qwen2vl_serve
from tests.support.chats import CHATS, as_openai, image_part, user
from tests.support.http import wait_for

KEY = "correct-horse"
TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        self.spans += [span for part in request.resource_spans for scope in part.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


@pytest.fixture(scope="module")
def collector():
    server, collector = grpc.server(ThreadPoolExecutor(1)), Collector()
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    collector.url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield collector
    server.stop(0)


@pytest.fixture(scope="module")
def operated(tiny, collector):
    flags = "--min-replicas 0 --scale-down-delay 8 --json-output --allowed-media-hosts 127.0.0.1".split()
    variables = {"API_KEY": KEY, "OTLP_ENDPOINT": collector.url, "OTEL_BSP_SCHEDULE_DELAY": "100"}
    with qwen2vl_serve("--model-id", tiny, *flags, variables=variables) as server:
        server.wait_until_healthy()
        yield server


@pytest.fixture(scope="module")
def client(operated):
    with httpx.Client(base_url=operated.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=300) as client:
        yield client


def chat(client, headers=None, **body):
    return client.post("/v1/chat/completions", json={"messages": CHATS["text"]} | body, headers=headers)


def logged(server, client_id):
    def lines():
        return [json.loads(line) for line in server.log.splitlines() if json.dumps(client_id) in line]

    wait_for(lines)
    [line] = lines()
    return line


def test_at_zero_nothing_but_a_request_wakes_the_model(operated, client):
    assert client.get("/health").status_code == client.get("/v1/models").status_code == 200
    assert client.post("/v1/chat/completions", content=b"{").status_code == 400
    assert operated.metrics()["qwen2vl_model_replicas"] == 0
    for header in ("", "Bearer wrong", KEY, "Bearer \xe9".encode("latin-1")):
        assert chat(client, {"Authorization": header}).json()["error"]["code"] == "invalid_api_key"
        assert client.get("/v1/models", headers={"Authorization": header}).status_code == 401
    assert "Adding 1 replica to Deployment(name='Scheduler'" not in operated.log
    assert chat(client, max_tokens=2).status_code == 200
    assert "Adding 1 replica to Deployment(name='Scheduler'" in operated.log


def test_a_request_leaves_a_line_a_trace_and_metrics(operated, client, collector):
    wait_for(lambda: operated.metrics()["qwen2vl_generated_tokens_total"] == 2)
    before = operated.metrics()
    headers = {"X-Request-Id": 'a" status=500', "traceparent": f"00-{TRACE}-{PARENT}-01"}
    reply = chat(client, headers, messages=as_openai(CHATS["several images"]), max_tokens=9, ignore_eos=True).json()
    prompt_tokens = reply["usage"]["prompt_tokens"]

    line = logged(operated, headers["X-Request-Id"])
    assert f"chatcmpl-{line['id']}" == reply["id"]
    assert [line[key] for key in ("status", "images", "prompt_tokens", "output_tokens")] == [200, 4, prompt_tokens, 9]
    stages = ["read", "wait", "fetch", "prepare", "queue", "prefill", "generate"]
    assert sum(line[f"{stage}_ms"] for stage in stages) == pytest.approx(line["total_ms"], abs=1)
    assert line["first_token_ms"] + line["generate_ms"] == pytest.approx(line["total_ms"], abs=1)
    assert not any(secret in operated.log for secret in (KEY, "and again", "base64"))

    def spans():
        return [span for span in collector.spans if span.trace_id.hex() == TRACE]

    wait_for(lambda: len(spans()) > len(stages))
    *inner, outer = spans()
    assert (outer.name, outer.parent_span_id.hex()) == ("POST /v1/chat/completions", PARENT)
    assert [(span.name, span.parent_span_id) for span in inner] == [(stage, outer.span_id) for stage in stages]
    assert {each.key: each.value.int_value for each in outer.attributes}["gen_ai.usage.output_tokens"] == 9

    wait_for(lambda: operated.metrics()["qwen2vl_generated_tokens_total"] == 2 + 9)
    expected = {
        "tgi_request_count": 1,
        "tgi_request_success": 1,
        "tgi_request_input_length_sum": prompt_tokens,
        "tgi_request_generated_tokens_sum": 9,
        'tgi_batch_inference_count{method="prefill"}': 1,
        'tgi_batch_inference_count{method="decode"}': 8,
        "qwen2vl_prompt_tokens_total": prompt_tokens,
        'qwen2vl_image_cache_total{result="miss"}': 3,
        'qwen2vl_image_cache_total{result="hit"}': 1,
        "qwen2vl_time_to_first_token_seconds_sum": pytest.approx(line["first_token_ms"] / 1000, abs=1e-3),
    }
    after = operated.metrics()
    assert {name: after[name] - before[name] for name in expected} == expected
    assert all(after[f"qwen2vl_{part}_seconds_sum"] > 0 for part in ("image_fetch", "image_decode", "vision"))


def test_a_client_that_leaves_during_a_fetch(operated, client):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        body = {"messages": user(image_part(f"http://127.0.0.1:{silent.getsockname()[1]}/a.png"))}
        with pytest.raises(httpx.ReadTimeout):
            client.post("/v1/chat/completions", json=body, headers={"X-Request-Id": "leaver"}, timeout=2)
        line = logged(operated, "leaver")
    assert (line["outcome"], "fetch_ms" in line, "prepare_ms" in line) == ("disconnected", True, False)
    assert operated.metrics()["qwen2vl_requests_open"] == 0


def test_probes_do_not_keep_the_model_up_and_its_counts_outlive_it(operated, client):
    def probed_and_gone():
        assert client.get("/health").status_code == client.get("/v1/models").status_code == 200
        return operated.metrics()["qwen2vl_model_replicas"] == 0 and not operated.shards()

    wait_for(probed_and_gone, every=0.5)
    assert operated.metrics()["qwen2vl_generated_tokens_total"] == 2 + 9


def test_the_log_is_json(operated):
    assert all(json.loads(line)["message"] for line in operated.log.splitlines())
