"""Each overlay against Ray's schema, our settings and its own pods. scripts/check_k8s.py covers Kubernetes' side."""

import math
import re
import shlex
import shutil
import subprocess
from pathlib import PurePosixPath
from pkgutil import resolve_name

import pytest
import yaml
from ray._common.utils import import_attr
from ray.serve._private import constants
from ray.serve.config import HTTPOptions
from ray.serve.schema import DeploymentSchema, ServeApplicationSchema, ServeDeploySchema

from deployments.app import build, bundles
from deployments.proxy import middleware as proxy
from deployments.proxy.middleware import CONNECTION_SECONDS
from deployments.settings.definition import Settings, to_engine_config
from deployments.settings.sources import check_serve_args, load_settings, variable_name
from tests.k8s.render import (
    DEMO_MODEL,
    K8S,
    OVERLAYS,
    ROOT,
    container,
    container_command,
    manifests,
    node_resources,
    of_kind,
    pods,
    ray_service,
    serve_config,
)

PODS_PER_REPLICA = {"cpu-demo": 1, "one-gpu": 1, "multi-gpu": 1, "multi-node": 2, "encoder-pool": 1}
every_overlay = pytest.mark.parametrize("overlay", OVERLAYS)


def application(overlay):
    [only] = serve_config(overlay)["applications"]
    return only


def settings_of(overlay):
    return load_settings({}, {}, application(overlay)["args"])


def options(overlay, deployment):
    return next(given for given in application(overlay)["deployments"] if given["name"] == deployment)


def variables(pod):
    return {variable["name"]: variable for variable in container(pod)["env"]}


def selects(selector, labels):
    listed = all(labels.get(rule["key"]) in rule["values"] for rule in selector.get("matchExpressions", []))
    return listed and selector.get("matchLabels", {}).items() <= labels.items()


def copies_that_fit(wanted, offered):
    return min(math.floor(offered.get(name, 0) / amount + 1e-9) for name, amount in wanted.items() if amount)


def total(demands):
    return {name: sum(demand.get(name, 0) for demand in demands) for demand in demands for name in demand}


@every_overlay
def test_ray_knows_every_key_of_the_serve_config(overlay):
    config, given = serve_config(overlay), application(overlay)
    parsed = ServeDeploySchema.model_validate(config)

    # Ray ignores what it does not know, so a misspelt key would pass the line above.
    assert set(config) <= set(ServeDeploySchema.model_fields)
    assert set(config["http_options"]) <= set(type(parsed.http_options).model_fields)
    assert set(given) <= set(ServeApplicationSchema.model_fields)
    for deployment in given["deployments"]:
        assert set(deployment) <= set(DeploymentSchema.model_fields)
    assert given["import_path"] == f"{build.__module__}:{build.__name__}"
    controller = config["controller_options"]["runtime_env"]["env_vars"]
    assert controller["RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS"] == "1"
    assert import_attr(controller["RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH"]) is proxy.set_up
    assert all(hasattr(constants, name) for name in controller)


@every_overlay
def test_the_args_are_settings_that_need_no_gpu_on_the_head_and_that_no_variable_overrides(overlay):
    check_serve_args(application(overlay)["args"])
    settings = settings_of(overlay)

    assert settings.device != "auto"
    assert settings.num_shard
    for pod in pods(overlay).values():
        assert set(variables(pod)) & set(map(variable_name, Settings.model_fields)) == {"API_KEY"}


@every_overlay
def test_a_model_replica_fills_whole_model_pods_and_fits_no_other(overlay):
    settings, nodes, count = settings_of(overlay), node_resources(overlay), PODS_PER_REPLICA[overlay]
    scheduler, *shards = bundles(settings, to_engine_config(settings, settings.device, settings.num_shard))

    fullest_pod = total([scheduler, *shards[: math.ceil(len(shards) / count)]])
    assert copies_that_fit(fullest_pod, nodes["model"]) == 1
    assert total(shards).get("GPU", 0) == count * nodes["model"].get("GPU", 0)
    assert options(overlay, "Scheduler")["placement_group_strategy"] == ("STRICT_PACK" if count == 1 else "PACK")
    for bundle in (scheduler, *shards):
        assert [name for name, offered in nodes.items() if copies_that_fit(bundle, offered)] == ["model"]


