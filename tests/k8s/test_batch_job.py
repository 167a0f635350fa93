import json
import shlex
import subprocess
from unittest.mock import patch

from ray.dashboard.modules.job import cli

from deployments.cli.parser import build_parser
from deployments.settings.sources import read_launch
from tests.k8s.render import K8S, manifests


def test_the_ray_job_runs_a_valid_command_on_all_its_gpus():
    by_kind = {manifest["kind"]: manifest["spec"] for manifest in manifests(K8S / "batch")}
    job, cluster = by_kind["RayJob"], by_kind["RayJob"]["rayClusterSpec"]
    program, *words = shlex.split(job["entrypoint"])
    args = build_parser().parse_args(words)
    settings = read_launch(vars(args), {}, {}).settings
    assert (program, args.body, settings.device) == ("qwen2vl", {"max_tokens": 4096}, "cuda")

    [workers] = cluster["workerGroupSpecs"]
    gpus = int(workers["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])
    assert settings.max_replicas * (settings.num_shard or 1) == workers["replicas"] * gpus
    for pod in (cluster["headGroupSpec"]["template"], workers["template"], job["submitterPodTemplate"]):
        assert pod["spec"]["containers"][0]["image"].startswith("registry.example.com/")
        assert by_kind["NetworkPolicy"]["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()


def test_the_command_reaches_qwen2vl_word_for_word():
    [job] = [manifest["spec"] for manifest in manifests(K8S / "batch") if manifest["kind"] == "RayJob"]
    echo = """python3 -c 'import json, sys; print(json.dumps(sys.argv[1:]))'"""

    def words(shell, script):
        return json.loads(subprocess.check_output([shell, "-ec", script]))

    # KubeRay pastes it, unquoted, into the submitter's script. Ray's client joins the words, and the head runs them.
    submitted = words("bash", f"if true ; then {echo} --no-wait -- {job['entrypoint'].strip()} ; fi")
    with patch.object(cli, "_get_sdk_client") as connect:
        cli.submit.main(submitted, standalone_mode=False)
    entrypoint = connect.return_value.submit_job.call_args.kwargs["entrypoint"]

    assert words("sh", f"{echo} {entrypoint}") == shlex.split(job["entrypoint"])
    assert "$(" not in job["entrypoint"]  # Kubernetes would look for a variable of that name
