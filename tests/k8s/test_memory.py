"""Each pod's memory limit against all its budgets at once. docs/deployment.md says where the allowances come from."""

import shlex
from dataclasses import replace

import pytest
from ray._private.ray_constants import DEFAULT_OBJECT_STORE_MEMORY_PROPORTION
from ray.autoscaler._private.kuberay.utils import parse_quantity

from deployments.cli.parser import build_parser
from deployments.ingress.admission import Admission
from deployments.settings.definition import to_engine_config
from deployments.settings.sources import load_settings, read_launch
from engine.media.documents.pdfium_pool import _KEPT_BYTES
from engine.planning.fit import GIB, Hardware, fullest_rank
from tests.k8s.render import DEMO_MODEL, K8S, OVERLAYS, container, manifests, ray_service, serve_config

USABLE = 0.95  # of the limit. Beyond it, Ray's memory monitor kills a process.

# What processes take besides their budgets. The first three are rounded up from idle ones.
RAY_NODE = 0.75 * GIB  # `ray start`, the raylet, its agents and Serve's proxy
RAY_HEAD = 3 * GIB  # the control store, the dashboard, Serve's controller, Metrics, and the build step with torch
PROCESS = 0.5 * GIB  # an ingress, a scheduler or a batch job's own process, with its tokenizer
GPU_SHARD = 4 * GIB  # an estimate: torch, CUDA's libraries, NCCL's share of /dev/shm, and a tensor that is loading
FEATURE_BYTES = 4 * 4096 * 2  # for a token of Qwen3-VL-8B, whose four levels are far wider than Qwen2-VL's one


def limit(group):
    return int(parse_quantity(container(group["template"])["resources"]["limits"]["memory"]))


def object_store(group):
    """It is in /dev/shm, where a page that has been written counts against the pod for good."""
    return int(
        group["rayStartParams"].get("object-store-memory", DEFAULT_OBJECT_STORE_MEMORY_PROPORTION * limit(group))
    )


def assert_covered(group, **parts):
    parts |= {"node": RAY_NODE, "object_store": object_store(group)}
    assert sum(parts.values()) <= USABLE * limit(group), {name: round(size / GIB, 2) for name, size in parts.items()}


def ingress(settings, group, host_memory):
    """The budgets of an ingress, or of a batch job's worker."""
    admission = Admission(settings, host_memory)
    pixels, requests = admission.pixels.size, admission._max_bytes - admission.pixels.size
    assert pixels <= object_store(group)  # or Ray would write pictures to the disk
    assert 2 * settings.payload_limit + settings.max_download_bytes <= requests  # one alone may pass the budget
    largest_file = max(settings.payload_limit, settings.max_download_bytes)
    return {
        "process": PROCESS,
        "requests": requests,
        "pixels": pixels,
        "pixel_cache": settings.max_cached_pixel_bytes,
        "decoding": settings.max_decoding_bytes,
        "pdfs": settings.max_render_processes * (settings.max_render_bytes + 2 * (_KEPT_BYTES + largest_file)),
    }


def replica(settings, group):
    """The scheduler, and the shards that one pod holds."""
    if settings.device == "cuda":
        gpus = int(container(group["template"])["resources"]["limits"]["nvidia.com/gpu"])
        return {"scheduler": PROCESS, "shards": gpus * GPU_SHARD}
    config = replace(to_engine_config(settings, "cpu", settings.num_shard), model_id=str(DEMO_MODEL))
    plan = fullest_rank(config, config.read_spec(), Hardware(gpu=False, memory=limit(group), itemsize=4))
    cache = settings.max_batch_total_tokens * plan.kv_bytes_per_token + plan.states + plan.image_cache
    return {"scheduler": PROCESS, "shards": settings.num_shard * (plan.overhead + plan.weights + plan.step + cache)}


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_the_servers_pods_cover_their_budgets(overlay):
    cluster = ray_service(overlay)["spec"]["rayClusterConfig"]
    settings = load_settings({}, {}, serve_config(overlay)["applications"][0]["args"])
    groups = {group["groupName"]: group for group in cluster["workerGroupSpecs"]}

    budgets = ingress(settings, groups["ingress"], host_memory=limit(groups["ingress"]))
    assert_covered(groups["ingress"], **budgets, proxy=budgets["requests"])  # the proxy may hold each body again
    assert_covered(groups["model"], **replica(settings, groups["model"]))
    assert_covered(cluster["headGroupSpec"], head=RAY_HEAD)
    if settings.disaggregated_encoder:
        assert settings.max_prefetched_image_tokens * FEATURE_BYTES <= object_store(groups["model"])
        cache = settings.max_cached_image_tokens * FEATURE_BYTES
        assert_covered(groups["encoder"], process=PROCESS, torch=GPU_SHARD, cache=cache)


def test_a_batch_jobs_pods_cover_their_budgets():
    [job] = [manifest["spec"] for manifest in manifests(K8S / "batch") if manifest["kind"] == "RayJob"]
    settings = read_launch(vars(build_parser().parse_args(shlex.split(job["entrypoint"])[1:])), {}, {}).settings
    [model] = job["rayClusterSpec"]["workerGroupSpecs"]

    assert_covered(model, **replica(settings, model), **ingress(settings, model, host_memory=0))
    assert_covered(job["rayClusterSpec"]["headGroupSpec"], head=RAY_HEAD, job=PROCESS)


def test_two_of_the_demos_clusters_fit_on_the_node_that_the_docs_ask_for():
    cluster = ray_service("cpu-demo")["spec"]["rayClusterConfig"]
    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    containers = [cluster["autoscalerOptions"], *(container(group["template"]) for group in groups)]

    # Kubernetes' own pods and KubeRay ask for a little over one CPU and one GiB.
    for resource, room in (("cpu", 4 - 1.25), ("memory", (12 - 1.25) * GIB)):
        assert 2 * sum(parse_quantity(each["resources"]["requests"][resource]) for each in containers) <= room
