"""Starting, overloading and stopping real servers."""

import asyncio
import http.client
import json
import random
import secrets
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from deployments.cli.server_process import alive, free_port, qwen2vl_serve, running
from engine.local import Engine, EngineConfig
from scripts.models.standin import write_standin
from tests.support.addresses import has_ipv6
from tests.support.api import local_api
from tests.support.chats import CHATS, A, image_part, user
from tests.support.http import assert_served_answer_agrees, client_of, endless_stream, post, wait_for

CONFIGS = Path(__file__).parents[3] / "configs"


def cluttered(folder, tiny, *modules):
    """A working directory with the checkpoint as `model`, and with files that have the names of other modules."""
    (folder / "model").symlink_to(tiny)
    for name in modules:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(f"raise SystemExit('The working directory gave {name}.')")
    return folder


def assert_an_offer_of_http2_is_ignored(server):
    """Java's client makes one on every request, and sends the body in a second packet."""
    body = json.dumps({"messages": CHATS["text"], "max_tokens": 2}).encode()
    head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n" % len(body)
    head += b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n\r\n"
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), 120) as connection:
        for first, second in [(head + body, b""), (head, body)]:
            connection.sendall(first)
            httpx.get(f"{server.url}/-/healthz")  # after this, the proxy has read the first packet
            connection.sendall(second)
            reply = http.client.HTTPResponse(connection)
            reply.begin()
            assert (reply.status, json.load(reply)["usage"]["completion_tokens"]) == (200, 2)