@every_overlay
def test_an_ingress_replica_fills_an_ingress_pod_and_fits_no_other(overlay):
    actor = options(overlay, "Ingress")["ray_actor_options"]
    wanted = {"CPU": actor["num_cpus"], **actor["resources"]}

    fits = {name: copies_that_fit(wanted, offered) for name, offered in node_resources(overlay).items()}
    assert {name: copies for name, copies in fits.items() if copies} == {"ingress": 1}


def test_an_encoder_fills_an_encoder_pod_and_fits_no_other():
    actor, templates = options("encoder-pool", "Encoder")["ray_actor_options"], pods("encoder-pool")
    wanted = {"CPU": actor["num_cpus"], "GPU": actor["num_gpus"], **actor["resources"]}

    fits = {name: copies_that_fit(wanted, offered) for name, offered in node_resources("encoder-pool").items()}
    assert fits == {"head": 0, "ingress": 0, "model": 0, "encoder": 1}
    assert settings_of("encoder-pool").disaggregated_encoder
    assert templates["encoder"]["spec"]["tolerations"] == templates["model"]["spec"]["tolerations"]


@every_overlay
def test_the_service_reaches_only_the_proxies_of_ingress_pods(overlay):
    spec, config = ray_service(overlay)["spec"], serve_config(overlay)
    [port] = spec["serveService"]["spec"]["ports"]

    reached = {
        name: defined["containerPort"]
        for name, pod in pods(overlay).items()
        for defined in container(pod).get("ports", [])
        if defined["name"] == port["targetPort"]
    }
    assert reached == {"ingress": config["http_options"]["port"]}
    assert (config["proxy_location"], config["http_options"]["host"]) == ("EveryNode", "0.0.0.0")


