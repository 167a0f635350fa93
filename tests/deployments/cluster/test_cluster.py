"""The CPU overlay's Serve config, on nodes like its pods. Each test goes on from the last."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import pytest

from deployments.cli.server_process import alive
from engine.local import Options
from tests.k8s.render import DEMO_MODEL, node_resources, serve_config
from tests.support.chats import CHATS
from tests.support.cluster import cluster
from tests.support.http import assert_served_answer_agrees, sampled, streamed_text, wait_for

# A small batch and little patience, so that a small load moves it quickly.
NIMBLE = {"model_id": str(DEMO_MODEL), "max_batch_size": 3, "scale_down_delay": 5, "max_total_tokens": 16384}


def overlay(**args):
    config = serve_config("cpu-demo")
    config["applications"][0]["args"] |= NIMBLE | args
    return config


@pytest.fixture(scope="module")
def deployed():
    resources = node_resources("cpu-demo")
    with cluster() as (server, nodes):
        kinds = {nodes.add(resources[kind]): kind for kind in ("head", "ingress", "model", "model", "model")}
        nodes.deploy(overlay())
        server.wait_until_healthy()
        yield server, nodes, kinds


@contextmanager
def load(server, clients, or_else=()):
    """Each client streams one request after another. Every answer must equal the one that it got alone, or `or_else`'s.

    Yields a growing list: which client each answer went to.
    """
    requests = [sampled(seed, max_tokens=60) for seed in range(3)]
    calm, stop = [streamed_text(server, request) for request in requests], threading.Event()
    answered = []

    def ask(client):
        n = client % len(requests)
        while not stop.is_set():
            assert streamed_text(server, requests[n]) in (calm[n], *or_else[n : n + 1])
            answered.append(client)

    with ThreadPoolExecutor(clients) as pool:
        asking = [pool.submit(ask, client) for client in range(clients)]
        try:
            yield answered
        finally:
            stop.set()
    for client in asking:
        client.result()


def test_each_part_lands_on_its_own_kind_of_node(deployed):
    _, nodes, kinds = deployed
    placed = {name: [kinds[node] for node in nodes.replicas(name)] for name in ("Metrics", "Ingress", "Scheduler")}
    assert placed == {"Metrics": ["head"], "Ingress": ["ingress"], "Scheduler": ["model"]}


def test_load_takes_the_model_to_three_replicas_and_back_and_a_lost_node_loses_no_stream(deployed):
    server, nodes, _ = deployed
    with load(server, clients=9) as answered:
        wait_for(lambda: len(nodes.replicas("Scheduler")) == 3, 240, every=1)
        shard = server.shards()[0]
        [node] = [node for node in nodes.replicas("Scheduler") if node in " ".join(shard.parent().cmdline())]
        shard.suspend()  # a stream is over sooner than a node is removed, unless it is held
        try:
            answered.clear()
            wait_for(lambda: len(answered) >= 27 and len(set(answered[-27:])) < 9)  # one has missed three rounds
            nodes.remove(node)
        finally:
            with suppress(psutil.NoSuchProcess):
                shard.kill()
    assert server.metrics()["qwen2vl_resumes_total"] > 0
    with load(server, clients=1):
        wait_for(lambda: len(nodes.replicas("Scheduler")) == len(server.shards()) == 1, 240, every=1)
    metrics = server.metrics()
    assert metrics["tgi_request_success"] == metrics["tgi_request_count"]


def test_under_load_failed_updates_and_a_change_of_model_lose_no_request(deployed, tiny, engine, tmp_path):
    server, nodes, _ = deployed
    nodes.add(node_resources("cpu-demo")["ingress"])  # as Ray's autoscaler would, for the new ingress
    damaged = shutil.copytree(tiny, tmp_path / "damaged")
    for weights in damaged.glob("*.safetensors"):
        weights.write_bytes(b"")
    rules = {"max_tokens": 60, "temperature": 1.2, "frequency_penalty": 0.3, "ignore_eos": True}
    new = [engine.chat(CHATS["one image"], Options(seed=seed, **rules)).text for seed in range(3)]

    def update(model, status, because=""):
        config = overlay(model_id=str(model), max_replicas=1, max_total_tokens=4096)
        config["applications"][0]["deployments"][1]["max_constructor_retry_count"] = 1
        nodes.deploy(config)
        wait_for(lambda: (now := nodes.status())[0] == status and because in now[1], every=0.5)
        wait_for(lambda: server.metrics()["qwen2vl_update_failed"] == (status == "DEPLOY_FAILED"), 30)  # it is cached

    update(tmp_path / "misspelt", "DEPLOY_FAILED", "misspelt is not a folder")  # this also stops the scaling
    with load(server, clients=2, or_else=new) as answered:
        [shard] = server.shards()
        shard.kill()  # Serve still heals after a config that could not be built
        assert streamed_text(server, sampled(0, max_tokens=60)) != new[0]
        serving = server.shards() + server.actors("Ingress")
        update(damaged, "DEPLOY_FAILED", "safetensors")
        assert alive(serving) == serving
        answered.clear()
        wait_for(lambda: len(set(answered)) == 2)
        update(tiny, "RUNNING")
    assert streamed_text(server, sampled(0, max_tokens=60)) == new[0]


def test_an_update_to_a_model_across_two_nodes_lets_a_stream_finish(deployed, tiny, reference):
    server, nodes, _ = deployed
    config = overlay(model_id=str(tiny), num_shard=2, cpus_per_shard=1.5, max_replicas=1)
    ingress, scheduler = config["applications"][0]["deployments"]
    scheduler["placement_group_strategy"] = "PACK"
    ingress["max_surge_percent"] = scheduler["max_surge_percent"] = 0  # no autoscaler would add the nodes for it
    [old_ingress], [old_shard] = server.actors("Ingress"), server.shards()
    request = sampled(seed=5, max_tokens=100)
    calm = streamed_text(server, request)

    def update():
        old_shard.suspend()  # so that the stream is still open when Serve stops its replicas
        earlier = len(server.log)
        nodes.deploy(config)
        wait_for(lambda: "Stopping 1 replicas of Deployment(name='Scheduler'" in server.log[earlier:])
        old_shard.resume()

    assert streamed_text(server, request, update) == calm
    wait_for(lambda: not old_ingress.is_running())
    server.wait_until_healthy()
    assert len({shard.ppid() for shard in server.shards()}) == 2  # a node's workers are its raylet's children
    assert_served_answer_agrees(server, CHATS["several images"], reference)