class TestOneAtATime:
    @pytest.fixture(scope="class")
    @staticmethod
    def home(tmp_path_factory):
        folder = tmp_path_factory.mktemp("home")
        (folder / "pictures").mkdir()
        (folder / "pictures" / "a.png").write_bytes(A)
        return folder

    @pytest.fixture(scope="class")
    @staticmethod
    def narrow(tiny, home, tmp_path_factory):
        modules = ["engine.py", "deployments/__init__.py", "fastapi.py", "torch.py", "yaml.py", "uvicorn/__init__.py"]
        folder = cluttered(tmp_path_factory.mktemp("work"), tiny, *modules)
        flags = "--num-shard 2 --dtype float32 --max-batch-size 1 --max-concurrent-requests 2".split()
        flags += "--allowed-media-hosts 127.0.0.1 --graceful-termination-timeout 20".split()
        flags += "--model-id model --max-total-tokens 1000000 --allowed-local-media-path ~/pictures".split()
        with qwen2vl_serve(*flags, variables={"HOME": str(home)}, cwd=folder) as server:
            server.wait_until_healthy()
            yield server

    def test_a_tilde_in_the_media_path_is_the_users_home(self, narrow, home):
        messages = user(image_part((home / "pictures" / "a.png").as_uri()))
        assert post(narrow, messages=messages, max_tokens=1).status_code == 200

    def test_rays_workers_keep_the_working_directory_for_relative_paths_in_variables(self, narrow):
        assert {shard.cwd() for shard in narrow.shards()} == {psutil.Process(narrow.process.pid).cwd()}

    def test_an_offer_of_http2_is_ignored(self, narrow):
        assert_an_offer_of_http2_is_ignored(narrow)

    def test_a_full_queue_gets_429_and_disconnects_free_it(self, narrow):
        with endless_stream(narrow), endless_stream(narrow):
            response = post(narrow, stream=True)
            assert response.status_code == 429
            assert "2 requests (--max-concurrent-requests)" in response.json()["error"]["message"]
            assert narrow.is_healthy()
        # One request runs at a time, so this one ends only if the endless ones were cancelled.
        wait_for(lambda: post(narrow, max_tokens=2).status_code == 200)

    def test_giving_up_on_a_whole_reply_cancels_it(self, narrow):
        body = {"messages": CHATS["text"], "ignore_eos": True}
        for headers in ({}, {}, {}, {"Connection": "Upgrade", "Upgrade": "h2c"}):
            with pytest.raises(httpx.ReadTimeout):
                httpx.post(f"{narrow.url}/v1/chat/completions", json=body, headers=headers, timeout=1)
            wait_for(lambda: narrow.metrics()["qwen2vl_requests_open"] == 0)
            wait_for(lambda: post(narrow, max_tokens=2).status_code == 200)

    def test_a_storm_of_disconnects_harms_nothing(self, narrow):
        async def storm():
            rng = random.Random(0)

            async def leave_early(client):
                body = {"messages": CHATS["text"], "ignore_eos": True, "stream": rng.random() < 0.5}
                route = rng.choice([("POST", "/v1/chat/completions"), ("GET", "/health")])
                with suppress(TimeoutError):
                    async with asyncio.timeout(rng.uniform(0.01, 0.3)):
                        assert (await client.request(*route, json=body)).status_code in (200, 429)

            async with httpx.AsyncClient(base_url=narrow.url) as client:
                for _ in range(25):
                    await asyncio.gather(*(leave_early(client) for _ in range(30)))

        shards = narrow.shards()
        asyncio.run(storm())
        wait_for(lambda: post(narrow, max_tokens=2).status_code == 200)
        assert alive(shards) == shards
        held = ("qwen2vl_requests_open", "tgi_queue_size", "tgi_batch_current_size", "qwen2vl_kv_pages_used")
        wait_for(lambda: not any(map(narrow.metrics().get, held)))

    def test_health_notices_a_shard_that_freezes_in_a_step(self, narrow):
        shard = narrow.shards()[1]
        with endless_stream(narrow):
            shard.suspend()
            try:
                assert httpx.get(f"{narrow.url}/health", timeout=30).status_code == 503
            finally:
                shard.resume()
        wait_for(narrow.is_healthy)

    def test_the_proxy_answers_in_json_for_an_ingress_that_freezes_and_dies(self, narrow):
        [ingress] = narrow.actors("Ingress")
        wait_for(lambda: narrow.metrics()["tgi_batch_current_size"] == 0)  # it may still count the last test's request
        with ThreadPoolExecutor(1) as pool:
            whole = pool.submit(post, narrow, ignore_eos=True)
            wait_for(lambda: narrow.metrics()["tgi_batch_current_size"] == 1)
            ingress.suspend()
            try:
                health = httpx.get(f"{narrow.url}/health", timeout=30)
            finally:
                ingress.kill()
        assert health.status_code == 503
        assert health.json()["error"]["message"].startswith("No ingress can answer")
        assert (whole.result().status_code, whole.result().headers["retry-after"]) == (503, "1")
        assert whole.result().json()["error"]["message"].startswith("The ingress was lost")
        narrow.wait_until_healthy()

    def test_only_the_replicas_grpc_ports_listen_beyond_loopback(self, narrow):
        outward = [
            process.cmdline()[0]
            for process in alive(narrow.descendants())
            for connection in process.net_connections()
            if connection.status == psutil.CONN_LISTEN and not connection.laddr.ip.endswith("127.0.0.1")
        ]
        assert sorted(name.strip() for name in outward) == [
            "ray::ServeReplica:qwen2vl:Ingress",
            "ray::ServeReplica:qwen2vl:Metrics",
            "ray::ServeReplica:qwen2vl:Scheduler",
        ]

    def test_sigterm_lets_a_stream_and_a_fetch_finish_and_then_stops_everything(self, narrow):
        started = narrow.descendants()
        with socket.create_server(("127.0.0.1", 0)) as host, ThreadPoolExecutor(1) as pool:
            messages = user(image_part(f"http://127.0.0.1:{host.getsockname()[1]}/a.png"))
            fetching = pool.submit(post, narrow, messages=messages, max_tokens=2)
            with host.accept()[0] as fetch, endless_stream(narrow, max_tokens=100) as stream:
                narrow.process.send_signal(signal.SIGTERM)
                assert list(stream)[-1].choices[0].finish_reason == "length"
                wait_for(lambda: "The server is stopping" in post(narrow, max_tokens=1).text)
                assert not narrow.is_healthy()
                fetch.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(A), A))
                assert fetching.result().status_code == 200
        assert narrow.process.wait(90) == 0
        assert not alive(started)


FAILS_IN_A_SHARD = ["--device", "cpu", "--attention-backend", "torch-flash"]


def assert_exits_with_the_shards_cause_and_leaves_nothing(server, seen_before=()):
    seen = set(seen_before)
    wait_for(lambda: seen.update(server.descendants()) or server.process.poll() is not None, 240)
    assert server.process.returncode == 1
    assert server.log.splitlines()[-1].startswith("qwen2vl: The torch-flash kernel for decode failed")
    assert len(seen) > 5
    assert not alive(seen)


