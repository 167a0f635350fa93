"""The pods' own commands, variables and hooks. Each pod is a Ray node on loopback, with a log of its own."""

import json
import os
import secrets
import shlex
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
import yaml

from deployments.cli.server_process import alive, free_port, running
from tests.k8s.render import DEMO_MODEL, container, container_command, pods, serve_config
from tests.support.http import sampled, streamed_text, wait_for

PODS = "multi-node"
# `ray start` adds no second node to a cluster on loopback. This makes the same node, with the same handler of SIGTERM.
WORKER = """
import os, time
from ray._private.node import Node
from ray._private.parameter import RayParams

ports = dict(min_worker_port=0, max_worker_port=0, node_manager_port=0, dashboard_agent_listen_port=None)
sockets = {f"{name}_socket_name": os.path.expanduser(f"~/{name}") for name in ("plasma_store", "raylet")}
Node(RayParams(gcs_address=os.environ["RAY_ADDRESS"], num_cpus=2, object_store_memory=10**8, **ports, **sockets))
print("Ray runtime started", flush=True)
time.sleep(3600)
"""


@pytest.mark.parametrize("pod", ["head", "ingress", "model"])
@pytest.mark.parametrize(("volume", "hub"), [(0o777, None), (0o777, 0o777), (0o555, None), (0o777, 0o555)])
def test_a_pod_that_cannot_write_to_the_cache_says_so_and_uses_its_own_disk(pod, volume, hub):
    with tempfile.TemporaryDirectory() as folder:
        if hub:
            Path(folder, "hub").mkdir()
            Path(folder, "hub").chmod(hub)
        Path(folder).chmod(volume)
        done = subprocess.run(
            container_command(pods(PODS)[pod], "printenv HF_HOME"),
            env={"HF_HOME": folder, "HOME": "/home/ray"},
            user=1000 if os.getuid() == 0 else None,  # root can write anywhere
            capture_output=True,
            text=True,
            check=True,
        )

    if 0o555 in (volume, hub):
        assert done.stdout == "/home/ray/models\n"
        assert "cannot write to the model cache" in json.loads(done.stderr.splitlines()[-1])["message"]
    else:
        assert (done.stdout, done.stderr) == (f"{folder}\n", "")


def test_a_read_only_cache_that_is_filled_is_still_read():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "hub", "models--someone--model").mkdir(parents=True)
        Path(folder).chmod(0o555)
        shown = subprocess.check_output(
            container_command(pods(PODS)["model"], "printenv HF_HUB_CACHE XDG_CACHE_HOME"),
            env={"HF_HOME": folder, "HOME": "/home/ray"},
            user=1000 if os.getuid() == 0 else None,
            text=True,
        )
    assert shown.split() == [f"{folder}/hub", "/home/ray/models/compiled"]


class Pods:
    """Stands in for KubeRay and the kubelet."""

    def __init__(self, stack):
        self._stack, self._port, self._gcs_port = stack, free_port(), free_port()
        self._folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        self._shared = {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "HF_HOME": self._folder,
            "RAY_ADDRESS": f"127.0.0.1:{self._gcs_port}",
            "MAX_WAITING_TOKENS": "20",  # one of TGI's variables, so that the build step has something to log
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
        }
        self.running = {}

    def start(self, name):
        """The head is also the ingress's pod, which saves starting one."""
        head = [
            *("ray", "start", "--head", "--block", "--num-cpus=0", '--resources={"ingress": 1}'),
            *(f"--port={self._gcs_port}", f"--temp-dir={self._folder}", f"--object-store-memory={10**8}"),
            *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
            *("--include-dashboard=false", f"--ray-client-server-port={free_port()}"),
        ]
        command = container_command(self._pod(name), shlex.join(head if name == "head" else ["python", "-c", WORKER]))
        self.running[name] = pod = self._stack.enter_context(self._run(name, command))
        self._stack.callback(self._cut_power, pod)
        wait_for(lambda: "Ray runtime started" in pod.log or pod.process.poll() is not None)
        assert pod.process.poll() is None, pod.log

    def deploy(self, config):
        """The nodes share one address, so there is room for only one proxy."""
        config |= {"proxy_location": "HeadOnly", "http_options": {"host": "127.0.0.1", "port": self._port}}
        (file := Path(self._folder, "serve.yaml")).write_text(yaml.safe_dump(config))
        self._exec("head", ["serve", "run", "--non-blocking", "--address", self._shared["RAY_ADDRESS"], str(file)])

    def evict(self, name):
        self._exec(name, container(self._pod(name))["lifecycle"]["preStop"]["exec"]["command"])
        self.running[name].process.terminate()

    def _pod(self, name):
        return pods(PODS)[name.split("-")[0]]

    def _run(self, name, command):
        own = {each["name"]: each["value"] for each in container(self._pod(name))["env"] if "value" in each}
        return running(command, self._port, own | self._shared | {"RAY_CLOUD_INSTANCE_ID": name})

    def _exec(self, name, command):
        with self._run(name, command) as done:
            assert done.process.wait(120) == 0, done.log

    @staticmethod
    def _cut_power(pod):
        for process in alive(pod.descendants()):
            process.kill()
        pod.process.kill()


@pytest.fixture(scope="module")
def cluster():
    """One replica on two of four model pods."""
    config = serve_config(PODS)
    two_pods = {"device": "cpu", "num_shard": 2, "cpus_per_shard": 1.5}
    config["applications"][0]["args"] = {"model_id": str(DEMO_MODEL), "json_output": True, **two_pods}
    with ExitStack() as stack:
        started = Pods(stack)
        started.start("head")
        for number in range(4):
            started.start(f"model-{number}")
        started.deploy(config)
        started.running["head"].wait_until_healthy()
        yield started


def pods_that_logged(cluster, text):
    """A pod is listed once for each line that has the text. Every such line must be JSON."""
    lines = [(name, line) for name, pod in cluster.running.items() for line in pod.log.splitlines() if text in line]
    assert all(json.loads(line)["level"] for _, line in lines)
    return [name for name, _ in lines]


def pods_with(cluster, actor):
    return [name for name, pod in cluster.running.items() if pod.actors(actor)]


def test_each_line_is_once_in_the_log_of_the_pod_that_wrote_it(cluster):
    url, headers = f"{cluster.running['head'].url}/v1/chat/completions", {"X-Request-Id": "find-me"}
    httpx.post(url, json=sampled(0, max_tokens=2), headers=headers, timeout=120).raise_for_status()

    wait_for(lambda: pods_that_logged(cluster, "find-me"))
    assert pods_that_logged(cluster, "find-me") == ["head"]
    assert len(pods_that_logged(cluster, "MAX_WAITING_TOKENS has no effect")) == 1
    assert pods_that_logged(cluster, "MiB of weights") == pods_with(cluster, "Shard")


def test_when_a_pod_with_only_shards_is_evicted_the_replacement_is_up_before_it_goes(cluster):
    server, request = cluster.running["head"], sampled(seed=1, max_tokens=30)
    calm, old = streamed_text(server, request), pods_with(cluster, "Shard")
    [evicted] = set(old) - set(pods_with(cluster, "Scheduler"))
    [shard] = cluster.running[evicted].shards()

    cluster.evict(evicted)
    during = []
    while alive([shard]):
        assert streamed_text(server, request) == calm
        during.append(len(pods_with(cluster, "Shard")))

    assert 4 in during
    assert streamed_text(server, request) == calm
    assert server.metrics()["qwen2vl_resumes_total"] == 0
    cluster.running[evicted].process.wait(120)  # long before the end of its grace period
