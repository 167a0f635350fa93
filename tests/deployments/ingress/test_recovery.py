"""Breaking the one replica of a real server, while it holds requests."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from deployments.cli.server_process import alive, qwen2vl_serve
from tests.support import faults
from tests.support.chats import CHATS, as_openai
from tests.support.http import endless_stream, post, sampled, streamed_text, wait_for, whole_text


@pytest.fixture(scope="module")
def fragile(tiny, tmp_path_factory):
    flags = "--num-shard 2 --dtype float32 --step-timeout 9 --max-total-tokens 1000000".split()
    with qwen2vl_serve("--model-id", tiny, *flags, variables=faults.planting(tmp_path_factory.mktemp("f"))) as server:
        server.wait_until_healthy()
        yield server


def test_a_stuck_collective_is_found_and_both_kinds_of_reply_go_on(fragile):
    bystander, victim = sampled(seed=1, max_tokens=150), sampled(seed=faults.HANG_ONCE, max_tokens=40)
    calm = whole_text(fragile, bystander)
    with ThreadPoolExecutor(1) as pool:
        started = []
        text = streamed_text(fragile, bystander, lambda: started.append(pool.submit(whole_text, fragile, victim)))
    assert text == calm
    assert started[0].result() == whole_text(fragile, victim)
    assert "A step made no progress for 9 seconds" in fragile.log
    assert fragile.metrics()["qwen2vl_resumes_total"] == 2


def test_a_frozen_scheduler_is_replaced_under_a_stream(fragile):
    request, [scheduler], shards = sampled(seed=2, max_tokens=150), fragile.actors("Scheduler"), fragile.shards()
    calm = whole_text(fragile, request)

    def freeze():
        scheduler.suspend()
        assert httpx.get(f"{fragile.url}/health", timeout=30).status_code == 503

    assert streamed_text(fragile, request, freeze) == calm
    wait_for(lambda: not alive([scheduler, *shards]))


def test_a_request_that_kills_replicas_fails_alone(fragile):
    innocent, poison = sampled(seed=3, max_tokens=150), sampled(seed=faults.CRASH, max_tokens=40)
    calm, failures = whole_text(fragile, innocent), fragile.log.count("The model replica failed")
    with ThreadPoolExecutor(1) as pool:
        started = []
        text = streamed_text(fragile, innocent, lambda: started.append(pool.submit(post, fragile, **poison)))
    assert text == calm
    assert (started[0].result().status_code, started[0].result().json()["error"]["code"]) == (
        500,
        "request_kills_replicas",
    )
    wait_for(lambda: fragile.log.count("The model replica failed") == failures + 3)


def test_a_lost_ingress_closes_its_stream_and_the_model_drops_the_request(fragile):
    fragile.wait_until_healthy()
    shards = fragile.shards()
    with endless_stream(fragile, messages=as_openai(CHATS["one image"])) as stream:
        wait_for(lambda: fragile.metrics()["qwen2vl_kv_pages_used"] > 0)
        fragile.actors("Ingress")[0].kill()
        with pytest.raises(openai.APIError):
            list(stream)
    fragile.wait_until_healthy()
    wait_for(lambda: fragile.metrics()["qwen2vl_kv_pages_used"] == 0)
    assert alive(shards) == shards


def test_health_notices_a_shard_that_dies_while_idle(fragile):
    shard = fragile.shards()[0]
    shard.kill()
    wait_for(lambda: not alive([shard]))
    assert httpx.get(f"{fragile.url}/health", timeout=30).status_code == 503


def test_the_command_ends_when_ray_does(fragile):
    fragile.wait_until_healthy()
    started = fragile.descendants()
    next(process for process in started if process.name() == "raylet").kill()
    assert fragile.process.wait(90) == 1
    assert not alive(started)
