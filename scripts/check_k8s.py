"""Checks k8s/ with Kubernetes' and Prometheus' own programs. It needs no cluster and runs no container.

The API server is a private one on 127.0.0.1. Your kubeconfig is not read.
"""

import argparse
import json
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from deployments.cli.server_process import free_port

ROOT = Path(__file__).parents[1]
K8S = ROOT / "k8s"
NEEDED = ["etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "promtool"]
DOCKERFILE_LINTERS = {"hadolint": [], "dockerfile-utils": ["lint"]}

Manifest = dict[str, Any]


class CheckFailed(Exception):
    pass


def run(*command: object, stdin: str = "") -> str:
    words = list(map(str, command))
    done = subprocess.run(words, input=stdin, capture_output=True, text=True)
    if done.returncode:
        raise CheckFailed(f"{' '.join(words)}\n{done.stdout}{done.stderr}")
    return done.stdout


def eventually(check: Callable[[], object], seconds: float = 90) -> None:
    deadline = time.monotonic() + seconds
    while True:
        try:
            check()
            return
        except CheckFailed:
            if time.monotonic() > deadline:
                raise
            time.sleep(1)


@dataclass(frozen=True)
class Cluster:
    folder: Path

    def kubectl(self, *arguments: object, stdin: str = "") -> str:
        private = [f"--kubeconfig={self.folder / 'kubeconfig'}", f"--cache-dir={self.folder / 'cache'}"]
        return run("kubectl", *private, "--namespace=qwen2vl", *arguments, stdin=stdin)

    def get(self, *arguments: object) -> Manifest:
        return json.loads(self.kubectl("get", *arguments, "--output=json"))

    def apply(self, *arguments: object, stdin: str = "") -> None:
        self.kubectl("apply", "--validate=strict", "--warnings-as-errors", *arguments, stdin=stdin)

    def create(self, *manifests: Manifest) -> None:
        self.apply("--filename=-", stdin=yaml.safe_dump_all(manifests))

    def must_refuse(self, manifest: Manifest, because: str) -> None:
        """Shows that the server applies the check which the real manifests have passed."""
        try:
            self.create(manifest)
        except CheckFailed as refusal:
            if because in str(refusal):
                return
            raise
        raise CheckFailed(f"The API server took a {manifest['kind']} that it should have refused: {because}.")


@contextmanager
def control_plane(folder: Path) -> Iterator[Cluster]:
    """etcd, the API server, and the one controller that works out a Service's endpoints."""
    token, port, key = secrets.token_hex(), free_port(), folder / "signing.key"
    etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    pem = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    key.write_bytes(ec.generate_private_key(ec.SECP256R1()).private_bytes(*pem))
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(folder / "apiserver.crt")}
    kubeconfig = {
        "clusters": [{"name": "local", "cluster": server}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "local", "context": {"cluster": "local", "user": "admin"}}],
        "current-context": "local",
    }
    (folder / "kubeconfig").write_text(yaml.safe_dump(kubeconfig))
    cluster = Cluster(folder)

    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))

        def start(program: str, **flags: object) -> None:
            command = [program, *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items())]
            process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(process.kill)

        start(
            "etcd",
            data_dir=folder / "etcd",
            listen_client_urls=etcd,
            advertise_client_urls=etcd,
            listen_peer_urls=peer,
            initial_advertise_peer_urls=peer,
            initial_cluster=f"default={peer}",
        )
        start(
            "kube-apiserver",
            etcd_servers=etcd,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",  # the default refuses a loopback address
            secure_port=port,
            cert_dir=folder,
            token_auth_file=folder / "tokens.csv",
            authorization_mode="RBAC",
            service_account_issuer="https://127.0.0.1",
            service_account_key_file=key,
            service_account_signing_key_file=key,
            service_cluster_ip_range="10.0.0.0/24",
            disable_admission_plugins="ServiceAccount",
        )
        try:
            eventually(lambda: cluster.kubectl("get", "--raw=/readyz"))
        except CheckFailed as error:
            raise CheckFailed(f"{error}\n{(folder / 'log').read_text()[-3000:]}") from None
        start(
            "kube-controller-manager",
            kubeconfig=folder / "kubeconfig",
            controllers="endpointslice",
            leader_elect="false",
            secure_port=0,
        )
        yield cluster


def core(kind: str, name: str, spec: Manifest, **metadata: Any) -> Manifest:
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, **metadata}, "spec": spec}


def create_as_pod(cluster: Cluster, name: str, template: Manifest, labels: dict[str, str]) -> None:
    """KubeRay's schema knows a pod's fields, but not its rules, so each template is also submitted as a pod."""
    metadata = template["metadata"] | {"labels": template["metadata"]["labels"] | labels}
    pod = core("Pod", name, template["spec"] | {"nodeName": "node"}, **metadata)
    as_root = deepcopy(pod)
    as_root["spec"]["securityContext"]["runAsUser"] = 0
    cluster.must_refuse(as_root, because="violates PodSecurity")
    cluster.create(pod)


def groups_of(config: Manifest) -> dict[str, Manifest]:
    return {"head": config["headGroupSpec"]} | {group["groupName"]: group for group in config["workerGroupSpecs"]}


def check_batch(cluster: Cluster) -> None:
    cluster.apply("--kustomize", K8S / "batch")
    stored = cluster.get("rayjob", "qwen2vl-batch")
    cluster.must_refuse(stored | {"spec": stored["spec"] | {"entryPoint": ""}}, because="unknown field")
    for name, group in groups_of(stored["spec"]["rayClusterSpec"]).items():
        create_as_pod(cluster, f"batch-{name}", group["template"], {})
    create_as_pod(cluster, "batch-submitter", stored["spec"]["submitterPodTemplate"], {})
    cluster.kubectl("delete", "rayjob", "qwen2vl-batch")