@pytest.mark.parametrize("overlay", [name for name in OVERLAYS if name != "cpu-demo"])
def test_gpu_pods_share_a_node_only_with_each_other(overlay):
    templates = pods(overlay)
    [rule] = templates["model"]["spec"]["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]

    avoided = {name for name, pod in templates.items() if selects(rule["labelSelector"], pod["metadata"]["labels"])}
    assert avoided == {"head", "ingress"}


@every_overlay
def test_an_update_has_room_for_new_replicas_and_time_for_open_streams(overlay):
    spec, settings = ray_service(overlay)["spec"], settings_of(overlay)
    groups = {group["groupName"]: group for group in spec["rayClusterConfig"]["workerGroupSpecs"]}

    moved_within = CONNECTION_SECONDS + HTTPOptions().keep_alive_timeout_s
    assert spec["rayClusterDeletionDelaySeconds"] > moved_within + settings.graceful_termination_timeout
    service, namespace = spec["serveService"], ray_service(overlay)["metadata"]["namespace"]
    url = f"http://{service['metadata']['name']}.{namespace}.svc:{service['spec']['ports'][0]['port']}"
    assert yaml.safe_load(spec["serveConfigV2"])["applications"][0]["args"]["previous_server_url"] == url
    for group, deployment, most in (
        ("ingress", "Ingress", settings.ingress_replicas[1]),
        ("model", "Scheduler", settings.replicas[1] * PODS_PER_REPLICA[overlay]),
    ):
        pod = groups[group]["template"]
        drain = float(variables(pod)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"]["value"])
        assert settings.graceful_termination_timeout < drain < pod["spec"]["terminationGracePeriodSeconds"]
        assert options(overlay, deployment)["max_surge_percent"] > 0
        assert groups[group]["maxReplicas"] >= 2 * most
    for budget in of_kind(overlay, "PodDisruptionBudget"):
        assert budget["spec"]["minAvailable"] < settings.min_ingress_replicas  # or no node could be drained


@every_overlay
def test_an_edit_of_the_serve_config_changes_the_spec_that_kuberay_hashes(overlay, tmp_path):
    folder = shutil.copytree(K8S, tmp_path / "k8s") / "overlays" / overlay
    file = folder / "serve.yaml"
    file.write_text(file.read_text().replace("json_output: true", "json_output: false"))
    before = ray_service(overlay)["spec"]
    [after] = [manifest["spec"] for manifest in manifests(folder) if manifest["kind"] == "RayService"]

    # KubeRay's hash covers the pod templates, all but their tolerations and scheduling gates.
    heads = [spec["rayClusterConfig"]["headGroupSpec"]["template"]["metadata"] for spec in (before, after)]
    assert heads[0] != heads[1]
    for spec, head in zip((before, after), heads, strict=True):
        assert spec["serveConfigV2"] in head["annotations"].values()  # whole, so an edit of any other line counts too
    assert before["upgradeStrategy"] == {"type": "NewCluster"}


@every_overlay
def test_only_the_api_is_open_to_strangers(overlay):
    labels = {name: pod["metadata"]["labels"] for name, pod in pods(overlay).items()}
    policies = [policy["spec"] for policy in of_kind(overlay, "NetworkPolicy")]

    def open_to(source, namespace):
        def admits(peer):
            spaces = peer.get("namespaceSelector", {"matchLabels": {"kubernetes.io/metadata.name": "qwen2vl"}})
            return selects(spaces, {"kubernetes.io/metadata.name": namespace}) and selects(peer["podSelector"], source)

        return {
            (name, port["port"])
            for name in labels
            for policy in policies
            if selects(policy["podSelector"], labels[name])
            for rule in policy["ingress"]
            if "from" not in rule or any(map(admits, rule["from"]))
            for port in rule.get("ports", [{"port": "all"}])
        }

    api = ("ingress", serve_config(overlay)["http_options"]["port"])
    assert open_to({}, "qwen2vl") == open_to(labels["model"], "default") == {api}
    assert open_to({"app.kubernetes.io/component": "kuberay-operator"}, "kuberay-system") == {api, ("head", 8265)}
    for source in labels.values():  # which also shows that a policy covers each pod
        assert open_to(source, "qwen2vl") >= {(name, "all") for name in labels}


@every_overlay
def test_every_pod_has_the_same_image_the_key_the_cache_and_shared_memory(overlay):
    templates = pods(overlay).values()
    claims = {claim["metadata"]["name"] for claim in of_kind(overlay, "PersistentVolumeClaim")}

    [image] = {container(pod)["image"] for pod in templates}
    assert ":" in image
    for pod in templates:
        volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in container(pod)["volumeMounts"]}
        claim = mounted[variables(pod)["HF_HOME"]["value"]].get("persistentVolumeClaim")
        assert ({claim["claimName"]} if claim else set()) == claims
        assert mounted["/dev/shm"]["emptyDir"]["medium"] == "Memory"
        assert not variables(pod)["API_KEY"]["valueFrom"]["secretKeyRef"].get("optional")  # or it could start open
        assert variables(pod)["RAY_USAGE_STATS_ENABLED"]["value"] == "0"


def test_compiled_kernels_go_beside_the_model(tmp_path):
    pod = pods("one-gpu")["model"]
    command = container_command(pod, "printenv XDG_CACHE_HOME CUDA_CACHE_PATH")
    folders = subprocess.check_output(command, env={"HF_HOME": str(tmp_path)}, text=True).split()
    assert [PurePosixPath(folder).is_relative_to(tmp_path) for folder in folders] == [True, True]
    cache = pytest.importorskip("triton.runtime.cache")
    assert resolve_name(variables(pod)["TRITON_CACHE_MANAGER"]["value"]) is cache.RemoteCacheManager
    assert issubclass(resolve_name(variables(pod)["TRITON_REMOTE_CACHE_BACKEND"]["value"]), cache.RemoteCacheBackend)


def test_the_image_has_the_user_the_ray_and_the_demo_model_that_the_manifests_expect():
    dockerfile = (K8S / "Dockerfile").read_text()
    lines = [shlex.split(line) for line in re.findall(r"^COPY (?!--from)(.*)", dockerfile, re.MULTILINE)]
    copied = {source: target for *sources, target in lines for source in sources}
    in_context = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)

    assert set(copied) == set(in_context)
    assert all((ROOT / source).exists() for source in copied)
    assert copied[str(PurePosixPath(DEMO_MODEL.relative_to(ROOT)))] == application("cpu-demo")["args"]["model_id"]
    for pod in pods("cpu-demo").values():
        assert "\nUSER {runAsUser}:{runAsGroup}\n".format(**pod["spec"]["securityContext"]) in dockerfile
    version = ray_service("cpu-demo")["spec"]["rayClusterConfig"]["rayVersion"]
    assert f"\nray=={version}\n" in (ROOT / "scripts" / "tested-versions.txt").read_text()