def test_a_start_that_fails_inside_a_shard_exits_with_the_cause_and_leaves_nothing(tiny):
    with qwen2vl_serve("--model-id", tiny, "--num-shard", 2, *FAILS_IN_A_SHARD) as server:
        assert_exits_with_the_shards_cause_and_leaves_nothing(server)


def test_the_command_listens_on_both_kinds_of_address_and_exits_if_the_first_start_from_zero_fails(tiny):
    key = secrets.token_hex()  # one that no one else knows, since :: is every interface
    flags = ["--model-id", tiny, "--hostname", "::", "--min-replicas", 0, *FAILS_IN_A_SHARD]
    with qwen2vl_serve(*flags, variables={"API_KEY": key}) as server:
        server.wait_until_serving()
        wait_for(lambda: "qwen2vl -- Serving" in server.log)
        for host in ["127.0.0.1", "[::1]"] if has_ipv6() else ["127.0.0.1"]:
            assert httpx.get(server.url.replace("127.0.0.1", host) + "/health", timeout=30).status_code == 200
        started = server.descendants()
        with httpx.Client(base_url=server.url, headers={"Authorization": f"Bearer {key}"}, timeout=300) as client:
            reply = client.post("/v1/chat/completions", json={"messages": CHATS["text"]})
        assert "The model failed to start" in reply.json()["error"]["message"]
        assert_exits_with_the_shards_cause_and_leaves_nothing(server, started)


def test_reserving_more_cpus_than_ray_has_exits_with_the_cause(tiny):
    with qwen2vl_serve("--model-id", tiny, "--cpus-per-shard", 9999) as server:
        assert server.process.wait(120) == 1
        assert "Lower --cpus-per-shard" in server.log.splitlines()[-1]
        assert "Traceback" not in server.log


def test_a_timeout_in_rays_start_ends_in_a_plain_message(tiny):
    with qwen2vl_serve("--model-id", tiny, variables={"RAY_gcs_server_port_wait_time_s": "0"}) as server:
        assert server.process.wait(120) == 1
        assert server.log.splitlines()[-1].startswith("qwen2vl: Ray did not start: ")
        assert "Traceback" not in server.log


def test_an_interrupt_while_ray_starts(tiny):
    with qwen2vl_serve("--model-id", tiny) as server:
        wait_for(lambda: "Started a local Ray instance" in server.log, every=0.01)
        started = server.descendants()
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(90) == 0
        assert not alive(started)


def serve_run(folder, variables):
    """The shipped config on a free port, under Ray's own command."""
    config = yaml.safe_load((CONFIGS / "qwen2vl.yaml").read_text())
    config["http_options"]["port"] = port = free_port()
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    command = [str(Path(sys.executable).with_name("serve")), "run", "--address", "local", str(folder / "config.yaml")]
    return running(command, port, variables, cwd=folder)


def test_serve_run_with_eight_shards(tiny, reference, tmp_path):
    folder = cluttered(tmp_path, tiny, "engine.py", "transformers.py", "safetensors/__init__.py")
    with serve_run(folder, {"MODEL_ID": "model", "NUM_SHARD": "8", "DTYPE": "float32"}) as server:
        server.wait_until_healthy()
        assert len(server.shards()) == 8
        assert_served_answer_agrees(server, CHATS["multi-turn"], reference)
        assert_an_offer_of_http2_is_ignored(server)


def test_trained_weights_chat_sensibly(tmp_path):
    try:
        write_standin("smollm", tmp_path / "smollm")
    except OSError as error:
        pytest.skip(f"SmolLM2 cannot be downloaded: {error}")
    with local_api(Engine(EngineConfig(str(tmp_path / "smollm"), max_batch_total_tokens=8192))) as api:
        for country, capital in [("France", "Paris"), ("Japan", "Tokyo"), ("Italy", "Rome")]:
            question = [{"role": "user", "content": f"What is the capital of {country}?"}]
            stream = client_of(api).chat.completions.create(model="m", messages=question, stream=True, max_tokens=30)
            assert capital in "".join(chunk.choices[0].delta.content for chunk in stream)