def check_overlay(cluster: Cluster, overlay: Path) -> None:
    cluster.apply("--kustomize", overlay)
    stored = cluster.get("rayservice", "qwen2vl")
    misspelt = stored | {"spec": stored["spec"] | {"serveConfigV3": ""}}
    cluster.must_refuse(misspelt, because="unknown field")
    head = stored["spec"]["rayClusterConfig"]["headGroupSpec"]["template"]
    if stored["spec"]["serveConfigV2"] not in head["metadata"]["annotations"].values():
        raise CheckFailed("The head has no copy of the Serve config, so KubeRay would update it in place.")

    groups, labels = groups_of(stored["spec"]["rayClusterConfig"]), {"overlay": overlay.name}
    addresses = {name: f"192.0.2.{number}" for number, name in enumerate(groups, 1)}  # reserved for examples
    for name, group in groups.items():
        create_as_pod(cluster, f"{overlay.name}-{name}", group["template"], labels)
        status = {"podIPs": [{"ip": addresses[name]}], "conditions": [{"type": "Ready", "status": "True"}]}
        patch = json.dumps({"status": status | {"podIP": addresses[name]}})
        cluster.kubectl("patch", "pod", f"{overlay.name}-{name}", "--subresource=status", "--patch", patch)

    # As KubeRay makes the Service: our ports, with a selector that takes in the model's pods too.
    cluster.create(core("Service", overlay.name, stored["spec"]["serveService"]["spec"] | {"selector": labels}))

    def only_the_ingress_gets_traffic() -> None:
        owned = f"--selector=kubernetes.io/service-name={overlay.name}"
        slices = cluster.get("endpointslices", owned)["items"]
        ports = {
            endpoint["addresses"][0]: [port["port"] for port in part["ports"] or []]
            for part in slices
            for endpoint in part["endpoints"] or []
        }
        if ports != {address: [8000] if name == "ingress" else [] for name, address in addresses.items()}:
            raise CheckFailed(f"The pods are {addresses}, and the Service sends traffic to {ports}.")

    eventually(only_the_ingress_gets_traffic, seconds=30)
    cluster.kubectl("delete", "rayservice", "qwen2vl")


def check_manifests(folder: Path, crds: list[Path]) -> None:
    with control_plane(folder) as cluster:
        for crd in crds:
            cluster.kubectl("create", "--filename", crd)
        eventually(lambda: cluster.kubectl("wait", "--for=condition=Established", "crd", "--all"))
        cluster.apply("--filename", K8S / "namespace.yaml")
        cluster.create(core("Node", "node", {}))
        for overlay in sorted((K8S / "overlays").iterdir()):
            check_overlay(cluster, overlay)
            print(f"ok       {overlay.name}: applied, pods admitted as restricted, only the ingress gets traffic")
        known = cluster.kubectl("get", "crd", "--output=name")
        if "rayjobs.ray.io" in known:
            check_batch(cluster)
            print("ok       batch: applied, pods admitted as restricted")
        else:
            print("skipped  batch: give KubeRay's RayJob CRD to apply it")
        if "monitoring.coreos.com" in known:
            cluster.apply("--kustomize", K8S / "monitoring")
            print("ok       monitoring: applied")
        else:
            print("skipped  monitoring: give the CRDs of PrometheusRule and ScrapeConfig to apply it")


def check_queries(folder: Path) -> None:
    alerts = yaml.safe_load((K8S / "monitoring" / "alerts.yaml").read_text())["spec"]
    panels = json.loads((K8S / "monitoring" / "dashboard.json").read_text())["panels"]
    queries = [target["expr"].replace("$__rate_interval", "1m") for panel in panels for target in panel["targets"]]
    as_rules = [{"record": f"query_{number}", "expr": query} for number, query in enumerate(queries)]
    (folder / "rules.yaml").write_text(yaml.safe_dump(alerts))
    (folder / "dashboard.yaml").write_text(yaml.safe_dump({"groups": [{"name": "dashboard", "rules": as_rules}]}))
    run("promtool", "check", "rules", folder / "rules.yaml", folder / "dashboard.yaml")
    run("promtool", "test", "rules", shutil.copy(ROOT / "tests" / "k8s" / "alert_cases.yaml", folder))
    print(f"ok       promtool: the alerts fire when they should, and the dashboard's {len(queries)} queries parse")


def check_dockerfile() -> None:
    for linter, arguments in DOCKERFILE_LINTERS.items():
        if shutil.which(linter):
            print(run(linter, *arguments, K8S / "Dockerfile"), end="")
            print(f"ok       Dockerfile: {linter}")
        else:
            print(f"skipped  Dockerfile: {linter} is not installed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("crd", type=Path, nargs="+", help="KubeRay's RayService CRD, then its RayJob's and Prometheus'")
    crds = parser.parse_args().crd
    missing = [program for program in NEEDED if not shutil.which(program)]
    if not any(map(shutil.which, DOCKERFILE_LINTERS)):
        missing.append(" or ".join(DOCKERFILE_LINTERS))
    if missing:
        sys.exit(f"Not on PATH: {', '.join(missing)}. docs/deployment.md says where to get them.")
    try:
        with tempfile.TemporaryDirectory(prefix="qwen2vl-k8s-") as folder:
            check_dockerfile()
            check_queries(Path(folder))
            check_manifests(Path(folder), crds)
    except CheckFailed as failure:
        sys.exit(f"FAILED   {failure}")


if __name__ == "__main__":
    main()
