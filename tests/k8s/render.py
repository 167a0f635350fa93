"""The manifests in k8s/, as Kustomize renders them."""

import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
K8S = ROOT / "k8s"
OVERLAYS = sorted(path.name for path in (K8S / "overlays").iterdir())
DEMO_MODEL = ROOT / "scripts" / "demo_model" / "checkpoint"  # what the image holds at the CPU overlay's model_id


@cache
def _rendered(folder: Path) -> str:
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    for program, verb in (("kustomize", "build"), ("kubectl", "kustomize")):
        if found := shutil.which(program, path=search):
            environment = os.environ | {"KUBECONFIG": os.devnull}  # rendering has no business with anyone's cluster
            return subprocess.check_output([found, verb, folder], env=environment, text=True)
    (pytest.fail if os.environ.get("CI") else pytest.skip)("Rendering the overlays needs kustomize or kubectl.")


def manifests(folder: Path) -> list[dict]:
    return list(yaml.load_all(_rendered(folder), getattr(yaml, "CSafeLoader", yaml.SafeLoader)))


def of_kind(overlay: str, kind: str) -> list[dict]:
    return [manifest for manifest in manifests(K8S / "overlays" / overlay) if manifest["kind"] == kind]


def ray_service(overlay: str) -> dict:
    [service] = of_kind(overlay, "RayService")
    return service


def serve_config(overlay: str) -> dict:
    """Without `previous_server_url`, so that a test which deploys it looks up no host."""
    config = yaml.safe_load(ray_service(overlay)["spec"]["serveConfigV2"])
    del config["applications"][0]["args"]["previous_server_url"]
    return config


def pods(overlay: str) -> dict[str, dict]:
    """The pod templates of `head`, `ingress` and `model`."""
    cluster = ray_service(overlay)["spec"]["rayClusterConfig"]
    workers = {group["groupName"]: group["template"] for group in cluster["workerGroupSpecs"]}
    return {"head": cluster["headGroupSpec"]["template"], **workers}


def node_resources(overlay: str) -> dict[str, dict[str, float]]:
    """What a pod of `head`, `ingress` and `model` offers Ray, as Ray's autoscaler reads it. Memory is left out."""
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

    service = ray_service(overlay)
    config = _derive_autoscaling_config_from_ray_cr(service | {"spec": service["spec"]["rayClusterConfig"]})
    return {
        "head" if name == config["head_node_type"] else name: {
            resource: amount for resource, amount in node["resources"].items() if resource != "memory"
        }
        for name, node in config["available_node_types"].items()
    }


def container(pod: dict) -> dict:
    return pod["spec"]["containers"][0]


def container_command(pod: dict, ray_start: str) -> list[str]:
    """As KubeRay makes it: the container's own arguments, and then Ray in the same shell."""
    return ["/bin/bash", "-c", "--", f" {' '.join(container(pod)['args'])}  && ulimit -n 4096; {ray_start}"]
